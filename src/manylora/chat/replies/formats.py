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
JSON_LIST = ToolFormat("list", "[")
"""What a forced call is held to when the template shows no format."""

NO_PARSER = "none"
"""As the reasoning parser's name: reasoning stays in the content."""

_REASONING_NAMES: Mapping[str, ReasoningFormat] = MappingProxyType(
    {
        **dict.fromkeys(
            ("deepseek_r1", "deepseek_v3", "glm45", "minimax_m2", "nemotron_v3", "olmo3", "qwen3"),
            THINK,
        ),
        "gemma4": GEMMA_THOUGHT,
        "mistral": MISTRAL_THINK,
        "openai_gptoss": HARMONY,
    }
)
_TOOL_NAMES: Mapping[str, ToolFormat] = MappingProxyType(
    {known.name: known for known in (HERMES, XML, GEMMA, GPT_OSS, MISTRAL, LLAMA)}
    | {"qwen": HERMES, "qwen25": HERMES, "qwen3_coder": XML}
)
_HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
TOOL_FORMATS = "hermes, qwen3_xml, gemma4, openai, mistral or llama3_json"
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
        if "<arg_key>" in template:  # GLM has a syntax of its own within the same tags
            return None
        return XML if "<function=" in template else HERMES
    if GEMMA.open in template:
        return GEMMA
    if MISTRAL.open in template:
        return MISTRAL
    if "<|channel|>" in template:
        return GPT_OSS
    return LLAMA if "<|start_header_id|>" in template and "tool" in template else None


def markers(reasoning: ReasoningFormat, tools: ToolFormat | None) -> frozenset[str]:
    """The tokens that a parser must see, even if they are special."""
    texts = [*reasoning, *(_HARMONY_MARKERS if reasoning is HARMONY else ())]
    if tools:
        texts += [tools.open, tools.close, *tools.other_markers]
    return frozenset(MARKER.findall(" ".join(texts)))
