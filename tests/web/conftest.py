import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.cluster import cluster  # noqa: F401

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    """For one module, since Playwright's event loop must be gone before an async test runs."""
    program = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if program is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=program, args=quiet)


@pytest.fixture
def page(browser):
    """It fails its test on a script error, a breach of the policy, or a load from elsewhere."""
    context, faults = browser.new_context(), []
    context.set_default_timeout(60_000)
    page = context.new_page()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    local = ("http://127.0.0.1:", "http://localhost:", "file:")
    page.on("request", lambda sent: sent.url.startswith(local) or faults.append(sent.url))
    yield page
    context.close()
    assert not faults
