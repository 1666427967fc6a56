import errno
import fcntl
import os
import random

import pytest

from steadyrun.base import files
from steadyrun.errors import BadInput
from tests.durability import disk


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(files, "pause", bool)


@pytest.mark.parametrize("name", ["create", "write", "fsync", "replace"])
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, name):
    files.write(tmp_path / "file", b"old")
    with disk.failing(tmp_path, lambda op: op.name == name), pytest.raises(OSError):
        files.write(tmp_path / "file", b"new")
    assert disk.contents(tmp_path) == {"file": b"old"}


def test_chunks_of_any_size_are_written_in_order(tmp_path):
    chunks = [bytes([n]) * size for n, size in enumerate([0, 3, 40_000, 40_000, 1, 200_000, 5])]
    files.write(tmp_path / "file", map(memoryview, chunks))
    assert (tmp_path / "file").read_bytes() == b"".join(chunks)
    assert files.file_checksum(tmp_path / "file") == files.checksum(b"".join(chunks))


@pytest.mark.parametrize("trouble", [None, "refused", "short"])
def test_a_direct_write_is_whole_whatever_the_file_system_makes_of_it(tmp_path, trouble):
    content, direct = random.Random(0).randbytes(9_000_001), []

    def around(operation, call, args):
        if operation.name == "write" and fcntl.fcntl(args[0], fcntl.F_GETFL) & files._DIRECT:
            direct.append(operation)
            if trouble == "refused":
                raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
            if trouble == "short":
                return call(args[0], args[1][:4096])
        return call(*args)

    with disk.intercepted(tmp_path, around):
        files.write(tmp_path / "file", [content[:13], content[13:]], direct=True)
    assert (tmp_path / "file").read_bytes() == content
    if not direct:
        pytest.skip("this file system takes no direct writes")
    assert len(direct) == 2  # the tail is no whole block


def test_writing_at_an_offset_can_be_retried(tmp_path):
    files.write_at(path := tmp_path / "log", 0, b"one\n")
    with disk.failing(tmp_path, lambda op: op.name == "write"), pytest.raises(OSError):
        files.write_at(path, 4, b"two\n")
    assert files.write_at(path, 4, b"two\n") == 8
    assert path.read_bytes() == b"one\ntwo\n"


def test_a_drive_that_cannot_sync_folders_is_borne(tmp_path):
    with disk.failing(tmp_path, lambda op: op[:2] == ("fsync", ""), errno.EINVAL) as failed:
        files.write(tmp_path / "file", b"new")
    assert failed and disk.contents(tmp_path) == {"file": b"new"}


def test_persist_warns_once_and_retries_until_the_disk_is_back(tmp_path, capsys):
    with disk.failing(tmp_path, lambda op: op.name == "create" and op.number < 30):
        files.retry_write(lambda: files.write(tmp_path / "file", b"new"), "write it")
    assert disk.contents(tmp_path) == {"file": b"new"}
    first, second = capsys.readouterr().err.splitlines()
    assert "Cannot write it: No space left" in first and "is back" in second


def test_a_guard_stops_writes_under_its_folder_alone_and_is_not_waited_out(tmp_path):
    def check():
        raise files.Lost("gone")

    files.make_folder(run := tmp_path / "run")
    with files.guarded(run, check):
        files.write(tmp_path / "run2", b"")
        with pytest.raises(files.Lost):
            files.retry_write(lambda: files.write(run / "file", b""), "write it")
    files.write(run / "later", b"")
    assert disk.contents(tmp_path).keys() == {"run2", "run/later"}


def test_a_new_folder_appears_whole_or_not_at_all(tmp_path):
    with pytest.raises(KeyError), files.new_folder(out := tmp_path / "out") as partial:
        (partial / "file").touch()
        raise KeyError
    assert not list(tmp_path.iterdir())
    with files.new_folder(out) as partial:
        (partial / "file").touch()
        assert not out.exists()
    with pytest.raises(BadInput, match="already holds"), files.new_folder(out):
        pass
    assert disk.contents(tmp_path) == {"out/file": b""}


def test_a_seal_shows_every_flipped_bit_and_every_cut():
    line = files.seal(record := {"step": 10, "notes": "é\n\udc80", "checksum": "x"})
    assert files.unseal(line) == record and line.count(b"\n") == 1
    for at in range(len(line) - 1):
        flipped = (line[:at] + bytes([line[at] ^ 1 << bit]) + line[at + 1 :] for bit in range(8))
        for damaged in (line[:at], *flipped):
            with pytest.raises(ValueError):
                files.unseal(damaged)
