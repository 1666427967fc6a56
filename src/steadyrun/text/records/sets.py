"""Tokenised records as a dataset, in which each record is one example."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import xxhash

from steadyrun import readers
from steadyrun.base import console, files
from steadyrun.text import holdout
from steadyrun.text.holdout import Text
from steadyrun.text.records.encoding import Marked
from steadyrun.text.records.record import RecordAccount
from steadyrun.text.records.template import is_plain
from steadyrun.text.source import counted
from steadyrun.text.token_file import Offsets, TokenFile
from steadyrun.text.tokenizer import Tokenizer, opening_length, shared_length

_USUAL_FRACTION = 0.05
_USUAL_MOST = 1000  # records; more would only be lost to training
_SAMPLED = 32  # records in which a common opening is sought


class Example(NamedTuple):
    number: int  # in its set
    sequences: list[Marked]  # of a pair: the chosen, and then the rejected


@dataclass(frozen=True, eq=False)
class Records:
    label: str
    file: TokenFile
    starts: Offsets  # of every sequence in the file
    stops: Offsets
    firsts: Offsets  # for every record in the file, its first sequence; and then their number
    members: Offsets  # the records of this set
    context: int | None = None  # longer sequences are cut
    kept: int = 0  # the tokens at the start of a sequence that no cut takes

    @classmethod
    def of(cls, label: str, file: TokenFile) -> Self:
        starts, stops = np.append(0, file.ends[:-1]), np.array(file.ends)
        is_real = starts < stops
        opens = np.append(True, is_real[:-1])[is_real]
        firsts = np.append(np.flatnonzero(opens), len(opens))
        return cls(label, file, starts[is_real], stops[is_real], firsts, np.arange(len(firsts) - 1))

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> Example:
        sequences = self.whole(index)
        if self.context and any(len(each.ids) > self.context for each in sequences):
            shifts = [_shift(each, self.context, self.kept) for each in sequences]
            if self.is_pairs:  # both answers must follow the same prompt
                room = min(int(each.trained.argmax()) for each in sequences) - max(self.kept, 1)
                shifts = [max(min(max(shifts), room), 0)] * 2
            cuts = zip(sequences, shifts, strict=True)
            sequences = [_cut(each, shift, self.context, self.kept) for each, shift in cuts]
        return Example(index, sequences)

    def whole(self, index: int) -> list[Marked]:
        """The sequences of a record, uncut."""
        record = self.members[index]
        own = slice(self.firsts[record], self.firsts[record + 1])
        return [
            Marked(self.file.ids[start:stop].astype(np.int64), self.file.trained(start, stop))
            for start, stop in zip(self.starts[own], self.stops[own], strict=True)
        ]

    @cached_property
    def fingerprint(self) -> str:
        return files.checksum(self.file.fingerprint.encode() + self.members.astype("<i8").tobytes())

    @property
    def kinds(self) -> list[str]:
        return list(self.file.notes.get("kinds", ["record"]))

    @property
    def is_pairs(self) -> bool:
        return self.kinds[0].startswith("pair")

    @property
    def template(self) -> str | None:
        """The source of the template that laid the records out, if any is a chat."""
        return self.file.notes.get("template")

    @property
    def account(self) -> RecordAccount:
        return RecordAccount(self.file.notes.get("unused", []), self.file.notes.get("remarks", {}))

    @cached_property
    def lengths(self) -> Offsets:
        """The context that each record needs: that of its longest sequence, to its last answer."""
        prompts, stops = self.file.prompts, self.stops
        if len(prompts):
            after = prompts.searchsorted(stops - 1, "right")
            stops = np.where(after % 2, prompts[after - 1], stops)
        lengths: Offsets = np.maximum.reduceat(stops - self.starts, self.firsts[:-1])[self.members]
        return lengths

    @property
    def too_long(self) -> int:
        return int((self.lengths > self.context).sum()) if self.context else 0

    def cut(self, context: int, tokenizer: Tokenizer) -> Self:
        kept = opening_length(tokenizer, self.whole(0)[0].ids.tolist())
        return replace(self, context=context, kept=kept if context > kept + 1 else 0)

    def warn(self) -> None:
        """Name whatever was left out, changed or cut."""
        for line in self.account.lines(self.label):
            console.warn(line)
        if count := self.too_long:
            console.warn(
                f"{self.label}: {count:,} of {counted(len(self), 'record')} cut to the context of "
                f"{self.context:,} tokens; the longest has {self.lengths.max():,}. They lose their "
                "end, or the start of a prompt that leaves no room. --context sets the length."
            )

    def fitting(self, tokens: int) -> int:
        """How many of the longer records make up about `tokens`."""
        return max(1, int(tokens / np.quantile(self.costs(shares_opening=False), 0.9)))

    def costs(self, shares_opening: bool) -> Offsets:
        """About how many tokens each record adds to a batch."""
        lengths = np.minimum(self.lengths, self.context or self.lengths)
        if shares_opening:
            sample = range(0, len(self), len(self) // _SAMPLED + 1)
            first, *others = (self.whole(index)[0].ids for index in sample)
            lengths = lengths - min((shared_length(first, ids) for ids in others), default=0)
        costs: Offsets = lengths.clip(min=1) * np.diff(self.firsts)[self.members].clip(max=2)
        return costs

    @property
    def text(self) -> Text:
        """The records end to end, in the file's order."""
        members = np.sort(self.members)
        firsts, lasts = self.firsts[members], self.firsts[members + 1] - 1
        starts, stops = self.starts[firsts], self.stops[lasts]
        is_apart = starts[1:] != stops[:-1]
        return Text(self.file, starts[np.append(True, is_apart)], stops[np.append(is_apart, True)])

    def describe(self) -> str:
        """What was read, in a line."""
        read = readers.Account.from_notes(self.file.notes)
        kind = "preference pair" if self.is_pairs else "record"
        shape = "prompts with completions"
        if self.template:
            layout = "plain layout" if is_plain(self.template) else "chat template"
            shape = f"chats in the {layout}"
        trained = len(self.file) - int((self.file.prompts[1::2] - self.file.prompts[::2]).sum())
        tokens = f"{counted(len(self.file), 'token')}, {trained:,} of them in answers"
        return read.describe(self.label, f"{counted(len(self), kind)}, as {shape}; {tokens}")

    def split(self, fraction: float | None, *, by_place: bool = False) -> tuple[Self, Self | None]:
        """What is trained on, and what is held out. Neither the seed nor the order plays a part.

        `by_place` holds out the records that a corpus of text would, as runs of version 0.1 did.
        """
        count = len(self)
        if by_place:
            text = holdout.split(self.file, fraction).held
            held = np.flatnonzero(
                np.isin(self.starts[self.firsts[:-1]], text.starts if text else [])
            )
        else:
            usual = min(round(_USUAL_FRACTION * count), _USUAL_MOST)
            wanted = usual if fraction is None else max(round(fraction * count), fraction > 0)
            held = self._by_content()[: min(wanted, count - 1)] if wanted else self.members[:0]
        if not len(held):
            return self, None
        return replace(self, members=np.delete(self.members, held)), replace(self, members=held)

    def shuffled(self) -> Self:
        """In an order that follows from the records themselves, and not from their places."""
        return replace(self, members=self.members[self._by_content()])

    def _by_content(self) -> Offsets:
        starts, stops = self.starts[self.firsts[:-1]], self.stops[self.firsts[1:] - 1]
        seen, keys, ids = Counter[int](), np.empty(len(self), np.uint64), self.file.ids
        for index, record in enumerate(self.members):
            content = xxhash.xxh3_64_intdigest(ids[starts[record] : stops[record]].data)
            seen[content] += 1  # copies of a record must not all go the same way
            keys[index] = xxhash.xxh3_64_intdigest(content.to_bytes(8), seen[content])
        return np.argsort(keys, kind="stable")


def stored(file: TokenFile) -> Iterator[list[Marked]]:
    records = Records.of("", file)
    return map(records.whole, range(len(records)))


def _shift(sequence: Marked, context: int, kept: int) -> int:
    """How much of a prompt's start must go, for half the context to be left to the answer."""
    first, stop = int(sequence.trained.argmax()), sequence.last_answer.stop
    needed = first + min(stop - first, max(context // 2, 1)) - context
    return max(min(needed, first - max(kept, 1)), 0)


def _cut(sequence: Marked, shift: int, context: int, kept: int) -> Marked:
    places = np.delete(np.arange(len(sequence.ids)), slice(kept, kept + shift))[:context]
    return Marked(sequence.ids[places], sequence.trained[places])
