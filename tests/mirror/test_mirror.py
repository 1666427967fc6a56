import contextlib
import io
import shutil

import pytest

import steadyrun as sr
from steadyrun.hooks import mirror
from tests import toy
from tests.durability.processes import command_line
from tests.mirror.runs import mirrored, names
from tests.support import assert_identical, cli, journal, rows, saved_bytes, wait_until


def test_an_empty_machine_carries_on_from_the_mirror_which_is_pruned(tmp_path):
    toy.run(tmp_path / "whole", steps=12, evals=toy.val()).fit()
    stop = {"stop": toy.on_step(7, lambda run: run.send("stop"))}
    mirrored(tmp_path / "run", tmp_path / "copy", hooks=stop, evals=toy.val()).fit()
    shutil.rmtree(tmp_path / "run")
    mirrored(tmp_path / "run", tmp_path / "copy", model=toy.model(seed=4), evals=toy.val()).fit()
    assert [entry["step"] for entry in journal(tmp_path / "run", "start")] == [0, 7]
    assert_identical(tmp_path / "whole", tmp_path / "run")
    assert_identical(tmp_path / "whole", tmp_path / "copy")
    assert names(tmp_path / "copy") == names(tmp_path / "run")


def test_a_mirror_that_drops_out_warns_and_catches_up(tmp_path):
    drive, away, said = tmp_path / "drive", tmp_path / "away", io.StringIO()
    drive.mkdir()

    def come_back(run):
        wait_until(lambda: "Cannot write to" in said.getvalue())
        away.rename(drive)

    def leave(run):
        wait_until((drive / "copy" / "checkpoints" / "index.json").exists)
        drive.rename(away)

    hooks = {"leave": toy.on_step(1, leave), "come back": toy.on_step(10, come_back)}
    with contextlib.redirect_stderr(said):
        mirrored(tmp_path / "run", drive / "copy", hooks=hooks).fit()
    assert "has caught up" in said.getvalue()
    assert_identical(tmp_path / "run", drive / "copy")


def test_an_empty_folder_does_not_start_afresh_without_its_mirror(tmp_path, monkeypatch, capsys):
    with pytest.raises(sr.Error, match="does not start afresh"):
        mirrored(tmp_path / "run", tmp_path / "unmounted" / "copy").fit()
    assert rows(tmp_path / "run") == []
    toy.run(tmp_path / "run", steps=2).fit()
    monkeypatch.setattr(mirror, "_END_SECONDS", 0)
    assert mirrored(tmp_path / "run", tmp_path / "unmounted" / "copy").fit().step == 12
    assert "lacks the end of the run" in capsys.readouterr().err
    assert not (tmp_path / "unmounted").exists()


def test_a_mirror_that_is_not_this_runs_to_write_is_refused(tmp_path):
    mirrored(tmp_path / "first", tmp_path / "copy", steps=2).fit()
    toy.run(tmp_path / "second", steps=2).fit()
    sr.fork(tmp_path / "first", tmp_path / "branch")
    mirrored(tmp_path / "elsewhere", tmp_path / "copy", steps=4).fit()
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "cat.jpg").touch()
    before = names(tmp_path / "copy")
    for folder, url, message in [
        ("second", "copy", "holds another run"),
        ("branch", "copy", "holds another run"),
        ("first", "copy", "gone on elsewhere"),
        ("second", "photos", "not a run"),
        ("second", "second/inner", "overlaps"),
    ]:
        with pytest.raises(sr.BadInput, match=message):
            mirrored(tmp_path / folder, tmp_path / url).fit()
    assert names(tmp_path / "copy") == before


@pytest.mark.parametrize("pattern", ["*-optimizer.safetensors", "*.safetensors", "step-*12.json"])
def test_damaged_files_come_back_from_the_mirror_and_no_step_is_lost(tmp_path, pattern, capsys):
    mirrored(tmp_path / "run", tmp_path / "copy", evals=toy.val()).fit()
    before = saved_bytes(tmp_path / "run")
    for path in (tmp_path / "run" / "checkpoints").glob(pattern):
        path.write_bytes(path.read_bytes()[:-9])
    mirrored(tmp_path / "run", tmp_path / "copy", evals=toy.val()).fit()
    assert "Fetched it from" in capsys.readouterr().err
    assert journal(tmp_path / "run", "start")[-1]["step"] == 12
    assert saved_bytes(tmp_path / "run") == saved_bytes(tmp_path / "copy") == before


@pytest.mark.parametrize("killed", [False, True])
def test_an_old_copy_of_the_folder_does_not_set_the_mirror_back(tmp_path, killed):
    def back_up(run):
        run._trainer.session.writer.wait()
        shutil.copytree(run.folder, tmp_path / "old", ignore=shutil.ignore_patterns(".*"))

    mirrored(tmp_path / "run", tmp_path / "copy", hooks={"b": toy.on_step(5, back_up)}).fit()
    if killed:  # so that only its checkpoints tell that the mirror is ahead
        shutil.copy(tmp_path / "old" / "journal.jsonl", tmp_path / "copy")
    before = names(tmp_path / "copy")
    with pytest.raises(sr.BadInput, match="old copy"):
        mirrored(tmp_path / "old", tmp_path / "copy").fit()
    assert names(tmp_path / "copy") == before


@pytest.mark.slow
def test_a_folder_deleted_in_mid_run_comes_back_from_s3_with_its_last_command(
    tmp_path, child, bucket
):
    (tmp_path / "text.txt").write_text("".join(f"line {n} of {n * n}\n" for n in range(400)))
    tiny = "--model scratch --layers 1 --width 16 --context 8 --dropout 0.1 --sample-every never"
    train = [
        "train",
        "lm",
        tmp_path / "text.txt",
        *tiny.split(),
        "--steps=forever",
        "--save-every=20",
    ]
    (s3, name), run = bucket, tmp_path / "run"
    command = [*train, "--run", run, "--mirror", f"s3://{name}/poems"]

    trainer = child(command_line, command)
    trainer.until(lambda: len(s3.glob(f"{name}/poems/checkpoints/step-*.json")) > 1)
    changed = sr.send(run, "set", lr=0.001).step
    trainer.kill_group()
    shutil.rmtree(run)

    trainer = child(command_line, command)
    trainer.until(lambda: len(journal(run, "start")) == 2)
    trainer.until_step(run, changed + 2)
    last = sr.send(run, "stop").step
    assert "Fetching the run" in trainer.finish()
    assert journal(run, "start")[1]["step"] > 0
    assert sorted(p.rpartition("/")[2] for p in s3.ls(f"{name}/poems/checkpoints")) == names(run)

    same = ["--config", run / "settings.toml", "--run", tmp_path / "whole"]
    cli(*train, *same, f"--steps={changed}", "--mirror=")
    cli("resume", tmp_path / "whole", "--lr=0.001", f"--steps={last}")
    assert saved_bytes(run) == saved_bytes(tmp_path / "whole")
    assert (
        "does not start afresh"
        in cli(*train, "--run", tmp_path / "new", "--mirror=s3://absent/x", status=1).err
    )
