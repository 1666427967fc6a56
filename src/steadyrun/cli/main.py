"""Find the command, run it, and turn its errors into one message and an exit status."""

import argparse
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import steadyrun
from steadyrun.base import console, heartbeat, launcher
from steadyrun.cli import flags, process
from steadyrun.errors import BadInput, Damaged, Diverged, Error, unknown

_TRAINING = {
    "train": "start a run, or carry it on",
    "resume": "carry a run on with the settings that it recorded",
    "inspect": "show the tokens that a language model would train on",
    "encode": "tokenise text ahead of time",
    "fork": "branch a run at a checkpoint",
    "replay": "train a run again from its journal, and compare",
    "check": "prove that a script resumes exactly",
}
_WATCHING = {
    "status": "say how runs are doing",
    "watch": "serve a live page of curves, samples and controls",
    "report": "write that page as one HTML file",
    "send": "steer a live run",
    "checkpoints": "list or verify a run's checkpoints",
}
_USING = {
    "generate": "stream text from a language model",
    "chat": "talk with a language model",
    "eval": "score a model, or follow a live run",
    "predict": "write one prediction per example",
    "export": "write a self-contained model folder",
}
COMMANDS = _TRAINING | _WATCHING | _USING


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: object) -> None:
        # An abbreviation that works today would break when a later version adds a flag.
        super().__init__(**{**options, "allow_abbrev": False})  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        hint = flags.usage(self) if "required" in message else f"See `{self.prog} --help`."
        raise BadInput(f"{message[0].upper()}{message[1:]}. {hint}")


def main() -> NoReturn:
    process.fill_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # no locale can end a run
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # it asks for a save, and must never kill
    process.quieten_libraries()
    process.fix_cublas_workspace()
    status = run_command(sys.argv[1:])
    if status == 128 + signal.SIGINT:
        os._exit(status)  # a second Ctrl-C leaves at once, whatever other threads are doing
    gc.freeze()  # or Python would walk every object several times on its way out
    sys.exit(status)


def run_command(words: Sequence[str]) -> int:
    status = 0
    try:
        status = _dispatch(list(words))
        sys.stdout.flush()
    except Error as error:
        # Bad input is the same on one machine, and divergence on all: one process says it.
        first_here = launcher.place().local_rank == 0
        any_rank = first_here if isinstance(error, BadInput) else not isinstance(error, Diverged)
        console.say(f"error: {error}", any_rank=any_rank)
        if isinstance(error, Diverged | Damaged) and heartbeat.attach():
            return heartbeat.FINAL
        return 2 if isinstance(error, BadInput) else 1
    except SystemExit as leaving:
        if isinstance(leaving.code, int | None):
            return leaving.code or 0
        console.alert(f"error: {leaving.code}", any_rank=True)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        console.say(f"error: {error}", any_rank=True)
        return 1
    return status


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["--version"]:
        print(f"steadyrun {steadyrun.__version__}")
        return 0
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    if not words or words[0] in ("-h", "--help"):
        print(_overview(), file=sys.stdout if words else sys.stderr)
        return 0 if words else 2
    name, *rest = words
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    # Only the chosen command's module is imported, so that the quick ones stay quick.
    package = "steadyrun.cli.commands.use" if name in _USING else "steadyrun.cli.commands"
    module = importlib.import_module(f"{package}.{name}")
    parser = Parser(prog=f"steadyrun {name}", description=module.__doc__)
    if hasattr(module, "parse"):  # its flags depend on a recipe
        args = module.parse(parser, rest)
    else:
        module.configure(parser)
        args = flags.parse_all(parser, rest)
    args.words = words
    return module.execute(args) or 0


def _overview() -> str:
    listed = "\n\n".join(
        "\n".join(f"  {name:<12} {summary}" for name, summary in group.items())
        for group in (_TRAINING, _WATCHING, _USING)
    )
    return (
        "usage: steadyrun COMMAND ...\n\n"
        "Train PyTorch models in runs that can be killed, steered and trusted.\n\n"
        f"{listed}\n\n"
        "`steadyrun COMMAND --help` tells more. To begin:\n"
        "  steadyrun train lm book.txt --run runs/book"
    )
