"""When to save, and the one place where a checkpoint is taken."""

from __future__ import annotations

import contextlib
import math
import shutil
import time
from typing import TYPE_CHECKING

import torch

from steadyrun import console, events, intervals
from steadyrun.run import state
from steadyrun.run.parallel import local
from steadyrun.store.manifest import Manifest
from steadyrun.store.shelf import Shelf
from steadyrun.store.writer import Save, Writer

if TYPE_CHECKING:
    from steadyrun.run.trainer import Trainer

# A periodic save waits for the last one until that is this old, and is skipped after that.
_GRACE_SECONDS = 3.0


class Saver:
    def __init__(self, trainer: Trainer) -> None:
        world = trainer.world
        self.writer = Writer(trainer.folder, world.rank, world.size, lambda: trainer.log.sync())
        self.timer = intervals.Timer()
        self.last: dict[str, float] | None = None  # step and time of the newest commit
        self.wanted = False  # by a command, a signal or the timer
        self.new_best = False
        self.has_saved_optimizer = False
        self.changed = False  # since the checkpoint of this step was taken
        self._trainer = trainer
        self._saves = 0
        self._began = -math.inf
        self._has_skipped = False
        self._excused: set[int] = set()

    def open(self, shelf: Shelf, manifest: Manifest | None) -> None:
        """Go on from `manifest`, which the trainer has just been restored to."""
        self._shelf = shelf
        self._saved = self._considered = manifest.step if manifest else -1
        self.changed = self.new_best = False
        if manifest:
            self.last = {"step": manifest.step, "time": time.time()}
            with contextlib.suppress(OSError):  # only shown, never relied on
                self.last["time"] = (shelf.path / manifest.name).stat().st_mtime
        self._excused = set()
        self._excused = self._non_finite()  # such as a mask of -inf kept as a parameter

    def save_if_due(self) -> bool:
        """False if the run needs this checkpoint, and its weights are no longer finite."""
        trainer = self._trainer
        step, config, ending = trainer.progress.step, trainer.plan.config, trainer.ending
        arrived, self._considered = step != self._considered, step
        unsaved = step != self._saved or self.changed
        kept = arrived and self._is_kept(step)
        anchor = arrived and step % config.anchor_every == 0
        needed = unsaved and (anchor or ending is not None)
        periodic = arrived and intervals.on_step(config.save_every, step)
        whole = needed or kept or (unsaved and self.wanted) or (periodic and self._has_room())
        if self.wanted:
            self.timer.restart()
        best, self.new_best, self.wanted = self.new_best, False, False
        if not (whole or best):
            return True

        with trainer.log.timing("save"):
            if trainer.world.any(bool(self._non_finite())):
                console.warn(f"Step {step} is not saved: its weights are not finite.")
                return not (anchor or ending == "finished")
            if anchor:
                trainer.guard.candidate = step
            blocking = step == 0 or ending is not None
            self._take(step, whole=whole, best=best, kept=kept, blocking=blocking)
        return True

    def wait(self) -> None:
        """Return once every rank's part of the save in hand is committed."""
        world = self._trainer.world
        if not world.is_chief:
            self.writer.wait()
            self.announce()
        world.gather(None)  # the chief's writer would wait for ever for the list of a dead rank
        self.writer.wait()
        self.announce()
        world.gather(None)

    def announce(self) -> None:
        for manifest in self.writer.committed():
            if manifest.kind == "step":
                self.last = {"step": manifest.step, "time": time.time()}
            if manifest.step == 0:
                self._trainer.journal.note_beginning()
            self._trainer.emit(events.Saved(manifest.step))

    def settled_shelf(self) -> Shelf:
        self.wait()
        return self._trainer.world.on_chief(lambda: self._shelf)

    def warn_of_space(self) -> None:
        try:
            needed, free = self.planned_bytes(), shutil.disk_usage(self._trainer.folder.path).free
        except OSError:  # not every mounted drive can tell
            return
        held = {name: f.size for m in self._shelf.manifests.values() for name, f in m.files.items()}
        if needed > free + sum(held.values()):
            console.warn(
                f"The checkpoints will need about {console.size(needed)}, and the disk has "
                f"{console.size(free)} free. Free some space, or lower --keep; "
                "a save that does not fit waits until it does."
            )

    def planned_bytes(self) -> int:
        """An estimate, for an optimizer that keeps two numbers per parameter."""
        trainer = self._trainer
        config, total = trainer.plan.config, trainer.plan.total or 0
        parameters = list(trainer.setup.model.parameters())
        trained = sum(p.numel() * p.element_size() for p in parameters if p.requires_grad)
        frozen = sum(p.numel() * p.element_size() for p in parameters if not p.requires_grad)
        weights = trained * (2 if config.ema else 1)
        count = config.keep + 1 + (total > config.anchor_every)  # one is being written
        count += total // config.keep_every if isinstance(config.keep_every, int) else 0
        first = trained + frozen * trainer.setup.save_frozen
        return first + count * (weights + 2 * trained) + weights * bool(trainer.setup.evals)

    def _take(self, step: int, *, whole: bool, best: bool, kept: bool, blocking: bool) -> None:
        trainer = self._trainer
        self.wait()
        previous = trainer.world.on_chief(lambda: next(reversed(self._shelf.states()), None))
        captured, shards = state.capture(trainer, whole=whole)
        branch, manifests = trainer.journal.branch, []
        if best:  # first, as the checkpoint names it
            weights = {name: captured[name] for name in ("model", "ema", "replicas", "aliases")}
            manifests.append(Manifest("best", step, branch, state=weights))
        if whole:
            anchors = sorted({trainer.guard.anchor, trainer.guard.candidate})
            kept |= previous is not None and previous.step == step and previous.kept
            manifests.append(
                Manifest("step", step, branch, anchors, trainer.best.step, kept, captured)
            )
            self._saved, self.changed, self.has_saved_optimizer = step, False, step > 0
            self.timer.restart()
        self._saves += 1
        self._began = time.monotonic()
        token = f"{trainer.token}{self._saves:x}"
        save = Save(token, manifests, shards, trainer.plan.config.keep, previous)
        self.writer.start(save, self._shelf, copy=not blocking)
        if blocking:
            self.wait()

    def _is_kept(self, step: int) -> bool:
        trainer = self._trainer
        interval, progress = trainer.plan.config.keep_every, trainer.progress
        if isinstance(interval, int) or interval == "never":
            return intervals.on_step(interval, step)
        passed = progress.seconds - progress.kept_at >= intervals.seconds(interval)
        if kept := trainer.world.gather(passed)[0]:
            progress.kept_at = progress.seconds
        return kept

    def _has_room(self) -> bool:
        with self._trainer.log.timing("save"):
            self.writer.wait(until=self._began + _GRACE_SECONDS)
        if (busy := self._trainer.world.any(self.writer.busy)) and not self._has_skipped:
            self._has_skipped = True
            console.warn("A save is still being written; periodic saves are skipped while one is.")
        return not busy

    def _non_finite(self) -> set[int]:
        """The numbers of the trained parameters that hold a NaN or an infinity."""
        numbered = enumerate(self._trainer.optimizers.parameters)
        parts = {n: local(p).detach() for n, p in numbered if n not in self._excused}
        if not parts:
            return set()
        sums = torch.stack([part.sum(dtype=torch.float32) for part in parts.values()]).tolist()
        doubtful = (n for n, total in zip(parts, sums, strict=True) if not math.isfinite(total))
        return {number for number in doubtful if not parts[number].isfinite().all()}
