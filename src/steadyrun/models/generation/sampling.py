"""The settings of generation. Imports no torch."""

from dataclasses import dataclass
from typing import Any, Literal

from steadyrun.base.settings import Settings, setting
from steadyrun.errors import BadInput

DEFAULT_TOKENS = 200
DEFAULT_TOP_K = 40

BaseDtype = Literal["auto", "fp32", "bf16", "nf4"]


def base_dtype_setting() -> Any:
    return setting("auto", "type in which a frozen base is held; auto is that of its files or run")


def _not_empty(texts: tuple[str, ...]) -> None:
    if "" in texts:
        raise ValueError("expected text that is not empty")


@dataclass(frozen=True, kw_only=True)
class Sampling(Settings):
    """What to generate, and how each token is chosen."""

    prompt_file: str | None = setting(
        None, "read the prompt from this file, and again at each reset", metavar="FILE"
    )
    tokens: int | None = setting(
        None,
        f"most tokens in a sample (default: {DEFAULT_TOKENS}, or no limit if endless)",
        least=0,
    )
    samples: int = setting(1, "how many samples, made as one batch", least=1, most=1024)
    temperature: float = setting(0.8, "higher is bolder; 0 is greedy", least=0)
    top_k: int | None = setting(
        None,
        f"draw from the N likeliest tokens; 0 for all (default: {DEFAULT_TOP_K} unless --top-p)",
        least=0,
    )
    top_p: float | None = setting(
        None, "draw from the likeliest tokens that make up this probability", above=0, most=1
    )
    repetition_penalty: float = setting(
        1.0, "above 1, tokens that are in the window get rarer", least=0.001, most=1000
    )
    seed: int | None = setting(None, "the same seed gives the same text")
    stop: tuple[str, ...] = setting((), "end before this text; repeatable", check=_not_empty)
    ignore_end: bool = setting(False, "go on past the end-of-text token")
    window: int | None = setting(
        None, "most tokens that the model sees (default: its positions)", least=1
    )
    endless: bool = setting(False, "go on until stopped; the end of a text is a reset")
    reset_on: tuple[str, ...] = setting(
        (), "return to the prompt after this text; repeatable", check=_not_empty
    )
    reset_after: int | None = setting(None, "return to the prompt after N tokens", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.samples > 1 and (self.endless or self.reset_on):
            raise BadInput("--endless and --reset-on make one sample. Leave out --samples.")

    @property
    def limit(self) -> int | None:
        return DEFAULT_TOKENS if self.tokens is None and not self.endless else self.tokens

    @property
    def candidates(self) -> int:
        """How many of the likeliest tokens may be drawn; 0 for all."""
        return (0 if self.top_p else DEFAULT_TOP_K) if self.top_k is None else self.top_k


@dataclass(frozen=True, kw_only=True)
class Engine(Settings):
    """Which weights generate, and where."""

    weights: Literal["best", "latest", "ema"] | None = setting(
        None, "of a run; else its best, else latest"
    )
    step: int | None = setting(None, "use a run's checkpoint of this step", least=0)
    device: str = setting("auto", "auto, cpu, cuda, cuda:N, mps or xla")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "type of the weights; auto is bf16 on a GPU that has it, else fp32"
    )
    base_dtype: BaseDtype = base_dtype_setting()
    quantize: Literal["int8"] | None = setting(None, "smaller and faster weights, on the CPU")
    trust_remote_code: bool = setting(False, "run the code that comes with a model")

    def __post_init__(self) -> None:
        super().__post_init__()
        on_cpu = self.device in ("auto", "cpu") and self.precision in ("auto", "fp32")
        if self.quantize and not on_cpu:
            raise BadInput("--quantize int8 runs on the CPU. Leave out --device and --precision.")
        if self.quantize and self.base_dtype not in ("auto", "fp32"):
            raise BadInput("--quantize int8 starts from fp32. Leave out --base-dtype.")
