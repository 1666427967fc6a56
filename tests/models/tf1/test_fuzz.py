"""Damaged checkpoints end in a clear error or a model: never a crash, hang or huge allocation."""

import contextlib
import io
import random
import tarfile
import tracemalloc

import pytest

from steadyrun.errors import BadInput
from steadyrun.models.pretrained import open_model
from tests.models.saved_models import tiny_gpt2, write_files
from tests.models.tf1 import writer

pytestmark = pytest.mark.long

VARIABLES = writer.variables(tiny_gpt2(width=4, layers=1))
RECORDS, DATA = writer.bundle(VARIABLES)
HUGE = (b"\xff" * 9 + b"\x01", b"\xff\xff\xff\xff\x0f", b"\xff" * 12, b"77777777777", bytes(8))
TRIES = 150


def damage(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at, huge = rng.randrange(len(content) + 1), rng.choice(HUGE)
        length, new = rng.choice(
            [(1, rng.randbytes(1)), (1, huge), (len(huge), huge), (3, b""), (len(content), b"")]
        )
        content[at : at + length] = new
    return bytes(content)


def refusals(path, make):
    """How many of the files from `make(rng)` are refused. Any other exception fails the test."""
    rng, refused = random.Random(0), TRIES
    for _ in range(TRIES):
        path.write_bytes(make(rng))
        tracemalloc.start()
        try:
            with contextlib.suppress(BadInput):
                open_model(str(path), trust_remote_code=False)
                refused -= 1
            assert tracemalloc.get_traced_memory()[1] < 20e6
        finally:
            tracemalloc.stop()
    return refused


@pytest.fixture
def folder(tmp_path):
    folder = writer.write_bundle(tmp_path / "run", "model-1", VARIABLES)
    write_files(folder, {"hparams.json": b'{"n_head": 2}'})
    open_model(str(folder), trust_remote_code=False)  # imports are not part of the measure
    return folder


def raw_index(rng):
    return damage(writer.table(writer.block(RECORDS)), rng)


def block_with_right_checksum(rng):
    return writer.table(damage(writer.block(RECORDS), rng))


def entry_with_right_checksum(rng):
    key = rng.choice(list(RECORDS))
    return writer.table(writer.block(RECORDS | {key: damage(RECORDS[key], rng)}))


def entry_with_wild_numbers(rng):
    def number():
        return rng.choice([0, 1, 4, 16, 2**31, 2**40, 2**64 - 1])

    shape = [number() for _ in range(rng.choice([0, 1, 2, 3, 100]))]
    wild = writer.entry(rng.choice([1, 7, 19]), shape, number(), 4 * number(), 0)
    return writer.table(writer.block(RECORDS | {rng.choice(list(RECORDS)): wild}))


@pytest.mark.parametrize(
    "make",
    [raw_index, block_with_right_checksum, entry_with_right_checksum, entry_with_wild_numbers],
)
def test_a_damaged_index_is_refused_clearly(folder, make):
    assert refusals(folder / "model-1.index", make) > 0.8 * TRIES


def test_damaged_data_is_refused_clearly(folder):
    data = folder / "model-1.data-00000-of-00001"
    assert refusals(data, lambda rng: damage(DATA, rng)) > 0.9 * TRIES


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_damaged_archive_is_refused_clearly(folder, mode):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as tar:
        tar.add(folder, "run")
    assert refusals(folder.parent / "run.tar", lambda rng: damage(packed.getvalue(), rng)) > 50


def test_an_archive_whose_headers_claim_wild_sizes_is_refused_clearly(folder):
    def make(rng):
        member = tarfile.TarInfo("run/model-1.index")
        member.type = rng.choice([b"0", b"L", b"K", b"x", b"g", b"S", b"5"])
        member.size = rng.choice([-512, -1, 100, 2**33, 2**62, 2**80])
        return rng.randint(1, 3) * member.tobuf(tarfile.GNU_FORMAT) + rng.randbytes(1024)

    assert refusals(folder.parent / "run.tar", make) == TRIES


def test_a_damaged_hdf5_file_is_refused_clearly(folder):
    file = writer.write_hdf5(folder / "model-2.hdf5", VARIABLES)
    content = file.read_bytes()
    assert refusals(file, lambda rng: damage(content, rng)) > 50
