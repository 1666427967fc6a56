"""Show the first examples as `train lm` with the same flags would see them. Loads no weights."""

from __future__ import annotations

import argparse
import itertools
import os
import sys
from typing import TYPE_CHECKING, cast

import steadyrun as sr
from steadyrun.base import console
from steadyrun.cli import flags, train_flags
from steadyrun.errors import BadInput
from steadyrun.recipes import lm
from steadyrun.recipes.launch import choices
from steadyrun.recipes.lm.settings import Train
from steadyrun.store.folder import Folder

if TYPE_CHECKING:
    from steadyrun.text.records.encoding import Marked
    from steadyrun.text.tokenizer import Tokenizer

_TITLES = {"": "", "earlier": ", an earlier answer", "chosen": ", chosen", "rejected": ", rejected"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DATA... [--examples N] [flags of train lm]"
    parser.add_argument("data", metavar="DATA", nargs="+", help="files, folders or globs")
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="how many; else 3")
    parser.add_argument("--run", metavar="DIR", help="take the settings of this run, if it exists")
    flags.add_json(parser)
    train_flags.add(parser, lm.RECIPE)


def execute(args: argparse.Namespace) -> None:
    from steadyrun.recipes.lm.chat.data import Data
    from steadyrun.recipes.lm.chat.inspection import inspect
    from steadyrun.text.corpus import Sources

    if args.examples < 0:
        raise BadInput("--examples is a number of examples: 0 or more.")
    is_run = bool(args.run) and Folder(args.run).holds_run
    before = choices.recorded(Folder(args.run)) if is_run else {}
    chosen = choices.merge(lm.RECIPE, before, train_flags.given(args, lm.RECIPE), args.data)
    settings = cast(Train, chosen.own)
    sources = Sources.find(chosen.data, chosen.common.val, settings)
    data = Data.open(sources, settings, sr.read_assets(args.run) if is_run else {})
    found = inspect(data, args.examples)
    if args.json:
        flags.print_json(found.as_json())
        return
    in_colour = sys.stdout.isatty() and "NO_COLOR" not in os.environ
    if found.examples:
        console.say("Trained tokens are between ⟦ and ⟧.")
    for number, example in enumerate(found.examples, 1):
        for name, sequence in example:
            amounts = f"{len(sequence.ids):,} tokens, {sequence.trained.sum():,} trained"
            print(f"\nExample {number}{_TITLES[name]}: {amounts}")
            print(_marked(sequence, found.tokenizer, in_colour))


def _marked(sequence: Marked, tokenizer: Tokenizer, in_colour: bool) -> str:
    """In colour, every other token is underlined, and the trained ones are green."""
    decode, runs = tokenizer.stream(), []
    texts = [decode(token) for token in sequence.ids.tolist()]
    texts[-1] += decode.flush()
    texts = list(map(console.printable, texts))
    if in_colour:
        texts = [f"\x1b[4m{text}\x1b[24m" if n % 2 else text for n, text in enumerate(texts)]
    start, end = ("\x1b[32m⟦", "⟧\x1b[0m") if in_colour else ("⟦", "⟧")
    pairs = zip(texts, sequence.trained.tolist(), strict=True)
    for trained, group in itertools.groupby(pairs, lambda pair: pair[1]):
        text = "".join(text for text, _ in group)
        runs.append(start + text + end if trained else text)
    return "".join(runs).removesuffix("\n")
