"""Several runs on one page, in a browser."""

import math
import random

import numpy as np
import pytest

from steadyrun.control.inbox import Inbox
from tests.web.runs import journal_set, make_run, serving, write_rows, write_sample

expect = pytest.importorskip("playwright.sync_api", reason="needs Playwright").expect
pytestmark = pytest.mark.slow


def drawn(page, *folders):
    """The pixels of each run's smoothed loss."""
    with serving(*folders) as server:
        page.goto(server.url)
        lines = page.locator("#overview .plot polyline:not(.raw)")
        expect(lines).to_have_count(len(folders))
        texts = lines.evaluate_all("lines => lines.map(line => line.getAttribute('points'))")
    return [np.array([pair.split(",") for pair in text.split()], float) for text in texts]


def logged(path, steps, every, noise):
    folder, rng = make_run(path, step=steps), random.Random(0)
    losses = {s: math.exp(-s / 200) + noise * rng.random() for s in range(0, steps + 1, every)}
    write_rows(folder, ({"step": step, "loss": loss} for step, loss in losses.items()))
    return folder


@pytest.mark.parametrize(
    ("short", "long", "every"), [(288, 500, 10), (288, 500, 1), (900, 5000, 1)]
)
def test_identical_runs_of_different_lengths_lie_on_one_line(page, tmp_path, short, long, every):
    folders = [logged(tmp_path / str(steps), steps, every, noise=0.2) for steps in (short, long)]
    one, other = drawn(page, *folders)
    shared = len(one) - 1  # its last bucket may be half full
    assert shared > 20 and one[:shared].tolist() == other[:shared].tolist()


def test_a_run_that_logs_less_often_lags_by_as_much(page, tmp_path):
    dense, sparse = drawn(page, *(logged(tmp_path / str(n), 500, n, noise=0) for n in (1, 10)))
    assert np.abs(np.interp(sparse[:, 0], *dense.T) - sparse[:, 1]).max() < 0.5


def test_the_settings_that_differ_stand_beside_the_best_scores(page, tmp_path):
    best = {"metric": "val/loss", "score": 1.5, "step": 2}
    a = make_run(tmp_path / "a", best=best, settings={"model": "<b>", "clip": 1.0})
    b = make_run(tmp_path / "b", settings={"model": "scratch", "clip": 1.0})
    journal_set(b, 2, lr=0.5)
    with serving(a, b) as server:
        page.goto(server.url)
        expect(page.locator("#comparison :is(th, td)")).to_have_text(
            [
                *("Run", "Best", "lr", "model"),
                *("a", "1.5 val/loss at 2", "0.01", "<b>"),
                *("b", "–", "0.01, then 0.5 from step 2", "scratch"),
            ]
        )


def test_a_command_and_its_answer_belong_to_one_named_run(page, tmp_path):
    a, b, c = (make_run(tmp_path / name) for name in "abc")
    write_sample(b, 1, "of b")
    answer, heading = page.locator("#answer"), page.locator("#steering h2")
    with serving(a, b, c) as server:
        page.goto(server.url)
        page.get_by_role("radio", name="b").check()
        held = []
        page.route("**/api/command*", lambda route: held.append(route))
        page.get_by_label("New value").fill("0.5")
        page.keyboard.press("Enter")
        expect(answer).to_contain_text("Waiting")

        page.get_by_role("radio", name="c").check()
        held.pop().continue_()
        page.unroute("**/api/command*")
        expect(page.locator("#runs li")).to_have_text("Pending: set lr=0.5")
        expect(answer).to_be_empty()
        expect(page.locator("#samples")).to_be_hidden()
        page.get_by_role("radio", name="b").check()
        expect(answer.locator("b")).to_have_text("b: set lr=0.5")
        expect(answer).to_contain_text("next start")

        page.get_by_role("radio", name="c").check()
        page.reload()
        expect(heading).to_have_text("Steer c")
        expect(page.get_by_role("radio", name="c")).to_be_checked()
        page.get_by_label("New value").fill("0.25")
        page.keyboard.press("Enter")
        expect(answer).to_contain_text("next start")
    waiting = [list(map(str, Inbox(folder).waiting())) for folder in (a, b, c)]
    assert waiting == [[], ["set lr=0.5"], ["set lr=0.25"]]
