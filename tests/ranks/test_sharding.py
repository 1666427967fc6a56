"""Who holds and writes what."""

import re
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import steadyrun as sr
from steadyrun.restore import warm_start
from steadyrun.runtime.torch_private import local
from tests import support, toy
from tests.ranks import sentences

pytestmark = pytest.mark.slow


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 1024), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 1))


def held(folder, mode, stop):
    """The bytes of weights, moments and averages in this rank's memory."""
    sizes = []

    def look(run):
        state = run.optimizers["main"].state.values()
        tensors = [*run.model.parameters(), *run._trainer.module.ema.tensors.values()]
        tensors += [moment for moments in state for moment in moments.values()]
        sizes.append(sum(local(tensor).untyped_storage().nbytes() for tensor in tensors))
        run.send("stop")

    def forbid_gathering(run, event):
        if isinstance(event, sr.events.End):
            forbidden.stop()

    forbidden = mock.patch.object(DTensor, "redistribute", side_effect=AssertionError)
    forbidden.start()
    hooks = {"look": toy.on_step(stop, look), "forbid": forbid_gathering}
    run = toy.run(folder, model=wide(), parallel=mode, steps=9, ema=0.9, lr=1e-4, hooks=hooks)
    run.fit()
    return sizes[0], run.model(torch.ones(6)).item()


def written(folder):
    """The bytes of the newest checkpoint, by the rank that wrote them."""
    sizes = Counter()
    for name in support.cli("checkpoints", folder, "--json").json[-1]["files"]:
        if name.endswith(".safetensors"):
            rank = re.search(r"-rank(\d+)", name)
            sizes[int(rank[1]) if rank else 0] += (folder / name).stat().st_size
    return sizes


WHOLE = 4 * sum(parameter.nbytes for parameter in wide().parameters())


def test_each_fsdp_rank_holds_and_writes_its_share(tmp_path, ranks):
    for size, stop in ((3, 2), (2, 4)):  # the second start reads what the first wrote
        results = ranks(size, held, tmp_path / "run", "fsdp", stop).results()
        assert [bytes for bytes, _ in results] == pytest.approx([WHOLE / size] * size, rel=0.01)
        expected = dict.fromkeys(range(size), WHOLE / size)
        assert written(tmp_path / "run") == pytest.approx(expected, rel=0.01)

    sr.load_weights(tmp_path / "run", model := wide())
    assert [output for _, output in results] == [model(torch.ones(6)).item()] * 2


def test_replicated_state_is_written_once(tmp_path, ranks):
    ranks(2, held, tmp_path / "run", "ddp", 2).results()
    assert written(tmp_path / "run").total() == pytest.approx(WHOLE, rel=0.01)


def warm_started(folder, source, mode):
    with mock.patch("steadyrun.restore.warm_start.apply", wraps=warm_start.apply) as apply:
        weights = sentences.train(folder, init_from=source, parallel=mode, steps=0)
    return apply.call_count, weights["head.weight"].tolist()


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_a_warm_start_is_read_once_and_reaches_every_rank(tmp_path, ranks, mode):
    [source] = ranks(1, sentences.train, tmp_path / "source", steps=2).results()
    results = ranks(2, warm_started, tmp_path / "run", tmp_path / "source", mode).results()
    assert results == [(reads, source["head.weight"].tolist()) for reads in (1, 0)]
