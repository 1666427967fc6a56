import re
import runpy
import sys

import pytest

import steadyrun as sr
from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("script", "low", "high"), [("digits", 0.9, 1), ("two_tasks", 0.6, 1), ("custom_hook", 0, 0.02)]
)
def test_each_example_runs_and_learns(tmp_path, monkeypatch, capsys, script, low, high):
    monkeypatch.setattr(sys, "argv", [script, str(tmp_path)])
    runpy.run_path(str(ROOT / "examples" / f"{script}.py"))
    assert low < float(capsys.readouterr().out.split()[-1]) < high


def test_the_readmes_example_runs(tmp_path, spawn):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    spawn("-c", example, cwd=tmp_path).finish()
    [run] = (tmp_path / "runs").iterdir()
    assert sr.status(run).state == "finished"
    assert sr.status(run).best["step"] > 0
