"""Killed and resumed on several ranks: the same bits, or on other ranks the same examples."""

import os
import signal
import time

import numpy as np
import pytest

import steadyrun as sr
from tests import support, toy
from tests.ranks import sentences
from tests.ranks.sentences import Model, Sentences, rank, task, train

pytestmark = pytest.mark.slow
MODES = ["ddp", "fsdp", "local"]


def everything(folder, mode, hooks=None):
    return train(
        folder,
        model=Model(batch_norm=True),
        tasks=sentences.two_tasks(),
        evals=sentences.val(),
        hooks=hooks,
        parallel=mode,
        steps=16,
        micro_batch_size=2,
        schedule="cosine",
        clip=0.5,
        ema=0.9,
        eval_every=4,
        save_every=5,
        sync_every=3,
    )


def pausing(folder, mode, at):
    def pause(run, event):
        if isinstance(event, sr.events.Step) and event.step in at:
            run.send("pause")

    everything(folder, mode, {"pause": pause})


def dying(folder, mode, victim, step):
    def die(run):
        if rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    everything(folder, mode, {"die": toy.on_step(step, die)})


def await_pause(world, folder, step):
    def paused():
        return any(e["step"] == step and e.get("name") == "pause" for e in support.journal(folder))

    world.until(paused)


@pytest.mark.parametrize("mode", MODES)
def test_three_ranks_killed_after_a_live_command_end_identical(tmp_path, ranks, mode):
    calm, killed = tmp_path / "calm", tmp_path / "killed"
    world = ranks(3, pausing, calm, mode, at=[7])
    await_pause(world, calm, 7)
    sr.send(calm, "set", lr=0.05)
    sr.send(calm, "continue")
    world.results()

    world = ranks(3, pausing, killed, mode, at=[7])
    await_pause(world, killed, 7)
    assert sr.send(killed, "set", lr=0.05).step == 7
    sr.send(killed, "eval")
    world.kill()  # the change is in the journal, and in no checkpoint
    assert ranks(3, dying, killed, mode, victim=2, step=13).wait() == [1, 1, -signal.SIGKILL]
    finals = ranks(3, everything, killed, mode).results()

    support.assert_identical(killed, calm)
    best, calm_best = sr.load_weights(killed), sr.load_weights(calm)
    assert (best.which, best.step) == ("best", calm_best.step)
    np.testing.assert_equal(
        *({k: v.numpy() for k, v in w.tensors.items()} for w in (best, calm_best))
    )

    latest = {k: v.numpy() for k, v in sr.load_weights(killed, which="latest").tensors.items()}
    for final in finals:
        np.testing.assert_equal(final, latest)
    assert (latest["gain"] == Model(batch_norm=True).gain.numpy()).all()

    model = Model(batch_norm=True)
    sr.load_weights(killed, model)
    recorded = next(row["val/loss"] for row in support.rows(killed) if row["step"] == best.step)
    assert sr.evaluate(model, sentences.val()["val"])["loss"] == pytest.approx(recorded, rel=1e-5)


def recording(folder, mode, stop):
    """Trains to `stop` of 16 steps. Returns the examples that this rank met at each."""
    seen, pending = {}, set()

    def loss(model, batch):
        if model.training:
            pending.update(batch[2].tolist())
        return sentences.next_word(model, batch)

    def note(run, event):
        if isinstance(event, sr.events.Step):
            seen[event.step] = set(pending)
            pending.clear()
            if event.step == stop:
                run.send("stop")

    options = {"steps": 16, "clip": 0.5, "ema": 0.9, "eval_every": 2, "sync_every": 100}
    evals, hooks = sentences.val(), {"note": note}
    train(
        folder, model=Model(0), tasks=task(loss), evals=evals, hooks=hooks, parallel=mode, **options
    )
    return seen


@pytest.mark.parametrize(
    "starts",
    [
        [(3, "ddp"), (2, "fsdp"), (1, "ddp")],
        [(3, "fsdp"), (2, "ddp"), (1, "ddp")],
    ],
)
def test_other_ranks_and_modes_go_on_as_one_process_would(tmp_path, ranks, starts):
    [expected] = ranks(1, recording, tmp_path / "one", "ddp", 16).results()
    seen = {}
    for (size, mode), stop in zip(starts, (5, 11, 16), strict=True):
        world = ranks(size, recording, tmp_path / "many", mode, stop)
        for part in world.results():
            for step, examples in part.items():
                seen[step] = seen.get(step, set()) | examples
        assert ("ounding" in world.output) == (stop > 5)
    assert seen == expected
    for mine, single in zip(*(support.curve(tmp_path / n) for n in ("many", "one")), strict=True):
        assert mine == pytest.approx(single, rel=1e-4)


def test_local_weights_that_have_drifted_apart_resume_and_export_as_their_mean(tmp_path, ranks):
    run = tmp_path / "run"
    final = ranks(3, stopped_between_averagings, run).results()[0]
    _, saved = support.saved_bytes(run)
    own = [saved[f"model{suffix}/head.weight"] for suffix in ("", "@1", "@2")]
    assert len(set(own)) == 3
    mean = np.mean([np.frombuffer(weights, np.float32) for weights in own], axis=0)
    assert final["head.weight"].ravel() == pytest.approx(mean, abs=1e-6)

    support.cli("export", run, tmp_path / "out")
    from safetensors.numpy import load_file

    exported = load_file(tmp_path / "out" / "model.safetensors")
    assert exported["embedding.weight"].ravel() == pytest.approx(mean, abs=1e-6)

    for size, mode in ((1, "local"), (2, "fsdp"), (2, "local")):
        sr.fork(run, copy := tmp_path / f"{mode}{size}")
        for found in ranks(size, weights_at_start, copy, mode).results()[:1]:
            assert found.ravel() == pytest.approx(mean, abs=1e-6)
        assert support.rows(copy)[-1]["step"] == 9


def stopped_between_averagings(folder):
    hooks = {"stop": toy.on_step(6, lambda run: run.send("stop"))}
    return train(folder, parallel="local", steps=9, sync_every=4, hooks=hooks)


def weights_at_start(folder, mode):
    found = []

    def look(run, event):
        if isinstance(event, sr.events.Start):
            with run.inference() as model:
                found.append(model.head.weight.detach().numpy().copy() if run.is_chief else None)

    train(folder, parallel=mode, steps=9, sync_every=4, hooks={"look": look})
    return found[0]


def signalled(folder, mode):
    def term(run):
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    everything(folder, mode, {"term": toy.on_step(8, term)})  # just before an evaluation


def test_sigterm_to_one_rank_saves_and_stops_them_all(tmp_path, ranks):
    mode = "fsdp"  # in which even scoring needs every rank
    assert ranks(2, signalled, tmp_path / "run", mode).wait() == [143, 143]
    assert support.saved_bytes(tmp_path / "run")[0] == 8
    ranks(2, twice, tmp_path, mode).results()
    support.assert_identical(tmp_path / "run", tmp_path / "calm")


def twice(parent, mode):
    for name in ("run", "calm"):
        everything(parent / name, mode)


def late_on_one_rank(folder):
    run = sentences.build(folder, steps=9, evals=sentences.val(), eval_every=1, max_time="1h")
    run.fit(since=time.time() - 3600 * rank())


def test_one_rank_out_of_time_stops_them_all(tmp_path, ranks):
    assert ranks(2, late_on_one_rank, tmp_path / "run").wait() == [75, 75]


def poisoned(folder, mode, die_at=None):
    """Rank 1 alone meets NaN in a stretch of the data, for long enough to roll back."""

    def loss(model, batch):
        bad = rank() == 1 and any(70 <= index < 120 for index in batch[2].tolist())
        return sentences.next_word(model, batch) * (float("nan") if bad else 1)

    def die(run):
        if support.journal(folder, "rollback"):
            os.kill(os.getpid(), signal.SIGKILL)

    train(
        folder,
        model=Model(batch_norm=True),
        tasks=task(loss, Sentences(200), shuffle=False),
        hooks={"die": toy.on_step(die_at, die)},
        parallel=mode,
        steps=12,
        anchor_every=5,
        max_skips=3,
        sync_every=3,
        ema=0.9,
    )


@pytest.mark.parametrize("mode", MODES)
def test_all_ranks_roll_back_together_and_a_kill_changes_nothing(tmp_path, ranks, mode):
    ranks(3, poisoned, tmp_path / "calm", mode).results()
    assert [entry["to"] for entry in support.journal(tmp_path / "calm", "rollback")] == [5]
    assert all(ranks(3, poisoned, tmp_path / "killed", mode, die_at=9).wait())
    ranks(3, poisoned, tmp_path / "killed", mode).results()
    support.assert_identical(tmp_path / "killed", tmp_path / "calm")
    skipped = [row["step"] for row in support.rows(tmp_path / "calm") if row.get("skipped")]
    assert skipped == [6, 7]
