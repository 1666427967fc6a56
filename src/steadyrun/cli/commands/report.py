"""Write a run's curves, history, samples and settings as one HTML file that needs nothing else."""

import argparse

from steadyrun.base import files
from steadyrun.cli import flags
from steadyrun.errors import BadInput
from steadyrun.store.folder import Folder
from steadyrun.web.page import report_page
from steadyrun.web.view import open_runs

_NAME = "report.html"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument(
        "--out", metavar="PATH", help=f"a file, or a folder for {_NAME}; else the run's folder"
    )


def execute(args: argparse.Namespace) -> None:
    (run,) = open_runs([Folder.existing(args.run)])
    given = args.out or args.run
    out = files.expanded(given)
    try:
        if given.endswith(("/", "/.")) or out.is_dir():
            out /= _NAME
        if out.exists() and not (out.is_file() and out.suffix.lower() in (".html", ".htm")):
            raise BadInput(f"{out} exists, and is not an HTML file. Give --out another name.")
        out.parent.mkdir(parents=True, exist_ok=True)
        files.write(out, report_page(run).html)
    except OSError as error:
        raise BadInput(f"Cannot write {out}: {error.strerror}. Give another --out.") from None
    flags.print_text(str(out))
