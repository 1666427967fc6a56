"""Train a run again from step 0 and its journal. Exit 0 only if it ends with the same bits."""

import argparse
from pathlib import Path

from steadyrun.base import files, settings
from steadyrun.cli import choices, flags, supervisor
from steadyrun.cli.commands import train
from steadyrun.store.folder import Folder


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("new", metavar="NEW", help="a new or empty folder")
    flags.add_json(parser)


def execute(args: argparse.Namespace) -> int:
    recipe, folder = choices.recipe_of(args.run), Folder(args.run)
    chosen = choices.merge(argparse.Namespace(config=None), recipe, choices.recorded(folder))
    for name in ("mirror", "max_time", "restarts", "hang_timeout"):
        chosen.pop(name, None)
    if train.wants_supervisor(launch := settings.pick(choices.Launch, chosen)):
        files.check_unused(Path(args.new))
        return supervisor.supervise(args.words, launch, since=0)

    from steadyrun.cli import assembly

    run = assembly.assemble(recipe, folder, chosen, keep_nothing=True)
    result = run.replay(args.new)
    if args.json and run.is_chief:
        flags.print_json({"step": result.step, "identical": True})
    return 0
