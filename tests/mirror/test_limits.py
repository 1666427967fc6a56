"""Little room, few file descriptors, a trash that counts, and secrets."""

import contextlib
import io
import os
import resource
import shutil
import threading
import time

import pytest

import steadyrun as sr
from steadyrun.hooks import mirror
from steadyrun.hooks.mirror.address import Address, holds_secret
from steadyrun.store.manifest import Manifest
from tests import toy
from tests.durability import disk
from tests.mirror.runs import in_step_with, mirrored, names, steps, stop_at
from tests.support import assert_identical, cli, journal, wait_until


def used(folder):
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total


def wide():
    """Its tensors outweigh the other files: 64 kB of weights, and twice that for AdamW."""
    toy.torch.manual_seed(0)
    return toy.nn.Sequential(toy.nn.Linear(6, 2000), toy.nn.Linear(2000, 1))


@contextlib.contextmanager
def quota(drive, limit):
    """A write fails, half done, if it would take `drive` past `limit()` bytes."""

    def around(operation, call, args):
        if operation.name == "write" and used(drive) + len(args[1]) > limit():
            refused.append(operation)
            call(args[0], args[1][: max(limit() - used(drive), 0)])
            raise OSError(28, os.strerror(28))
        return call(*args)

    refused = []
    with disk.intercepted(drive, around):
        yield refused


def test_a_full_drive_that_is_freed_bit_by_bit_catches_up(tmp_path):
    run, drive, room = tmp_path / "run", tmp_path / "drive", [170_000]
    drive.mkdir()

    def free(run, event):
        if isinstance(event, sr.events.Step) and event.step % 3 == 1 and 3 < event.step < 12:
            count = len(refused)
            run._trainer.session.checkpointer.wait()
            wait_until(lambda: len(refused) > count)
            room[0] += 30_000
        if isinstance(event, sr.events.Step) and event.step == 12:
            room[0] = 300_000  # for step 0 and one more, but not beside the pieces of others

    with quota(drive, lambda: room[0]) as refused:
        mirrored(run, drive / "copy", model=wide(), lr=1e-4, hooks={"free": free}).fit()
    assert names(drive / "copy") == names(run)
    assert not [path for path in (drive / "copy/.mirror").rglob("*") if path.is_file()]
    assert_identical(run, drive / "copy")


def test_a_drive_with_room_for_the_kept_checkpoints_alone_stays_current(tmp_path):
    run, drive = tmp_path / "run", tmp_path / "drive"
    drive.mkdir()
    with quota(drive, lambda: 500_000) as refused:
        hooks = in_step_with(drive / "copy")
        mirrored(run, drive / "copy", model=wide(), lr=1e-4, keep=2, hooks=hooks).fit()
    assert refused
    assert steps(drive / "copy") == [0, 9, 12]


def test_the_last_whole_checkpoint_is_not_given_up_for_room(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(mirror, "_END_SECONDS", 0)
    run, drive = tmp_path / "run", tmp_path / "drive"
    drive.mkdir()
    mirrored(run, drive / "copy", model=wide(), lr=1e-4, hooks=stop_at(3)).fit()
    with quota(drive, lambda: 400_000):
        mirrored(run, drive / "copy", model=wide(), lr=1e-4).fit()
        assert steps(drive / "copy") == [0, 3]
    assert "lacks the end of the run" in capsys.readouterr().err


def test_deleted_checkpoints_reach_a_trash_empty_and_backups_keep_theirs(tmp_path):
    def around(operation, call, args):
        if operation.name in ("unlink", "replace"):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(args[operation.name == "replace"])  # noqa: PTH116
                trash.append(status.st_size * (status.st_nlink == 1))
        return call(*args)

    run, copy, trash = tmp_path / "run", tmp_path / "copy", []
    mirrored(run, copy, model=wide(), lr=1e-4, hooks=stop_at(3)).fit()
    backup = shutil.copytree(copy / "checkpoints", tmp_path / "backup", copy_function=os.link)
    before = disk.contents(backup)
    with disk.intercepted(copy, around):
        mirrored(run, copy, model=wide(), lr=1e-4, hooks=in_step_with(copy)).fit()
    assert steps(copy) == [0, 12]
    assert len(trash) > 9 and sum(trash) < 20_000
    assert disk.contents(backup) == before


def with_few_descriptors(root):
    limit = len(os.listdir("/dev/fd")) + 24  # noqa: PTH208
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    options = {"steps": 20, "keep_every": 1}
    toy.run(root / "run", **options).fit()
    mirrored(root / "run", root / "copy", **options).fit()
    mirrored(root / "fetched", root / "copy", **options).fit()


@pytest.mark.slow
def test_more_files_than_descriptors_are_copied_and_fetched(tmp_path, child):
    child(with_few_descriptors, tmp_path).finish()
    assert steps(tmp_path / "copy") == steps(tmp_path / "fetched") == list(range(21))


def test_a_link_slower_than_the_saves_still_gets_whole_checkpoints_across(tmp_path):
    def slow(operation):
        if operation.name == "replace" and operation.path.startswith("checkpoints/00000003"):
            started.append(operation)
            wait_until(lambda: steps(run) == [0, 12])
        if operation.name == "replace":
            arrived.append(operation.path)

    def wait(run):
        run._trainer.session.checkpointer.wait()
        wait_until(lambda: started)

    run, copy, started, arrived = tmp_path / "run", tmp_path / "copy", [], []
    with disk.before(copy, slow):
        mirrored(run, copy, hooks={"wait": toy.on_step(5, wait)}).fit()
    assert f"checkpoints/{Manifest('step', 3).name}" in arrived


def test_the_end_waits_for_a_slow_copy_to_a_mirror_that_has_come_back(tmp_path, monkeypatch):
    def slow(operation):
        if operation.name == "replace" and operation.path.startswith("drive/copy/checkpoints/0"):
            copying.set()
            wait_until(lambda: len(journal(run, "end")) == 2)
            time.sleep(0.05)

    def mount(handle):
        wait_until(lambda: "Cannot write to the mirror" in said.getvalue())
        (tmp_path / "drive").mkdir()
        wait_until(copying.is_set)

    monkeypatch.setattr(mirror, "_END_SECONDS", 0)
    run, copying = tmp_path / "run", threading.Event()
    toy.run(run, steps=2).fit()
    with disk.before(tmp_path, slow), contextlib.redirect_stderr(said := io.StringIO()):
        mirrored(run, tmp_path / "drive/copy", hooks={"mount": toy.on_step(4, mount)}).fit()
    assert "lacks the end" not in said.getvalue()
    assert steps(tmp_path / "drive/copy") == [0, 12]


SECRETS = {
    "s3://KEYID:ab/cd+SECRET@bucket/x": "s3://bucket/x",
    "s3://KEYID:a@b?cSECRET@bucket/x": "s3://bucket/x",
    "s3://KEYID:ab%2FSECRET@bucket/x": "s3://bucket/x",
    "az://SECRET@container/x": "az://container/x",
    "simplecache::gs://KEYID:SECRET@bucket/x": "simplecache::gs://bucket/x",
    "az://container/x?sv=1&sig=SECRET/long@er": "az://container/x",
}


@pytest.mark.parametrize("url", SECRETS)
def test_no_secret_is_in_a_mirrors_name_or_in_its_clients_errors(url):
    address = Address(url, {"client_kwargs": {"session_token": "SECRET-2"}})
    assert holds_secret(url)
    assert address.name == SECRETS[url]
    said = address.explain(OSError(f"{url} refused 'SECRET-2'"))
    assert "SECRET" not in said and "KEYID" not in said and "refused" in said


@pytest.mark.parametrize("url", ["s3://bucket/run@2", "/drive/me@example.org/why?", "gs://b/a:b"])
def test_a_url_without_a_secret_is_shown_and_recorded_whole(url):
    assert (Address(url, {}).name, holds_secret(url)) == (url, False)


def test_a_password_that_a_client_would_take_for_a_host_is_refused_unspoken():
    with pytest.raises(sr.BadInput, match="%2F") as refusal:
        Address("sftp://me:ab/SECRET@host/x", {})
    assert "SECRET" not in str(refusal.value)


@pytest.mark.slow
def test_a_key_in_an_s3_url_is_used_and_reaches_no_file_and_no_terminal(tmp_path, bucket):
    (text := tmp_path / "text.txt").write_text(" ".join(str(n * n) for n in range(2000)))
    words = ["train", "lm", text, "--model=scratch", "--tokenizer=char", "--layers=1", "--width=16"]
    words += ["--steps=2", "--sample-every=never", "--run"]
    (s3, name), login = bucket, "s3://KEYID:SECRET/SECRET@"
    said = [
        cli(*words, tmp_path / "run", f"--mirror={login}{name}/x"),
        cli(*words, tmp_path / "new", f"--mirror={login}absent/x", status=1),
        cli("report", tmp_path / "run", "--out", tmp_path / "report.html"),
    ]
    there = s3.cat(s3.find(name))
    assert f"{name}/x/checkpoints/step-00000002.json" in there
    for content in (*disk.contents(tmp_path).values(), *there.values(), repr(said).encode()):
        assert b"SECRET" not in content and b"KEYID" not in content
