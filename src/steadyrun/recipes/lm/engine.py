"""A model loaded for nothing but generating, and the way in from Python."""

import functools
import os
from typing import Any

import torch

import steadyrun as sr
from steadyrun.base.settings import declarations, parse, pick
from steadyrun.errors import BadInput
from steadyrun.models import frozen
from steadyrun.models.causal import LanguageModel
from steadyrun.models.generation.native.layers import accelerate
from steadyrun.models.generation.sampling import Engine, Sampling
from steadyrun.models.generation.stream import Stream, stream
from steadyrun.models.gpt2 import GPT2
from steadyrun.recipes.job import Target
from steadyrun.recipes.lm import loading
from steadyrun.runtime.devices import pick_precision


def generate(target: str | os.PathLike[str], prompt: str = "", **settings: Any) -> Stream:
    """Continue `prompt` with a run, a model folder or a hub model, as an iterator of pieces.

    The settings are the flags of `steadyrun generate` with underscores, except for `--json`,
    `--interactive` and `--threads`:

        for piece in sr.generate("gpt2", "Once upon a time", tokens=50, seed=1):
            print(piece.text, end="")
    """
    if not isinstance(target, str | os.PathLike):
        raise BadInput(f"The target is a {type(target).__name__}. Expected a folder or a hub name.")
    if not isinstance(prompt, str):
        raise BadInput(f"The prompt is a {type(prompt).__name__}. Expected one string.")
    values = parse(declarations(Sampling) | declarations(Engine), settings)
    sampling = pick(Sampling, values)
    loaded = load(os.fspath(target), pick(Engine, values))
    return stream(loaded.model, loaded.tokenizer, prompt, sampling)


def load(name: str, engine: Engine) -> loading.Loaded:
    """The model on its device, in the form that generates fastest there."""
    device = sr.pick_device("cpu" if engine.quantize else engine.device)
    target = Target(name, engine.weights, engine.step)
    base_dtype = "fp32" if engine.quantize else engine.base_dtype
    loaded = loading.load(target, trust_remote_code=engine.trust_remote_code, base_dtype=base_dtype)
    model = loaded.model.requires_grad_(False)
    precision = pick_precision(engine.precision, device)
    if engine.precision == "auto" and precision == "fp16":
        precision = "fp32"  # models that were trained in bf16 may overflow fp16
    if precision != "fp32":
        _halve(model, frozen.DTYPES[precision], device)
    model.to(device)
    if precision == "fp32" and device.type == "cpu":
        accelerate(model, int8=engine.quantize == "int8")
    if isinstance(model, GPT2):
        model.replays_steps = device.type == "cuda"
    return loaded


def _halve(model: LanguageModel, dtype: torch.dtype, device: torch.device) -> None:
    """Before the move, so that the device never holds the weights in fp32."""
    if model.has_plain_head and model.head.dtype == torch.float32:
        # GPT-2's logits lie near -100, where 16 bits cannot tell its likeliest tokens apart.
        model.head_product = functools.partial(_exact_product, model.head.detach().to(device))
    frozen.widen(model, dtype, nf4_too=False)
    for name, parameter in model.named_parameters():  # not buffers: rotary angles need all bits
        if parameter.is_floating_point() and not name.endswith(".scales"):
            parameter.data = parameter.data.to(dtype)


def _exact_product(head: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(hidden.float(), head)
