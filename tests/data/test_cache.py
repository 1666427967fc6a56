import os
import sys
from pathlib import Path

import pytest

import steadyrun as sr
from steadyrun.base import cache


def fetch(number):
    def read(path):
        if not path.exists():
            raise cache.Unusable("missing")
        return path

    return cache.fetch("tokens", f"{number:032x}", read, lambda path: path.write_bytes(bytes(1000)))


def as_another_process_would():
    while cache._held:
        os.close(cache._held.pop())


def kept():
    return sorted(int(path.name, 16) for path in cache.folder("tokens").glob("0*"))


def test_the_entries_used_longest_ago_make_room(monkeypatch):
    monkeypatch.setenv("STEADYRUN_CACHE_GB", "3.5e-6")
    for number in (1, 2, 3):
        os.utime(fetch(number).parent, (number, number))
    (foreign := cache.folder("tokens") / "mine").mkdir()
    (foreign / "corpus.tokens").write_bytes(bytes(9000))
    fetch(1)
    as_another_process_would()
    fetch(4)
    assert kept() == [1, 3, 4]
    assert (foreign / "corpus.tokens").exists()


def test_an_entry_in_use_stays_even_beyond_the_limit(monkeypatch):
    monkeypatch.setenv("STEADYRUN_CACHE_GB", "0")
    fetch(1), fetch(2)
    assert kept() == [1, 2]
    as_another_process_would()
    fetch(3)
    assert kept() == [3]


def test_a_bad_limit_is_refused(monkeypatch):
    monkeypatch.setenv("STEADYRUN_CACHE_GB", "20GB")
    with pytest.raises(sr.BadInput, match="number of gigabytes"):
        fetch(1)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other folders")
def test_the_cache_is_where_the_first_release_kept_it(monkeypatch, tmp_path):
    monkeypatch.delenv("STEADYRUN_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache.folder("tokens") == Path.home() / ".cache" / "steadyrun" / "tokens"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder("tokens") == tmp_path / "steadyrun" / "tokens"
