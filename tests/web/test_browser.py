import json

import pytest
import torch

import steadyrun as sr
from tests import toy
from tests.durability.processes import train
from tests.support import cli, journal, rows
from tests.web.runs import (
    MARKUP,
    journal_set,
    make_run,
    serving,
    train_to,
    training,
    write_rows,
    write_sample,
)

expect = pytest.importorskip("playwright.sync_api", reason="needs Playwright").expect
pytestmark = pytest.mark.slow


def test_a_live_run_is_steered_from_the_page(page, tmp_path, child):
    run = tmp_path / "run"
    trainer = child(train, run, steps=10**6, delay=0.1, evals=toy.val(), eval_every=10)
    trainer.until_step(run, 3)
    answer, state = page.locator("#answer"), page.locator("#runs .state")
    with serving(run) as server:
        page.goto(server.url)
        expect(page.locator("#overview .legend button")).to_have_text(["loss", "val/loss"])

        page.get_by_label("New value").fill("fast")
        page.keyboard.press("Enter")
        expect(answer).to_contain_text("Bad lr")

        page.get_by_label("New value").fill("0.002")
        page.get_by_role("button", name="Set", exact=True).click()
        marker = page.locator("#overview .mark.change")
        expect(marker.get_by_text("set lr=0.002")).to_be_visible()
        (command,) = journal(run, "command")
        expect(marker.first).to_have_attribute("data-step", str(command["step"]))
        expect(answer).to_contain_text(f"Step {command['step']:,}:")
        trainer.until_step(run, command["step"] + 1)
        assert [row["lr"] for row in rows(run)[command["step"] :][:2]] == [0.01, 0.002]

        page.get_by_role("button", name="Pause").click()
        expect(state).to_have_text("paused")
        page.get_by_role("button", name="Rewind to step 0").click()
        expect(page.locator("#undone del").last).to_have_text("set lr=0.002")
        expect(marker).to_have_count(0)
        page.get_by_role("button", name="Stop").click()
        expect(state).to_have_text("stopped")
        expect(page.get_by_role("button", name="Save", exact=True)).to_be_disabled()
    trainer.finish()


@pytest.mark.parametrize("kind", ["live", "report"])
def test_markup_stays_text(page, tmp_path, kind):
    name, metric = "<img src=x onerror=attacked=1>", "<script>attacked=1<b>"
    folder = make_run(tmp_path / name, notes=MARKUP, message=MARKUP)
    write_rows(folder, [{"step": 1, metric: 1.0}])
    write_sample(folder, 1, MARKUP)
    cli("report", folder)
    with serving(folder) as server:
        page.goto(server.url if kind == "live" else (folder.path / "report.html").as_uri())
        for selector in (".sample", "#notes p", "#runs li"):
            expect(page.locator(selector)).to_have_text(MARKUP)
        expect(page.locator("#runs h2")).to_have_text(name)
        expect(page.locator("#overview h2")).to_have_text(metric)
    assert page.locator("main script, main img").count() == 0
    assert page.evaluate("() => window.attacked") is None
    assert page.get_by_role("button", name="Save", exact=True).count() == (kind == "live")


def test_runs_are_compared_and_read_by_keyboard_at_phone_width(page, tmp_path):
    one = make_run(tmp_path / "one", [1 / step for step in range(1, 4001)])
    two = make_run(tmp_path / "two", [0.0] * 4000)
    journal_set(two, 100, lr=0.5)
    page.set_viewport_size({"width": 360, "height": 740})
    with serving(one, two) as server:
        page.goto(server.url)
        expect(page.locator("#overview .plot .band")).to_have_count(2)
        page.get_by_role("radio", name="two").check()
        expect(page.locator("#overview").get_by_text("set lr=0.5")).to_be_visible()
        page.get_by_label("Log scale").check()

        page.locator("#overview .plot").focus()
        for key in "+++":
            page.keyboard.press(key)
        expect(page.locator("#overview .plot .band")).to_have_count(0)  # every step is drawn
        page.keyboard.press("ArrowRight")
        expect(page.locator(".tip p").first).to_have_text("one2.5e-4at 4,000")
        assert page.evaluate("() => document.documentElement.scrollWidth") == 360
        page.keyboard.press("0")
        expect(page.locator("#overview .plot .band")).to_have_count(2)


def test_a_double_click_sends_one_command(page, tmp_path):
    state = page.locator("#runs .state")
    with training(tmp_path / "run", delay=0.05) as run, serving(run) as server:
        sr.send(run, "continue")
        page.goto(server.url)
        for name in ("Pause", "Save"):
            page.get_by_role("button", name=name, exact=True).click()
            expect(page.locator("#answer.done b")).to_have_text(f"run: {name.lower()}")
            expect(state).to_have_text("paused")
            page.mouse.down(click_count=2)  # the second half, after the answer has come
            page.mouse.up(click_count=2)
        page.get_by_role("button", name="Evaluate").click()
        expect(page.locator("#answer.done")).to_contain_text("val/loss")
        assert [entry["name"] for entry in journal(run, "command")][2:] == ["pause", "save", "eval"]


def test_a_trace_holds_its_step_and_not_the_evaluation_before_it(page, tmp_path):
    def marked(model, batch):
        with torch.profiler.record_function("training" if model.training else "evaluation"):
            return toy.loss(model, batch)

    task = sr.Task(toy.Augmented(), marked)
    with training(tmp_path / "run", tasks=task, delay=0.05) as run, serving(run) as server:
        page.goto(server.url)
        commands = {"Profile": "profile", "Evaluate": "eval", "Continue": "continue"}
        for name, command in commands.items():
            page.get_by_role("button", name=name).click()
            expect(page.locator("#answer.done b")).to_have_text(f"run: {command}")
    trace = json.loads((run / "traces" / "step-00000001.json").read_bytes())
    names = [event.get("name") for event in trace["traceEvents"]]
    assert (names.count("training"), names.count("evaluation")) == (1, 0)


def test_a_typed_command_is_quoted_as_in_a_shell(page, tmp_path):
    with training(tmp_path / "run") as run, serving(run) as server:
        page.goto(server.url)
        page.get_by_text("Schedule, or another command").click()
        page.get_by_label("Command").fill("sample don't")
        page.keyboard.press("Enter")
        expect(page.locator("#answer.refused")).to_contain_text("No closing quotation")
        page.get_by_label("Command").fill('sample "To be or not"')
        page.get_by_label("At step").fill("2")
        page.keyboard.press("Enter")
        expect(page.locator("#answer")).to_contain_text("Scheduled for step 2")
        train_to(run, 3)
        expect(page.locator(".sample")).to_have_text("To be or not")


def test_labels_stay_inside_the_axes_on_a_phone(page, tmp_path):
    folder = make_run(tmp_path / "run", [1 / step for step in range(1, 101)])
    for step in (2, 55, 99):
        journal_set(folder, step, weight_decay=0.125, batch_size=128)
    page.set_viewport_size({"width": 320, "height": 640})
    with serving(folder) as server:
        page.goto(server.url)
        labels = page.locator("#overview .mark text")
        expect(labels).to_have_count(3)
        edges = "all => all.map(one => one.getBBox()).map(box => [box.x, box.x + box.width])"
        left, right = page.locator("#overview .axes line").evaluate_all(edges)[0]
        assert all(left <= start < end <= right for start, end in labels.evaluate_all(edges))


def test_a_chat_sample_is_shown_as_question_answer_and_wanted_answer(page, tmp_path):
    folder = make_run(tmp_path / "run")
    write_sample(folder, 1, "Quito", question=MARKUP, wanted="Lima", prompt="<|im_start|>user")
    with serving(folder) as server:
        page.goto(server.url)
        expect(page.locator(".sample > *")).to_have_text(
            ["Question", MARKUP, "Answer", "Quito", "Wanted", "Lima"]
        )
        write_sample(folder, 2, "Yes", question="Sure?", wanted="")
        expect(page.locator(".sample > *")).to_have_text(["Question", "Sure?", "Answer", "Yes"])
