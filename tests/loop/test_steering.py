"""The commands, the mirror and the notices, on a Loop's folder."""

import shutil
import threading

import pytest
import torch

import steadyrun as sr
from tests import toy
from tests.hooks.test_notify import listener, mailbox  # noqa: F401
from tests.loop.scripts import NoLoop, bits, seed
from tests.support import cli, journal


def script(folder, *, crash_at=None, changes=(), during=None, **options):
    """`changes` does by hand, in the plain script, what a command does to the one with a Loop."""
    seed()
    model, (x, y) = toy.model(), (torch.randn(8, 6), torch.randn(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    loop = (sr.Loop if folder else NoLoop)(folder, state=state, log_every=1, **options)
    v = loop.variables(noise=0.1, rounds=1, best=float("inf"), last=torch.zeros(1))
    for i in loop.over(range(12)):
        if i in changes:
            optimizer.param_groups[0]["lr"], v.noise = changes[i]
        loss = toy.loss(model, (x + v.noise * torch.randn_like(x), y))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        loop.log(loss=loss)
        if during:
            during(loop)
        if i + 1 == crash_at:
            raise toy.Crash
    return {name: value for name, value in bits(locals()).items() if name in ("model", "v")}


def steered(folder, steps):
    """Train in this thread, while `steps` runs in another with the loop paused after step 4."""

    def steer():
        try:
            sr.send(folder, "pause", timeout=60)
            steps()
        except BaseException as error:
            errors.append(error)
        finally:
            if sr.status(folder).alive:
                sr.send(folder, "continue")

    def during(loop):
        if loop.step == 3:
            thread.start()
            while not loop._driver._session.watcher.arrived:
                threading.Event().wait(0.01)

    thread, errors = threading.Thread(target=steer), []
    try:
        return script(folder, during=during, crash_at=9, save_every=3)
    finally:
        thread.join()
        assert errors == []


def test_a_rate_and_a_variable_are_set_and_survive_a_kill(tmp_path, capsys):
    def steps():
        assert "noise=0.1 rounds=1 best=-\n" in cli("status", tmp_path).out
        assert sr.status(tmp_path).lr == 0.125
        assert sr.send(tmp_path, "set", "lr=0.03", "noise=0.5").step == 4
        assert sr.status(tmp_path).lr == 0.03
        assert "noise=0.5 " in cli("status", tmp_path).out

    with pytest.raises(toy.Crash):
        steered(tmp_path, steps)
    sr.fork(tmp_path, tmp_path.with_name("unsteered"), step=0)
    for later in sorted(tmp_path.glob("checkpoints/step-*"))[1:]:
        later.unlink()  # so the journal alone has the change
    assert script(tmp_path) == script(None, changes={4: (0.03, 0.5)})
    assert script(tmp_path.with_name("unsteered")) == script(None)
    assert "Resume verified: 8 logged steps" in capsys.readouterr().err


def test_what_cannot_work_is_refused_with_the_way_to_get_it(tmp_path):
    refusals = {
        ("rewind", 3): "steadyrun fork",
        ("eval",): "no evaluation",
        ("set", "batch_size=3"): "Choose from: best, keep",
        ("set", "rounds=0.5"): "whole number",
        ("set", "nois=1"): "Did you mean 'noise'",
    }

    def steps():
        for words, answer in refusals.items():
            with pytest.raises(sr.BadInput, match=answer):
                sr.send(tmp_path, *words)
        assert sr.send(tmp_path, "save").step == sr.status(tmp_path).saved["step"] == 4
        sr.send(tmp_path, "stop", at=6)

    with pytest.raises(sr.Interrupted) as stop:
        steered(tmp_path, steps)
    assert (stop.value.code, sr.status(tmp_path).step) == (0, 6)
    assert script(tmp_path) == script(None)


def test_a_change_waits_for_the_next_start_and_a_fork_takes_its_own(tmp_path):
    with pytest.raises(toy.Crash):
        script(tmp_path / "run", crash_at=8, save_every=6)
    sr.fork(tmp_path / "run", tmp_path / "branch", lr=0.5, noise=0.2)
    cli("send", tmp_path / "run", "set", "lr=0.01", "noise=0.3", "--at", 9)
    assert script(tmp_path / "run") == script(None, changes={9: (0.01, 0.3)})
    assert script(tmp_path / "branch") == script(None, changes={6: (0.5, 0.2)})
    assert journal(tmp_path / "run", "command")[-1]["values"] == {"lr": 0.01, "noise": 0.3}


def test_the_commands_that_read_a_folder_work(tmp_path):
    script(run := tmp_path / "run", save_every=5)
    assert "noise=0.1 " in cli("status", run).out
    assert [row["step"] for row in cli("checkpoints", run, "--verify", "--json").json] == [
        0,
        10,
        12,
    ]
    cli("fork", run, tmp_path / "branch", "--step", 10)
    assert script(tmp_path / "branch") == script(None)
    cli("report", run, "--out", tmp_path / "report.html")
    assert '"loss"' in (tmp_path / "report.html").read_text()


def test_an_empty_machine_carries_on_from_the_mirror(tmp_path, capsys):
    def hooks():
        return {"mirror": sr.Mirror(tmp_path / "far")}

    with pytest.raises(toy.Crash):
        script(tmp_path / "run", crash_at=8, save_every=6, hooks=hooks())
    shutil.rmtree(tmp_path / "run")
    assert script(tmp_path / "run", save_every=6, hooks=hooks()) == script(None)
    assert "from step 6" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Session.login_data")
def test_a_notice_tells_of_the_end(tmp_path, mailbox):  # noqa: F811
    assert script(tmp_path, hooks={"notify": sr.Notify(mailbox.url)}) == script(None)
    assert len(mailbox.about("finished")) == 1
