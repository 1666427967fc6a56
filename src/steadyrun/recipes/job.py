"""What a recipe is handed, and what it hands back. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from steadyrun.base import console, files
from steadyrun.base.settings import Settings, setting
from steadyrun.store.folder import holds_run

if TYPE_CHECKING:
    import torch
    from torch import nn

    import steadyrun as sr

OptimizerName = Literal["adamw", "adam", "sgd", "adafactor", "muon"]


@dataclass(frozen=True, kw_only=True)
class Common(Settings):
    """The flags that every recipe reads."""

    val: tuple[str, ...] = setting((), "data to score; repeatable", metavar="[NAME=]DATA")
    val_fraction: float | None = setting(
        None, "share of the data to hold out if there is no --val; 0 for none", least=0, below=1
    )
    eval_examples: int | None = setting(None, "score this many examples of each set", least=1)
    optimizer: OptimizerName | None = setting(None, "the optimizer")
    freeze: tuple[str, ...] = setting((), "parameters not to train; repeatable", metavar="PATTERN")
    init_from: str | None = setting(
        None, "a run or a weights file to take the first parameters from", metavar="SOURCE"
    )
    init_only: tuple[str, ...] = setting((), "take only these parameters", metavar="PATTERN")
    init_rename: tuple[str, ...] = setting(
        (), "rename a prefix of the source's parameters; repeatable", metavar="OLD=NEW"
    )
    notes: str = setting("", "a note to keep with the run")


@dataclass(frozen=True)
class Request:
    """One start of `steadyrun train`."""

    data: tuple[str, ...]
    common: Common
    chosen: Mapping[str, Any]  # the fields of Config that a flag, a file or the run has set
    device: torch.device
    assets: Mapping[str, bytes]  # what the first start put in Job.assets; empty at that start
    # The identity that this start will be held against; empty in a new run or a fresh fork.
    identity: Mapping[str, Any] = field(default_factory=dict)

    @property
    def needs_one_pass(self) -> bool:
        """Sharding needs as many passes on each rank, and compiling needs few shapes."""
        return self.chosen.get("parallel") == "fsdp" or bool(self.chosen.get("compile"))


@dataclass(frozen=True, kw_only=True)
class Job:
    """A run, ready to be built. The command line adds the optimizer and applies `--freeze`."""

    model: nn.Module
    tasks: sr.Task | Mapping[str, sr.Task]
    evals: Mapping[str, sr.Eval]
    # Values for settings left open, of Config, Common or the recipe. The run records them.
    defaults: Mapping[str, Any]
    # What must stay the same for the run to go on, beyond the data and the shapes of the model.
    identity: Mapping[str, Any]
    # Small files that, with the weights, rebuild the model: vocabulary, architecture, labels.
    assets: Mapping[str, bytes]
    hooks: Mapping[str, sr.Hook] = field(default_factory=dict)
    # Choices made for this machine, on which rounding depends.
    machine: Mapping[str, Any] = field(default_factory=dict)
    # Words that --freeze accepts, and the patterns that they stand for.
    freeze_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Replaces the stock optimizer: (model, name, lr, weight_decay) -> one, or a dict of them.
    optimizer: Callable[[nn.Module, OptimizerName, float, float], Any] | None = None
    # False when the frozen parameters come from a pinned source, so checkpoints leave them out.
    save_frozen: bool = True


@dataclass(frozen=True)
class Target:
    """A run folder, an exported or other model folder, or a Hugging Face name."""

    name: str
    weights: Literal["best", "latest", "ema"] | None = None
    step: int | None = None

    def __post_init__(self) -> None:
        if self.name.startswith("~"):  # no shell has expanded a name from Python
            object.__setattr__(self, "name", str(files.expanded(self.name)))

    @property
    def is_run(self) -> bool:
        return holds_run(Path(self.name))


@dataclass(frozen=True)
class Scoring:
    """A loaded model and how to score it."""

    model: nn.Module
    eval: sr.Eval
    # Turns the evaluator's scores into what `steadyrun eval` prints.
    present: Callable[[dict[str, float]], dict[str, Any]] = dict


def load_target(target: Target, model: nn.Module) -> None:
    """Load the chosen weights of a run into `model`, and say which they are."""
    import steadyrun as sr

    weights = sr.load_weights(target.name, model, which=target.weights, step=target.step)
    kind = {"best": "best", "latest": "raw", "ema": "averaged"}[weights.which]
    console.say(f"Using the {kind} weights of {target.name}, from step {weights.step}.")
