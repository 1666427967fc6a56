"""What a run settled about its data at the first start, and keeps among its assets."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Self

from steadyrun.base.files import expanded
from steadyrun.text.records.layout import ChatLayout
from steadyrun.text.tokenizer import Tokenizer

ASSET = "reading.json"
CORPUS = "corpus.json"  # names the training text, so that it can be found again


@dataclass(frozen=True)
class Decisions:
    has_begun: bool = False
    is_released: bool = False  # version 0.1 began it, with the plain layout and its own hold-out
    date: str | None = None  # for a template that writes today's date
    only_completions: bool = False  # it has records, and none of them is a chat

    @classmethod
    def read(cls, assets: Mapping[str, bytes]) -> Self:
        if ASSET in assets:
            return cls(**json.loads(assets[ASSET]))
        return cls(has_begun=CORPUS in assets, is_released=CORPUS in assets)

    @property
    def asset(self) -> dict[str, bytes]:
        return {ASSET: json.dumps(asdict(self) | {"has_begun": True}).encode()}

    def layout(self, wanted: str, tokenizer: Tokenizer) -> ChatLayout:
        """A run keeps its template with its tokenizer, so the file that it came from may go."""
        if self.is_released and wanted == "auto":
            wanted = "plain"
        elif self.has_begun and wanted != "plain" and not expanded(wanted).exists():
            wanted = "auto"
        return ChatLayout.choose(wanted, tokenizer, self.date)
