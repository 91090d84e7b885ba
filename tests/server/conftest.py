"""The browser fixtures."""

import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright
from server_samples import create_test_app, run_server

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def shared_page():
    """One page for a module's tests, since each new page starts a process."""
    if not CHROMIUM:
        pytest.skip("It needs chromium on PATH.")
    with run_server(create_test_app()) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS)
        page = browser.new_page(base_url=url, locale="en", permissions=["clipboard-read"])
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
        page.on(
            "request",
            lambda request: urlsplit(request.url).hostname in ("127.0.0.1", None) or errors.append(request),
        )
        page.on("dialog", lambda dialog: dialog.accept())
        yield page, errors
        browser.close()


@pytest.fixture
def page(shared_page):
    page, errors = shared_page
    errors.clear()
    page.set_viewport_size({"width": 1280, "height": 720})
    page.goto("/")
    yield page
    page.unroute_all()
    page.evaluate("localStorage.clear()")
    assert not errors
