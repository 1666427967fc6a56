"""Take a new run's first parameters from another run or a weights file."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.restore.weights import load_weights
from steadyrun.store.folder import Folder, Location

_LISTED = 8


@dataclass(frozen=True)
class WarmStart:
    """`only`: patterns of the model's parameter names. `rename`: prefixes of the source's."""

    source: Location
    _: KW_ONLY
    only: str | Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)


def matches(name: str, pattern: str) -> bool:
    """Whether a parameter's name fits a shell pattern, or lies inside a module that does."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def apply(start: WarmStart, model: nn.Module, *, frozen_too: bool = True) -> dict[str, list[str]]:
    """Load what fits, and return the names that were loaded, resized and left fresh."""
    offered = {_renamed(name, start.rename): t for name, t in _read(start.source).items()}
    patterns = [start.only] if isinstance(start.only, str) else start.only
    fates: dict[int, tuple[str, str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        wanted = not patterns or any(matches(name, pattern) for pattern in patterns)
        if wanted and name in offered and (frozen_too or parameter.requires_grad):
            fates[id(parameter)] = _copy(name, offered[name], parameter)
        fates.setdefault(id(parameter), ("left fresh", name))  # a tied one may have another name
    report = {
        kind: [name for fate, name in fates.values() if fate == kind]
        for kind in ("loaded", "resized", "left fresh")
    }
    if not report["loaded"] and not report["resized"]:
        raise BadInput(
            f"Nothing in {start.source} fits the model. It has {_some(list(offered))}; the model "
            f"has {_some(report['left fresh'])}. Rename prefixes, or widen the patterns."
        )
    console.say(f"Warm start from {start.source}:")
    for kind, names in report.items():
        console.say(f"  {kind} ({len(names)}): {_some(names)}")
    return report


def _read(source: Location) -> dict[str, Any]:
    if Folder(source).holds_run:
        return load_weights(source).tensors
    path = Path(source)
    paths = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not path.exists() or not paths:
        raise BadInput(f"Cannot start from {source}: no run or safetensors file is there.")
    try:
        return {name: tensor for file in paths for name, tensor in load_file(file).items()}
    except (SafetensorError, OSError) as error:
        raise BadInput(
            f"Cannot start from {source}: it is not a safetensors file ({error}). Pickled weights "
            "are never opened; save them with safetensors.torch.save_file."
        ) from None


def _renamed(name: str, rename: Mapping[str, str]) -> str:
    old = max((old for old in rename if name.startswith(old)), key=len, default=None)
    return name if old is None else rename[old] + name.removeprefix(old)


def _copy(name: str, source: torch.Tensor, parameter: torch.Tensor) -> tuple[str, str]:
    if source.shape == parameter.shape:
        parameter.detach().copy_(source)
        return "loaded", name
    shapes = f"{name} {tuple(source.shape)} to {tuple(parameter.shape)}"
    sizes = list(zip(source.shape, parameter.shape, strict=False))
    # More words, positions or classes change one dimension. Any more is another layer altogether.
    if source.dim() != parameter.dim() or sum(old != new for old, new in sizes) > 1:
        return "left fresh", shapes
    common = tuple(slice(min(pair)) for pair in sizes)
    parameter.detach()[common] = source[common].to(parameter)
    return "resized", shapes


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return (", ".join(names[:_LISTED]) or "none") + more
