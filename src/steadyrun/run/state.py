"""Turn a trainer into JSON and shards for a checkpoint, and back."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from steadyrun import console
from steadyrun.errors import BadInput
from steadyrun.run.best import Best
from steadyrun.run.guard import Guard
from steadyrun.run.optimizers import parameters_of
from steadyrun.run.parallel import local
from steadyrun.run.progress import Progress
from steadyrun.run.setup import frozen_names, has_state
from steadyrun.run.update import LossScale
from steadyrun.run.weights import read_merged
from steadyrun.store import tree
from steadyrun.store.manifest import group_of
from steadyrun.store.reader import Reader
from steadyrun.store.snapshot import Shard

if TYPE_CHECKING:
    from steadyrun.run.trainer import Trainer


def capture(trainer: Trainer, *, whole: bool) -> tuple[dict[str, Any], dict[str, Shard]]:
    """The state as JSON, and the shards that this rank writes. Weights alone unless `whole`."""
    world, model, own = trainer.world, trainer.setup.model, trainer.parallel.own_weights
    groups = {"model": model.state_dict(), "ema": trainer.average.tensors}
    if whole:
        groups["optimizer"] = trainer.optimizers.state_dict()
    suffix = f"@{world.rank}" if own and world.rank else ""
    tensors: dict[str, torch.Tensor] = {}
    state = {name: tree.split(group, name + suffix, tensors) for name, group in groups.items()}
    replicas = world.gather(state)[1:] if own else []
    state |= {"replicas": replicas, "aliases": _aliases(model)}
    if whole:
        things = {name: thing.state_dict() for name, thing in _things(trainer).items()}
        state["state"] = tree.split(things, "state", tensors)
        state["loop"] = copy.deepcopy(  # the writer reads it later, on another thread
            {
                "progress": vars(trainer.progress),
                "plan": trainer.plan.state(),
                "guard": vars(trainer.guard),
                "best": vars(trainer.best),
                "loss_scale": vars(trainer.updater.loss_scale),
                # A hook may have changed these.
                "frozen": frozen_names(model),
                "eval_mode": [name for name, part in model.named_modules() if not part.training],
            }
        )

    parameters = dict(model.named_parameters(remove_duplicate=False))
    shards = {}
    for name, tensor in tensors.items():
        group, part = group_of(name), local(tensor)
        if world.is_chief or part is not tensor or (own and group != "state"):
            parameter = parameters.get(name.partition("/")[2]) if group == "model" else None
            frozen = parameter is not None and not parameter.requires_grad
            shards[name] = Shard(
                part,
                _rows(tensor).start,
                tuple(tensor.shape),
                steady=group in ("ema", "optimizer"),
                external=frozen and not trainer.setup.save_frozen,
            )
    return state, shards


def restore(trainer: Trainer, reader: Reader) -> None:
    state, model, world = reader.manifest.state, trainer.setup.model, trainer.world
    same_replicas = trainer.parallel.own_weights and len(state["replicas"]) == world.size - 1
    mine = state["replicas"][world.rank - 1] if same_replicas and world.rank else state
    sharded = _sharded(trainer)

    def read(name: str) -> Any:
        stored = reader.manifest.tensors[name]
        if stored.external:
            return None
        like = sharded.get(name) if name in sharded else sharded.get(name.rpartition("/")[0])
        like = like if like is not None and tuple(like.shape) == stored.shape else None
        rows = None if like is None else _rows(like)
        tensor = reader.read(name, rows) if same_replicas else read_merged(reader, name, rows)
        if like is not None:
            return _as_shard(tensor, like)
        return tensor if group_of(name) == "model" else tensor.clone()  # the model makes its copy

    weights = tree.join(mine["model"], read)
    _fit_buffers(model, weights)
    model.load_state_dict({k: v for k, v in weights.items() if v is not None}, strict=False)
    means = tree.join(mine["ema"], read)
    trainer.average.tensors = {name: mean.to(world.device) for name, mean in means.items()}
    trainer.optimizers.load_state_dict(tree.join(mine["optimizer"], read))

    saved, things = tree.join(state["state"], read), _things(trainer)
    for name in saved.keys() & things.keys():
        things[name].load_state_dict(saved[name])
    for name in sorted(saved.keys() - things.keys()):
        console.warn(f"The checkpoint has state for {name}, which this start lacks.")

    loop = copy.deepcopy(state["loop"])
    trainer.progress = Progress(**loop["progress"])
    trainer.plan = trainer.plan.restored(loop["plan"], trainer.progress, trainer.setup.config)
    trainer.guard, trainer.best = Guard(**loop["guard"]), Best(**loop["best"])
    trainer.updater.loss_scale = LossScale(**loop["loss_scale"])
    frozen, eval_mode = set(loop["frozen"]), set(loop["eval_mode"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in frozen)
    for name, part in model.named_modules():
        part.training = name not in eval_mode


def _things(trainer: Trainer) -> dict[str, Any]:
    kinds = {
        "state": trainer.setup.state,
        "hook": trainer.setup.hooks,
        "data": trainer.feed.sources,
    }
    return {
        f"{kind} {name}": thing
        for kind, things in kinds.items()
        for name, thing in things.items()
        if has_state(thing)
    }


def _aliases(model: torch.nn.Module) -> dict[str, str]:
    """For each further name of a tied parameter, its first."""
    first = {id(parameter): name for name, parameter in model.named_parameters()}
    named = model.named_parameters(remove_duplicate=False)
    return {name: first[id(p)] for name, p in named if first[id(p)] != name}


def _fit_buffers(model: torch.nn.Module, weights: Mapping[str, Any]) -> None:
    """Some buffers change their size as they go, such as a quantiser's ranges."""
    for name, buffer in model.named_buffers():
        if name in weights and weights[name].shape != buffer.shape:
            buffer.data = weights[name].to(buffer.device, copy=True)


def _sharded(trainer: Trainer) -> dict[str, torch.Tensor]:
    """Each sharded parameter, by the names of the tensors, or their dicts, that are cut alike."""
    named = trainer.setup.model.named_parameters(remove_duplicate=False)
    like = {f"{group}/{name}": p for name, p in named for group in ("model", "ema")}
    for name, optimizer in trainer.optimizers.named.items():
        numbered = enumerate(parameters_of(optimizer))
        like |= {f"optimizer/of/{name}/state/{index}": p for index, p in numbered}  # type: ignore[misc]
    return {name: p for name, p in like.items() if local(p) is not p}


def _rows(tensor: Any) -> range:
    """The rows that this rank holds."""
    if local(tensor) is tensor:
        return range(len(tensor) if tensor.dim() else 1)
    if not tensor.placements[0].is_shard(0):
        raise BadInput("This optimizer's state cannot be sharded by rows. Use AdamW, or ddp.")
    mesh = tensor.device_mesh
    start = min(-(-len(tensor) // mesh.size()) * mesh.get_local_rank(), len(tensor))
    return range(start, start + len(local(tensor)))


def _as_shard(rows: torch.Tensor, like: Any) -> torch.Tensor:
    shard: torch.Tensor = type(like.data).from_local(
        rows.to(like.device, copy=True),
        like.device_mesh,
        like.placements,
        shape=like.shape,
        stride=like.stride(),
    )
    return shard
