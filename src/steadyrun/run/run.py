"""`Run`: the public face of the runner, for scripts and for their hooks."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from steadyrun import events
from steadyrun.base import console
from steadyrun.base.intervals import Interval
from steadyrun.config import Config
from steadyrun.control.commands import Command, check_signature
from steadyrun.control.signals import Signals
from steadyrun.errors import BadInput, Error, Interrupted
from steadyrun.proof import trial
from steadyrun.restore.warm_start import WarmStart
from steadyrun.run import replay
from steadyrun.run.setup import Setup
from steadyrun.run.trainer import Trainer
from steadyrun.runtime import torch_private
from steadyrun.runtime.devices import autocast, borrowed_generators, training_switches
from steadyrun.runtime.world import World
from steadyrun.session.actions import BUILT_IN, Offered
from steadyrun.session.identity import About
from steadyrun.session.stateful import stateful
from steadyrun.step import evaluator
from steadyrun.step.module import frozen_names
from steadyrun.step.task import Task
from steadyrun.store.folder import Folder, Location

Hook = Callable[["Run", events.Event], object]
F = TypeVar("F", bound=Callable[..., object])


@dataclass(frozen=True)
class Result:
    step: int
    state: Literal["finished", "stopped"]
    scores: Mapping[str, float | None]  # of the last evaluation that counted
    best_step: int | None
    best_score: float | None


class Run:
    """A folder, and what to train in it. `fit()` begins the run, or carries it on.

    `optimizer` makes one optimizer, or a dict of them, from the model. `tasks` is a `Task` or a
    dict of them. `evals` maps names to data or to `Eval`s. `hooks` are called as `hook(run,
    event)`. `state` names what else to save: things with `state_dict` and `load_state_dict`,
    tensors, arrays, random generators, and lists, dicts, sets and deques.
    `init_from` gives a new run its first parameters. Without `save_frozen`, checkpoints hold only
    a checksum of frozen parameters, which the script must then supply at each start.
    """

    def __init__(
        self,
        folder: Location,
        model: nn.Module,
        *,
        optimizer: Any,
        tasks: Task | Mapping[str, Task],
        config: Config,
        evals: Mapping[str, Any] | None = None,
        hooks: Mapping[str, Hook] | None = None,
        state: Mapping[str, Any] | None = None,
        init_from: Location | WarmStart | None = None,
        about: About | None = None,
        save_frozen: bool = True,
    ) -> None:
        named = tasks if isinstance(tasks, Mapping) else {"train": tasks}
        if not named or not all(isinstance(task, Task) for task in named.values()):
            raise BadInput("Expected tasks=Task(data, loss), or a dict of tasks by name.")
        for what, given in (("evals", evals), ("hooks", hooks), ("state", state)):
            if not isinstance(given, Mapping | None):
                raise BadInput(f"Expected {what} as a dict by name, not a {type(given).__name__}.")
        if not isinstance(init_from, WarmStart | None):
            init_from = WarmStart(init_from)
        compiler = None
        if (inner := torch_private.uncompiled(model)) is not None:
            # The wrapper from torch.compile would put its own prefix on every saved name.
            compiler = torch_private.compiler_of(model)
            model, config = inner, replace(config, compile=True)
        self._setup = Setup(
            folder=Folder(trial.folder_for(folder)),
            model=model,
            optimizer=optimizer,
            tasks=dict(named),
            named_tasks=named is tasks,
            evals={k: evaluator.complete(k, v, named) for k, v in (evals or {}).items()},
            config=config,
            hooks=dict(hooks or {}),
            state={name: stateful(name, thing) for name, thing in (state or {}).items()},
            commands={},
            init_from=init_from,
            about=about or About(),
            save_frozen=save_frozen,
            compiler=compiler,
            torch_seed=torch.initial_seed(),
        )
        self._setup.frozen.extend(frozen_names(model))
        self._trainer: Trainer | None = None

    def fit(self, *, since: float | None = None) -> Result:
        """Train to the end, or until a `stop` command. The model then holds the latest weights.

        A signal or `max_time` saves, and raises `Interrupted`. `max_time` counts from this call,
        or from `since`, a `time.time()`.
        """
        return self._fit(self._setup, since)

    def replay(self, folder: Location) -> Result:
        """Train again in a new folder from step 0 and the journal, without mirror or notices.

        Raises `Error`, naming the first step that differs, unless it ends with the same bits.
        """
        world = World.join(self._setup.config.device)
        check = world.on_chief(lambda: replay.prepare(self._setup.folder, Folder(folder)))
        hooks = {
            k: hook for k, hook in self._setup.hooks.items() if getattr(hook, "inherited", True)
        }
        result = self._fit(
            replace(self._setup, folder=check.copy, hooks={**hooks, "replay": check}), None
        )
        world.on_chief(check.compare)
        return result

    def command(self, function: F, *, name: str | None = None, lasting: bool = True) -> F:
        """Offer `function(run, ...)` to `steadyrun send`. Its annotations convert the words sent.

        A `lasting` command is applied again at its step after a crash, and in a replay; what it
        changes must be part of the saved state. What it returns is the sender's answer.
        """
        if (name := name or function.__name__) in ("set", *BUILT_IN):
            raise BadInput(f"{name} is a built-in command. Choose another name.")
        check_signature(function)
        self._setup.commands[name] = Offered(function, lasting)
        return function

    # For hooks and commands

    @property
    def folder(self) -> Path:
        return (self._trainer.setup if self._trainer else self._setup).folder.path

    @property
    def model(self) -> nn.Module:
        return self._setup.model

    @property
    def optimizers(self) -> Mapping[str, torch.optim.Optimizer]:
        """By name; a lone one is "main"."""
        return self._built().module.optimizers.named

    @property
    def config(self) -> Config:
        """The settings in force, live changes included."""
        return self._trainer.state.config if self._trainer else self._setup.config

    @property
    def step(self) -> int:
        return self._started().state.step

    @property
    def epoch(self) -> int:
        """Passes over the data that are complete."""
        return int(self._started().state.progress.epochs)

    @property
    def device(self) -> torch.device:
        return self._started().session.world.device

    @property
    def is_chief(self) -> bool:
        """Whether this is rank 0. Hooks run on every rank."""
        return self._started().session.world.is_chief

    @property
    def stopping(self) -> bool:
        """Whether a signal or the time limit is waiting, so that long work should be cut short."""
        return self._started().session.stopping()

    def agree(self, flag: bool) -> bool:
        """True on every rank if `flag` is true on any. Every rank must call it."""
        return self._started().session.world.any(flag)

    def log(self, values: Mapping[str, Any]) -> None:
        """Add numbers to this step's row of metrics."""
        self._started().session.logger.add(values)

    def send(self, command: str, /, *args: Any, at: int | None = None, **values: Any) -> None:
        """Steer from a hook, as `steadyrun.send` does. It takes effect at the end of this step."""
        request = Command.from_words(command, args, values=values, at=at, origin="hook")
        self._started().session.steering.from_hooks.append(request)

    @contextlib.contextmanager
    def inference(self) -> Iterator[nn.Module]:
        """The model as it is scored: eval mode, no gradients, averaged weights, whole parameters.

        Every rank must enter; only rank 0 is sure to hold the parameters.
        """
        trainer = self._built()
        with trainer.scoring_weights():
            model = trainer.module.parallel.whole()
            with autocast(self.config.precision, self.device):
                yield model

    def _started(self) -> Trainer:
        if self._trainer is None:
            raise Error("The run has not started. This is for hooks and commands, during fit().")
        return self._trainer

    def _built(self) -> Trainer:
        if not (trainer := self._started()).is_built:
            raise Error("The optimizers are not made yet on Opening. Wait for the Start event.")
        return trainer

    def _is_due(self, interval: Interval) -> bool:
        return self._started().state.is_due(interval)

    def _fit(self, setup: Setup, since: float | None) -> Result:
        since, signals = since or time.time(), Signals()
        world = World.join(setup.config.device)
        with (
            console.quiet(setup.config.quiet),
            signals.caught(),
            borrowed_generators(world.device),
            training_switches(setup.config, world.device),
        ):
            trainer = self._trainer = Trainer(setup, self, world, signals, since)
            ending = trainer.fit()
        if ending == "stopped" and (exit_status := trainer.session.steering.exit_status):
            raise Interrupted(exit_status)
        progress, best = trainer.state.progress, trainer.state.best
        return Result(progress.step, ending, progress.scores, best.step, best.score)
