"""Load a run's weights: the best, the latest or the averaged."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from steadyrun.base import console, files
from steadyrun.errors import BadInput, Damaged, unknown
from steadyrun.runtime import deferred
from steadyrun.runtime.tensors import raw_bytes
from steadyrun.runtime.torch_private import local
from steadyrun.store import tree
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.folder import Folder, Location
from steadyrun.store.manifest import WEIGHT_GROUPS, Manifest, Stored, group_of
from steadyrun.store.reader import Reader
from steadyrun.store.tensor_file import dtype_code

Which = Literal["best", "latest", "ema"]

_TRIES = 5  # a live run may rotate a checkpoint away while it is read


@dataclass(frozen=True)
class Weights:
    step: int
    which: Which
    tensors: dict[str, Any] = field(repr=False)  # as a state dict


def load_weights(
    run: Location,
    model: nn.Module | None = None,
    *,
    which: Which | None = None,
    step: int | None = None,
) -> Weights:
    """Read weights from a run, and load them into `model` if one is given.

    By default they are the best if the run has any, else the latest. "best" are the weights that
    were scored, so averaged if the run averages; "latest" are raw; "ema" is the latest average.
    """
    if which not in (None, "best", "latest", "ema"):
        raise unknown("weights", which, ("best", "latest", "ema"))
    folder, damaged = Folder.existing(run), set[str]()
    for tries_left in reversed(range(_TRIES)):
        catalog = CheckpointCatalog(folder)
        manifest, kind = _choose(catalog, which, step, damaged)
        try:
            # A schedule-free optimizer's raw weights are not meant for use.
            by_optimizer = which is None and bool(manifest.state.get("ema_from_optimizer"))
            tensors = read_weights(folder, manifest, averaged=kind != "latest" or by_optimizer)
            break
        except (Damaged, OSError) as error:
            still_there = (folder.checkpoints / manifest.name).exists()
            if not tries_left or (still_there and (step is not None or which == "best")):
                raise Damaged(f"{error}.") from None
            if still_there:
                console.warn(f"{error}. Looking for other weights.")
                damaged.add(manifest.name)
    if model is not None:
        load_into(model, tensors, manifest, folder)
    return Weights(manifest.step, kind, tensors)


def read_weights(folder: Folder, manifest: Manifest, *, averaged: bool) -> dict[str, Any]:
    reader = Reader(folder, manifest)
    groups = WEIGHT_GROUPS if averaged else ("model",)
    wanted = [stored for name, stored in manifest.tensors.items() if group_of(name) in groups]
    reader.verify({file for stored in wanted for file in stored.files})

    def read(name: str) -> Any:
        reader.let_go()
        return None if manifest.tensors[name].external else read_merged(reader, name).clone()

    state = tree.join(manifest.state["model"], read)
    if averaged:
        means = tree.join(manifest.state["ema"], read)
        # An average has one name for tied parameters; `aliases` gives the others.
        firsts = {name: name for name in means} | manifest.state["aliases"]
        for name, first in firsts.items():
            if first in means:
                state[name] = means[first].to(state[name].dtype)
    return {name: value for name, value in state.items() if value is not None}


def read_merged(reader: Reader, name: str, rows: range | None = None) -> torch.Tensor:
    """A tensor. Where each rank had weights of its own, their mean."""
    tensor, (group, _, rest) = reader.read(name, rows), name.partition("/")
    ranks = range(1, len(reader.manifest.state["replicas"]) + 1)
    if group not in WEIGHT_GROUPS or not tensor.is_floating_point():
        return tensor
    others = [reader.read(f"{group}@{rank}/{rest}", rows) for rank in ranks]
    if all(torch.equal(tensor, other) for other in others):
        return tensor
    return torch.stack([tensor, *others]).mean(0)


def load_into(
    model: nn.Module, state: Mapping[str, Any], manifest: Manifest, folder: Folder
) -> None:
    if difference := differences(model, manifest):
        raise BadInput(f"The model does not fit the weights in {folder}: {difference}.")
    check_external(model, manifest, folder)
    deferred.adopt(model, state)
    model.load_state_dict(state, strict=False)


def differences(model: nn.Module, manifest: Manifest) -> str | None:
    """How `model` differs in its tensors' names, shapes or types from the one that was saved."""
    tensors: dict[str, torch.Tensor] = {}
    tree.split(model.state_dict(), "model", tensors)
    now = {name: (dtype_code(t), tuple(t.shape)) for name, t in tensors.items()}
    saved = {k: (s.dtype, s.shape) for k, s in manifest.tensors.items() if k.startswith("model/")}
    buffers = {f"model/{name}" for name, _ in model.named_buffers()}
    found = []
    for name in {**saved, **now}:
        if name in saved and name in now and name in buffers:
            continue  # some grow as they go, such as a quantiser's ranges
        if saved.get(name) != now.get(name):
            was, is_now = (
                " ".join(map(str, d[name])) if name in d else "absent" for d in (saved, now)
            )
            found.append(f"{name.removeprefix('model/')} was {was} and is now {is_now}")
    more = f", and {len(found) - 1} more tensors differ" if len(found) > 1 else ""
    return found[0] + more if found else None


def check_external(model: nn.Module, manifest: Manifest, folder: Folder) -> None:
    """Frozen parameters that the checkpoint left out must be the ones that it was trained with."""
    for name, parameter in model.named_parameters():
        stored = manifest.tensors.get(f"model/{name}")
        if stored and stored.external and not _matches(parameter, stored):
            raise BadInput(
                f"The frozen parameter {name} is not the one that {folder} was trained with. "
                "Build the model from the same base."
            )


def _matches(parameter: torch.Tensor, stored: Stored) -> bool:
    if local(parameter) is not parameter:
        return True  # checked before it was sharded
    rows = deferred.values(parameter).reshape(stored.rows, -1)
    return all(
        files.checksum(raw_bytes(rows[p.start : p.stop])) == p.checksum for p in stored.pieces
    )


def _is_unchallenged(best: Manifest, catalog: CheckpointCatalog) -> bool:
    """Whether the untrained weights are the best only because no trained ones were scored."""
    states = catalog.states()
    if best.step or not states or not states[-1].step:
        return False
    return not states[-1].state["loop"]["progress"]["scored"]


def _choose(
    catalog: CheckpointCatalog, which: Which | None, step: int | None, damaged: set[str]
) -> tuple[Manifest, Which]:
    for problem in catalog.unreadable.values():
        console.warn(f"{problem}.")
    if (damaged or catalog.unreadable) and not catalog.manifests.keys() - damaged:
        raise Damaged(f"{catalog.folder} has no whole checkpoint.")
    catalog.manifests = {name: m for name, m in catalog.manifests.items() if name not in damaged}
    best = catalog.best() if step is None else catalog.find("best", step)
    if which == "best" and best is None:
        where = "" if step is None else f" at step {step}"
        raise BadInput(f"{catalog.folder} has no best weights{where}. Use the latest weights.")
    if best and which is None and step is None and _is_unchallenged(best, catalog):
        best = None
    if best and (which == "best" or (which is None and step is None)):
        return best, "best"
    manifest = best if best and step is not None else catalog.state_at(step)
    if which == "ema" and not any(group_of(name) == "ema" for name in manifest.tensors):
        raise BadInput(f"{catalog.folder} has no averaged weights: it was not trained with --ema.")
    return manifest, which or "latest"
