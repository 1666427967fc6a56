"""Build the `Run` that a recipe and the chosen settings describe."""

import functools
import gc
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

import steadyrun as sr
from steadyrun.base import console, files, heartbeat, launcher, settings
from steadyrun.base.seeds import key
from steadyrun.control.journal import Journal
from steadyrun.errors import BadInput, Damaged
from steadyrun.recipes import optimizers
from steadyrun.recipes.job import Common, Job, Request
from steadyrun.recipes.launch.choices import Choices, Launch
from steadyrun.recipes.sets import with_splits
from steadyrun.restore import recovery
from steadyrun.restore.warm_start import matches
from steadyrun.runtime import out_of_memory
from steadyrun.runtime.devices import (
    borrowed_generators,
    borrowed_threads,
    pick_precision,
    seed_generators,
)
from steadyrun.runtime.out_of_memory import OutOfMemory
from steadyrun.runtime.tensors import CONSTANT_WHERE_FROZEN
from steadyrun.runtime.threads import usual_threads
from steadyrun.step.plan import micro_batch_size
from steadyrun.store.folder import Folder


def fit(
    folder: Folder,
    choices: Choices,
    *,
    since: float | None = None,
    hooks: Mapping[str, sr.Hook] | None = None,
) -> sr.Result:
    """Assemble and train. An automatic micro-batch that the first step cannot fit is halved."""
    while True:
        tried, run = _halved(folder, choices), None
        try:
            run = assemble(folder, tried, hooks=hooks)
            return run.fit(since=since)
        except OutOfMemory as error:
            is_automatic = tried is not choices or "micro_batch_size" not in choices.values
            can_halve = is_automatic and error.stage == "pass" and error.examples > 1
            if not (can_halve and run and run.step <= 1):
                remedies = _remedies(choices, error.stage)
                raise OutOfMemory(error.device, error.stage, error.examples, remedies) from error
            examples = error.examples
        files.write(_too_large(folder.path), str(examples).encode(), durable=False)
        news = f"A micro-batch of {examples} does not fit in memory."
        console.alert(f"{news} The run starts again with {examples // 2}.", any_rank=True)
        if launcher.place().size > 1:  # the other ranks are in the middle of the step
            raise SystemExit(heartbeat.AGAIN)
        del run
        gc.collect()


def assemble(
    folder: Folder,
    choices: Choices,
    *,
    keep_nothing: bool = False,
    hooks: Mapping[str, sr.Hook] | None = None,
) -> sr.Run:
    """`keep_nothing` leaves out the mirror and the notices. `hooks` are the caller's own."""
    device = sr.pick_device(choices.config.device)
    if choices.config.precision == "auto":
        choices = choices.without("precision")
    threads = usual_threads(choices.config.parallel)
    choices = replace(choices, values={"threads": threads, **choices.values})
    outer = {} if keep_nothing else _outer_hooks(choices.launch)

    config = choices.config
    of_config = {k: v for k, v in choices.values.items() if k in settings.declarations(sr.Config)}
    with console.quiet(config.quiet), borrowed_threads(config.threads), borrowed_generators():
        seed_generators(key(config.seed, "model"))
        request = Request(
            choices.data, choices.common, of_config, device, _assets(folder), _identity(folder)
        )
        with out_of_memory.during("weights", torch.device("cpu")):
            job = choices.recipe.prepare(with_splits(request), choices.own)

    choices = choices.with_defaults({"precision": pick_precision("auto", device), **job.defaults})
    if choices.config.parallel == "ordered":
        choices = choices.with_defaults({"micro_batch_size": micro_batch_size(choices.config, 1)})
    config, common, launch = choices.config, choices.common, choices.launch
    _freeze(job, common.freeze)
    CONSTANT_WHERE_FROZEN.add(job.model)
    profile = sr.Profile(launch.profile_every, graph=launch.graph)
    own = {**job.hooks, "profile": profile, **outer, "halved": _forget_too_large}
    if taken := sorted(own.keys() & (hooks or {})):
        raise BadInput(f"The recipe has a hook named {taken[0]!r}. Give yours another name.")
    return sr.Run(
        folder.name,
        job.model,
        optimizer=functools.partial(_optimizer, job.optimizer or optimizers.build, common, config),
        tasks=job.tasks,
        evals=job.evals,
        config=config,
        hooks={**own, **(hooks or {})},
        init_from=_warm_start(common),
        about=sr.About(
            notes=common.notes,
            settings=choices.recordable(),
            identity={"recipe": choices.recipe.name, **job.identity},
            machine=job.machine,
            assets=job.assets,
        ),
        save_frozen=job.save_frozen,
    )


def _too_large(folder: Path) -> Path:
    """Holds the size of a micro-batch that did not fit, until a smaller one has made a step."""
    return folder / ".micro-batch-too-large"


def _forget_too_large(run: sr.Run, event: sr.events.Event) -> None:
    if isinstance(event, sr.events.Step) and event.step == 1:
        _too_large(run.folder).unlink(missing_ok=True)


def _halved(folder: Folder, choices: Choices) -> Choices:
    try:
        failed = int(_too_large(folder.path).read_text())
    except (OSError, ValueError):
        return choices
    if choices.values.get("micro_batch_size", failed) != failed:
        return choices
    return replace(choices, values={**choices.values, "micro_batch_size": failed // 2})


def _remedies(choices: Choices, stage: out_of_memory.Stage) -> list[str]:
    """Those of the recipe's own flags that would help, and are not in use yet."""
    own = vars(choices.own)
    remedies = {
        "add --recompute": stage in ("pass", "unknown") and own.get("recompute") is False,
        "lower --context": stage == "pass" and "context" in own,
        "train adapters with --lora 16": stage != "pass" and own.get("lora", 0) is None,
        "add --base-dtype nf4": bool(own.get("lora")) and own.get("base_dtype") != "nf4",
    }
    return [remedy for remedy, helps in remedies.items() if helps]


def _optimizer(make: Any, common: Common, config: sr.Config, model: nn.Module) -> Any:
    # A rate of 0 would hide how the groups' rates relate; the runner then sets the real one.
    return make(model, common.optimizer or "adamw", config.lr or 1.0, config.weight_decay or 0.0)


def _assets(folder: Folder) -> dict[str, bytes]:
    if not recovery.has_begun(folder):
        return {}
    try:
        return sr.read_assets(folder.path)
    except Damaged as damage:
        console.warn(str(damage))
        return {}


def _identity(folder: Folder) -> dict[str, Any]:
    last = Journal(folder).last("start", "fork") if recovery.has_begun(folder) else None
    return dict(last["identity"]) if last and last["kind"] == "start" else {}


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


def _outer_hooks(launch: Launch) -> dict[str, Any]:
    hooks: dict[str, Any] = {}
    if launch.mirror:
        hooks["mirror"] = sr.Mirror(launch.mirror)
    if urls := launch.notify or tuple(os.environ.get("STEADYRUN_NOTIFY", "").split()):
        hooks["notify"] = sr.Notify(*urls, threshold=launch.notify_threshold)
    if launch.track:
        hooks["track"] = sr.Track(launch.track)
    return hooks
