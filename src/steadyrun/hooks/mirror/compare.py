"""Decide whether a folder and a mirror are two copies of one run, with the folder not behind."""

import contextlib
from pathlib import Path

from steadyrun.base import files
from steadyrun.control.journal import TURNS
from steadyrun.errors import BadInput, Damaged
from steadyrun.hooks.mirror.contents import Copy
from steadyrun.hooks.mirror.history import History
from steadyrun.hooks.mirror.store import Drive, Store
from steadyrun.restore import recovery
from steadyrun.store import metrics
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.folder import Folder
from steadyrun.store.manifest import Manifest, step_of


class Local:
    """What a run folder holds, damaged or not. The journal is read last, so it knows the rest."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.catalog = folder, CheckpointCatalog(folder)
        self.curve = read(folder.metrics)
        self.history = History.parse(read(folder.journal))
        self.run_id = marked_id(folder) or self.history.run_id

    @property
    def has_much_to_lose(self) -> bool:
        steps = [step_of(name) for name in (*self.catalog.manifests, *self.catalog.unreadable)]
        if not any(steps) and recovery.failed_at_once(self.history.entries):
            return False
        return bool(steps) or any(entry["kind"] == "began" for entry in self.history.entries)


def read(path: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError):
        return files.retry_read(Path.read_bytes, path)
    return b""


def marked_id(folder: Folder) -> str | None:
    with contextlib.suppress(Damaged):
        return str(folder.read_marker()["id"])
    return None


def check_apart(folder: Folder, store: Store) -> None:
    if isinstance(store, Drive):
        here, there = folder.path.resolve(), store.path.resolve()
        if here.is_relative_to(there) or there.is_relative_to(here):
            raise BadInput(f"The mirror {store.name} overlaps the run. Name another place.")


def check_is_mirror(copy: Copy) -> None:
    if copy.is_foreign:
        raise BadInput(
            f"The mirror {copy.name} holds something that is not a run. Name a new or empty place."
        )


def is_same_run(local: Local, copy: Copy) -> bool:
    if local.run_id and copy.run_id:
        return local.run_id == copy.run_id
    shared = local.catalog.tensor_files().keys() & copy.tensor_files().keys()
    return bool(shared or local.history.texts & copy.history.texts)


def check(local: Local, copy: Copy, *, may_be_behind: bool = False) -> None:
    """Refuse a mirror that is not this folder's to write."""
    check_is_mirror(copy)
    if copy.is_vacant:
        return
    if not is_same_run(local, copy):
        if local.has_much_to_lose:
            raise BadInput(f"The mirror {copy.name} holds another run. Name another place.")
    elif copy.history.has_parted_from(local.history) or (
        not may_be_behind and _is_old_copy(local, copy)
    ):
        raise gone_on(local.folder, copy)


def gone_on(folder: Folder, copy: Copy) -> BadInput:
    return BadInput(
        f"The mirror {copy.name} holds more of the run than {folder} does: the run has gone on "
        "elsewhere, or the folder is an old copy. Move the folder away to fetch the newer run, or "
        "name another mirror."
    )


def _is_old_copy(local: Local, copy: Copy) -> bool:
    """Whether the mirror has a checkpoint that the folder never had, rather than has lost."""
    history = copy.history.merge(local.history)
    reached, lines = _reached(local, history), [line for line in history.lines if line.entry]

    def is_unknown(manifest: Manifest) -> bool:
        place = history.next_start(manifest, len(copy.history.entries))
        if place == len(lines) or lines[place].text not in local.history.texts:
            return manifest.step > reached and history.stands(manifest)
        # The folder has had a start since. It counts only if the mirror was away at the time.
        later = history.entries[place:]
        if lines[place].text in copy.history.texts or any(e["kind"] == "damage" for e in later):
            return False
        return manifest.step > later[0]["step"] and History(lines[:place]).stands(manifest)

    return any(is_unknown(m) and copy.is_whole(m) for m in reversed(copy.states()))


def _reached(local: Local, history: History) -> int:
    """The last step of `history` that the folder shows any trace of."""
    steps = [history.valid_until(manifest) for manifest in local.catalog.manifests.values()]
    turns = [at for at, entry in enumerate(history.entries) if entry["kind"] in TURNS]
    since = history.entries[turns[-1] :] if turns else history.entries
    if not turns or since[0] in local.history.entries:
        ends = (e for e in local.history.entries if e["kind"] in ("start", "end") and e in since)
        steps += [e["step"] for e in (*ends, metrics.last_row(local.folder.metrics)) if e]
    return max([*steps, *map(step_of, local.catalog.unreadable)], default=0)
