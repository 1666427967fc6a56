import difflib
import random

import pytest

from steadyrun.text import copying
from steadyrun.text.holdout import Text
from tests.text.corpora import save, tokens_of
from tests.text.vocabularies import tokenizer_of


@pytest.mark.parametrize("seed", range(12))
def test_the_longest_copied_span_is_found_wherever_it_lies(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(copying, "_CHUNK", 50)
    rng = random.Random(seed)
    text, noise = ("".join(rng.choices("abt", k=k)) for k in (403, 20))
    start = rng.choice([0, rng.randrange(400), 395])
    sample = noise[:seed] + text[start : start + 8 * seed] + noise[seed:]
    corpus = [Text.whole(tokens_of(save(tmp_path / "a.txt", text), family="char"))]
    copied = copying.find_copied(corpus, tokenizer_of("char"), sample)
    assert (
        copied.tokens
        == difflib.SequenceMatcher(None, text, sample, False).find_longest_match().size
    )
    assert len(copied.text) == copied.tokens
    assert copied.text in text
    assert copied.text in sample


@pytest.mark.parametrize(("sample", "copied"), [("", ""), ("k", ""), ("a" * 50, "aaa")])
def test_samples_may_be_empty_new_or_longer_than_the_corpus(tmp_path, sample, copied):
    corpus = [Text.whole(tokens_of(save(tmp_path / "a.txt", "aaa"), family="char"))]
    assert copying.find_copied(corpus, tokenizer_of("char"), sample).text == copied
    assert copying.find_copied(corpus, tokenizer_of("char"), sample, lambda: True) is None
