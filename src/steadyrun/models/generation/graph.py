"""The step from one token to the next logits: on CUDA, a captured graph.

A step of GPT-2 is some 150 small kernels, which take longer to launch than to run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steadyrun.base import console
from steadyrun.models.causal import LanguageModel
from steadyrun.models.gpt2 import GPT2, Memory


def stepper(model: LanguageModel, cache: Any) -> Callable[[Tensor], Tensor]:
    """A function from the newest tokens, [batch, 1], to logits that last until its next call."""
    if isinstance(model, GPT2) and model.replays_steps:
        return FixedStep(model, cache)
    return partial(_step, model, cache)


def _step(model: LanguageModel, cache: Any, tokens: Tensor) -> Tensor:
    return model.logits(model(tokens, cache)[:, -1])


class _FixedMemory(Memory):
    """Memory whose length is a tensor, so that every step has the same shapes and addresses."""

    def __init__(self, memory: Memory, place: Tensor) -> None:
        super().__init__(memory.capacity)
        self.keys, self.values, self._place = memory.keys, memory.values, place
        self._places = torch.arange(self.capacity, device=place.device)[None]
        self.keys[:, :, memory.length :] = self.values[:, :, memory.length :] = 0  # 0 * NaN is NaN

    def places(self, tokens: Tensor) -> Tensor:
        return self._place

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        self.keys.index_copy_(2, self._place, keys)
        self.values.index_copy_(2, self._place, values)
        return self.keys, self.values, self._places <= self._place


class FixedStep:
    """Takes over a cache that holds the prompt. Without a graph it runs the same step eagerly."""

    def __init__(self, model: GPT2, cache: list[Memory]) -> None:
        self._model, self._cache = model, cache
        self._run: Callable[[], Tensor] | None = None

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._run is None:
            self._tokens, self._place = tokens.clone(), tokens.new_tensor([self._cache[0].length])
            self._cache = [_FixedMemory(memory, self._place) for memory in self._cache]
            self._run = partial(_step, self._model, self._cache, self._tokens)
            if tokens.is_cuda:
                try:
                    self._run = _captured(self._run, tokens.device)
                except RuntimeError as error:
                    console.warn(f"Going on without a CUDA graph: {error}")
                    self._model.replays_steps = False
        self._tokens.copy_(tokens)
        logits = self._run()
        self._place += 1
        return logits


def _captured(run: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    with torch.cuda.device(device):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            run()  # libraries set themselves up at the first call, which a graph cannot hold
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side):
            logits = run()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay
