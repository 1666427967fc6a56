"""Write a run's curves, history, samples and settings as one HTML file that needs nothing else."""

import argparse
from pathlib import Path

from steadyrun.base import files
from steadyrun.cli import flags
from steadyrun.errors import BadInput
from steadyrun.web.page import report_page
from steadyrun.web.view import open_runs


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--out", type=Path, metavar="FILE", help="else report.html in the run")


def execute(args: argparse.Namespace) -> None:
    (run,) = open_runs([args.run])
    out = files.expanded(args.out or Path(args.run) / "report.html")
    try:
        if out.exists() and not (out.is_file() and out.suffix.lower() in (".html", ".htm")):
            raise BadInput(f"{out} exists, and is not an HTML file. Give --out another name.")
        out.parent.mkdir(parents=True, exist_ok=True)
        files.write(out, report_page(run).html)
    except OSError as error:
        raise BadInput(f"Cannot write {out}: {error.strerror}. Give another --out.") from None
    flags.print_text(str(out))
