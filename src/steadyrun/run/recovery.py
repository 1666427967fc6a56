"""Find the newest whole checkpoint of the surviving history."""

from dataclasses import dataclass, field

from steadyrun import files
from steadyrun.control.journal import Journal
from steadyrun.errors import Damaged
from steadyrun.folder import Folder
from steadyrun.store.manifest import Manifest, check_file
from steadyrun.store.shelf import Shelf
from steadyrun.world import World


@dataclass
class Recovery:
    """What was found. Nothing on disk changes until `tidy`."""

    shelf: Shelf
    manifest: Manifest | None = None  # None for a run that has never saved
    best: Manifest | None = None
    damage: dict[str, str] = field(default_factory=dict)  # file name -> what is wrong
    abandoned: list[str] = field(default_factory=list)

    def tidy(self) -> None:
        """Set aside what is damaged, abandoned, or later than the chosen checkpoint."""
        shelf, step = self.shelf, self.manifest.step if self.manifest else -1
        broken = [m.name for m in shelf.manifests.values() if m.files.keys() & self.damage.keys()]
        later = [m.name for m in shelf.manifests.values() if m.step > step]
        batches = {"damaged": [*shelf.unreadable, *broken], "abandoned": self.abandoned}
        batches["later"] = [name for name in later if name not in (*broken, *self.abandoned)]
        for reason, names in batches.items():
            files.persist(lambda: shelf.set_aside(names, reason), "set checkpoints aside")  # noqa: B023
        files.persist(shelf.write_index, "list the checkpoints")
        files.persist(shelf.collect_garbage, "clear away unfinished saves")


def recover(folder: Folder, journal: Journal, world: World) -> Recovery:
    shelf = world.on_chief(lambda: Shelf(folder))
    found = Recovery(shelf, damage=dict(shelf.unreadable))
    found.abandoned = [
        m.name for m in shelf.manifests.values() if journal.abandons(m.step, m.branch)
    ]
    checked: set[str] = set()

    def is_whole(manifest: Manifest) -> bool:
        found.damage |= problems(folder, manifest, world, checked)
        checked.update(manifest.files)
        return not manifest.files.keys() & found.damage.keys()

    surviving = (m for m in reversed(shelf.states()) if m.name not in found.abandoned)
    found.manifest = next(filter(is_whole, surviving), None)
    if found.manifest:
        best = shelf.find("best", found.manifest.best)
        found.best = best if best and is_whole(best) else None
    elif found.damage or shelf.states() or journal.last("began"):
        details = "".join(f"\n  {problem}" for problem in found.damage.values())
        raise Damaged(
            f"{folder} had checkpoints, and none of them is whole. Restore {folder.checkpoints} "
            f"from a copy or a mirror, or start afresh in another folder.{details}"
        )
    return found


def problems(
    folder: Folder, manifest: Manifest, world: World, checked: set[str] | None = None
) -> dict[str, str]:
    """What is wrong with a checkpoint's files. The ranks share the reading."""
    mine = {}
    for name in sorted(manifest.files.keys() - (checked or set()))[world.rank :: world.size]:
        try:
            check_file(folder.checkpoints / name, manifest.files[name])
        except Damaged as damage:
            mine[name] = str(damage)
    return {name: problem for part in world.gather(mine) for name, problem in part.items()}
