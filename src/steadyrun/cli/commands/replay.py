"""Train a run again from step 0 and its journal. Exit 0 only if it ends with the same bits."""

import argparse

from steadyrun.base import files
from steadyrun.cli import flags, process, supervisor
from steadyrun.cli.commands import train
from steadyrun.recipes.launch import choices, registry
from steadyrun.store.folder import Folder


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("new", metavar="NEW", help="a new or empty folder")
    flags.add_json(parser)


def execute(args: argparse.Namespace) -> int:
    recipe, folder = registry.of_run(args.run), Folder(args.run)
    chosen = choices.merge(recipe, choices.recorded(folder), {})
    chosen = chosen.without("mirror", "max_time", "restarts", "hang_timeout")
    if train.wants_supervisor(chosen.launch):
        files.check_unused(files.expanded(args.new))
        return supervisor.supervise(args.words, chosen.launch, since=0)

    process.import_torch()
    process.keep_freed_memory()
    from steadyrun.recipes.launch import assembly

    run = assembly.assemble(folder, chosen, keep_nothing=True)
    result = run.replay(args.new)
    if args.json and run.is_chief:
        flags.print_json({"step": result.step, "identical": True})
    return 0
