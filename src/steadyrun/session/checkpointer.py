"""When to save, and the one place where a checkpoint is taken."""

import contextlib
import math
import shutil
import time
from collections.abc import Callable
from typing import Any, Literal, Protocol

from steadyrun.base import console, intervals
from steadyrun.config import Config
from steadyrun.control.journal import Journal
from steadyrun.runtime.world import World
from steadyrun.step.state import TrainState
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.manifest import Manifest
from steadyrun.store.reader import Reader
from steadyrun.store.snapshot import Shard
from steadyrun.store.writer import Save, Writer

Ending = Literal["finished", "stopped"]

# A periodic save waits for the last one until that is this old, and is skipped after that.
_GRACE_SECONDS = 3.0


class Contents(Protocol):
    """What a checkpoint holds besides the `TrainState`."""

    def capture(self, *, whole: bool) -> tuple[dict[str, Any], dict[str, Shard]]:
        """The state as JSON, and the shards that this rank writes. Weights alone unless `whole`."""

    def restore(self, reader: Reader) -> None: ...

    def non_finite(self) -> set[int]:
        """The numbers of the weights that hold a NaN or an infinity."""

    def configure(self, config: Config) -> None:
        """Follow a change of the settings."""


class Checkpointer:
    """`token` names this start's files. `on_saved` gets the step of each commit."""

    def __init__(
        self,
        state: TrainState,
        contents: Contents,
        journal: Journal,
        world: World,
        writer: Writer,
        *,
        token: str,
        on_saved: Callable[[int], None],
        timing: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self.last: dict[str, float] | None = None  # step and time of the newest commit
        self._state, self._contents, self._journal, self._world = state, contents, journal, world
        self._writer, self._token, self._on_saved, self._timing = writer, token, on_saved, timing
        self._timer = intervals.Timer()
        self._requested = self._new_best = False
        self._has_saved_optimizer = self._has_skipped = False
        self._saves = 0
        self._began = -math.inf

    def open(self, catalog: CheckpointCatalog, manifest: Manifest | None) -> None:
        """Restore the checkpoint `manifest`, if there is one, and go on from it."""
        self._catalog, self._new_best = catalog, False
        self._refused: int | None = None
        self._saved = manifest.step if manifest else -1
        if manifest:
            self._contents.restore(Reader(catalog.folder, manifest))
            self._state.load_state_dict(manifest.state["loop"])
            self.last = {"step": manifest.step, "time": time.time()}
            with contextlib.suppress(OSError):  # only shown, never relied on
                self.last["time"] = (catalog.path / manifest.name).stat().st_mtime
        self._considered = self._saved, self._state.progress.epochs
        self._excused = self._contents.non_finite()  # such as a mask of -inf kept as a parameter

    def request(self) -> None:
        """Save at this boundary, for a command, a signal or the timer."""
        self._requested = True

    def request_best(self) -> None:
        self._new_best = True

    @property
    def timer_due(self) -> bool:
        passed = self._timer.passed(self._state.config.save_every)
        return passed and not (self._requested or self._writer.busy)

    @property
    def last_finite(self) -> int | None:
        """The step of the last checkpoint, if the present weights were refused as not finite."""
        return self._saved if self._refused == self._state.step else None

    @property
    def expected_seconds(self) -> float:
        """The first save held weights alone; later ones hold the optimizer's state too."""
        return self._writer.seconds * (1 if self._has_saved_optimizer else 3)

    def save_if_due(self, ending: Ending | None = None, *, keep: bool = False) -> bool:
        """False if the run needs this checkpoint, and its weights are no longer finite."""
        step, config = self._state.step, self._state.config
        # The end of data without a length is found after its last step, and may make a save due.
        place = step, self._state.progress.epochs
        arrived, self._considered = place != self._considered, place
        unsaved = step != self._saved or self._state.unsaved
        kept = keep or (arrived and self._is_kept())
        anchor = arrived and step % config.anchor_every == 0
        needed = unsaved and (anchor or ending is not None or self._requested)
        periodic = arrived and self._state.is_due(config.save_every)
        whole = needed or kept or (periodic and self._has_room())
        if self._requested:
            self._timer.restart()
        best, self._new_best, self._requested = self._new_best, False, False
        if not (whole or best):
            return True

        with self._timing():
            if self._world.any(bool(self._contents.non_finite() - self._excused)):
                console.warn(f"Step {step} is not saved: its weights are not finite.")
                self._refused = step
                return not (anchor or ending == "finished")
            if anchor:
                self._state.guard.candidate = step
            blocking = step == 0 or ending is not None
            self._take(step, whole=whole, best=best, kept=kept, blocking=blocking)
        return True

    def wait(self) -> None:
        """Return once every rank's part of the save in hand is committed."""
        if not self._world.is_chief:
            self._writer.wait()
            self.announce()
        # Without this exchange, rank 0's writer would wait for ever for a dead rank's files.
        self._world.gather(None)
        self._writer.wait()
        self.announce()
        self._world.gather(None)

    def announce(self) -> None:
        """Tell of the saves that were committed since the last call."""
        for manifest in self._writer.committed():
            if manifest.kind == "step":
                self.last = {"step": manifest.step, "time": time.time()}
            if manifest.step == 0:
                self._journal.note_beginning()
            self._on_saved(manifest.step)

    def settled_catalog(self) -> CheckpointCatalog:
        self.wait()
        return self._world.on_chief(lambda: self._catalog)

    def warn_of_space(self, needed: int) -> None:
        try:
            free = shutil.disk_usage(self._catalog.folder.path).free
        except OSError:  # not every mounted drive can tell
            return
        manifests = self._catalog.manifests.values()
        held = {name: file.size for m in manifests for name, file in m.files.items()}
        if needed > free + sum(held.values()):
            console.warn(
                f"The checkpoints will need about {console.size(needed)}, and the disk has "
                f"{console.size(free)} free. Free some space, or lower --keep; "
                "a save that does not fit waits until it does."
            )

    def _take(self, step: int, *, whole: bool, best: bool, kept: bool, blocking: bool) -> None:
        state = self._state
        self.wait()
        previous = self._world.on_chief(lambda: next(reversed(self._catalog.states()), None))
        captured, shards = self._contents.capture(whole=whole)
        branch, manifests = self._journal.branch, []
        if best:  # first, as the checkpoint names it
            names = ("model", "ema", "replicas", "aliases", "ema_from_optimizer")
            weights = {name: captured[name] for name in names if name in captured}
            manifests.append(Manifest("best", step, branch, state=weights))
        if whole:
            captured["loop"] = state.state_dict() | captured.get("loop", {})
            anchors = sorted({state.guard.anchor, state.guard.candidate})
            kept |= previous is not None and previous.step == step and previous.kept
            manifests.append(
                Manifest("step", step, branch, anchors, state.best.step, kept, captured)
            )
            self._saved, state.unsaved, self._has_saved_optimizer = step, False, step > 0
            self._timer.restart()
        self._saves += 1
        self._began = time.monotonic()
        token = f"{self._token}{self._saves:x}"
        save = Save(token, manifests, shards, state.config.keep, previous)
        self._writer.start(save, self._catalog, copy=not blocking)
        if blocking:
            self.wait()

    def _is_kept(self) -> bool:
        interval, progress = self._state.config.keep_every, self._state.progress
        if not intervals.is_time(interval):
            return self._state.is_due(interval)
        passed = progress.seconds - progress.kept_at >= intervals.seconds(interval)
        if kept := self._world.gather(passed)[0]:
            progress.kept_at = progress.seconds
        return kept

    def _has_room(self) -> bool:
        with self._timing():
            self._writer.wait(until=self._began + _GRACE_SECONDS)
        busy = self._world.any(self._writer.busy)
        if busy and not self._has_skipped:
            self._has_skipped = True
            console.warn("A save is still being written; periodic saves are skipped while one is.")
        return not busy
