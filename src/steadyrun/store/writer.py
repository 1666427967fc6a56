"""Write checkpoints in the background, one at a time, until the disk takes them.

Each rank writes its own files. The others then leave a list of theirs in the folder, from which
rank 0 makes the manifest: a collective on this thread would race with those of training.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from steadyrun.base import files, heartbeat
from steadyrun.errors import Damaged
from steadyrun.store import delta, tensor_file
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.folder import Folder
from steadyrun.store.manifest import WEIGHT_GROUPS, Manifest, Stored, data_name, group_of
from steadyrun.store.reader import Reader
from steadyrun.store.snapshot import Shard, Snapshot

_POLL_SECONDS = 0.005
_COMMIT_SECONDS = 2.0  # how long a trainer that is leaving waits for a commit under way


@dataclass(frozen=True)
class Save:
    token: str  # new for each save, and the same on every rank
    manifests: Sequence[Manifest]  # of one step, as yet without tensors
    shards: Mapping[str, Shard]
    keep: int
    previous: Manifest | None  # the checkpoint whose files this one may refer to


class Writer:
    def __init__(
        self, folder: Folder, rank: int, ranks: int, before_commit: Callable[[], None]
    ) -> None:
        self.failure: OSError | None = None  # why the save in hand is being retried
        self.seconds = 0.0  # how long the last save took
        self._folder, self._rank, self._ranks = folder, rank, ranks
        self._before_commit = before_commit
        self._snapshot = Snapshot()
        self._samples: delta.Samples = {}
        self._copied, self._idle, self._abandoned = (threading.Event() for _ in range(3))
        self._copied.set()
        self._idle.set()
        self._cores_free = threading.Event()
        self._cores_free.set()
        self._thread: threading.Thread | None = None
        self._committing = threading.Lock()
        self._committed: list[Manifest] = []
        self._bug: BaseException | None = None

    @property
    def busy(self) -> bool:
        return not self._idle.is_set()

    def start(self, save: Save, catalog: CheckpointCatalog, *, copy: bool) -> None:
        """Begin a save. The writer must be idle; `catalog` is its own until it is idle again."""
        staged = replace(save, shards=self._snapshot.begin(save.shards, copy=copy))
        self._copied.clear()
        self._idle.clear()
        self._thread = threading.Thread(None, self._work, "save", (staged, catalog), daemon=True)
        self._thread.start()

    def wait_for_copy(self) -> None:
        """Return once the live weights and optimizer state may change."""
        if not self._copied.is_set():
            self._copied.wait()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Around an update. Its threads move in step, so one busy core slows it severalfold."""
        self.wait_for_copy()
        self._cores_free.clear()
        try:
            yield
        finally:
            self._cores_free.set()

    def wait(self, until: float | None = None) -> None:
        """Wait for the save in hand; given a deadline, no longer, nor while the disk fails."""
        while self.busy and (until is None or (time.monotonic() < until and not self.failure)):
            self._idle.wait(0.02)
        if self._thread and not self.busy:
            self._thread.join()  # a thread that frees tensors while Python exits aborts the process

    def committed(self) -> list[Manifest]:
        """The manifests committed since the last call."""
        if self._bug:
            bug, self._bug = self._bug, None
            raise bug
        return [self._committed.pop(0) for _ in range(len(self._committed))]

    def abandon(self) -> None:
        """Commit nothing more. What is already on disk stays whole."""
        self._abandoned.set()
        # The folder is about to be unlocked, and a rotation would delete the next trainer's files.
        if self._committing.acquire(timeout=_COMMIT_SECONDS):
            self._committing.release()

    def _work(self, save: Save, catalog: CheckpointCatalog) -> None:
        began, step = time.monotonic(), save.manifests[0].step
        try:
            try:
                self._snapshot.finish()
            finally:
                self._copied.set()
            mine = self._persist(lambda: self._write(save), f"save step {step}")
            if self._rank == 0:
                self._commit(save, [mine, *map(self._await_list, self._lists(save))], catalog)
        except BaseException as error:
            self._bug = None if self._abandoned.is_set() else error
        finally:
            self.seconds = time.monotonic() - began
            self._idle.set()

    def _write(self, save: Save) -> Manifest:
        """Write this rank's files, and return the list of its tensors."""
        step = save.manifests[0].step
        if not self._folder.checkpoints.is_dir():  # somebody made room the quick way
            files.make_folder(self._folder.checkpoints)
        plan = delta.plan(
            save.shards,
            Reader(self._folder, save.previous) if save.previous else None,
            lambda name: data_name(step, save.token, group_of(name), self._rank),
            self._samples,
        )
        self._samples = plan.samples
        paths = {name: self._folder.checkpoints / name for name in plan.contents}
        try:
            written = {
                k: tensor_file.write(path, plan.contents[k], self._cores_free.wait)
                for k, path in paths.items()
            }
            listed = plan.reused | written
            mine = Manifest("step", step, tensors=plan.tensors, files=listed)
            if self._rank:
                files.write(self._lists(save)[self._rank - 1], mine.to_bytes())
        except OSError:
            for path in paths.values():  # give a full disk its space back
                with contextlib.suppress(OSError):
                    path.unlink()
            raise
        return mine

    def _lists(self, save: Save) -> list[Path]:
        names = (f"{files.TEMPORARY}{save.token}-rank{rank}" for rank in range(1, self._ranks))
        return [self._folder.checkpoints / name for name in names]

    def _await_list(self, path: Path) -> Manifest:
        while not self._abandoned.wait(_POLL_SECONDS):
            # NFS remembers for up to a minute that a name was missing, but a listing is fresh.
            with contextlib.suppress(Damaged, OSError):
                if path in path.parent.iterdir():
                    return Manifest.read(path)
        raise InterruptedError

    def _commit(self, save: Save, lists: list[Manifest], catalog: CheckpointCatalog) -> None:
        def commit() -> None:
            with self._committing:
                self._stop_if_abandoned()
                self._before_commit()
                for manifest in save.manifests:
                    self._stop_if_abandoned()
                    catalog.commit(_assemble(manifest, lists))
                self._stop_if_abandoned()
                catalog.rotate(save.keep)

        self._persist(commit, f"save step {save.manifests[0].step}")
        self._committed += save.manifests

    def _stop_if_abandoned(self) -> None:
        if self._abandoned.is_set():
            raise InterruptedError

    def _persist(self, action: Callable[[], files.T], what: str) -> files.T:
        def attempt() -> files.T:
            heartbeat.pulse()
            self._stop_if_abandoned()
            try:
                return action()
            except OSError as error:
                self.failure = error
                raise

        result = files.retry_write(attempt, what, self._abandoned.is_set)
        self.failure = None
        return result


def _assemble(manifest: Manifest, lists: list[Manifest]) -> Manifest:
    """`manifest` with the pieces that all the ranks wrote."""
    tensors: dict[str, Stored] = {}
    for part in lists:
        for name, stored in part.tensors.items():
            if manifest.kind == "step" or group_of(name) in WEIGHT_GROUPS:
                earlier = tensors[name].pieces if name in tensors else ()
                tensors[name] = replace(stored, pieces=(*earlier, *stored.pieces))
    used = {file for stored in tensors.values() for file in stored.files}
    listed = {name: file for part in lists for name, file in part.files.items() if name in used}
    return replace(manifest, tensors=tensors, files=listed)
