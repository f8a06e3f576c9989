"""Search and usage, and what the pages say when something is wrong."""

import contextlib
import csv
import shutil
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.support.adapter_kinds import edit_config
from tests.support.console import column, look, press, sign_in, signed_in, visit
from tests.support.server import serve, wait_until
from tests.support.tenant_fleet import ask, route

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def frozen(processes):
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)


def test_search_finds_what_the_key_may_use_with_problems_first(front, root):
    assert ask(front, "acme", "acme/broken").status_code == 400
    with signed_in(front, "acme", "adapters") as page:
        page.locator("#found tr", has=page.locator(".bad")).get_by_role("link").click()
        expect(page.locator("#adapter-problems")).to_contain_text("adapter_model.safetensors")
        assert str(root) not in page.content()
        press(page, "Sign out")
        sign_in(page, "operator")
        visit(page, "adapters")
        expect(page.locator("#found tbody tr").first).to_contain_text("adapter_model.safetensors")
        look(page, "adapters")
        page.get_by_label("Search by name").fill("SEC beta")
        expect(column(page, "found", "Name")).to_have_text(["beta/secret"])
        page.get_by_label("Search by name").fill("")
        press(page, "Clear errors")
        expect(page.locator("#found .bad")).to_have_count(0)
        press(page, "Sign out")
        sign_in(page, "beta")
        visit(page, "adapters")
        expect(page.locator("#found-note")).to_have_text("2 adapters.")
        expect(page.locator("#upload-new")).to_be_hidden()
        page.locator("#found").get_by_role("link", name="beta/secret").press("Enter")
        expect(page.locator("#adapter-facts")).to_contain_text("State")
        expect(page.locator("#adapter-changes")).to_be_hidden()
        visit(page, "adapter?name=acme/one")
        expect(page.locator("#adapter-error")).to_contain_text("No adapter is served")


def test_usage_is_plotted_and_its_names_stay_text(front, root):
    name = f"=1+é{uuid.uuid4().hex[:4]}"
    front.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(root / "source/shared"))
    for key, model in (("operator", name), ("acme", "shared"), ("beta", "shared")):
        assert ask(front, key, model).is_success
    front.post("/v1/unload_lora_adapter", lora_name=name)
    wait_until(lambda: front.http.get("/v1/usage?tenant=beta&adapter=shared").json()["data"])
    wait_until(lambda: name in front.http.get("/v1/usage").text)
    with signed_in(front, "operator", "usage") as page:
        row = page.locator("#usage-rows tr", has_text=name)
        expect(row.locator('[data-label="Generated tokens"]')).to_have_text("2")
        expect(page.locator("#usage-plot rect").first).to_be_visible()
        look(page, "usage")
        with page.expect_download() as download:
            press(page, "Download CSV")
        with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
            assert f"'{name}" in [row["adapter"] for row in csv.DictReader(file)]
        press(page, "Sign out")
        sign_in(page, "beta")
        visit(page, "usage")
        page.get_by_label("Group by").select_option("tenant")
        expect(column(page, "usage-rows", "tenant")).to_have_text(["beta"])


def test_an_adapter_whose_only_replica_is_down_comes_first(tiny_llama, tiny_adapters, tmp_path):
    warned = shutil.copytree(tiny_adapters["a"], tmp_path / "warned")
    edit_config(warned, base_model_name_or_path=f"{tiny_llama}-bnb-4bit")
    modules = [tiny_llama, "--lora-modules", f"a={tiny_adapters['a']}", f"warned={warned}"]
    with (
        serve(*modules, wait=False) as staying,
        serve(*modules, f"zed={tiny_adapters['b']}") as leaving,
        route([staying, leaving]) as router,
        signed_in(router) as page,
    ):
        expect(column(page, "top-adapters", "Name").first).to_have_text("warned")
        wait_until(lambda: ask(router, "operator", "zed").is_success)
        leaving.stop()
        expect(page.locator("#health.bad")).to_have_text("1 of 2 replicas up")
        expect(column(page, "top-adapters", "Name")).to_have_text(["zed", "warned", "a"])
        expect(page.locator("tr.down")).to_contain_text("No replica that has it is up")
        look(page, "down")
        page.get_by_role("link", name="zed").click()
        expect(page.locator("#adapter-problems .bad")).to_be_visible()
        visit(page, "adapter?name=warned")
        expect(page.locator("#adapter-problems .warn")).to_contain_text("bnb-4bit")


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


def test_a_stopped_process_is_not_green_and_its_figures_are_marked_old(front):
    with signed_in(front) as page:
        with frozen([front.process]):
            expect(page.locator("#health.bad")).to_have_text("Not answering")
            expect(page.locator("#notice")).to_contain_text("The figures below are from")
        expect(page.locator("#health")).to_have_text("Serving")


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
