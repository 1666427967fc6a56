"""pdb, between two steps."""

import pdb
import sys
from typing import Any

from steadyrun.base import console


class _Debugger(pdb.Pdb):
    def do_run(self, rest: str) -> None:
        """`run` is the user's run here. pdb's own command of that name would end it."""
        self.default(f"run{rest}")


def enter(run: Any) -> None:
    model = run.model  # noqa: F841
    console.alert("Debugger: `run` and `model` are at hand; `c` goes on training.")
    _Debugger(nosigint=True).set_trace(sys._getframe())
