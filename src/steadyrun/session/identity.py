"""What each start records, and how it is held against the start before."""

import json
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from steadyrun.base import console, files
from steadyrun.base.version import VERSION
from steadyrun.config import Config
from steadyrun.control.changes import MACHINE, SHARE, UNRECORDED
from steadyrun.control.journal import Entry
from steadyrun.runtime.world import World
from steadyrun.step.plan import micro_batch_size

FROZEN = "choice of frozen tensors"


@dataclass(frozen=True, kw_only=True)
class About:
    """What a run records about itself, beyond its `Config`."""

    notes: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)  # added to settings.toml
    identity: Mapping[str, Any] = field(default_factory=dict)  # JSON that must not change
    machine: Mapping[str, Any] = field(default_factory=dict)  # JSON that rounding depends on
    assets: Mapping[str, bytes] = field(default_factory=dict)  # small files kept in assets/
    unsaved: Sequence[str] = ()  # names or patterns of what may change without being saved


def describe_model(model: nn.Module) -> dict[str, Any]:
    parameters = list(model.parameters())
    return {
        "class": type(model).__name__,
        "parameters": sum(p.numel() for p in parameters),
        "trainable": sum(p.numel() for p in parameters if p.requires_grad),
        "description": str(model),
    }


def of_run(
    model: nn.Module,
    frozen: list[str],
    seed: int,
    data: Mapping[str, str],
    evals: Mapping[str, str],
    about: About,
) -> dict[str, Any]:
    """What must stay the same for the run to go on, by the names that a refusal shows.

    The names are part of the format: a reworded one would turn its check off.
    """
    record = {
        "seed": seed,
        "tasks": sorted(data),
        **{f"data of {name}": fingerprint for name, fingerprint in data.items()},
        **{f"data of the set {name}": fingerprint for name, fingerprint in evals.items()},
        FROZEN: f"{len(frozen)} ({_digest(frozen)})",
        **about.identity,
    }
    # A recipe's identity describes its model, whose layers may be swapped for faster ones.
    if not ("recipe" in about.identity and "recipe" in about.settings):
        record |= _layers("model", model)
    return _as_json(record)


def of_loop(
    models: Mapping[str, nn.Module], optimizers: Mapping[str, object], ranks: int, about: About
) -> dict[str, Any]:
    """As `of_run`, for a script's own loop, whose data and seed are out of sight."""
    record: dict[str, Any] = {"tasks": [], "number of processes": ranks}
    for name, model in models.items():
        shapes = [(key, p.dtype, tuple(p.shape)) for key, p in model.named_parameters()]
        size = sum(p.numel() for p in model.parameters())
        record[f"shape of {name}"] = f"{size:,} parameters ({_digest(shapes)})"
        record |= _layers(name, model)
    record |= {f"class of {name}": type(thing).__name__ for name, thing in optimizers.items()}
    return _as_json({**record, **about.identity})


def _layers(name: str, model: nn.Module) -> dict[str, str]:
    """Another activation or dropout rate leaves every shape as it was.

    Other releases of torch may print their layers differently, so the name holds the release.
    """
    layers = [
        (key, repr(module))
        for key, module in model.named_modules()
        if type(module).__module__.startswith("torch.nn.") and not any(module.children())
    ]
    return {f"{name}'s list of layers (torch {torch.__version__})": _digest(layers)}


def _as_json(record: Mapping[str, Any]) -> dict[str, Any]:
    as_json: dict[str, Any] = json.loads(json.dumps(record))
    return as_json


def differences(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Names on one side only do not count: evaluation sets may come and go."""
    return [
        f"the {name} was {was[name]} and is now {now[name]}{_likely_cause(name)}"
        for name in now
        if name in was and was[name] != now[name]
    ]


def _likely_cause(name: str) -> str:
    """A fingerprint does not say what changed."""
    if name.startswith("data of"):
        return " (other examples, another split or other preprocessing)"
    return " (such as another dropout rate or activation)" if "list of layers" in name else ""


def environment(config: Config, world: World, about: About) -> dict[str, Any]:
    """What the last bits of the results depend on."""
    device = world.device
    on_cuda = device.type == "cuda"
    return {
        "steadyrun": VERSION,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "device": torch.cuda.get_device_name(device) if on_cuda else device.type,
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "processes": world.size,
        "parallel": config.parallel if world.size > 1 or config.parallel == "ordered" else "none",
        "micro-batch size": micro_batch_size(config, world.size),
        "precision": config.precision,
        "compile": config.compile,
        "deterministic": config.deterministic,
        **about.machine,
    }


def warn_of_rounding(previous: Entry, now: Mapping[str, Any]) -> None:
    was = previous["environment"]
    if was.get("parallel") == now.get("parallel") == "ordered":
        was = was | {"processes": now["processes"]}
    if changed := [f"{k} from {was[k]} to {v}" for k, v in now.items() if was.get(k, v) != v]:
        console.warn(
            f"Changed since the last start: {'; '.join(changed)}. The run goes on with the same "
            "examples in the same order, but rounding will differ."
        )


def settings(
    config: Config, given: Mapping[str, Any], about: About, *, whole: bool = True
) -> dict[str, Any]:
    """The contents of settings.toml. Only a `whole` config has a seed and a machine."""
    machine = {name: getattr(config, name) for name in MACHINE if name not in UNRECORDED}
    live = {name: value for name, value in given.items() if not name.startswith(SHARE)}
    notes = about.notes or None
    if not whole:
        return {"notes": notes, **live, "max_time": config.max_time, **about.settings}
    return {"notes": notes, "seed": config.seed, **live, **machine, **about.settings}


def _digest(value: object) -> str:
    return files.checksum(ascii(value).encode())[:12]
