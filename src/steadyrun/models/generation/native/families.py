"""GPT-2 and the Llama family, described in the terms of the compiled forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from steadyrun.models.causal import LanguageModel
from steadyrun.models.generation.native import structs
from steadyrun.models.generation.native.layers import Matrix, address
from steadyrun.models.gpt2 import GPT2
from steadyrun.models.wrapper import Wrapper

_ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), structs.GELU_TANH),
    **dict.fromkeys(("silu", "swish"), structs.SILU),
    "gelu": structs.GELU,
    "relu": structs.RELU,
}
_FIXED_ANGLES = ("default", "linear", "llama3", "yarn")  # the others change as the text grows


@dataclass(frozen=True)
class Network:
    blocks: list[structs.Block]
    final_norm: structs.Norm
    head: structs.Matrix
    head_size: int
    activation: int
    embed: Callable[[Tensor, int], Tensor]  # of tokens, the first of which has this position
    angles: Callable[[int], tuple[Tensor, Tensor]] | None  # cosines and sines of so many positions
    past: Callable[[Any], list[tuple[Tensor, Tensor]]]  # each block's keys and values in a cache
    held: list[object]  # what the structs point to


def describe(model: LanguageModel, longest: int) -> Network | None:
    """None if the compiled pass would not do what the model does, up to `longest` tokens."""
    try:
        if type(model) is GPT2:
            return _gpt2(model, _Parts())
        if isinstance(model, Wrapper) and model.is_llama:
            return _llama(model, _Parts(), longest)
    except _Unsupported:
        pass
    return None


class _Unsupported(Exception):
    pass


def _need(condition: object) -> None:
    if not condition:
        raise _Unsupported


class _Parts:
    """Makes structs of layers, and holds on to their tensors."""

    def __init__(self) -> None:
        self.held: list[object] = []

    def matrix(self, layer: nn.Module | Matrix, rows: slice | None = None) -> structs.Matrix:
        matrix = layer if isinstance(layer, Matrix) else Matrix.of(layer)
        if matrix is None or not matrix.fits_vectors:
            raise _Unsupported
        self.held.append(matrix)
        return (matrix.rows(rows) if rows else matrix).struct()

    def head(self, model: LanguageModel) -> structs.Matrix:
        _need(model.has_plain_head)
        fixed = model.head_product
        return self.matrix(fixed if isinstance(fixed, Matrix) else Matrix(model.head.contiguous()))

    def norm(self, layer: Any) -> structs.Norm:
        if layer is None:
            return structs.Norm()
        self.held.append(weight := layer.weight.float())
        if not isinstance(layer, nn.LayerNorm):
            return structs.Norm(address(weight), 0, False, layer.variance_epsilon)
        self.held.append(bias := layer.bias.float())
        return structs.Norm(address(weight), address(bias), True, layer.eps)


def _gpt2(model: GPT2, parts: _Parts) -> Network:
    sizes = model.architecture
    width, head_size = sizes.width, sizes.width // sizes.heads
    _need(head_size % structs.LANES == 0 and sizes.activation in _ACTIVATIONS)

    def block(layer: Any) -> structs.Block:
        return structs.Block(
            attention_norm=parts.norm(layer.ln_1),
            query=parts.matrix(layer.attn.c_attn, slice(0, width)),
            key=parts.matrix(layer.attn.c_attn, slice(width, 2 * width)),
            value=parts.matrix(layer.attn.c_attn, slice(2 * width, 3 * width)),
            scale=layer.attn.scale,
            output=parts.matrix(layer.attn.c_proj),
            mlp_norm=parts.norm(layer.ln_2),
            activated=parts.matrix(layer.mlp.c_fc),
            down=parts.matrix(layer.mlp.c_proj),
        )

    def embed(tokens: Tensor, start: int) -> Tensor:
        places = torch.arange(start, start + tokens.shape[1], device=tokens.device)
        embedded: Tensor = model.wte(tokens) + model.wpe(places)
        return embedded

    return Network(
        blocks=[block(layer) for layer in model.h],
        final_norm=parts.norm(model.ln_f),
        head=parts.head(model),
        head_size=head_size,
        activation=_ACTIVATIONS[sizes.activation],
        embed=embed,
        angles=None,
        past=lambda cache: [(memory.keys, memory.values) for memory in cache],
        held=parts.held,
    )


def _llama(model: Wrapper, parts: _Parts, longest: int) -> Network:
    config, body = model.net.config, model.net.base_model
    _need(longest <= (getattr(config, "sliding_window", None) or longest))
    _need(body.rotary_emb.rope_type in _FIXED_ANGLES and config.hidden_act in _ACTIVATIONS)
    head_size = body.layers[0].self_attn.head_dim
    _need(head_size % structs.LANES == 0 and 2 * len(body.rotary_emb.inv_freq) == head_size)

    def block(layer: Any) -> structs.Block:
        attention = layer.self_attn
        return structs.Block(
            attention_norm=parts.norm(layer.input_layernorm),
            query=parts.matrix(attention.q_proj),
            key=parts.matrix(attention.k_proj),
            value=parts.matrix(attention.v_proj),
            query_norm=parts.norm(getattr(attention, "q_norm", None)),
            key_norm=parts.norm(getattr(attention, "k_norm", None)),
            is_rotary=getattr(attention, "use_rope", True),
            scale=attention.scaling,
            output=parts.matrix(attention.o_proj),
            mlp_norm=parts.norm(layer.post_attention_layernorm),
            activated=parts.matrix(layer.mlp.gate_proj),
            ungated=parts.matrix(layer.mlp.up_proj),
            down=parts.matrix(layer.mlp.down_proj),
        )

    def angles(count: int) -> tuple[Tensor, Tensor]:
        places = torch.arange(count, device="cpu")[None]
        cosines, sines = body.rotary_emb(places.float(), places)
        return cosines.contiguous(), sines.contiguous()

    def past(cache: Any) -> list[tuple[Tensor, Tensor]]:
        (memory,) = cache.memory.values()
        return [(layer.keys, layer.values) for layer in memory.layers]

    return Network(
        blocks=[block(layer) for layer in body.layers],
        final_norm=parts.norm(body.norm),
        head=parts.head(model),
        head_size=head_size,
        activation=_ACTIVATIONS[config.hidden_act],
        embed=lambda tokens, _start: body.embed_tokens(tokens),
        angles=angles,
        past=past,
        held=parts.held,
    )
