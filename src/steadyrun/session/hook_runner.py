"""Tell the user's hooks what happens."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch

from steadyrun import events
from steadyrun.base import console
from steadyrun.base.seeds import key
from steadyrun.runtime.devices import borrowed_generators, seed_generators
from steadyrun.step.state import TrainState


class HookRunner:
    """`handle` is the first argument of each hook. `wait_for_copy` is that of the save in hand.

    With `keep_generators`, the global generators are the script's, and no hook may move them.
    """

    def __init__(
        self,
        hooks: Mapping[str, Callable[..., object]],
        handle: object,
        state: TrainState,
        device: torch.device,
        wait_for_copy: Callable[[], None],
        *,
        keep_generators: bool = False,
    ) -> None:
        self._keep_generators = keep_generators
        self.named, self._handle, self._state = hooks, handle, state
        self._device, self._wait_for_copy = device, wait_for_copy

    def emit(self, event: events.Event) -> None:
        with self._borrowing():
            for name, hook in self.named.items():
                self.call(("hook", name, type(event).__name__, event.step), hook, event)

    def call(
        self,
        tags: tuple[str | int, ...],
        function: Callable[..., object],
        /,
        *args: object,
        **kw: object,
    ) -> object:
        """A user's function gets randomness of its own, by `tags`, and may change the weights."""
        self._wait_for_copy()
        seed_generators(key(self._state.given.seed, self._state.step, *tags), self._device)
        return function(self._handle, *args, **kw)

    @contextlib.contextmanager
    def around_step(self) -> Iterator[None]:
        """For our own hooks that must enclose the work of a step, and nothing else."""
        with contextlib.ExitStack() as stack:
            for hook in self.named.values():
                if hasattr(hook, "_around_step"):
                    stack.enter_context(hook._around_step())
            yield

    def trouble(self, message: str) -> None:
        console.warn(message)
        self.emit(events.Trouble(self._state.step, message))

    def tell_of_failure(self, step: int, error: BaseException) -> None:
        """Every hook hears of it, even if another one fails in turn."""
        for name, hook in self.named.items():
            try:
                with self._borrowing():
                    hook(self._handle, events.End(step, "failed", error))
            except Exception as second:
                console.warn(f"The hook {name} failed as well: {second!r}")

    def _borrowing(self) -> contextlib.AbstractContextManager[None]:
        if self._keep_generators and self.named:
            return borrowed_generators(self._device)
        return contextlib.nullcontext()
