"""Mistakes in a script show before the first update, with what was expected."""

import functools

import pytest
import torch
from torch import nn

import steadyrun as sr
from tests import toy
from tests.support import rows

DATA = toy.Augmented()


def task(loss, **options):
    return {"tasks": sr.Task(DATA, loss, **options)}


def late(loss):
    tasks = {"first": sr.Task(DATA, toy.loss), "late": sr.Task(DATA, loss)}
    return {"tasks": sr.shares.sequential(tasks, {"first": 10**6})}


def scheduled():
    optimizer = toy.adamw(model := toy.model())
    own = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    hooks = {"own": sr.every(1, lambda *_: own.step())}
    return {"model": model, "optimizer": optimizer, "state": {"own": own}, "hooks": hooks}


class Unsaveable:
    def state_dict(self):
        return {"handle": object()}

    load_state_dict = print


MISTAKES = {
    r"shape \(10, 1\)\. Expected a mean": lambda: task(lambda m, b: m(b[0])),
    "returned None. Expected a mean": lambda: task(lambda m, b: None),
    'Expected the key "loss"': lambda: task(lambda m, b: {"cost": toy.loss(m, b)}),
    "no gradient": lambda: task(lambda m, b: toy.loss(m, b).item()),
    "count returned .* Expected one number": lambda: task(toy.loss, count=lambda b: b[2]),
    "returned a tuple": lambda: late(lambda m, b: (1, 2)),
    "give collate=": lambda: {"tasks": sr.Task([torch.ones(1), torch.ones(2)], toy.loss)},
    "is empty": lambda: {"tasks": sr.Task([], toy.loss)},
    "is a str. Expected a dataset": lambda: {"tasks": sr.Task("data.txt", toy.loss)},
    "differ in length": lambda: {"tasks": sr.Task((DATA.x, DATA.y[:3]), toy.loss)},
    "Did you mean 'val/loss'": lambda: {"evals": toy.val(), "best": "val/los:min"},
    "Unknown evaluation set": lambda: {"evals": toy.val(), "best": "dev/loss:min"},
    "patience needs": lambda: {"patience": 2},
    "need predictions": lambda: {"evals": {"val": sr.Eval(DATA, metrics={"auc": max})}},
    "Unknown metric for an adaptive share": lambda: {
        "evals": toy.val(),
        **task(toy.loss, share=sr.shares.Adaptive("val/f1", 1)),
    },
    "Which task's loss": lambda: {"evals": toy.val(), **late(lambda m, b: toy.loss(m, b))},
    "Expected a function of the model": lambda: {"optimizer": lambda model: None},
    "is given the model": lambda: {"optimizer": torch.optim.SGD},
    r"function of \(model, batch\)": lambda: task(nn.MSELoss()),
    r"goes in Run\(state": lambda: {"schedule": scheduled()["state"]["own"]},
    "would overrule": lambda: {**scheduled(), "schedule": "cosine"},
    "not parameters of the model": lambda: {"optimizer": toy.adamw(nn.Linear(1, 1))},
    "Cannot save .*handle": lambda: {"state": {"thing": Unsaveable()}},
    "Expected hooks as a dict|Expected the hook": lambda: {"hooks": {"h": 3}},
    "LBFGS needs a closure": lambda: {"optimizer": lambda m: torch.optim.LBFGS(m.parameters())},
    "lazy layers": lambda: {"model": nn.LazyLinear(1)},
    "logs 'loss' itself": lambda: {"hooks": {"h": lambda run, event: run.log({"loss": 0})}},
    "Bad lr": lambda: {"lr": float("nan")},
    "Bad save_every": lambda: {"save_every": "soon"},
    "steps or epochs, not both": lambda: {"epochs": 1},
    "no device 'tpu'": lambda: {"device": "tpu"},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_fails_at_once(tmp_path, message):
    with pytest.raises(sr.BadInput, match=message):
        toy.run(tmp_path, steps=10**7, **MISTAKES[message]()).fit()
    assert all(row["step"] == 0 for row in rows(tmp_path))


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(sr.BadInput, match=r"thesis\.tex"):
        toy.run(tmp_path, steps=1).fit()
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_command_that_send_could_not_call_is_refused_when_offered(tmp_path):
    def dump(run, to: "NotImported"): ...  # noqa: F821

    run = toy.run(tmp_path, steps=1)
    with pytest.raises(sr.BadInput, match="NotImported"):
        run.command(dump)
    with pytest.raises(sr.BadInput, match=r"cannot take \*words"):
        run.command(lambda run, *words: None, name="say")


@pytest.mark.parametrize("saved", [True, False])
def test_a_scripts_scheduler_owns_the_rate_and_must_be_saved(tmp_path, capsys, saved):
    options, shown = scheduled() | ({} if saved else {"state": {}}), []
    options["hooks"] |= {
        "look": toy.on_step(2, lambda run: shown.append(run._trainer.session.status().lr)),
        "set": toy.on_step(3, lambda run: run.send("set", lr=1.0)),
    }
    with pytest.raises(sr.BadInput, match="own scheduler sets the rate"):
        toy.run(tmp_path, steps=5, **options).fit()
    assert shown == [0.005]
    assert ("scheduler that is not saved" in capsys.readouterr().err) != saved


def test_a_run_that_keeps_no_best_weights_says_so(tmp_path, capsys):
    toy.run(tmp_path, steps=2, evals={"valid": DATA}).fit()
    assert capsys.readouterr().err.count("no best weights are kept") == 1


@pytest.mark.filterwarnings("error")
def test_a_hook_can_log_a_tensor_that_has_a_gradient(tmp_path):
    hook = toy.on_step(1, lambda run: run.log({"size": run.model[0].weight.norm()}))
    toy.run(tmp_path, steps=1, hooks={"log": hook}).fit()
    assert rows(tmp_path)[-1]["size"] > 0


def test_a_set_given_as_a_list_is_collated_as_the_tasks_loader_is(tmp_path):
    ragged = [torch.ones(size) for size in (6, 3, 4)]
    pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True)
    loader = torch.utils.data.DataLoader(ragged, 3, collate_fn=pad)
    tasks = sr.Task(loader, lambda model, batch: model(batch).square().mean())
    assert toy.run(tmp_path, steps=1, tasks=tasks, evals={"val": ragged}).fit().best_score > 0
