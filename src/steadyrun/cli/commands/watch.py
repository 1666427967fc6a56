"""Serve a live page of curves, samples and controls, on this machine only."""

import argparse
import contextlib

from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.store.folder import Folder
from steadyrun.web.server import Server
from steadyrun.web.view import RunView, open_runs

_USUAL_PORT = 8642  # so that a tunnel can stay as it is


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+")
    parser.add_argument(
        "--port",
        type=int,
        metavar="N",
        help=f"0 for any free one; else {_USUAL_PORT} if it is free",
    )


def execute(args: argparse.Namespace) -> None:
    with _listen(open_runs(map(_folder, args.runs)), args.port) as server:
        print(server.url, flush=True)
        console.say("Whoever has this address can steer these runs. Ctrl-C ends only the page.")
        server.serve_forever()


def _folder(name: str) -> Folder:
    """`train` reads its data before it makes the folder, so the run may still be on its way."""
    folder = Folder(name)
    unused = not (folder.path.is_file() or any(folder.path.glob("[!.]*")))
    if folder.holds_run or not (unused or folder.lock.exists()):
        return Folder.existing(name)
    console.warn(f"No run has begun in {folder} yet. The page shows it when one does.")
    return folder


def _listen(runs: list[RunView], port: int | None) -> Server:
    if port is None:
        with contextlib.suppress(OSError):
            return Server(runs, _USUAL_PORT)
    try:
        return Server(runs, port or 0)
    except (OSError, OverflowError) as error:
        reason = error.strerror if isinstance(error, OSError) else "ports end at 65535"
        raise BadInput(
            f"Cannot listen on port {port or 0}: {reason}. Give another --port, or 0 for any."
        ) from None
