"""A resume says whether it makes the killed start's steps again with the same losses."""

import pytest

import steadyrun as sr
from tests import toy


def killed(folder, **options):
    with pytest.raises(toy.Crash):
        toy.run(folder, steps=12, save_every=5, crash_at=9, **options).fit()


def test_an_exact_resume_is_verified(tmp_path, capsys):
    killed(tmp_path)
    toy.run(tmp_path, steps=12, save_every=5).fit()
    assert capsys.readouterr().err.count("Resume verified: 3 logged steps, 6 to 8,") == 1


def test_the_first_step_that_differs_is_named_and_hooks_are_told(tmp_path, capsys):
    def task():
        calls = iter(range(1, 99))
        return sr.Task(toy.Augmented(), lambda *args: toy.loss(*args) + (next(calls) == 7))

    def listen(run, event):
        troubles.extend([event.message] if isinstance(event, sr.events.Trouble) else [])

    troubles = []
    killed(tmp_path, tasks=task())
    toy.run(tmp_path, steps=12, save_every=5, tasks=task(), hooks={"listen": listen}).fit()
    [message] = troubles
    assert "at step 7, loss was" in message
    assert "Step 6 still agreed" in message
    assert "verified" not in capsys.readouterr().err


@pytest.mark.parametrize("how", ["flag", "send"])
def test_a_change_that_was_asked_for_is_no_alarm(tmp_path, capsys, how):
    killed(tmp_path)
    if how == "send":
        sr.send(tmp_path, "set", lr=0.5)
    toy.run(tmp_path, steps=12, save_every=5, **({"lr": 0.5} if how == "flag" else {})).fit()
    said = capsys.readouterr().err
    assert "differs" not in said
    assert "verified" not in said
