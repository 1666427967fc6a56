"""Read a run's whole mirror, and say what is wrong with it."""

import contextlib

from steadyrun.base import files
from steadyrun.control import lock
from steadyrun.errors import BadInput
from steadyrun.hooks.mirror import compare
from steadyrun.hooks.mirror.address import Address
from steadyrun.hooks.mirror.contents import (
    ASSETS,
    CHECKPOINTS,
    CURVE,
    INDEX,
    JOURNAL,
    MARKER,
    SETTINGS,
    Copy,
    settings_are_sound,
)
from steadyrun.hooks.mirror.record import Record
from steadyrun.hooks.mirror.store import connect
from steadyrun.store.folder import Folder


def verify(folder: Folder, url: str) -> list[str]:
    address = Address(url, {})
    copy = Copy(connect(address), Record())
    try:
        found = _problems(folder, copy)
        if found and lock.is_held(folder):  # its trainer may have been in the middle of a change
            return [problem for problem in _problems(folder, copy) if problem in found]
    except BadInput:
        raise
    except Exception as error:  # each file system has errors of its own
        return [f"Cannot read the mirror {address.name} ({address.explain(error)})"]
    return found


def _problems(folder: Folder, copy: Copy) -> list[str]:
    copy.survey()
    if not (copy.states() or copy.unreadable):
        return [f"The mirror {copy.name} holds no checkpoint"]
    if not compare.is_same_run(compare.Local(folder), copy):
        return [f"The mirror {copy.name} holds another run"]
    marker, lines = copy.sealed(MARKER), copy.history.lines
    sound = {
        MARKER: bool(marker),
        INDEX: bool(copy.index),
        SETTINGS: settings_are_sound(copy.read(SETTINGS)),
        JOURNAL: 0 < len(copy.history.entries) == len(lines)
        and copy.history.to_bytes() == copy.read(JOURNAL),
        CURVE: CURVE in copy.listing and copy.seal.fits(copy.curve()),
    }
    for name, checksum in marker.get("assets", {}).items():
        sound[f"{ASSETS}/{name}"] = files.checksum(copy.read(f"{ASSETS}/{name}")) == checksum
    for name, file in copy.tensor_files().items():
        with contextlib.suppress(FileNotFoundError):  # a live run has just rotated it away
            sound[f"{CHECKPOINTS}/{name}"] = copy.has(name, file)
    unsound = (name for name in sound if not sound[name])
    return [
        *copy.unreadable.values(),
        *(f"{copy.name}/{n} is {'damaged' if n in copy.listing else 'missing'}" for n in unsound),
    ]
