import io
import json
import zipfile

import numpy as np
import pytest

from steadyrun.errors import BadInput
from steadyrun.readers import Reading, find_files, open_table, read_documents


def parts_of(path, **options):
    return [
        [(part.content, part.trained) for part in document.parts]
        for document in read_documents(path, Reading(**options))
    ]


def ids_of(path):
    documents = list(read_documents(path))
    return [np.concatenate([part.content for part in each.parts]).tolist() for each in documents]


def test_plain_text_is_one_document_and_an_empty_file_none(save):
    assert parts_of(save("a.txt", "one\r\n\r\ntwo")) == [[("one\n\ntwo", True)]]
    assert parts_of(save("a.txt", "\ufeff")) == []


def test_rows_without_text_are_skipped_with_one_warning(save, capsys):
    lines = ['{"text": "a\\r\\nb"}', '{"text": " "}', '{"id": 3}', '{"text": NaN}', '{"text": 7}']
    documents = read_documents(save("a.jsonl", "\n".join(lines)))
    for _ in range(2):
        assert [part.content for each in documents for part in each.parts] == ["a\nb", "7"]
    assert capsys.readouterr().err.count("a.jsonl:2: skipped this record and 2 more") == 1


def test_the_flags_reach_the_table(save):
    path = save("a.csv", "один:два\nтри:пять".encode("cp866"))
    parts = parts_of(path, encoding="cp866", separator=":", header=False, text_column="2")
    assert parts == [[("два", True)], [("пять", True)]]


def test_a_short_title_is_not_taken_for_text_that_lies_deeper(save):
    path = save("a.json", json.dumps([{"title": "Paris", "paragraphs": [{"context": "A city."}]}]))
    with pytest.raises(BadInput, match="--text-column one of: title, paragraphs"):
        read_documents(path)
    with pytest.raises(BadInput, match=r"a\.json:1: 'paragraphs' holds .* not text"):
        parts_of(path, text_column="paragraphs")


def test_parquet_holds_texts(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path = tmp_path / "a.parquet"
    texts = [f"text {n}" for n in range(600)]
    parquet.write_table(arrow.table({"Text": texts, "label": range(600)}), path, row_group_size=250)
    assert parts_of(path) == [[(text, True)] for text in texts]
    last = list(open_table(path))[-1]
    assert (last.line, last.cells["label"]) == (600, 599)

    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(BadInput, match="not a whole Parquet file"):
        parts_of(path)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_each_array_of_an_npz_is_a_document(tmp_path, piece, write):
    piece(1024)
    arrays = [np.arange(5000, dtype=">u2"), [], [[7, 8]], *([n] for n in range(11))]
    write(tmp_path / "a.npz", *arrays)
    assert ids_of(tmp_path / "a.npz") == [list(range(5000)), [7, 8], *([n] for n in range(11))]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones(3), "found float64"),
        (np.ones((2, 3), int), r"shape \(2, 3\)"),
        (np.array([5, -100]), "-100 is not a token id"),
    ],
)
def test_arrays_that_are_not_token_ids_are_refused(tmp_path, array, message):
    np.savez(tmp_path / "a.npz", story=array)
    with pytest.raises(BadInput, match=rf"a\.npz:story: .*{message}"):
        ids_of(tmp_path / "a.npz")


def test_an_array_of_objects_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", np.array([{"a": 1}], dtype=object))
    with pytest.raises(BadInput, match=r"a\.npz is not .* of integers"):
        ids_of(tmp_path / "a.npz")


def test_a_header_that_lies_about_its_size_is_refused(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<i8", "fortran_order": False, "shape": (10**13,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("arr_0.npy", header.getvalue() + bytes(8))
    with pytest.raises(BadInput, match=r"a\.npz (unpacks past|is not a whole)"):
        ids_of(tmp_path / "a.npz")


def test_the_public_texts_read_whole(shared):
    files = {path.name: path for path in find_files([shared / "text"])}
    for name, encoding in [("alice_bom_crlf.txt", "utf-8-sig"), ("candide_latin1.txt", "latin-1")]:
        assert parts_of(files[name]) == [[(files[name].read_text(encoding), True)]]
    counts = {name: len(parts_of(path)) for name, path in files.items()}
    assert counts == dict.fromkeys(files, 1) | {"lambada.jsonl": 5153, "sonnets.csv": 154}
    assert (
        "column 'line', not used: 'sonnet_num'" in read_documents(files["sonnets.csv"]).description
    )


def test_the_public_tables_read_whole(shared):
    for name, count, width in [
        ("sentiment/imdb-train.tsv", 1707, 2),
        ("sentiment/imdb-dev.tsv", 245, 2),
        ("sentiment/imdb-test.tsv", 488, 2),
        ("clicks/criteo-10k.tsv", 10_000, 40),
    ]:
        table = open_table(shared / name)
        assert (sum(1 for _ in table), len(table.columns)) == (count, width)
