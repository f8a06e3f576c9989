"""The page, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import open_page

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.mark.timeout(300)
def test_the_page_lists_plots_and_compares(server, source, tmp_path):
    server.post("/v1/load_lora_adapter", lora_name=MARKUP, lora_path=str(source / "stock/c"))
    messages = [{"role": "user", "content": "Hello"}]
    answers = [
        server.client.chat.completions.create(
            model=name, messages=messages, temperature=0, max_tokens=64
        )
        for name in ("base", "a", MARKUP)
    ]
    with open_page(server.url) as page:
        page.get_by_label("This server needs an API key.").fill(server.api_key)
        page.get_by_role("button", name="Use key").click()
        row = page.get_by_role("row").filter(has=page.get_by_label("Try a", exact=True))
        expect(row).to_contain_text(answers[1].system_fingerprint[2:14])
        expect(row).to_contain_text("device")
        row.get_by_role("checkbox").check()
        page.get_by_label("Filter by name").fill("<img")
        expect(page.locator("#adapters td:nth-child(2)")).to_have_text([MARKUP])
        page.get_by_label(f"Try {MARKUP}").check()

        page.get_by_label("Prompt").fill("Hello")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("article h3")).to_have_text(["Base model", "a", MARKUP])
        expect(page.locator("article p")).to_contain_text([" ms"] * 3)
        assert page.locator("article pre").all_text_contents() == [
            a.choices[0].message.content for a in answers
        ]
        expect(page.locator("#latency")).not_to_contain_text("whole request \N{EN DASH}")

        page.route(
            "**/v1/chat/completions",
            lambda route: route.continue_(
                post_data=route.request.post_data_json | {"guided_choice": [MARKUP]}
            ),
        )
        page.get_by_role("button", name="Send").click()
        expect(page.locator("article pre")).to_have_text([MARKUP] * 3)
        expect(page.locator("img")).to_have_count(0)
        page.screenshot(path=tmp_path / "page.png", full_page=True)
    server.post("/v1/unload_lora_adapter", lora_name=MARKUP)
