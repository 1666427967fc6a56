"""The flags of `train ctr`, and of `eval` and `predict` on its models."""

from dataclasses import dataclass
from typing import Literal

from steadyrun.base.settings import setting
from steadyrun.readers.settings import Layout


@dataclass(frozen=True, kw_only=True)
class Format(Layout):
    """How the files are written. What is left open is detected."""

    decimal: Literal["point", "comma"] | None = setting(
        None, "the decimal mark, for numbers such as 1,5 or 1,000; the other groups digits"
    )


@dataclass(frozen=True, kw_only=True)
class Train(Format):
    model: Literal["wdl", "deepfm", "dlrm"] | None = setting(
        None, "Wide & Deep, DeepFM or DLRM; else wdl"
    )
    buckets: int | None = setting(
        None, "hash rows per column; else set by the number of rows", least=1, most=2**32
    )
    width: int | None = setting(None, "numbers in each embedding; else 16", least=2)
    hidden: int | None = setting(None, "units in the first of two hidden layers; else 128", least=2)
    dropout: float | None = setting(
        None, "dropout of the hidden layers; else 0.1", least=0, below=1
    )
    table_lr_factor: float = setting(16.0, "the embeddings' rate, as a multiple of --lr", above=0)

    label_column: str | None = setting(None, "the column to predict", metavar="COLUMN")
    positive: str | None = setting(
        None, "the label that means a click; else 1, true or yes", metavar="LABEL"
    )
    numbers: tuple[str, ...] = setting((), "columns to read as numbers", metavar="COLUMN,...")
    categories: tuple[str, ...] = setting((), "columns to read as categories", metavar="COLUMN,...")
    ignore: tuple[str, ...] = setting((), "columns not to read", metavar="COLUMN,...")


@dataclass(frozen=True, kw_only=True)
class Score(Format):
    pass


@dataclass(frozen=True, kw_only=True)
class Predict(Format):
    id_column: str | None = setting(
        None, "a column to copy into the predictions; else id, if there is one", metavar="COLUMN"
    )
