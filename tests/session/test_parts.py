"""Each part of a session works alone: no task, no model, no trainer."""

import torch

import steadyrun as sr
from steadyrun.control.commands import Command
from steadyrun.control.journal import Journal
from steadyrun.control.signals import Signals
from steadyrun.control.watcher import Watcher
from steadyrun.runtime.world import World
from steadyrun.session.actions import Actions
from steadyrun.session.checkpointer import Checkpointer
from steadyrun.session.hook_runner import HookRunner
from steadyrun.session.logger import Logger
from steadyrun.session.steering import Steering
from steadyrun.step.plan import Plan
from steadyrun.step.state import TrainState
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.folder import Folder
from steadyrun.store.snapshot import Shard
from steadyrun.store.writer import Writer
from tests.support import rows

WORLD = World(torch.device("cpu"))


def opened(path, **settings):
    folder = Folder(path)
    folder.describe({})
    state = TrainState(sr.Config(steps=10, lr=0.1, batch_size=1, **settings))
    state.plan = Plan(state.given, {"train": 1.0}, None, None).measured(state.progress)
    return folder, state


def test_a_logger_writes_the_rows_that_are_due_and_cuts_them_back(tmp_path):
    folder, state = opened(tmp_path, log_every=2)
    logger = Logger(state, folder, writes=True)
    logger.open()
    for step in range(1, 7):
        state.progress.step = step
        logger.record({"step": step, "loss": 1 / step}, seconds=0.1)
        if step == 3:
            logger.add({"mine": 7})
            at_three = state.state_dict()
    logger.flush()
    logger.sync()
    assert [row["step"] for row in rows(tmp_path)] == [2, 3, 4, 6]
    state.load_state_dict(at_three)
    logger.open()
    assert [(row["step"], row.get("mine")) for row in rows(tmp_path)] == [(2, None), (3, 7)]


class Vector:
    def __init__(self):
        self.values = torch.zeros(3)

    def capture(self, *, whole):
        return {}, {"state/values": Shard(self.values, 0, (3,), steady=False, external=False)}

    def restore(self, reader):
        self.values.copy_(reader.read("state/values"))

    def non_finite(self):
        return set() if self.values.isfinite().all() else {0}


def checkpointer_of(path, saved):
    (folder, state), vector = opened(path, save_every=2), Vector()
    writer = Writer(folder, 0, 1, lambda: None)
    checkpointer = Checkpointer(
        state, vector, Journal(folder), WORLD, writer, token="abcdef01", on_saved=saved.append
    )
    catalog = CheckpointCatalog(folder)
    checkpointer.open(catalog, next(reversed(catalog.states()), None))
    return checkpointer, state, vector


def test_a_checkpointer_saves_what_is_finite_and_restores_it_in_place(tmp_path):
    saved = []
    checkpointer, state, vector = checkpointer_of(tmp_path, saved)
    for step in range(7):
        state.progress.step = step
        vector.values.fill_(step if step < 6 else torch.nan)
        checkpointer.save_if_due()
        checkpointer.wait()
    assert saved == [0, 2, 4]
    _, state, vector = checkpointer_of(tmp_path, [])
    assert (state.step, vector.values.tolist()) == (4, [4, 4, 4])


def steering_of(path):
    folder, state = opened(path)
    hooks = HookRunner({}, None, state, WORLD.device, lambda: None)
    actions = Actions(state, hooks, WORLD, {}, (), lambda config: None)
    watcher = Watcher(folder, describe=None)
    steering = Steering(state, Journal(folder), WORLD, Signals(), watcher, actions, hooks.emit)
    steering.open()
    return steering, state, watcher


def test_steering_journals_a_change_and_applies_it_again_at_its_step(tmp_path):
    steering, state, watcher = steering_of(tmp_path)
    state.progress.step = 3
    watcher.arrived.append(Command("set", values={"lr": "0.5"}, origin="flag", id="1"))
    steering.listen()
    assert steering.apply_next_command()
    assert (state.config.lr, state.unsaved) == (0.5, True)

    steering, state, _ = steering_of(tmp_path)
    assert not steering.apply_next_command()
    state.progress.step = 3
    assert steering.apply_next_command()
    assert state.config.lr == 0.5
