import dataclasses
import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from steadyrun.base.settings import pick
from steadyrun.config import Config, needs_total
from steadyrun.models import hollow, memory
from steadyrun.models.wrapper import Wrapper
from steadyrun.recipes.job import Common, Request
from steadyrun.recipes.lm.defaults import Sizes, choose
from steadyrun.recipes.lm.settings import Train
from tests.models import saved_models

GPT2 = Sizes(124_000_000, 124_000_000, 768, 12, 256, 1200, scored_sets=1, scored_windows=60)
SCRATCH = Sizes(810_000, 810_000, 128, 4, 64, 16_000, scored_sets=1, scored_windows=800)


def defaults(sizes, common=None, device="cpu", **chosen):
    request = Request((), common or Common(), chosen, torch.device(device), {})
    settings = Train(model="scratch" if sizes.width == 128 else "gpt2")
    return choose(request, settings, sizes) | chosen


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize("chosen", [{}, {"steps": 100}, {"steps": 50_000}, {"epochs": 0.5}])
@pytest.mark.parametrize("sizes", [GPT2, SCRATCH])
def test_scoring_and_sampling_are_a_small_part_of_the_work(sizes, chosen, scale):
    sizes = dataclasses.replace(sizes, windows=sizes.windows * scale)
    values = defaults(sizes, **chosen)
    steps = values.get("steps") or chosen["epochs"] * sizes.windows // values["batch_size"]
    scorings, samplings = (1 - -steps // values[f"{what}_every"] for what in ("eval", "sample"))
    scored = scorings * min(values["eval_examples"], sizes.scored_windows) * sizes.context
    extra = scored / 3 + 10 * samplings * values["sample_tokens"]
    assert extra < 0.08 * steps * values["batch_size"] * sizes.context
    assert steps < float("inf")


def test_an_endless_run_gets_a_schedule_that_needs_no_total():
    assert not needs_total(pick(Config, defaults(GPT2, steps="forever")))


def test_a_large_batch_is_split_to_fit_in_memory():
    assert defaults(dataclasses.replace(GPT2, context=1024), batch_size=64)["micro_batch_size"] == 1
    assert "micro_batch_size" not in defaults(SCRATCH)


@pytest.fixture
def gpu(monkeypatch):
    """An H100's description, which a test may change. Memory is counted as on a CPU."""
    card = SimpleNamespace(major=9, minor=0, multi_processor_count=132, total_memory=80 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    count, cpu = memory.pass_bytes, torch.device("cpu")
    monkeypatch.setattr(memory, "pass_bytes", lambda m, shape, _, p: count(m, shape, cpu, p))
    return card


@pytest.mark.parametrize("batch", [8, 64, 200, 1000])
def test_no_rank_is_left_idle(gpu, monkeypatch, batch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    sizes = dataclasses.replace(GPT2, context=1024)
    micro = defaults(sizes, device="cuda", batch_size=batch).get("micro_batch_size", batch // 8)
    assert math.ceil(batch / micro) % 8 in (0, 7)
    assert defaults(sizes, device="cuda")["batch_size"] % 8 == 0


def test_a_smaller_gpu_gets_a_shorter_run(gpu):
    def tokens():
        values = defaults(dataclasses.replace(GPT2, windows=10**7), device="cuda")
        return values["steps"] * values["batch_size"]

    on_h100 = tokens()
    gpu.major, gpu.minor, gpu.multi_processor_count = 7, 5, 40  # a T4
    assert on_h100 / 20 < tokens() < on_h100 / 10


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
def test_the_memory_counted_without_values_is_that_of_a_real_pass(tmp_path, kind):
    saved_models.save_with_transformers(tmp_path, kind, torch.bfloat16)
    model = saved_models.trainable(tmp_path, lora=2, dropout=0.0).model
    counted = memory.pass_bytes(model, (8, 32), torch.device("cpu"), "bf16")
    assert all(parameter.grad is None for parameter in model.parameters())
    real = memory.measure(model, torch.zeros(8, 32, dtype=torch.long), "bf16")
    assert counted == pytest.approx(real, rel=0.15)


@pytest.mark.slow
def test_whole_logits_count_toward_the_micro_batch(gpu):
    """Two layers of Gemma 2, whose capped logits for 256,000 tokens are made whole."""
    config = b'{"model_type": "gemma2", "num_hidden_layers": 2, "hidden_size": 64}'
    with hollow.building():
        model = Wrapper.from_assets({"config.json": config}, trust_remote_code=False)
    gpu.total_memory = 24 << 30
    with mock.patch.object(memory, "measure", wraps=memory.measure) as measure:
        sizes = Sizes.of(model.train(), 1024, 1000, [])
        micro = defaults(sizes, device="cuda", batch_size=64, precision="bf16")["micro_batch_size"]
    assert measure.called
    assert 6 << 30 < memory.pass_bytes(model, (micro, 1024), None, "bf16") < 20 << 30


def test_scratch_uses_muon_and_the_rate_follows_the_optimizer():
    assert (
        defaults(SCRATCH)["optimizer"] == defaults(SCRATCH, parallel="fsdp")["optimizer"] == "muon"
    )
    assert defaults(GPT2)["optimizer"] == "adamw"
    assert defaults(SCRATCH, Common(optimizer="adamw"))["lr"] < defaults(SCRATCH)["lr"]
