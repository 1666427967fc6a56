"""The checkpoints that a run has: listing, committing, rotating and setting aside. No torch."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadyrun.base import files
from steadyrun.errors import BadInput, Damaged
from steadyrun.store.folder import FORMAT, Folder, read_sealed
from steadyrun.store.manifest import (
    DATA_NAME,
    MANIFEST_NAME,
    File,
    Manifest,
    check_file,
    manifest_name,
)

INDEX = "index.json"  # names the manifests that should exist, so that a lost one is noticed


@dataclass(frozen=True)
class Listing:
    step: int
    best: bool
    resumable: bool  # False for best weights alone
    files: list[str]  # relative to the run
    size: int


def undecided(error: files.Unreadable) -> files.Unreadable:
    """The error for a checkpoint that is neither known to be whole nor known to be damaged."""
    return files.Unreadable(
        f"{error}. Try again when the disk is well. If the file is lost for good, delete it, "
        "and the run goes on from another checkpoint."
    )


class Checkpoints:
    """Manifests by name, and what follows from them alone."""

    def __init__(self, manifests: Iterable[Manifest] = ()) -> None:
        self.manifests = {manifest.name: manifest for manifest in manifests}

    def states(self) -> list[Manifest]:
        """The checkpoints that a run can go on from, oldest first."""
        return self._of_kind("step")

    def best(self) -> Manifest | None:
        """The best weights so far. If they are lost, worse ones do not stand in for them."""
        best, states = next(reversed(self._of_kind("best")), None), self.states()
        if best and states:
            newest = states[-1]
            earliest = newest.step if newest.best is None else newest.best
            return best if best.step >= earliest else None
        return best

    def find(self, kind: str, step: int | None) -> Manifest | None:
        return None if step is None else self.manifests.get(manifest_name(kind, step))

    def needs(self, manifest: Manifest) -> list[Manifest]:
        """`manifest`, with the anchors and best weights that a run going on from it relies on."""
        states = [manifest, *filter(None, (self.find("step", step) for step in manifest.anchors))]
        return [*states, *filter(None, (self.find("best", state.best) for state in states))]

    def retained(self, keep: int) -> list[Manifest]:
        """The last `keep` checkpoints with what they need, the first, and the permanent ones."""
        states = self.states()
        wanted = [needed for latest in states[-keep:] for needed in self.needs(latest)]
        for manifest in states:
            if manifest.kept or manifest.step == 0:
                wanted += filter(None, (manifest, self.find("best", manifest.best)))
        return wanted

    def tensor_files(self) -> dict[str, File]:
        return {name: file for m in self.manifests.values() for name, file in m.files.items()}

    def _of_kind(self, kind: str) -> list[Manifest]:
        matching = (manifest for manifest in self.manifests.values() if manifest.kind == kind)
        return sorted(matching, key=lambda manifest: manifest.step)


class CheckpointCatalog(Checkpoints):
    def __init__(self, folder: Folder) -> None:
        super().__init__()
        self.folder = folder
        self.path = folder.checkpoints
        self.unreadable: dict[str, str] = {}  # manifest name -> what is wrong
        self.keep: int | None = self._read_index().get("keep")  # of the last rotation
        for name in sorted(self._indexed() | self._present()):
            try:
                self.manifests[name] = self._read(name)
            except files.Unreadable as error:
                raise undecided(error) from None
            except Damaged as damage:
                # Else a live run has just rotated it away.
                if name in self._present() or name in self._indexed():
                    self.unreadable[name] = str(damage)

    def state_at(self, step: int | None) -> Manifest:
        """The checkpoint of `step`, or the newest for None."""
        states = self.states()
        if found := (self.find("step", step) if step is not None else states and states[-1]):
            return found
        steps = ", ".join(str(manifest.step) for manifest in states)
        if not steps:
            raise BadInput(f"{self.folder} has no checkpoint yet.")
        raise BadInput(f"{self.folder} has no checkpoint of step {step}. It has: {steps}.")

    def listing(self) -> list[Listing]:
        best = self.best()
        shown = sorted([*self.states(), *([best] if best else [])], key=lambda m: m.step)
        rows = []
        for step, group in itertools.groupby(shown, key=lambda m: m.step):
            here = list(group)
            sizes = {name: file.size for m in here for name, file in m.files.items()}
            names = [f"{self.path.name}/{name}" for name in (*sizes, *(m.name for m in here))]
            is_best = best is not None and best.step == step
            rows.append(Listing(step, is_best, here[0].kind == "step", names, sum(sizes.values())))
        return rows

    def damage(self) -> list[str]:
        """Read every file of every checkpoint, and say what is wrong."""
        found = list(self.unreadable.values())
        try:
            read_sealed(self.path / INDEX)
        except Damaged as damage:
            found += [str(damage)] if self.manifests else []
        return [*found, *self.damaged_files().values()]

    def damaged_files(self) -> dict[str, str]:
        """What is wrong with each file of tensors that is not whole."""
        found = {}
        listed = {
            name: (file, m) for m in self.manifests.values() for name, file in m.files.items()
        }
        for name, (file, manifest) in listed.items():
            try:
                check_file(self.path / name, file)
            except Damaged as damage:
                if (self.path / manifest.name).exists():  # else rotated away meanwhile
                    found[name] = str(damage)
        return found

    def commit(self, manifest: Manifest) -> None:
        files.write(self.path / manifest.name, manifest.to_bytes())
        self.manifests = {**self.manifests, manifest.name: manifest}

    def rotate(self, keep: int) -> None:
        """Remove all but the last `keep` checkpoints, the first, and those kept for a reason."""
        wanted = [*self.retained(keep), *filter(None, [self.best()])]
        self.manifests, self.keep = {manifest.name: manifest for manifest in wanted}, keep
        self.write_index()
        self.collect_garbage()

    def set_aside(self, names: Iterable[str], reason: str) -> None:
        """Move manifests, and the files that only they use, to `aside/<reason>/`.

        That folder holds the latest batch alone, so disk use stays bounded.
        """
        if not (names := set(names)):
            return
        self.manifests = {name: m for name, m in self.manifests.items() if name not in names}
        self.unreadable = {k: v for k, v in self.unreadable.items() if k not in names}
        target = self.folder.aside / reason

        def make_room() -> None:
            self.write_index()
            shutil.rmtree(target, ignore_errors=True)
            files.make_folder(self.folder.aside)
            files.make_folder(target)

        def move() -> None:
            for path in self.path.iterdir():
                if path.name in names:
                    path.replace(target / path.name)
            files.sync(self.path)  # or a power cut could bring a manifest back without its files
            for path in self._unused():
                path.replace(target / path.name)

        for action in (make_room, move):  # apart, so that a retry does not clear what has moved
            files.retry_write(action, f"move checkpoints to {target}")

    def write_index(self) -> None:
        index = {"format": FORMAT, "manifests": sorted(self.manifests), "keep": self.keep}
        files.write(self.path / INDEX, files.seal(index))

    def collect_garbage(self) -> None:
        """Delete our own files that no checkpoint uses. Files with other names are the user's."""
        known = self.manifests.keys() | self.unreadable.keys()
        for path in self.path.iterdir():
            if MANIFEST_NAME.fullmatch(path.name) and path.name not in known:
                path.unlink(missing_ok=True)
        files.sync(self.path)  # or a power cut could bring a manifest back without its files
        for path in (*self._unused(), *files.leftovers(self.path)):
            path.unlink(missing_ok=True)

    def _read(self, name: str) -> Manifest:
        manifest = Manifest.read(self.path / name)
        if manifest.name != name:
            raise Damaged(f"{self.path / name} is damaged: it is a copy of {manifest.name}")
        return manifest

    def _unused(self) -> list[Path]:
        used = self.tensor_files()
        return [
            p for p in self.path.iterdir() if DATA_NAME.fullmatch(p.name) and p.name not in used
        ]

    def _present(self) -> set[str]:
        try:
            return set(filter(MANIFEST_NAME.fullmatch, files.retry_read(os.listdir, self.path)))
        except FileNotFoundError:
            return set()

    def _indexed(self) -> set[str]:
        return set(filter(MANIFEST_NAME.fullmatch, self._read_index().get("manifests", ())))

    def _read_index(self) -> dict[str, Any]:
        with contextlib.suppress(Damaged):
            return read_sealed(self.path / INDEX)
        return {}
