import shutil

import pytest

from tests.durability.conftest import child, quick_plot, slow_machine  # noqa: F401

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
    playwright = pytest.importorskip("playwright.sync_api", reason="needs Playwright")
    if not (path := next(filter(None, map(shutil.which, _BROWSERS)), None)):
        pytest.skip("needs Chromium on PATH")
    playwright.expect.set_options(timeout=_PATIENCE)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=_OFFLINE)


@pytest.fixture
def page(browser):
    """A tab in which an error of the script or a breach of the policy fails the test."""
    tab, errors = browser.new_page(), []
    tab.set_default_timeout(_PATIENCE)
    tab.on("pageerror", errors.append)
    tab.on("console", lambda message: errors.append(message.text))
    tab.on("dialog", lambda dialog: dialog.accept())
    yield tab
    tab.close()
    assert [error for error in errors if "Failed to load resource" not in str(error)] == []
