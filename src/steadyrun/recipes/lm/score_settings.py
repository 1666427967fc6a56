"""The flags of `eval` and `predict` for a language model. Imports no torch."""

from dataclasses import dataclass
from typing import Literal

from steadyrun.base.settings import setting
from steadyrun.models.generation.sampling import BaseDtype, base_dtype_setting
from steadyrun.text.records.settings import RecordReading

LONGEST_USUAL_CONTEXT = 2048


@dataclass(frozen=True, kw_only=True)
class Score(RecordReading):
    context: int | None = setting(
        None,
        f"tokens in a window; else the model's positions, up to {LONGEST_USUAL_CONTEXT}",
        least=1,
    )
    generate: bool = setting(False, "of records: also generate the answers, for their exact match")
    tokens: int | None = setting(
        None, "most tokens in a generated answer; else enough for the wanted one", least=1
    )
    stride: int | None = setting(
        None, "tokens between windows, so that each sees more; else the context", least=1
    )
    last_word: bool = setting(False, "score only the last word of each passage, as LAMBADA does")
    base_dtype: BaseDtype = base_dtype_setting()
    quantize: Literal["int8"] | None = setting(None, "score the weights that generate would use")
    trust_remote_code: bool = setting(False, "run the code that comes with the model")


@dataclass(frozen=True, kw_only=True)
class Predict(RecordReading):
    tokens: int = setting(256, "most tokens in an answer", least=1)
    base_dtype: BaseDtype = base_dtype_setting()
    trust_remote_code: bool = setting(False, "run the code that comes with the model")
