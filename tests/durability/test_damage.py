import errno
import json
import os
import random
import re
import shutil
import tarfile

import pytest

import steadyrun as sr
from steadyrun.base import files
from steadyrun.store import metrics
from steadyrun.store.folder import FORMAT
from tests import toy
from tests.durability import disk
from tests.support import assert_identical, cli, curve, journal, saved_bytes

pytestmark = pytest.mark.slow

SETTINGS = {"steps": 9, "save_every": 2, "eval_every": 3, "ema": 0.9}
NEWEST = "checkpoints/step-00000008.json"


def fit(folder, **options):
    about = sr.About(assets={"vocabulary.txt": b"a b c"})
    return toy.run(folder, evals=toy.val(), about=about, **SETTINGS | options).fit()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    fit(folder := tmp_path_factory.mktemp("whole"))
    return folder


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A run with checkpoints at steps 0, 6 and 8, and the best weights at 6."""
    with pytest.raises(toy.Crash):
        fit(folder := tmp_path_factory.mktemp("killed"), crash_at=9)
    return folder


@pytest.fixture
def run(tmp_path, killed):
    return shutil.copytree(killed, tmp_path / "run")


def files_of(run, step):
    listing = cli("checkpoints", run, "--json").json
    return next(row["files"] for row in listing if row["step"] == step)


def resumed_from(run):
    return journal(run, "start")[-1]["step"]


def reseal(path, change):
    change(record := files.unseal(path.read_bytes()))
    path.write_bytes(files.seal(record))


@pytest.mark.parametrize("kind", disk.DAMAGE)
def test_damage_to_the_newest_checkpoint_is_named_set_aside_and_made_good(
    tmp_path, killed, whole, kind, capsys
):
    names = files_of(killed, 8)
    assert len(names) == 4
    for number, name in enumerate(names):
        run = shutil.copytree(killed, tmp_path / str(number))
        disk.DAMAGE[kind](run / name)
        assert name in cli("checkpoints", run, "--verify", status=1).err
        fit(run)
        assert name in capsys.readouterr().err
        assert resumed_from(run) == 6
        assert (run / "aside/damaged" / (run / name).name).exists() == (kind != "delete")
        assert_identical(run, whole)
        cli("checkpoints", run, "--verify")


@pytest.mark.parametrize("kind", disk.DAMAGE)
def test_damage_to_any_other_file_leaves_the_weights_identical(tmp_path, killed, whole, kind):
    others = {name for name, content in disk.contents(killed).items() if content}
    others -= {*files_of(killed, 8), "journal.jsonl"}
    assert {"run.json", "settings.toml", "metrics.jsonl", "checkpoints/index.json"} < others
    for number, name in enumerate(sorted(others)):
        run = shutil.copytree(killed, tmp_path / str(number))
        disk.DAMAGE[kind](run / name)
        if name.startswith(("checkpoints/", "assets/", "run.json")):
            assert name in cli("checkpoints", run, "--verify", status=1).err
        fit(run)
        assert resumed_from(run) == 8, name
        assert saved_bytes(run) == saved_bytes(whole), name
        if name == "metrics.jsonl":  # its damaged rows are lost, and the rest goes on
            assert [row["step"] for row in metrics.read(run / name)][-2:] == [8, 9]
        else:
            assert curve(run) == curve(whole), name
        assert sr.read_assets(run) == sr.read_assets(whole)
        assert sr.read_settings(run) == sr.read_settings(whole)


@pytest.mark.parametrize("kind", disk.DAMAGE)
def test_the_same_command_mends_the_files_that_describe_a_run(tmp_path, kind):
    (text := tmp_path / "text.txt").write_text(" ".join(str(n * n) for n in range(2000)))
    words = ["train", "lm", text, "--model", "scratch", "--tokenizer", "char", "--layers", 1]
    words += ["--width", 16, "--steps", 2, "--batch-size", 2, "--sample-every", "never", "--run"]
    cli(*words, whole := tmp_path / "whole")
    assets = [f"assets/{name}" for name in sr.read_assets(whole)]
    for number, name in enumerate(["run.json", "settings.toml", *assets]):
        disk.DAMAGE[kind]((run := shutil.copytree(whole, tmp_path / str(number))) / name)
        cli(*words, run)
        assert sr.read_assets(run) == sr.read_assets(whole), name
        assert sr.read_settings(run) == sr.read_settings(whole), name
        assert_identical(run, whole)


def test_best_weights_lost_since_the_checkpoint_before_are_made_again(tmp_path):
    fit(tmp_path, steps=8)
    expected = sr.load_weights(tmp_path, which="best")
    disk.flip(tmp_path / "checkpoints/best-00000008.json")
    fit(tmp_path, steps=8)
    again = sr.load_weights(tmp_path, which="best")
    assert (resumed_from(tmp_path), again.step) == (6, 8)
    assert all(tensor.equal(again.tensors[name]) for name, tensor in expected.tensors.items())


def test_older_lost_best_weights_are_named_and_worse_ones_do_not_stand_in(run, capsys):
    (run / "checkpoints/best-00000006.json").unlink()
    assert sr.load_weights(run).which == "latest"
    fit(run)
    assert "best weights, of step 6, are lost" in capsys.readouterr().err
    assert sr.load_weights(run, which="best").step == 9


@pytest.mark.parametrize("tail", [b'{"step": 9, "lo', b"\0" * 70, b"\0\0\0 1}\n"])
@pytest.mark.parametrize("name", ["journal.jsonl", "metrics.jsonl"])
def test_a_torn_last_line_is_borne_and_mended(run, whole, name, tail):
    with (run / name).open("ab") as file:
        file.write(tail)
    fit(run)
    assert journal(run)[-1]["state"] == "finished"
    assert_identical(run, whole)


def test_a_damaged_line_of_the_journal_stops_the_run_until_it_is_deleted(run, whole):
    lines = (path := run / "journal.jsonl").read_bytes().splitlines()
    disk.flip(path, at=len(lines[0]) + 20)
    before = disk.contents(run)
    with pytest.raises(sr.Damaged, match=r"Line 2 of .*journal"):
        fit(run)
    assert disk.contents(run) == before
    assert "Line 2" in cli("checkpoints", run, "--verify", status=1).err
    path.write_bytes(b"\r\n".join([lines[0], *lines[2:]]))  # as an editor may leave it
    fit(run)
    assert_identical(run, whole)


@pytest.mark.parametrize("kind", ["truncate", "delete"])
def test_a_journal_that_lost_entries_is_named(run, whole, kind, capsys):
    disk.DAMAGE[kind](run / "journal.jsonl")
    fit(run)
    assert "journal.jsonl" in capsys.readouterr().err
    assert_identical(run, whole)


LOSSES = {
    "tensors flipped": lambda folder: [disk.flip(p) for p in folder.glob("*.safetensors")],
    "manifests deleted": lambda folder: [p.unlink() for p in folder.glob("*-*.json")],
    "all deleted": shutil.rmtree,
}


@pytest.mark.parametrize("loss", LOSSES)
def test_with_none_whole_the_run_stops_and_never_starts_afresh(run, loss):
    LOSSES[loss](run / "checkpoints")
    before = disk.contents(run)
    with pytest.raises(sr.Damaged, match="none of them is whole"):
        fit(run)
    assert disk.contents(run) == before
    cli("checkpoints", run, "--verify", status=1)


@pytest.mark.parametrize("name", ["../../{}", "{root}/{}"])
def test_a_manifest_cannot_point_outside_its_run(tmp_path, run, whole, name, capsys):
    inner = (run / files_of(run, 8)[0]).name
    outside = (run / "checkpoints" / inner).rename(tmp_path / inner)
    text = json.dumps(files.unseal((run / NEWEST).read_bytes()))
    (run / NEWEST).write_bytes(
        files.seal(json.loads(text.replace(inner, name.format(inner, root=tmp_path))))
    )
    fit(run)
    assert "is not a file of this run" in capsys.readouterr().err
    assert (resumed_from(run), outside.exists()) == (6, True)
    assert_identical(run, whole)


def test_a_manifest_under_another_steps_name_is_not_believed(run, whole):
    shutil.copy(run / "checkpoints/step-00000006.json", run / NEWEST)
    fit(run)
    assert "a copy of" in journal(run, "damage")[0]["problem"]
    assert_identical(run, whole)


@pytest.mark.parametrize("name", ["run.json", "checkpoints/index.json", NEWEST])
def test_a_newer_format_is_refused_by_name(run, name):
    reseal(run / name, lambda record: record.update(format=FORMAT + 1))
    before = disk.contents(run)
    with pytest.raises(sr.BadInput, match=f"{name} has format {FORMAT + 1}.*Upgrade"):
        fit(run)
    assert f"format {FORMAT + 1}" in cli("checkpoints", run, status=2).err
    assert disk.contents(run) == before


def test_a_read_error_that_passes_costs_no_checkpoint(run, whole):
    with disk.failing(run, lambda op: op.path == NEWEST and op.number < 2, errno.EIO) as failed:
        fit(run)
    assert (len(failed), resumed_from(run), journal(run, "damage")) == (2, 8, [])
    assert_identical(run, whole)


@pytest.mark.parametrize("part", [NEWEST, "checkpoints/00000008", "journal"])
def test_a_read_error_that_lasts_stops_the_start_and_changes_nothing(run, part, monkeypatch):
    monkeypatch.setattr(files, "pause", bool)
    before = disk.contents(run)
    with (
        disk.failing(run, lambda op: op.path.startswith(part), errno.EIO),
        pytest.raises(sr.Damaged, match=f"{part}.* cannot be read"),
    ):
        fit(run)
    assert disk.contents(run) == before


def test_order_never_rests_on_file_times(run, whole):
    draw = random.Random(0)
    for path in run.rglob("*"):
        os.utime(path, (0, draw.randrange(2**31)))
    os.utime(run / NEWEST, (0, 0))
    fit(run)
    assert resumed_from(run) == 8
    assert [row["step"] for row in cli("checkpoints", run, "--json").json] == [0, 8, 9]
    assert_identical(run, whole)


def test_a_run_that_was_tarred_and_moved_carries_on(tmp_path, run, whole):
    with tarfile.open(tmp_path / "run.tar", "w") as archive:
        archive.add(run, "elsewhere/a new näme")
        assert all(member.isfile() or member.isdir() for member in archive)
    assert not any(os.fsencode(tmp_path.parent) in text for text in disk.contents(run).values())
    shutil.rmtree(run)
    shutil.unpack_archive(tmp_path / "run.tar", tmp_path, filter="data")
    fit(moved := tmp_path / "elsewhere/a new näme")
    assert resumed_from(moved) == 8
    assert_identical(moved, whole)


def test_the_users_own_files_are_untouched(run):
    names = [
        "notes.txt",
        ".partial-notes",
        "aside/notes.txt",
        "tensorboard/events.out.tfevents.1.me",
    ]
    names += [f"checkpoints/{n}" for n in ("step-5.json", "100-beef-final.safetensors", "a.pt")]
    for name in names:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text(name)
    disk.flip(run / NEWEST)
    fit(run)
    assert [(run / name).read_text() for name in names] == names


def test_what_is_set_aside_or_left_over_stays_bounded(run):
    counts = []
    for turn in range(4):
        disk.flip(run / NEWEST)
        (partial := run / f"aside/{files.TEMPORARY}{turn:012}").mkdir(parents=True)
        for folder in (partial, run, run / "assets", run / "checkpoints"):
            (folder / partial.name).write_text("left by a kill")
        with pytest.raises(toy.Crash):
            fit(run, crash_at=9)
        counts.append(len(disk.contents(run)))
    assert len(set(counts)) == 1
    assert not list(run.rglob(f"{files.TEMPORARY}*"))


@pytest.mark.parametrize("name", ["step-00000000.json", "metrics.jsonl", "journal.jsonl"])
def test_a_false_start_that_is_killed_while_it_is_cleared_can_still_be_mended(
    tmp_path, whole, name
):
    def crash(operation):
        if operation.path == f"aside/false-start/{name}":
            raise toy.Crash

    with pytest.raises(ZeroDivisionError):
        tasks = sr.Task(toy.Augmented(), lambda m, b: toy.loss(m, b) + 1 // (not m.training))
        fit(tmp_path, model=toy.model(batch_norm=True), tasks=tasks)
    own = [tmp_path / folder / "notes.txt" for folder in ("checkpoints", "tensorboard")]
    for path in own:
        path.write_text("mine")
    with disk.before(tmp_path, crash), pytest.raises(toy.Crash):
        fit(tmp_path)
    fit(tmp_path)
    assert [path.read_text() for path in own] == ["mine", "mine"]
    assert_identical(tmp_path, whole)


def test_no_flipped_bit_in_the_settings_is_taken_for_a_flag(run):
    path, expected = run / "settings.toml", sr.read_settings(run)
    whole, noticed = path.read_bytes(), 0
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            assert sr.read_settings(run) == expected  # the bit was in the comment
        except sr.Error as error:
            noticed += "settings.toml" in str(error)
    assert noticed >= len(whole.partition(b"\n")[2])


def test_a_start_tells_of_settings_that_were_damaged_or_edited(tmp_path):
    (text := tmp_path / "text.txt").write_text(" ".join(str(n * n) for n in range(2000)))
    words = ["train", "lm", text, "--model=scratch", "--tokenizer=char", "--layers=1", "--width=16"]
    words += ["--steps=2", "--lr=0.001", "--sample-every=never", "--run", run := tmp_path / "run"]
    cli(*words)
    path = run / "settings.toml"
    path.write_text(path.read_text().replace("lr = 0.001", "lr = 0.003"))
    assert "settings.toml is damaged" in cli("resume", run, status=1).err
    assert "settings.toml is damaged" in cli(*words).err
    assert not journal(run, "command")
    path.write_text(re.sub(r"\bsteps = 2", "steps = 4", path.read_text()))
    assert "settings.toml was edited" in cli("resume", run).err
    assert saved_bytes(run)[0] == 4


ROWS = {
    "text as a loss": b'{"step": %d, "loss": "high"}\n',
    "a list as a score": b'{"step": %d, "val/loss": [1]}\n',
    "a huge number": b'{"step": %d, "x": 1' + b"0" * 400 + b"}\n",
    "an infinite number": b'{"step": %d, "loss": 1e999}\n',
    "a huge step": b'{"step": %d00000000000000000000, "loss": 1}\n',
    "deep nesting": b'{"step": %d, "x": ' + b"[" * 500 + b"]" * 500 + b"}\n",
    "deeper nesting": b'{"step": %d, "x": ' + b"[" * 100_000 + b"\n",
}


@pytest.mark.parametrize("kind", ROWS)
def test_a_row_that_no_run_writes_is_passed_over(tmp_path, run, whole, kind):
    lines = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    lines[3:3], lines[-1:-1] = [ROWS[kind] % 3], [ROWS[kind] % 8]
    (run / "metrics.jsonl").write_bytes(b"".join(lines))
    assert sr.status(run).step == 8
    fit(run)
    sr.fork(run, tmp_path / "branch")
    assert [row["step"] for row in metrics.read(run / "metrics.jsonl")] == list(range(10))
    assert_identical(tmp_path / "branch", whole)


def test_a_long_stretch_of_zeros_in_the_curve_is_cut_off(run, whole):
    os.truncate(run / "metrics.jsonl", 200_000_000)
    assert [row["step"] for row in metrics.read(run / "metrics.jsonl")] == list(range(9))
    fit(run)
    assert_identical(run, whole)


def test_a_run_is_known_by_any_of_its_sealed_files(run, whole):
    for name in ("run.json", "journal.jsonl", "checkpoints/index.json"):
        (run / name).unlink()
    fit(run)
    assert_identical(run, whole)


@pytest.mark.parametrize("content", ['{"tool": "steadyrun"}', '{"program": "steadyrun", "a": 1}'])
@pytest.mark.parametrize("name", ["run.json", "journal.jsonl", "checkpoints/index.json"])
def test_a_file_of_the_users_with_one_of_our_names_does_not_make_a_run(tmp_path, name, content):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    with pytest.raises(sr.BadInput, match="not a run"):
        fit(tmp_path)
    assert disk.contents(tmp_path) == {name: content.encode()}
