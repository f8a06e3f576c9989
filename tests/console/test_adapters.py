import csv
import json
import shutil
import tarfile
import uuid

import pytest
from playwright.sync_api import expect

from tests.support.console import (
    MARKUP,
    ask,
    column,
    confirm,
    look,
    press,
    route,
    sign_in,
    signed_in,
    visit,
)
from tests.support.server import serve, wait_until

pytestmark = pytest.mark.timeout(600)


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
        with tarfile.open(download.value.path()) as archive:
            assert json.load(archive.extractfile("adapter_config.json"))["r"] == 3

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


def test_a_tenants_figures_are_its_own(front):
    def counts(key):
        headers = {"authorization": f"Bearer {key}"}
        status = front.http.get("/v1/console/status", headers=headers)
        adapter = front.http.get("/v1/console/adapter?name=shared", headers=headers)
        assert key == "operator" or "127.0.0.1" not in status.text + adapter.text
        return status.json()["traffic"]["requests"], len(
            adapter.json()["traffic"].get("shared", {})
        )

    assert ask(front, "acme", "shared").is_success
    wait_until(lambda: all(counts("acme") + counts("operator")))
    assert counts("idle") == (0, 0)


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


@pytest.mark.slow
def test_an_adapter_whose_only_replica_is_down_comes_first(tiny_llama, tiny_adapters, tmp_path):
    warned = shutil.copytree(tiny_adapters["a"], tmp_path / "warned")
    config = json.loads((warned / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = f"{tiny_llama}-bnb-4bit"
    (warned / "adapter_config.json").write_text(json.dumps(config))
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
