"""Records to tokens. The text is tokenised whole, so no token is split where an answer begins."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from steadyrun.errors import BadInput
from steadyrun.text.records.layout import ChatLayout
from steadyrun.text.records.record import Chat, Completion, Record, RecordAccount
from steadyrun.text.tokenizer import Tokenizer, shared_length, with_start

Tokens = npt.NDArray[np.int64]


class Marked(NamedTuple):
    """One sequence, and which of its tokens are trained on."""

    ids: Tokens
    trained: npt.NDArray[np.bool_]

    @property
    def last_answer(self) -> slice:
        edges = np.flatnonzero(np.diff(self.trained, prepend=False, append=False))
        return slice(int(edges[-2]), int(edges[-1]))


@dataclass(frozen=True)
class Question:
    """A record without its last answer."""

    ids: list[int]
    text: str  # the last turn, or the prompt
    wanted: str | None


def encode(record: Record, layout: ChatLayout, account: RecordAccount) -> list[Marked]:
    """The sequences of a record, or none if it has nothing to train on."""
    where = record.where
    if not record.is_wanted:
        account.remark(where, "left out, since the answer is labelled false.")
        return []
    versions = [_version(where, version, layout, account) for version in record.versions]
    if not all(versions):
        account.remark(where, "left out, with no answer to train on.")
        return []
    if len(versions) == 2:
        if any(len(version) > 1 for version in versions):
            raise BadInput(
                f"{where}: the template cannot show this pair's several answers in one text. "
                "Keep one answer in 'chosen' and one in 'rejected'."
            )
        if np.array_equal(versions[0][0].ids, versions[1][0].ids):
            account.remark(where, "left out, since 'chosen' and 'rejected' are the same.")
            return []
    return [sequence for version in versions for sequence in version]


def question(
    where: str, asked: Chat | Completion, layout: ChatLayout, account: RecordAccount
) -> Question:
    tokenizer = layout.tokenizer
    if isinstance(asked, Completion):
        ids = with_start(tokenizer, tokenizer.encode(asked.prompt))
        if asked.prompt.endswith(" "):
            # In training, that space belongs to the answer's first token.
            joined = with_start(tokenizer, tokenizer.encode(asked.prompt + "a"))
            ids = ids[: shared_length(np.array(ids), np.array(joined))] or ids
        return Question(ids, asked.prompt, asked.answer.strip() or None)
    turns, wanted = list(asked.turns), None
    if turns and turns[-1].role == "assistant":
        wanted = turns.pop().message["content"].strip() or None
    if not turns:
        return Question([], "", wanted)
    prompt = layout.prompt(where, replace(asked, turns=tuple(turns)), account)
    return Question(tokenizer.encode(prompt), turns[-1].message["content"], wanted)


def _version(
    where: str, version: Chat | Completion, layout: ChatLayout, account: RecordAccount
) -> list[Marked]:
    tokenizer = layout.tokenizer
    if isinstance(version, Chat):
        passages = layout.passages(where, version, account)
        sequences = [_marked(tokenizer, each.text, each.answers) for each in passages]
    elif version.answer.strip():
        text = version.prompt + version.answer
        marked = _marked(tokenizer, text, [(len(version.prompt), len(text))])
        sequences = [_enclosed(tokenizer, marked)]
    else:
        return []
    for sequence in sequences:
        sequence.trained[:1] = False  # it follows nothing
    return [sequence for sequence in sequences if sequence.trained.any()]


def _marked(tokenizer: Tokenizer, text: str, answers: list[tuple[int, int]]) -> Marked:
    """A token that spans the start of an answer belongs to the answer."""
    ids = tokenizer.encode_array(text).astype(np.int64)
    trained = np.zeros(len(ids), bool)
    for span in answers:
        heads = (ids if end == len(text) else tokenizer.encode_array(text[:end]) for end in span)
        trained[slice(*(shared_length(ids, head) for head in heads))] = True
    return Marked(ids, trained)


def _enclosed(tokenizer: Tokenizer, text: Marked) -> Marked:
    """With the tokenizer's first and last token, unless the text has them."""
    ids = with_start(tokenizer, text.ids.tolist())
    is_closed = tokenizer.end_id is None or (ids and ids[-1] in tokenizer.stop_ids)
    end = [] if is_closed else [tokenizer.end_id]
    trained = [False] * (len(ids) - len(text.ids)) + text.trained.tolist() + [True] * len(end)
    return Marked(np.array(ids + end, np.int64), np.array(trained, bool))
