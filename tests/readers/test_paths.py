import gzip
import os
import subprocess
import sys

import pytest

from steadyrun.errors import BadInput
from steadyrun.readers import Reading, digest, find_files, kind, named


def test_a_folder_is_sorted_and_what_it_skips_is_counted(save, tmp_path, capsys):
    wanted = [
        save("a.txt", "one"),
        save("b/deep.TXT.gz", gzip.compress(b"two")),
        save("c.txt", "three".encode("utf-16-le")),
        save("d.npz", b"PK\x03\x04"),
    ]
    for hidden in (".DS_Store", ".git/config", "a.txt~"):
        save(hidden, "litter")
    save("nothing.csv", "")
    save("photo.dat", bytes(range(256)))
    save("paper.pdf", "%PDF-1.7 looks like text at first")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)

    assert find_files([str(tmp_path)]) == wanted
    assert "skipped 1 .pdf, 1 binary, 1 empty, 3 hidden, 1 special files" in capsys.readouterr().err


def test_patterns_match_at_any_depth_and_no_file_comes_twice(save, tmp_path):
    top, deep = save("set [1]/a.txt", "a"), save("set [1]/b/c.txt", "c")
    save("set [1]/other.md", "no")
    assert find_files([f"{tmp_path}/set [1]/**/*.txt", str(top)]) == [top, deep]


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*.json*"])
def test_runs_and_exports_among_the_data_are_not_data(save, tmp_path, pattern):
    wanted = [save("a.jsonl", '"one"'), save("race/run.json", '{"text": "two"}')]
    save("runs/first/run.json", '{"program": "steadyrun", "format": 1}')
    save("runs/first/samples/step-1.jsonl", '"three"')
    save("export/model.safetensors", b"\0\0\0")
    save("export/config.json", "{}")
    assert find_files([f"{tmp_path}/{pattern}"]) == wanted
    assert len(find_files([f"{tmp_path}/runs/first/samples/*"])) == 1


def test_a_file_named_outright_is_never_skipped(save):
    files = [save(".hidden", "a"), save("what[1]?.txt", "b")]
    assert find_files(map(str, files)) == files


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.txt", "does not exist"),
        ("*.csv", "matches no file"),
        ("litter", r"holds no data files \(skipped: 1 hidden\)"),
        ("pipe", "is a pipe or a device"),
        ("dangling", "Cannot read"),
        ("x" * 5000, "does not exist"),
    ],
    ids=lambda value: value[:12],
)
def test_finding_nothing_to_read_is_an_error(save, tmp_path, name, message):
    save("litter/.keep", "")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "dangling").symlink_to("dangling")
    with pytest.raises(BadInput, match=message):
        find_files([f"{tmp_path}/{name}"])


def test_a_name_is_split_off_unless_the_path_exists(save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("lr=3.txt", "")
    assert named("wiki=a=b.txt") == ("wiki", "a=b.txt")
    assert named("lr=3.txt") == (None, "lr=3.txt")
    assert named("data/year=2020/*") == (None, "data/year=2020/*")


def test_the_kind_is_in_the_extension_in_any_case_and_through_gzip():
    names = ["a.CSV", "a.Tsv.GZ", "a.jsonl.gz", "a.parquet", "a.npz", "a.gz", "csv"]
    assert list(map(kind, names)) == ["table", "table", "json", "parquet", "tokens", "text", "text"]


def test_the_digest_follows_contents_and_not_names(save):
    whole = digest([save("a", "ab"), save("b", "c")])
    assert digest([save("c", "ab"), save("d", "c")]) == whole
    assert digest([save("e", "a"), save("f", "bc")]) != whole


@pytest.mark.parametrize(
    "bad", [{"encoding": "utf-9"}, {"encoding": "hex"}, {"encoding": "idna"}, {"separator": "::"}]
)
def test_bad_flags_are_refused_before_any_file_is_read(bad):
    with pytest.raises(BadInput, match=f"--{next(iter(bad))}"):
        Reading(**bad)


def test_importing_the_reader_loads_nothing_heavy():
    code = "import sys, steadyrun.readers; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"torch", "numpy", "pyarrow", "chardet", "ijson", "openpyxl", "huggingface_hub"}
    assert not heavy & set(loaded)
