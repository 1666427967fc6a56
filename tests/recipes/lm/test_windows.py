import random

import pytest

from steadyrun.recipes.lm.windows import Mixture, Windows, collate, count_targets
from steadyrun.text.holdout import Text
from tests.text.corpora import save, tokens_of
from tests.text.vocabularies import prose, tokenizer_of


def windows_of(text, context, **options):
    return Windows(text, context, tokenizer_of("char"), **options)


def targets(windows):
    return [token for _, wanted in windows for token in wanted.tolist() if token != -100]


def text_of(path, content):
    return Text.whole(tokens_of(save(path, content), family="char"))


@pytest.mark.parametrize("length", [2, 16, 17, 18, 100])
def test_every_token_after_the_first_is_a_target_once(tmp_path, length):
    text = text_of(tmp_path / "a.txt", prose(100)[:length])
    windows = windows_of(text, 16)
    assert targets(windows) == text.ids(1, length).tolist()
    assert count_targets(collate(list(windows))) == length - 1


def test_training_windows_are_full_and_cut_anew_each_time(tmp_path):
    text = text_of(tmp_path / "a.txt", prose(100)[:100])
    windows, epochs = windows_of(text, 16, recut=True), []
    for seed in (0, 1, 0):
        random.seed(seed)
        epochs.append([(tokens.tolist(), wanted.tolist()) for tokens, wanted in windows])
    assert epochs[0] == epochs[2] != epochs[1]
    assert all(len(tokens) == 16 and tokens[1:] == wanted[:-1] for tokens, wanted in epochs[0])


def test_a_mixture_follows_the_shares_and_not_the_sizes(tmp_path):
    sets = [windows_of(text_of(tmp_path / f"{c}.txt", c * n), 1) for c, n in (("a", 7), ("b", 99))]
    assert tokenizer_of("char").decode(targets(Mixture(sets, [3, 1], 100))) == "aaaaaabb"
