"""What each command does. All that can be checked is checked before anything changes."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from steadyrun.base import console
from steadyrun.config import Config
from steadyrun.control import changes, commands
from steadyrun.control.changes import LENGTH
from steadyrun.control.commands import Command
from steadyrun.errors import BadInput, unknown
from steadyrun.runtime.world import PeerLost, World
from steadyrun.session.hook_runner import HookRunner
from steadyrun.step import own_scheduler
from steadyrun.step.best import goal_of
from steadyrun.step.plan import Plan
from steadyrun.step.state import TrainState

BUILT_IN = ("save", "eval", "pause", "continue", "stop", "rewind", "stacks")


@dataclass(frozen=True)
class Offered:
    """A command that the user or a hook provides."""

    function: Callable[..., object]
    lasting: bool


@dataclass(frozen=True)
class Action:
    carry_out: Callable[[], str | None]  # returns what to tell the sender
    lasting: bool  # it reaches the weights, so it is applied again after a crash


class Actions:
    """`configure` is told the settings after each `set`. `sets` names the evaluation sets."""

    def __init__(
        self,
        state: TrainState,
        hooks: HookRunner,
        world: World,
        offered: Mapping[str, Offered],
        sets: Collection[str],
        configure: Callable[[Config], None],
    ) -> None:
        # Each name of BUILT_IN is added by the owner of what it acts on.
        self.built_in: dict[str, Callable[..., str | None]] = {}
        self._state, self._hooks, self._world = state, hooks, world
        self._offered, self._sets, self._configure = offered, sets, configure

    def parsed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The checked values of a `set`."""
        return changes.parse(values)

    def prepare(self, command: Command) -> Action:
        """Raises `BadInput` for a command that must be refused."""
        if command.name == "set":
            return self._set(command)
        if function := self.built_in.get(command.name):
            arguments = commands.bind(function, command, skip=0)
            return Action(lambda: function(**arguments), lasting=False)
        if command.name not in self._offered:
            raise unknown("command", command.name, ["set", *BUILT_IN, *self._offered])
        offered = self._offered[command.name]
        arguments = commands.bind(offered.function, command, skip=1)
        return Action(lambda: self._call(command.name, arguments), offered.lasting)

    def changed_plan(self, state: TrainState, values: Mapping[str, Any]) -> Plan:
        """The plan that `state` would have after a `set`, or `BadInput`."""
        plan = state.plan.changed(values, state.progress, state.given)
        if plan.own_scheduler:
            own_scheduler.check_no_schedule(plan.config, values)
        scored_sets = {name.partition("/")[0] for name in state.progress.scores}
        if scored_sets.issuperset(self._sets):  # else the next evaluation tells
            goal_of(plan.config, state.progress.scores)
        return plan

    def _set(self, command: Command) -> Action:
        state, values = self._state, command.values
        plan = self.changed_plan(state, values)
        step, total = command.at or state.step, values.get("steps")
        if command.origin == "send" and isinstance(total, int) and total < step:
            raise BadInput(f"steps is a total, and the run will have completed {step} by then.")

        def carry_out() -> None:
            state.plan, state.progress.exhausted = plan, False
            self._configure(plan.config)
            if plan.level < 0.01 and values.keys() & LENGTH:
                console.warn(
                    f"The new steps go on from a rate of {plan.rate(step):.3g}, where the "
                    "schedule had brought it. For a higher one, set the schedule to constant, or "
                    "give a finished run a new --lr along with its new total."
                )

        return Action(carry_out, lasting=True)

    def _call(self, name: str, arguments: dict[str, Any]) -> str | None:
        """Run a user's command. If it fails on any rank, all refuse it."""
        result, failure = None, None
        try:
            result = self._hooks.call(("command", name), self._offered[name].function, **arguments)
        except PeerLost:
            raise
        except BadInput as error:
            failure = str(error)
        except (Exception, SystemExit) as error:  # such as from an argument parser
            failure = f"{name} raised {type(error).__name__}: {error}"
        if failures := [message for message in self._world.gather(failure) if message]:
            raise BadInput(failures[0])
        return None if result is None else str(result)
