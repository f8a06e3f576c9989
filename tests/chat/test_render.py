import asyncio
import signal
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from manylora.chat.conversation import read_conversation
from manylora.chat.render import render, render_task
from manylora.chat.sandbox import TemplateSandbox
from manylora.chat.template import read_template
from manylora.errors import ConfigError, RequestError
from manylora.text.chat import ChatOptions
from manylora.text.profile import TextProfiles

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def folder():
    return Path(
        snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["config.json", "tokenizer*.json"]
        )
    )


@pytest.fixture(scope="module")
def task(folder):
    tokenizer = TextProfiles(folder, folder).base.tokenizer

    def task(messages=HELLO, tools=None, **options):
        return render_task(tokenizer, read_conversation(messages, tools), ChatOptions(**options))

    return task


@pytest.fixture(scope="module")
def sandbox():
    sandbox = TemplateSandbox(hang_timeout=6)
    yield sandbox
    sandbox.close()


@pytest.mark.parametrize("continues", [False, True])
def test_both_renderers_match_transformers(folder, task, sandbox, continues):
    messages = [*HELLO, {"role": "assistant", "content": "well,"}]
    options = {"add_generation_prompt": not continues, "continue_final_message": continues}
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, tokenize=False, **options
    )
    assert (
        render(task(messages, **options))
        == asyncio.run(sandbox.render(task(messages, **options)))
        == theirs
    )


def test_openai_messages_take_the_shape_that_the_template_reads(task):
    parts = [
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}
    ]
    assert (
        render(task(parts, chat_template="{{ messages[0].content }}{{ eos_token }}"))
        == "a\nb<|im_end|>"
    )
    loops = (
        "{% for m in messages %}{% for part in m['content'] %}[{{ part.text }}]{% endfor %}{% "
        "endfor %}"
    )
    assert render(task(parts + HELLO, chat_template=loops)) == "[a][b][hello]"
    call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}],
    }
    template = (
        "{% set f = messages[0].tool_calls[0].function %}{{ f.arguments.x }}{{ f.name }}{{ "
        "tools[0].name }}{{ mood }}"
    )
    given = task(
        [call], chat_template=template, tools=[{"name": "f"}], chat_template_kwargs={"mood": "!"}
    )
    assert render(given) == "1ff!"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"messages": []}, "one or more"),
        ({"chat_template": "./template.jinja"}, "holds no Jinja"),
        ({"messages": ["hello"]}, "with a role"),
        ({"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}, "Audio and video"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"function": "f"}]}]},
            "with a function",
        ),
        ({"continue_final_message": True}, "add_generation_prompt"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "cannot set chat_template"),
        (
            {"chat_template": "{{ raise_exception('roles must alternate') }}"},
            "roles must alternate",
        ),
        ({"chat_template": "{% if %}"}, "template failed"),
    ],
)
def test_mistakes_are_request_errors(task, given, cause):
    with pytest.raises(RequestError, match=cause):
        render(task(**given))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "more than 1 s|much time",
        ),
        ("{{ messages[0].content * 10**9 }}", "memory"),
        ("{{ messages[0].content * 300000 }}", "characters"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_the_sandbox_stops_a_runaway_template_and_carries_on(
    task, sandbox, template, cause, monkeypatch
):
    if "time" not in cause:  # or a slow machine would meet that limit first
        monkeypatch.setattr("manylora.chat.sandbox.CPU_SECONDS", 60.0)
    with pytest.raises(RequestError, match=cause):
        asyncio.run(sandbox.render(task(chat_template=template), template))
    assert asyncio.run(sandbox.render(task(chat_template="{{ messages[0].content }}"))) == "hello"


async def test_after_a_loop_its_owner_gets_short_turns_but_no_long_one(task, sandbox, monkeypatch):
    quick, slow = sandbox._lanes
    monkeypatch.setattr("manylora.chat.sandbox._BAR", 1000)
    monkeypatch.setattr(
        quick, "render", lambda given, _: "quick" if given.variables.get("easy") else None
    )
    monkeypatch.setattr(
        slow, "render", lambda given, _: None if given.variables.get("loops") else "slow"
    )
    with pytest.raises(RequestError, match="more than 1 s"):
        await sandbox.render(task(chat_template_kwargs={"loops": True}), "hog")
    barred = asyncio.create_task(sandbox.render(task(), "hog"))
    for _ in range(3):
        assert await sandbox.render(task(chat_template_kwargs={"easy": True}), "hog") == "quick"
        assert await sandbox.render(task(), "quiet") == "slow"
    assert barred.cancel()


async def test_looping_templates_wait_for_one_another_and_others_do_not(task, sandbox):
    looping = task(
        chat_template=(
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
        )
    )
    await sandbox.render(task())
    loops = [
        asyncio.create_task(sandbox.render(looping, owner)) for owner in range(4) for _ in range(8)
    ]
    await asyncio.sleep(0)
    assert await sandbox.render(task(), "quiet") == render(task())
    # One turn each, at most.
    assert sum(map(len, sandbox._lanes[0].executor._queues.values())) >= len(loops) - 6
    for each in loops:
        each.cancel()


async def test_a_long_chat_gets_more_time_up_to_a_limit(task, sandbox, monkeypatch):
    quick, slow = sandbox._lanes
    monkeypatch.setattr(quick, "render", lambda *_: None)
    monkeypatch.setattr(slow, "render", lambda _, seconds: seconds)
    assert [await sandbox.render(task(HELLO * count), "long") for count in (1, 400, 10_000)] == [
        1,
        3,
        4,
    ]


def test_the_sandbox_restarts_after_its_process_hangs(task, sandbox):
    asyncio.run(sandbox.render(task()))
    (process := sandbox._lanes[0]._worker[0]).send_signal(signal.SIGSTOP)
    long = task([{"role": "user", "content": "more than a pipe holds " * 50_000}])
    assert asyncio.run(sandbox.render(long)) == render(long)
    assert process.poll() == -signal.SIGKILL


def test_the_template_setting_is_a_file_or_jinja(tmp_path):
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf{{ x }}\r\n")
    assert read_template(str(tmp_path / "t.jinja")) == read_template("{{ x }}\n") == "{{ x }}\n"
    with pytest.raises(ConfigError, match=r"missing\.jinja"):
        read_template("missing.jinja")
    (tmp_path / "t.jinja").write_text("{% for m in messages %}")
    with pytest.raises(ConfigError, match="line 1"):
        read_template(str(tmp_path / "t.jinja"))
