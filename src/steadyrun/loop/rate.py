"""`set lr=`: scale the rate around each optimizer step, so that no scheduler sees the change."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from steadyrun.errors import BadInput


class Rate:
    def __init__(self) -> None:
        # The rate that was asked for, and the script's own at that time. Their quotient is not
        # kept, because multiplying by it would miss the rate that was asked for by a bit.
        self.scale: tuple[float, float] | None = None
        self._optimizers: Sequence[Optimizer] = ()
        self._handles: list[RemovableHandle] = []
        self._unscaled: dict[int, tuple[dict[str, Any], Any]] = {}

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Scale these from now on. Until a rate is set, they are left untouched."""
        self.release()
        self._optimizers = optimizers
        for optimizer in optimizers if self.scale else ():
            self._handles.append(optimizer.register_step_pre_hook(self._apply))
            self._handles.append(optimizer.register_step_post_hook(self._undo))

    def release(self) -> None:
        self._undo()
        while self._handles:
            self._handles.pop().remove()

    @property
    def present(self) -> float | None:
        """The rate in force for the first group. Safe to read from another thread."""
        own = self._own()
        return own if own is None else float(self._scaled(own))

    def check(self) -> None:
        if self._own() is None:
            raise BadInput(
                "No optimizer with a rate is named in state=. Name one, or make lr a variable."
            )
        if not self._own():
            raise BadInput("The script's rate is 0 at this step, so it cannot be scaled.")

    def set(self, lr: float) -> None:
        self.check()
        self.scale = lr, self._own() or 1.0
        self.follow(self._optimizers)

    def _own(self) -> float | None:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                if (lr := self._unscaled.get(id(group), (group, group.get("lr")))[1]) is not None:
                    return float(lr)
        return None

    def _scaled(self, lr: Any) -> Any:
        return self.scale[0] * (lr / self.scale[1]) if self.scale else lr

    def _apply(self, optimizer: Optimizer, *call: object) -> None:
        for group in optimizer.param_groups:
            # A subclass that calls its parent's step comes here twice.
            if id(group) not in self._unscaled and group.get("lr") is not None:
                self._unscaled[id(group)] = group, group["lr"]
                group["lr"] = self._scaled(group["lr"])

    def _undo(self, *call: object) -> None:
        for group, lr in self._unscaled.values():
            group["lr"] = lr
        self._unscaled.clear()
