import dataclasses

import pytest
import torch

from steadyrun.base.settings import pick
from steadyrun.config import Config, needs_total
from steadyrun.recipes.job import Common, Request
from steadyrun.recipes.lm.defaults import Sizes, choose
from steadyrun.recipes.lm.settings import Train

GPT2 = Sizes(124_000_000, 124_000_000, 768, 12, 256, 1200, scored_sets=1, scored_windows=60)
SCRATCH = Sizes(810_000, 810_000, 128, 4, 64, 16_000, scored_sets=1, scored_windows=800)


def defaults(sizes, common=None, **chosen):
    request = Request((), common or Common(), chosen, torch.device("cpu"), {})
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


def test_scratch_uses_muon_and_the_rate_follows_the_optimizer():
    assert (
        defaults(SCRATCH)["optimizer"] == defaults(SCRATCH, parallel="fsdp")["optimizer"] == "muon"
    )
    assert defaults(GPT2)["optimizer"] == "adamw"
    assert defaults(SCRATCH, Common(optimizer="adamw"))["lr"] < defaults(SCRATCH)["lr"]
