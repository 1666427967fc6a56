"""The flags of `train lm`, and of `eval`, `predict` and `export` for it. Imports no torch."""

import math
from dataclasses import dataclass
from typing import Literal

from steadyrun.base.intervals import check_interval
from steadyrun.base.settings import Settings, setting
from steadyrun.errors import BadInput
from steadyrun.models.generation.sampling import BaseDtype, base_dtype_setting
from steadyrun.text.records.settings import RecordReading

DEFAULT_MODEL = "openai-community/gpt2"
SCRATCH = "scratch"
LONGEST_USUAL_CONTEXT = 2048


def parse_shares(items: tuple[str, ...]) -> dict[str, float]:
    shares = {}
    for name, _, weight in (item.partition("=") for item in items):
        try:
            shares[name] = float(weight)
        except ValueError:
            shares[name] = math.nan
        if not 0 < shares[name] < math.inf:
            raise ValueError("expected a corpus and a weight above 0, such as wiki=3")
    return shares


@dataclass(frozen=True, kw_only=True)
class Train(RecordReading):
    # Model
    model: str = setting(
        DEFAULT_MODEL, "a hub name, a folder, a run, or scratch", metavar="NAME|FOLDER|scratch"
    )
    layers: int | None = setting(None, "4 for scratch; fewer cuts a pretrained model", least=1)
    heads: int | None = setting(None, "attention heads of a scratch model; else 4", least=1)
    width: int | None = setting(None, "width of a scratch model; else 128", least=1)
    positions: int | None = setting(None, "the most tokens that the model can see", least=1)
    tokenizer: str | None = setting(
        None, "a model's tokenizer, or char; char for scratch", metavar="NAME|char"
    )
    lora: int | None = setting(None, "train adapters of this rank alone", least=1, metavar="RANK")
    base_dtype: BaseDtype = base_dtype_setting()
    trust_remote_code: bool = setting(False, "run the code that comes with the model")
    lora_alpha: float | None = setting(
        None, "adapters count for this over their rank; else twice the rank", above=0
    )
    lora_targets: tuple[str, ...] = setting(
        (),
        "layers that get adapters, such as q_proj,v_proj; else every matrix in the blocks",
        metavar="NAME,...",
    )

    # Training
    context: int | None = setting(
        None, "tokens in a training window; for records, else enough for the longest", least=1
    )
    recut: bool | None = setting(
        None,
        "slide each window at random, for new cuts each epoch; on unless --epochs is 1 or less",
    )
    share: tuple[str, ...] = setting(
        (),
        "weight of a corpus given as NAME=PATH; repeatable; else their sizes",
        check=parse_shares,
        metavar="NAME=WEIGHT",
    )
    dropout: float | None = setting(None, "dropout rate", least=0, below=1)
    noise: float = setting(0.0, "chance that an input token is replaced at random", least=0, most=1)
    recompute: bool = setting(False, "save memory by running each block again for its gradient")
    beta: float | None = setting(
        None, "how closely preference pairs hold the model to its start; else 0.1", above=0
    )

    # Samples
    sample_every: int | str | None = setting(
        None, "how often to sample; else set by the sizes", check=check_interval, metavar="INTERVAL"
    )
    sample_prompt: str = setting("", "the text that samples continue, or answer in a run on chats")
    sample_tokens: int | None = setting(None, "tokens in a sample; else set by the sizes", least=1)
    samples: int = setting(1, "how many samples each time", least=1, most=1024)

    @property
    def adapted_layers(self) -> list[str]:
        names = {name.strip() for item in self.lora_targets for name in item.split(",")}
        return sorted(names - {"", "all-linear"})


@dataclass(frozen=True, kw_only=True)
class Score(RecordReading):
    context: int | None = setting(
        None,
        f"tokens in a window; else the model's positions, for text up to {LONGEST_USUAL_CONTEXT}",
        least=1,
    )
    generate: bool = setting(False, "of records: also generate the answers, for their exact match")
    tokens: int | None = setting(
        None, "with --generate: most tokens in an answer; else enough for the wanted one", least=1
    )
    stride: int | None = setting(
        None, "tokens between windows, so that each sees more; else the context", least=1
    )
    last_word: bool = setting(False, "score only the last word of each passage, as LAMBADA does")
    base_dtype: BaseDtype = base_dtype_setting()
    quantize: Literal["int8"] | None = setting(None, "score the weights that generate would use")
    trust_remote_code: bool = setting(False, "run the code that comes with the model")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.last_word and self.stride:
            raise BadInput("--last-word gives each passage one window. Leave out --stride.")
        if self.quantize and self.base_dtype not in ("auto", "fp32"):
            raise BadInput("--quantize int8 starts from fp32. Leave out --base-dtype.")
        if self.tokens and not self.generate:
            raise BadInput("--tokens goes with --generate. Add it.")


@dataclass(frozen=True, kw_only=True)
class Predict(RecordReading):
    tokens: int = setting(256, "most tokens in an answer", least=1)
    base_dtype: BaseDtype = base_dtype_setting()
    trust_remote_code: bool = setting(False, "run the code that comes with the model")


@dataclass(frozen=True, kw_only=True)
class Export(Settings):
    adapter: bool = setting(False, "of a LoRA run: the adapter alone")
    base_dtype: BaseDtype = base_dtype_setting()
    trust_remote_code: bool = setting(False, "run the code that comes with the model")
