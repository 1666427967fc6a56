"""Tokenise text ahead of time, into one file that `train lm` takes as data."""

import argparse
import os
from pathlib import Path

from steadyrun.base import console
from steadyrun.base.files import expanded
from steadyrun.cli import flags
from steadyrun.errors import BadInput, Error
from steadyrun.recipes.lm.settings import DEFAULT_MODEL
from steadyrun.text.records.settings import RecordReading


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DATA... --out FILE [flags]"
    parser.add_argument("data", nargs="+", metavar="DATA", help="files, folders or patterns")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="a new file")
    parser.add_argument(
        "--tokenizer",
        "--model",
        default=DEFAULT_MODEL,
        metavar="NAME|char",
        help="the model or run whose tokenizer to use, or char (default: %(default)s)",
    )
    flags.add_settings(parser, RecordReading, "reading")
    flags.add_json(parser)


def execute(args: argparse.Namespace) -> None:
    from steadyrun.recipes.lm.loading import named_tokenizer
    from steadyrun.text.records.layout import ChatLayout
    from steadyrun.text.records.sets import Records
    from steadyrun.text.records.source import RecordSource, covering
    from steadyrun.text.source import CHAR, Source, tokenizer_notes
    from steadyrun.text.token_file import TokenFile

    out = expanded(args.out)
    if os.path.lexists(out):
        raise BadInput(f"{out} already exists. Name a new file, or remove that one.")
    options = flags.chosen(args, RecordReading)
    source = Source.find(args.data, options)
    records = RecordSource.of(source, options)
    if records and args.tokenizer == CHAR:
        tokenizer = covering([], [records], options.chat_template)
    else:
        tokenizer = named_tokenizer(args.tokenizer, [source])
    # A run that starts elsewhere must still find a local model's tokenizer.
    name = args.tokenizer
    if name != CHAR and Path(name).exists():
        name = str(Path(name).absolute())
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"Cannot create {out}: {error.strerror}. Name another file.") from None
    notes = tokenizer_notes(name, tokenizer)
    try:
        if records:
            records.write(out, ChatLayout.choose(options.chat_template, tokenizer), **notes)
        else:
            source.write(out, tokenizer, **notes)
    except OSError as error:
        raise Error(f"Cannot write {out}: {error.strerror}.") from None
    tokens = TokenFile(out)
    if records:
        written = Records.of(source.label, tokens)
        console.say(written.describe())
        written.warn()
        count = len(written)
    else:
        console.say(source.describe(tokens))
        count = len(tokens.ends)
    if args.json:
        flags.print_json({"file": str(out), "documents": count, "tokens": len(tokens)})
    else:
        flags.print_text(f"Wrote {out} ({console.size(out.stat().st_size)}).")
