"""`--precision auto` on a CPU."""

import json

import pytest

from steadyrun.base import processor
from steadyrun.store.folder import read_settings
from tests.recipes import killing
from tests.support import cli, rows
from tests.text.corpora import save
from tests.text.vocabularies import prose

pytestmark = pytest.mark.long

SMALL = ("--model", "scratch", "--layers", 1, "--heads", 2, "--context", 8, "--batch-size", 2)
PLAIN = (*SMALL, "--optimizer", "adamw", "--schedule", "constant", "--warmup", 0, "--log-every", 1)
BARE = (*PLAIN, "--val-fraction", 0, "--sample-every", "never")
WIDE = (*BARE, "--width", 512)


@pytest.fixture
def text(tmp_path):
    return save(tmp_path / "text.txt", prose(200))


@pytest.fixture
def fast_bf16(monkeypatch):
    return lambda is_there: monkeypatch.setattr(processor, "has_fast_bf16", lambda: is_there)


@pytest.mark.parametrize(
    ("is_fast", "words", "expected"),
    [
        (True, WIDE, "bf16"),
        (True, (*WIDE, "--precision", "auto"), "bf16"),
        (True, (*WIDE, "--precision", "fp32"), "fp32"),
        (True, (*WIDE, "--parallel", "ordered"), "fp32"),
        (True, (*BARE, "--width", 16), "fp32"),
        (False, WIDE, "fp32"),
    ],
)
def test_bf16_is_taken_only_where_it_is_quicker(
    tmp_path, text, fast_bf16, is_fast, words, expected
):
    fast_bf16(is_fast)
    cli("train", "lm", text, "--run", tmp_path / "run", *words, "--steps", 1)
    assert read_settings(tmp_path / "run")["precision"] == expected


def test_pairs_stay_in_fp32(tmp_path, fast_bf16):
    fast_bf16(True)
    pair = {"prompt": "Is it so?", "chosen": "Yes.", "rejected": "No."}
    pairs, run = save(tmp_path / "pairs.jsonl", f"{json.dumps(pair)}\n" * 2), tmp_path / "run"
    cli("train", "lm", pairs, "--run", run, *WIDE, "--context", 64, "--steps", 1)
    assert read_settings(run)["precision"] == "fp32"


@pytest.mark.parametrize(
    ("before", "after", "flags", "expected"),
    [
        (True, False, (), "fp32"),
        (False, True, (), "fp32"),
        (True, True, (), "bf16"),
        (False, False, ("--precision", "bf16"), "bf16"),
    ],
)
def test_a_run_keeps_its_precision_unless_it_loses_fast_bf16(
    tmp_path, text, fast_bf16, before, after, flags, expected
):
    fast_bf16(before)
    cli("train", "lm", text, "--run", run := tmp_path / "run", *WIDE, *flags, "--steps", 1)
    fast_bf16(after)
    outcome = cli("train", "lm", text, "--run", run, "--steps", 2)
    assert read_settings(run)["precision"] == expected
    assert ("precision from bf16 to fp32" in outcome.err) == (before and not after)


@pytest.mark.slow
def test_a_killed_run_in_bf16_ends_the_same_and_near_fp32(tmp_path, text):
    train = ("train", "lm", text, *WIDE, "--steps", 24, "--lr", 1e-4, "--precision")
    killing.assert_survives_a_kill(tmp_path, (*train, "bf16"), ranks=1)
    cli(*train, "fp32", "--run", tmp_path / "exact")
    rounded, exact = ([row["loss"] for row in rows(tmp_path / name)] for name in ("whole", "exact"))
    assert exact != rounded == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize(
    ("described", "expected"),
    [
        ("GenuineIntel avx512_bf16 amx_bf16", True),
        ("AuthenticAMD avx512f avx512_bf16", True),
        ("GenuineIntel avx512f avx512_bf16", False),
        ("AuthenticAMD avx2", False),
        ("", False),
    ],
)
def test_which_processors_have_fast_bf16(monkeypatch, described, expected):
    monkeypatch.setattr(processor, "_described", described.split)
    assert processor.has_fast_bf16() == expected
