"""Watch what the losses, hooks and data of a `Run` can reach."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from steadyrun.proof.unsaved import Roots, Unsaved, Watch, data_root, hook_roots
from steadyrun.step.state import has_state
from steadyrun.step.task import Task

_REMEDY = "Name it in state=, or keep a number in a dict that is named there, or in a buffer."


class RunWatch:
    """`optimizers` gives those of the run, once they are made. `state` is as the user named it."""

    def __init__(
        self,
        model: nn.Module,
        tasks: Mapping[str, Task],
        hooks: Mapping[str, Any],
        optimizers: Callable[[], Mapping[str, Any]],
        state: Mapping[str, Any],
        excused: Sequence[str],
    ) -> None:
        self._model, self._tasks, self._optimizers, self._state = model, tasks, optimizers, state
        self._hooks = hook_roots(hooks)
        self._unsaved, self._watch = Unsaved(self._saved, excused, _REMEDY), Watch(due=1)

    def stepped(self, step: int) -> None:
        self._watch.turns += 1
        if self._watch.turns == self._watch.due:
            self._unsaved.look(self._watch, step, self._roots)

    def _saved(self) -> list[Any]:
        streams = (task.data for task in self._tasks.values())
        read_again = [data for data in streams if has_state(data) or isinstance(data, Iterator)]
        return [*self._named().values(), *filter(has_state, self._hooks.values()), *read_again]

    def _named(self) -> dict[str, Any]:
        made = {"optimizer" if k == "main" else k: v for k, v in self._optimizers().items()}
        return {**self._state, **made, "model": self._model}

    def _roots(self) -> Roots:
        roots = self._named()
        for name, task in self._tasks.items():
            prefix = f"tasks[{name!r}]." if len(self._tasks) > 1 else ""
            roots |= {prefix + part: getattr(task, part) for part in ("loss", "collate", "share")}
            roots |= data_root(f"{prefix}data", task.data)
        return roots | self._hooks, set()
