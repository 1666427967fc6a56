import shutil

import pytest

from tests import toy
from tests.support import cli, journal, rows
from tests.web.runs import MARKUP, journal_set, make_run, serving, write_rows, write_sample

playwright = pytest.importorskip("playwright.sync_api", reason="needs Playwright")
expect = playwright.expect
pytestmark = pytest.mark.slow

_BROWSERS = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_PATIENCE = 120_000  # milliseconds


@pytest.fixture(scope="module")
def browser():
    if not (path := next(filter(None, map(shutil.which, _BROWSERS)), None)):
        pytest.skip("needs Chromium on PATH")
    expect.set_options(timeout=_PATIENCE)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=_OFFLINE)


@pytest.fixture
def page(browser):
    """A tab in which an error of the script or a breach of the policy fails the test."""
    tab, errors = browser.new_page(), []
    tab.set_default_timeout(_PATIENCE)
    tab.on("pageerror", errors.append)
    tab.on("console", lambda message: errors.append(message.text))
    yield tab
    tab.close()
    assert [error for error in errors if "Failed to load resource" not in str(error)] == []


def test_a_live_run_is_steered_from_the_page(page, tmp_path, spawn):
    run = tmp_path / "run"
    trainer = spawn(*toy.command(run, steps=10**6, delay=0.1, val=True, eval_every=10))
    trainer.until_step(run, 3)
    answer, state = page.locator("#answer"), page.locator("#runs .state")
    page.on("dialog", lambda dialog: dialog.accept())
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
        expect(page.locator("#history del").first).to_be_visible()
        expect(marker).to_have_count(0)
        page.get_by_role("button", name="Stop").click()
        expect(state).to_have_text("stopped")
        expect(page.get_by_role("button", name="Save", exact=True)).to_be_disabled()
    trainer.finish()
    expect(page.locator("#connection")).to_contain_text("Not connected")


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
