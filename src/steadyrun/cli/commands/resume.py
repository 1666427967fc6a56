"""Carry a run on with the settings that it recorded. Any flag of `train` changes one."""

import argparse

import steadyrun as sr
from steadyrun.cli import flags
from steadyrun.cli.commands import train
from steadyrun.hooks.mirror.record import mirror_of
from steadyrun.recipes.launch import registry
from steadyrun.store.folder import Folder

execute = train.execute


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    parser.usage = "%(prog)s RUN [flags]"
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    run = flags.first(parser, words, "the run")
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    early.add_argument("--mirror", nargs="?")
    given = early.parse_known_args(words)[0].mirror
    if (url := mirror_of(Folder(run)) if given is None else given) and url != "none":
        sr.Mirror(url).fetch(run)
    recipe = registry.of_run(run)
    train.add_flags(parser, recipe)
    return flags.parse_all(parser, words, recipe=recipe, data=None)
