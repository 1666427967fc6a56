import json

import pyarrow as pa
import pytest

from steadyrun.errors import BadInput
from steadyrun.readers import find_files, open_table, scored_files
from steadyrun.readers.paths import validation_files
from tests.support import cli

SHARDS = ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"]
HELD = ["data/validation-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"]


def lay_out(save, names, root="set"):
    return [save(f"{root}/{name}", json.dumps({"text": name})) for name in names]


@pytest.mark.parametrize(
    ("train", "held"),
    [
        (SHARDS, HELD),
        (["train.txt"], ["dev.txt", "test.txt"]),
        (["train/a.csv", "train/test-pilots.csv"], ["val/a.csv", "test/a.csv"]),
    ],
)
def test_a_folder_with_splits_gives_each_use_its_own(save, tmp_path, capsys, train, held):
    files, (validation, test) = lay_out(save, train), lay_out(save, held)
    save("set/README.md", "# A data set")
    folder = str(tmp_path / "set")
    assert find_files([folder]) == files
    assert "reading its train split, and not 'README.md'" in capsys.readouterr().err
    assert validation_files(folder) == scored_files(folder) == [str(validation)]
    assert len(find_files([f"{folder}/**"])) == len(files) + 3
    validation.unlink()
    assert (validation_files(folder), scored_files(folder)) == ([], [str(test)])


def test_books_about_trains_and_tests_are_no_splits(save, tmp_path):
    books = lay_out(save, ["a.txt", "b.txt", "c.txt", "the-last-train.txt", "the-test.txt"])
    assert find_files([tmp_path / "set"]) == books


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cola/train.tsv", "sst2/train.tsv"], r"several train splits: 'cola/\*', 'sst2/\*'"),
        ([f"train_{n}-00000-of-00001.json" for n in ("gen", "sft")], "'train_gen', 'train_sft'"),
        (["validation.csv", "test.csv"], "none named train"),
    ],
)
def test_an_unclear_training_split_is_refused(save, tmp_path, names, message):
    lay_out(save, names)
    with pytest.raises(BadInput, match=message):
        find_files([tmp_path / "set"])


@pytest.mark.slow
def test_what_datasets_saves_to_disk_is_read(tmp_path):
    datasets = pytest.importorskip("datasets")

    def of(*texts):
        table = datasets.table.InMemoryTable(
            pa.table({"text": texts, "tags": [["a"]] * len(texts)})
        )
        return datasets.Dataset(table, fingerprint="0" * 16)

    sets = datasets.DatasetDict(train=of("one", "two", "three"), test=of("four"))
    sets.save_to_disk(tmp_path / "set", num_shards={"train": 2, "test": 1})
    (tmp_path / "set/train/cache-0123abcd.arrow").write_text("what `map` leaves")
    for folder, split in [("set", "train"), ("set/train", "train"), ("set/test", "test")]:
        rows = [row.cells for file in find_files([tmp_path / folder]) for row in open_table(file)]
        assert rows == datasets.load_from_disk(tmp_path / "set")[split].to_list()


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Where the hub's client keeps someone/set. Offline, it answers from there."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "datasets--someone--set/refs").mkdir(parents=True)
    (tmp_path / "datasets--someone--set/refs/main").write_text("a" * 40)
    return f"datasets--someone--set/snapshots/{'a' * 40}"


def test_a_name_on_the_hub_is_a_folder_a_file_or_a_pattern(save, cached):
    *train, _, test = lay_out(save, [*SHARDS, *HELD], cached)
    for within in ("", "/", "@main", "/data", "/data/train-*"):
        assert find_files([f"hf://datasets/someone/set{within}"]) == train
    assert find_files([f"hf://datasets/someone/set/{HELD[1]}"]) == [test]
    for name, message in [
        ("datasets/someone/other", "no cached copy"),
        ("someone/set", "Expected hf://datasets/OWNER/NAME"),
        ("datasets/someone/set/../..", "Expected hf://datasets/OWNER/NAME"),
    ]:
        with pytest.raises(BadInput, match=message):
            find_files([f"hf://{name}"])


@pytest.mark.parametrize("recipe", ["lm", "classify"])
def test_a_run_trains_on_train_scores_validation_and_resumes(save, cached, tmp_path, recipe):
    for name, word, count in zip([SHARDS[0], *HELD], ["aa", "ab", "zz"], [40, 20, 10], strict=True):
        records = [{"text": f"{word} ba {'b' * n}", "label": n % 2} for n in range(count)]
        save(f"{cached}/{name}", "\n".join(map(json.dumps, records)))
    save(f"{cached}/README.md", "zz")
    tiny = {
        "lm": ("--model", "scratch", "--layers", 1, "--heads", 1, "--context", 8),
        "classify": (),
    }
    run, data = tmp_path / "run", "hf://datasets/someone/set"
    words = ("train", recipe, data, "--run", run, "--width", 8, *tiny[recipe], "--threads", 1)
    told = cli(*words, "--steps", 2).err
    noun = "documents" if recipe == "lm" else "examples"
    assert f"40 {noun}" in told and f"20 {noun}" in told and f"10 {noun}" not in told
    assert not any(b"z" in path.read_bytes() for path in run.glob("assets/vocab*"))
    cli(*words, "--steps", 4)
    named = cli("eval", run, f"{data}/{HELD[0]}", "--json").json
    assert cli("eval", run, data, "--json").json == named


def test_a_test_file_among_the_training_files_is_named(save, tmp_path):
    files = [save(f"{name}.csv", "click,city\n1,Oslo\n0,Lima\n") for name in ("train", "test")]
    told = cli("train", "ctr", *files, "--run", tmp_path / "run", "--steps", 1).err
    assert "test.csv is trained on" in told
