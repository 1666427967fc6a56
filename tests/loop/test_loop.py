"""How a Loop ends, resumes and refuses."""

import collections
import itertools
import math
import os
import random
import signal
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import steadyrun as sr
from steadyrun.runtime import torch_private
from tests import toy
from tests.loop.scripts import NoLoop, bits, seed
from tests.support import journal, rows

Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture
def loader_with_worker():
    """Persistent workers that are left to the garbage collector take seconds to end."""

    def make(*args, **options):
        made.append(DataLoader(*args, num_workers=1, **options))
        return made[-1]

    made = []
    yield make
    for loader in made:
        torch_private.stop_workers(loader._iterator)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def crash():
    raise toy.Crash


def script(folder, at=(), *, epochs=3, loader=None, wrap=iter, **options):
    """12 steps. `at` has a function to call at the end of a step, counted from 1."""
    seed()
    model = toy.model(batch_norm=True)
    optimizer = toy.adamw(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = loader or DataLoader(toy.Augmented(), 10, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    loop = (sr.Loop if folder else NoLoop)(folder, state=state, **options)
    for epoch in loop.over(range(epochs)):
        for i, batch in wrap(loop.enumerate(loader, 1)):
            loss = toy.loss(model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loop.log(loss=loss)
            dict(at).get(4 * epoch + i, lambda: None)()
        scheduler.step()
        loop.log({"val/loss": loss})
    return bits(locals())


@pytest.mark.parametrize("step", [3, 4])
def test_a_signal_saves_and_raises_and_the_process_is_left_as_it_was(tmp_path, step):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(sr.Interrupted) as stop:
        script(tmp_path, {step: terminate})
    status = sr.status(tmp_path)
    assert (stop.value.code, status.state, status.step, status.steps) == (143, "stopped", step, 12)
    assert signal.getsignal(signal.SIGTERM) == handler
    assert script(tmp_path) == script(None)


def test_the_time_limit_stops_it_after_at_least_one_step(tmp_path):
    with pytest.raises(sr.Interrupted) as stop:
        script(tmp_path, max_time="1ms")
    assert (stop.value.code, sr.status(tmp_path).step) == (75, 1)


@pytest.mark.parametrize("wrap", [lambda items: items, lambda items: tqdm(items, disable=None)])
def test_an_exception_saves_nothing_and_reaches_the_script(tmp_path, capsys, wrap):
    with pytest.raises(ZeroDivisionError):
        script(tmp_path, {7: lambda: 1 / 0}, wrap=wrap, save_every=3, log_every=1)
    status = sr.status(tmp_path)
    assert (status.state, status.step) == ("failed", 6)
    assert "An exception left the loop" in status.message
    assert script(tmp_path, wrap=wrap, save_every=3, log_every=1) == script(None)


@pytest.mark.parametrize("wrap", [lambda items: items, lambda items: tqdm(items, disable=True)])
@pytest.mark.parametrize("leave", ["break", "return"])
def test_leaving_the_outermost_loop_finishes_the_run(tmp_path, wrap, leave):
    def train():
        for _ in wrap(loop.over(itertools.count())):
            w.add_(1)
            if w == 5 and leave == "return":
                return
            if w == 5:
                break

    for _ in range(2):
        w = torch.zeros(())
        loop = sr.Loop(tmp_path, state={"w": w})
        train()
        assert (w, loop.step, sr.status(tmp_path).state) == (5, 5, "finished")


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_error_in_an_inner_loops_data_does_not_finish_the_run(tmp_path, wrapped):
    loop, batches = sr.Loop(tmp_path, state={}), (1 / n for n in (2, 1, 0))
    with pytest.raises(ZeroDivisionError):
        for _ in loop.over(range(2)):
            for _ in loop.over(batches) if wrapped else batches:
                pass
    assert sr.status(tmp_path).state == "failed"


@pytest.mark.parametrize("wrap", [iter, lambda items: tqdm(items, disable=True)])
def test_a_loop_that_islice_ends_is_finished(tmp_path, wrap):
    loop = sr.Loop(tmp_path, state={})
    for _ in itertools.islice(wrap(loop.over(itertools.count())), 3):
        pass
    assert (loop.step, sr.status(tmp_path).state) == (3, "finished")


def test_an_error_that_the_script_catches_between_loops_costs_only_its_step(tmp_path):
    loop = sr.Loop(tmp_path, state={})
    for _ in loop.over(range(2)):
        try:
            for i in loop.over(range(5)):
                1 / (i - 3)
        except ZeroDivisionError:
            pass
    assert (loop.step, sr.status(tmp_path).state) == (6, "finished")


def test_a_notebooks_cell_carries_on_after_an_interrupt(tmp_path):
    loop, seen = sr.Loop(tmp_path, state={}), []

    def cell():
        for i in loop.over(range(6)):
            seen.append(i)
            if len(seen) == 3:
                os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(sr.Interrupted):
        cell()
    cell()
    assert seen == list(range(6))


def test_a_finished_run_trains_nothing_until_it_is_given_more_epochs(tmp_path, capsys):
    assert script(tmp_path) == script(tmp_path, {12: crash}) == script(None)
    assert "trains nothing" in capsys.readouterr().err
    assert script(tmp_path, epochs=5) == script(None, epochs=5)
    assert sr.status(tmp_path).step == 20


def test_an_outer_loop_that_is_not_wrapped_resumes_too_and_is_pointed_out(tmp_path, capsys):
    def train(make, stop=None):
        seed()
        w = torch.zeros(4)
        loop = make(tmp_path, state={"w": w})
        for epoch in range(4):
            order = torch.randperm(4)
            for i in loop.over(range(4)):
                w[order[i]] = w.sum().cos() + torch.rand(())
                if (epoch, i) == stop:
                    terminate()
            loop.log(total=w.sum())
        return bits(locals())

    with pytest.raises(sr.Interrupted):
        train(sr.Loop, (2, 1))
    assert train(sr.Loop) == train(NoLoop)
    assert [row["step"] for row in rows(tmp_path) if "total" in row] == [4, 8, 12, 16]
    assert "is not wrapped" in capsys.readouterr().err


def test_a_plain_loader_is_skipped_by_index(tmp_path):
    class Counted(toy.Augmented):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    read = []
    with pytest.raises(sr.Interrupted):
        script(tmp_path, {11: terminate})
    assert script(tmp_path, loader=DataLoader(Counted(), 10, shuffle=True)) == script(None)
    assert len(read) == 7


@pytest.mark.slow
@pytest.mark.parametrize(("step", "persistent"), [(6, False), (2, True), (4, True), (6, True)])
def test_workers_give_the_same_bits(tmp_path, loader_with_worker, step, persistent):
    def loader():
        data = toy.Augmented(noise=0 if persistent else 0.1)
        return loader_with_worker(data, 10, shuffle=True, persistent_workers=persistent)

    with pytest.raises(sr.Interrupted):
        script(tmp_path, {step: terminate}, loader=loader())
    assert script(tmp_path, loader=loader()) == script(None, loader=loader())


def signal_the_group(folder):
    loader = DataLoader(toy.Augmented(), 10, num_workers=1)
    script(folder, {2: lambda: (os.killpg(0, signal.SIGTERM), time.sleep(0.2))}, loader=loader)


@pytest.mark.slow
def test_a_signal_to_the_whole_group_spares_the_workers(tmp_path, child):
    child(signal_the_group, tmp_path / "run").finish(143)
    assert sr.status(tmp_path / "run").saved["step"] == 2


@pytest.mark.slow
def test_persistent_workers_that_augment_are_warned_of(tmp_path, capsys, loader_with_worker):
    script(tmp_path, loader=loader_with_worker(toy.Augmented(), 10, persistent_workers=True))
    assert capsys.readouterr().err.count("Leave persistent_workers off") == 1


def test_a_stream_that_saves_its_own_place_is_not_moved_twice(tmp_path):
    class Stream:
        place = 0

        def __iter__(self):
            for _ in range(4):
                self.place += 1
                yield self.place

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = state["place"]

    def train(stop):
        stream = Stream()
        loop = sr.Loop(tmp_path, state={"stream": stream})
        for _ in loop.over(range(3)):
            for item in loop.over(stream):
                seen.append(item)
                if item == stop:
                    terminate()

    seen = []
    with pytest.raises(sr.Interrupted):
        train(6)
    train(None)
    assert seen == list(range(1, 13))


def kinds_of_state():
    return {
        "tensor": torch.zeros(2, requires_grad=True),
        "array": np.zeros(2, np.uint16),
        "python": random.Random(1),
        "legacy": np.random.RandomState(1),
        "numpy": np.random.default_rng(1),
        "torch": torch.Generator().manual_seed(1),
        "pairs": collections.deque(maxlen=3),
        "table": {"counts": collections.defaultdict(int)},
        "set": set(),
    }


def move(state):
    draws = [state[name].random() for name in ("python", "legacy", "numpy")]
    draws.append(torch.rand((), generator=state["torch"]).item())
    state["tensor"].data += sum(draws)
    state["array"] += 1
    state["pairs"].append(Pair(draws[0], (draws[1], sum(pair.left for pair in state["pairs"]))))
    state["table"]["counts"][int(draws[2] * 50)] += 1
    state["set"].add(draws[3])
    return repr(
        [state[name] for name in ("tensor", "array", "pairs", "table")] + sorted(state["set"])
    )


@pytest.mark.parametrize("front", ["run", "loop"])
def test_tensors_arrays_generators_and_containers_come_back_in_place(tmp_path, front):
    def train(state):
        if front == "run":
            hooks = {"move": sr.every(1, lambda run, event: seen.append(move(state)))}
            hooks["stop"] = toy.on_step(4, lambda run: terminate())
            toy.run(tmp_path, steps=8, state=state, hooks=hooks).fit()
            return
        for i in sr.Loop(tmp_path, state=state).over(range(8)):
            seen.append(move(state))
            if i == 3:
                terminate()

    seen, plain = [], kinds_of_state()
    with pytest.raises(sr.Interrupted):
        train(kinds_of_state())
    train(kinds_of_state())
    assert seen == [move(plain) for _ in range(8)]


def test_train_and_eval_flags_and_frozen_layers_are_saved(tmp_path):
    for _ in range(2):
        model = toy.model()
        for _ in sr.Loop(tmp_path, state={"model": model}).over(range(1)):
            model[3].eval()
            model[0].requires_grad_(False)
    assert (model[3].training, model[0].weight.requires_grad, model.training) == (
        False,
        False,
        True,
    )
    assert sr.load_weights(tmp_path, toy.model()).step == 1


def test_weights_that_are_not_finite_never_replace_a_checkpoint(tmp_path, capsys):
    w = torch.ones(2)
    loop = sr.Loop(tmp_path, state={"w": w}, save_every=2, keep=1)
    for i in loop.over(range(9)):
        w *= math.nan if i == 4 else 2
        loop.log(loss=w[0])
    assert capsys.readouterr().err.count("loss is nan") == 1
    status = sr.status(tmp_path)
    assert (loop.step, status.state, status.saved["step"]) == (9, "failed", 4)
    assert [row["step"] for row in rows(tmp_path) if row["loss"] is None] == [5, 9]
    with pytest.raises(sr.Diverged):
        list(loop.over(range(2)))


def test_intervals_can_be_in_epochs(tmp_path):
    ends = []
    hooks = {"ends": sr.every("1epoch", lambda loop, event: ends.append(event.step))}
    script(tmp_path, hooks=hooks, keep=1, keep_every="1epoch")
    saved = sorted(path.stem for path in tmp_path.glob("checkpoints/step-*"))
    assert (ends, saved) == ([4, 8, 12], [f"step-{step:08}" for step in (0, 4, 8, 12)])


def test_a_hook_cannot_move_the_scripts_generators(tmp_path):
    def hook(loop, event):
        told.append(type(event).__name__)
        random.random(), np.random.rand(), torch.rand(1)

    told = []
    assert script(tmp_path, hooks={"draws": hook}) == script(None)
    assert (told[:2], told.count("Step"), told[-1]) == (["Opening", "Start"], 12, "End")


def test_another_model_other_data_and_a_run_are_refused(tmp_path):
    with pytest.raises(sr.Interrupted):
        script(tmp_path / "loop", {6: terminate})
    with pytest.raises(sr.BadInput, match="shape of model"):
        list(sr.Loop(tmp_path / "loop", state={"model": nn.Linear(1, 1)}).over(range(3)))
    with pytest.raises(sr.BadInput, match="holds another run"):
        toy.run(tmp_path / "loop", steps=9, model=toy.model(batch_norm=True)).fit()
    assert len(journal(tmp_path / "loop", "start")) == 1
    with pytest.raises(sr.BadInput, match=r"had 4 items .* now has 8"):
        script(tmp_path / "loop", loader=DataLoader(toy.Augmented(), 5))
    assert script(tmp_path / "loop") == script(None)
    toy.run(tmp_path / "run", steps=1).fit()
    with pytest.raises(sr.BadInput, match="holds a Run"):
        script(tmp_path / "run")


def test_a_value_that_the_script_now_gives_differently_is_pointed_out(tmp_path, capsys):
    for noise in (0.1, 0.2):
        loop = sr.Loop(tmp_path, state={})
        v = loop.variables(noise=noise)
        list(loop.over(range(2)))
    assert v.noise == 0.1
    assert "now gives 0.2 for the variable noise, and gave 0.1" in capsys.readouterr().err


def test_mistakes_are_named(tmp_path, capsys):
    with pytest.raises(sr.BadInput, match="cannot be restored in place"):
        sr.Loop(tmp_path, state={"count": 0})
    with pytest.raises(sr.BadInput, match="dict by name"):
        sr.Loop(tmp_path, state=[nn.Linear(1, 1)])
    loop = sr.Loop(tmp_path, state={})
    with pytest.raises(sr.BadInput, match="single number to log as loss"):
        loop.log(loss=torch.ones(2))
    with pytest.raises(sr.BadInput, match="something to loop over"):
        loop.over(5)
    with pytest.raises(sr.Error, match="must nest"):
        for _ in zip(loop.over(range(3)), loop.over(range(3)), strict=True):
            pass
    assert "zip() around a wrapped loop" in capsys.readouterr().err
