"""Add to the mirror what it lacks or has damaged, and delete what the run has given up."""

import contextlib
import itertools
import resource
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from steadyrun.base import files
from steadyrun.errors import BadInput, Damaged
from steadyrun.hooks.mirror import compare, curves, rotation
from steadyrun.hooks.mirror.compare import Local
from steadyrun.hooks.mirror.contents import (
    ASSETS,
    CHECKPOINTS,
    CURVE,
    INDEX,
    JOURNAL,
    MARKER,
    PICTURE,
    REPORT_FOLDERS,
    SETTINGS,
    Copy,
    settings_are_sound,
)
from steadyrun.hooks.mirror.curves import Seal
from steadyrun.hooks.mirror.generation import SPARE, Generation, Replaced, Unclaimed
from steadyrun.hooks.mirror.history import History
from steadyrun.hooks.mirror.record import Record, local_stamp
from steadyrun.hooks.mirror.store import NO_ROOM, Stamp
from steadyrun.store.catalog import Checkpoints
from steadyrun.store.folder import FORMAT, Folder, parse_sealed
from steadyrun.store.manifest import File, Manifest, verified

_MOST_OPEN_FILES = 512


class Push:
    """One start's writing. `send` and `send_journal` may each be called from a thread of its own.

    Both raise `Replaced` or `BadInput` when the mirror is no longer, or never was, this start's.
    """

    def __init__(self, folder: Folder, copy: Copy, record: Record) -> None:
        self.has_checkpoint = False  # without one, a journal is of no use on the mirror
        self.is_getting_through = False  # the latest `send` was answered, and has not failed
        self._folder, self._copy, self._record = folder, copy, record
        self._generation: Generation | None = None
        self._history = History()  # all that this start knows the mirror's journal to have held
        self._journal_lock = threading.Lock()
        self._curve: tuple[Stamp, Seal] | None = None  # as this generation last wrote it
        self._run_id: str | None = None

    def adopt(self, generation: Generation, history: History) -> None:
        self._generation, self._history, self._curve = generation, history, None
        self.has_checkpoint = not self._copy.is_vacant
        # First, so that an earlier version refuses the mirror before it could misread it.
        if (marker := self._copy.sealed(MARKER)).get("format", FORMAT) < FORMAT:
            self._put(MARKER, files.seal(marker | {"format": FORMAT}))

    def begin(self, url: str | None) -> None:
        """Note which run and start this is, now that the folder says so."""
        local = Local(self._folder)
        starts = [entry["token"] for entry in local.history.entries if entry["kind"] == "start"]
        self._run_id = local.run_id
        self._record.url, self._record.start = url, starts[-1] if starts else None
        self._record.write(self._folder)

    def send_journal(self) -> None:
        if self._generation and self.has_checkpoint:
            with self._watching_for_takeover():
                self._send_journal()

    def send(self) -> None:
        self.is_getting_through = False
        with self._watching_for_takeover():
            try:
                self._hold().check()
            except Unclaimed:
                self._take_over_late()
            self.is_getting_through = True
            try:
                while not self._try_to_send():
                    pass
            except Exception:
                self.is_getting_through = False
                raise
            finally:
                self._record.write(self._folder)

    @contextlib.contextmanager
    def _watching_for_takeover(self) -> Iterator[None]:
        """A write that a takeover has cut off fails like any other."""
        try:
            yield
        except OSError:
            with contextlib.suppress(OSError, Unclaimed):
                self._hold().check()
            raise

    def _hold(self) -> Generation:
        if not self._generation:
            raise Unclaimed
        return self._generation

    def _take_over_late(self) -> None:
        """The folder cannot be repaired or brought up to date now, so it must know all there is."""
        copy = self._copy
        self._survey()
        local = Local(self._folder)
        local.history = self._history.merge(local.history)
        knows_more = not copy.is_vacant and copy.history.texts - local.history.texts
        if knows_more and self._generation and compare.is_same_run(local, copy):
            raise Replaced
        compare.check(local, copy)
        if knows_more:
            raise compare.gone_on(self._folder, copy)
        with self._journal_lock:
            self.adopt(Generation(copy.store), self._history)

    def _survey(self) -> None:
        if not self._copy.survey():
            raise FileNotFoundError("it changed while it was being read")

    def _try_to_send(self) -> bool:
        """False if the mirror was full, and now has more room."""
        local = Local(self._folder)
        self._survey()
        try:
            self._send(local)
        except OSError as error:
            if error.errno in NO_ROOM and self._prune(local, short_of_room=True):
                return False
            raise
        return True

    def _send(self, local: Local) -> None:
        copy = self._copy
        self._check_folder()
        if copy.is_vacant:
            if not local.catalog.states():
                return
            self._clear(local)
        self._send_journal()
        self._send_description()
        ours = Checkpoints(filter(self._history.stands, local.catalog.manifests.values()))
        if not (states := ours.states()):
            return
        self._prune(local)
        self._send_curve(local, states[-1].step)
        self._send_checkpoints(ours.needs(states[-1]))
        self._prune(local)
        for manifest in sorted(ours.manifests.values(), key=lambda m: (-m.step, m.kind)):
            self._send_checkpoints([manifest])
        self._prune(local)
        self._send_reports()

    def _check_folder(self) -> None:
        if compare.marked_id(self._folder) not in (None, self._run_id):
            raise BadInput(f"{self._folder} now holds another run.")

    def _clear(self, local: Local) -> None:
        """An index without checkpoints tells an empty machine that it may start afresh."""
        copy, self.has_checkpoint = self._copy, False
        stale = {k for k, m in copy.manifests.items() if m != local.catalog.manifests.get(k)}
        if copy.history.texts - local.history.texts - self._history.texts:  # of another run
            copy.index = {"curve": Seal()}
        self._write_index(set(copy.manifests) - stale)
        self._remove_manifests(stale | set(copy.unreadable))
        with self._journal_lock:
            self._history = self._history.merge(local.history)
            self._put(JOURNAL, self._history.to_bytes())

    def _send_journal(self) -> None:
        store = self._copy.store
        with self._journal_lock:
            self._check_folder()
            ours = self._history.merge(History.parse(compare.read(self._folder.journal)))
            try:
                there = store.read(JOURNAL)
            except FileNotFoundError:
                there = b""
            if History.parse(there).texts - ours.texts:
                raise Replaced  # by a trainer that knows nothing of generations
            if there != (content := ours.to_bytes()):
                self._hold().put(JOURNAL, [content])
            self._hold().check()  # a command is acknowledged only if the next start will see it
            self._history = ours

    def _send_description(self) -> None:
        folder, copy = self._folder, self._copy
        with contextlib.suppress(Damaged):
            marker = compare.read(folder.marker)
            for name, checksum in parse_sealed(marker, folder.marker)["assets"].items():
                path = f"{ASSETS}/{name}"
                if path in copy.listing and files.checksum(copy.read(path)) == checksum:
                    continue
                if files.checksum(content := compare.read(folder.path / path)) == checksum:
                    self._put(path, content)
            self._put(MARKER, marker)
        if settings_are_sound(settings := compare.read(folder.settings)):
            self._put(SETTINGS, settings)

    def _send_curve(self, local: Local, step: int) -> None:
        """The rows up to the checkpoint of `step`. Later ones would be undone by a resume."""
        copy, history, seal = self._copy, self._history, self._copy.seal
        curve, theirs_until = curves.until(local.curve, step), copy.rows_until(history)
        if theirs_until > step or not seal.fits(curve) or seal.step < theirs_until:
            curve = curves.merge(curve, copy.curve(), theirs_until, seal, history)
        stamp = None
        if self._curve and self._curve[0] == copy.listing.get(CURVE) and self._curve[1].fits(curve):
            added = curve[self._curve[1].size :]
            stamp = self._hold().append(CURVE, added) if added else self._curve[0]
        stamp = stamp or self._hold().put(CURVE, [curve])
        self._curve = stamp, Seal(size=len(curve), checksum=files.checksum(curve))
        self._record.curve = Seal.of(curve, step, history)
        copy.listing[CURVE], copy.index = stamp, copy.index | {"curve": self._record.curve}
        if not seal.fits(curve):  # else it can wait until the checkpoint is there
            self._write_index({*copy.manifests, *copy.unreadable})

    def _send_checkpoints(self, manifests: Sequence[Manifest]) -> None:
        """Best weights go before the checkpoint that names them, and tensors before a manifest."""
        copy = self._copy
        wanted = Checkpoints(manifests).tensor_files()
        lacking = [name for name, file in wanted.items() if not copy.has(name, file)]
        with contextlib.ExitStack() as stack:
            # Held open, they outlast rotation, so a slow link still gets whole checkpoints across.
            opened = {}
            for name in lacking[: _files_to_hold()]:
                with contextlib.suppress(FileNotFoundError):
                    opened[name] = stack.enter_context((self._folder.checkpoints / name).open("rb"))
            for manifest in sorted(manifests, key=lambda m: (m.kind, -m.step)):
                try:
                    for name, file in manifest.files.items():
                        if not copy.has(name, file):
                            self._send_tensors(name, file, opened.get(name))
                except Damaged as damage:
                    if (self._folder.checkpoints / manifest.name).exists():  # else it was rotated
                        copy.warn(f"{damage}, so {manifest.name} is not copied to {copy.name}.")
                    continue
                self._send_manifest(manifest)

    def _send_tensors(self, name: str, file: File, opened: IO[bytes] | None) -> None:
        path, remote = self._folder.checkpoints / name, f"{CHECKPOINTS}/{name}"
        stamp = local_stamp(path)
        try:
            source = contextlib.nullcontext(opened) if opened else path.open("rb")
        except FileNotFoundError:
            raise Damaged(f"{path} is missing") from None
        with source as content:
            content.seek(0)
            blocks = verified(files.blocks_of(content), file, path)
            self._copy.note(remote, self._hold().put(remote, blocks))
        if stamp:
            self._record.here[remote] = stamp

    def _send_manifest(self, manifest: Manifest) -> None:
        copy, path = self._copy, f"{CHECKPOINTS}/{manifest.name}"
        threatened = copy.listing.get(SPARE + manifest.name, Stamp(1, "")).size == 0
        if copy.manifests.get(manifest.name) != manifest or path not in copy.listing or threatened:
            copy.note_manifest(manifest, self._hold().put(path, [manifest.to_bytes()]))
        self.has_checkpoint |= manifest.kind == "step"

    def _send_reports(self) -> None:
        copy, root = self._copy, self._folder.path
        inner = (path for folder in REPORT_FOLDERS for path in (root / folder).glob("[!.]*"))
        for path in itertools.chain([root / PICTURE], inner):
            name, stamp = path.relative_to(root).as_posix(), local_stamp(path)
            there = copy.listing.get(name)
            is_sent = there and stamp and there.size >= stamp.size
            if not (stamp and path.is_file()) or (is_sent and self._record.here.get(name) == stamp):
                continue
            if there and name.startswith("evals/") and name.endswith(".jsonl"):  # these only grow
                both = (copy.store.read(name), compare.read(path))
                lines = (line for side in both for line in side.splitlines(keepends=True))
                content: Iterable[bytes] = dict.fromkeys(x for x in lines if x.endswith(b"\n"))
            else:
                content = files.blocks(path)
            copy.listing[name], self._record.here[name] = self._hold().put(name, content), stamp
        for name in (f"samples/{base}" for base in copy.names_in("samples")):
            # Its model is gone, and on another machine it would pass for current.
            if (self._folder.aside / name).exists() and not (root / name).exists():
                self._hold().remove(name)
                del copy.listing[name]
        self._record.here = {k: v for k, v in self._record.here.items() if k in copy.listing}

    def _prune(self, local: Local, *, short_of_room: bool = False) -> bool:
        """Returns whether a checkpoint went."""
        copy, awaited = self._copy, set(local.catalog.tensor_files())
        doomed = rotation.given_up(copy, local.catalog, self._history, short_of_room=short_of_room)
        with contextlib.suppress(OSError) if short_of_room else contextlib.nullcontext():
            self._write_index({*copy.manifests, *copy.unreadable} - doomed)
        went = self._remove_manifests(doomed)
        if short_of_room:  # half of a checkpoint that does not fit is of no use
            awaited = {name for name in awaited if not self._is_whole_here(name)}
        for name in list(rotation.unused(copy, awaited)):
            self._hold().remove(name)
            del copy.listing[name]
        return went

    def _is_whole_here(self, name: str) -> bool:
        stamp = self._record.here.get(f"{CHECKPOINTS}/{name}")
        return stamp is not None and stamp == local_stamp(self._folder.checkpoints / name)

    def _remove_manifests(self, names: set[str]) -> bool:
        copy, went = self._copy, False
        for name in sorted(names, reverse=True):  # a checkpoint before the best weights it names
            path = f"{CHECKPOINTS}/{name}"
            if path in copy.listing or name in copy.manifests:
                self._hold().remove(path)
                went = True
            copy.listing.pop(path, None)
            copy.manifests.pop(name, None)
            copy.unreadable.pop(name, None)
        return went

    def _write_index(self, manifests: set[str]) -> None:
        """Never an empty one on a mirror that has had checkpoints, or it would pass for new."""
        if not self.has_checkpoint or any(name.startswith("step") for name in manifests):
            index = {"format": FORMAT, "run": self._run_id, "manifests": sorted(manifests)}
            self._put(INDEX, files.seal(index | {"curve": self._copy.seal}))

    def _put(self, name: str, content: bytes) -> None:
        if name not in self._copy.listing or self._copy.read(name) != content:
            self._copy.note(name, self._hold().put(name, [content]), content)


def _files_to_hold() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(limit // 8, _MOST_OPEN_FILES) if limit > 0 else _MOST_OPEN_FILES
