"""Each format as its own library writes it, held against what that library reads back."""

import bz2
import datetime
import gzip
import importlib
import io
import lzma
import pickle
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from steadyrun.base.decoding import COMPRESSIONS
from steadyrun.errors import BadInput
from steadyrun.readers import find_files, nested, open_table, read_documents

RECORDS = [
    {"id": n, "text": f'Café {n}, "the best"\nin town 🙂', "label": ["bad", "good"][n % 2]}
    for n in range(12)
]
FRAME = pd.DataFrame(RECORDS)
CHAT = [{"role": "user", "content": 'It\'s "odd",\nno? \\'}, {"role": "assistant", "content": None}]


def cells_of(path):
    (file,) = find_files([path])
    return [row.cells for row in open_table(file)]


def texts_of(path):
    (file,) = find_files([path])
    return ["".join(part.content for part in each.parts) for each in read_documents(file)]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.json", FRAME.to_json),
        *(
            ("a.json", lambda path, orient=orient: FRAME.to_json(path, orient=orient))
            for orient in ("index", "split", "records")
        ),
        ("a.json", lambda path: FRAME.to_json(path, orient="table", index=False)),
        ("a.xlsx", lambda path: FRAME.to_excel(path, index=False)),
        ("a.feather", FRAME.to_feather),
        ("a.parquet", FRAME.astype({"label": "category"}).to_parquet),
        ("a.jsonl.xz", lambda path: FRAME.to_json(path, orient="records", lines=True)),
        ("a.json.bz2", FRAME.to_json),
    ],
)
def test_what_pandas_writes_reads_back_as_it_was(tmp_path, name, write):
    write(tmp_path / name)
    assert cells_of(tmp_path / name) == RECORDS
    assert texts_of(tmp_path / name) == list(FRAME.text)


def test_a_large_frame_in_columns_with_an_index_of_names(tmp_path, monkeypatch):
    monkeypatch.setattr("steadyrun.readers.limits.WHOLE", 0)
    FRAME.set_axis(list("abcdefghijkl")).to_json(tmp_path / "a.json")
    assert cells_of(tmp_path / "a.json") == RECORDS


@pytest.mark.parametrize(
    ("ending", "compress"),
    [
        (".gz", gzip.compress),
        (".BZ2", bz2.compress),
        (".xz", lzma.compress),
        (".zst", importlib.import_module(COMPRESSIONS[".zst"]).compress),
    ],
)
def test_a_compressed_file_is_read_to_its_end_or_refused(save, ending, compress):
    first, second = compress("Un café.\n".encode() * 500), compress(b"The end.")
    assert texts_of(save(f"a.txt{ending}", first + second)) == ["Un café.\n" * 500 + "The end."]
    for damaged in (first[:-5], b"plain text"):
        with pytest.raises(BadInput, match="damaged or cut short"):
            texts_of(save(f"a.txt{ending}", damaged))


def test_a_sheet_may_have_a_title_gaps_dates_and_neighbours(tmp_path, capsys):
    book = openpyxl.Workbook()
    sheet = book.create_sheet("Reviews")
    rows = [
        ["Reviews of March"],
        [],
        ["Text", "Stars", "Day"],
        ["So good", 4.5, datetime.date(2024, 3, 1)],
    ]
    for row in [*rows, [], ["Not for me"]]:
        sheet.append(row)
    book.create_sheet("Notes", 0).append(["Ask Ann"])
    book.save(tmp_path / "a.xlsx")
    assert cells_of(tmp_path / "a.xlsx") == [
        {"Text": "So good", "Stars": 4.5, "Day": "2024-03-01"},
        {"Text": "Not for me", "Stars": "", "Day": ""},
    ]
    assert "reading the sheet 'Reviews', and not 'Notes'" in capsys.readouterr().err


def test_nested_cells_survive_a_csv_file(tmp_path):
    cells = {"chat": CHAT, "answers": {"text": ["a", "b c"], "start": [1, -2]}, "tags": ["x", "y"]}
    pd.DataFrame([cells]).to_csv(tmp_path / "lists.csv", index=False)
    pa.Table.from_pylist([cells]).to_pandas().to_csv(tmp_path / "arrays.csv", index=False)
    for name in ("lists.csv", "arrays.csv"):
        (row,) = open_table(tmp_path / name, names=["chat"])
        assert {key: nested(cell) for key, cell in row.cells.items()} == cells


@pytest.mark.parametrize(
    "cell",
    ["[sic] he said", "[__import__('os').getpid()]", str(np.arange(2000)), "['a]", "[" * 9000, 7],
    ids=lambda cell: str(cell)[:12],
)
def test_what_is_not_a_whole_literal_stays_as_it_is(cell):
    assert nested(cell) == cell


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("content.xml", "<p>Words</p>")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.rtf", r"{\rtf1\ansi The Harbour\par}", "an RTF document.*plain text"),
        ("a.txt", "%PDF-1.7\n", "a PDF document.*pdftotext"),
        ("a.docx", zipped(), "a Word document.*plain text"),
        ("a.epub", zipped(), "an EPUB e-book.*pandoc"),
        ("a.ods", zipped(), r"spreadsheet.*\.xlsx or CSV"),
        ("a.csv", zipped(), "an archive.*Unpack"),
        ("a.pkl", pickle.dumps(RECORDS), "a pickle"),
        ("a.txt", "1 0:18:1 1:304:0.3\n0 0:12:1 1:305:0.6\n", "libffm.*as a table"),
        ("a.svm", "+1 3:1 11:0.5\r\n-1 5:1 7:1\r\n", "LIBSVM"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS.*git lfs pull"),
        ("a.jsonl.gz", "version https://git-lfs.github.com/spec/v1\n", "Git LFS.*git lfs pull"),
    ],
    ids=lambda value: str(value)[:8],
)
def test_what_is_not_read_is_named_with_its_remedy(save, name, content, message):
    path = save(name, content)
    for read in (cells_of, texts_of):
        with pytest.raises(BadInput, match=f"{name} is .*{message}"):
            read(path)


def test_a_folder_of_documents_is_refused_with_their_remedy(save):
    with pytest.raises(BadInput, match="pdftotext"):
        find_files([save("papers/a.pdf", "%PDF-1.7\n").parent])
