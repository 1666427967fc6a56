"""Build the `Run` that a recipe and the chosen settings describe."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

import steadyrun as sr
from steadyrun.base import console, settings
from steadyrun.base.seeds import key
from steadyrun.cli import choices
from steadyrun.control.changes import overlaid
from steadyrun.errors import BadInput, Damaged
from steadyrun.recipes import optimizers
from steadyrun.recipes.job import Common, Job, Request
from steadyrun.restore.warm_start import matches
from steadyrun.runtime.devices import pick_precision, seed_generators
from steadyrun.store.folder import Folder


def assemble(
    recipe: str, folder: Folder, chosen: Mapping[str, Any], *, keep_nothing: bool
) -> sr.Run:
    """`keep_nothing` leaves out the mirror and the notices."""
    device = sr.pick_device(chosen.get("device", "auto"))
    chosen = {"threads": _threads(), **chosen}
    if chosen.get("precision", "auto") == "auto":
        chosen["precision"] = pick_precision("auto", device)
    torch.set_num_threads(chosen["threads"])
    outer = {} if keep_nothing else _outer_hooks(settings.pick(choices.Launch, chosen))

    seed_generators(key(chosen.get("seed", 0), "model"))
    known = {name: chosen[name] for name in settings.declarations(sr.Config) if name in chosen}
    request = Request(chosen["data"], settings.pick(Common, chosen), known, device, _assets(folder))
    own: Any = settings.pick(choices.groups(recipe)[recipe], chosen)
    job: Job = choices.recipe_module(recipe, "train").prepare(request, own)

    values = _filled(chosen, job.defaults)
    config, common = settings.pick(sr.Config, values), settings.pick(Common, values)
    _freeze(job, common.freeze)
    make = job.optimizer or optimizers.build
    launch = settings.pick(choices.Launch, values)
    profile = sr.Profile(launch.profile_every, graph=launch.graph)
    return sr.Run(
        folder.name,
        job.model,
        optimizer=functools.partial(_optimizer, make, common, config),
        tasks=job.tasks,
        evals=job.evals,
        config=config,
        hooks={**job.hooks, "profile": profile, **outer},
        init_from=_warm_start(common),
        about=sr.About(
            notes=common.notes,
            settings={"recipe": recipe, **choices.recordable(values)},
            identity={"recipe": recipe, **job.identity},
            machine=job.machine,
            assets=job.assets,
        ),
        save_frozen=job.save_frozen,
    )


def _optimizer(make: Any, common: Common, config: sr.Config, model: nn.Module) -> Any:
    # A rate of 0 would hide how the groups' rates relate; the runner then sets the real one.
    return make(model, common.optimizer or "adamw", config.lr or 1.0, config.weight_decay or 0.0)


def _threads() -> int:
    """torch's own choice, shared among the processes on this machine."""
    if "OMP_NUM_THREADS" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        return torch.get_num_threads()
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if "TORCHELASTIC_RUN_ID" in os.environ and processes > 1:  # torchrun has set it to 1
        return max((os.cpu_count() or 1) // 2 // processes, 1)
    return max(torch.get_num_threads() // processes, 1)


def _assets(folder: Folder) -> dict[str, bytes]:
    if not choices.has_begun(folder):
        return {}
    try:
        return sr.read_assets(folder.path)
    except Damaged as damage:
        console.warn(str(damage))
        return {}


def _filled(chosen: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    values = overlaid({k: v for k, v in defaults.items() if v is not None}, chosen)
    if values.get("steps") == "forever" and "schedule" not in chosen:
        values["schedule"] = "constant"
    return values


def _freeze(job: Job, patterns: tuple[str, ...]) -> None:
    parameters = list(job.model.named_parameters(remove_duplicate=False))
    for word in patterns:
        meant = job.freeze_names.get(word, (word,))
        frozen = [p for name, p in parameters if any(matches(name, pattern) for pattern in meant)]
        if not frozen:
            examples = ", ".join([*job.freeze_names, *(name for name, _ in parameters[:4])])
            raise BadInput(f"--freeze {word} matches no parameter. Try patterns like: {examples}.")
        for parameter in frozen:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for _, parameter in parameters):
        raise BadInput("--freeze leaves nothing to train. Narrow its patterns.")


def _warm_start(common: Common) -> sr.WarmStart | None:
    if common.init_from is None:
        return None
    if bad := [pair for pair in common.init_rename if "=" not in pair]:
        raise BadInput(f"Expected OLD=NEW after --init-rename, not {bad[0]!r}.")
    rename = {old: new for old, _, new in (pair.partition("=") for pair in common.init_rename)}
    return sr.WarmStart(common.init_from, only=common.init_only, rename=rename)


def _outer_hooks(launch: choices.Launch) -> dict[str, Any]:
    hooks: dict[str, Any] = {}
    if launch.mirror:
        hooks["mirror"] = sr.Mirror(launch.mirror)
    if urls := launch.notify or tuple(os.environ.get("STEADYRUN_NOTIFY", "").split()):
        hooks["notify"] = sr.Notify(*urls, threshold=launch.notify_threshold)
    return hooks
