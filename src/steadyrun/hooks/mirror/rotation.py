"""Which of a mirror's files the run has given up. That a folder lacks one is never a reason."""

import posixpath
from collections.abc import Iterator

from steadyrun.base import files
from steadyrun.hooks.mirror.contents import CHECKPOINTS, Copy
from steadyrun.hooks.mirror.history import History
from steadyrun.store.catalog import CheckpointCatalog, Checkpoints
from steadyrun.store.manifest import DATA_NAME, step_of


def given_up(
    copy: Copy, catalog: CheckpointCatalog, history: History, *, short_of_room: bool
) -> set[str]:
    """The manifests that a turn has abandoned, or that the run's rotation drops.

    The rotation is that of the mirror's own whole checkpoints, so one goes only when its successor
    has arrived. Short of room, all but the newest may go before that.
    """
    abandoned = {m.name for m in copy.manifests.values() if history.abandons(m)}
    ours = Checkpoints(filter(history.stands, catalog.manifests.values()))
    if not (catalog.keep and ours.states()):
        return abandoned
    reached, keep = ours.states()[-1].step, max(catalog.keep, copy.store.least_kept)
    standing = Checkpoints(filter(history.stands, copy.manifests.values()))
    passed = [m for m in standing.manifests.values() if m.step <= reached and copy.is_whole(m)]
    if short_of_room:
        coming = Checkpoints([*passed, *ours.manifests.values()])
        spared = [*Checkpoints(passed).retained(1), *coming.retained(catalog.keep)]
    else:
        spared = Checkpoints(passed).retained(keep)
    spared += standing.retained(1)
    for manifest in standing.states():
        if manifest.step > reached:
            spared += standing.needs(manifest)
    names = {*catalog.manifests, *catalog.unreadable, *(manifest.name for manifest in spared)}
    there = (*copy.manifests, *copy.unreadable)
    return abandoned | {name for name in there if name not in names and step_of(name) <= reached}


def unused(copy: Copy, awaited: set[str]) -> Iterator[str]:
    """Our files that no checkpoint lists. `awaited` names those of manifests still to be sent."""
    used, in_doubt = copy.tensor_files().keys() | awaited, set(map(step_of, copy.unreadable))
    for name in copy.names_in(CHECKPOINTS):
        if DATA_NAME.fullmatch(name) and name not in used and step_of(name) not in in_doubt:
            yield f"{CHECKPOINTS}/{name}"
    for folder in ("", CHECKPOINTS):  # the first release left these when it was killed
        for name in filter(files.is_leftover, copy.names_in(folder)):
            yield posixpath.join(folder, name)
