"""The library leaves its caller's process as it found it, and can keep quiet."""

import csv
import logging
import os
import random

import numpy as np
import pytest
import torch
import transformers

from steadyrun.recipes.launch import assembly, choices, registry
from steadyrun.store.folder import Folder
from tests import toy
from tests.compatibility import recipe_runs
from tests.support import cli


def switches():
    return {
        "environment": dict(os.environ),
        "csv": csv.field_size_limit(),
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "logging": [logging.getLogger(name).level for name in ("transformers", "huggingface_hub")],
        "bars": transformers.logging.is_progress_bar_enabled(),
        "python": random.getstate(),
        "numpy": np.random.get_state()[1].tolist(),
        "torch": torch.get_rng_state().tolist(),
    }


@pytest.mark.parametrize(
    ("recipe", "data", "given"),
    [("qa", "squad.json", {"model": "encoder"}), ("classify", "quoted.csv", {"width": 8})],
)
def test_training_a_recipe_changes_no_global_switch(tmp_path, monkeypatch, recipe, data, given):
    monkeypatch.chdir(tmp_path)
    recipe_runs.write_inputs(tmp_path)
    lines = [f'"well, text {n}",{n % 2}' for n in range(50)]
    (tmp_path / "quoted.csv").write_text("\n".join(["text,label", *lines]))
    folder, before = Folder("run"), switches()
    given = {**given, "steps": 2, "threads": before["threads"] + 1}
    chosen = choices.resolve(registry.named(recipe), folder, [data], given)
    assert assembly.assemble(folder, chosen).fit().step == 2
    assert switches() == before


def test_a_quiet_run_prints_only_warnings(tmp_path, capfd):
    toy.run(tmp_path, steps=2, quiet=True, evals=toy.val()).fit()
    assert capfd.readouterr() == ("", "")
    toy.run(tmp_path, steps=3, quiet=True, evals=toy.val(), deterministic=False).fit()
    assert [line.split()[0] for line in capfd.readouterr().err.splitlines()] == ["warning:"]


def test_quiet_is_for_one_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe_runs.write_inputs(tmp_path)
    assert cli(*recipe_runs.command("ctr", "run"), "--quiet").err == ""
    assert "Finished" in cli("resume", "run", "--steps=5").err
