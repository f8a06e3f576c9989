"""A tenant's visit, and what the console's routes answer."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import uuid
from urllib.parse import quote

from playwright.sync_api import expect

from manylora.http.console import NameQuery, Search
from manylora.http.usage import sum_by_top_names
from manylora.registry.usage_records import UsageRow
from tests.support.browser import open_page
from tests.support.console import (
    MARKUP,
    answer_of,
    choose,
    column,
    confirm,
    finished,
    look,
    press,
    send,
    sign_in,
    signed_in,
    visit,
)
from tests.support.replicas import FakeReplica, router_for, running
from tests.support.rollouts import archive
from tests.support.server import wait_until
from tests.support.tenant_fleet import ask

AWKWARD = f"{MARKUP} it's \"$(touch ran)\" `id` \\n !! é\x9b\nJSON\n'''"


def upload(page, folder):
    with page.expect_file_chooser() as chooser:
        press(page, "Choose a folder")
    chooser.value.set_files(folder)
    expect(page.get_by_role("dialog")).to_contain_text(" files, ")


def test_a_tenant_uploads_splits_promotes_and_rolls_back(front, tiny_adapters, tmp_path):
    name = f"acme/{MARKUP} #?%é{uuid.uuid4().hex[:4]}"

    def served():
        return ask(front, "acme", name).headers["x-manylora-adapter"][-64:][:12]

    # A trainer's folder, in which the adapter at the top counts.
    first = shutil.copytree(tiny_adapters["a"], tmp_path / "first")
    shutil.copytree(tiny_adapters["c"], first / "checkpoint-5")
    second = tmp_path / "second"
    shutil.copytree(tiny_adapters["b"], second / ("é" * 70))
    with signed_in(front, "acme", "adapters") as page:
        press(page, "Upload")
        page.get_by_label("Name", exact=True).fill("beta/mine")
        upload(page, first)
        press(page.get_by_role("dialog"), "Upload")
        expect(page.get_by_role("dialog")).to_contain_text("may not load")
        look(page, "upload")
        page.get_by_label("Name", exact=True).fill(name)
        confirm(page, "Upload")
        expect(page.locator("#adapter-name")).to_have_text(name)
        expect(page.locator("#adapter-facts")).to_contain_text("Rank8")
        old = served()

        press(page, "Upload a version")
        upload(page, second)
        confirm(page, "Upload")
        new = served()
        served()
        expect(column(page, "versions", "Version")).to_have_text([new, old])
        expect(column(page, "versions", "Requests")).to_have_text(["2", "1"])
        expect(column(page, "versions", "Latency")).to_contain_text(["s", "s"])
        expect(page.locator("#adapter-facts")).to_contain_text("q_proj, v_proj")

        with page.expect_download() as download:
            press(page, "Download")
        with tarfile.open(download.value.path()) as saved:
            assert json.load(saved.extractfile("adapter_config.json"))["r"] == 3

        press(page, "Split traffic")
        page.get_by_label("Share").nth(0).fill("1")
        page.get_by_label("Share").nth(1).fill("3")
        look(page, "split")
        confirm(page, "Split")
        expect(column(page, "versions", "Share")).to_have_text(["25%", "75%"])
        look(page, "versions")
        press(page, f"Promote {name}@{old}")
        confirm(page, "Promote")
        expect(column(page, "versions", "Share")).to_have_text(["100%", ""])
        assert served() == old
        press(page, "Roll back")
        confirm(page, "Roll back")
        expect(column(page, "versions", "Share")).to_have_text(["25%", "75%"])

        page.get_by_role("link", name="Its changes").click()
        actions = ["alias", "rollback", "alias", "upload", "upload"]
        expect(column(page, "changes", "Action")).to_have_text(actions)
        expect(page.locator("img")).to_have_count(0)
        look(page, "audit")
        page.go_back()
        press(page, "Unload")
        confirm(page, "Unload")
        assert ask(front, "acme", name).status_code == 404
    front.http.put(f"/v1/adapters/{quote(name)}", content=archive(tiny_adapters["a"]))
    assert front.http.get("/v1/console/adapter", params={"name": name}).json()["traffic"] == {
        name: {}
    }


def test_each_model_holds_its_own_conversation_and_it_can_be_copied(front, tmp_path):
    with signed_in(front, "acme", "playground") as page:
        choose(page, "acme/one")
        page.get_by_label("System prompt").fill("Be brief.")
        page.get_by_label("Max tokens").fill("8")
        page.get_by_label("Top k").fill("3")
        for turn, message in enumerate(("Hello", AWKWARD), 1):
            page.fill("#input", message)
            page.keyboard.press("Enter")
            finished(page, 2 * turn)
        shown = {}
        for model in ("base", "acme/one"):
            transcript = page.get_by_role("article", name=model)
            shown[model] = transcript.locator(".content").all_text_contents()
            messages = [{"role": "system", "content": "Be brief."}]
            for message, answer in zip(("Hello", AWKWARD), shown[model], strict=True):
                messages.append({"role": "user", "content": message})
                assert answer == answer_of(front, model, messages)
                messages.append({"role": "assistant", "content": answer})
        assert shown["base"] != shown["acme/one"]
        expect(page.locator("img")).to_have_count(0)
        look(page, "settings")
        page.get_by_text("Settings", exact=True).click()
        look(page, "chat")

        for language, program in (("curl", "bash"), ("Python", sys.executable)):
            press(transcript, f"Copy as {language}")
            code = page.get_by_label("Code").input_value()
            look(page, language)
            confirm(page, "Copy")
            env = os.environ | {"MANYLORA_API_KEY": "acme"}
            printed = subprocess.check_output([program], input=code.encode(), env=env, cwd=tmp_path)
            assert json.loads(printed)["choices"][0]["message"]["content"] == shown["acme/one"][1]
        assert not list(tmp_path.glob("ran"))

        press(page, "New")
        send(page, "x" * 5000)
        expect(page.locator(".footer.bad")).to_contain_text(["or press New"] * 2)
        expect(page.locator("#input")).to_have_value("x" * 5000)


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


def test_a_tenants_figures_are_its_own(front):
    def counts(key):
        headers = {"authorization": f"Bearer {key}"}
        status = front.http.get("/v1/console/status", headers=headers)
        adapter = front.http.get("/v1/console/adapter?name=shared", headers=headers)
        assert key == "operator" or "127.0.0.1" not in status.text + adapter.text
        versions = adapter.json()["traffic"].get("shared", {})
        return status.json()["traffic"]["requests"], len(versions)

    assert ask(front, "acme", "shared").is_success
    wait_until(lambda: all(counts("acme") + counts("operator")))
    assert counts("idle") == (0, 0)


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


def test_usage_is_summed_to_a_size_that_a_browser_can_read():
    rows = [UsageRow("day", tenant, f"a{n}", "", 1, n) for n in range(1000) for tenant in "xy"]
    summed = {row.adapter: row for row in sum_by_top_names(rows, "adapter")}
    assert len(summed) == 201
    assert summed["a800"] == UsageRow("day", "", "a800", "", 2, 1600)
    assert summed["(others)"] == UsageRow("day", "", "(others)", "", 1600, 799 * 800)
