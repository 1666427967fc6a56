"""However a batch is cut up, the update is that of the whole batch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import steadyrun as sr
from tests import support, toy
from tests.ranks import sentences
from tests.ranks.sentences import Model, Sentences, rank, task, train

pytestmark = pytest.mark.slow


def thaw(run):
    run.model.blocks[0].requires_grad_(True)


def with_inner_gradient(model, batch):
    """As adversarial training does: a pass for a gradient, and then the pass that counts."""
    clean = sentences.next_word(model, batch)
    inner = model.embedding(batch[0]).detach().requires_grad_()
    (direction,) = torch.autograd.grad(model.head(model.blocks[0](inner)).tanh().sum(), inner)
    logits = model.head(model.blocks[0](inner + direction)).flatten(0, 1)
    return clean + F.cross_entropy(logits, batch[1].flatten(), ignore_index=sentences.PAD)


def cases(mode):
    uneven = task(data=Sentences(8, longest=200), shuffle=False)
    masked = task(data=Sentences(8, longest=200, masked=(2, 3, 4, 5)), shuffle=False)
    yield "uneven", {"tasks": uneven, "batch_size": 8}
    yield "one by one", {"tasks": uneven, "batch_size": 8, "micro_batch_size": 1}
    yield "masked", {"tasks": masked, "batch_size": 8, "micro_batch_size": 2}
    yield "wholly masked", {"tasks": masked, "batch_size": 2}
    yield "fewer examples than ranks", {"batch_size": 1}
    yield "clipped", {"clip": 0.01, "lr": 10.0}
    yield "unused heads", {"tasks": sentences.two_tasks(), "optimizer": sentences.adamw}
    yield "inner gradient", {"tasks": task(with_inner_gradient)}
    frozen = Model(0)
    frozen.blocks[0].requires_grad_(False)
    yield "thawed", {"model": frozen, "hooks": {"thaw": toy.on_step(2, thaw)}}
    sparse = Model(0, sparse=mode == "ddp")
    yield "sparse", {"model": sparse, "tasks": sentences.two_tasks(), "micro_batch_size": 2}


def train_cases(parent, mode, cut=True):
    results = {}
    for name, options in cases(mode):
        options = {"model": Model(0), "optimizer": sentences.sgd, "steps": 4, **options}
        options |= {} if cut else {"micro_batch_size": None}
        results[name] = train(parent / name, parallel=mode, **options)
    return results


@pytest.mark.parametrize(("size", "mode"), [(1, "ddp"), (2, "ddp"), (3, "fsdp")])
def test_the_update_is_that_of_the_whole_batch(tmp_path, ranks, size, mode):
    [whole] = ranks(1, train_cases, tmp_path / "whole", mode, cut=False).results()
    found = ranks(size, train_cases, tmp_path / "cut", mode).results()
    for case, weights in whole.items():
        np.testing.assert_equal([other[case] for other in found], [found[0][case]] * size, case)
        for name, expected in weights.items():
            np.testing.assert_allclose(found[0][case][name], expected, atol=1e-5, err_msg=case)
        curves = (support.curve(tmp_path / folder / case) for folder in ("cut", "whole"))
        for mine, single in zip(*curves, strict=True):
            assert mine == pytest.approx(single, abs=1e-4), case


def counting_exchanges(folder):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    calls = []

    def counted(group, bucket):
        calls.append(bucket.index())
        return allreduce_hook(group, bucket)

    def install(run, event):
        if isinstance(event, sr.events.Start):
            run._trainer.module.parallel._wrapped().register_comm_hook(None, counted)

    train(folder, steps=3, micro_batch_size=1, hooks={"install": install})
    return calls


def test_ddp_exchanges_gradients_once_per_update(tmp_path, ranks):
    assert ranks(2, counting_exchanges, tmp_path / "run").results() == [[0, 0, 0]] * 2


def local_every_step(folder, mode):
    options = {"steps": 5, "batch_size": 6, "sync_every": 1, "optimizer": toy_sgd}
    run = toy.run(folder, model=toy.model(dropout=0), parallel=mode, **options)
    sentences.fit(run)
    return run.model[0].weight.detach().numpy()


def toy_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def test_local_sgd_averaged_at_every_step_is_ddp(tmp_path, ranks):
    ddp, local = (ranks(3, local_every_step, tmp_path / m, m).results() for m in ("ddp", "local"))
    np.testing.assert_allclose(local, ddp, atol=1e-6)


def with_nan(folder, mode):
    """The state before and after a step at which rank 1 alone has a NaN."""
    steps, states = [0], []

    def loss(model, batch):
        bad = rank() == 1 and steps[-1] == 2
        return sentences.next_word(model, batch) * (float("nan") if bad else 1)

    def look(run, event):
        if isinstance(event, sr.events.Step):
            steps.append(event.step)
            moments = run.optimizers["main"].state.values()
            tensors = [*run.model.state_dict().values(), *(m["exp_avg"] for m in moments)]
            states.append([getattr(t, "_local_tensor", t).numpy().copy() for t in tensors])

    model, hooks = Model(batch_norm=True), {"look": look}
    train(folder, model=model, tasks=task(loss), hooks=hooks, parallel=mode, steps=4)
    return states


@pytest.mark.parametrize("mode", ["ddp", "fsdp", "local"])
def test_nan_on_one_rank_is_skipped_by_all(tmp_path, ranks, mode):
    for states in ranks(2, with_nan, tmp_path / "run", mode).results():
        np.testing.assert_equal(states[2], states[1])
        assert all(np.isfinite(tensor).all() for tensor in states[3])
        assert any((a != b).any() for a, b in zip(states[3], states[2], strict=True))
    assert [row["step"] for row in support.rows(tmp_path / "run") if row.get("skipped")] == [3]


def score(folder, mode, examples):
    def loss(model, batch):
        return {"loss": sentences.next_word(model, batch), "prediction": batch[2]}

    def each_once(indices, _):
        return float(indices.tolist() == list(range(examples)))

    data, metrics = Sentences(examples, noise=False), {"once": each_once}
    evals = {"val": sr.Eval(data, loss, metrics=metrics, batch_size=2)}
    return sentences.fit(sentences.build(folder, evals=evals, parallel=mode, steps=0)).scores


def score_all(parent):
    modes = ("ddp", "fsdp", "local")
    return {(m, n): score(parent / f"{m}{n}", m, n) for m in modes for n in (1, 7)}


def test_uneven_sets_count_each_example_once(tmp_path, ranks):
    [alone] = ranks(1, score_all, tmp_path / "1").results()
    for size in (2, 3):
        for scores in ranks(size, score_all, tmp_path / str(size)).results():
            for case, expected in alone.items():
                assert scores[case] == {
                    "val/loss": pytest.approx(expected["val/loss"]),
                    "val/once": 1,
                }
