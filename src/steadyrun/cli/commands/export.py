"""Write a self-contained folder with model.safetensors; for a language model, Hugging Face's."""

import argparse
from pathlib import Path

import steadyrun as sr
from steadyrun.base import console, files
from steadyrun.cli import flags, recognise
from steadyrun.recipes.job import Target
from steadyrun.recipes.launch import registry


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    flags.add_target(parser)
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    flags.add_json(parser)
    return flags.parse_all(parser, words, added=recognise.add_flags(parser, "export"))


def execute(args: argparse.Namespace) -> None:
    target, out = flags.target(args), files.expanded(args.out)
    files.check_unused(out)
    if target.is_run and "recipe" not in sr.read_settings(target.name):
        recognise.refuse_stray(args, args.added, None, "a script's run")
        _export_tensors(target, out)
    else:
        recipe = registry.of_target(target)
        own = recipe.settings.get("export")
        recognise.refuse_stray(args, args.added, own, f"a {recipe.name} model")
        recipe.export(target, out, **(flags.given(args, own) if own else {}))
    console.say(f"Wrote {out}.")
    if args.json:
        flags.print_json({"out": str(out), "files": sorted(path.name for path in out.iterdir())})


def _export_tensors(target: Target, out: Path) -> None:
    import torch
    from safetensors.torch import save_file

    weights = sr.load_weights(target.name, which=target.weights, step=target.step)
    console.say(f"Using the {weights.which} weights of {target.name}, from step {weights.step}.")
    tensors = {k: v.clone() for k, v in weights.tensors.items() if isinstance(v, torch.Tensor)}
    with files.new_folder(out) as folder:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
