"""A loss on one side is never copied to the other, and is repaired from it."""

import os
import shutil

import pytest

import steadyrun as sr
from tests import toy
from tests.durability import disk
from tests.mirror.runs import await_save, held, in_step_with, mirrored, names, steps, stop_at
from tests.support import assert_identical, cli, curve, journal, rows

pytestmark = pytest.mark.long

ABOUT = sr.About(assets={"vocabulary.txt": b"a b c"})


def fit(root, url="drive/copy", folder="run", **options):
    options = {"evals": toy.val(), "about": ABOUT, "keep_every": 6, "eval_every": 4, **options}
    return mirrored(root / folder, root / url, **options).fit()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A finished run with checkpoints at steps 0, 6 and 12, and its mirror."""
    (root := tmp_path_factory.mktemp("whole")).joinpath("drive").mkdir()
    fit(root)
    return root


@pytest.fixture
def root(tmp_path, whole):
    return shutil.copytree(whole, tmp_path / "root")


def lasting(folder):
    """The files that a start of a finished run leaves as they are."""
    kept = (
        "checkpoints/0",
        "checkpoints/best",
        "checkpoints/step",
        "assets",
        "run.json",
        "metrics",
    )
    return {name: text for name, text in disk.contents(folder).items() if name.startswith(kept)}


@pytest.mark.slow
@pytest.mark.parametrize("side", ["run", "drive/copy"])
@pytest.mark.parametrize("kind", disk.DAMAGE)
def test_damage_to_any_file_on_either_side_is_repaired_from_the_other(root, whole, side, kind):
    run, copy, expected = root / "run", root / "drive/copy", lasting(whole / "run")
    fit(root)
    for name in [*expected, "journal.jsonl", "settings.toml", "checkpoints/index.json"]:
        written = (run / "journal.jsonl").read_bytes()
        disk.DAMAGE[kind](root / side / name)
        if side != "run" and (name, kind) != ("journal.jsonl", "truncate"):
            assert f"copy/{name} is" in cli("checkpoints", run, "--verify", status=1).err
        fit(root)
        assert lasting(run) == lasting(copy) == expected, name
        assert (run / "journal.jsonl").read_bytes().startswith(written), name
        assert journal(run) == journal(copy), name
        assert "in the mirror too" in cli("checkpoints", run, "--verify").err
    assert {entry["step"] for entry in journal(run, "start")} == {0, 12}


@pytest.mark.parametrize("side", ["run", "drive/copy"])
@pytest.mark.parametrize("change", [(b'"lr": 0.01', b'"lr": 0.03'), (b'"step": 5', b'"step": 7')])
def test_a_changed_digit_in_the_curve_is_repaired(root, whole, side, change):
    path = root / side / "metrics.jsonl"
    path.write_bytes(path.read_bytes().replace(*change, 1))
    fit(root)
    assert rows(root / "run") == rows(root / "drive/copy") == rows(whole / "run")


def test_damage_that_changed_no_file_time_is_found_by_verify(root, monkeypatch):
    monkeypatch.setattr("steadyrun.hooks.mirror.store._VERSION_FIELDS", ())
    fit(root)
    disk.flip(path := next((root / "drive/copy/checkpoints").glob("00000006-*")))
    assert path.name in cli("checkpoints", root / "run", "--verify", status=1).err
    path.unlink()
    fit(root)
    cli("checkpoints", root / "run", "--verify")


def test_verify_tells_of_a_mirror_that_is_gone_unless_the_run_no_longer_has_one(root):
    fit(root)
    shutil.rmtree(root / "drive")
    assert "Cannot read the mirror" in cli("checkpoints", root / "run", "--verify", status=1).err
    toy.run(root / "run", steps=12, evals=toy.val(), about=ABOUT).fit()
    cli("checkpoints", root / "run", "--verify")


@pytest.mark.parametrize(
    "lost", [["checkpoints/index.json"], ["run.json"], ["run.json", "checkpoints/index.json"]]
)
def test_a_mirror_is_known_by_any_of_its_sealed_files(root, whole, lost):
    shutil.rmtree(root / "run")
    for name in lost:
        (root / "drive/copy" / name).unlink()
    fit(root)
    assert journal(root / "run", "start")[-1]["step"] == 12
    assert lasting(root / "drive/copy") == lasting(whole / "run")


def test_a_mirror_without_a_whole_checkpoint_is_not_started_afresh_over(root):
    shutil.rmtree(root / "run")
    shutil.rmtree(root / "drive/copy/checkpoints")
    before = held(root / "drive/copy")
    with pytest.raises(sr.Damaged, match="none of them is whole"):
        fit(root)
    assert held(root / "drive/copy") == before


def delete_checkpoints(run):
    for path in (run / "checkpoints").iterdir():
        path.unlink()


LOSSES = {
    "a kept manifest": lambda run: disk.flip(run / "checkpoints/step-00000006.json"),
    "every checkpoint": delete_checkpoints,
    "the journal": lambda run: (run / "journal.jsonl").unlink(),
    "half of the journal": lambda run: disk.truncate(run / "journal.jsonl"),
    "the curve": lambda run: (run / "metrics.jsonl").unlink(),
    "half of the curve": lambda run: disk.truncate(run / "metrics.jsonl"),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_under_a_live_trainer_does_not_reach_the_mirror(tmp_path, whole, loss):
    def lose(handle):
        await_save(handle, copy)
        LOSSES[loss](run)

    run, copy = tmp_path / "run", tmp_path / "copy"
    fit(tmp_path, "copy", hooks={"lose": toy.on_step(7, lose)})
    assert steps(copy) == [0, 6, 12]
    cli("checkpoints", copy, "--verify")
    assert [e["kind"] for e in journal(copy)] == [e["kind"] for e in journal(whole / "run")]
    assert [row["step"] for row in rows(copy)][:7] == list(range(7))
    fit(tmp_path, "copy")
    assert names(run) == names(copy)
    assert (journal(run), curve(run)[:7]) == (journal(copy), curve(whole / "run")[:7])
    cli("checkpoints", run, "--verify")


@pytest.mark.parametrize("lost", ["journal.jsonl", "metrics.jsonl", "journal.jsonl run.json"])
def test_a_folder_that_lost_files_does_not_take_another_runs_mirror(root, lost):
    toy.run(root / "other", steps=2).fit()
    for name in lost.split():
        (root / "other" / name).unlink()
    before = disk.contents(root / "drive")
    with pytest.raises(sr.BadInput, match="holds another run"):
        mirrored(root / "other", root / "drive/copy").fit()
    assert disk.contents(root / "drive") == before


def fall_back(root, **options):
    """Start with damaged best weights while the mirror is away. It is back after step 1."""
    best = sr.load_weights(root / "run", which="best").step
    assert best > 6
    disk.flip(root / f"run/checkpoints/best-{best:08}.json")
    disk.flip(root / "run/checkpoints/step-00000006.json")
    (root / "drive").rename(root / "away")
    back = toy.on_step(1, lambda run: (root / "away").rename(root / "drive"))
    fit(root, hooks={"back": back, **stop_at(3)}, **options)
    assert journal(root / "run", "start")[-1]["step"] == 0


def test_a_run_that_fell_back_while_the_mirror_was_away_leaves_it_its_lead(root, whole):
    fall_back(root)
    assert steps(root / "drive/copy") == [0, 3, 6, 12]
    assert curve(root / "drive/copy") == curve(whole / "run")
    fit(root)
    assert journal(root / "run", "start")[-1]["step"] == 12
    assert_identical(root / "run", whole / "run")


def test_checkpoints_of_a_path_that_the_run_has_left_are_not_fetched(root):
    fall_back(root, lr=0.002)
    shutil.rmtree(root / "run")
    fit(root, lr=0.002)
    assert journal(root / "run", "start")[-1]["step"] == 3
    toy.run(root / "plain", steps=12, lr=0.002, evals=toy.val(), eval_every=4).fit()
    assert curve(root / "drive/copy")[1:] == curve(root / "plain")[1:]
    assert names(root / "drive/copy") == names(root / "run")


def test_a_rewind_is_what_sets_the_mirror_back(root):
    def rewind(run, event):
        if isinstance(event, sr.events.Start):
            run.send("rewind", 6)
        elif isinstance(event, sr.events.Step):
            run.send("stop")

    fit(root, hooks={"rewind": rewind})
    assert steps(root / "drive/copy") == [0, 6, 7]
    assert rows(root / "drive/copy") == rows(root / "run")


@pytest.mark.parametrize("how", [os.unlink, disk.truncate])
def test_a_checkpoint_that_a_cloud_drive_had_not_finished_uploading_is_passed_over(
    tmp_path, whole, how, capsys
):
    (tmp_path / "MyDrive").mkdir()
    fit(tmp_path, "MyDrive/copy", keep_every="never", hooks=in_step_with(tmp_path / "MyDrive/copy"))
    assert (steps(tmp_path / "run"), steps(tmp_path / "MyDrive/copy")[-1]) == ([0, 12], 12)
    [_, before, _] = steps(tmp_path / "MyDrive/copy")
    shutil.rmtree(tmp_path / "run")
    how(next((tmp_path / "MyDrive/copy/checkpoints").glob("00000012-*-optimizer*")))
    fit(tmp_path, "MyDrive/copy", keep_every="never")
    assert "step-00000012.json cannot be fetched" in capsys.readouterr().err
    assert journal(tmp_path / "run", "start")[-1]["step"] == before
    assert_identical(tmp_path / "MyDrive/copy", whole / "run")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["journal.jsonl", "settings.toml"])
def test_the_command_mends_what_it_reads_before_training(tmp_path, name):
    (text := tmp_path / "text.txt").write_text(" ".join(str(n * n) for n in range(2000)))
    words = ["train", "lm", text, "--model=scratch", "--tokenizer=char", "--layers=1", "--width=16"]
    run = tmp_path / "run"
    cli(*words, "--steps=2", "--sample-every=never", "--run", run, "--mirror", tmp_path / "copy")
    disk.flip(run / name)
    assert f"{name} was damaged or missing. Fetched it" in cli("resume", run).err
    assert not journal(run, "command")
    assert "in the mirror too" in cli("checkpoints", run, "--verify").err
