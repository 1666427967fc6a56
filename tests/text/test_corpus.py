import pytest

from steadyrun.errors import BadInput
from steadyrun.readers import Reading
from steadyrun.text.corpus import Corpus, Sources
from tests.text.corpora import save
from tests.text.vocabularies import END, prose, tokenizer_of


def load(*data, val=(), fraction=None, family="char"):
    sources = Sources.find([*map(str, data)], [*map(str, val)], Reading())
    return Corpus.load(sources, tokenizer_of(family), fraction)


def words(text):
    return tokenizer_of("char").decode(text.ids(0, len(text)).tolist())


def test_a_single_text_holds_out_exactly_its_tail(tmp_path, capsys):
    text = prose(1000)[:3005]
    corpus = load(save(tmp_path / "a.txt", text), fraction=0.1)
    assert (words(corpus.train["text"]), words(corpus.held["val"])) == (text[:2704], text[2704:])
    assert capsys.readouterr().err == (
        "a.txt: UTF-8, plain text; 1 document, 3,005 tokens; held out: the last 10% (301 tokens)\n"
    )


def test_many_documents_hold_out_whole_ones_from_every_part(tmp_path):
    texts = ["a" * length for length in range(1, 201)]
    corpus = load(save(tmp_path / "a.jsonl", [{"text": text} for text in texts]))
    train, held = (words(t).split(END)[:-1] for t in (corpus.train["text"], corpus.held["val"]))
    assert sorted(train + held) == texts
    assert [(len(text) - 1) // 20 for text in held] == list(range(10))


def test_a_few_long_documents_each_give_their_tail(tmp_path):
    corpus = load(save(tmp_path / "1.txt", "a" * 999), save(tmp_path / "2.txt", "b" * 1999))
    assert words(corpus.held["val"]) == "a" * 49 + END + "b" * 99 + END


def test_nothing_is_held_out_beside_val_or_with_a_fraction_of_zero(tmp_path):
    first, second = save(tmp_path / "1.txt", "a" * 999), save(tmp_path / "2.txt", "b" * 50)
    corpus = load(first, val=[second, f"own={first}"])
    assert {name: len(text) for name, text in corpus.held.items()} == {"val": 50, "own": 999}
    assert corpus.tokens == 999
    assert load(first, fraction=0).held == {}


def test_a_tail_of_licence_gets_a_warning(tmp_path, capsys):
    licence = "You may copy this Project Gutenberg work under the terms of the license.\n" * 60
    book = "the king sang, and the men ran.\n" * 1000
    load(save(tmp_path / "a.txt", book + licence), family="gpt2")
    assert "licence boilerplate" in capsys.readouterr().err
    load(save(tmp_path / "b.txt", licence + book), family="gpt2")
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(("text", "message"), [("", "is empty"), ("a", "holds 1 token,")])
def test_too_little_text_is_a_clear_error(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        load(save(tmp_path / "a.txt", text))
