"""How each family marks its reasoning and its tool calls, by vLLM's names and as a chat template
shows it.
"""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from manylora.errors import ConfigError


class ReasoningFormat(NamedTuple):
    open: str
    close: str
    answer_opens: str = ""
    """What comes before an answer that is not a call."""
    next_part_opens: str = ""
    """What follows the closing marker, whether an answer or a call comes next."""


THINK = ReasoningFormat("<think>", "</think>")
GEMMA_THOUGHT = ReasoningFormat("<|channel>thought", "<channel|>")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")
HARMONY = ReasoningFormat(
    open="<|channel|>analysis<|message|>",
    close="<|end|>",
    answer_opens="<|channel|>final<|message|>",
    next_part_opens="<|start|>assistant",
)
"""gpt-oss wraps every part of a reply in a channel, so its replies are always parsed."""


class ToolFormat(NamedTuple):
    name: str
    open: str
    close: str = ""
    other_markers: tuple[str, ...] = ()

    @property
    def is_bare(self) -> bool:
        """Calls are JSON without a tag, and so can only open the answer."""
        return self.open in ("{", "[")


HERMES = ToolFormat("hermes", "<tool_call>", "</tool_call>")
XML = ToolFormat("qwen3_xml", "<tool_call>", "</tool_call>", ("</function>", "</parameter>"))
GEMMA = ToolFormat("gemma4", "<|tool_call>", "<tool_call|>", ('<|"|>',))
GPT_OSS = ToolFormat("openai", " to=functions.", "<|call|>")
MISTRAL = ToolFormat("mistral", "[TOOL_CALLS]", "", ("[ARGS]", "[CALL_ID]"))
LLAMA = ToolFormat("llama3_json", "{", "", ("<|python_tag|>",))
GLM = ToolFormat(
    "glm45",
    "<tool_call>",
    "</tool_call>",
    ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
LFM = ToolFormat("lfm2", "<|tool_call_start|>", "<|tool_call_end|>")
DEEPSEEK_V3 = ToolFormat(
    "deepseek_v3",
    "<｜tool▁calls▁begin｜>",  # noqa: RUF001
    "<｜tool▁calls▁end｜>",  # noqa: RUF001
    ("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),  # noqa: RUF001
)
DEEPSEEK_V31 = DEEPSEEK_V3._replace(name="deepseek_v31")
KIMI = ToolFormat(
    "kimi_k2",
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    ("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
)
SECTIONED = (DEEPSEEK_V3, DEEPSEEK_V31, KIMI)
"""All calls lie in one section. The other markers open a call, start its JSON, and close it."""
JSON_LIST = ToolFormat("list", "[")
"""What a forced call is held to when the template shows no format."""

NO_PARSER = "none"
"""As the reasoning parser's name: reasoning stays in the content."""

_REASONING_NAMES: Mapping[str, ReasoningFormat] = MappingProxyType(
    {
        **dict.fromkeys(("deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2"), THINK),
        **dict.fromkeys(("minimax_m2", "nemotron_v3", "olmo3", "qwen3"), THINK),
        "gemma4": GEMMA_THOUGHT,
        "mistral": MISTRAL_THINK,
        "openai_gptoss": HARMONY,
    }
)
_NAMED_TOOLS = (HERMES, XML, GEMMA, GPT_OSS, MISTRAL, LLAMA, GLM, LFM, *SECTIONED)
_TOOL_NAMES: Mapping[str, ToolFormat] = MappingProxyType(
    {known.name: known for known in _NAMED_TOOLS}
    | {"qwen": HERMES, "qwen25": HERMES, "qwen3_coder": XML, "glm47": GLM}
)
_HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
TOOL_FORMATS = ", ".join(known.name for known in _NAMED_TOOLS)
_SIGNS_OF_LFM = (LFM.open, "<|tool_list_start|>", '"List of tools: ["')
"""LFM2's first templates list the tools, and leave calls to the content."""
MARKER = re.compile(r"(<[^<>]*>|\[[A-Z_/]+\])")
"""The parts of a format's text that a tokenizer may have as single tokens."""


def named_reasoning(name: str) -> ReasoningFormat | None:
    """None for `auto` and `none`, which name no format."""
    names = ["auto", NO_PARSER, *_REASONING_NAMES]
    if name not in names:
        raise ConfigError(
            f"The reasoning parser {name!r} is not supported; use {', '.join(names)}."
        )
    return _REASONING_NAMES.get(name)


def named_tools(name: str) -> ToolFormat:
    if name not in _TOOL_NAMES:
        raise ConfigError(f"The tool call parser {name!r} is not supported; use {TOOL_FORMATS}.")
    return _TOOL_NAMES[name]


def shown_reasoning(template: str) -> ReasoningFormat | None:
    if "<|channel|>" in template:
        return HARMONY
    for known in THINK, GEMMA_THOUGHT, MISTRAL_THINK:
        if known.open in template or known.close in template:
            return known
    return None


def shown_tools(template: str) -> ToolFormat | None:
    if HERMES.open in template:
        if "<arg_key>" in template:
            return GLM
        return XML if "<function=" in template else HERMES
    if GEMMA.open in template:
        return GEMMA
    if MISTRAL.open in template:
        return MISTRAL
    if KIMI.open in template:
        return KIMI
    if DEEPSEEK_V3.open in template:
        return DEEPSEEK_V3 if "```json" in template else DEEPSEEK_V31
    if any(sign in template for sign in _SIGNS_OF_LFM):
        return LFM
    if "<|channel|>" in template:
        return GPT_OSS
    return LLAMA if "<|start_header_id|>" in template and "tool" in template else None


def markers(reasoning: ReasoningFormat, tools: ToolFormat | None) -> frozenset[str]:
    """The tokens that a parser must see, even if they are special."""
    texts = [*reasoning, *(_HARMONY_MARKERS if reasoning is HARMONY else ())]
    if tools:
        texts += [tools.open, tools.close, *tools.other_markers]
    return frozenset(MARKER.findall(" ".join(texts)))
