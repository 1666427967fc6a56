"""Find the newest whole checkpoint of the surviving history. No torch."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from steadyrun.base import files
from steadyrun.control.journal import Entry, Journal
from steadyrun.errors import Damaged
from steadyrun.store import samples
from steadyrun.store.catalog import INDEX, CheckpointCatalog, undecided
from steadyrun.store.folder import Folder, read_assets
from steadyrun.store.manifest import DATA_NAME, MANIFEST_NAME, Manifest, check_file

if TYPE_CHECKING:
    from steadyrun.runtime.world import World


@dataclass
class Recovery:
    """What was found. Nothing on disk changes until `tidy`."""

    catalog: CheckpointCatalog
    manifest: Manifest | None = None  # None for a run that has never saved
    best: Manifest | None = None
    damage: dict[str, str] = field(default_factory=dict)  # file name -> what is wrong
    abandoned: list[str] = field(default_factory=list)

    def tidy(self) -> None:
        """Set aside what is damaged, abandoned, or later than the chosen checkpoint."""
        catalog, step = self.catalog, self.manifest.step if self.manifest else -1
        broken = [m.name for m in catalog.manifests.values() if m.files.keys() & self.damage.keys()]
        later = [m.name for m in catalog.manifests.values() if m.step > step]
        batches = {"damaged": [*catalog.unreadable, *broken], "abandoned": self.abandoned}
        batches["later"] = [name for name in later if name not in (*broken, *self.abandoned)]
        for reason, names in batches.items():
            catalog.set_aside(names, reason)
        samples.set_aside(catalog.folder, after=step)
        files.retry_write(catalog.write_index, "list the checkpoints")
        files.retry_write(catalog.collect_garbage, "clear away unfinished saves")


def recover(folder: Folder, journal: Journal, world: World) -> Recovery:
    catalog = world.on_chief(lambda: CheckpointCatalog(folder))
    found = Recovery(catalog, damage=dict(catalog.unreadable))
    found.abandoned = [
        m.name for m in catalog.manifests.values() if journal.abandons(m.step, m.branch)
    ]
    checked: set[str] = set()

    def is_whole(manifest: Manifest) -> bool:
        for name, problem in problems(folder, manifest, world, checked).items():
            if isinstance(problem, files.Unreadable):
                raise undecided(problem)
            found.damage[name] = str(problem)
        checked.update(manifest.files)
        return not manifest.files.keys() & found.damage.keys()

    def best_of(manifest: Manifest) -> Manifest | None:
        best = catalog.find("best", manifest.best)
        return best if best and is_whole(best) else None

    surviving = (m for m in reversed(catalog.states()) if m.name not in found.abandoned)
    if newest := next(filter(is_whole, surviving), None):
        found.manifest, found.best = newest, best_of(newest)
        # Best weights that are lost are trained again, if the checkpoint before is older than them.
        older = next(surviving, None)
        if not found.best and older and older.step < (newest.best or 0) and is_whole(older):
            found.manifest, found.best = older, best_of(older)
    elif found.damage or catalog.states() or _has_had_checkpoints(folder, journal):
        details = "".join(f"\n  {problem}" for problem in found.damage.values())
        raise Damaged(
            f"{folder} had checkpoints, and none of them is whole. Restore {folder.checkpoints} "
            f"from a copy or a mirror, or start afresh in another folder.{details}"
        )
    return found


def verify(catalog: CheckpointCatalog) -> list[str]:
    """Read all that a run has to go on from, and say what is wrong."""
    found, folder = catalog.damage(), catalog.folder
    try:
        read_assets(folder.path)
    except Damaged as damage:
        found.append(str(damage))
    try:
        if _has_had_checkpoints(folder, Journal(folder)) and not (found or catalog.states()):
            found.append(f"{catalog.path} has lost all its checkpoints")
    except Damaged as damage:
        found.append(str(damage))
    if catalog.states() and not folder.journal.exists():
        found.append(f"{folder.journal} is missing")
    return [problem.removesuffix(".") for problem in found]


def has_begun(folder: Folder) -> bool:
    """Whether the next start will go on from a checkpoint, and not from the model as built."""
    return folder.holds_run and bool(folder.step_manifests()) and not is_false_start(folder)


def is_false_start(folder: Folder, journal: Journal | None = None) -> bool:
    """Whether the run failed before its first step, and so has nothing to lose."""
    entries = (journal or Journal(folder)).entries
    return failed_at_once(entries) and all(
        path.stem == "step-00000000" for path in folder.step_manifests()
    )


def failed_at_once(entries: list[Entry]) -> bool:
    last = next((entry for entry in reversed(entries) if entry["kind"] in ("start", "end")), None)
    return last is not None and last.get("state") == "failed" and last["step"] == 0


def clear_false_start(folder: Folder) -> None:
    target = folder.aside / "false-start"
    shutil.rmtree(target, ignore_errors=True)

    def move() -> None:
        files.make_folder(folder.aside)
        files.make_folder(target)
        index = folder.checkpoints / INDEX
        present = sorted(folder.checkpoints.glob("*"))  # some may be the user's own
        manifests = [path for path in present if MANIFEST_NAME.fullmatch(path.name)]
        tensors = [path for path in present if DATA_NAME.fullmatch(path.name)]
        # The journal last: until then it says that the checkpoints are not needed.
        for path in (index, *manifests, *tensors, folder.metrics, folder.journal):
            if path.exists():
                path.replace(target / path.name)
                files.sync(path.parent)

    files.retry_write(move, "clear a false start")


def _has_had_checkpoints(folder: Folder, journal: Journal) -> bool:
    return journal.last("began") is not None and not is_false_start(folder, journal)


def problems(
    folder: Folder, manifest: Manifest, world: World, checked: set[str] | None = None
) -> dict[str, Damaged]:
    """What is wrong with a checkpoint's files. The ranks share the reading."""
    mine = {}
    for name in sorted(manifest.files.keys() - (checked or set()))[world.rank :: world.size]:
        try:
            check_file(folder.checkpoints / name, manifest.files[name])
        except Damaged as damage:
            mine[name] = damage
    return {name: problem for part in world.gather(mine) for name, problem in part.items()}
