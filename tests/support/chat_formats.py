"""Small chat templates in each family's format, a tokenizer with their markers, and a reply in
each.
"""

import json

from tests.support.tiny import byte_tokenizer

PLAIN_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL_MARKERS = """<|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|start|>
<|channel|> <|message|> <|end|> <|constrain|> [THINK] [/THINK] [TOOL_CALLS] [ARGS]
<|python_tag|> <|start_header_id|> <|other|>""".split()  # noqa: SIM905
DEEPSEEK = "<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁sep｜>"  # noqa: RUF001
DEEPSEEK = [*DEEPSEEK.split(), "<｜tool▁call▁end｜>"]  # noqa: RUF001
KIMI = ["calls_section_begin", "calls_section_end", "call_begin", "call_argument_begin", "call_end"]
KIMI = [f"<|tool_{name}|>" for name in KIMI]
SECTIONS = {"deepseek_v3": DEEPSEEK, "deepseek_v31": DEEPSEEK, "kimi_k2": KIMI}
PLAIN_MARKERS += ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", *DEEPSEEK]
SPECIAL_MARKERS += ["<|tool_call_start|>", *KIMI]


def marker_tokenizer():
    """As in the real ones, Qwen's markers are ordinary added tokens, and the others are special."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(PLAIN_MARKERS)
    tokenizer.add_tokens(SPECIAL_MARKERS, special_tokens=True)
    tokenizer.chat_template = TEMPLATES["hermes"]
    return tokenizer


def _template(call, prompt=""):
    """Like Qwen's, it passes over a role that it does not know."""
    return (
        "{% if tools %}{{ tools | map(attribute='function.name') | join(',') }}{% endif %}{% for "
        "m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}<s>{{ m.role[0] "
        "}}{{ m.content }}{% for call in m.tool_calls or [] %}{% set name, arguments = "
        "call.function.name, call.function.arguments %}"
        + call
        + "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<s>a"
        + prompt
        + "{% endif %}"
    )


_SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% else %}OPEN{% endif %}"
TEMPLATES = {
    "hermes": _template(
        '<tool_call>{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}</tool_call>',
        _SWITCH.replace("OPEN", ""),
    ),
    "qwen3_xml": _template(
        "<tool_call><function={{ name }}>{% for key, value in arguments | items %}"
        "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>",
        _SWITCH.replace("OPEN", "<think>\n"),
    ),
    "gemma4": _template(
        "<|tool_call>call:{{ name }}{{ arguments }}<tool_call|>",
        "{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}",
    ),
    "openai": _template(
        "<|channel|>commentary to=functions.{{ name }}<|message|>{{ arguments | tojson }}"
    ),
    "mistral": _template(
        "{% if call.id | length != 9 %}{{ raise_exception('an id has 9 characters') }}{% endif %}"
        "{# [THINK] #}[TOOL_CALLS]{{ name }}[ARGS]{{ arguments | tojson }}"
    ),
    "llama3_json": _template(
        '{# <|start_header_id|> #}{"name": "{{ name }}", "parameters": {{ arguments | tojson }}}'
    ),
    "glm45": _template(
        "<tool_call>{{ name }}{% for key, value in arguments | items %}<arg_key>{{ key }}</arg_key>"
        "<arg_value>{{ value }}</arg_value>{% endfor %}</tool_call>"
    ),
    "lfm2": _template("<|tool_call_start|>[{{ name }}(**{{ arguments }})]<|tool_call_end|>"),
    "deepseek_v3": _template(DEEPSEEK[0] + "{{ name }}```json{{ arguments | tojson }}"),
    "deepseek_v31": _template(DEEPSEEK[0] + "{{ name }}{{ arguments | tojson }}"),
    "kimi_k2": _template(KIMI[0] + "{{ call.id }}{{ arguments | tojson }}"),
}


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(item)}" for key, item in sorted(value.items())) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def write_call(format, name, arguments):
    plain = json.dumps(arguments, ensure_ascii=False)
    tags = "".join(
        f"<parameter={key}>\n"
        f"{value if isinstance(value, str | bool) else json.dumps(value)}\n</parameter>\n"
        for key, value in arguments.items()
    )
    if format in SECTIONS:
        section, section_end, call, separator, call_end = SECTIONS[format]
        inner = {
            "deepseek_v3": f"function{separator}{name}\n```json\n{plain}\n```",
            "deepseek_v31": f"{name}{separator}{plain}",
            "kimi_k2": f"functions.{name}:12{separator}{plain}",
        }[format]
        return section + call + inner + call_end + section_end
    pairs = "".join(
        f"<arg_key>{key}</arg_key>"
        f"<arg_value>{value if isinstance(value, str) else json.dumps(value)}</arg_value>"
        for key, value in arguments.items()
    )
    keywords = ", ".join(
        f"{key}={json.dumps(value) if isinstance(value, list | dict) else repr(value)}"
        for key, value in arguments.items()
    )
    return {
        "glm45": f"<tool_call>{name}{pairs}</tool_call>",
        "lfm2": f"<|tool_call_start|>[{name}({keywords})]<|tool_call_end|>",
        "hermes": f'<tool_call>\n{{"name": "{name}", "arguments": {plain}}}\n</tool_call>',
        "qwen3_xml": f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>",
        "gemma4": f"<|tool_call>call:{name}{_gemma(arguments)}<tool_call|>",
        "openai": f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{plain}",
        "mistral": f"[TOOL_CALLS]{name}[ARGS]{plain}",
        "llama3_json": f'{{"name": "{name}", "parameters": {plain}}}',
    }[format]


def write_reply(format, reasoning, content, calls):
    written = [write_call(format, *call) for call in calls]
    if format == "openai":
        parts = [f"<|channel|>analysis<|message|>{reasoning}"] if reasoning else []
        parts += (
            [f"<|channel|>{'commentary' if calls else 'final'}<|message|>{content}"]
            if content
            else []
        )
        return "<|end|><|start|>assistant".join(parts + written)
    around = {"gemma4": "<|channel>thought\n{}<channel|>", "mistral": "[THINK]{}[/THINK]"}
    thought = around.get(format, "<think>\n{}\n</think>\n\n").format(reasoning) if reasoning else ""
    joined = {"gemma4": "", "mistral": "", "llama3_json": "; "}.get(format, "\n").join(written)
    if format in SECTIONS:  # one section holds them all
        joined = joined.replace(f"{SECTIONS[format][1]}\n{SECTIONS[format][0]}", "")
    joined = joined.replace("]<|tool_call_end|>\n<|tool_call_start|>[", ", ")
    return thought + content + joined
