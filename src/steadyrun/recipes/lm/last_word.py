"""LAMBADA's task: predict the text after the last space of a passage."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from steadyrun import readers
from steadyrun.errors import BadInput
from steadyrun.models.causal import LanguageModel
from steadyrun.models.kernels.loss import IGNORED
from steadyrun.recipes.lm.prediction import predict
from steadyrun.recipes.lm.settings import Score
from steadyrun.recipes.lm.windows import Batch, Example
from steadyrun.text.tokenizer import Tokenizer, last_tokens, with_start


def read_passages(files: Iterable[Path], settings: Score) -> Iterator[tuple[str, str]]:
    """Where each passage is, and its text: the lines of plain text, or the records of a table."""
    for path in files:
        if readers.kind(path) == "text":
            lines = readers.read_lines(path, settings.encoding)
            yield from ((f"{path}:{number}", line) for number, line in lines if line.strip())
            continue
        table = readers.open_table(path, settings, [settings.text_column])
        column = table.text_column(settings.text_column)
        for row in table:
            if (text := readers.as_text(row.where, column, row.cells[column])).strip():
                yield row.where, text


def last_word_window(
    where: str, text: str, tokenizer: Tokenizer, context: int
) -> tuple[Example, int]:
    """The window that ends with the passage's last word, and the number of bytes in that word.

    As in lm-evaluation-harness, the word owns the space before it, and its tokens are those that
    the whole passage has beyond the rest.
    """
    text = text.rstrip()
    rest = text.rpartition(" ")[0].rstrip()
    before = tokenizer.encode(rest)
    word = tokenizer.encode(text)[len(before) :]
    if not (before and word):
        raise BadInput(f"{where}: --last-word needs a passage of two words or more. Remove it.")
    if len(word) > context:
        raise BadInput(f"{where}: the last word has {len(word)} tokens. Use a longer --context.")
    tokens = np.array(last_tokens(tokenizer, with_start(tokenizer, before + word), context + 1))
    targets = tokens[1:].copy()
    targets[: -len(word)] = IGNORED
    return (tokens[:-1], targets), len(text[len(rest) :].encode(errors="replace"))


def last_word_loss(model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
    """Means over passages, so that the perplexity is that of a word."""
    nats, right = predict(model, batch)
    return {"loss": nats.mean(), "accuracy": right.float().mean()}
