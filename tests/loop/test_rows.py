"""What a Loop logs reaches its rows."""

import pytest

import steadyrun as sr
from tests.support import rows


def test_what_is_logged_seldom_is_not_lost_between_rows(tmp_path):
    loop = sr.Loop(tmp_path, state={})
    for i in loop.over(range(33)):
        loop.log(loss=i, **({"score": i} if i % 16 == 0 else {}))
    loop.log(test=1)
    found = {row["step"]: row.keys() & {"loss", "score", "test"} for row in rows(tmp_path)}
    both = {"loss", "score"}
    assert found == {
        1: both,
        10: {"loss"},
        17: both,
        20: {"loss"},
        30: {"loss"},
        33: both | {"test"},
    }


@pytest.mark.parametrize("last", [320, 323])
def test_quick_steps_lose_no_row_and_those_after_a_checkpoint_are_written_at_once(
    tmp_path, monkeypatch, last
):
    monkeypatch.setattr("steadyrun.loop.driver._BOUNDARY_SECONDS", 1000)
    loop = sr.Loop(tmp_path, state={}, save_every=200)
    with pytest.raises(ZeroDivisionError):
        for i in loop.over(range(400)):
            if i in (10, 210):
                assert rows(tmp_path)[-1]["step"] == i
            1 / (i - last)
            loop.log(loss=i + 1)
    assert [(row["step"], row["loss"]) for row in rows(tmp_path)] == [
        (step, step) for step in range(10, 321, 10)
    ]
