import shutil

import pytest
from playwright.sync_api import expect

from tests.support import thinker
from tests.support.console import (
    MARKUP,
    answer_of,
    choose,
    finished,
    look,
    press,
    send,
    sign_in,
    signed_in,
)
from tests.support.encoders import save_bert, save_embedder_adapter
from tests.support.pictures import image_url_part, picture, text
from tests.support.server import serve
from tests.support.vision import save_vision_model

pytestmark = pytest.mark.slow

COPY_IMAGE = """bytes => navigator.clipboard.write([
    new ClipboardItem({"image/png": new Blob([new Uint8Array(bytes)], {type: "image/png"})})])"""


def test_requests_queue_within_the_cap_across_tabs_and_can_be_stopped(server):
    server.post("/pause")  # so that each request that is sent stays unfinished
    try:
        with signed_in(server, "beta", "playground") as page:
            statuses = []
            page.context.on("response", lambda response: statuses.append(response.status))
            choose(page, "shared", "beta/secret")
            send(page, "Hello")
            footers = ["Waiting for the server", "Waiting for the server", "Queued"]
            expect(page.locator(".footer")).to_contain_text(footers)
            expect(page.locator("#notice")).to_contain_text("2 requests waiting, 0 running, of all")

            other = page.context.new_page()
            other.goto(f"{server.url}/llm#/playground")
            sign_in(other, "beta")
            other.get_by_label("Max tokens").fill("2")
            send(other, "Hello")
            expect(other.locator(".footer")).to_contain_text("Queued")
            assert 429 not in statuses

            press(page, "Stop")
            expect(page.locator(".footer")).to_have_text(["Stopped."] * 3)
            expect(other.locator(".footer")).to_contain_text("Waiting for the server")
            send(page, "Again")
            expect(page.locator(".footer").last).to_contain_text("Queued")
            server.post("/resume")
            finished(other, 1)
            finished(page, 3)
    finally:
        server.post("/resume")


def test_many_models_leave_a_connection_and_signing_out_leaves_no_queue(server):
    server.post("/pause")
    try:
        with signed_in(server, at="playground") as page:
            choose(page, "shared", "beta/secret", "acme/one", "acme/broken")
            send(page, "Hello")
            expect(page.locator(".footer")).to_contain_text(["Waiting"] * 4 + ["Queued"])
            expect(page.locator("#notice")).to_contain_text("4 requests waiting")
            with page.expect_event("load"):
                press(page, "Sign out")
            assert page.evaluate("localStorage.length") == 0
    finally:
        server.post("/resume")


def test_reasoning_and_tool_calls_are_shown_as_such(tmp_path):
    base, tuned = thinker.save_thinker(tmp_path)
    flags = ["--served-model-name", "base", "--lora-modules", f"tuned={tuned}"]
    with (
        serve(base, *flags, api_key="operator") as server,
        signed_in(server, at="playground") as page,
    ):
        choose(page, "tuned")
        page.get_by_label("Tools").fill('{"type": "function", "function": {"name": "weather"}}')
        send(page, thinker.QUESTION)
        expect(page.locator(".reasoning p")).to_have_text([thinker.THOUGHTS[0]] * 2)
        expect(page.locator(".call")).to_contain_text(["Oslo", "Lima"])
        transcript = page.get_by_role("article", name="tuned")
        transcript.get_by_label("Result of weather").fill(thinker.RESULT)
        page.keyboard.press("Enter")
        expect(transcript.locator(".content").last).to_have_text(thinker.ANSWERS["tuned"])
        look(page, "tools")


def test_an_image_reaches_the_model(tmp_path):
    base = save_vision_model("qwen3-vl", tmp_path / "base")
    image = picture(96, 64)
    image.save(tmp_path / "photo.png")
    shutil.copy(base / "config.json", tmp_path / "fake.png")
    with serve(base, api_key="operator") as server, signed_in(server, at="playground") as page:
        page.get_by_label("Max tokens").fill("8")
        with page.expect_file_chooser() as chooser:
            press(page, "Add image")
        chooser.value.set_files([tmp_path / "photo.png", tmp_path / "fake.png"])
        expect(page.locator("#composer-error")).to_contain_text("fake.png cannot be read")
        send(page, "What?")
        finished(page, 1)
        expect(page.locator(".sent img")).to_have_attribute("alt", "photo.png")
        seeing, blind = (
            answer_of(server, str(base), [{"role": "user", "content": content}])
            for content in ([image_url_part(image), text("What?")], "What?")
        )
        assert page.locator(".content").text_content() == seeing != blind
        look(page, "image")

        page.context.grant_permissions(["clipboard-write"])
        page.evaluate(COPY_IMAGE, list((tmp_path / "photo.png").read_bytes()))
        page.keyboard.press("Control+V")
        expect(page.locator("#attachments img")).to_have_count(1)
        # A file manager gives the path as text too, and the pointer may be anywhere.
        items = [{"mimeType": "text/plain", "data": "photo.png"}]
        data = {"items": items, "files": [str(tmp_path / "photo.png")], "dragOperationsMask": 1}
        session = page.context.new_cdp_session(page)
        for kind in "dragEnter", "dragOver", "drop":
            event = {"type": kind, "x": 300, "y": 400, "data": data}
            session.send("Input.dispatchDragEvent", event)
        expect(page.locator("#attachments img")).to_have_count(2)


@pytest.mark.parametrize("task", ["embed", "classify"])
def test_embedders_and_rerankers_have_their_own_forms(task, tmp_path):
    base = save_bert(tmp_path / "base", task, num_labels=1)
    flags = ["--served-model-name", "base"]
    if task == "embed":
        flags += ["--lora-modules", f"tuned={save_embedder_adapter(base, tmp_path / 'tuned')}"]
    documents = ["a cat", MARKUP, "snow"]
    with (
        serve(base, *flags, api_key="operator") as server,
        signed_in(server, at="playground") as page,
    ):
        page.select_option("#mode", "Rerank")
        page.get_by_label("Documents").fill("\n".join(documents))
        send(page, "cats")
        results = server.post("/rerank", query="cats", documents=documents).json()["results"]
        expect(page.locator(".results span")).to_have_text([r["document"]["text"] for r in results])
        look(page, f"rerank-{task}")
        if task == "embed":
            choose(page, "tuned")
        page.select_option("#mode", task)
        send(page, "a cat\nsnow")
        if task == "embed":
            expect(page.locator(".results")).to_contain_text(["64 dimensions", "24 dimensions"])
            score = server.post("/score", model="tuned", text_1="a cat", text_2="snow").json()
            shown = float(page.locator(".results strong").last.text_content())
            assert shown == pytest.approx(score["data"][0]["score"], abs=2e-4)
        else:
            expect(page.locator(".results strong")).to_have_text(["LABEL_0"] * 2)
        look(page, task)
