"""`steadyrun check` passes what resumes exactly, and names what does not."""

import contextlib
import json
import os
import runpy
import sys

import pytest

import steadyrun as sr
from steadyrun.cli.main import run_command
from steadyrun.tools import check as checking
from tests import toy
from tests.compatibility import recipe_runs
from tests.proof import culprits
from tests.support import ROOT, cli, wait_until

pytestmark = pytest.mark.slow


def _as_a_process(command, environment):
    os.environ.update(environment)
    sys.argv = command
    if command[0] == "train":
        sys.exit(run_command(command))
    runpy.run_path(command[0], run_name="__main__")


@pytest.fixture
def check(child, monkeypatch):
    """Its processes are forks of a warm one, which saves the seconds that torch takes to load."""

    class Forked:
        def __init__(self, command, environment, output):
            self._child, self._output = child(_as_a_process, command, environment), output

        def wait(self):
            wait_until(lambda: not self._child.alive)
            self._output.write(self._child.output.encode())
            said.append(self._child.output)
            return self._child._process.exitcode

    def run(*words, status=None):
        outcome = cli("check", "--json", *words, status=status)
        verdict = json.loads(outcome.out or "{}")
        assert outcome.status == (0 if verdict.get("identical") else 1), outcome
        return verdict | {"said": "".join(said) + outcome.err}

    said = []
    monkeypatch.setattr(checking, "_started", lambda *args: contextlib.nullcontext(Forked(*args)))
    return run


def script(tmp_path, text):
    (path := tmp_path / "script.py").write_text(
        f"import sys, torch, steadyrun as sr\nfolder = {str(tmp_path / 'run')!r}\n{text}"
    )
    return path


@pytest.mark.parametrize("front", ["run", "loop"])
@pytest.mark.parametrize(("kind", "name"), culprits.NAMES.items())
def test_each_kind_of_unsaved_state_fails(tmp_path, check, front, kind, name):
    verdict = check("--", culprits.__file__, front, kind, tmp_path / "run")
    if (front, kind) == ("loop", "inner"):  # a Loop saves it unasked
        assert verdict["identical"]
        return
    assert verdict["differs"][0] == name
    assert name in verdict["cause"]
    assert "model/layer.weight" in verdict["differs"]
    assert verdict["first_step"] > verdict["resumed_from"][0]


@pytest.mark.parametrize(
    "example",
    ["custom_hook", "digits", "two_tasks"]
    + [f"loops/{name}" for name in ("gan", "recurrent", "dqn", "accumulation", "sam")],
)
def test_the_examples_pass_without_an_alarm(tmp_path, check, example):
    verdict = check("--steps", 24, "--", ROOT / "examples" / f"{example}.py", tmp_path / "run")
    assert (verdict["differs"], verdict["identical"]) == ([], True), verdict
    assert len(verdict["resumed_from"]) == 2
    assert "warning" not in verdict["said"]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("recipe", ["lm", "classify", "qa", "ctr"])
def test_the_recipes_pass_without_an_alarm(tmp_path, monkeypatch, check, recipe):
    monkeypatch.chdir(tmp_path)
    recipe_runs.write_inputs(tmp_path)
    text = f"lm text.txt {recipe_runs.SCRATCH} --context 8 --batch-size 4"
    monkeypatch.setitem(recipe_runs.COMMANDS, "lm", text)
    verdict = check("--steps", 9, "--", *recipe_runs.command(recipe, "run", 50), "--mirror", "far")
    assert (verdict["differs"], verdict["identical"]) == ([], True), verdict
    assert (verdict["resumed_from"], verdict["evaluations"] > 0) == ([3, 6], True)
    assert "not saved" not in verdict["said"]
    assert not (tmp_path / "run").exists()
    assert not (tmp_path / "far").exists()


def test_it_goes_past_epochs_and_evaluations_and_leaves_the_users_things_alone(tmp_path, check):
    toy.run(tmp_path / "run", steps=3).fit()
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*")}
    path = script(
        tmp_path,
        "from tests import toy\n"
        "hooks = {'mirror': sr.reporting(sr.Mirror(folder + '-mirror'))}\n"
        "toy.run(folder, steps=10**6, eval_every=110, evals=toy.val(), hooks=hooks).fit()\n"
        "open(folder + '-exported', 'w')",
    )
    verdict = check("--", path, status=0)
    assert verdict["steps"] == 116
    assert (verdict["epochs"], verdict["evaluations"]) == (31, 2)
    assert {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*")} == before
    assert list(tmp_path.glob("run-*")) == []


def test_a_script_that_is_not_seeded_is_told_so(tmp_path, check):
    text = "torch.seed()\nw = torch.rand(3)\n"
    text += "for _ in sr.Loop(folder, state={'w': w}).over(range(9)): w += 1"
    verdict = check("--", script(tmp_path, text), status=1)
    assert verdict["differs"] == ["state/w"]
    assert "Seed every generator" in verdict["cause"]


def test_a_script_that_crashes_on_resume_fails_with_its_own_words(tmp_path, check):
    text = "for i in sr.Loop(folder, state={}).over(range(9)):\n  if i == 0: late = 1\n  late"
    verdict = check("--", script(tmp_path, text), status=1)
    assert "NameError: name 'late'" in verdict["cause"]


def test_a_recipe_called_from_python_is_checked_elsewhere(tmp_path, check):
    recipe_runs.write_shop(data := tmp_path / "shop.csv", 200)
    text = f"sr.train('ctr', {str(data)!r}, run=folder, label_column='clicked', steps=6)"
    assert check("--", script(tmp_path, text), status=0)["resumed_from"] == [2, 4]
    assert not (tmp_path / "run").exists()


def test_sibling_loops_are_both_covered(tmp_path, check):
    text = (
        "w = torch.ones(1)\nloop = sr.Loop(folder, state={'w': w})\n"
        "for _ in loop.over(range(6)): w *= 1.1\nfirst = w.clone()\n"
        "for _ in loop.over(range(9)): w += first\nsr.load_weights(folder + '-missing')"
    )
    verdict = check("--", script(tmp_path, text), status=0)
    assert (verdict["steps"], verdict["resumed_from"]) == (15, [6, 10])


def test_what_cannot_be_checked_is_refused(tmp_path):
    assert "Expected a command" in cli("check", status=2).err
    assert "Cannot run" in cli("check", "--", tmp_path / "absent", status=2).err
    assert "at least 2" in cli("check", "--steps", 1, "--", "true", status=2).err
    assert "its own runs" in cli("check", "--", "steadyrun", "resume", tmp_path, status=2).err
    said = cli("check", "--", sys.executable, "-c", "print('hello')", status=1).err
    assert "started no Run" in said
    assert "hello" in said


def test_with_real_processes_it_says_what_it_covered(tmp_path):
    text = "w = torch.ones(1)\nfor _ in sr.Loop(folder, state={'w': w}).over(range(4)): w *= 1.1"
    said = cli("check", "--", sys.executable, script(tmp_path, text)).out
    assert said.startswith("Identical")
    assert "all 4 steps, with no epoch end and no evaluation" in said
    with pytest.raises(sr.BadInput, match="does not exist"):
        sr.status(tmp_path / "run")
