"""Any causal language model of transformers, behind the interface of our own GPT-2."""

import contextlib
import copy
import functools
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from inspect import signature
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from steadyrun.errors import BadInput
from steadyrun.models.causal import LanguageModel
from steadyrun.models.hub import import_transformers, quiet_transformers
from steadyrun.models.kernels.matmul import Linear
from steadyrun.models.packing import Packing
from steadyrun.runtime.devices import recompute_options

# What a model calls its memory of earlier tokens, by architecture and version of transformers.
_MEMORIES = ("cache", "past_key_values", "cache_params", "state")
_POSITIONS_IF_UNLIMITED = 2048

# In these, tokens meet only in plain attention and know their place only from `position_ids`.
PACKABLE = frozenset(
    {
        *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"),
        *("gemma", "gemma3_text", "phi", "phi3", "olmo", "olmo2", "granite", "gpt_neox"),
    }
)
# These have Llama's block: RMS norms, rotary angles and a gated MLP.
_LLAMAS = frozenset({"llama", "mistral", "qwen2", "qwen3", "smollm3"})
# Beyond these lengths a model attends otherwise, or changes its rotary angles.
_REACHES = ("sliding_window", "original_max_position_embeddings")


@dataclass
class _Past:
    memory: dict[str, Any] = field(default_factory=dict)
    tokens: list[Tensor] = field(default_factory=list)  # for a model that keeps no memory


class Wrapper(LanguageModel):
    """If the head is more than a matrix, the "hidden states" are the model's own logits."""

    def __init__(self, net: Any, files: Mapping[str, bytes]) -> None:
        super().__init__()
        self.net: Any = net.eval()
        self.files = dict(files)  # its generation config and its own code
        self.config = net.config.get_text_config()
        self.vocab_size = len(net.get_input_embeddings().weight)
        limit = getattr(self.config, "max_position_embeddings", None) or 0
        self.positions = limit if limit > 0 else _POSITIONS_IF_UNLIMITED
        self.has_plain_head = _has_plain_head(net)
        self._recompute = False
        self._memory_argument = "cache" if "cache" in signature(net.forward).parameters else None
        for module in net.modules():
            if type(module) is nn.Linear:
                module.__class__ = Linear  # the same layer, on the faster kernel

    @classmethod
    def load(cls, name: str, folder: Path, *, trust_remote_code: bool) -> Self:
        with _explaining(name):
            net, report = import_transformers().AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=torch.float32,
                use_safetensors=True,
                local_files_only=True,
                trust_remote_code=trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # its own error points to a report that we silence
            )
            if report["mismatched_keys"]:
                raise ValueError(f"{min(report['mismatched_keys'])[0]} does not fit its config")
            if report["missing_keys"]:
                raise ValueError(f"its weights lack {min(report['missing_keys'])}")
            if not _is_causal(net):
                raise ValueError("it reads ahead, as an encoder does")
            paths = [*folder.glob("generation_config.json")]
            paths += folder.glob("*.py") if trust_remote_code else []
            return cls(net, {path.name: path.read_bytes() for path in paths})

    @classmethod
    def from_assets(cls, assets: Mapping[str, bytes], *, trust_remote_code: bool) -> Self:
        """The model that `assets` describe. Its weights are yet to be loaded."""
        transformers = import_transformers()
        own = {n: b for n, b in assets.items() if n.endswith((".py", "generation_config.json"))}
        with _explaining("The saved model"), tempfile.TemporaryDirectory() as folder:
            for name, content in (own | {"config.json": assets["config.json"]}).items():
                Path(folder, Path(name).name).write_bytes(content)
            trust = {"trust_remote_code": trust_remote_code}
            config = transformers.AutoConfig.from_pretrained(folder, **trust)
            with _without_weights():
                net = transformers.AutoModelForCausalLM.from_config(
                    config, dtype=torch.float32, **trust
                )
            net.tie_weights()
            return cls(net, own)

    def assets(self) -> dict[str, bytes]:
        return self.files | {"config.json": self.net.config.to_json_string().encode()}

    def blank(self, *, layers: int, positions: int, dropout: float | None) -> Self:
        """A model like this one, with other sizes and no weights yet."""
        whole = copy.deepcopy(self.net.config)
        config = whole.get_text_config()
        if positions != self.positions:
            config.max_position_embeddings = positions
        for key, value in config.to_dict().items():
            if key.endswith("layer_types") and value and layers < len(value):
                setattr(config, key, value[:layers])
            is_rate = "dropout" in key or key.endswith("pdrop")
            if dropout is not None and is_rate and type(value) in (int, float):
                setattr(config, key, dropout)
        if layers != config.num_hidden_layers:
            config.num_hidden_layers = layers
        with _without_weights():
            net = type(self.net)(whole)
        net.tie_weights()
        return type(self)(net, self.files)

    @property
    def head(self) -> Tensor:
        weight: Tensor = (
            self.net.get_output_embeddings() or self.net.get_input_embeddings()
        ).weight
        return weight

    @property
    def recompute(self) -> bool:
        return self._recompute

    @recompute.setter
    def recompute(self, wanted: bool) -> None:
        if wanted == self._recompute:
            return
        if not self.net.supports_gradient_checkpointing:
            raise BadInput(f"{type(self.net).__name__} cannot recompute. Leave out --recompute.")
        # transformers renamed these methods within version 5.
        word = "activation" if hasattr(self.net, "activation_checkpointing_enable") else "gradient"
        if wanted:
            getattr(self.net, f"{word}_checkpointing_enable")(recompute_options())
        else:
            getattr(self.net, f"{word}_checkpointing_disable")()
        self._recompute = wanted

    def new_cache(self, batch: int, length: int) -> _Past:
        return _Past()

    def forward(self, tokens: Tensor, cache: _Past | None = None) -> Tensor:
        part = self.net.base_model if self.has_plain_head else self.net
        if cache is None:
            output = part(input_ids=tokens, use_cache=False)
        else:
            read = torch.cat([*cache.tokens, tokens], dim=1)
            output = part(input_ids=read, use_cache=True, **cache.memory)
            kept = [key for key in _MEMORIES if key in output]
            cache.memory = {self._memory_argument or key: output[key] for key in kept}
            cache.tokens = [] if cache.memory else [read]
        states: Tensor = output.last_hidden_state if self.has_plain_head else output.logits
        return states[:, -tokens.shape[1] :]

    @property
    def is_llama(self) -> bool:
        return self._is_among(_LLAMAS)

    def _is_among(self, kinds: frozenset[str]) -> bool:
        """A model that brings its own code may be anything, whatever it is called."""
        is_stock = type(self.net).__module__.startswith("transformers.")
        return is_stock and self.net.config.model_type in kinds

    @property
    def packing_limit(self) -> int:
        if not self._is_among(PACKABLE):
            return 0
        return min(getattr(self.config, name, None) or self.positions for name in _REACHES)

    def packed(self, tokens: Tensor, packing: Packing, wanted: Tensor) -> Tensor:
        # It stays in place, since recomputing calls the layers again in the backward pass.
        if self.net.config._attn_implementation != (name := _register_attention()):
            self.net.set_attn_implementation(name)
        inputs = {
            "input_ids": tokens[None],
            "position_ids": packing.positions[None],
            "attention_mask": tokens.new_ones(1, 1, 1, 1, dtype=torch.bool),  # so none is built
            "use_cache": False,
            "packing": packing,
        }
        if not self.has_plain_head:
            logits: Tensor = self.net(**inputs, logits_to_keep=wanted).logits[0]
            return logits
        states: Tensor = self.net.base_model(**inputs).last_hidden_state[0]
        return states.index_select(0, wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden) if self.has_plain_head else hidden


def converted_tokenizer(name: str, folder: Path, *, trust_remote_code: bool) -> dict[str, bytes]:
    """A tokenizer in an older format, such as SentencePiece's, as tokenizer.json and its kin."""
    with _explaining(name), tempfile.TemporaryDirectory() as saved:
        import_transformers().AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=trust_remote_code
        ).save_pretrained(saved)
        return {path.name: path.read_bytes() for path in Path(saved).iterdir() if path.is_file()}


@functools.cache
def _register_attention() -> str:
    """Offer transformers an attention that follows a `packing`, and is its own without one."""
    transformers, name = import_transformers(), "steadyrun"
    plain = transformers.AttentionInterface()["sdpa"]

    def attend(layer: nn.Module, *tensors: Any, packing: Packing | None = None, **how: Any) -> Any:
        if packing is None:
            return plain(layer, *tensors, **how)
        queries, keys, values, _mask = tensors
        mixed = packing.attend(layer, queries, keys, values, how["dropout"], how["scaling"])
        return mixed.transpose(1, 2), None

    masks = transformers.AttentionMaskInterface
    transformers.AttentionInterface.register(name, attend)
    masks.register(name, masks()["sdpa"])
    return name


@torch.no_grad()
def _has_plain_head(net: Any) -> bool:
    """Whether the logits are the body's output times a matrix, with no bias, scale or cap.

    Marked values are put in after the body and after the head, so the weights do not matter.
    """
    head = net.get_output_embeddings()
    if net.base_model is net or not isinstance(head, nn.Linear) or head.bias is not None:
        return False
    hidden, logits = (torch.linspace(-1e3, 1e3, size)[None, None] for size in head.weight.T.shape)
    read = []

    def mark_body(_module: nn.Module, _inputs: Any, output: Any) -> None:
        if getattr(output, "last_hidden_state", logits).shape == hidden.shape:
            output["last_hidden_state"] = hidden.clone()

    def mark_head(_module: nn.Module, inputs: Any, _output: Any) -> Tensor:
        read.append(inputs[0])
        return logits.clone()

    with net.base_model.register_forward_hook(mark_body), head.register_forward_hook(mark_head):
        result = net(input_ids=torch.ones(1, 1, dtype=torch.long), use_cache=False).logits
    return len(read) == 1 and torch.equal(read[0], hidden) and torch.equal(result, logits)


@torch.no_grad()
def _is_causal(net: Any) -> bool:
    first, second = net(input_ids=torch.tensor([[3, 4], [3, 5]]), use_cache=False).logits[:, 0]
    return torch.allclose(first, second, rtol=1e-3, atol=1e-3)


def _without_weights() -> contextlib.AbstractContextManager[None]:
    from transformers.initialization import no_init_weights

    return no_init_weights()


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except BadInput:
        raise
    except Exception as error:  # transformers and safetensors raise plain exceptions
        if "trust_remote_code" in str(error):
            raise BadInput(
                f"{name} comes with code of its own, which would run on this machine. "
                "Read it, and if you trust it add --trust-remote-code."
            ) from None
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise BadInput(
            f"{name} cannot serve as a language model: {cause}. "
            "Give one that transformers' AutoModelForCausalLM loads."
        ) from None
