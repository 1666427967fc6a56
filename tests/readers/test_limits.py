"""Small files that would unpack to far more are refused, by a process with little memory."""

import bz2
import gzip
import io
import json
import subprocess
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from steadyrun.base.toml import read_config
from steadyrun.errors import BadInput

READER = """
import json, resource, sys
from steadyrun.errors import BadInput
from steadyrun.readers import find_files, read_documents
resource.setrlimit(resource.RLIMIT_AS, (3 * 10**9,) * 2)
for path in sys.argv[1:]:
    try:
        for document in read_documents(*find_files([path])):
            sum(1 for _ in document.parts)
        print('"read"')
    except BadInput as error:
        print(json.dumps(str(error)))
"""


def parquet(column, **options):
    pq.write_table(
        pa.table({"text": column}),
        buffer := io.BytesIO(),
        compression="zstd",
        store_schema=False,
        **options,
    )
    return buffer.getvalue()


def repeated(text, times):
    return pa.DictionaryArray.from_arrays(np.zeros(times, np.int8), [text])


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, "")
        archive.getinfo(name).file_size = 4 * 10**9
    return buffer.getvalue()


def bombs():
    blank, long = gzip.compress(b"\n" * 10**6) * 31, gzip.compress(b"a" * 10**6) * 60
    return {
        "long.parquet": (parquet(repeated("a" * 20_000_000, 400)), "unpacks past"),
        "many.parquet": (parquet(repeated("a", 10**7), row_group_size=10**7), "unpacks past"),
        "blank.csv.gz": (gzip.compress(b"text\nwords\n") + blank, "1,100,000 blank rows"),
        "blank.jsonl.gz": (blank, "1,100,000 blank rows"),
        "blank.txt.gz": (blank, "1,100,000 blank rows"),
        "long.csv.gz": (long, "50,000,000 characters"),
        "long.json.gz": (gzip.compress(b'["') + long, "50,000,000 characters"),
        "deep.json.gz": (gzip.compress(b"[" * 10**7), "100 levels"),
        "a.txt.gz": (gzip.compress("é ".encode() * 10**6) * 1000, "unpacks past"),
        "a.txt.bz2": (bz2.compress(b"a" * 10**6) * 4000, "unpacks past"),
        "a.npz": (zipped("arr_0.npy"), "unpacks past"),
        "a.xlsx": (zipped("xl/sharedStrings.xml"), "unpacks past"),
    }


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps the memory as Linux does")
def test_input_past_the_limits_is_refused_by_name(save):
    cases = bombs()
    paths = [save(name, content) for name, (content, _) in cases.items()]
    answers = subprocess.check_output([sys.executable, "-c", READER, *paths]).splitlines()
    for (name, (_, message)), answer in zip(cases.items(), answers, strict=True):
        assert name in json.loads(answer) and message in json.loads(answer), answer


@pytest.mark.parametrize(
    "content",
    [
        "a." * 40_000 + "a = 1",
        "[" + '"a" . ' * 20_000 + "a]",
        "a" * 80_000 + " = 1",
        "#" * 5_000_000,
    ],
    ids=["dotted", "quoted", "long", "large"],
)
def test_settings_past_the_limits_are_refused(save, content):
    with pytest.raises(BadInput, match=r"a\.toml is not valid TOML: .* limit of"):
        read_config(save("a.toml", content))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_settings_are_decoded_as_data_is(save, encoding):
    path = save("a.toml", 'notes = "un café à emporter"\r\n'.encode(encoding))
    assert read_config(path) == {"notes": "un café à emporter"}
