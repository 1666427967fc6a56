"""The step from tokens to the next logits: by torch until the compiled code is ready."""

import ctypes

import torch
from torch import Tensor

from steadyrun.errors import BadInput
from steadyrun.models.causal import LanguageModel
from steadyrun.models.generation.native import structs
from steadyrun.models.generation.native.families import Network, describe
from steadyrun.models.generation.native.layers import FEW_ROWS, address
from steadyrun.models.generation.native.library import LIBRARY

_LEAST_CAPACITY = 512  # tokens; the cache doubles from here, since a window may be huge


class NativeStep:
    """Called with the prompt and then with each new token, [batch, length], up to `size` in all.

    The logits last until the next call. torch reads a long prompt, and then hands over its cache.
    """

    def __init__(self, model: LanguageModel, batch: int, size: int) -> None:
        self._model, self._size, self._length = model, size, 0
        self._cache = model.new_cache(batch, size)
        self._network = describe(model, size)
        self._compiled: _CompiledPass | None = None

    def __call__(self, tokens: Tensor) -> Tensor:
        start, self._length = self._length, self._length + tokens.shape[1]
        if self._length > self._size:
            raise BadInput(f"{self._length} tokens do not fit in {self._size} positions.")
        is_few = tokens.numel() <= FEW_ROWS
        if not self._compiled and self._network and is_few and LIBRARY.is_ready():
            self._compiled = _CompiledPass(self._network, len(tokens), self._size)
            if start:
                self._compiled.take_over(self._network.past(self._cache), start)
            self._cache = None
        if self._compiled:
            return self._compiled(tokens, start)
        return self._model.logits(self._model(tokens, self._cache)[:, -1])


class _CompiledPass:
    def __init__(self, network: Network, batch: int, size: int) -> None:
        self._network, self._size = network, size
        self._blocks = (structs.Block * len(network.blocks))(*network.blocks)
        block = network.blocks[0]
        self._widest = max(block.query.columns, block.query.rows, block.activated.rows)
        key_heads = block.key.rows // network.head_size
        shape = (len(network.blocks), 2, batch, key_heads, 0, network.head_size)
        self._cache = torch.empty(shape, dtype=torch.float32, device="cpu")
        self._logits = self._cache.new_empty(batch, network.head.rows)
        self._job = structs.Forward(
            blocks=ctypes.addressof(self._blocks),
            depth=len(network.blocks),
            head_size=network.head_size,
            activation=network.activation,
            final_norm=network.final_norm,
            head=network.head,
            batch=batch,
            logits=address(self._logits),
        )

    def take_over(self, past: list[tuple[Tensor, Tensor]], length: int) -> None:
        self._grow(length)
        for ours, theirs in zip(self._cache, past, strict=True):
            ours[0, :, :, :length], ours[1, :, :, :length] = (t[:, :, :length] for t in theirs)

    def __call__(self, tokens: Tensor, start: int) -> Tensor:
        job, (batch, length) = self._job, tokens.shape
        if batch != job.batch or not 0 < batch * length <= FEW_ROWS:
            raise ValueError(f"A compiled step cannot take {batch} rows of {length} tokens.")
        if start + length > job.capacity:
            self._grow(start + length)
        if len(self._scratch) != torch.get_num_threads():
            self._make_room()
        hidden = self._network.embed(tokens, start).float().contiguous()
        job.start, job.length, job.hidden = start, length, address(hidden)
        LIBRARY.run("forward", job, self._scratch)
        return self._logits

    def _grow(self, needed: int) -> None:
        job, old = self._job, self._cache
        capacity = min(max(2 * needed, _LEAST_CAPACITY), self._size)
        self._cache = old.new_empty(*old.shape[:4], capacity, job.head_size)
        self._cache[..., : job.capacity, :] = old
        job.capacity, job.cache = capacity, address(self._cache)
        if self._network.angles:
            self._angles = self._network.angles(capacity)
            job.cosines, job.sines = map(address, self._angles)
        self._make_room()

    def _make_room(self) -> None:
        room = max(FEW_ROWS * (self._widest + 1), self._job.capacity)
        self._job.team, self._scratch = LIBRARY.team(room)
        self._shared = self._scratch.new_empty(3, room)
        self._job.shared = address(self._shared)
