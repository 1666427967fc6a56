"""Exact resume in each precision. The CPU stands in where there is no GPU."""

import pytest
import torch

import steadyrun as sr
from tests import support, toy

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def run(folder, device, precision, **options):
    model = toy.model(batch_norm=True)
    settings = {"steps": 40, "save_every": 7, "eval_every": 10, "micro_batch_size": 5, "ema": 0.9}
    settings |= {"device": device, "precision": precision, "clip": 1.0}
    return toy.run(folder, model=model, evals=toy.val(), **settings, **options)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_it_learns_and_resumes_exactly(tmp_path, device, precision):
    result = run(tmp_path / "calm", device, precision).fit()
    with pytest.raises(toy.Crash):
        run(tmp_path / "crashed", device, precision, crash_at=18).fit()
    run(tmp_path / "crashed", device, precision).fit()
    support.assert_identical(tmp_path / "crashed", tmp_path / "calm")
    assert result.best_score < support.rows(tmp_path / "calm")[0]["val/loss"] / 2


@pytest.mark.parametrize("device", DEVICES)
def test_fp16_overflow_lowers_the_scale_and_is_not_divergence(tmp_path, device):
    task = sr.Task(toy.Augmented(), lambda model, batch: 200 * toy.loss(model, batch))
    options = {"device": device, "precision": "fp16", "max_skips": 2, "rollbacks": 0}
    toy.run(tmp_path, tasks=task, steps=20, **options).fit()
    causes = [entry["cause"] for entry in support.journal(tmp_path, "skip")]
    assert set(causes) == {"overflow"}
    assert 2 < len(causes) < 15


@pytest.mark.gpu
def test_cudas_global_switches_are_put_back(tmp_path):
    before = torch.backends.cuda.matmul.allow_tf32, torch.are_deterministic_algorithms_enabled()
    toy.run(tmp_path, steps=2, device="cuda").fit()
    after = torch.backends.cuda.matmul.allow_tf32, torch.are_deterministic_algorithms_enabled()
    assert after == before
