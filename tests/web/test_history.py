"""What the page shows as current is current: in a browser, after rewinds, kills and changes."""

import pytest

import steadyrun as sr
from steadyrun.control.status import Status, publish
from steadyrun.store.folder import Folder
from tests import toy
from tests.support import cli, rows
from tests.web.runs import journal_set, make_run, serving, train_to, training

expect = pytest.importorskip("playwright.sync_api", reason="needs Playwright").expect
pytestmark = pytest.mark.slow


def test_a_discarded_models_sample_is_not_shown(page, tmp_path):
    with training(tmp_path / "run") as run, serving(run) as server:
        sr.send(run, "sample", "kept")
        train_to(run, 5)
        page.goto(server.url)
        page.get_by_label("Prompt").fill("discarded")
        page.keyboard.press("Enter")
        expect(page.locator(".sample")).to_have_text("discarded")
        sr.send(run, "rewind", 0)
        train_to(run, 9)
        expect(page.locator("#runs dd").first).to_contain_text("9")
        expect(page.locator(".sample")).to_have_text("kept")
        expect(page.locator("#answer del")).to_have_text("Step 5: discarded")
    page.goto(f"file://{cli('report', run).out.strip()}")
    expect(page.locator(".sample")).to_have_text("kept")
    assert "discarded" in (run / "aside" / "samples" / "step-00000005.jsonl").read_text()


def test_of_two_changes_at_one_step_the_one_that_was_used_is_named(page, tmp_path):
    with training(tmp_path / "run") as run, serving(run) as server:
        train_to(run, 5)
        sr.send(run, "set", lr=0.5, clip=2)
        sr.send(run, "set", lr=0.25)
        train_to(run, 9)
        page.goto(server.url)
        labels = page.locator("#overview .mark.change text")
        expect(labels).to_have_text(["set lr=0.25", "set clip=2.0"])
        assert {row["lr"] for row in rows(run)[6:]} == {0.25}


def test_undone_entries_are_folded_away_and_scheduled_ones_are_not_done(page, tmp_path):
    with training(tmp_path / "run") as run, serving(run) as server:
        train_to(run, 5)
        for _ in range(12):
            sr.send(run, "eval")
        sr.send(run, "rewind", 0)
        page.goto(server.url)
        page.get_by_text("Schedule, or another command").click()
        page.get_by_label("Command").fill("set lr=0.5")
        page.get_by_label("At step").fill("7")
        page.keyboard.press("Enter")
        expect(page.locator("#answer.waiting p")).to_have_text("Scheduled for step 7.")
        expect(page.locator("#history .scheduled")).to_have_text("7set lr=0.5scheduled")
        expect(page.locator("#history")).not_to_contain_text("eval")
        expect(page.locator("#undone del").first).to_be_hidden()
        page.get_by_text("13 undone or replaced").click()
        expect(page.locator("#undone del").first).to_be_visible()

        train_to(run, 8)
        expect(page.locator("#overview .mark.change text")).to_have_text("set lr=0.5")
        expect(page.locator("#history li").first).to_have_text("8pause")
        expect(page.locator("#history .scheduled")).to_have_count(0)


def test_a_zoom_beyond_a_rewind_is_given_up(page, tmp_path):
    with training(tmp_path / "run") as run, serving(run) as server:
        train_to(run, 5)
        sr.send(run, "save")
        train_to(run, 40)
        page.goto(server.url)
        page.locator("#overview .plot").press("+")
        expect(page.locator("#unzoom")).to_be_enabled()
        sr.send(run, "rewind", 5)
        expect(page.locator("#unzoom")).to_be_disabled()
        expect(page.locator("#overview .plot .colour-0 circle")).to_have_count(5)


def test_a_dead_run_is_shown_as_of_its_last_save(page, tmp_path):
    with pytest.raises(toy.Crash):
        toy.run(tmp_path, steps=99, log_every=10, save_every=7, crash_at=15).fit()
    publish(Folder(tmp_path), Status(state="running", steps=99))  # as in its first second
    with serving(tmp_path) as server:
        page.goto(server.url)
        expect(page.locator("#runs .state")).to_have_text("dead")
        expect(page.locator("#runs dd").first).to_have_text("14of 99")
        expect(page.locator("#runs dd").last).to_contain_text("14")


def test_a_run_that_has_yet_to_begin_appears_when_it_does(page, tmp_path):
    with serving(tmp_path / "soon") as server:
        page.goto(server.url)
        expect(page.locator("#runs li")).to_have_text(f"No run has begun in {tmp_path}/soon yet.")
        expect(page.get_by_role("button", name="Set", exact=True)).to_be_disabled()
        journal_set(make_run(tmp_path / "soon"), 1, lr=0.5)
        expect(page.locator("#overview .mark.change text")).to_have_text("set lr=0.5")
        expect(page.locator("#runs .state")).to_have_text("finished")
