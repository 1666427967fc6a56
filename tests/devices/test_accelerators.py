"""What is done for CUDA and MPS, as far as a CPU can show it with stand-ins for their calls."""

import functools
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import steadyrun as sr
from steadyrun.runtime import devices, torch_private, world
from steadyrun.session import failures
from steadyrun.step import evaluator
from steadyrun.store.folder import Folder
from tests import toy

CUDA, MPS = torch.device("cuda", 0), torch.device("mps")


@pytest.mark.parametrize("precision", ["none", "tf32", "ieee"])
def test_the_scripts_choice_of_tf32_stands(request, precision):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", "none"))
    matmul.fp32_precision = precision
    before = matmul.fp32_precision, dict(os.environ)
    with devices.training_switches(sr.Config(), CUDA):
        assert matmul.fp32_precision == before[0]
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"]
    assert (matmul.fp32_precision, dict(os.environ)) == before


def test_the_compiler_is_deterministic_from_its_first_graph():
    from torch._inductor import config

    with devices.training_switches(sr.Config(compile=True), CUDA):
        assert getattr(config, "deterministic", True)
    assert not getattr(config, "deterministic", False)


@pytest.mark.slow
def test_the_command_fixes_the_cublas_workspace_before_torch_is_imported(spawn):
    check = "print(os.environ['CUBLAS_WORKSPACE_CONFIG'], 'torch' in sys.modules)"
    program = f"import atexit, os, sys, runpy; atexit.register(lambda: {check}); "
    program += "runpy.run_module('steadyrun', run_name='__main__')"
    assert spawn("-c", program, "--version").finish().endswith(":4096:8 False\n")


@pytest.mark.parametrize(
    ("capability", "expected"), [((6, 1), "fp32"), ((7, 5), "fp16"), ((8, 0), "bf16")]
)
def test_auto_is_the_half_precision_that_the_gpu_is_fast_in(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **how: capability >= (8, 0))
    assert devices.pick_precision("auto", CUDA) == expected


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_rank_that_failed_does_not_wait_for_the_others_at_exit(tmp_path, monkeypatch, has_failed):
    monkeypatch.setattr(world, "_out_of_step", False)
    monkeypatch.delattr(sys, "last_value", raising=False)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "destroy_process_group", orderly := mock.Mock())
    monkeypatch.setattr(torch_private, "abort_process_groups", abort := mock.Mock())
    if has_failed:
        with pytest.raises(KeyError), failures.explaining(Folder(tmp_path), world.World(CUDA)):
            raise KeyError
    world._leave(CUDA)
    assert (abort.called, orderly.called) == (has_failed, not has_failed)


def test_a_start_on_a_mac_says_that_the_promise_does_not_hold(capsys):
    with devices.training_switches(sr.Config(deterministic=False), MPS):
        assert not capsys.readouterr().err
    with devices.training_switches(sr.Config(), MPS):
        assert "may not end identical" in capsys.readouterr().err


@pytest.fixture
def mps_generator(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "manual_seed", generator.manual_seed)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda *device: generator.get_state())
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, *_: generator.set_state(state))
    return generator


def test_recomputing_replays_the_dropout_of_mps(mps_generator):
    def block(x):
        return x * torch.rand(5, generator=mps_generator)

    ones = torch.ones(5, requires_grad=True)
    dropped = checkpoint(block, ones, **devices.recompute_options())
    after = mps_generator.get_state()
    for _ in range(2):
        assert torch.autograd.grad(dropped.sum(), ones, retain_graph=True)[0].equal(dropped)
    assert mps_generator.get_state().equal(after)


def test_scoring_leaves_the_devices_generator_alone(mps_generator, monkeypatch):
    monkeypatch.setattr(evaluator.batches, "to_device", lambda batch, device: batch)
    monkeypatch.setattr(model := toy.model(), "to", lambda device: model)
    before = mps_generator.get_state()
    sr.evaluate(model, sr.Eval(toy.Augmented(), toy.loss), device="mps")
    assert mps_generator.get_state().equal(before)
