"""A trained classify, qa or ctr model: its assets and weights, in a run or in an export."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

import steadyrun as sr
from steadyrun.base.files import new_folder
from steadyrun.errors import BadInput
from steadyrun.recipes.job import Target, load_target

MANIFEST = "steadyrun.json"
WEIGHTS = "model.safetensors"


def manifest(recipe: str, **fields: Any) -> dict[str, bytes]:
    """The asset that names the recipe and holds whatever else, as JSON, rebuilds its model."""
    return {MANIFEST: (json.dumps({"recipe": recipe, **fields}, indent=2) + "\n").encode()}


def read_manifest(assets: Mapping[str, bytes]) -> dict[str, Any]:
    """The fields that were given to `manifest`."""
    return {key: value for key, value in json.loads(assets[MANIFEST]).items() if key != "recipe"}


def is_bundle(target: Target) -> bool:
    return target.is_run or (Path(target.name) / MANIFEST).is_file()


@dataclass(frozen=True)
class Bundle:
    """Build the model from `assets`, then `load` it or `export` it."""

    target: Target
    assets: Mapping[str, bytes]

    def load(self, model: nn.Module) -> None:
        """Give `model` the target's weights, and put it in eval mode."""
        if self.target.is_run:
            load_target(self.target, model)
        else:
            path = Path(self.target.name) / WEIGHTS
            try:
                safetensors.torch.load_model(model, path)
            except (OSError, RuntimeError, safetensors.SafetensorError) as error:
                raise BadInput(f"Cannot load {path}: {error}\nExport the run again.") from None
        model.eval()

    def export(self, model: nn.Module, out: Path) -> None:
        """Load `model`, and write the target as a folder that needs nothing else."""
        with new_folder(out) as folder:
            self.load(model)
            for name, content in self.assets.items():
                (folder / name).write_bytes(content)
            safetensors.torch.save_model(model, str(folder / WEIGHTS), {"format": "pt"})


def open_bundle(target: Target, recipe: str) -> Bundle:
    """`target`, which must be a run of `recipe` or an export of one."""
    folder = Path(target.name)
    if target.is_run:
        assets = sr.read_assets(folder)
    elif is_bundle(target):
        refuse_choice_of_weights(target)
        assets = {path.name: path.read_bytes() for path in folder.iterdir() if _is_asset(path)}
    else:
        assets = {}
    try:
        found = json.loads(assets[MANIFEST])["recipe"]
    except (KeyError, TypeError, ValueError):
        found = None
    if found != recipe:
        raise BadInput(f"{folder} is neither a run of `train {recipe}` nor an export of one.")
    return Bundle(target, assets)


def refuse_choice_of_weights(target: Target) -> None:
    if target.weights is not None or target.step is not None:
        raise BadInput(f"{target.name} is not a run, so leave out --weights and --step.")


def _is_asset(path: Path) -> bool:
    return path.is_file() and path.name != WEIGHTS and not path.name.startswith(".")
