"""Write a self-contained folder with model.safetensors; for a language model, Hugging Face's."""

import argparse
from pathlib import Path

import steadyrun as sr
from steadyrun.base import console, files
from steadyrun.cli import choices, flags, recognise
from steadyrun.errors import BadInput
from steadyrun.recipes.job import Target


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_target(parser)
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--adapter", action="store_true", help="of a LoRA run: the adapter alone")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the code that comes with the model"
    )
    flags.add_json(parser)


def execute(args: argparse.Namespace) -> None:
    target, out = flags.target(args), files.expanded(args.out)
    files.check_unused(out)
    by_script = target.is_run and "recipe" not in sr.read_settings(target.name)
    recipe = None if by_script else recognise.recipe_of(target)
    options = {name: True for name in ("adapter", "trust_remote_code") if getattr(args, name)}
    if options and recipe != "lm":
        raise BadInput("--adapter and --trust-remote-code are for a language model.")
    if recipe:
        choices.recipe_module(recipe, "use").export(target, out, **options)
    else:
        _export_tensors(target, out)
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
