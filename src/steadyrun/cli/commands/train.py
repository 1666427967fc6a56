"""Start a run, or carry it on: the same command does both."""

import argparse
import os
import time
from dataclasses import asdict
from typing import Any

from steadyrun.base import heartbeat, settings
from steadyrun.cli import choices, flags, supervisor
from steadyrun.config import Config
from steadyrun.control import lock
from steadyrun.control.journal import Journal
from steadyrun.errors import BadInput, unknown
from steadyrun.store.folder import Folder


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    listed = "; ".join(f"{name}: {summary}" for name, summary in choices.RECIPES.items())
    if (recipe := words[0] if words else "") not in choices.RECIPES:
        parser.add_argument("recipe", metavar="|".join(choices.RECIPES), help=listed)
        raise unknown("recipe", flags.first(parser, words, "a recipe"), choices.RECIPES)
    parser.prog += f" {recipe}"
    parser.usage = "%(prog)s DATA... --run DIR [flags]"
    parser.add_argument("data", metavar="DATA", nargs="+", help="files, folders or globs")
    parser.add_argument("--run", metavar="DIR", required=True, help="the run's folder")
    add_flags(parser, recipe)
    return flags.parse_all(parser, words[1:], recipe=recipe)


def add_flags(parser: argparse.ArgumentParser, recipe: str) -> None:
    parser.add_argument(
        "--dry-run", action="store_true", help="try one step, estimate time and disk, keep nothing"
    )
    flags.add_json(parser)
    choices.add_flags(parser, recipe)


def execute(args: argparse.Namespace) -> int:
    since = float(os.environ.get(supervisor.SINCE, 0)) or time.time()
    folder, chosen = open_run(args)
    launch = settings.pick(choices.Launch, chosen)
    if not args.dry_run and wants_supervisor(launch):
        return supervisor.supervise(args.words, launch, since)

    from steadyrun.cli import assembly

    run = assembly.assemble(args.recipe, folder, chosen, keep_nothing=args.dry_run)
    if args.dry_run:
        from steadyrun.cli import dry_run

        dry_run.show(run, as_json=args.json)
        return 0
    result = run.fit(since=since)
    if args.json and run.is_chief:
        flags.print_json(asdict(result))
    return 0


def wants_supervisor(launch: choices.Launch) -> bool:
    """Not if ours has started this process, or torchrun has."""
    return not heartbeat.attach() and "RANK" not in os.environ and launch.supervised


def open_run(args: argparse.Namespace) -> tuple[Folder, dict[str, Any]]:
    """Check all that can be checked before any long work, and merge the settings."""
    folder = Folder(args.run)
    folder.check_usable()
    if os.environ.get("RANK", "0") == "0" and not args.dry_run and lock.is_held(folder):
        raise lock.in_use(folder)
    chosen = _choose(args, folder)
    if chosen.get("mirror") and not args.dry_run:
        fetch(folder, chosen["mirror"])
        chosen = _choose(args, folder)
    for group in choices.groups(args.recipe).values():
        settings.pick(group, chosen)
    if not chosen["data"]:
        raise BadInput(f"{folder} records no data. Run its `steadyrun train` command again.")
    if (
        settings.pick(Config, chosen).debug != "never"
        and settings.pick(choices.Launch, chosen).supervised
    ):
        raise BadInput(
            "--debug needs the terminal. Leave out --nproc, --restarts and --hang-timeout."
        )
    return folder, chosen


def _choose(args: argparse.Namespace, folder: Folder) -> dict[str, Any]:
    # What a start chose that came to nothing should not bind a `train` that mends it.
    resuming = not hasattr(args, "data")
    before = choices.recorded(folder) if resuming or choices.has_begun(folder) else {}
    if before and (start := Journal(folder).last("start")):
        nproc = choices.given(args, args.recipe).get("nproc", before.get("nproc", 1))
        if start["environment"]["processes"] != int(os.environ.get("WORLD_SIZE", nproc)):
            before.pop("threads", None)  # the cores are shared out anew
    return choices.merge(args, args.recipe, before)


def fetch(folder: Folder, url: str) -> None:
    """On an empty machine the settings to go on with are in the mirror."""
    import steadyrun as sr

    sr.Mirror(url).fetch(folder.path)
