import random
import re
import shutil
import string

import pytest
import torch

from steadyrun.base import cache
from steadyrun.recipes.lm import train
from steadyrun.recipes.lm.loading import load_tokenizer
from steadyrun.text.copying import longest_copied
from tests.recipes import killing
from tests.support import assert_identical, cli, curve, lines, rows, saved_bytes
from tests.text.corpora import save
from tests.text.vocabularies import prose

TINY = ("--model", "scratch", "--layers", 1, "--heads", 2, "--width", 16, "--context", 16)
QUICK = (*TINY, "--batch-size", 4, "--sample-tokens", 8, "--eval-examples", 4, "--log-every", 1)
STEADY = (*QUICK, "--schedule", "constant", "--warmup", 0, "--eval-every", 2)


@pytest.fixture
def text(tmp_path):
    return save(tmp_path / "text.txt", prose(1000))


def fit(run, *words, status=0):
    return cli("train", "lm", *words, "--run", run, status=status)


def scores(run, name="val"):
    return [row[f"{name}/loss"] for row in rows(run) if f"{name}/loss" in row]


def samples(run):
    return [record for path in sorted(run.glob("samples/*")) for record in lines(path)]


@pytest.mark.long
def test_with_no_flags_a_scratch_model_learns_and_is_scored_and_sampled(tmp_path, text):
    outcome = fit(run := tmp_path / "run", text, *TINY)
    assert scores(run)[-1] < scores(run)[0] - 1.5
    assert [sample["step"] for sample in samples(run)] == [0, rows(run)[-1]["step"]]
    assert "Longest span copied from the training text" in outcome.err


def test_the_same_text_moved_and_saved_another_way_resumes_exactly(tmp_path, text):
    words = (*STEADY, "--dropout", 0.1, "--noise", 0.1)
    fit(tmp_path / "whole", text, *words, "--steps", 6)
    fit(tmp_path / "parts", text, *words, "--steps", 4)
    moved = tmp_path / "moved.txt"
    moved.write_bytes(text.read_text().replace("\n", "\r\n").encode("utf-16"))
    text.unlink()
    shutil.rmtree(cache.folder("tokens"))
    fit(tmp_path / "parts", moved, "--steps", 6)
    assert_identical(tmp_path / "whole", tmp_path / "parts")


def test_other_text_or_other_noise_is_refused(tmp_path, text):
    fit(run := tmp_path / "run", text, *STEADY, "--steps", 1)
    assert "noise" in fit(run, text, "--steps", 2, "--noise", 0.5, status=2).err
    assert "data" in fit(run, save(text, prose(1000, seed=1)), "--steps", 2, status=2).err


def test_sampling_and_recomputing_leave_the_weights_alone(tmp_path, text):
    words = (text, *STEADY, "--steps", 5, "--dropout", 0.1, "--micro-batch-size", 3)
    fit(quiet := tmp_path / "quiet", *words, "--sample-every", "never")
    extra = ("--sample-every", 2, "--samples", 2, "--sample-prompt", "the\x1b[2J", "--recompute")
    outcome = fit(loud := tmp_path / "loud", *words, *extra)
    assert saved_bytes(quiet) == saved_bytes(loud)
    assert samples(quiet) == []
    assert [sample["step"] for sample in samples(loud)] == [0, 0, 2, 2, 4, 4, 5, 5]
    assert {sample["prompt"] for sample in samples(loud)} == {"the\x1b[2J"}
    assert "\x1b" not in outcome.err


def test_noise_replaces_inputs_and_never_labels():
    class Recorder:
        def loss(self, tokens, targets):
            return tokens, targets

    torch.manual_seed(0)
    batch = torch.full((50, 100), 1000), torch.full((50, 100), 1000)
    tokens, targets = train._loss(Recorder(), batch, noise=0.3, vocab_size=10)
    assert 0.27 < (tokens < 10).float().mean() < 0.33
    assert (targets == 1000).all()


def test_named_corpora_are_mixed_by_weight_and_scored_apart(tmp_path):
    first, second = save(tmp_path / "1.txt", "ab" * 1500), save(tmp_path / "2.txt", prose(1000))
    words = (f"ab={first}", f"prose={second}", "--share", "ab=4", *QUICK, "--steps", 60)
    fit(run := tmp_path / "run", *words)
    assert 38 <= sum("task/ab/loss" in row for row in rows(run)) <= 56
    assert scores(run, "ab")[-1] < scores(run)[-1] < scores(run, "prose")[-1]
    assert any(checkpoint["best"] for checkpoint in cli("checkpoints", run, "--json").json)


def test_a_model_learns_the_answers_and_not_the_prompts(tmp_path):
    rng = random.Random(0)
    lengths = rng.choices([*range(1, 12), 40], k=200)
    prompts = ("".join(rng.choices(string.ascii_lowercase, k=k)) + ":" for k in lengths)
    data = save(tmp_path / "a.jsonl", [{"prompt": p, "completion": "YES"} for p in prompts])
    fit(run := tmp_path / "run", data, *QUICK, "--steps", 80)
    assert scores(run)[-1] < 0.5  # random letters would cost over 3
    answer = cli("generate", run, "--prompt", "abcde:", "--temperature", 0, "--json")
    assert answer.json[0]["text"] == "YES"


def test_26_lines_train_with_a_warning(tmp_path):
    letters = save(tmp_path / "a.txt", "\n".join(string.ascii_lowercase) + "\n")
    outcome = fit(tmp_path / "run", letters, "--model", "scratch", "--steps", 3)
    assert "tiny" in outcome.err
    assert rows(tmp_path / "run")[-1]["step"] == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--positions", 8), "longer than the model's 8 positions"),
        (("--share", "wiki=2"), "NAME=PATH"),
        (("--share", "wiki=much"), "weight above 0"),
        (("--val", "nowhere.txt"), "does not exist"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, text, words, message):
    assert message in fit(tmp_path / "run", text, *TINY, *words, status=2).err
    assert not (tmp_path / "run").exists()
    assert not cache.folder("tokens").exists()


def test_copying_is_sought_in_the_training_text_alone_while_it_is_there(tmp_path):
    text = save(tmp_path / "a.txt", "abc" * 900 + "xyz" * 100)
    fit(run := tmp_path / "run", text, *QUICK, "--steps", 1, "--val-fraction", 0.1)
    assert longest_copied(run, load_tokenizer(str(run)), "xyzxyzxyz bcab").text == "bcab"
    save(text, "other words")
    assert longest_copied(run, load_tokenizer(str(run)), "bcab") is None


@pytest.mark.slow
def test_a_live_run_samples_on_command(tmp_path, text):
    words = (text, *QUICK, "--steps", "forever", "--sample-every", "never")
    with killing.started(("train", "lm", *words, "--run", run := tmp_path / "run")) as (process,):
        process.until_step(run, 1)
        assert "the king" in cli("send", run, "sample", "the king").out
        cli("send", run, "stop")
        process.finish()
    assert [sample["prompt"] for sample in samples(run)] == ["the king"]


@pytest.mark.slow
def test_a_process_killed_five_times_ends_as_one_left_alone(tmp_path, text):
    flags = "--steps=120", "--dropout=0.1", "--save-every=7", "--sample-every=50", "--threads=1"
    words = "train", "lm", text, *QUICK, *flags
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    cli(*words, "--run", whole)
    for step in (14, 33, 49, 76, 100):
        killing.kill_after(words, killed, step)
    cli(*words, "--run", killed)
    assert_identical(whole, killed)
    assert len(curve(killed)) >= 120
    assert samples(whole) == samples(killed)


@pytest.mark.slow
def test_every_public_text_trains(tmp_path, shared):
    for path in sorted((shared / "text").iterdir()):
        outcome = fit(run := tmp_path / path.name, path, *QUICK, "--steps", 10)
        assert scores(run)[-1] < scores(run)[0]
        assert re.search(r"[\d,]+ documents?, [\d,]+ tokens; held out", outcome.err)
        assert ("licence" in outcome.err) == path.name.startswith(("alice", "candide"))
