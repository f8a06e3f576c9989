"""Signing in and out, and what the pages say when something is wrong."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from manylora.http.console import NameQuery, Search
from tests.support.browser import open_page
from tests.support.console import ask, choose, column, look, press, send, sign_in, signed_in, visit
from tests.support.replicas import FakeReplica, router_for, running

pytestmark = pytest.mark.timeout(600)


@contextlib.contextmanager
def frozen(processes):
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)


def test_a_new_key_starts_from_a_clean_page_under_the_root_path(front):
    with open_page(f"{front.url}/llm") as page:
        sign_in(page, "mistyped")
        expect(page.locator("#sign-in-error")).to_contain_text("That key is wrong")
        look(page, "sign-in")
        sign_in(page, " acme\u200b")
        expect(page.locator("#load figcaption")).to_have_text("Requests, of all tenants")
        page.get_by_role("link", name="Playground").press("Enter")
        choose(page, "acme/one")
        page.get_by_label("System prompt").fill("A secret")
        send(page, "Another secret")
        expect(page.locator(".sent")).to_have_count(2)
        visit(page, "adapter?name=acme/one")
        expect(page.locator("#adapter-name")).to_have_text("acme/one")
        visit(page, "usage")
        press(page, "Sign out")
        sign_in(page, "beta")
        expect(page.locator("#who")).to_have_text("beta")
        visit(page, "playground")
        expect(page.get_by_label("System prompt")).to_have_value("")
        assert "Another secret" not in page.content()
        page.evaluate("history.go(-2)")
        expect(page.locator("#overview")).to_be_visible()
        assert "acme" not in page.content() + page.url + page.evaluate(
            "JSON.stringify(sessionStorage)"
        )


@pytest.mark.slow
def test_a_hung_engine_shows_its_waiting_requests(front, server):
    with signed_in(front) as page, ThreadPoolExecutor() as threads:
        expect(page.locator("#health")).to_have_text("Serving")
        with frozen(server.descendants()):
            answers = [threads.submit(ask, front, "acme", model) for model in ("base", "shared")]
            expect(page.locator("#health.bad")).to_have_text("Stalled")
            expect(page.locator("#notice")).to_contain_text("2 requests waiting")
            assert server.metric("vllm:num_requests_waiting") == 2
            look(page, "stalled")
        assert all(answer.result().is_success for answer in answers)
        expect(page.locator("#health")).to_have_text("Serving")


@pytest.mark.slow
def test_a_stopped_process_is_not_green_and_its_figures_are_marked_old(front):
    with signed_in(front) as page:
        with frozen([front.process]):
            expect(page.locator("#health.bad")).to_have_text("Not answering")
            expect(page.locator("#notice")).to_contain_text("The figures below are from")
        expect(page.locator("#health")).to_have_text("Serving")


@pytest.mark.slow
def test_a_refresh_keeps_the_focus_and_the_selection(server):
    ask(server, "acme", "acme/one")
    with signed_in(server, "acme", "adapters") as page:
        page.get_by_label("Search by name").fill("acme/one")
        expect(column(page, "found", "Name")).to_have_text(["acme/one"])
        link = column(page, "found", "Name").get_by_role("link")
        link.focus()
        link.evaluate("node => getSelection().selectAllChildren(node)")
        count = int(column(page, "found", "Your requests").text_content())
        ask(server, "acme", "acme/one")
        expect(column(page, "found", "Your requests")).to_have_text(str(count + 1))
        expect(link).to_be_focused()
        assert page.evaluate("String(getSelection())") == "acme/one"


def test_a_search_keeps_the_best_of_100_000_names():
    search = Search(NameQuery("A9", limit=3))
    for number in range(100_000):
        name = f"a{number}"
        if search.matches(name):
            search.add(name, (number != 99_999,), name)
    assert search.count == 11_111
    assert search.best() == ["a9", "a99999", "a90"]


async def test_a_fleet_of_vllm_is_described_from_the_routers_own_knowledge():
    async with running(FakeReplica("own", vllm=True)) as replicas, router_for(replicas) as router:
        await router.load("pushed", "/v1")
        status = await router.get("/v1/console/status")
        assert (status["base_model"], status["fleet"]["reporting"]) == ("base", 0)
        found = await router.get("/v1/console/search")
        assert {row["id"] for row in found["data"] if not row["is_down"]} == {"own", "pushed"}
        assert len((await router.get("/v1/console/adapter?name=pushed"))["versions"]) == 1
