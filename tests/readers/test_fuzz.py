"""Damaged files give documents or a clear error: no crash, hang or huge allocation."""

import gzip
import io
import json
import random
import tracemalloc

import numpy as np
import pytest

from steadyrun.errors import BadInput
from steadyrun.readers import read_documents
from steadyrun.text.records.reading import RecordTable
from steadyrun.text.records.record import RecordAccount
from steadyrun.text.records.settings import RecordReading

ROUNDS = 150
CSV = 'Reviews\n\nlabel,text\n1,"Un café, ""noir""\nplease"\n0,Not for me at all\n'
CHAT = [{"role": "user", "content": "Hi 🙂"}, {"role": "assistant", "content": [{"text": "Yes"}]}]
SPLINTERS = [
    *(bytes([byte]) for byte in b"\"',;|\t\r\n\0[]{}:\\ \x81\xe9"),
    *(b"\xff\xfe", b"\xef\xbb\xbf", b"\xff\xff\xff\x7f", b"\\ud800", b"null", b"[]", b"sep="),
]


def npz():
    buffer = io.BytesIO()
    np.savez_compressed(buffer, np.arange(20), np.arange(3, dtype=np.uint16))
    return buffer.getvalue()


def parquet():
    arrow, module = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    buffer = io.BytesIO()
    module.write_table(arrow.table({"text": ["one", "two"], "label": [0, 1]}), buffer)
    return buffer.getvalue()


def frame(method):
    pandas, buffer = pytest.importorskip("pandas"), io.BytesIO()
    getattr(pandas.DataFrame({"text": ["one", "two"], "label": [0, 1]}), method)(buffer)
    return buffer.getvalue()


SEEDS = {
    "a.xlsx": lambda: frame("to_excel"),
    "a.arrow": lambda: frame("to_feather"),
    "b.json": lambda: frame("to_json"),
    "a.txt": lambda: CSV.encode("utf-16-le"),
    "a.txt.gz": lambda: gzip.compress(CSV.encode(), mtime=0),
    "a.csv": CSV.encode,
    "a.tsv": lambda: CSV.replace(",", "\t").encode("cp1252"),
    "a.json": lambda: json.dumps({"data": [{"prompt": "a", "completion": "b"}] * 2}).encode(),
    "a.jsonl": lambda: (json.dumps({"messages": CHAT}) + "\n").encode() * 2,
    "a.npz": npz,
    "a.parquet": parquet,
}


def damaged(content, rng):
    data = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(data))
        new = rng.choice([rng.choice(SPLINTERS), rng.randbytes(1), data[rng.randint(0, at) : at]])
        data[at : at + rng.choice([len(new), len(new), 0, rng.randrange(200)])] = new
    return bytes(data)


def read_all(path):
    if ".json" in path.suffix and (table := RecordTable.open(path, RecordReading())):
        list(table.records(RecordAccount(), prefers_chats=True))
        return
    for document in read_documents(path):
        for part in document.parts:
            assert part.content.encode() if isinstance(part.content, str) else part.content.size


@pytest.mark.slow
@pytest.mark.timeout(120)
@pytest.mark.parametrize("name", SEEDS)
def test_a_damaged_file_is_read_or_refused_by_name(save, name):
    rng, content, refused = random.Random(name), SEEDS[name](), 0
    read_all(save(name, content))
    tracemalloc.start()
    try:
        for _ in range(ROUNDS):
            try:
                read_all(save(name, damaged(content, rng)))
            except BadInput as error:
                assert name in str(error)
                refused += 1
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert refused > 0
    assert peak < 50_000_000
