"""Under fsdp a rank reads only its own rows of a language model."""

import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from steadyrun.models import hollow
from steadyrun.models.kernels import adapters
from steadyrun.runtime import parallel
from tests import support
from tests.models import saved_models as saved

pytestmark = pytest.mark.slow
STEPS = ["--batch-size", 4, "--micro-batch-size", 2, "--log-every", 1, "--sample-tokens", 2]


def train_all(folder, models, steps):
    with (
        mock.patch.object(parallel, "_SMALLEST_UNIT", 500),
        mock.patch.object(hollow, "_SMALLEST", 256),
        mock.patch.object(adapters, "_SMALLEST", 0),
        mock.patch("steadyrun.store.plot.save"),
        mock.patch("steadyrun.models.hub.fetch", lambda name, *rest: (Path(name), "pinned")),
    ):
        for name, flags in models.items():
            words = ["lm", folder.parent / "text.txt", *STEPS, *flags, "--schedule", "constant"]
            support.cli(
                "train", *words, "--parallel=fsdp", "--steps", steps, "--run", folder / name
            )


def stop_and_resume(folder, models):
    train_all(folder, models, 2)
    train_all(folder, models, 4)


def test_the_shards_train_and_resume_as_the_whole_model_does(tmp_path, ranks):
    (tmp_path / "text.txt").write_text(saved.TEXT * 60)
    saved.save_with_transformers(llama := tmp_path / "llama", "llama", torch.bfloat16)
    saved.save_gpt2(gpt2 := tmp_path / "gpt2", saved.tiny_gpt2())
    models = {
        "scratch": ["--model", "scratch", "--layers", 1, "--width", 16, "--context", 16],
        "resized": ["--model", gpt2, "--positions", 40, "--layers", 1],
        "whole": ["--model", llama],
        "adapted": ["--model", llama, "--lora", 2, "--lr", 0.05],
    }
    stop_and_resume(tmp_path / "one", models)
    ranks(2, stop_and_resume, tmp_path / "two", models).results()
    for name in models:
        one, two = (support.curve(tmp_path / size / name) for size in ("one", "two"))
        assert two == [pytest.approx(row, abs=1e-4) for row in one], name


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def growth_while_loading(folder):
    """The peak of this rank's memory until the model is sharded, and the model's size."""
    found, place = [], parallel.Sharded.__init__

    def measured(self, model, world):
        place(self, model, world)
        found.extend([resident("VmHWM") - before, sum(p.nbytes for p in model.parameters())])
        raise SystemExit(0)

    Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
    before = resident("VmRSS")
    with mock.patch.object(parallel.Sharded, "__init__", measured):
        flags = ["--model", folder / "model", "--parallel", "fsdp", *STEPS]
        support.cli("train", "lm", folder / "text.txt", "--run", folder / "run", *flags)
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_rank_ever_holds_the_whole_model(tmp_path, ranks):
    (tmp_path / "text.txt").write_text(saved.TEXT * 60)
    saved.save_gpt2(tmp_path / "model", saved.tiny_gpt2(width=512, layers=20))
    for peak, whole in ranks(2, growth_while_loading, tmp_path).results():
        assert whole / 2 < peak < 0.85 * whole
