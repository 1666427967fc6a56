"""Find a GPT-2 checkpoint among a user's files, and restate it in Hugging Face's terms."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from steadyrun.base.console import say, warn
from steadyrun.errors import BadInput
from steadyrun.models.tf1.bundle import read_bundle
from steadyrun.models.tf1.folder import ARCHIVES, Folder, in_archive, on_disk
from steadyrun.models.tf1.hdf5 import read_hdf5

_HDF5 = (".hdf5", ".h5")
_PART = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")
_POINTER = re.compile(r'^model_checkpoint_path:\s*"(.*)"', re.MULTILINE)
# Optimizer slots, such as model/wte/Adam_1, do not match.
_VARIABLE = re.compile(
    r"model/(wte|wpe|ln_f/[gb]|h\d{1,4}/(ln_[12]/[gb]|(attn|mlp)/c_(attn|proj|fc)/[wb]))"
)
_OPENAI_HEADS = {768: 12, 1024: 16, 1280: 20, 1600: 25}  # by width


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    name: str  # a prefix such as model-4000, or the name of an HDF5 file

    def __str__(self) -> str:
        return f"{self.folder.label}/{self.name}"

    def files(self, names: Iterable[str]) -> dict[str, bytes]:
        """Those of `names` that lie beside the checkpoint."""
        with _readable(self):
            return {name: self.folder.read(name) for name in names if name in self.folder.names}

    def read(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        """The configuration and the tensors, as transformers would have saved them."""
        say(f"Reading the TensorFlow 1 checkpoint {self}")
        with _readable(self):
            if self.name.lower().endswith(_HDF5):
                variables = read_hdf5(self.folder.view(self.name), _VARIABLE.fullmatch)
            else:
                variables = read_bundle(self.folder, self.name, _VARIABLE.fullmatch)
            tensors = dict(_translate(name, value) for name, value in variables.items())
            return self._config(tensors), tensors

    def _config(self, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        """The weights give every size but the number of heads."""
        for name in ("wte", "wpe"):
            if f"{name}.weight" not in tensors or tensors[f"{name}.weight"].ndim != 2:
                raise ValueError(f"it has no matrix model/{name}, so it is not a GPT-2")
        vocab_size, width = tensors["wte.weight"].shape
        return {
            "model_type": "gpt2",
            "vocab_size": vocab_size,
            "n_positions": len(tensors["wpe.weight"]),
            "n_embd": width,
            "n_layer": len({name.split(".")[1] for name in tensors if name.startswith("h.")}),
            "n_head": self._heads(width),
        }

    def _heads(self, width: int) -> int:
        if "hparams.json" not in self.folder.names:
            if width in _OPENAI_HEADS:
                return _OPENAI_HEADS[width]
            raise BadInput(
                f"{self} is not of a size that OpenAI published, and weights do not tell the "
                'number of heads. Put a hparams.json beside it that holds {"n_head": NUMBER}.'
            )
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            hparams = json.loads(self.folder.read("hparams.json"))
            heads = hparams["n_head"]
            fits = type(heads) is int and heads > 0 and width % heads == 0
            if fits and hparams.get("n_embd", width) == width:
                return int(heads)
        raise BadInput(
            f"The hparams.json beside {self} does not describe it. It should be JSON with "
            f"n_embd {width} and an n_head that divides that."
        )


def find(path: Path) -> Checkpoint | None:
    """The checkpoint that a folder, archive, file or prefix stands for, if it is of that kind."""
    with _readable(path):
        if path.is_dir():
            # The old scripts wrote to checkpoint/<run>/; people name any of the three levels.
            for pattern in (None, "*", "checkpoint/*"):
                places = sorted(path.glob(pattern)) if pattern else [path]
                if found := _only(on_disk(place) for place in places if place.is_dir()):
                    return found
            return None
        if path.is_file() and path.name.lower().endswith(ARCHIVES):
            if found := _only(in_archive(path)):
                return found
            raise ValueError("it holds neither model-N.index nor model-N.hdf5")
        name = _PART.sub("", path.name)
        is_hdf5 = path.is_file() and name.lower().endswith(_HDF5)
        if is_hdf5 or (path.parent / f"{name}.index").is_file():
            return Checkpoint(on_disk(path.parent), name)
        return None


def _only(folders: Iterable[Folder]) -> Checkpoint | None:
    holders = [folder for folder in folders if _names(folder)]
    if len(holders) > 1:
        raise BadInput(
            "There are checkpoints in several folders. Name one (unpack an archive first): "
            + ", ".join(folder.label for folder in holders[:10])
        )
    return Checkpoint(holders[0], _newest(holders[0])) if holders else None


def _names(folder: Folder) -> list[str]:
    """The checkpoints in a folder, oldest first. Archives from macOS hide twins named `._*`."""
    visible = [name for name in folder.names if not name.startswith(".")]
    names = [name.removesuffix(".index") for name in visible if name.endswith((".index", ".hdf5"))]
    return sorted(names, key=lambda name: (_step(name), name))


def _newest(folder: Folder) -> str:
    names = _names(folder)
    newest = names[-1]
    if "checkpoint" in folder.names and not newest.endswith(_HDF5):
        # TensorFlow's own note of its last save, whose path is often another machine's.
        pointer = _POINTER.search(folder.read("checkpoint").decode(errors="replace"))
        if pointer and (noted := re.split(r"[/\\]", pointer[1])[-1]) in names:
            newest = noted
    with_data = {name.rpartition(".data-")[0] for name in folder.names}
    whole = [name for name in names if name in with_data or name.endswith(_HDF5)]
    if newest in whole or not whole:
        return newest
    warn(f"{folder.label} lacks the data file of {newest}; using {whole[-1]}.")
    return whole[-1]


def _step(name: str) -> int:
    found = re.search(r"-(\d{1,18})(\.hdf5)?$", name)
    return int(found[1]) if found else -1


def _translate(name: str, value: torch.Tensor) -> tuple[str, torch.Tensor]:
    """`model/h0/ln_1/g` is `h.0.ln_1.weight`, and matrices were convolutions of width one."""
    module = re.sub(r"^h(\d+)", r"h.\1", re.sub(r"^model/|/[gwb]$", "", name)).replace("/", ".")
    kind = "bias" if name.endswith("/b") else "weight"
    return f"{module}.{kind}", value.squeeze(0) if value.ndim == 3 else value


@contextlib.contextmanager
def _readable(what: object) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except (ValueError, OSError) as error:
        raise BadInput(
            f"Cannot read {what}: {error}. Copy it again, or name another checkpoint."
        ) from None
