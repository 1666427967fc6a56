"""The folder of a script's own loop, on the page and in `status`."""

import contextlib
import threading
import time

import pytest
import torch

import steadyrun as sr
from tests.support import cli, rows, wait_until
from tests.web.runs import serving


def script(folder, steps, lr=0.1, noise=0.1):
    model = torch.nn.Linear(2, 1)
    state = {"model": model, "sgd": torch.optim.SGD(model.parameters(), lr=lr)}
    loop = sr.Loop(folder, state=state, log_every=1)
    v = loop.variables(noise=noise, best=float("inf"))
    with contextlib.suppress(sr.Interrupted):
        for _ in loop.over(range(steps)):
            time.sleep(0.05)
            loop.log(loss=v.noise)


@pytest.mark.slow
def test_a_variable_is_set_from_the_page(page, tmp_path):
    from playwright.sync_api import expect

    run = tmp_path / "run"
    thread = threading.Thread(target=script, args=(run, 10_000), daemon=True)
    thread.start()
    with serving(run) as server:
        page.goto(server.url)
        expect(page.locator("#variables dl")).to_contain_text("noise0.1")
        expect(page.locator("#set option")).to_contain_text(["noise", "best", "lr", "save_every"])
        expect(page.locator("#set")).not_to_contain_text("batch_size")
        expect(page.locator("#checkpoints b").first).to_be_visible()
        expect(page.get_by_role("button", name="Rewind")).to_have_count(0)

        page.get_by_label("New value").fill("loud")
        page.keyboard.press("Enter")
        expect(page.locator("#answer.refused")).to_contain_text("Bad noise")
        page.get_by_label("New value").fill("0.05")
        page.keyboard.press("Enter")
        expect(page.locator("#variables dl")).to_contain_text("noise0.05")
        expect(page.locator("#overview .mark.change text")).to_have_text("set noise=0.05")
        wait_until(lambda: rows(run)[-1]["loss"] == 0.05)
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#runs .state")).to_have_text("stopped")
    thread.join()


def test_loops_are_compared_by_their_rates_and_variables(tmp_path):
    script(tmp_path / "a", 1)
    script(tmp_path / "b", 1, lr=0.2, noise=0.3)
    assert "noise=0.3 best=-" in cli("status", tmp_path / "b").out
    names, *runs = cli("status", tmp_path / "a", tmp_path / "b").out.splitlines()[-3:]
    assert names.endswith("lr of sgd  noise")
    assert [run.split()[-2:] for run in runs] == [["0.1", "0.1"], ["0.2", "0.3"]]
