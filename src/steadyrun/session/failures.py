"""Make a failure clear, to the user and to the ranks that will find this one gone."""

import contextlib
from collections.abc import Iterator

import torch

from steadyrun.base import console, files
from steadyrun.errors import BadInput, Diverged, Error
from steadyrun.runtime.out_of_memory import OutOfMemory, is_out_of_memory
from steadyrun.runtime.world import PeerLost, World
from steadyrun.store.folder import Folder

_NOTE = ".failed-rank"  # followed by the rank; tells the others why it left


@contextlib.contextmanager
def explaining(folder: Folder, world: World, no_note: type[Error] = PeerLost) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        world.note_failure()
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
    if is_out_of_memory(error):
        return OutOfMemory(world.device, "unknown")
    if isinstance(error, RuntimeError) and "CUBLAS_WORKSPACE_CONFIG" in text:
        return BadInput(
            "This torch fixes cuBLAS's workspace at the first matrix product, which came before "
            "fit(). Start the script with CUBLAS_WORKSPACE_CONFIG=:4096:8 in its environment."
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
