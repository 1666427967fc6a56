"""The flags of `train qa`, and of `eval` and `predict` on its models."""

from dataclasses import dataclass

from steadyrun.base.settings import Settings, setting
from steadyrun.readers import Reading


@dataclass(frozen=True, kw_only=True)
class Columns(Reading):
    """How to read a table with a row for each question. SQuAD's JSON needs none of this."""

    text_column: str | None = setting(None, "the column of passages", metavar="COLUMN")
    question_column: str | None = setting(None, "the column of questions", metavar="COLUMN")
    answer_column: str | None = setting(None, "the column of answers", metavar="COLUMN")


@dataclass(frozen=True, kw_only=True)
class Spans(Settings):
    """How to look for an answer. A trained model remembers these."""

    window: int | None = setting(None, "tokens per window, with the question; else 384", least=16)
    overlap: int | None = setting(
        None, "tokens that neighbouring windows share; else a third of a window", least=0
    )
    answer_tokens: int | None = setting(None, "tokens in the longest answer; else 30", least=1)
    abstain: bool | None = setting(
        None, "allow an empty answer; else only if some training questions had no answer"
    )


@dataclass(frozen=True, kw_only=True)
class Train(Spans, Columns):
    model: str = setting(
        "distilbert/distilbert-base-uncased", "a Hugging Face encoder", metavar="NAME|FOLDER"
    )
    dropout: float | None = setting(None, "dropout rate; else the model's own", least=0, below=1)


@dataclass(frozen=True, kw_only=True)
class Score(Spans, Columns):
    pass


Predict = Score
