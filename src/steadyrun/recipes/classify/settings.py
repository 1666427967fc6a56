"""The flags of `train classify`, and of `eval` and `predict` on its models."""

from dataclasses import dataclass
from typing import Literal

from steadyrun.base.settings import setting
from steadyrun.readers.settings import Reading


@dataclass(frozen=True, kw_only=True)
class Columns(Reading):
    """Where the texts and their labels are."""

    text_column: str | None = setting(
        None, "the column of text, or two for pairs; else detected", metavar="COLUMN[,COLUMN]"
    )
    label_column: str | None = setting(
        None, "the column of labels, by name or number; else detected", metavar="COLUMN"
    )
    label_first: bool | None = setting(
        None, "whether plain lines start with a label; else detected"
    )


@dataclass(frozen=True, kw_only=True)
class Train(Columns):
    model: str | None = setting(
        None, "lstm, or a Hugging Face encoder; else lstm", metavar="lstm|NAME|FOLDER"
    )
    width: int | None = setting(None, "size of the LSTM's word embeddings; else 128", least=1)
    hidden: int | None = setting(None, "the LSTM's units per direction; else 64", least=1)
    two_way: bool | None = setting(None, "whether the LSTM also reads backwards; else it does")
    max_words: int = setting(30_000, "most words in the LSTM's vocabulary", least=2)
    dropout: float | None = setting(
        None, "dropout rate; else 0.3 for the LSTM, and an encoder's own", least=0, below=1
    )
    max_tokens: int | None = setting(
        None, "tokens read of each text; else 400, or pieces of 40 with --pretrain", least=3
    )
    pretrain: bool = setting(False, "train the LSTM as a language model, for --init-from")
    adversarial: Literal["none", "random", "at", "vat", "at+vat"] = setting(
        "none", "add a loss at perturbed embeddings"
    )
    norm: float | None = setting(
        None, "L2 norm of each example's perturbation; else set by the model", above=0
    )
    unlabelled: tuple[str, ...] = setting((), "more texts for vat; repeatable", metavar="DATA")


@dataclass(frozen=True, kw_only=True)
class Score(Columns):
    classes: str | None = setting(
        None, "the data's names for the model's classes, in order", metavar="NAME,NAME..."
    )
    max_tokens: int | None = setting(None, "tokens read of each text; else as trained", least=3)


Predict = Score
