"""Random histories of two folders and one mirror, with real trainers that are killed and frozen.

A trainer pauses itself after the steps that it is told to make, and its saves and uploads go on in
the background. All trainers are stopped while the sides are read or damaged, so a history also cuts
transfers at random points. The choices are seeded; those points are not.

For a longer search, set STEADYRUN_HISTORIES to the number of histories, and STEADYRUN_SEED.
"""

import contextlib
import errno
import functools
import itertools
import json
import os
import shutil
import sys
import time
from collections import Counter

import fsspec
import hypothesis
import pytest
from hypothesis import stateful
from hypothesis import strategies as st

import steadyrun as sr
from tests import toy
from tests.durability import disk
from tests.durability.processes import Child
from tests.mirror.sides import Side
from tests.support import assert_identical, cli, journal, saved_bytes, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

KEEP = 2
SETTINGS = {"steps": 1000, "save_every": 2, "keep": KEEP, "keep_every": 6, "eval_every": 3}
PLACES = st.sampled_from("aab")
PREFIXES = ["journal", "metrics", "run.json", "settings", "checkpoints/index", "checkpoints/step"]
PREFIXES += ["checkpoints/best", "checkpoints/0", "checkpoints/", ""]


def toy_run(folder, **hooks):
    return toy.run(folder, evals=toy.val(), hooks=hooks, **SETTINGS)


def trainer(folder, url):
    """Pauses at its start and after each `go`, and then writes its step to a file."""

    def pace(run, event):
        if isinstance(event, sr.events.Start) or (
            isinstance(event, sr.events.Step) and next(steps_left) == 1
        ):
            run.send("pause")
        elif isinstance(event, sr.events.Commanded) and event.name == "pause":
            folder.with_suffix(".writing").write_text(str(event.step))
            folder.with_suffix(".writing").replace(folder.with_suffix(".paused"))

    def go(run, steps: int):
        nonlocal steps_left
        steps_left = itertools.count(steps, -1)
        run.send("continue")

    steps_left = itertools.repeat(0)
    sys.modules[sr.Mirror.__module__]._END_SECONDS = 0.1
    with faults(folder.parent, url):
        run = toy_run(folder, mirror=sr.Mirror(url), pace=pace)
        run.command(go, lasting=False)
        run.fit()


def faults(root, url):
    """The mirror fails while the file `full` exists, or for a bucket the file `away`."""
    if "://" not in url:
        return disk.failing(
            root / "drive", lambda op: op.name == "write" and (root / "full").exists()
        )
    import s3fs

    def failing(real):
        async def call(self, method, *args, **options):
            if (root / "away").exists():
                raise ConnectionError("no route")
            if method in ("put_object", "copy_object") and (root / "full").exists():
                raise OSError(errno.ENOSPC, "over quota")
            return await real(self, method, *args, **options)

        return call

    for name in ("_call_s3", "_lsdir"):
        setattr(s3fs.S3FileSystem, name, failing(getattr(s3fs.S3FileSystem, name)))
    return contextlib.nullcontext()


class Histories(stateful.RuleBasedStateMachine):
    def __init__(self, new_root, s3, tally):
        super().__init__()
        self.root, self.tally, local = new_root(), tally, fsspec.filesystem("file")
        (self.root / "drive").mkdir()
        self.folders = {place: Side(local, self.root / place) for place in "ab"}
        self.mirror = Side(local, self.root / "drive/copy")
        self.url = self.mirror.root
        if s3:
            self.mirror = Side(s3[0], f"{s3[1]}/{self.root.name}")
            self.url = f"s3://{self.mirror.root}"
        self.trainers, self.frozen, self.logs = {}, set(), itertools.count()
        self.away = self.was_away = self.full = self.was_full = self.was_damaged = False
        self.seen = None  # the mirror when it was last read
        self.ever = set()  # every line that its journal has held
        self.in_transit = set()  # steps that may have come and gone between two readings
        self.rewinds = []  # id and step, in order
        self.superseded = set()  # the files of checkpoints that a command at a lower step undid
        self.owner = None  # the folder that is known to be level with the mirror, or ahead of it
        self.irreparable = False  # something that a replay needs was damaged on both sides
        self.curve_damage, self.curve_is_sure = 0, True

    # What a user does

    @stateful.initialize()
    def begin(self):
        self.train("a", 3)
        wait_until(lambda: 0 in self.mirror.read().checkpoints)

    @stateful.rule(place=PLACES, steps=st.integers(1, 7))
    def train(self, place, steps):
        self.thaw(place)
        if self.is_alive(place) or self.start(place):
            self.paused(place).unlink(missing_ok=True)
            if self.send(place, "go", steps):
                self.await_pause(place)

    @stateful.rule(place=PLACES, lr=st.sampled_from([0.001, 0.003, 0.02]))
    def command(self, place, lr):
        self.train(place, 3)
        if self.is_alive(place) and (answer := self.send(place, "set", lr=lr)):
            with self.stopped():
                sides = [side.read() for side in (self.mirror, *self.folders.values())]
            later = (c for side in sides for c in side.checkpoints.values() if c.step > answer.step)
            self.superseded |= {checkpoint.files for checkpoint in later}
            self.tally["commands"] += 1
            if self.owner == place and not (self.was_away or self.was_full or self.irreparable):
                sent = b'"step": %d, "kind": "command"' % answer.step, b'{"lr": %r}' % lr
                assert any(all(part in line for part in sent) for line in sides[0].lines), (
                    "an acknowledged command is not in the mirror"
                )

    @stateful.rule(place=PLACES, back=st.integers(0, 3))
    def rewind(self, place, back):
        self.train(place, 4)
        if not (self.is_alive(place) and self.send(place, "save")):
            return
        steps = sorted(self.folders[place].read().checkpoints, reverse=True) or [0]
        self.in_transit.update(steps)
        self.tally["rewinds"] += bool(self.send(place, "rewind", steps[back % len(steps)]))
        for entry in map(json.loads, self.folders[place].read().lines):
            if entry["kind"] == "rewind" and (entry["id"], entry["to"]) not in self.rewinds:
                self.rewinds.append((entry["id"], entry["to"]))

    @stateful.rule(end=st.sampled_from(["freeze", "kill", "lose_machine"]), steps=st.integers(1, 7))
    def move_to_the_other_machine(self, end, steps):
        old, new = "ba" if self.owner == "b" else "ab"
        getattr(self, end)(old)
        self.kill(new)
        self.train(new, steps)
        if old in self.frozen:
            self.train(old, 2)

    @stateful.rule(place=PLACES)
    def fork(self, place):
        """A branch is another run, even if it is given its parent's mirror by mistake."""
        branch = self.root / "branch"
        if branch.exists():
            return
        with self.stopped(), contextlib.suppress(sr.Error):
            sr.fork(self.root / place, branch, step=0)
        if branch.exists() and not (self.away or self.irreparable):
            self.tally["forks"] += 1
            with self.stopped(), pytest.raises(sr.BadInput, match="another run"):
                toy_run(branch, mirror=sr.Mirror(self.url)).fit()

    # What happens to them

    @stateful.rule(place=PLACES)
    def kill(self, place):
        if process := self.trainers.pop(place, None):
            self.tally["kills"] += process.alive
            process.kill_group()
        self.frozen.discard(place)

    @stateful.rule(place=PLACES)
    def freeze(self, place):
        if self.is_alive(place):
            self.tally["freezes"] += 1
            self.trainers[place].freeze()
            self.frozen.add(place)

    @stateful.rule(place=PLACES)
    def thaw(self, place):
        if place in self.frozen:
            self.frozen.remove(place)
            self.trainers[place].thaw()

    @stateful.rule(place=PLACES)
    def lose_machine(self, place):
        self.kill(place)
        self.tally["machines lost"] += (self.root / place).exists()
        shutil.rmtree(self.root / place, ignore_errors=True)
        self.owner = None if self.owner == place else self.owner
        self.curve_is_sure &= not self.curve_damage

    @stateful.rule(
        where=st.sampled_from(["a", "a", "b", "mirror", "mirror"]),
        prefix=st.sampled_from(PREFIXES),
        which=st.integers(0, 20),
        how=st.sampled_from(["flip", "truncate", "delete"]),
        steps=st.integers(0, 4),
    )
    def damage_and_go_on(self, where, prefix, which, how, steps):
        self.damage(where, prefix, which, how)
        if steps:
            self.train(self.owner or "a", steps)

    def damage(self, where, prefix, which, how):
        side = self.folders.get(where, self.mirror)
        with self.stopped():
            self.check_mirror()
            before = side.read()
            names = sorted((name for name in before.files if name.startswith(prefix)), reverse=True)
            if not names:
                return
            chosen = names if prefix == "checkpoints/" else [names[which % len(names)]]
            for name in chosen:
                side.damage(name, how)
            self.tally["files damaged"] += len(chosen)
            self.was_damaged = True
            if side is self.mirror:
                for source in (before, *(folder.read() for folder in self.folders.values())):
                    self.in_transit |= source.checkpoints.keys()
            other = self.folders.get(self.owner) if side is self.mirror else self.mirror
            spare = other.read() if other else None
            lost = before.lines - side.read().lines
            self.irreparable |= bool(lost - (spare.lines if spare else set()))
            self.curve_is_sure &= not self.curve_damage
            if "metrics.jsonl" in chosen:
                self.curve_damage += 1
                curve = before.files["metrics.jsonl"]
                self.curve_is_sure &= bool(spare) and spare.files.get("metrics.jsonl") == curve
            self.seen = self.mirror.read()
            self.ever |= self.seen.lines

    @stateful.rule(away=st.booleans())
    def make_unreachable(self, away):
        if away == self.away:
            return
        self.away, self.was_away = away, True
        self.tally["outages"] += away
        if "://" in self.url:
            (self.root / "away").touch() if away else (self.root / "away").unlink()
        else:
            old, new = ("drive", "away") if away else ("away", "drive")
            (self.root / old).rename(self.root / new)
            self.mirror.root = str(self.root / new / "copy")

    @stateful.rule(full=st.booleans())
    def make_full(self, full):
        self.tally["full mirrors"] += full and not self.full
        self.full, self.was_full = full, self.was_full or full
        (self.root / "full").touch() if full else (self.root / "full").unlink(missing_ok=True)

    # What must hold

    @stateful.invariant()
    def the_mirror_loses_nothing_that_the_run_has_not_given_up(self):
        with self.stopped():
            self.check_mirror()

    def check_mirror(self):
        before, now = self.seen, self.mirror.read()
        self.seen = now
        self.ever |= now.lines
        if not before or (self.irreparable and not before.checkpoints):
            return
        assert before.lines <= now.lines, "the mirror's journal lost entries"
        standing = [c for c in before.checkpoints.values() if self.stands(c)]
        for old in standing:
            if new := now.checkpoints.get(old.step):
                assert new.has_best or new.files != old.files or not old.has_best, (
                    "the mirror lost best weights"
                )
            else:
                newer = sum(step > old.step for step in {*now.checkpoints, *self.in_transit})
                is_rotated = newer >= (1 if self.was_full else KEEP) and old.step and not old.kept
                assert is_rotated, f"the mirror lost the checkpoint of step {old.step}"
        reached = max((checkpoint.step for checkpoint in standing), default=-1)
        if self.curve_is_sure and not self.curve_damage:
            assert {step for step in before.rows if step <= reached} <= now.rows, (
                "the mirror's curve lost rows"
            )

    def check_start(self, before, now, step):
        """It has all that was whole on either side."""
        assert all(side.lines <= now.lines for side in before), "a start lacks journal entries"
        for checkpoint in (c for side in before for c in side.checkpoints.values()):
            if self.stands(checkpoint) and checkpoint.has_best:
                assert step >= checkpoint.step, f"step {checkpoint.step} was whole, and is lost"
                assert checkpoint.step in now.checkpoints or not checkpoint.kept, (
                    f"the kept checkpoint of step {checkpoint.step} was not repaired"
                )

    def teardown(self):
        try:
            if self.seen and not sys.exc_info()[0]:
                self.finish()
        finally:
            for place in list(self.trainers):
                self.kill(place)

    def finish(self):
        """With the mirror well again, the run ends on both sides as its replay does."""
        self.make_unreachable(False)
        self.make_full(False)
        place = self.owner or "b"
        for other in "ab":
            self.kill(other)
        self.tally["histories"] += 1
        if not (self.start(place) or self.start(place)) or self.irreparable:
            assert self.irreparable
            return
        self.train(place, 2)
        self.send(place, "stop")
        self.trainers[place].finish()
        self.check_mirror()
        run, fetched, replay = (self.root / name for name in (place, "fetched", "replay"))
        sr.Mirror(self.url).fetch(fetched)
        assert (saved_bytes(fetched), journal(fetched)) == (saved_bytes(run), journal(run))
        if not self.was_damaged:
            cli("checkpoints", run, "--verify")
        if not self.curve_is_sure:
            (run / "metrics.jsonl").unlink()
        toy_run(run).replay(replay)
        assert saved_bytes(replay) == saved_bytes(run)
        if self.curve_is_sure:
            assert_identical(replay, run)
            assert_identical(replay, fetched)
        self.tally["identical to the replay"] += 1

    # Helpers

    def start(self, place):
        """False if it was refused for a good reason. A folder that is behind is moved away."""
        self.kill(place)
        self.paused(place).unlink(missing_ok=True)
        was_owner = self.owner == place
        with self.stopped():  # so that the mirror is as it was read
            self.check_mirror()
            before = self.folders[place].read(), self.seen
            lacking = self.ever - before[0].lines - before[1].lines
            has_first = any(0 in side.checkpoints for side in before)
            self.irreparable |= bool(lacking or (self.ever and not has_first))
            self.curve_is_sure &= (was_owner and not self.away) or not self.curve_damage
            log = self.root / f"output-{next(self.logs)}.txt"
            self.trainers[place] = Child(log, trainer, (self.root / place, self.url), {})
            step = self.await_pause(place)
        if step is None:
            said = self.trainers[place].output
            if "holds more of the run" in said or (self.irreparable and "another run" in said):
                assert not was_owner or self.irreparable, said
                self.tally["old copies refused"] += 1
                self.lose_machine(place)
            else:
                assert self.away or self.irreparable, said
            return False
        self.tally["starts"] += 1
        self.in_transit = self.in_transit if self.away else set()
        if not (self.away or self.irreparable):
            self.check_start(before, self.folders[place].read(), step)
        is_level = was_owner and before[1].lines <= before[0].lines
        if self.away or self.full:  # it may take the mirror over later, or be refused then
            self.owner = place if is_level and not self.was_damaged else None
        else:
            self.owner = place
        return True

    def send(self, place, command, *args, **values):
        """The answer, or None if the trainer refused the command or has ended."""
        try:
            answer = sr.send(self.root / place, command, *args, timeout=60, **values)
        except sr.Error as error:
            assert "has not answered" not in str(error), self.trainers[place].output
            return None
        if answer.step is None:  # it would wait for the next start
            for path in (self.root / place / "inbox").glob("*.command"):
                path.unlink()
            return None
        return answer

    def await_pause(self, place):
        """The step at which it paused, or None if it has ended."""
        wait_until(lambda: self.paused(place).exists() or not self.is_alive(place))
        return int(self.paused(place).read_text()) if self.is_alive(place) else None

    def paused(self, place):
        return self.root / f"{place}.paused"

    def is_alive(self, place):
        return place in self.trainers and self.trainers[place].alive

    def stands(self, checkpoint):
        turns = [turn for turn, _ in self.rewinds]
        since = turns.index(checkpoint.branch) + 1 if checkpoint.branch in turns else 0
        is_abandoned = any(to < checkpoint.step for _, to in self.rewinds[since:])
        return not is_abandoned and checkpoint.files not in self.superseded

    @contextlib.contextmanager
    def stopped(self):
        running = [place for place in self.trainers if self.is_alive(place)]
        for place in running:
            self.trainers[place].freeze()
        time.sleep(0.02 if running and "://" in self.url else 0)  # for requests under way
        try:
            yield
        finally:
            for place in set(running) - self.frozen:
                self.trainers[place].thaw()


@pytest.mark.parametrize(("store", "histories"), [("folder", 4), ("s3", 1)])
def test_nothing_whole_is_ever_lost_and_the_end_equals_the_replay(
    request, tmp_path_factory, store, histories
):
    s3, tally = request.getfixturevalue("bucket") if store == "s3" else None, Counter()
    new_root = functools.partial(tmp_path_factory.mktemp, "history")
    machine = hypothesis.seed(os.environ.get("STEADYRUN_SEED", 0))(
        lambda: Histories(new_root, s3, tally)
    )
    settings = hypothesis.settings(
        max_examples=int(os.environ.get("STEADYRUN_HISTORIES", histories)) + 1,  # the first is bare
        stateful_step_count=15,
        phases=[hypothesis.Phase.generate],  # shrinking needs the same timing again
        suppress_health_check=list(hypothesis.HealthCheck),
        database=None,
        deadline=None,
    )
    stateful.run_state_machine_as_test(machine, settings=settings)
    print(dict(tally))
    assert tally["identical to the replay"]


def test_a_history_with_every_kind_of_event_on_s3(tmp_path, bucket):
    """A few random histories may leave some kinds out."""
    machine = Histories(lambda: tmp_path, bucket, tally := Counter())
    try:
        for event, *arguments in [
            ("begin",),
            ("command", "a", 0.003),
            ("damage_and_go_on", "a", "journal", 0, "delete", 2),
            ("move_to_the_other_machine", "freeze", 4),
            ("make_unreachable", True),
            ("rewind", "b", 2),
            ("make_unreachable", False),
            ("make_full", True),
            ("damage_and_go_on", "mirror", "checkpoints/0", 0, "flip", 2),
            ("make_full", False),
            ("fork", "b"),
        ]:
            getattr(machine, event)(*arguments)
            machine.the_mirror_loses_nothing_that_the_run_has_not_given_up()
        assert "This trainer was replaced" in machine.trainers["a"].finish(1)
    finally:
        machine.teardown()
    assert (tally["rewinds"], tally["identical to the replay"]) == (1, 1)
