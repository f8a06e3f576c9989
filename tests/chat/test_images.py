"""Images in conversations, under the templates of the published models that take them."""

from dataclasses import replace

import pytest

from manylora.chat.adapt import ImageMarkup
from manylora.chat.conversation import read_conversation
from manylora.chat.images import take_images
from manylora.chat.render import render, render_task
from manylora.errors import RequestError
from manylora.text.chat import ChatOptions
from manylora.text.tokenizer import Tokenizer, Vocabulary
from tests.support.pictures import text
from tests.support.published_templates import published_templates
from tests.support.tiny import byte_tokenizer

QWEN = ImageMarkup("<|image_pad|>", "<|vision_start|><|image_pad|><|vision_end|>")
MARKUPS = {
    "qwen2_5_vl": QWEN,
    "qwen3_vl": QWEN,
    "qwen3_5_think": QWEN,
    "gemma3": ImageMarkup("<start_of_image>", "<start_of_image>"),
    "gemma4_v10": ImageMarkup("<|image|>", "<|image|>"),
    "mistral_medium_3_5": ImageMarkup("[IMG]", "[IMG]"),
    "idefics3": ImageMarkup("<image>", "<image>"),
}
WITH_TOOLS = ["qwen3_vl", "qwen3_5_think", "gemma4_v10", "mistral_medium_3_5"]


def image(name):
    return {"type": "image_url", "image_url": {"url": name}}


def source_of(name):
    return published_templates()[name].read_text()


def rendered(messages, source, markup, **options):
    """The prompt, and the names of its images in order."""
    hf = byte_tokenizer()
    tokenizer = Tokenizer(hf, Vocabulary(hf.backend_tokenizer), {"default": source})
    conversation, sources = take_images(read_conversation(messages))
    task = render_task(tokenizer, conversation, ChatOptions(**options))
    return render(replace(task, markup=markup)), [each.data for each in sources]


@pytest.mark.parametrize("name", MARKUPS)
def test_the_prompt_is_the_one_that_transformers_gives(name):
    def messages(part):
        return [
            {"role": "user", "content": [part("a"), text(" Which? "), part("b")]},
            {"role": "assistant", "content": [text("That.")]},
            {"role": "user", "content": [text("And this?"), part("c")]},
        ]

    variables = {"add_vision_id": True}
    expected = byte_tokenizer().apply_chat_template(
        messages(lambda _: {"type": "image"}),
        chat_template=source_of(name),
        add_generation_prompt=True,
        tokenize=False,
        **variables,
    )
    found = rendered(
        messages(image), source_of(name), MARKUPS[name], chat_template_kwargs=variables
    )
    assert found == (expected, ["a", "b", "c"])


@pytest.mark.parametrize("name", MARKUPS)
def test_no_image_is_lost_where_turns_are_joined_or_a_role_takes_none(name):
    messages = [
        {"role": "system", "content": [text("w1"), image("a")]},
        {"role": "developer", "content": [image("b"), text("w2")]},
        {"role": "user", "content": [image("c")]},
        {"role": "user", "content": "w3"},
        {"role": "user", "content": [text("w4"), image("d")]},
    ]
    prompt, names = rendered(messages, source_of(name), MARKUPS[name])
    assert prompt.count(MARKUPS[name].marker) == len(names) == 4
    assert all(f"w{number}" in prompt for number in range(1, 5))


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_the_images_of_results_stay_with_their_results(name):
    ids = ["call0000a", "call0000b"]
    calls = [{"id": each, "function": {"name": "look", "arguments": "{}"}} for each in ids]
    messages = [
        {"role": "user", "content": "Look twice."},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": ids[1], "content": [text("second"), image("b")]},
        {"role": "tool", "tool_call_id": ids[0], "content": [text("first"), image("a")]},
    ]
    prompt, names = rendered(messages, source_of(name), MARKUPS[name])
    before, between, _ = prompt.split(MARKUPS[name].marker)
    assert names == ["a", "b"]
    assert "first" in before and "second" in between


def test_a_template_for_text_gets_the_marker_in_its_text():
    messages = [{"role": "user", "content": [image("a"), text("Hi")]}]
    prompt, _ = rendered(messages, source_of("qwen2_5"), QWEN)
    assert f"user\n{QWEN.marker}\nHi<|im_end|>" in prompt
    assert rendered(messages, source_of("qwen3_vl"), QWEN, content_format="string")[0] in prompt


def test_a_template_that_drops_an_image_is_refused():
    only_last = (
        "{% for m in messages %}{% set last = loop.last %}{% for part in m.content %}"
        "{{ part.text or ('<|image_pad|>' if last else '') }}{% endfor %}{% endfor %}"
    )
    messages = [{"role": "user", "content": [image(name), text("Hi")]} for name in "ab"]
    messages.insert(1, {"role": "assistant", "content": [text("Hello")]})
    with pytest.raises(RequestError, match="would leave out 1 of the 2 images"):
        rendered(messages, only_last, QWEN)
