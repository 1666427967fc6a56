"""Messages and progress on standard error. Users' text is never markup or a control sequence."""

import contextlib
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from steadyrun.base import launcher

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PLAIN_LINE_SECONDS = 10.0

_quiet = False


def printable(text: str) -> str:
    """`text` with control characters spelled out; line breaks and tabs stay."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


@contextlib.contextmanager
def errors_only(library: str) -> Iterator[None]:
    """Inside, a library logs no warnings or advice."""
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def quiet(wanted: bool) -> Iterator[None]:
    """Inside, if `wanted`, only warnings are printed."""
    global _quiet
    before, _quiet = _quiet, _quiet or wanted
    try:
        yield
    finally:
        _quiet = before


def say(message: str, *, any_rank: bool = False) -> None:
    """Tell the user something. Of several processes only the first speaks."""
    if not _quiet:
        alert(message, any_rank=any_rank)


def alert(message: str, *, any_rank: bool = False) -> None:
    """As `say`, for what even a quiet run must tell."""
    if sys.stderr is not None and (any_rank or _is_first()):
        # A closed or full terminal must not end a run.
        with contextlib.suppress(OSError, ValueError):
            encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
            safe = printable(message).encode(encoding, "backslashreplace").decode(encoding)
            sys.stderr.write(safe + "\n")
            sys.stderr.flush()


def warn(message: str, *, any_rank: bool = False) -> None:
    alert(f"warning: {message}", any_rank=any_rank)


def on_terminal() -> bool:
    return not _quiet and _is_first() and sys.stderr is not None and sys.stderr.isatty()


@contextlib.contextmanager
def progress(label: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield `advance(amount)`, which moves a bar, or off a terminal prints a line now and then."""
    if on_terminal():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(escape(printable(label)), total=total)
            yield lambda amount: bar.advance(task, amount)
        return

    done, shown = 0.0, time.monotonic()

    def advance(amount: float) -> None:
        nonlocal done, shown
        done += amount
        if time.monotonic() - shown >= _PLAIN_LINE_SECONDS:
            shown = time.monotonic()
            say(f"{label}: {done / total:.0%}" if total else f"{label}: {done:,.0f}")

    yield advance


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.0f}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"


def size(count: float) -> str:
    """A number of bytes, as people write it."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def listed(names: Sequence[str], most: int) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _is_first() -> bool:
    return launcher.place().rank == 0
