"""The tokens that a model sees while it generates, and its cache of them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from steadyrun.models.causal import LanguageModel
from steadyrun.models.generation.graph import stepper
from steadyrun.models.generation.native.step import NativeStep


class Context:
    """When it is full the older half is dropped and the rest is read again, in one pass.

    Positions are absolute, so a cache cannot simply be shifted. This way each token is read
    twice in all, however long the text grows. The first `kept` tokens are never dropped.
    """

    def __init__(
        self, model: LanguageModel, prompt: Sequence[int], batch: int, size: int, kept: int = 0
    ) -> None:
        self.tokens = torch.tensor([prompt], device=model.head.device).expand(batch, -1)
        self._model = model
        self._size, self._kept = size, kept if size > kept else 0
        self._step: Callable[[Tensor], Tensor] | None = None  # set while a cache is valid
        self._training = [module for module in model.modules() if module.training]
        self._is_frozen = not any(parameter.requires_grad for parameter in model.parameters())

    def append(self, tokens: Tensor) -> None:
        self.tokens = torch.cat([self.tokens, tokens[:, None]], dim=1)
        if self.tokens.shape[1] > self._size:
            recent = self.tokens[:, -max(1, self._size // 2 - self._kept) :]
            self.tokens = torch.cat([self.tokens[:, : self._kept], recent], dim=1)
            self._step = None

    def logits(self) -> Tensor:
        """The logits of the next token, [batch, vocab]. Call it once after each `append`."""
        with self._evaluating():
            if self._step:
                return self._step(self.tokens[:, -1:])
            if self._model.is_compiled:
                self._step = NativeStep(self._model, len(self.tokens), self._size)
                return self._step(self.tokens)
            cache = self._model.new_cache(len(self.tokens), self._size)
            self._step = stepper(self._model, cache)
            return self._model.logits(self._model(self.tokens, cache)[:, -1])

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Entered for each token, so that nothing shows while the stream is suspended."""
        try:
            for module in self._training:
                module.training = False
            # Inference mode is quicker, but what a model keeps from it cannot be trained with.
            with torch.inference_mode() if self._is_frozen else torch.no_grad():
                yield
        finally:
            for module in self._training:
                module.training = True
