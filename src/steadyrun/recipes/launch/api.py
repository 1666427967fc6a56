"""The recipes from Python: `train`, `load` and `export`. Imports no torch until one is called."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import steadyrun as sr
from steadyrun.base import cache, console, files, launcher
from steadyrun.base.settings import Settings, declarations, parse, pick, setting
from steadyrun.errors import BadInput
from steadyrun.proof import trial
from steadyrun.recipes import lm
from steadyrun.recipes.job import Target
from steadyrun.recipes.launch import choices, registry
from steadyrun.recipes.recipe import Recipe
from steadyrun.store.folder import Folder, Location

if TYPE_CHECKING:
    from steadyrun.recipes.lm.chat.model import Model


@dataclass(frozen=True, kw_only=True)
class Export(Settings):
    """What every export takes."""

    dtype: Literal["fp32", "bf16", "fp16"] = setting("fp32", "type of the weights that are written")
    weights: Literal["best", "latest", "ema"] | None = setting(
        None, "of a run; else its best, else latest"
    )
    step: int | None = setting(None, "use a run's checkpoint of this step", least=0)


def train(
    recipe: str,
    data: Any,
    *,
    run: Location,
    hooks: Mapping[str, sr.Hook] | None = None,
    **settings: Any,
) -> sr.Result:
    """Start a run of a recipe, or carry it on, as `steadyrun train` does.

    `data`, and `val` too, is a path, a list of paths or of dicts, or a Hugging Face `Dataset`.
    The settings are the command's flags, with underscores:

        sr.train("lm", "chats.jsonl", run="runs/chat", model="Qwen/Qwen3-0.6B", lora=8)
    """
    from steadyrun.recipes.launch import assembly

    if not isinstance(hooks, Mapping | None):
        raise BadInput(f"Expected hooks as a dict by name, not a {type(hooks).__name__}.")
    known, folder = registry.named(recipe), Folder(trial.folder_for(run))
    for name in settings.keys() & {"val", *known.paths}:
        settings[name] = _paths(settings[name], name) if settings[name] is not None else ()
    file = settings.pop("config", None)
    if not isinstance(file, str | os.PathLike | None):
        raise BadInput("Expected config as a TOML file. Give other settings by name, as in lr=0.1.")
    given = choices.with_file(known, settings, os.fspath(file) if file else None)
    chosen = choices.resolve(known, folder, _paths(data, "data"), given)
    if chosen.launch.supervised and not launcher.is_launched():
        raise BadInput(
            "nproc, restarts and hang_timeout start new processes, which only `steadyrun train` "
            "does. Use that command, or start this script with torchrun."
        )
    return assembly.fit(folder, chosen, hooks=hooks)


def load(target: Location, **settings: Any) -> Model:
    """A run, a model folder or a hub model, ready for `chat` and `generate`.

    The settings are the flags of `steadyrun generate`, with underscores.
    """
    from steadyrun.recipes.lm.chat.model import Model

    name = _name(target)
    if (recipe := registry.of_target(Target(name))) is not lm.RECIPE:
        raise BadInput(f"{name} is a {recipe.name} model, which writes no text. Use `predict`.")
    return Model(name, settings)


def export(target: Location, out: Location, **settings: Any) -> Path:
    """Write a self-contained model into the new folder `out`, as `steadyrun export` does.

    The settings are the command's flags, with underscores.
    """
    from steadyrun.recipes.casting import cast_folder

    name, out = _name(target), files.expanded(out)
    files.check_unused(out)
    recipe = exporter(Target(name))
    own = declarations(lm.RECIPE.settings["export"]) if recipe is lm.RECIPE else {}
    values = parse(declarations(Export) | own, settings)
    common = pick(Export, values)
    chosen = Target(name, common.weights, common.step)
    if recipe is lm.RECIPE:
        recipe.export(chosen, out, dtype=common.dtype, **{k: values[k] for k in own if k in values})
        return out
    with files.new_folder(out) as folder:
        if recipe:
            recipe.export(chosen, folder)
        else:
            _export_tensors(chosen, folder)
        cast_folder(folder, common.dtype)
    return out


def exporter(target: Target) -> Recipe | None:
    """None for a script's run, of which only the tensors are known."""
    is_script = target.is_run and "recipe" not in sr.read_settings(target.name)
    return None if is_script else registry.of_target(target)


def _export_tensors(target: Target, folder: Path) -> None:
    import torch
    from safetensors.torch import save_file

    weights = sr.load_weights(target.name, which=target.weights, step=target.step)
    console.say(f"Using the {weights.which} weights of {target.name}, from step {weights.step}.")
    tensors = {k: v.clone() for k, v in weights.tensors.items() if isinstance(v, torch.Tensor)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _name(target: Any) -> str:
    if not isinstance(target, str | os.PathLike):
        raise BadInput(f"The target is a {type(target).__name__}. Expected a folder or a hub name.")
    return Target(os.fspath(target)).name


def _paths(data: Any, name: str) -> list[str]:
    """Rows are written to the cache, where `steadyrun resume` finds them too."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    if isinstance(data, Mapping):
        raise BadInput(f"The {name} has several parts. Give one, such as {name}['train'].")
    if isinstance(data, list | tuple) and all(isinstance(d, str | os.PathLike) for d in data):
        if not data and name == "data":
            raise BadInput("The data is empty. Give a path, or a list of paths or of dicts.")
        return [os.fspath(path) for path in data]
    if hasattr(data, "to_dict") and hasattr(data, "iloc"):  # pandas iterates over column names
        data = data.to_dict("records")
    if not (isinstance(data, Iterable) and hasattr(data, "__len__")):
        raise BadInput(
            f"The {name} is a {type(data).__name__}. "
            "Expected a path, a list of paths or of dicts, or a Dataset."
        )
    content = b"".join(_lines(data, name))
    path = cache.folder("rows") / files.checksum(content) / f"{name}.jsonl"
    if not path.is_file() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write(path, [content])
    return [str(path)]


def _lines(rows: Iterable[Any], name: str) -> Iterator[bytes]:
    for index, row in enumerate(rows):
        try:
            if not isinstance(row, Mapping):
                raise TypeError(f"it is a {type(row).__name__}")
            yield json.dumps(dict(row), default=_plain).encode() + b"\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise BadInput(
                f"Cannot use {name}[{index}]: {error}. Expected a dict of text, numbers and lists."
            ) from None


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"it holds a {type(value).__name__}")
