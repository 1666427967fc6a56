"""List a run's checkpoints, oldest first."""

import argparse
import contextlib
from dataclasses import asdict

from steadyrun.base import console
from steadyrun.cli import flags
from steadyrun.hooks.mirror import record, verify
from steadyrun.restore import recovery
from steadyrun.store.catalog import CheckpointCatalog, Listing
from steadyrun.store.folder import Folder


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument(
        "--verify", action="store_true", help="read them all, and the mirror; exit 1 on damage"
    )
    flags.add_json(parser)


def execute(args: argparse.Namespace) -> int:
    catalog = CheckpointCatalog(Folder.existing(args.run))
    with contextlib.suppress(BrokenPipeError):  # the verdict is still owed
        _show(catalog.listing(), as_json=args.json)
    problems = recovery.verify(catalog) if args.verify else list(catalog.unreadable.values())
    if url := args.verify and record.mirror_of(catalog.folder):
        problems += verify.verify(catalog.folder, url)
    for problem in problems:
        console.warn(f"{problem}.")
    if args.verify and not problems:
        console.say(f"Every checkpoint is whole{', in the mirror too' if url else ''}.")
    elif url:
        console.say("The next start repairs either side from the other, where that one is whole.")
    return 1 if args.verify and problems else 0


def _show(listing: list[Listing], *, as_json: bool) -> None:
    if as_json:
        flags.print_json([asdict(row) for row in listing])
        return
    flags.print_text(f"{'step':>9} {'size':>10}")
    for row in listing:
        remark = ""
        if row.best:
            remark = "best" if row.resumable else "best, weights alone"
        flags.print_text(f"{row.step:>9} {console.size(row.size):>10}  {remark}".rstrip())
