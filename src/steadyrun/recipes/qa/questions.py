"""Read questions from SQuAD's nested JSON, or from a table with a row for each. No torch."""

import contextlib
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from steadyrun import readers
from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.readers.account import counted
from steadyrun.recipes.qa.settings import Columns

T = TypeVar("T")

_THOUSANDS = re.compile(r"\d{1,3}([,. ]\d{3})+")
_NO_OFFSET = ("", "none", "null", "nan", "na", "n/a", "<na>", "-")
_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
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
    paths: Sequence[str], settings: Columns, *, answered: bool = True
) -> list[Question]:
    """All questions in `paths`. Their answers are read only if `answered`."""
    questions: list[Question] = []
    account = readers.Account()
    names = settings.text_column, settings.question_column, settings.answer_column
    for path in readers.find_files(paths):
        table = readers.open_table(path, settings, names)
        if {"paragraphs", "qas"} & set(table.columns):
            layout, found = "SQuAD's layout", list(_from_articles(table, answered))
        else:
            layout, found = _from_rows(table, settings, answered)
        if not found:
            raise BadInput(f"{path} holds no questions. Leave it out, or add some.")
        questions += found
        account.add(f"{table.description}, {layout}", table.left_out)
    console.say(account.describe(readers.label(paths), counted(len(questions), "question")))
    unplaced = [q for q in questions if q.answers and q.claimed_start is None]
    if doubtful := [q for q in unplaced if q.passage.count(q.answers[0]) > 1]:
        console.warn(
            f"{doubtful[0].where}: the answer occurs more than once and has no answer_start, so "
            f"its first place is taken ({len(doubtful):,} in all)."
        )
    return questions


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
                has_answers = answered and not _is_true(entry.get("is_impossible"), where)
                answers = _field(entry, "answers", list, where) if has_answers else []
                yield _question(name, where, text, passage, answers)


def _from_rows(
    table: readers.Table, settings: Columns, answered: bool
) -> tuple[str, list[Question]]:
    """The columns in words, and the questions."""
    passage = table.column(
        settings.text_column,
        usual=("context", "passage", "paragraph", "text"),
        flag="--text-column",
    )
    text = table.column(
        settings.question_column, usual=("question", "query"), flag="--question-column"
    )
    answer = None
    if answered:
        usual = "answers", "answer", "answer_text", "answers.text"
        answer = table.column(settings.answer_column, usual=usual, flag="--answer-column")
    name = table.find(("id", "question_id", "qid"))
    start = table.find(("answer_start", "answers.answer_start"))
    impossible = table.find(("is_impossible", "impossible", "unanswerable"))
    questions = []
    for count, row in enumerate(table, 1):
        cells, where = row.cells, row.where
        context, answers = _field(cells, passage, str, where), []
        if answer and not (impossible and _is_true(cells[impossible], where)):
            answers = _listed(cells[answer], cells[start] if start else None, context, where)
        asked = _field(cells, text, str, where)
        if answer and not asked.strip() and cells[answer] in (None, ""):  # such as a row of totals
            raise BadInput(f"{where} has neither a question nor an answer. Remove it.")
        questions.append(
            _question(_name(name and cells[name], count), where, asked, context, answers)
        )
    layout = f"passages in {passage!r}, questions in {text!r}"
    if answer:
        layout += f", answers in {answer!r}"
    return layout + table.unused(passage, text, answer, name, start, impossible), questions


def _listed(cell: Any, start: Any, passage: str, where: str) -> Any:
    """The answers in a cell. In CSV a list or an object is text, but so is the answer "[3]"."""
    if isinstance(cell, str) and cell.strip() not in passage:
        cell = readers.nested(cell)
        if isinstance(cell, str) and re.match(r"""\[?\{['"]""", cell):
            raise BadInput(f"{where}: cannot read the answers {cell[:60]!r}. Save as JSON Lines.")
    start = readers.nested(start)
    if isinstance(start, list):
        start = start[0] if start else None
    if isinstance(cell, dict):
        return cell
    items = cell if isinstance(cell, list) else [] if cell is None else [cell]
    return [
        each if isinstance(each, dict) else {"text": each, "answer_start": start} for each in items
    ]


def _is_true(cell: Any, where: str) -> bool:
    spelled = str(cell).strip().lower().removesuffix(".0")
    if spelled not in (*_TRUTHS, "", "none", "nan"):
        raise BadInput(f'{where} needs "is_impossible" as true or false. Mend it.')
    return _TRUTHS.get(spelled, False)


def _question(name: str, where: str, text: str, passage: str, answers: Any) -> Question:
    pairs = [(words, start) for words, start in _answers(answers, where) if words]
    claimed = _offset(pairs[0][1], where) if pairs else None
    # In a column of numbers with a gap, pandas writes the answer 1911 as 1911.0.
    if pairs and re.fullmatch(r"\d+\.0", pairs[0][0]) and pairs[0][0] not in passage:
        pairs[0] = pairs[0][0].removesuffix(".0"), claimed
    return Question(name, where, text.strip(), passage, tuple(words for words, _ in pairs), claimed)


def _offset(cell: Any, where: str) -> int | None:
    """pandas writes 102.0 in a column with gaps. A negative offset means that there is none."""
    spelled = unicodedata.normalize("NFKC", str(cell)).strip().lower()
    if spelled in _NO_OFFSET:
        return None
    if _THOUSANDS.fullmatch(spelled):
        spelled = re.sub(r"\D", "", spelled)
    with contextlib.suppress(ValueError):
        if (number := float(spelled.replace(",", "."))).is_integer():
            return int(number) if 0 <= number < 1e9 else None
    raise BadInput(f'{where} has {cell!r:.40} as "answer_start". Give a whole number, or none.')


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
        yield str(text).strip() if text == text else "", record.get("answer_start")


def _field(record: Any, name: str, kind: type[T], where: str) -> T:
    value = record.get(name) if isinstance(record, Mapping) else None
    if kind is list:
        value = readers.nested(value)
    if not isinstance(value, kind):
        raise BadInput(f'{where} needs "{name}" as {_NOUNS[kind]}. Mend or remove it.')
    return value


def _name(given: object, count: int) -> str:
    return str(count) if given in (None, "") else str(given)
