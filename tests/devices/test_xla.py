"""Run by `make test-xla`, with XLA's compiler on the CPU."""

import math

import pytest
import torch

import steadyrun as sr
from tests import support, toy
from tests.ranks import sentences

pytestmark = [pytest.mark.xla, pytest.mark.slow]

SETTINGS = {"device": "xla", "micro_batch_size": 4, "clip": 0.5, "ema": 0.9, "warmup": 3}


@pytest.fixture(autouse=True)
def xla_first():
    """Autograd lists the devices once, at the first backward pass of the process."""
    sr.pick_device("xla")


def counters():
    from torch_xla.debug import metrics

    names = ("CompileTime", "ExecuteTime", "TransferFromDeviceTime")
    return [(metrics.metric_data(name) or [0])[0] for name in names]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), lr=0.05, lr_decay=0.1)


@pytest.mark.parametrize("optimizer", [toy.adamw, sgd])
def test_each_step_is_one_graph_and_a_changing_rate_compiles_nothing(tmp_path, capsys, optimizer):
    seen = []

    def loss(model, batch):
        seen.append(counters())
        return toy.loss(model, batch)

    hooks = {"set": toy.on_step(20, lambda run: run.send("set", lr=0.003, clip=1.0, ema=0.5))}
    options = SETTINGS | {"micro_batch_size": None, "schedule": "cosine", "optimizer": optimizer}
    task = sr.Task(toy.Augmented(1000), loss)  # the end of an epoch would be a read too
    toy.run(tmp_path, tasks=task, steps=60, hooks=hooks, **options).fit()

    compiled, executed, read = zip(*seen, strict=True)
    for_guard = 1  # its look at the size of the weights
    assert compiled[-1] - compiled[3] <= for_guard  # another test may have compiled it
    assert executed[-1] - executed[3] == len(seen) - 4 + for_guard
    assert len(set(read[3:])) == 3  # at steps 20 and 40
    assert len({row["lr"] for row in support.rows(tmp_path)}) > 50
    assert "unsaved" not in capsys.readouterr().err


@pytest.mark.parametrize("optimizer", [toy.adamw, sgd, adagrad])
@pytest.mark.parametrize("bad_step", [1, 4])
def test_a_non_finite_update_is_masked_as_the_cpu_skips_it(tmp_path, optimizer, bad_step):
    data = toy.Augmented(80)
    data.x[10 * bad_step - 1] = math.nan
    for device in ("cpu", "xla"):
        model, task = toy.model(dropout=0, batch_norm=True), sr.Task(data, toy.loss, shuffle=False)
        model[0].bias = None  # before a batch norm its gradient is only rounding
        options = SETTINGS | {"device": device, "micro_batch_size": 5, "optimizer": optimizer}
        toy.run(tmp_path / device, model=model, tasks=task, steps=7, **options).fit()

    assert [row["step"] for row in support.rows(tmp_path / "xla") if "skipped" in row] == [bad_step]
    (_, expected), (_, found) = (support.saved_bytes(tmp_path / d) for d in ("cpu", "xla"))
    assert found.keys() == expected.keys()
    for name in expected:
        kind = torch.int64 if "num_batches" in name else torch.float32
        xla, cpu = (torch.frombuffer(bytearray(s[name]), dtype=kind) for s in (found, expected))
        if name.endswith("running_var"):  # XLA leaves out Bessel's correction, here 5/4
            initial = 0.9**12  # what is left of it after 6 updates of 2 passes
            cpu = initial + (cpu - initial) * 4 / 5
        torch.testing.assert_close(xla, cpu, atol=1e-4, rtol=0, msg=name)


def test_a_spike_is_reported_late_and_a_lasting_one_rolls_back(tmp_path):
    data, troubles = toy.Augmented(1000), []
    data.y[300:380] += 1000

    def note(run, event):
        if isinstance(event, sr.events.Trouble):
            troubles.append(event.message)

    task = sr.Task(data, toy.loss, shuffle=False)
    options = {"steps": 50, "max_skips": 4, "anchor_every": 20, "hooks": {"note": note}}
    toy.run(tmp_path, tasks=task, **options, **SETTINGS).fit()
    assert troubles[0].startswith("Step 31: the loss spiked")
    assert [entry["to"] for entry in support.journal(tmp_path, "rollback")] == [20]
    assert max(row["loss"] for row in support.rows(tmp_path)) < 10


def test_tied_weights_stay_tied(tmp_path):
    run = sentences.build(tmp_path, steps=1, device="xla")
    sentences.fit(run)
    assert run.model.head.weight is run.model.embedding.weight


def test_killed_and_resumed_it_ends_identical(tmp_path, spawn):
    options = SETTINGS | {"steps": 120, "save_every": 25, "eval_every": 50, "val": True}
    options["schedule"] = "cosine"
    spawn(*toy.command(tmp_path / "calm", **options)).finish()
    process = spawn(*toy.command(tmp_path / "killed", delay=0.05, **options))
    process.until_step(tmp_path / "killed", 60)
    process.kill_group()
    assert "Resuming" in spawn(*toy.command(tmp_path / "killed", **options)).finish()
    support.assert_identical(tmp_path / "killed", tmp_path / "calm")
    losses = [row["val/loss"] for row in support.rows(tmp_path / "calm") if "val/loss" in row]
    assert losses[-1] < losses[0] / 3


def test_a_language_model_trains_in_bf16_without_recompiling(tmp_path):
    (text := tmp_path / "text.txt").write_text("the quick brown fox jumps over a lazy dog\n" * 200)
    flags = "--model scratch --layers 1 --width 32 --heads 2 --context 16 --batch-size 4"
    flags += " --device xla --precision bf16 --sample-every never --log-every 1 --lr 0.01"
    compilations = []
    for steps in (20, 20, 60):
        run, before = tmp_path / str(len(compilations)), counters()[0]
        support.cli("train", "lm", text, "--run", run, "--steps", steps, *flags.split())
        compilations.append(counters()[0] - before)
    assert compilations[1:] == [0, 0]
    losses = [row["loss"] for row in support.rows(run) if "loss" in row]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("setting", [{"precision": "fp16"}, {"compile": True}])
def test_what_xla_lacks_is_refused(tmp_path, setting):
    with pytest.raises(sr.BadInput, match="XLA"):
        toy.run(tmp_path, steps=1, device="xla", **setting).fit()
