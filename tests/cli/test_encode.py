import pytest

from steadyrun.base import cache
from tests.support import assert_identical, cli
from tests.text.corpora import save
from tests.text.vocabularies import prose, tokenizer_of

TINY = ("--model", "scratch", "--layers", 1, "--width", 16, "--steps", 2, "--sample-every", "never")


@pytest.fixture
def text(tmp_path):
    return save(tmp_path / "a.jsonl", [{"text": prose(30, seed)} for seed in range(30)])


@pytest.fixture
def vocabulary(tmp_path):
    (folder := tmp_path / "vocabulary").mkdir()
    for name, content in tokenizer_of().files().items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("is_char", [True, False])
def test_an_encoded_file_trains_as_its_text_does(tmp_path, text, vocabulary, is_char):
    tokenizer, out = ("--tokenizer", "char" if is_char else vocabulary), tmp_path / "a.tokens"
    assert cli("encode", text, "--out", out, *tokenizer, "--json").json["documents"] == 30
    cli("train", "lm", out, *TINY, "--run", tmp_path / "encoded")
    assert not cache.folder("tokens").exists()
    cli("train", "lm", text, *TINY, *tokenizer, "--run", tmp_path / "plain")
    assert_identical(tmp_path / "encoded", tmp_path / "plain")


def test_a_file_of_another_tokenizer_or_a_damaged_one_is_refused(tmp_path, text, vocabulary):
    cli("encode", text, "--out", out := tmp_path / "a.tokens", "--tokenizer", "char")
    words = ("train", "lm", out, *TINY, "--run", tmp_path / "run")
    assert "another tokenizer (char)" in cli(*words, "--tokenizer", vocabulary, status=2).err
    content = bytearray(out.read_bytes())
    content[100] ^= 1
    out.write_bytes(content)
    assert "checksum" in cli(*words, status=2).err


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(tmp_path, text, vocabulary):
    before = text.read_bytes()
    assert "already exists" in cli("encode", text, "--out", text, status=2).err
    assert text.read_bytes() == before
    broken = save(tmp_path / "b.jsonl", '{"text": "a"}\n' * 6 + "{oops\n")
    words = ("encode", broken, "--out", tmp_path / "b.tokens", "--tokenizer", vocabulary)
    assert "b.jsonl:7" in cli(*words, status=2).err
    assert sorted(tmp_path.iterdir()) == [text, broken, vocabulary]
