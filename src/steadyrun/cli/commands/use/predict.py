"""Write one prediction per example, as JSON Lines or as a table."""

import argparse
import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from steadyrun.base import console, files
from steadyrun.cli import flags
from steadyrun.cli.commands.use import recognise
from steadyrun.errors import BadInput
from steadyrun.recipes.sets import scored

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_SEPARATORS = {"csv": ",", "tsv": "\t"}


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    parser.usage = "%(prog)s TARGET DATA... [flags]"
    flags.add_target(parser)
    parser.add_argument("data", metavar="DATA", nargs="+", help="files, folders or globs")
    parser.add_argument("--out", metavar="FILE", help="a new file to write, instead of printing")
    parser.add_argument(
        "--format", choices=["jsonl", *_SEPARATORS], help="else by the ending of --out, else jsonl"
    )
    flags.add_json(parser)
    return recognise.parse(parser, words, "predict")


def execute(args: argparse.Namespace) -> None:
    out = files.expanded(args.out) if args.out else None
    if out and (out.exists() or not out.absolute().parent.is_dir()):
        raise BadInput(f"Cannot write {out}. Name a new file, in a folder that exists.")
    args.machine.apply()
    from steadyrun.runtime.devices import autocast, pick_device, pick_precision

    device = pick_device(args.machine.device)
    form = args.format or (out.suffix.lower()[1:] if out else "jsonl")
    with autocast(pick_precision(args.machine.precision, device), device):
        records = args.recipe.predict(flags.target(args), scored(args.data), args.settings, device)
        if args.json and not out:
            flags.print_json(list(records))
            return
        lines = table(records, _SEPARATORS[form]) if form in _SEPARATORS else _json_lines(records)
        if not out:
            for line in lines:
                flags.print_text(line, end="")
            return
        # Without the mark, a spreadsheet reads UTF-8 as a local code page.
        marked = itertools.chain(["\ufeff"] if form == "csv" else [], lines)
        files.write(out, (line.encode(errors="backslashreplace") for line in marked))
    console.say(f"Wrote {out}.")
    if args.json:
        flags.print_json({"out": str(out)})


def table(records: Iterable[dict[str, Any]], separator: str) -> Iterator[str]:
    """Lines of a table in which no text can be taken for a formula."""
    columns: list[str] = []
    for record in records:
        if not columns:
            columns = list(record)
            yield _line(columns, separator)
        yield _line([record.get(column) for column in columns], separator)


def _line(cells: Iterable[Any], separator: str) -> str:
    safe = [f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in cells]
    # Quoted, since a spreadsheet may cut at another separator and find a formula behind it.
    line = io.StringIO()
    csv.writer(line, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC).writerow(safe)
    return line.getvalue().removesuffix("\r\n") + "\n"


def _json_lines(records: Iterable[dict[str, Any]]) -> Iterator[str]:
    return (json.dumps(record) + "\n" for record in records)
