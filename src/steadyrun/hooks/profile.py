"""Chrome traces of single steps, and the model's graph for TensorBoard."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from steadyrun import events
from steadyrun.base import console, files, intervals
from steadyrun.hooks.wrappers import every, reporting
from steadyrun.run.run import Run
from steadyrun.runtime.devices import borrowed_generators

_TOP_OPERATORS = 12


class Profile:
    """Trace a step every `interval`, and on the `profile` command, into `traces/`.

    With `graph`, the model's graph goes to TensorBoard at its first call. Only reports.
    """

    def __init__(self, interval: intervals.Interval = "never", *, graph: bool = False) -> None:
        self._periodically = every(interval, lambda run, event: self._ask(run))
        self._graph = graph
        self._asked = False
        self._profiler: Any = None  # holds a step that is traced and not yet written
        self._safely = reporting(self._handle)

    def __call__(self, run: Run, event: events.Event) -> None:
        self._safely(run, event)

    def _handle(self, run: Run, event: events.Event) -> None:
        if isinstance(event, events.Start):
            run.command(self._command, name="profile", lasting=False)
            if self._graph and run.is_chief:
                _watch_for_graph(run)
        elif isinstance(event, events.Step) and self._profiler:
            profiler, self._profiler = self._profiler, None
            _write(run, profiler, event.step)
        self._periodically(run, event)

    def _command(self, run: Run) -> str:
        self._ask(run)
        return f"Tracing step {run.step + 1} into {run.folder / 'traces'}."

    def _ask(self, run: Run) -> None:
        self._asked = run.is_chief

    @contextlib.contextmanager
    def _around_step(self) -> Iterator[None]:
        """Only the step is traced: an evaluation or a pause before it could fill the memory."""
        with contextlib.ExitStack() as stack:
            if self._asked:
                self._asked = False
                try:
                    with warnings.catch_warnings(action="ignore"):
                        profiler = torch.profiler.profile(record_shapes=True)
                        self._profiler = stack.enter_context(profiler)
                except RuntimeError as error:  # a trace must not end the run
                    console.warn(f"Cannot trace this step: {error}")
            yield


def _write(run: Run, profiler: Any, step: int) -> None:
    files.make_folder(run.folder / "traces")
    path = run.folder / "traces" / f"step-{step:08}.json"
    profiler.export_chrome_trace(str(path))
    clock = "self_device_time_total" if run.device.type == "cuda" else "self_cpu_time_total"
    operators = sorted(profiler.key_averages(), key=lambda op: -getattr(op, clock))
    spent = [(getattr(op, clock) / 1e3, op.count, op.key) for op in operators]
    total = sum(ms for ms, _, _ in spent) or 1
    lines = [f"{ms / total:8.1%} {ms:9.2f} ms {n:6} x {op}" for ms, n, op in spent[:_TOP_OPERATORS]]
    console.say("\n".join([f"Top operators of step {step}; the trace is {path}", *lines]))


def _watch_for_graph(run: Run) -> None:
    """The loss may call any part of the model, so the first outermost call is what is drawn."""
    removers: list[Callable[[], None]] = []

    def draw(module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        for remove in removers:
            remove()
        reporting(lambda run, event: _write_graph(run, module, args))(run, events.Event(run.step))

    removers += [module.register_forward_pre_hook(draw).remove for module in run.model.modules()]


def _write_graph(run: Run, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
    from torch.utils.tensorboard import SummaryWriter

    # A copy, with generators of its own: this is in the middle of a forward pass that counts.
    with (
        borrowed_generators(run.device),
        warnings.catch_warnings(action="ignore"),
        contextlib.closing(SummaryWriter(run.folder / "tensorboard" / "graph")) as writer,
    ):
        writer.add_graph(copy.deepcopy(module).eval(), list(args), use_strict_trace=False)
