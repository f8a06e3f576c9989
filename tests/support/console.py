"""The console in Chromium. Set MANYLORA_SCREENSHOTS to a folder to keep pictures of it."""

import contextlib
import os
import re
from pathlib import Path

from playwright.sync_api import expect

from tests.support.browser import open_page

MARKUP = "<img src=x onerror=alert(1)>"


@contextlib.contextmanager
def signed_in(front, key="operator", at="overview"):
    with open_page(front.url) as page:
        sign_in(page, key)
        expect(page.locator("main")).to_be_visible()
        visit(page, at)
        yield page


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    with page.expect_event("load"):
        page.keyboard.press("Enter")


def visit(page, address):
    page.evaluate("address => location.hash = `#/${address}`", address)


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def confirm(page, action):
    press(page.get_by_role("dialog"), action)
    expect(page.get_by_role("dialog")).to_have_count(0)


def column(page, table, title):
    return page.locator(f'#{table} td[data-label="{title}"]')


def choose(page, *models):
    for model in models:
        page.get_by_role("combobox", name="Add a model").fill(model)
        expect(page.locator("[role=option][aria-selected=true] span").first).to_have_text(model)
        page.keyboard.press("Enter")


def send(page, text):
    page.fill("#input", text)
    press(page, "Send")


def finished(page, count):
    expect(page.locator(".footer", has_text=re.compile(r"\d m?s"))).to_have_count(count)


def answer_of(server, model, messages):
    body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 8}
    return server.post("/v1/chat/completions", **body).json()["choices"][0]["message"]["content"]


def look(page, name):
    """Check that the page fits a phone and a desktop."""
    folder = os.environ.get("MANYLORA_SCREENSHOTS")
    for width, height in ((375, 740), (1280, 800)):
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder:
            page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)
