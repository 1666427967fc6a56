import json
import math

import pytest

from steadyrun.errors import BadInput
from steadyrun.readers import as_text, limits, open_table

RECORDS = [{"text": f"Café {n} 🙂\u2028]}}", "n": n + 0.25, "tags": ["a"]} for n in range(9)]
LINES = [json.dumps(record) for record in RECORDS]
FORMS = {
    "lines": "\n".join(LINES),
    "unescaped": "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "joined with marks": "".join(f"\ufeff{line}\n" for line in LINES),
    "indented objects": "".join(json.dumps(record, indent=2) for record in RECORDS),
    "list": json.dumps(RECORDS),
    "indented list": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "wrapped": json.dumps({"version": 12345.5, "fields": ["text"], "reviews": RECORDS, "z": {}}),
    "other case": "\n".join(LINES).replace('"text": "Caf\\u00e9 5', '"TEXT": "Caf\\u00e9 5'),
}


def cells_of(path):
    return [row.cells for row in open_table(path)]


@pytest.fixture(params=["whole", "streamed"])
def size(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(limits, "WHOLE", 0)


@pytest.mark.usefixtures("size")
@pytest.mark.parametrize("form", FORMS)
def test_records_read_the_same_in_every_layout_and_across_pieces(save, piece, form):
    for size in (1000, 7):
        piece(size)
        assert cells_of(save("a.json", FORMS[form])) == RECORDS


def test_rows_of_a_list_know_their_numbers(save):
    table = open_table(save("a.json", json.dumps({"data": RECORDS[:2]}, indent=1)))
    assert [row.line for row in table] == [1, 2]
    assert table.description == "UTF-8, JSON, the list 'data'"


@pytest.mark.parametrize(
    ("content", "cells"),
    [
        ('["a", "b"]', [{"text": "a"}, {"text": "b"}]),
        ('"a"\nnull\n"b"', [{"text": "a"}, {"text": "b"}]),
        ('{"poems": ["a"]}', [{"text": "a"}]),
        ('["a", 1]\n["b", 0]', [{"1": "a", "2": 1}, {"1": "b", "2": 0}]),
        ('{"text": "a", "tags": ["b"]}', [{"text": "a", "tags": ["b"]}]),
        (r'["\\ud83d \ude42"]', [{"text": "\\ud83d \ufffd"}]),
        ('{"text": ["a", "b"], "y": [0, 1]}', [{"text": "a", "y": 0}, {"text": "b", "y": 1}]),
        ('{"a": 1}\n{"b": 2}', [{"a": 1, "b": None}, {"a": None, "b": 2}]),
        ('{"a": 1}\n{"a": 2, "A": 3}', [{"a": 1, "A": None}, {"a": 2, "A": 3}]),
        ('[{"a": 1}, ""]', [{"a": 1}, {"a": None, "text": ""}]),
        (r'["half \ud83d, whole \ud83d\ude42"]', [{"text": "half \ufffd, whole 🙂"}]),
    ],
)
@pytest.mark.usefixtures("size")
def test_other_shapes_of_record(save, content, cells):
    assert cells_of(save("a.json", content)) == cells


@pytest.mark.usefixtures("size")
def test_a_record_after_the_list_is_not_passed_over(save):
    with pytest.raises(BadInput, match="not valid JSON"):
        cells_of(save("a.json", json.dumps(RECORDS, indent=1) + LINES[0]))


@pytest.mark.usefixtures("size")
def test_a_text_that_python_wrote_as_nan_is_missing(save):
    path = save("a.json", json.dumps([{"text": float("nan")}, {"text": 'say "a": NaN'}]))
    assert [as_text("", "text", cells["text"]) for cells in cells_of(path)] == ["", 'say "a": NaN']


@pytest.mark.usefixtures("size")
def test_numbers_that_only_python_writes_are_read_in_a_list_of_any_size(save, piece):
    text = 'a\\", NaN, "Infinity": 12345678901234567890123\\'
    record = {"id": 2**64 - 1, "p (%)": [0.0012345678901234567, -math.inf, math.nan], "text": text}
    for size in (1000, 7, 3):
        piece(size)
        _, cells = cells_of(save("a.json", json.dumps([record, record], indent=1)))
        small, least, missing = cells["p (%)"]
        assert (int(cells["id"]), small, float(least)) == (2**64 - 1, *record["p (%)"][:2])
        assert (as_text("", "", missing), cells["text"]) == ("", text)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_keys_are_gathered_over_the_whole_file(save, name):
    records = [{"text": "a"}] * 5000 + [{"text": "b", "input": "late"}]
    content = "\n".join(map(json.dumps, records)) if name == "a.jsonl" else json.dumps(records)
    cells = cells_of(save(name, content))
    assert (cells[0], cells[-1]) == ({"text": "a", "input": None}, records[-1])


@pytest.mark.parametrize("number", [1, 7, 9])
@pytest.mark.parametrize(
    "broken",
    ['{"text": "cut', '{"text": "a"', '{"text":', "{'text': 1}", "words", "7", "9" * 5000],
    ids=lambda value: value[:12],
)
def test_a_broken_line_is_named(save, number, broken):
    lines = [*LINES[: number - 1], broken, *LINES[number:]]
    with pytest.raises(BadInput, match=rf"a\.jsonl:{number}: "):
        cells_of(save("a.jsonl", "\n".join(lines)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"text": "a"},\n{\n"text": b}]', r"a\.json:4: .*not valid JSON"),
        ('[{"text": "a"}', r"a\.json:1: .*not valid JSON"),
        ('{"train": [{"a": 1}], "test": [{"a": 2}]}', r"several lists \(train, test\)"),
        ("[]", "no records"),
        ("null\n" * 2000, "limit of 1,000 blank rows"),
        ('[{"a": ' + "[" * 101 + "]" * 101 + "}]", "limit of 100 levels"),
        ("[" * 100_000, "limit of 100 levels"),
        ('["' + "x" * 600_000, r"a\.json: .*limit of 200,000 characters"),
        ('["' + "x," * 300_000, r"a\.json: .*limit of 200,000 characters"),
        ('[{"a":1,"b":' * 50_000, "limit of 100 levels"),
        ("[" + '{"a": 1},' * 60_000 + "b]", r"a\.json is not valid JSON"),
        ("\n".join(f'{{"k{n}": 1}}' for n in range(10_001)), "limit of 10,000 keys"),
    ],
    ids=lambda value: value[:12],
)
def test_broken_unclear_and_outsize_json_is_refused(save, piece, monkeypatch, content, message):
    piece(10_000)
    monkeypatch.setattr(limits, "RECORD", 200_000)
    monkeypatch.setattr(limits, "WHOLE", 200_000)
    monkeypatch.setattr(limits, "BLANKS", 1000)
    with pytest.raises(BadInput, match=message):
        cells_of(save("a.json", content))
