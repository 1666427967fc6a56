"""The commands as a Loop takes them: its variables can be set, and some commands cannot work."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from steadyrun.base import intervals
from steadyrun.control import changes
from steadyrun.control.commands import Command
from steadyrun.errors import BadInput, unknown
from steadyrun.loop.contents import Contents
from steadyrun.session.actions import Action, Actions

SETTINGS = ("save_every", "keep", "keep_every", "log_every")

_REFUSED = {
    "rewind": (
        "A script's own loop cannot go back while it runs. Branch it with "
        "`steadyrun fork RUN NEW --step N`, and run the script on NEW."
    ),
    "eval": "A Loop has no evaluation of its own. Have the script score when a variable is set.",
}


class LoopActions(Actions):
    def __init__(self, contents: Contents, *shared: Any) -> None:
        super().__init__(*shared)
        self._contents = contents

    def parsed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        variables = self._contents.settable()
        for name in values:
            if name in vars(self._contents.variables) and name not in variables:
                raise BadInput(f"{name} is not a number, a text or a flag, so it cannot be set.")
            if name not in variables and name.replace("-", "_") not in ("lr", *SETTINGS):
                raise unknown("setting or variable", name, {"lr", *SETTINGS, *variables})
        return changes.parse(values, variables)

    def prepare(self, command: Command) -> Action:
        if command.name in _REFUSED:
            raise BadInput(_REFUSED[command.name])
        if command.name != "set":
            return super().prepare(command)
        variables, rate = vars(self._contents.variables), self._contents.rate
        values = self.parsed(command.values)
        mine = {name: values.pop(name) for name in list(values) if name in variables}
        check_intervals(values)
        if "lr" in values and command.at is None:
            rate.check()
        settings = super().prepare(replace(command, values=values))

        def carry_out() -> None:
            if "lr" in values:
                rate.set(values["lr"])
            settings.carry_out()
            variables.update(mine)

        return Action(carry_out, lasting=True)


def check_intervals(values: Mapping[str, Any]) -> None:
    for name in SETTINGS:
        if (intervals.epochs(values.get(name)) or 0) % 1:
            raise BadInput(
                f"A Loop counts whole epochs. Give {name} in those, in steps or as a time."
            )
