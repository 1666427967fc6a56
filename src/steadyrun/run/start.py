"""Open a run folder: begin a run, or check that this is the same run and carry it on."""

import contextlib
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steadyrun import console, events, files
from steadyrun.control import lock
from steadyrun.control.inbox import Answer, Inbox
from steadyrun.control.journal import Journal
from steadyrun.errors import BadInput, Damaged
from steadyrun.folder import FORMAT, Folder, new_id
from steadyrun.run import amendments, record, recovery, warm_start, weights
from steadyrun.run.trainer import Trainer

_SENDING_SECONDS = 60


@contextlib.contextmanager
def locked(trainer: Trainer) -> Iterator[None]:
    with contextlib.ExitStack() as stack:

        def take() -> None:
            trainer.folder.check_usable()
            stack.enter_context(lock.hold(trainer.folder, lambda: _made_last_start(trainer)))
            trainer.emit(events.Opening(0))
            trainer.folder.check_usable()  # a hook may have fetched a run of a newer format

        trainer.world.on_chief(take)
        yield


def _made_last_start(trainer: Trainer) -> bool:
    with contextlib.suppress(Damaged):
        return (Journal(trainer.folder).last("start") or {}).get("token") == trainer.token
    return False


def start(trainer: Trainer) -> None:
    """A refused start changes nothing in the folder."""
    setup, world, opened = trainer.setup, trainer.world, time.time_ns()
    journal, found = _read(trainer)
    previous = journal.last("start")
    false_start = _is_false_start(journal, found)
    if setup.init_from and (false_start or not found.manifest):
        source, frozen_too = setup.init_from, setup.save_frozen
        world.on_chief(lambda: warm_start.apply(source, setup.model, frozen_too=frozen_too))

    model, identity = record.describe_model(setup.model), world.on_chief(lambda: _identity(trainer))
    misfit = weights.differences(setup.model, found.manifest) if found.manifest else None
    if found.manifest and not misfit:
        weights.check_external(setup.model, found.manifest, setup.folder)
    trainer.build(previous if found.manifest else None)
    identity["optimizer"] = trainer.optimizers.describe()
    given, environment = trainer.plan.recorded(), record.environment(setup, world, trainer.plan)

    changed = _differences(journal, identity, misfit) if found.manifest else []
    if changed and not false_start:
        raise BadInput(
            f"{setup.folder} holds another run: {'; '.join(changed)}. To carry it on, start it "
            "as before. To begin a new run, name another folder or delete this one. In another, "
            "--init-from (init_from= in a script) takes this one's weights, and `steadyrun fork` "
            "its whole state."
        )
    half_cleared = journal.last("began") and not found.manifest
    if changed or half_cleared or (false_start and setup.init_from):
        world.on_chief(lambda: _clear(setup.folder))
        (journal, found), previous = _read(trainer), None
    changes = amendments.changed_flags(trainer, found.manifest, given)
    if found.manifest and amendments.retry_after_divergence(trainer, found.shelf, changes):
        journal, found = _read(trainer)

    run_id = world.on_chief(lambda: _describe(trainer, journal, given))
    step = found.manifest.step if found.manifest else 0
    amendments.journal_flags(trainer, step, changes)
    journal.append(
        "start",
        step,
        program="steadyrun",
        format=FORMAT,
        run=run_id,
        token=trainer.token,
        notes=setup.about.notes,
        given=given,
        identity=identity,
        environment=environment,
        model=model if not previous else {**model, "description": None},
    )
    trainer.adopt(found)
    if found.manifest:
        journal.note_beginning()
        if previous:
            record.warn_of_rounding(previous, environment)
        console.say(f"Resuming {setup.folder} from step {step}.")
    if world.is_chief:
        trainer.saver.warn_of_space()
        files.persist(lambda: _tidy_inbox(setup.folder, journal, opened), "clear the inbox")
        files.persist(lambda: _remove_leftovers(setup.folder), "clear away unfinished files")
        trainer.watcher.start()


def _read(trainer: Trainer) -> tuple[Journal, recovery.Recovery]:
    folder, world = trainer.folder, trainer.world
    journal = world.on_chief(lambda: Journal(folder))
    journal.writes = world.is_chief
    trainer.journal = journal
    found = _recover(trainer)
    if journal.torn:
        console.warn(f"The last line of {folder.journal} is torn or damaged, and is passed over.")
    if found.manifest and not journal.entries:
        console.warn(
            f"{folder.journal} is missing or empty. Changes sent after step {found.manifest.step} "
            "are lost, and this start cannot be checked against the last."
        )
    return journal, found


def _recover(trainer: Trainer) -> recovery.Recovery:
    """A mirror's copy of a damaged file comes before going back, which would prune that copy."""
    folder, world = trainer.folder, trainer.world
    mirrors = [hook._mend for hook in trainer.setup.hooks.values() if hasattr(hook, "_mend")]
    if mirrors:
        with contextlib.suppress(Damaged):
            if not (found := recovery.recover(folder, trainer.journal, world)).damage:
                return found
        world.on_chief(lambda: [mend(folder) for mend in mirrors])
    return recovery.recover(folder, trainer.journal, world)


def _identity(trainer: Trainer) -> dict[str, Any]:
    data = {name: source.fingerprint() for name, source in trainer.feed.sources.items()}
    return record.identity(trainer.setup, data, trainer.scorer.fingerprints)


def _differences(journal: Journal, identity: dict[str, Any], misfit: str | None) -> list[str]:
    previous, last = journal.last("start"), journal.last("start", "fork")
    was = previous["identity"] if previous else {}
    if last is not previous:  # a branch may try other things, as long as its state still fits
        was = {name: was[name] for name in ("tasks", "optimizer", record.FROZEN) if name in was}
    return record.differences(was, identity) + ([f"in the model, {misfit}"] if misfit else [])


def _is_false_start(journal: Journal, found: recovery.Recovery) -> bool:
    """Such a run has nothing to lose, and mending the script often changes its model."""
    untrained = all(manifest.step == 0 for manifest in found.shelf.manifests.values())
    return untrained and recovery.failed_before_first_step(journal)


def _clear(folder: Folder) -> None:
    target = folder.aside / "false-start"
    shutil.rmtree(target, ignore_errors=True)

    def move() -> None:
        files.make_folder(folder.aside)
        files.make_folder(target)
        # The journal last: until then it says that the checkpoints are not needed.
        for path in (folder.checkpoints, folder.metrics, folder.tensorboard, folder.journal):
            if path.exists():
                path.replace(target / path.name)
            files.sync(folder.path)

    files.persist(move, "clear a false start")


def _describe(trainer: Trainer, journal: Journal, given: dict[str, Any]) -> str:
    """Write the marker, assets and settings, mending them if need be. Returns the run's id."""
    folder, named = trainer.folder, journal.last("start", "fork", "replay")
    run_id: str = named["run"] if named else new_id()
    try:
        run_id = folder.read_marker()["id"]
    except Damaged as damage:
        if named:
            console.warn(f"{damage}. Writing it again.")

    def write() -> None:
        folder.describe(trainer.setup.about.assets, run_id)
        folder.write_settings(record.settings(trainer.setup, given))

    files.persist(write, f"write to {folder}")
    return run_id


def _tidy_inbox(folder: Folder, journal: Journal, opened: int) -> None:
    """Answer what the last trainer took but did not answer; refuse what was meant for it."""
    inbox, taken = Inbox(folder), {entry.get("id"): entry for entry in journal.entries}
    inbox.tidy()
    for command in inbox.waiting():
        if command.id in taken:
            inbox.answer(command, Answer(taken[command.id]["step"]))
        elif command.name != "set" and int(command.id.partition("-")[0]) < opened:
            inbox.answer(command, Answer(None, "The trainer ended before it took this.", True))


def _remove_leftovers(folder: Folder) -> None:
    """What killed trainers were writing. Senders and exports may be at work, and are left alone."""
    for path in files.leftovers(folder.aside):
        shutil.rmtree(path, ignore_errors=True)
    for inner in (folder.path, folder.aside, folder.assets, folder.evals, folder.path / "samples"):
        for path in filter(Path.is_file, files.leftovers(inner)):
            path.unlink(missing_ok=True)
    for path in files.leftovers(folder.inbox):
        if time.time() - path.stat().st_mtime > _SENDING_SECONDS:
            path.unlink(missing_ok=True)
