"""A progress bar on a terminal, and plain lines anywhere else."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from steadyrun.base import console

_LINE_SECONDS = 5.0


@dataclass(frozen=True)
class Readout:
    step: int
    total: int | None
    loss: float | None
    smoothed: float | None
    lr: float | None
    rates: Mapping[str, float]
    seconds_left: float | None

    @property
    def position(self) -> str:
        return f"step {self.step}" + (f"/{self.total}" if self.total is not None else "")

    @property
    def details(self) -> str:
        parts = []
        if self.loss is not None and self.smoothed is not None:
            parts.append(f"loss {self.loss:.4g} (smoothed {self.smoothed:.4g})")
        if self.lr is not None:
            parts.append(f"lr {self.lr:.3g}")
        if self.rates:
            name, rate = list(self.rates.items())[-1]  # the task's own unit, if it has one
            parts.append(f"{rate:,.{0 if rate >= 100 else 1}f} {name.removesuffix('_per_s')}/s")
        if self.seconds_left:
            parts.append(f"{console.duration(self.seconds_left)} left")
        return "  ".join(parts)


class Display:
    def __init__(self, read: Callable[[], Readout]) -> None:
        self._read = read
        self._live: Any = None
        self._shown = -math.inf

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        if not console.on_terminal():
            yield
            return
        from rich.console import Console
        from rich.live import Live

        terminal = Console(stderr=True, soft_wrap=True)
        self._live = Live(
            console=terminal, get_renderable=self._bar, transient=True, redirect_stdout=False
        )
        try:
            self._live.start()
            yield
        finally:
            with contextlib.suppress(OSError):  # the terminal may be gone
                self._live.stop()
            self._live = None

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        if live := self._live:
            live.stop()
        yield
        if live:
            live.start()

    def stepped(self, last: bool) -> None:
        if last or (not self._live and time.monotonic() - self._shown >= _LINE_SECONDS):
            self._shown, readout = time.monotonic(), self._read()
            console.say(f"{readout.position}  {readout.details}")

    def _bar(self) -> Any:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        readout, line = self._read(), Table.grid(padding=(0, 1))
        bar = ProgressBar(readout.total, readout.step, width=16)
        line.add_row(Text(readout.position, no_wrap=True), bar, Text(readout.details))
        return line
