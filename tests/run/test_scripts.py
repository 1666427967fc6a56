"""Things that people's own scripts do, which must train as meant, or be named."""

import contextlib
import copy
import dataclasses
import json

import pytest
import torch
from torch import nn

import steadyrun as sr
from tests import toy
from tests.support import assert_identical, journal, rows

DATA = toy.Augmented(40, noise=0)


def killed_and_resumed(tmp_path, make, kill, **options):
    """`make()` gives the options that each start must make anew."""
    toy.run(tmp_path / "whole", **make(), **options).fit()
    with pytest.raises(toy.Crash):
        toy.run(tmp_path / "cut", **make(), **options, crash_at=kill).fit()
    toy.run(tmp_path / "cut", **make(), **options).fit()
    assert_identical(tmp_path / "whole", tmp_path / "cut")


@contextlib.contextmanager
def as_first_release(monkeypatch):
    """A run that begins inside reads its data, and records its start, as version 0.1.0 did."""
    with monkeypatch.context() as patch:
        patch.setattr("steadyrun.run.record.is_legacy", lambda start: True)
        patch.setattr("steadyrun.run.record.unchecked", lambda *a, **kw: {})
        yield


@dataclasses.dataclass
class Example:
    x: torch.Tensor
    y: torch.Tensor


class Graph:
    __slots__ = ("store",)

    def __init__(self, x, y):
        self.store = type("Store", (), {})()
        self.store.edges, self.store.y = x.to_sparse(), y

    x = property(lambda self: self.store.edges.to_dense())
    y = property(lambda self: self.store.y)


@pytest.mark.parametrize("kind", [Example, Graph])
@pytest.mark.parametrize("moved", ["train", "val"])
def test_another_split_of_objects_is_refused(tmp_path, kind, moved):
    def collate(examples):
        return torch.stack([e.x for e in examples]), torch.stack([e.y for e in examples])

    def start(steps, shift):
        examples = list(map(kind, DATA.x, DATA.y))
        train, val = (examples[shift * (name == moved) :][:20] for name in ("train", "val"))
        task = sr.Task(train, toy.loss, collate=collate)
        return toy.run(tmp_path, tasks=task, evals={"val": val}, steps=steps).fit()

    start(2, shift=0)
    assert start(3, shift=0).step == 3
    with pytest.raises(sr.BadInput, match=f"the data of (the set )?{moved}"):
        start(4, shift=1)


def test_scoring_leaves_alone_what_the_loss_keeps_in_state(tmp_path):
    def fit(folder, **options):
        norm = nn.BatchNorm1d(6, affine=False)

        def loss(model, batch):
            norm(batch[0])
            return toy.loss(model, (batch[0] - norm.running_mean, batch[1]))

        task = sr.Task(DATA, loss)
        toy.run(folder, tasks=task, state={"norm": norm}, steps=6, **options).fit()
        return sr.load_weights(folder, which="latest").tensors, norm.running_mean

    ask = {"ask": toy.on_step(3, lambda run: run.send("eval"))}
    weights, mean = fit(tmp_path / "plain")
    scored, scored_mean = fit(tmp_path / "scored", evals={"val": toy.Augmented(12, 1)}, hooks=ask)
    assert (tmp_path / "scored" / "evals" / "reports.jsonl").exists()
    assert torch.equal(mean, scored_mean)
    assert all(torch.equal(weights[name], scored[name]) for name in weights)


def gan(named=True):
    torch.manual_seed(0)
    model = nn.ModuleDict({"g": nn.Linear(6, 6), "d": nn.Linear(6, 1)})
    losses = {
        "d": lambda m, x: m["d"](m["g"](x)).sigmoid().mean() - m["d"](x).sigmoid().mean(),
        "g": lambda m, x: -m["d"](m["g"](x)).sigmoid().mean(),
    }
    tasks = {
        name: sr.Task(DATA.x, loss, shuffle=False, optimizers=[name] if named else None)
        for name, loss in losses.items()
    }
    return {
        "model": model,
        "optimizer": lambda m: {name: toy.adamw(part) for name, part in m.items()},
        "tasks": sr.shares.round_robin(tasks),
    }


def test_each_task_steps_and_clips_only_its_own_optimizers(tmp_path, capsys):
    ours, plain = gan(), gan()
    toy.run(tmp_path, **ours, steps=8, clip=0.01).fit()
    model, optimizers = plain["model"], plain["optimizer"](plain["model"])
    for x in DATA.x.split(10):
        for name, task in plain["tasks"].items():
            model.zero_grad()
            task.loss(model, x).backward()
            nn.utils.clip_grad_norm_(model[name].parameters(), 0.01)
            optimizers[name].step()
    torch.testing.assert_close(ours["model"].state_dict(), model.state_dict())
    assert "warning" not in capsys.readouterr().err


def test_tasks_with_their_own_optimizers_resume_and_cannot_swap_them(tmp_path):
    killed_and_resumed(tmp_path, gan, kill=5, steps=8, save_every=3)
    with pytest.raises(sr.BadInput, match="list of optimizers of d"):
        toy.run(tmp_path / "cut", **gan(named=False), steps=9).fit()


def test_several_tasks_and_optimizers_with_no_names_earn_a_warning(tmp_path, capsys):
    toy.run(tmp_path / "run", **gan(named=False), steps=1).fit()
    assert "optimizers=[NAME]" in capsys.readouterr().err
    with pytest.raises(sr.BadInput, match="Did you mean 'main'"):
        task = sr.Task(DATA, toy.loss, optimizers=["mian"])
        toy.run(tmp_path / "typo", tasks=task, steps=1).fit()


@pytest.mark.parametrize(("by_hand", "seed", "warns"), [(2, 0, True), (2, 2, False), (0, 0, False)])
def test_a_seed_that_the_run_does_not_follow_is_named(tmp_path, capsys, by_hand, seed, warns):
    toy.run(tmp_path, model=toy.model(by_hand), seed=seed, steps=1).fit()
    assert ("Config(seed=2)" in capsys.readouterr().err) == warns


def test_a_body_that_arrives_in_eval_mode_is_named(tmp_path, capsys):
    toy.run(tmp_path / "a", model=nn.Sequential(toy.model().eval()), steps=1).fit()
    assert "trained in eval mode" in capsys.readouterr().err
    frozen = nn.Sequential(toy.model().eval().requires_grad_(False), nn.Linear(1, 1))
    toy.run(tmp_path / "b", model=frozen, steps=1).fit()
    assert "warning" not in capsys.readouterr().err


def test_a_models_own_train_method_is_followed(tmp_path, capsys):
    class FixedNorm(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            return self

    model = FixedNorm(*toy.model(batch_norm=True))
    toy.run(tmp_path, model=model, steps=3).fit()
    assert (model[1].num_batches_tracked, model[3].training) == (0, True)
    assert "warning" not in capsys.readouterr().err


def test_a_layer_that_is_thawed_later_is_averaged_from_then_on(tmp_path):
    def make():
        model = toy.model()
        model[0].requires_grad_(False)
        hooks = {"thaw": toy.on_step(3, lambda run: run.model.requires_grad_(True))}
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return {"model": model, "optimizer": optimizer, "hooks": hooks}

    killed_and_resumed(tmp_path, make, kill=5, steps=6, save_every=1, keep=9, ema=0.5)
    raw = [sr.load_weights(tmp_path / "cut", step=n, which="latest").tensors for n in range(3, 7)]
    mean = raw[0]["0.weight"]
    for step, weights in enumerate(raw[1:], 4):
        mean = mean.lerp(weights["0.weight"], 1 - min(0.5, (1 + step) / (10 + step)))
    averaged = sr.load_weights(tmp_path / "cut", which="ema").tensors["0.weight"]
    torch.testing.assert_close(averaged, mean)
    assert not torch.allclose(averaged, raw[-1]["0.weight"])


class TwoPoint(torch.optim.SGD):
    """As a schedule-free optimizer: it scores other weights than it trains, and rounds between."""

    def _move(self, training, factor):
        for group in self.param_groups:
            if group.get("training", True) != training:
                for parameter in group["params"]:
                    parameter.data *= factor
            group["training"] = training

    def train(self):
        self._move(True, 1 / 0.7)

    def eval(self):
        self._move(False, 0.7)

    def step(self):
        assert self.param_groups[0]["training"], "train() was not called"
        super().step()


def test_an_optimizer_with_eval_gives_the_weights_that_are_scored_and_used(tmp_path):
    def make():
        return {"optimizer": lambda model: TwoPoint(model.parameters(), 0.1), "evals": toy.val()}

    killed_and_resumed(tmp_path, make, kill=5, steps=6, save_every=2, eval_every=3)
    sgd = toy.run(
        tmp_path / "sgd", optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.1), steps=6
    )
    sgd.fit()
    expected = {name: 0.7 * tensor for name, tensor in sgd.model.state_dict().items()}
    run = toy.run(tmp_path / "cut", **make(), steps=6, save_every=2, eval_every=3)
    scores = run.fit().scores
    saved = sr.load_weights(tmp_path / "cut", step=6).tensors
    torch.testing.assert_close(run.model.state_dict(), expected, rtol=0, atol=0)
    torch.testing.assert_close(dict(saved), expected, rtol=0, atol=0)
    alone = sr.evaluate(run.model, sr.Eval(toy.val()["val"], toy.loss))
    assert scores["val/loss"] == pytest.approx(alone["loss"])


@pytest.mark.slow
def test_the_options_of_torch_compile_are_kept(tmp_path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model = torch.compile(toy.model(), backend=backend)
    toy.run(tmp_path / "compiled", model=model, steps=2).fit()
    toy.run(tmp_path / "plain", steps=2).fit()
    assert graphs
    assert_identical(tmp_path / "compiled", tmp_path / "plain")


def test_a_finished_folder_says_that_nothing_was_trained(tmp_path, capsys):
    toy.run(tmp_path, steps=3).fit()
    assert "Nothing was trained" not in capsys.readouterr().err
    toy.run(tmp_path, steps=3, lr=0.5, quiet=True).fit()
    said = capsys.readouterr().err
    assert all(words in said for words in ("Nothing was trained", "more steps", "The new lr"))
    toy.run(tmp_path, steps=4, lr=0.5).fit()
    assert "Nothing was trained" not in capsys.readouterr().err


def test_an_identity_of_ones_own_does_not_excuse_other_layers(tmp_path):
    about = sr.About(identity={"vocabulary": "v1"})
    toy.run(tmp_path, about=about, steps=1).fit()
    with pytest.raises(sr.BadInput, match="list of layers"):
        toy.run(tmp_path, about=about, model=toy.model(dropout=0.5), steps=2).fit()


def followed(folder, spec):
    [row] = sr.follow(folder, toy.model(), {"val": spec})
    return row["val/loss"]


def test_a_subset_is_the_same_in_the_run_and_outside_it(tmp_path):
    spec = sr.Eval(DATA, toy.loss, examples=8)
    run = toy.run(tmp_path, evals={"val": spec}, steps=2, seed=5)
    score = run.fit().scores["val/loss"]
    assert score == sr.evaluate(run.model, spec)["loss"] == followed(tmp_path, spec)
    assert score != sr.evaluate(run.model, sr.Eval(DATA, toy.loss))["loss"]


def test_a_run_of_the_first_release_keeps_its_subset(tmp_path, monkeypatch):
    options = {"evals": {"val": (spec := sr.Eval(DATA, toy.loss, examples=8))}, "seed": 5}
    with as_first_release(monkeypatch):
        toy.run(tmp_path, **options, steps=1).fit()
    for steps in (2, 3):
        run = toy.run(tmp_path, **options, steps=steps)
        score = run.fit().scores["val/loss"]
    assert score == followed(tmp_path, spec) != sr.evaluate(run.model, spec)["loss"]
    assert len(journal(tmp_path, "start")) == 3


def test_each_row_is_told_as_it_is_written(tmp_path):
    told = []

    def hook(run, event):
        if isinstance(event, sr.events.Step) and event.step == 3:
            run.log({"extra": 1.5})
        if isinstance(event, sr.events.Logged):
            assert event.row == rows(tmp_path)[-1]
            told.append(copy.deepcopy(event.row))
            event.row.clear()
            with pytest.raises(sr.BadInput, match="already written"):
                run.log({"late": 1})

    toy.run(tmp_path, steps=5, log_every=2, evals=toy.val(), hooks={"hook": hook}).fit()
    assert json.loads(json.dumps(told)) == rows(tmp_path)
    assert [row["step"] for row in told] == [0, 2, 3, 4, 5]


def test_the_optimizers_are_not_there_on_opening(tmp_path):
    with pytest.raises(sr.Error, match="Wait for the Start event"):
        toy.run(tmp_path, steps=1, hooks={"early": lambda run, event: run.optimizers}).fit()
