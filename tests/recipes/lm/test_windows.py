import random

import pytest

from steadyrun.recipes.lm.windows import Mixture, collate, count_targets, windows_of
from steadyrun.text import holdout
from steadyrun.text.holdout import Text
from tests.text.corpora import save, tokens_of
from tests.text.vocabularies import END, prose, tokenizer_of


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


@pytest.mark.parametrize("context", [1, 2, 16, 64, 500])
def test_only_answers_are_targets_each_once_and_no_window_is_idle(tmp_path, context):
    rng = random.Random(context)

    def turns():
        for _ in range(rng.randint(1, 3)):
            yield {"role": "user", "content": "a" * rng.choice([1, 5, 200])}
            yield {"role": "assistant", "content": "b" * rng.choice([1, 5, 70])}

    file = text_of(tmp_path / "a.jsonl", [{"messages": list(turns())} for _ in range(20)]).file
    split = holdout.split(file, 0.25)
    for text in (split.train, split.held):
        windows = windows_of(text, context)
        assert targets(windows) == text.ids(0, len(text))[text.trained(0, len(text))].tolist()
        assert all(len(w[0]) <= context and targets([w]) for w in windows)
        assert "aa" not in tokenizer_of("char").decode(targets(windows))


def test_short_records_are_packed_whole_and_a_long_prompt_keeps_its_end(tmp_path):
    prompts = ["a" * 5] * 3 + ["a" * 100 + "king"]
    text = text_of(tmp_path / "a.jsonl", [{"prompt": p, "completion": "bb"} for p in prompts])
    seen = [tokenizer_of("char").decode(tokens.tolist()) for tokens, _ in windows_of(text, 20)]
    assert seen == [f"aaaaabb{END}aaaaabb", "aaaaabb", "a" * 14 + "kingbb"]


def test_a_mixture_follows_the_shares_and_not_the_sizes(tmp_path):
    sets = [windows_of(text_of(tmp_path / f"{c}.txt", c * n), 1) for c, n in (("a", 7), ("b", 99))]
    assert tokenizer_of("char").decode(targets(Mixture(sets, [3, 1], 100))) == "aaaaaabb"
