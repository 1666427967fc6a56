"""A micro-batch that does not fit, and advice that suits the case."""

import pytest
import torch

import steadyrun as sr
from steadyrun.models.gpt2 import GPT2
from tests import support, toy

pytestmark = pytest.mark.long

TINY = "--model scratch --layers 1 --width 16 --heads 2 --context 16 --sample-every never"
# For the workers of --nproc, as sitecustomize.py.
ON_RANK_1 = """
import os
if os.environ.get("RANK") == "1":
    from tests.devices.test_out_of_memory import GPT2, holding
    GPT2.loss = holding(3)
"""


def exhaust(*args, **options):
    torch.empty(1 << 60, dtype=torch.uint8)


def holding(examples, loss=GPT2.loss):
    def limited(model, tokens, targets):
        if len(tokens) > examples:
            exhaust()
        return loss(model, tokens, targets)

    return limited


def command(folder, name, *flags):
    (text := folder / "text.txt").write_text("the quick brown fox jumps over a lazy dog\n" * 200)
    fixed = [*TINY.split(), "--batch-size", 12, "--steps", 3, "--log-every", 1]
    return "train", "lm", text, "--run", folder / name, *fixed, *flags


@pytest.mark.parametrize("flags", [(), ("--val-fraction", 0)])
def test_an_automatic_micro_batch_is_halved_until_it_fits(tmp_path, monkeypatch, flags):
    support.cli(*command(tmp_path, "told", "--micro-batch-size", 3, *flags))
    monkeypatch.setattr(GPT2, "loss", holding(3))
    assert "starts again with 3" in support.cli(*command(tmp_path, "halved", *flags)).err
    support.assert_identical(tmp_path / "halved", tmp_path / "told")
    assert "\nmicro_batch_size = 3\n" in (tmp_path / "halved" / "settings.toml").read_text()
    assert "again" not in support.cli(*command(tmp_path, "halved", *flags, "--steps", 5)).err


@pytest.mark.slow
def test_all_ranks_start_again_when_one_does_not_fit(tmp_path, spawn):
    (tmp_path / "sitecustomize.py").write_text(ON_RANK_1)
    words = command(tmp_path, "run", "--nproc", 2, "--val-fraction", 0)
    spawn("-m", "steadyrun", *words, env={"PYTHONPATH": f"{tmp_path}:{support.ROOT}"}).finish()
    assert support.journal(tmp_path / "run", "start")[-1]["environment"]["micro-batch size"] == 3


def test_a_size_that_the_user_gave_is_kept_and_the_advice_suits(tmp_path, monkeypatch):
    monkeypatch.setattr(GPT2, "loss", holding(0))
    said = support.cli(*command(tmp_path, "given", "--micro-batch-size", 4), status=1).err
    assert "Lower --micro-batch-size below 4" in said
    assert "add --recompute" in said
    said = support.cli(*command(tmp_path, "least", "--recompute"), status=1).err.splitlines()[-1]
    assert "--context" in said
    assert "--micro-batch-size" not in said
    assert "--recompute" not in said


@pytest.mark.parametrize(
    ("owner", "method", "advice"),
    [(torch.nn.Sequential, "to", "weights do not fit"), (torch.optim.AdamW, "step", "adafactor")],
)
def test_a_smaller_batch_is_not_advised_in_vain(tmp_path, monkeypatch, owner, method, advice):
    monkeypatch.setattr(owner, method, exhaust)
    with pytest.raises(sr.Error, match=advice) as error:
        toy.run(tmp_path, steps=2).fit()
    assert "--micro-batch-size" not in str(error.value)
