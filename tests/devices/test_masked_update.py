"""XLA's updater on the CPU, with a stand-in for torch_xla. `make test-xla` runs the real one."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch

import steadyrun as sr
from tests import support, toy


def train(folder):
    passes = []

    def loss(model, batch):
        passes.append(None)
        mean = toy.loss(model, batch)
        return {"loss": mean * (torch.nan if len(passes) == 11 else 1), "plain": 0.5}

    toy.run(
        folder,
        model=toy.model(batch_norm=True),
        tasks=sr.Task(toy.Augmented(), loss),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.05, momentum=0.9),
        steps=25,
        micro_batch_size=4,
        clip=0.5,
        ema=0.9,
        schedule="cosine",
    ).fit()
    return support.curve(folder), sr.load_weights(folder, which="ema").tensors


def test_undoing_an_update_on_the_device_is_the_same_as_skipping_it(tmp_path, monkeypatch):
    curve, weights = train(tmp_path / "plain")
    monkeypatch.setitem(sys.modules, "torch_xla", SimpleNamespace(sync=lambda: None))
    masked = importlib.import_module("steadyrun.step.xla").MaskedUpdater
    del sys.modules["steadyrun.step.xla"]
    monkeypatch.setattr("steadyrun.step.module.Updater", masked)
    masked_curve, masked_weights = train(tmp_path / "masked")

    assert [row["step"] for row in curve if row.get("skipped")] == [4]
    assert masked_curve == [pytest.approx(row, abs=1e-4) for row in curve]
    torch.testing.assert_close(masked_weights, weights)
