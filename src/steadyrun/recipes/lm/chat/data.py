"""A run's data and the tokenizer that reads it, before any weights. Imports no torch."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import steadyrun as sr
from steadyrun.errors import BadInput
from steadyrun.models import hub
from steadyrun.readers import kind, open_table
from steadyrun.recipes.job import Target
from steadyrun.recipes.lm.settings import DEFAULT_MODEL, SCRATCH, Train
from steadyrun.text.corpus import Sources
from steadyrun.text.records.decisions import Decisions
from steadyrun.text.records.layout import ChatLayout
from steadyrun.text.records.sets import Records
from steadyrun.text.records.source import RecordSource, covering
from steadyrun.text.source import CHAR, Source
from steadyrun.text.tokenizer import TOKENIZER_FILES, Tokenizer, tokenizer_from_files
from steadyrun.text.vocabulary import Vocabulary

_ROUND = 64  # tokens; a default context is a multiple of this


@dataclass(frozen=True)
class Preview:
    """What a model's small files say. It has no tokenizer if only loading the model finds one."""

    tokenizer: Tokenizer | None
    config: Mapping[str, Any]

    @classmethod
    def of(cls, name: str, assets: Mapping[str, bytes]) -> Self:
        files, config, tokenizer = dict(assets), None, None
        # What is wrong with a model is explained when it is loaded.
        with contextlib.suppress(BadInput, OSError, ValueError):
            if not files and Target(name).is_run:
                files = sr.read_assets(name)
            elif not files and name != SCRATCH:
                folder, _ = hub.fetch(name, (*TOKENIZER_FILES, "config.json"))
                paths = (folder / file for file in (*TOKENIZER_FILES, "config.json"))
                files = {path.name: path.read_bytes() for path in paths if path.is_file()}
            config = json.loads(files.get("config.json", b"{}"))
            tokenizer = tokenizer_from_files(files)
        return cls(tokenizer, config if isinstance(config, dict) else {})

    @property
    def positions(self) -> int | None:
        config = self.config.get("text_config") or self.config
        positions = config.get("n_positions", config.get("max_position_embeddings"))
        return positions if isinstance(positions, int) and positions > 0 else None

    @property
    def has_dropout(self) -> bool:
        rates = (rate for key, rate in self.config.items() if key.endswith(("dropout", "pdrop")))
        return any(isinstance(rate, float) and rate > 0 for rate in rates)


@dataclass(frozen=True)
class Data:
    sources: Sources
    of_records: dict[Source, RecordSource]  # those of the sources that hold records
    settings: Train
    assets: Mapping[str, bytes]  # of an earlier start

    @classmethod
    def open(cls, sources: Sources, settings: Train, assets: Mapping[str, bytes]) -> Self:
        opened = {source: RecordSource.of(source, settings) for source in sources.all}
        of_records = {source: records for source, records in opened.items() if records}
        if settings.names_columns and not of_records:
            raise BadInput(
                "The data is not a table. Leave out --prompt-column and --answer-column."
            )
        return cls(sources, of_records, settings, assets)

    @property
    def decisions(self) -> Decisions:
        return Decisions.read(self.assets)

    def tokenizer_name(self) -> str | None:
        """None leaves the choice to the model, or to the assets of an earlier start."""
        name, assets, sources = self.settings.tokenizer, self.assets, self.sources.all
        if assets and (name is None or (name == CHAR and Vocabulary.read(assets).is_characters)):
            return None
        if name is None and self.settings.model == SCRATCH:
            made_by = [file.notes.get("tokenizer") for each in sources for file in each.encoded]
            has_ids = any(kind(path) == "tokens" for each in sources for path in each.files)
            return made_by[0] if made_by else DEFAULT_MODEL if has_ids else CHAR
        return name

    def characters(self) -> Tokenizer:
        texts = [source for source in self.sources.all if source not in self.of_records]
        return covering(texts, list(self.of_records.values()), self.settings.chat_template)

    def layout(self, tokenizer: Tokenizer) -> ChatLayout:
        return self.decisions.layout(self.settings.chat_template, tokenizer)

    def records(self, layout: ChatLayout, positions: int | None) -> dict[Source, Records]:
        """Every source of records, tokenised and checked. `positions` are the model's."""
        limit = self.settings.context or self.settings.positions or positions
        records = {source: each.records(layout, limit) for source, each in self.of_records.items()}
        pairs = [source for source, each in records.items() if each.is_pairs]
        others = [source for source in self.sources.train.values() if source not in pairs]
        if pairs and others and len(others) < len(self.sources.train):
            raise BadInput(
                f"{pairs[0].label} holds preference pairs, and {others[0].label} does not. "
                "They train in different ways, so train on one, and then on the other with "
                "--model set to the first run."
            )
        return records

    def decided(
        self, layout: ChatLayout | None, records: Mapping[Source, Records]
    ) -> dict[str, bytes]:
        """The assets that say how the data was read."""
        if not (layout and any(each.template for each in records.values())):
            return replace(self.decisions, only_completions=bool(records)).asset
        date = layout.date if "strftime_now" in layout.template.source else None
        return replace(self.decisions, date=date, only_completions=False).asset | layout.files()


def fitting_context(records: Mapping[Source, Records], positions: int | None) -> int:
    """A context that cuts no record, if the model's positions allow it."""
    longest = max(int(each.lengths.max()) for each in records.values())
    context = -(-longest // _ROUND) * _ROUND
    return min(context, positions or context)


def with_context(
    records: Mapping[Source, Records], context: int, tokenizer: Tokenizer
) -> dict[Source, Records]:
    if records and context < 2:
        raise BadInput("A record needs a --context of 2 or more, for a prompt and an answer.")
    return {source: each.cut(context, tokenizer) for source, each in records.items()}


def target_decisions(target: Target) -> Decisions:
    return Decisions.read(sr.read_assets(target.name)) if target.is_run else Decisions()


def target_layout(target: Target, tokenizer: Tokenizer, wanted: str = "auto") -> ChatLayout:
    """The layout in which a model was trained, unless another is `wanted`."""
    if wanted == "auto" and trained_plain(target):
        wanted = "plain"
    return ChatLayout.choose(wanted, tokenizer)


def trained_plain(target: Target) -> bool:
    """Whether version 0.1 trained this run on chats, for which it kept no template."""
    if not target_decisions(target).is_released:
        return False
    with contextlib.suppress(sr.Error, KeyError, OSError):
        settings = sr.read_settings(target.name)
        options = Train(text_column=settings.get("text_column"))
        data = Data.open(Sources.find(settings["data"], (), options), options, {})
        return any(each.has_chats() for each in data.of_records.values())
    return False


def inherited_columns(target: Target, paths: tuple[Path, ...], given: Any) -> Any:
    """`given`, with the columns that the run was trained on, as far as the data has them."""
    if not target.is_run or given.names_columns or given.text_column or kind(paths[0]) == "text":
        return given
    recorded = sr.read_settings(target.name)
    names = {key: recorded[key] for key in ("prompt_column", "answer_column") if key in recorded}
    if not names or kind(paths[0]) == "tokens":
        return given
    table = open_table(paths[0], given, names.values())
    return replace(given, **{key: name for key, name in names.items() if table.find([name])})
