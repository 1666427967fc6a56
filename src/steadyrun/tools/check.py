"""Run a command straight, and killed and resumed, and compare where the two end. No torch."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from steadyrun.base import console
from steadyrun.errors import BadInput, Error
from steadyrun.proof import trial
from steadyrun.proof.verifier import evidence
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.folder import Folder
from steadyrun.store.manifest import Manifest

_SAID_LINES = 15
# The global generators are left out: one that the script never uses need not be seeded.
_GROUPS = ("model", "ema", "optimizer", "gradients", "state", "variables")


@dataclass(frozen=True)
class Verdict:
    identical: bool
    differs: list[str]
    cause: str | None
    first_step: int | None  # whose loss differs
    steps: int
    finished: bool  # the whole run fitted into the check
    resumed_from: list[int]
    epochs: int  # ends of epochs that were passed
    evaluations: int
    further_runs: bool  # the script went on to another folder, which is not checked


class _Attempt:
    """One temporary place, and the starts of the command in it."""

    def __init__(self, command: Sequence[str], place: Path) -> None:
        self._command, self._place = command, place
        self.notes: list[dict[str, Any]] = []
        place.mkdir()

    def start(self, **given: Any) -> list[dict[str, Any]]:
        """Run the command to its end, and return the notes of this start."""
        orders = json.dumps(asdict(trial.Orders(str(self._place), **given)))
        environment = os.environ | {trial.VARIABLE: orders, "WANDB_MODE": "disabled"}
        log, notes = self._place / "output.txt", self._place / trial.NOTES
        notes.write_text("")
        with log.open("wb") as output, _started(self._command, environment, output) as process:
            self._status = process.wait()
        self._said = log.read_text(errors="replace").splitlines()[-_SAID_LINES:]
        new = [json.loads(line) for line in notes.read_text().splitlines()]
        self.notes += new
        return new

    def of(self, kind: str) -> list[dict[str, Any]]:
        return [note for note in self.notes if note["kind"] == kind]

    def failure(self, what: str) -> str:
        return "\n  ".join([f"{what} It exited with status {self._status}.", *self._said])

    def checkpoint(self, step: int | None) -> Manifest:
        return CheckpointCatalog(Folder(self.of("start")[0]["folder"])).state_at(step)


def check(command: Sequence[str], steps: int | None = None) -> Verdict:
    with tempfile.TemporaryDirectory(prefix="steadyrun-check-") as scratch:
        straight = _Attempt(command, Path(scratch).resolve() / "straight")
        console.say("Running it straight.")
        if not _has_ended(straight.start(stop=steps)):
            lack = "failed" if straight.notes else "started no Run, Loop or `steadyrun train`"
            raise Error(straight.failure(f"The command {lack}."))
        last = straight.of("end")[-1]
        if last["step"] < 2:
            raise Error("The command makes fewer than two steps, so there is nothing to resume.")
        killed = _Attempt(command, Path(scratch).resolve() / "killed")
        crash = _kill_and_resume(straight, killed)
        differs, cause, first = ([], crash, None) if crash else _compare(straight, killed)
        kills = [at for at, note in enumerate(killed.notes) if note["kind"] == "killed"]
        resumes = [
            next((n for n in killed.notes[at:] if n["kind"] == "start"), None) for at in kills
        ]
        return Verdict(
            identical=not (differs or crash),
            differs=differs,
            cause=cause,
            first_step=first,
            steps=last["step"],
            finished=last["state"] == "finished",
            resumed_from=[note["step"] for note in resumes if note],
            epochs=len(straight.of("epoch")),
            evaluations=len(straight.of("evaluation")),
            further_runs=bool(straight.of("further")),
        )


def _kill_and_resume(straight: _Attempt, killed: _Attempt) -> str | None:
    """Returns how the command failed, if it did."""
    last = straight.of("end")[-1]["step"]
    score = next((note["step"] for note in straight.of("asked")), -1)
    shared = {"stop": last, "score": score, "names": _unsaved(straight)}
    for save, kill in _kills(last, [note["step"] for note in straight.of("epoch")]):
        console.say(f"Running it until a kill at step {kill}.")
        notes = killed.start(save=save, kill=kill, **shared)
        if not notes or notes[-1]["kind"] != "killed":  # it failed, or its supervisor resumed it
            break
    else:
        console.say("Resuming it.")
        notes = killed.start(**shared)
    return (
        None if _has_ended(notes) else killed.failure("The command failed when it was run again.")
    )


def _kills(last: int, epochs: list[int]) -> list[tuple[int, int]]:
    """Steps to save and to kill at: inside the first epoch, and soon after its end."""
    first, second = last // 3, 2 * last // 3
    if epochs and epochs[0] >= 6 and epochs[0] + 4 < last:
        first, second = epochs[0] // 2, epochs[0] + 1
    saves = [first, second] if first + 2 <= second <= last - 2 else [min(last // 2, last - 2)]
    return [(save, min(save + 2, last - 1)) for save in saves]


def _has_ended(notes: list[dict[str, Any]]) -> bool:
    kinds = [note["kind"] for note in notes if note["kind"] in ("start", "step", "end")]
    return kinds[-1:] == ["end"]


def _compare(straight: _Attempt, killed: _Attempt) -> tuple[list[str], str | None, int | None]:
    """What differs, the likely cause, and the first step with another loss."""
    saved = _differences(straight.checkpoint(None), killed.checkpoint(None))
    losses = {note["step"]: evidence(note["values"]) for note in straight.of("step")}
    other = (n for n in killed.of("step") if evidence(n["values"]) != losses.get(n["step"]))
    first = next(other, None)
    values = defaultdict(set)
    for note in straight.of("value"):
        values[note["path"], note["step"]].add(note["value"])
    moved = (
        n
        for n in killed.of("value")
        if n["value"] not in values.get((n["path"], n["step"]), [n["value"]])
    )
    lost = list(dict.fromkeys(note["name"] for note in moved))
    if not (saved or first or lost):
        return [], None, None
    before_kill = killed.notes[: next(iter(map(killed.notes.index, killed.of("killed"))), None)]
    if first in before_kill or _differences(straight.checkpoint(0), killed.checkpoint(0)):
        lost = []
        cause = (
            "Two fresh starts differ before any kill. Seed every generator that the script uses, "
            "and let neither the clock nor the order of a set decide anything."
        )
    elif lost := lost or _unsaved(straight):
        cause = f"These change and are not saved: {', '.join(lost)}. Name them in state=."
    else:
        cause = (
            "Something that training depends on is not saved, and is out of sight. Look for state "
            "inside a library's object or a loader's workers, for the clock, and for lines ahead "
            "of an inner loop that compute its data with the model."
        )
    return [*lost, *saved, *(["loss"] if first else [])], cause, first["step"] if first else None


def _unsaved(attempt: _Attempt) -> list[str]:
    return [name for note in attempt.of("unsaved") for name in note["names"]]


def _differences(one: Manifest, other: Manifest) -> list[str]:
    ours, theirs = _entries(one), _entries(other)
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    return names if one.step == other.step else ["step", *names]


def _entries(manifest: Manifest) -> dict[str, list[str]]:
    """Each named part of a checkpoint as text, with checksums in place of its tensors."""
    entries = defaultdict(list)
    for rank, state in enumerate([manifest.state, *manifest.state.get("ranks", ())]):

        def checksums(match: re.Match[str], rank: int = rank) -> str:
            name = json.loads(match[1])
            stored = manifest.tensors.get(f"state@{rank}/{name}") or manifest.tensors[name]
            return " ".join(piece.checksum for piece in stored.pieces)

        for group in filter(state.get, _GROUPS):
            for key, node in state[group]["dict"]:
                name = f"{group}/{str(key).removeprefix('state ')}"
                text = re.sub(r'\{"tensor": ("(?:[^"\\]|\\.)*")\}', checksums, json.dumps(node))
                entries[group if group in ("optimizer", "gradients") else name].append(text)
    return entries


@contextlib.contextmanager
def _started(
    command: Sequence[str], environment: dict[str, str], output: Any
) -> Iterator[subprocess.Popen[bytes]]:
    try:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    except OSError as error:
        raise BadInput(
            f"Cannot run {command[0]}: {error.strerror}. Give the whole command, "
            "as in `steadyrun check -- python train.py`."
        ) from None
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            process.terminate()  # torchrun must end its workers, which are in other groups
            process.wait(10)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # a killed trainer's loader workers too
        process.wait()
