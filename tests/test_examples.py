import runpy
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("script", "low", "high"), [("digits", 0.9, 1), ("two_tasks", 0.6, 1), ("custom_hook", 0, 0.02)]
)
def test_each_example_runs_and_learns(tmp_path, monkeypatch, capsys, script, low, high):
    monkeypatch.setattr(sys, "argv", [script, str(tmp_path)])
    runpy.run_path(str(ROOT / "examples" / f"{script}.py"))
    assert low < float(capsys.readouterr().out.split()[-1]) < high
