import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support import thinker
from tests.support.console import MARKUP, choose, confirm, look, press, send, sign_in, signed_in
from tests.support.encoders import save_bert, save_embedder_adapter
from tests.support.pictures import image_url_part, picture, text
from tests.support.server import serve
from tests.support.vision import save_vision_model

pytestmark = pytest.mark.timeout(600)

AWKWARD = f"{MARKUP} it's \"$(touch ran)\" `id` \\n !! é\x9b\nJSON\n'''"


def answer_of(server, model, messages, **fields):
    body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 8} | fields
    return server.post("/v1/chat/completions", **body).json()["choices"][0]["message"]["content"]


def finished(page, count):
    expect(page.locator(".footer", has_text=re.compile(r"\d m?s"))).to_have_count(count)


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
            expect(page.locator("#notice")).to_contain_text("2 requests waiting")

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


@pytest.mark.slow
def test_many_models_leave_the_page_a_connection(server):
    server.post("/pause")
    try:
        with signed_in(server, at="playground") as page:
            choose(page, "shared", "beta/secret", "acme/one", "acme/broken")
            send(page, "Hello")
            expect(page.locator(".footer")).to_contain_text(["Waiting"] * 4 + ["Queued"])
            expect(page.locator("#notice")).to_contain_text("4 requests waiting")
    finally:
        server.post("/resume")
        server.post("/v1/clear_adapter_errors")


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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
