"""Documents to tokens, on all cores, holding only a few pieces at a time."""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from steadyrun.errors import BadInput
from steadyrun.readers import Document
from steadyrun.text import cutting
from steadyrun.text.cutting import Cut
from steadyrun.text.token_file import Stretch
from steadyrun.text.tokenizer import Ids, Tokenizer
from steadyrun.text.vocabulary import END_OF_TEXT

_PIECE_OVERHEAD = 64  # what a piece weighs beyond its text, in characters


class _Piece(NamedTuple):
    content: Cut | Ids
    trained: bool
    start: tuple[int, ...]  # the ids that go before it, unless it begins with them
    is_last: bool  # of its document


def tokenise(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[Stretch]:
    """The documents in order. If there are several, each ends with the end-of-text id.

    Each begins with the beginning-of-text id, if the tokenizer adds one.
    """
    documents = iter(documents)
    first = list(itertools.islice(documents, 2))
    joint = [tokenizer.end_id] if tokenizer.end_id is not None else tokenizer.encode("\n")
    closing = np.array(joint if len(first) > 1 else [], np.uint32)
    # Where one token both ends a text and begins one, a single copy parts two documents.
    later = () if list(tokenizer.start_ids) == joint else tokenizer.start_ids
    starts = itertools.chain([tokenizer.start_ids], itertools.repeat(later))
    opened = zip(itertools.chain(first, documents), starts, strict=False)
    pieces = (piece for each, start in opened for piece in _pieces(each, tokenizer, start))
    workers = cores()
    with ThreadPoolExecutor(workers, "tokenise") as pool:
        waiting: deque[Future[Stretch]] = deque()
        for job in _jobs(pieces):
            waiting.append(pool.submit(_encode, job, tokenizer, closing))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def characters_of(documents: Iterable[Document]) -> tuple[set[str], bool]:
    """Every character, and whether there are several documents, apart or parted by the marker."""
    seen: set[str] = set()
    has_several = False
    for count, document in enumerate(documents):
        before = ""
        for part in document.parts:
            if not isinstance(part.content, str):
                raise BadInput(
                    f"{document.where} holds token ids, not characters. "
                    "Name the tokenizer that made them, such as --tokenizer gpt2."
                )
            seen.update(part.content)
            text = before + part.content
            has_several = has_several or count > 0 or END_OF_TEXT in text
            before = text[-len(END_OF_TEXT) :]
    return seen, has_several


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _pieces(document: Document, tokenizer: Tokenizer, start: tuple[int, ...]) -> Iterator[_Piece]:
    held = None
    runs = itertools.groupby(document.parts, lambda p: (p.trained, isinstance(p.content, str)))
    for (trained, is_text), parts in runs:
        contents: Iterable[Cut | Ids] = (
            cutting.cut((str(part.content) for part in parts), tokenizer)
            if is_text
            else (_checked(np.asarray(part.content), document.where, tokenizer) for part in parts)
        )
        for content in contents:
            if held:
                yield _Piece(*held, is_last=False)
            held, start = (content, trained, start), ()
    if held:
        yield _Piece(*held, is_last=True)


def _checked(ids: Ids, where: str, tokenizer: Tokenizer) -> Ids:
    if (largest := ids.max(initial=0)) >= tokenizer.vocab_size:
        raise BadInput(
            f"{where} holds the token id {largest:,}, but the tokenizer has only "
            f"{tokenizer.vocab_size:,}. Use the model or --tokenizer that the file was made for."
        )
    return ids.astype(np.uint32)


def _jobs(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    """Short documents go to a thread together."""
    job, size = [], 0
    for piece in pieces:
        job.append(piece)
        content = piece.content
        size += _PIECE_OVERHEAD + len(content.text if isinstance(content, Cut) else content)
        if size >= cutting.PIECE // 2:
            yield job
            job, size = [], 0
    if job:
        yield job


def _encode(job: list[_Piece], tokenizer: Tokenizer, closing: Ids) -> Stretch:
    arrays, ends, prompts, stop = [], [], list[int](), 0
    for content, trained, opening, is_last in job:
        ids = content.encode(tokenizer) if isinstance(content, Cut) else content
        if tuple(ids[: len(opening)]) != opening:
            ids = np.concatenate([np.array(opening, np.uint32), ids])
        arrays.append(ids)
        start, stop = stop, stop + len(ids)
        if is_last:
            if len(closing) and not (len(ids) and ids[-1] == closing[-1]):
                arrays.append(closing)
                stop += len(closing)
            ends.append(stop)
        if not trained:
            prompts += start, stop
    return Stretch(np.concatenate(arrays), ends, prompts)
