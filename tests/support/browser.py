"""A page in the Chromium found on PATH."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

FLAGS = """--disable-gpu --disable-quic --no-first-run
--disable-background-networking --disable-component-update
--disable-sync"""


@contextlib.contextmanager
def open_page(url):
    """Fails at the end if a script threw, or if the page asked for anything outside `url`."""
    executable = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if executable is None:
        pytest.skip("needs Chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=FLAGS.split())
        page = browser.new_context(viewport={"width": 1280, "height": 900}).new_page()
        page.set_default_timeout(60_000)
        problems = []
        page.on("pageerror", problems.append)
        page.on(
            "request", lambda request: request.url.startswith(url) or problems.append(request.url)
        )
        page.goto(url)
        yield page
        browser.close()
    assert not problems
