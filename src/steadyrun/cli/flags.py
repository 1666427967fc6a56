"""Flags made from declared settings, and the arguments and output that commands share."""

import argparse
import itertools
import json
import re
import sys
import typing
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from steadyrun.base import console, other_names
from steadyrun.base.finite import finite
from steadyrun.base.settings import Declaration, Settings, declarations, options, parse, setting
from steadyrun.cli import process
from steadyrun.errors import BadInput
from steadyrun.recipes.job import Target

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Machine(Settings):
    """Where a trained model is used."""

    device: str = setting("auto", "auto, cpu, cuda, cuda:N, mps or xla")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "type of the forward pass; auto is 16 bits on a GPU that is quick with them"
    )
    threads: int | None = setting(None, "CPU threads", least=1, most=1024)

    def apply(self) -> None:
        process.import_torch()
        if self.threads:
            import torch

            torch.set_num_threads(self.threads)


def add_settings(
    parser: argparse.ArgumentParser,
    group: type,
    title: str | None = None,
    *,
    without: Collection[str] = (),
    silent_defaults: Collection[str] = (),
) -> None:
    """One flag per setting. A flag that is not given is absent from the parsed arguments."""
    section = parser.add_argument_group(title) if title else parser
    for declared in declarations(group).values():
        if declared.name in without:
            continue
        shown = declared.default not in (None, (), "") and declared.name not in silent_defaults
        help = declared.help + (f" (default: {declared.default})" if shown else "")
        section.add_argument(
            declared.flag, default=argparse.SUPPRESS, help=help.replace("%", "%%"), **how(declared)
        )


def given(args: argparse.Namespace, group: type) -> dict[str, Any]:
    """The checked values of those flags of `group` that were given."""
    declared = declarations(group)
    return parse(declared, {name: raw for name, raw in vars(args).items() if name in declared})


def chosen(args: argparse.Namespace, group: type[T]) -> T:
    """`group`, made from its flags."""
    return group(**given(args, group))


def parse_all(
    parser: argparse.ArgumentParser, words: list[str], **known: Any
) -> argparse.Namespace:
    """Parse, answering a wrong flag with the one that was meant."""
    # Before the parser can complain that the right flag is missing.
    if not {"-h", "--help"} & {*words}:
        _check_flags(parser, words[: [*words, "--"].index("--")])
    args, rest = parser.parse_known_intermixed_args(words, argparse.Namespace(**known))
    if rest:
        raise BadInput(f"Unknown argument {rest[0]!r}. {usage(parser)}")
    return args


def _check_flags(parser: argparse.ArgumentParser, words: list[str]) -> None:
    ours = parser._option_string_actions
    for word, following in itertools.pairwise([*words, ""]):
        flag = word.partition("=")[0]
        if flag not in ours and re.fullmatch(r"--?[a-zA-Z]\S*", word):
            names = [each[2:].replace("-", "_") for each in ours if each.startswith("--")]
            hint = other_names.hint(flag, names, as_flag=True) or f"See `{parser.prog} --help`."
            raise BadInput(f"Unknown argument {flag}. {hint}")
        is_switch = isinstance(ours.get(word), argparse.BooleanOptionalAction)
        if is_switch and following.lower() in ("true", "false") and not Path(following).exists():
            both = " or ".join(ours[word].option_strings)
            raise BadInput(f"{word} takes no value. Give {both} alone.")


def usage(parser: argparse.ArgumentParser) -> str:
    return "Usage: " + " ".join(parser.format_usage().split()[1:])


def first(parser: argparse.ArgumentParser, words: list[str], what: str) -> str:
    """The word that decides which flags there are, and so must come before them."""
    if not words or words[0].startswith("-"):
        if {"-h", "--help"} & {*words}:
            parser.parse_args(["--help"])
        parser.error(f"name {what} first")
    return words[0]


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="a run, a model folder or a hub name")
    parser.add_argument(
        "--weights", choices=["best", "latest", "ema"], help="of a run; else its best, else latest"
    )
    parser.add_argument("--step", type=int, metavar="N", help="use a run's checkpoint of this step")


def target(args: argparse.Namespace) -> Target:
    return Target(args.target, args.weights, args.step)


def check_order(parser: argparse.ArgumentParser, name: str, other: str) -> None:
    """Refuse a run in the `other` place, while what has the place of the target is none."""
    if Target(other).is_run and not Target(name).is_run and not Path(name).is_dir():
        raise BadInput(f"The run {other} comes first. {usage(parser)}")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value")


def print_json(value: object) -> None:
    print(json.dumps(finite(value)), flush=True)


def print_text(text: str, end: str = "\n") -> None:
    """Print a result. On a terminal, control characters are spelled out."""
    print(console.printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def how(declared: Declaration) -> dict[str, Any]:
    """The options of `add_argument` that follow from a setting's type."""
    kinds = [kind for kind in options(declared.type) if kind is not type(None)]
    if kinds == [bool]:
        return {"action": argparse.BooleanOptionalAction}
    words = {int: "N", float: "X", str: "TEXT"}
    spelled = [
        "|".join(map(str, typing.get_args(kind)))
        if typing.get_origin(kind) is Literal
        else words.get(kind)
        for kind in kinds
    ]
    metavar = declared.metavar or "|".join(filter(None, spelled)) or "TEXT"
    repeatable = any(typing.get_origin(kind) is tuple for kind in kinds)
    return {"metavar": metavar, "action": "append" if repeatable else "store"}
