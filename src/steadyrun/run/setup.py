"""Everything that the user gave to `Run`, checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from steadyrun.config import Config
from steadyrun.errors import BadInput, unknown
from steadyrun.restore.warm_start import WarmStart
from steadyrun.session.actions import Offered
from steadyrun.session.identity import About
from steadyrun.step.state import has_state
from steadyrun.step.task import Eval, Task
from steadyrun.store.folder import Folder


@dataclass(frozen=True, kw_only=True)
class Setup:
    folder: Folder
    model: nn.Module
    optimizer: Any
    tasks: Mapping[str, Task]
    named_tasks: bool  # given as a dict, so each is logged by name
    evals: Mapping[str, Eval]
    config: Config
    hooks: Mapping[str, Callable[..., object]]
    state: Mapping[str, Any]
    commands: dict[str, Offered]
    init_from: WarmStart | None
    about: About
    save_frozen: bool
    compiler: Callable[[Any], Any] | None = None  # of a model that came from `torch.compile`
    torch_seed: int = 0  # what `torch.manual_seed` was last given
    # As the script made the model, before any hook or restore has changed it.
    frozen: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise BadInput(f"The model is a {type(self.model).__name__}. Expected an nn.Module.")
        if any(map(nn.parameter.is_lazy, self.model.parameters())):
            raise BadInput(
                "The model has lazy layers. Call it on a batch first, to give them sizes."
            )
        if not isinstance(self.config, Config):
            raise BadInput("Expected config=steadyrun.Config(steps=..., ...).")
        for name, hook in self.hooks.items():
            if not callable(hook):
                raise BadInput(f"Expected the hook {name!r} to be a function of (run, event).")
        for name, spec in self.evals.items():
            if not name or "/" in name or name in ("task", "time"):
                raise BadInput(f"An evaluation set cannot be named {name!r}. Use a plain word.")
            if has_state(spec.data) and any(spec.data is task.data for task in self.tasks.values()):
                raise BadInput(f"Scoring {name!r} would move its task on. Give it its own copy.")
        best = self.config.best
        if best and best != "never" and (scored := best.partition("/")[0]) not in self.evals:
            raise unknown("evaluation set for the best weights", scored, self.evals)
        if self.config.patience and not self.evals:
            raise BadInput("patience needs something to score. Add an evaluation set named val.")
