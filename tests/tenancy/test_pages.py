"""The pages tell the truth, in Chromium.

Set MANYLORA_SCREENSHOTS to a folder to keep a picture of each case.
"""

import contextlib
import os
import re
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import open_page
from tests.support.server import serve, wait_until

LONG = "acme/" + "x" * 240

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def picture(page, name):
    if folder := os.environ.get("MANYLORA_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def enter(page, key):
    page.fill("#key", key)
    page.get_by_role("button", name="Use key").click()


@contextlib.contextmanager
def logged_in(url):
    with open_page(url) as page:
        enter(page, "operator")
        expect(page.locator("#status")).to_have_class("good")
        yield page


def row(page, name):
    return page.locator("#adapters tr").filter(has=page.get_by_role("cell", name=name, exact=True))


def load(server, name, path):
    return server.post(
        "/v1/load_lora_adapter", lora_name=name, lora_path=str(path), load_inplace=True
    )


def after_a_poll(page):
    for _ in range(2):
        page.wait_for_event(
            "requestfinished", lambda request: re.search("/metrics|/placement", request.url)
        )


@pytest.fixture(scope="module")
def router(site):
    flags = ["--replica", site.server.url, "--tenants", site.file, "--listing-interval", "0.5"]
    with serve(*flags, api_key="operator", command=("-m", "manylora", "route")) as running:
        wait_until(lambda: running.http.get("/health").status_code == 200)
        yield running


@pytest.fixture(params=["server", "router"])
def front(request, site):
    return request.getfixturevalue("router") if request.param == "router" else site.server


def test_a_wrong_key_is_said_to_be_wrong_until_it_is_changed(front, request):
    with open_page(front.url) as page:
        enter(page, "mistyped")
        expect(page.locator("#login-error")).to_have_text("That key is wrong.")
        for _ in range(2):
            page.wait_for_event("response", lambda response: response.status == 401)
        expect(page.locator("#login-error")).to_be_visible()
        picture(page, f"wrong-key-{request.node.callspec.id}")
        enter(page, "operator")
        expect(page.locator("#login")).to_be_hidden()


def test_a_stopped_process_is_not_green_and_its_figures_are_marked_old(front, request):
    with logged_in(front.url) as page:
        front.process.send_signal(signal.SIGSTOP)
        try:
            expect(page.locator("#status")).to_have_text("not answering")
            expect(page.locator("#stale")).to_contain_text("The figures below are from")
            assert (
                page.locator("#load").count() == 0
                or "s ago" in page.locator("#load").text_content()
            )
            picture(page, f"stopped-{request.node.callspec.id}")
        finally:
            front.process.send_signal(signal.SIGCONT)
        expect(page.locator("#status")).to_have_class("good")
        expect(page.locator("#stale")).to_be_hidden()


def test_an_alias_shows_its_targets(site):
    site.server.post("/v1/load_lora_adapter", lora_name="prod", alias={"shared": 1})
    with logged_in(site.server.url) as page:
        expect(row(page, "prod")).to_contain_text(re.compile("alias.*shared"))
    site.server.http.delete("/v1/adapters/prod")


def test_a_dead_engine_is_not_green(site):
    with logged_in(site.server.url) as page:
        page.route(
            "**/health",
            lambda route: route.fulfill(status=503, json={"error": {"message": "no progress"}}),
        )
        expect(page.locator("#status.bad")).to_have_text("no progress")


def test_refusals_and_warnings_show_among_hundreds_and_can_be_cleared(site, router):
    server, good = site.server, site.root / "acme/one"
    names = [LONG, "swapped", *(f"many-{number}" for number in range(210))]
    assert {load(server, name, good).status_code for name in names} == {200}
    assert load(server, "swapped", site.root / "acme/broken").status_code == 400
    assert load(server, "typo", site.root / "nowhere").status_code == 404
    assert "nowhere" in server.log()

    def with_warning(route):
        listing = route.fetch().json()
        next(each for each in listing["data"] if each["id"] == "many-209")["warnings"] = [
            "A prefix was repaired."
        ]
        route.fulfill(json=listing)

    with logged_in(server.url) as page:
        page.route("**/v1/adapters", with_warning)
        expect(row(page, "typo")).to_contain_text("nowhere")
        expect(row(page, "swapped")).to_contain_text(
            re.compile("device.*This version still serves")
        )
        expect(row(page, "many-209").locator(".warn")).to_have_text("A prefix was repaired.")
        expect(row(page, LONG)).to_be_visible()
        assert page.locator(".scroll").evaluate("box => box.scrollWidth <= box.clientWidth")
        picture(page, "refusals-server")
        page.unroute_all(behavior="ignoreErrors")
    with logged_in(router.url) as page:
        expect(row(page, "typo")).to_contain_text(re.compile("not loaded.*nowhere"))
        expect(row(page, "typo").locator(".tier.host")).to_have_count(0)
        expect(row(page, "swapped").locator(".tier.host")).to_have_count(1)
        assert page.locator(".scroll").last.evaluate("box => box.scrollWidth <= box.clientWidth")
        picture(page, "refusals-router")
        page.get_by_role("button", name="Clear errors").click()
        expect(row(page, "typo")).to_have_count(0)
    assert not any(
        each.get("last_error") for each in server.http.get("/v1/adapters").json()["data"]
    )
    for name in names:
        server.post("/v1/unload_lora_adapter", lora_name=name)


def test_traffic_drops_no_click_focus_or_selection(site):
    def traffic():
        assert (
            site.server.post(
                "/v1/completions", model="acme/one", prompt="Hi", max_tokens=1
            ).status_code
            == 200
        )
        after_a_poll(page)

    site.server.post("/v1/completions", model="acme/one", prompt="Hi", max_tokens=1)
    with logged_in(site.server.url) as page:
        box, digest = page.get_by_label("Try acme/one"), row(page, "acme/one").locator("code")
        before = row(page, "acme/one").text_content()
        after_a_poll(page)
        box.hover()
        page.mouse.down()
        traffic()
        page.mouse.up()
        expect(box).to_be_checked()
        digest.evaluate("node => getSelection().selectAllChildren(node)")
        traffic()
        expect(box).to_be_focused()
        assert page.evaluate("String(getSelection())") == digest.text_content()
        assert row(page, "acme/one").text_content() != before


def test_many_ticked_adapters_leave_the_dashboard_a_connection(site):
    names = [f"tick-{number}" for number in range(6)]
    for name in names:
        load(site.server, name, site.root / "acme/one")
    # So that every request keeps its connection.
    assert site.server.post("/pause").status_code == 200
    try:
        with logged_in(site.server.url) as page:
            for name in names:
                page.get_by_label(f"Try {name}").check()
            page.get_by_label("Prompt").fill("Hello")
            page.get_by_label("Max tokens").fill("3")
            page.get_by_role("button", name="Send").click()
            expect(page.locator("article p")).to_have_text(["…"] * 4 + ["not sent yet"] * 3)
            after_a_poll(page)
            site.server.post("/resume")
            expect(page.locator("article p")).to_contain_text(["cut at the token limit"] * 7)
            picture(page, "playground")
    finally:
        site.server.post("/resume")
