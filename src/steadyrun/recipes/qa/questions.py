"""Read questions from SQuAD's nested JSON, or from a table with a row for each. No torch."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from steadyrun import readers
from steadyrun.errors import BadInput
from steadyrun.recipes.qa.settings import Columns

T = TypeVar("T")

_NOUNS: dict[type, str] = {str: "text", list: "a list"}


@dataclass(frozen=True)
class Question:
    id: str
    where: str
    text: str
    passage: str
    answers: tuple[str, ...]  # empty if the passage holds no answer
    claimed_start: int | None = None  # where the file says that the first answer begins

    def locate(self) -> tuple[int, int] | None:
        """The characters of the first answer that is in the passage.

        Offsets often drift, when line ends are converted or are counted in another unit, so this
        is the occurrence nearest to the claimed start, preferring one of whole words.
        """
        start = self.claimed_start or 0
        for answer in self.answers:
            if self.claimed_start is not None and self.passage.startswith(answer, start):
                return start, start + len(answer)
            words = r"\s+".join(map(re.escape, answer.split()))
            for pattern in (rf"(?<!\w){words}(?!\w)", words, f"(?i){words}"):
                if spans := [match.span() for match in re.finditer(pattern, self.passage)]:
                    return min(spans, key=lambda span: abs(span[0] - start))
        return None


def read_questions(
    paths: Iterable[str], settings: Columns, *, answered: bool = True
) -> list[Question]:
    """All questions in `paths`. Their answers are read only if `answered`."""
    questions: list[Question] = []
    for path in readers.find_files(paths):
        found = list(_read(path, settings, answered))
        if not found:
            raise BadInput(f"{path} holds no questions. Leave it out, or add some.")
        questions += found
    return questions


def _read(path: Path, settings: Columns, answered: bool) -> Iterator[Question]:
    names = settings.text_column, settings.question_column, settings.answer_column
    table = readers.open_table(path, settings, names)
    if {"paragraphs", "qas"} & set(table.columns):
        return _from_articles(table, answered)
    return _from_rows(table, settings, answered)


def _from_articles(table: readers.Table, answered: bool) -> Iterator[Question]:
    count = 0
    for article, row in enumerate(table, 1):
        place = f"{row.where}, article {article}"
        is_paragraph = "qas" in row.cells
        paragraphs = [row.cells] if is_paragraph else _field(row.cells, "paragraphs", list, place)
        for number, paragraph in enumerate(paragraphs, 1):
            within = row.where if is_paragraph else f"{place}, paragraph {number}"
            passage = _field(paragraph, "context", str, within)
            for entry in _field(paragraph, "qas", list, within):
                count += 1
                name = _name(entry.get("id") if isinstance(entry, dict) else None, count)
                where = f"{table.path}, question {name}"
                text = _field(entry, "question", str, where)
                has_answers = answered and entry.get("is_impossible") is not True
                answers = _field(entry, "answers", list, where) if has_answers else []
                yield _question(name, where, text, passage, answers)


def _from_rows(table: readers.Table, settings: Columns, answered: bool) -> Iterator[Question]:
    passage = table.column(
        settings.text_column,
        usual=("context", "passage", "paragraph", "text"),
        flag="--text-column",
    )
    text = table.column(
        settings.question_column, usual=("question", "query"), flag="--question-column"
    )
    answer = answered and table.column(
        settings.answer_column, usual=("answers", "answer", "answer_text"), flag="--answer-column"
    )
    name, start = table.find(("id", "question_id", "qid")), table.find(("answer_start",))
    for count, row in enumerate(table, 1):
        cells = row.cells
        answers = cells[answer] if answer else None
        if isinstance(answers, str | int | float):
            answers = [{"text": answers, "answer_start": start and cells[start]}]
        yield _question(
            _name(name and cells[name], count),
            row.where,
            _field(cells, text, str, row.where),
            _field(cells, passage, str, row.where),
            answers or [],
        )


def _question(name: str, where: str, text: str, passage: str, answers: Any) -> Question:
    pairs = [(words, start) for words, start in _answers(answers, where) if words]
    start = str(pairs[0][1]) if pairs else ""
    claimed = int(start) if start.isdecimal() and len(start) < 10 else None
    return Question(name, where, text.strip(), passage, tuple(words for words, _ in pairs), claimed)


def _answers(answers: Any, where: str) -> Iterator[tuple[str, Any]]:
    """Texts and starts, from a list of answers or from the parallel lists of `datasets`."""
    if isinstance(answers, dict) and isinstance(answers.get("text"), list):
        starts = answers.get("answer_start")
        first = starts[0] if isinstance(starts, list) and starts else None
        answers = [{"text": text, "answer_start": first} for text in answers["text"]]
    for answer in answers if isinstance(answers, list) else [answers]:
        record = answer if isinstance(answer, dict) else {"text": answer}
        if isinstance(text := record.get("text"), bool) or not isinstance(text, str | int | float):
            raise BadInput(f'{where} has an answer without "text". Mend or remove it.')
        yield str(text).strip(), record.get("answer_start")


def _field(record: Any, name: str, kind: type[T], where: str) -> T:
    value = record.get(name) if isinstance(record, Mapping) else None
    if not isinstance(value, kind):
        raise BadInput(f'{where} needs "{name}" as {_NOUNS[kind]}. Mend or remove it.')
    return value


def _name(given: object, count: int) -> str:
    return str(count) if given in (None, "") else str(given)
