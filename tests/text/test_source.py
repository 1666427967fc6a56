import gzip
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from steadyrun.base import cache
from steadyrun.errors import BadInput, Error
from steadyrun.readers import Reading
from steadyrun.recipes.lm.loading import named_tokenizer
from steadyrun.text import cutting, token_file, tokenising
from steadyrun.text.source import Source
from tests.text.corpora import save, tokens_of
from tests.text.vocabularies import END, prose, tokenizer_of


@pytest.fixture
def writes(monkeypatch):
    """The token files that get written."""
    paths, write = [], token_file.write
    monkeypatch.setattr(token_file, "write", lambda *a: (paths.append(a[0]), write(*a)))
    return paths


def test_one_text_saved_in_many_ways_gives_the_same_tokens(tmp_path):
    text = "The café’s “naïve” owner — she sang.\nA second line, déjà vu.\n" * 20
    ways = {
        "lf.txt": text.encode(),
        "crlf.txt": text.replace("\n", "\r\n").encode(),
        "bom.txt": text.encode("utf-8-sig"),
        "wide.txt": text.encode("utf-16"),
        "windows.txt": text.encode("cp1252"),
        "packed.txt.gz": gzip.compress(text.encode()),
    }
    for name, content in ways.items():
        (tmp_path / name).write_bytes(content)
    results = [tokens_of(tmp_path / name) for name in ways]
    assert results[0].ids.tolist() == tokenizer_of().encode(text)
    assert len({result.fingerprint for result in results}) == 1


def test_each_document_ends_with_one_end_of_text_id(tmp_path):
    texts = ["the king", f"men{END}ran", f"sang{END}"]
    tokens = tokens_of(save(tmp_path / "a.jsonl", [{"text": text} for text in texts]))
    assert tokens.ids.tolist() == tokenizer_of().encode(f"the king{END}men{END}ran{END}sang{END}")
    assert tokens.ids[tokens.ends - 1].tolist() == [tokenizer_of().end_id] * 3
    assert tokens.trained(0, len(tokens)).all()


def test_the_cache_is_keyed_by_content_tokenizer_options_and_reader(tmp_path, writes, monkeypatch):
    path = save(tmp_path / "a.csv", "title,text\nthe king,men ran\na king,men sang\n")
    first = tokens_of(path)
    path = path.rename(tmp_path / "moved.csv")
    assert tokens_of(path).path == first.path
    assert len(writes) == 1
    tokens_of(path, family="split")
    tokens_of(path, text_column="title")
    tokens_of(path := path.rename(tmp_path / "moved.txt"))
    tokens_of(save(path, "other words"))
    monkeypatch.setattr("steadyrun.readers.VERSION", -1)
    tokens_of(path)
    assert len(set(writes)) == 6


def test_the_account_of_a_corpus_is_kept_with_its_tokens(tmp_path):
    path = save(tmp_path / "a.csv", "Export\n\nid,text\n1,men ran\n2,\n")
    source = Source.find([str(path)], Reading())
    for _ in range(2):
        told = source.describe(source.tokens(tokenizer_of()))
        assert "not used: 'id'; 1 document" in told
        assert told.endswith("left out: 1 row above the header, 1 row with no text")


@pytest.mark.parametrize("place", [0, 30, -60, -1, None])
def test_a_damaged_cache_is_made_again(tmp_path, capsys, place):
    path = save(tmp_path / "a.txt", prose(100))
    cached = tokens_of(path).path
    content = bytearray(whole := cached.read_bytes())
    if place is None:
        del content[len(content) // 2 :]
    else:
        content[place] ^= 1
    cached.write_bytes(content)
    assert tokens_of(path).path.read_bytes() == whole
    assert "damaged" in capsys.readouterr().err


def test_of_several_that_want_the_same_tokens_one_does_the_work(tmp_path, writes):
    path = save(tmp_path / "a.txt", prose(20_000))
    tokenizer_of()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(tokens_of, [path] * 3))
    assert len(writes) == len({result.fingerprint for result in results}) == 1


def test_what_a_killed_attempt_left_is_removed_and_never_used(tmp_path, spawn):
    path = save(tmp_path / "a.txt", "the king sang " * 100_000)
    script = f"""
import threading
from steadyrun.text import tokenising
from tests.text.corpora import tokens_of
def stall(*arguments, tokenise=tokenising.tokenise):
    yield next(tokenise(*arguments))
    print("stalled", flush=True)
    threading.Event().wait()
tokenising.tokenise = stall
tokens_of({str(path)!r})
"""
    process = spawn("-c", script)
    process.until(lambda: "stalled" in process.output)
    (partial,) = cache.folder("tokens").glob("*/.partial-*")
    tokens_of(save(tmp_path / "b.txt", "men ran"))
    assert partial.exists()  # its writer is alive
    process.kill_group()
    tokens_of(save(tmp_path / "c.txt", "men sang"))
    assert not partial.exists()
    assert tokens_of(path).ids.tolist() == tokenizer_of().encode(path.read_text())


def test_memory_does_not_grow_with_a_text_that_has_no_break(tmp_path, monkeypatch):
    monkeypatch.setattr(cutting, "PIECE", 1 << 16)
    monkeypatch.setattr(tokenising, "cores", lambda: 2)
    peaks = []
    for megabytes in (6, 24):
        path = save(tmp_path / "a.txt", "a" * megabytes * 10**6)
        tracemalloc.start()
        assert len(tokens_of(path, family="char")) == megabytes * 10**6
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_arrays_are_documents_whose_ids_must_be_in_the_vocabulary(tmp_path):
    np.savez(tmp_path / "good.npz", [5, 6], [7])
    end = tokenizer_of().end_id
    assert tokens_of(tmp_path / "good.npz").ids.tolist() == [5, 6, end, 7, end]
    np.savez(tmp_path / "bad.npz", [5, 6], [2**32 + 7])
    with pytest.raises(BadInput, match=r"bad.npz:arr_1 holds the token id"):
        tokens_of(tmp_path / "bad.npz")
    assert not list(cache.folder("tokens").glob("*/.partial-*"))


def test_an_encoded_file_mixes_with_others_as_its_text_would(tmp_path):
    records = [{"text": f"the {n} king"} for n in range(3)]
    first, second = save(tmp_path / "a.jsonl", records), save(tmp_path / "b.txt", "men ran")
    Source.find([str(first)], Reading()).write(tmp_path / "a.tokens", tokenizer_of())
    assert (
        tokens_of(tmp_path / "a.tokens", second).fingerprint == tokens_of(first, second).fingerprint
    )


def test_char_covers_every_source_and_has_an_end_only_for_several_documents(tmp_path):
    def char(*contents):
        paths = [save(tmp_path / f"{n}.txt", content) for n, content in enumerate(contents)]
        return named_tokenizer("char", [Source.find([str(path)], Reading()) for path in paths])

    assert char("ab", "bz").decode(char("ab", "bz").encode("abz")) == "abz"
    assert char("ab", "bz").end_id is None
    assert char(f"a{END}b").end_id is not None


def test_a_worker_process_gets_the_path_and_not_the_tokens(tmp_path):
    tokens = tokens_of(save(tmp_path / "a.txt", prose(2000)))
    assert len(sent := pickle.dumps(tokens)) < 500
    assert pickle.loads(sent).fingerprint == tokens.fingerprint


def test_a_cache_that_cannot_be_written_names_the_remedy(tmp_path, monkeypatch):
    path = save(tmp_path / "a.txt", "the king")
    monkeypatch.setenv("STEADYRUN_CACHE", str(path))
    with pytest.raises(Error, match="Set STEADYRUN_CACHE"):
        tokens_of(path)
