"""What `generate` and `chat` share: their flags, their model, and the lines that are typed."""

from __future__ import annotations

import argparse
import contextlib
import io
import sys
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from steadyrun.base import console
from steadyrun.cli import flags
from steadyrun.models.generation.sampling import Engine, Sampling

if TYPE_CHECKING:
    from steadyrun.recipes.lm.loading import Loaded


def add_flags(parser: argparse.ArgumentParser, *, without: Collection[str] = ()) -> None:
    flags.add_json(parser)
    flags.add_settings(parser, Sampling, "sampling", without=without)
    flags.add_settings(parser, Engine, "machine", without=("weights", "step"))
    flags.add_settings(parser, flags.Machine, without=("device", "precision"))


def load(args: argparse.Namespace) -> Loaded:
    options = flags.chosen(args, Engine)
    flags.chosen(args, flags.Machine).apply()
    from steadyrun.recipes.lm import engine

    return engine.load(args.target, options)


def accept_any_input() -> None:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def typed_lines() -> Iterator[str]:
    if sys.stdin and sys.stdin.isatty() and sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives `input` editing and a history

        console.say("Type a prompt. Ctrl-C cuts an answer short, and Ctrl-D ends.")
        with contextlib.suppress(EOFError):
            while True:
                yield input("> ")
    else:
        yield from (line.rstrip("\r\n") for line in sys.stdin or ())
