"""GPT-2, with its modules named as in transformers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from steadyrun.errors import BadInput
from steadyrun.models.causal import LanguageModel
from steadyrun.models.kernels.dropout import causal_attention, dropout
from steadyrun.models.kernels.loss import cross_entropy, tied_lookup
from steadyrun.models.kernels.matmul import Linear, is_eager_on_cpu
from steadyrun.models.packing import Packing
from steadyrun.runtime.devices import recompute_options

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_fast": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
}
# Each field of Architecture: its key in config.json, and what transformers assumes without it.
_HF_KEYS: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", 50257),
    "positions": ("n_positions", 1024),
    "layers": ("n_layer", 12),
    "heads": ("n_head", 12),
    "width": ("n_embd", 768),
    "dropout": ("resid_pdrop", 0.1),
    "inner": ("n_inner", None),
    "activation": ("activation_function", "gelu_new"),
    "epsilon": ("layer_norm_epsilon", 1e-5),
    "scale_by_width": ("scale_attn_weights", True),
    "scale_by_depth": ("scale_attn_by_inverse_layer_idx", False),
    "tied": ("tie_word_embeddings", True),
}
# transformers stores these as [inputs, outputs], the transpose of nn.Linear.
_CONV1D = ("c_attn.weight", "c_proj.weight", "c_fc.weight")
# Far above real use. Beyond them, even building a model without weights overflows or takes hours.
_MOST_LAYERS = 4096
_LARGEST_SIZE = 1 << 24


class Unsupported(BadInput):
    """The config asks for something that only transformers' own GPT-2 has."""


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    positions: int
    layers: int
    heads: int
    width: int
    dropout: float = 0.0  # of embeddings, attention and residuals alike
    inner: int | None = None  # the width of the MLP, if not 4 * width
    activation: str = "gelu_new"
    epsilon: float = 1e-5
    scale_by_width: bool = True
    scale_by_depth: bool = False
    tied: bool = True

    def __post_init__(self) -> None:
        for name in ("vocab_size", "positions", "layers", "heads", "width", "inner"):
            size, most = getattr(self, name), _MOST_LAYERS if name == "layers" else _LARGEST_SIZE
            if not (type(size) is int and 0 < size <= most) and (name, size) != ("inner", None):
                raise BadInput(
                    f"A GPT-2's {name} must be a whole number above 0 and at most {most:,}, "
                    f"not {size!r}."
                )
        for name in ("dropout", "epsilon"):
            value = getattr(self, name)
            if not (isinstance(value, int | float) and 0 <= value < 1):
                raise BadInput(f"A GPT-2's {name} must be at least 0 and below 1, not {value!r}.")
        if self.width % self.heads:
            raise BadInput(
                f"A width of {self.width} cannot be split among {self.heads} heads. "
                "Choose a --width that is a multiple of --heads."
            )
        if str(self.activation) not in _ACTIVATIONS:
            raise Unsupported(f"The built-in GPT-2 has no activation {self.activation!r}.")

    @classmethod
    def from_hf(cls, config: Mapping[str, Any]) -> Self:
        """From a config.json. Raises `Unsupported` for a model that is not a plain GPT-2."""
        if config.get("model_type", "gpt2") != "gpt2":
            raise Unsupported(f"A model of type {config['model_type']!r} is not a GPT-2.")
        for key in ("add_cross_attention", "pruned_heads", "quantization_config", "auto_map"):
            if config.get(key):
                raise Unsupported(f"The built-in GPT-2 does not support {key}.")
        return cls(**{name: config.get(*entry) for name, entry in _HF_KEYS.items()})

    def to_hf(self) -> dict[str, Any]:
        return {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            **{key: getattr(self, name) for name, (key, _) in _HF_KEYS.items()},
            "embd_pdrop": self.dropout,
            "attn_pdrop": self.dropout,
        }


class Memory:
    """The keys and values of one layer, in room that is allocated once."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0

    def places(self, tokens: Tensor) -> Tensor:
        """The positions that `tokens` are about to take."""
        end = self.length + tokens.shape[1]
        if end > self.capacity:
            raise BadInput(f"{end} tokens do not fit in {self.capacity} positions. Give fewer.")
        return torch.arange(self.length, end, device=tokens.device)

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Append. Gives all keys and values so far, and a mask if the queries need one."""
        batch, heads, count, width = keys.shape
        if self.length == 0:  # only now is the type known, which autocast may have changed
            self.keys, self.values = keys.new_empty(2, batch, heads, self.capacity, width)
        start, self.length = self.length, self.length + count
        self.keys.narrow(2, start, count).copy_(keys)
        self.values.narrow(2, start, count).copy_(values)
        mask = None
        if start and count > 1:
            mask = keys.new_ones(count, self.length, dtype=torch.bool).tril(start)
        return self.keys.narrow(2, 0, self.length), self.values.narrow(2, 0, self.length), mask


class Attention(nn.Module):
    def __init__(self, architecture: Architecture, depth: int) -> None:
        super().__init__()
        width, self.heads = architecture.width, architecture.heads
        self.dropout = architecture.dropout
        self.scale = (width // self.heads) ** -0.5 if architecture.scale_by_width else 1.0
        if architecture.scale_by_depth:
            self.scale /= depth + 1
        self.c_attn = Linear(width, 3 * width)
        self.c_proj = Linear(width, width)

    def forward(self, x: Tensor, memory: Memory | Packing | None) -> Tensor:
        split = self.c_attn(x).unflatten(-1, (3, self.heads, -1))
        queries, keys, values = (part.transpose(1, 2) for part in split.unbind(2))
        rate = self.dropout if self.training else 0.0
        if memory is None:
            mixed = causal_attention(queries, keys, values, rate, self.scale)
        elif not isinstance(memory, Memory):
            mixed = memory.attend(self, queries, keys, values, rate, self.scale)
        else:
            keys, values, mask = memory.extend(keys, values)
            is_causal = mask is None and x.shape[1] > 1
            mixed = F.scaled_dot_product_attention(
                queries, keys, values, mask, is_causal=is_causal, scale=self.scale
            )
        result: Tensor = self.c_proj(mixed.transpose(1, 2).flatten(2))
        return result


class MLP(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        inner = architecture.inner or 4 * architecture.width
        self.c_fc = Linear(architecture.width, inner)
        self.c_proj = Linear(inner, architecture.width)
        self.activation = _ACTIVATIONS[architecture.activation]

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.c_proj(self.activation(self.c_fc(x)))
        return result


class Block(nn.Module):
    def __init__(self, architecture: Architecture, depth: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(architecture.width, architecture.epsilon)
        self.attn = Attention(architecture, depth)
        self.ln_2 = nn.LayerNorm(architecture.width, architecture.epsilon)
        self.mlp = MLP(architecture)
        self.dropout = architecture.dropout

    def forward(self, x: Tensor, memory: Memory | Packing | None = None) -> Tensor:
        rate = self.dropout if self.training else 0.0
        x = x + dropout(self.attn(self.ln_1(x), memory), rate)
        return x + dropout(self.mlp(self.ln_2(x)), rate)


class GPT2(LanguageModel):
    replays_steps = False  # generate through a CUDA graph; only while the weights stay in place

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.vocab_size, self.positions = architecture.vocab_size, architecture.positions
        width = architecture.width
        self.wte = nn.Embedding.from_pretrained(torch.empty(self.vocab_size, width), freeze=False)
        self.wpe = nn.Embedding.from_pretrained(torch.empty(self.positions, width), freeze=False)
        self.dropout = architecture.dropout
        self.h = nn.ModuleList(Block(architecture, depth) for depth in range(architecture.layers))
        self.ln_f = nn.LayerNorm(width, architecture.epsilon)
        self.lm_head = None if architecture.tied else Linear(width, self.vocab_size, bias=False)
        if not self.head.is_meta:  # drawing on the meta device imports a second's worth of torch
            self._initialise()

    def _initialise(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif name.endswith("c_proj.weight"):  # two for each block add into the residual stream
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * len(self.h)))
            elif parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    @property
    def head(self) -> Tensor:
        return self.wte.weight if self.lm_head is None else self.lm_head.weight

    def new_cache(self, batch: int, length: int) -> list[Memory]:
        return [Memory(min(length, self.positions)) for _ in self.h]

    def forward(
        self, tokens: Tensor, cache: list[Memory] | None = None, embedded: Tensor | None = None
    ) -> Tensor:
        places = (cache[0] if cache else Memory(self.positions)).places(tokens)
        x = (self.wte(tokens) if embedded is None else embedded) + self.wpe(places)
        return self._blocks(x, cache or [None] * len(self.h))

    @property
    def packing_limit(self) -> int:
        return self.positions

    def packed(self, tokens: Tensor, packing: Packing, wanted: Tensor) -> Tensor:
        x = self.wte(tokens) + self.wpe(packing.positions)
        return self._blocks(x[None], [packing] * len(self.h))[0].index_select(0, wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        if self.has_plain_head or self.lm_head is None:
            return super().logits(hidden)
        adapted: Tensor = self.lm_head(hidden)
        return adapted

    def _blocks(self, x: Tensor, memories: Sequence[Memory | Packing | None]) -> Tensor:
        x = dropout(x, self.dropout if self.training else 0.0)
        for block, memory in zip(self.h, memories, strict=True):
            if self.recompute and torch.is_grad_enabled() and not isinstance(memory, Memory):
                x = checkpoint(block, x, memory, **recompute_options())
            else:
                x = block(x, memory)
        hidden: Tensor = self.ln_f(x)
        return hidden

    def loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        is_tied = self.lm_head is None and type(self.wte) is nn.Embedding  # not under an adapter
        if not (is_tied and is_eager_on_cpu(tokens)):
            return super().loss(tokens, targets)
        embedded, head = tied_lookup(tokens, self.wte.weight)
        return cross_entropy(self(tokens, embedded=embedded), head, targets)

    @classmethod
    def from_hf_tensors(cls, architecture: Architecture, tensors: Mapping[str, Tensor]) -> Self:
        """From transformers' tensors, with or without their prefix. Extra ones are ignored."""
        with torch.device("meta"):
            model = cls(architecture)
        state = {}
        for name, wanted in model.state_dict().items():
            tensor = tensors.get(f"transformer.{name}", tensors.get(name))
            if tensor is None and name == "wte.weight" and architecture.tied:
                tensor = tensors.get("lm_head.weight")
            if tensor is None:
                raise BadInput(f"The weights lack {name}. Check that they match the config.")
            shape = list(wanted.shape[::-1] if name.endswith(_CONV1D) else wanted.shape)
            if list(tensor.shape) != shape:
                raise BadInput(
                    f"The weight {name} has shape {list(tensor.shape)} where the config needs "
                    f"{shape}. Check that they belong together."
                )
            # A copy, so that the model does not hold on to a mapped file.
            state[name] = torch.empty(wanted.shape).copy_(_other_layout(name, tensor))
        model.load_state_dict(state, assign=True)
        return model

    def hf_tensors(self) -> dict[str, Tensor]:
        """The weights with transformers' names and layout. A tied head is left out."""
        tensors = {}
        for name, tensor in self.state_dict().items():
            prefix = "" if name == "lm_head.weight" else "transformer."
            tensors[prefix + name] = _other_layout(name, tensor).contiguous()
        return tensors


def _other_layout(name: str, tensor: Tensor) -> Tensor:
    return tensor.T if name.endswith(_CONV1D) else tensor
