"""A model loaded for nothing but generating, and the way in from Python."""

import os
from typing import Any

import torch

import steadyrun as sr
from steadyrun.base.settings import declarations, parse, pick
from steadyrun.errors import BadInput
from steadyrun.models.generation.sampling import Engine, Sampling
from steadyrun.models.generation.stream import Stream, stream
from steadyrun.models.generation.tiles import tile
from steadyrun.models.gpt2 import GPT2
from steadyrun.recipes.job import Target
from steadyrun.recipes.lm import loading
from steadyrun.runtime.devices import pick_precision

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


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
    loaded = loading.load(target, trust_remote_code=engine.trust_remote_code)
    model = loaded.model.requires_grad_(False).to(device)
    precision = pick_precision(engine.precision, device)
    if precision in _HALVES:
        for parameter in model.parameters():  # not the buffers: rotary angles need all their bits
            parameter.data = parameter.data.to(_HALVES[precision])
    elif device.type == "cpu":
        tile(model, int8=engine.quantize == "int8")
    if isinstance(model, GPT2):
        model.replays_steps = device.type == "cuda"
    return loaded
