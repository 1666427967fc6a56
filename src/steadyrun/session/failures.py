"""Make a failure clear, to the user and to the ranks that will find this one gone."""

import contextlib
from collections.abc import Iterator

import torch

from steadyrun.base import console, files
from steadyrun.errors import BadInput, Diverged, Error
from steadyrun.runtime.world import PeerLost, World
from steadyrun.store.folder import Folder

_NOTE = ".failed-rank"  # followed by the rank; tells the others why it left
_NO_MEMORY = ("out of memory", "can't allocate memory", "RESOURCE_EXHAUSTED")  # MPS, CPU, XLA


@contextlib.contextmanager
def explaining(folder: Folder, world: World, no_note: type[Error] = PeerLost) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        explained = explain(error, folder, world)
        if _is_own(explained, world) and not isinstance(explained, no_note):
            text = message(explained, world)
            if not isinstance(explained, Error):  # a bare traceback does not name its rank
                console.alert(text, any_rank=True)
            with contextlib.suppress(OSError):
                note = folder.path / f"{_NOTE}{world.rank}"
                files.write(note, text.encode(errors="replace"), durable=False)
        if explained is error:
            raise
        raise explained from error


def message(error: BaseException, world: World) -> str:
    text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    return f"Rank {world.rank} failed: {text}" if _is_own(error, world) else text


def explain(error: Exception, folder: Folder, world: World) -> Exception:
    """A clearer error for the failures that have a known remedy."""
    text = str(error)
    if isinstance(error, RuntimeError) and (
        isinstance(error, torch.OutOfMemoryError) or any(sign in text for sign in _NO_MEMORY)
    ):
        return Error(
            f"Out of memory on {world.device}. Lower --micro-batch-size, which leaves the "
            "batch as it is, or for a language model add --recompute."
        )
    if isinstance(error, RuntimeError) and "does not have a deterministic implementation" in text:
        return BadInput(
            f"{text.partition(' does not')[0]} cannot repeat its bits on this device. "
            "To train without that promise, add --no-deterministic."
        )
    if world.size > 1:
        lost = isinstance(error, PeerLost | torch.distributed.DistError) or "gloo" in text
        if lost and isinstance(error, PeerLost | RuntimeError):
            notes = sorted(folder.path.glob(f"{_NOTE}*"))
            return PeerLost(notes[0].read_text() if notes else "Another rank has died.")
    return error


def forget(folder: Folder) -> None:
    for note in folder.path.glob(f"{_NOTE}*"):
        note.unlink(missing_ok=True)


def _is_own(error: BaseException, world: World) -> bool:
    return world.size > 1 and not isinstance(error, PeerLost | Diverged)
