"""Branch a new run off a checkpoint. No torch."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from steadyrun.base import files
from steadyrun.control import changes, status
from steadyrun.control.commands import Command
from steadyrun.control.inbox import Inbox
from steadyrun.control.journal import Entry, Journal
from steadyrun.errors import Damaged
from steadyrun.store import metrics
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.folder import Folder, Location, new_id, read_assets, read_settings
from steadyrun.store.manifest import Manifest, verified

Settings = dict[str, Any]

# A branch that wrote to its parent's mirror would ruin it.
_NOT_INHERITED = ("mirror", "notify")


def fork(run: Location, new: Location, *, step: int | None = None, **settings: Any) -> int:
    """Make `new` a run that goes on from a checkpoint of `run`, by default the newest.

    `settings` are set on it, as by `send`. Its first start may also bring another seed or other
    data, but not another model or optimizer. Returns the step.
    """
    return branch(run, new, step, settings)


def branch(
    run: Location,
    new: Location,
    step: int | None,
    live: Mapping[str, Any],
    amend: Callable[[Settings], Settings] = dict,
) -> int:
    """As `fork`. `amend` turns the settings that the branch inherits into those it records."""
    source = Folder.existing(run)
    catalog = CheckpointCatalog(source)
    manifest = catalog.state_at(step)
    values = changes.parse(live, status.loop_variables(source)) if live else None
    with files.new_folder(Folder(new).path) as path:  # so the branch appears with its settings
        _fill(source, folder := Folder(path), catalog, manifest, replay=False)
        folder.write_settings(amend(read_settings(path)))
        if values:
            Inbox(folder).post(Command("set", values=values))
    return manifest.step


def turn_to(manifest: Manifest) -> dict[str, Any]:
    """What the journal needs to know to go back to a checkpoint."""
    return {"to": manifest.step, "applied": manifest.state["loop"]["progress"]["applied"]}


def copy_run(
    source: Folder,
    new: Path,
    catalog: CheckpointCatalog,
    manifest: Manifest,
    *,
    replay: bool = False,
) -> None:
    """Copy a run as it was at `manifest`. For a replay, the later changes still stand."""
    with files.new_folder(new) as path:
        _fill(source, Folder(path), catalog, manifest, replay=replay)


def _fill(
    source: Folder, folder: Folder, catalog: CheckpointCatalog, manifest: Manifest, *, replay: bool
) -> None:
    folder.describe(read_assets(source.path))
    entries = Journal(source).entries
    given = _given_at(manifest, entries)
    settings = read_settings(source.path)
    if not replay:
        settings |= {name: given.get(name) for name in changes.LIVE}
    folder.write_settings({k: v for k, v in settings.items() if k not in _NOT_INHERITED})
    _copy_checkpoints(catalog, CheckpointCatalog(folder), manifest)

    rows = [(row["step"], line) for line, row in metrics.forwards(source.metrics)]
    in_order = (rows[place] for place in metrics.rising([step for step, _ in rows]))
    files.write(folder.metrics, [b"".join(line for at, line in in_order if at <= manifest.step)])
    files.write(folder.journal, map(files.seal, entries))
    journal = Journal(folder)
    if not replay:
        journal.append("rewind", manifest.step, id=new_id(), flags_stand=False, **turn_to(manifest))
    journal.append(
        "replay" if replay else "fork",
        manifest.step,
        source=source.path.name,
        given=given,
        run=folder.read_marker()["id"],
    )
    steps = manifest.state["loop"]["plan"]["total"]
    status.publish(folder, status.Status(state="stopped", step=manifest.step, steps=steps))


def _given_at(manifest: Manifest, entries: list[Entry]) -> dict[str, Any]:
    """The settings as the starts had given them by then; live changes come on top."""
    given: dict[str, Any] = dict(manifest.state["loop"]["plan"]["values"])
    for entry in entries:
        if entry["kind"] == "began":
            break
        given |= entry.get("given", {})
    for entry in entries:
        if entry.get("origin") == "flag" and entry["id"] in turn_to(manifest)["applied"]:
            given |= entry["values"]
    return given


def _copy_checkpoints(
    source: CheckpointCatalog, target: CheckpointCatalog, manifest: Manifest
) -> None:
    first = source.find("step", 0)  # so that the branch can be replayed too
    wanted = [*source.needs(manifest), *(source.needs(first) if first else ())]
    for name, file in {name: f for m in wanted for name, f in m.files.items()}.items():
        try:
            files.write(target.path / name, verified(files.blocks(source.path / name), file, name))
        except (Damaged, FileNotFoundError):
            raise Damaged(
                f"{source.path / name} is damaged or gone. Choose another step."
            ) from None
    for needed in wanted:
        target.commit(needed)
    target.write_index()
