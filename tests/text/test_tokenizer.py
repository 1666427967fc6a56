import json
import random

import pytest
from tokenizers import Tokenizer, pre_tokenizers

from steadyrun.errors import BadInput
from steadyrun.text.tokenizer import character_tokenizer, tokenizer_from_files
from steadyrun.text.vocabulary import Vocabulary
from tests.text.vocabularies import END, FAMILIES, prose, tokenizer_of, trained


def pair_files(merges):
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(m.replace(" ", "") for m in merges)]
    vocab = {word: token for token, word in enumerate([*words, END])}
    lines = "\n".join(["#version: 0.2", *merges, ""])
    return {"encoder.json": json.dumps(vocab).encode(), "vocab.bpe": lines.encode()}


@pytest.mark.parametrize("family", FAMILIES[:3])
def test_ids_are_those_of_the_tokenizers_package(family):
    text = prose(500, seed=1) + END + "  the end  "
    assert tokenizer_of(family).encode(text) == trained(family).encode(text).ids


def test_tiktoken_serves_a_vocabulary_only_if_it_gives_the_same_ids():
    rng, served = random.Random(0), []
    for _ in range(60):
        words, merges = ["a", "b", "c"], []
        while len(merges) < 4:
            left, right = rng.choices(words, k=2)
            if left + right not in words:
                words.append(left + right)
                merges.append(f"{left} {right}")
        tokenizer = tokenizer_from_files(pair_files(merges))
        reference = Tokenizer.from_str(tokenizer.files()["tokenizer.json"].decode())
        text = " ".join([*words, *("".join(rng.choices("abc", k=9)) for _ in range(50))])
        assert tokenizer.encode(text) == reference.encode(text).ids, merges
        served.append(Vocabulary.read(pair_files(merges)).byte_ranks() is not None)
    assert min(served.count(True), served.count(False)) >= 5


def test_the_fingerprint_follows_the_ids_and_not_the_files():
    old = tokenizer_from_files(pair_files(["a b", "ab c"]))
    assert tokenizer_from_files(old.files()).fingerprint == old.fingerprint
    assert tokenizer_from_files(pair_files(["a b", "c ab"])).fingerprint != old.fingerprint


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stream_of_any_ids_equals_their_decoding(family):
    tokenizer, rng = tokenizer_of(family), random.Random(0)
    for ids in (tokenizer.encode(prose(100)), rng.choices(range(tokenizer.vocab_size), k=500)):
        decoder = tokenizer.stream()
        assert "".join(map(decoder, ids)) + decoder.flush() == tokenizer.decode(ids)


@pytest.mark.parametrize("family", ["gpt2", "split"])
def test_a_stream_holds_back_part_of_a_character(family):
    decoder = tokenizer_of(family).stream()
    assert [decoder(token) for token in tokenizer_of(family).encode("🦜")][-2:] == ["", "🦜"]


@pytest.mark.parametrize("family", FAMILIES)
def test_odd_ids_and_odd_text_do_no_harm(family):
    tokenizer = tokenizer_of(family)
    assert tokenizer.decode([*tokenizer.encode("the"), 10**6]) == "the\ufffd"
    assert tokenizer.encode("a\ud800") == tokenizer.encode("a\ufffd")
    assert tokenizer.encode(f"a{END}a").count(tokenizer.end_id) == 1


def test_char_has_an_id_for_unknown_characters_and_an_end_only_if_asked():
    tokenizer = character_tokenizer("ba\n", with_end=False)
    assert (tokenizer.vocab_size, tokenizer.end_id) == (4, None)
    assert tokenizer.decode(tokenizer.encode("ab\nZ🙂")) == "ab\n\ufffd\ufffd"


@pytest.mark.slow
@pytest.mark.parametrize("with_end", [False, True])
def test_transformers_loads_char_and_agrees(tmp_path, with_end):
    from transformers import AutoTokenizer

    text = " it 's <unk> ,  é 🙂 .\n\n\t" + END * with_end + " a"
    ours = character_tokenizer(text, with_end=with_end)
    for name, content in (ours.files() | {"config.json": b'{"model_type": "gpt2"}'}).items():
        (tmp_path / name).write_bytes(content)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(text + "Z").input_ids == ours.encode(text + "Z")
    assert theirs.decode(ours.encode(text)) == text
    assert (len(theirs), theirs.eos_token_id) == (ours.vocab_size, ours.end_id)
    theirs.save_pretrained(tmp_path)
    again = tokenizer_from_files({path.name: path.read_bytes() for path in tmp_path.iterdir()})
    assert again.encode(text) == ours.encode(text)


@pytest.mark.parametrize("files", [{}, {"tokenizer.json": b"{"}, {"tokenizer.json": b"[]"}])
def test_missing_or_damaged_files_are_bad_input(files):
    with pytest.raises(BadInput, match="tokenizer"):
        tokenizer_from_files(files)
