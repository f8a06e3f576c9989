"""OpenAI-style messages to a prompt's text, through a chat template."""

import functools
import hashlib
import inspect
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manylora.errors import ConfigError, RequestError
from manylora.text.tokenizer import Tokenizer

Message = Mapping[str, Any]

_RESERVED = frozenset(
    """self conversation conversations messages tools documents chat_template tokenize padding truncation max_length
    return_tensors return_dict return_assistant_tokens_mask tokenizer_kwargs sanitize_control_tokens""".split()  # noqa: SIM905
)
_LOOPS_OVER_CONTENT = re.compile(r"for\s+\w+\s+in\s+\w+(\.content\b|\[['\"]content['\"]\])")
_NEEDS_SHORT_IDS = re.compile(r"\[TOOL_CALLS\]|length\s*!=\s*9\b")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_READS_THINKING = re.compile(r"\.thinking\b|\[['\"]thinking['\"]\]")
_MEDIA = re.compile("image|video|audio|file|document")


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    chat_template: str | None = None
    """A template's text, or the name of one of the tokenizer's."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Any] | None = None
    documents: Sequence[Mapping[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    content_format: str | None = None
    """How the template takes content: "string", "openai" (a list of parts), or "auto"."""


def read_template(setting: str) -> str:
    """The --chat-template setting: a template's text, or its file."""
    from jinja2 import TemplateSyntaxError

    try:
        template = setting if _is_jinja(setting) else Path(setting).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"chat_template {setting!r} is neither Jinja nor a readable UTF-8 file: {error}") from None
    if not _is_jinja(template):
        raise ConfigError(f"chat_template {setting!r} holds no Jinja, so it would ignore the messages.")
    try:
        render({"conversation": [[{"role": "user", "content": "Hello"}]], "chat_template": template})
    except RequestError as error:  # other failures may be the fault of this trial conversation
        if isinstance(cause := error.__context__, TemplateSyntaxError):
            raise ConfigError(f"chat_template is not valid Jinja, at line {cause.lineno}: {cause.message}") from None
    return template


def _is_jinja(text: str) -> bool:
    return "{%" in text or "{{" in text


def template_arguments(tokenizer: Tokenizer, conversations: Sequence[Any], options: ChatOptions) -> dict[str, Any]:
    """Plain data for `render`, which may run in another process."""
    if options.add_generation_prompt and options.continue_final_message:
        raise RequestError("continue_final_message needs add_generation_prompt=false.", "continue_final_message")
    variables = dict(options.chat_template_kwargs or {})
    if reserved := sorted(_RESERVED & variables.keys()):
        raise RequestError(f"chat_template_kwargs cannot set {', '.join(reserved)}.", "chat_template_kwargs")
    template = choose_template(tokenizer, options.chat_template, bool(options.tools))
    as_parts = options.content_format == "openai" or (
        options.content_format != "string" and bool(_LOOPS_OVER_CONTENT.search(template))
    )
    return {
        **tokenizer.hf.special_tokens_map,
        "add_generation_prompt": options.add_generation_prompt,
        "continue_final_message": options.continue_final_message,
        **variables,
        "conversation": [_conversation(messages, template, as_parts) for messages in conversations],
        "tools": [_tool(tool) for tool in options.tools] if options.tools else None,
        "documents": list(options.documents) if options.documents else None,
        "chat_template": template,
    }


def render(arguments: Mapping[str, Any]) -> list[str]:
    try:
        return renderer().apply_chat_template(**arguments, tokenize=False)
    except MemoryError:
        raise RequestError("The chat template used too much memory.", "messages") from None
    except Exception as error:  # a template can raise anything
        raise RequestError(f"The chat template failed: {str(error)[:1000]}", "messages") from None


@functools.cache
def renderer() -> Any:
    """transformers renders templates through a tokenizer, but needs no vocabulary for it."""
    from tokenizers import Tokenizer as Backend
    from tokenizers.models import BPE
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=Backend(BPE()))


def choose_template(tokenizer: Tokenizer, given: str | None, has_tools: bool) -> str:
    """`given` is a template's text, or the name of one of the tokenizer's."""
    if given:
        if given not in tokenizer.templates and not _is_jinja(given):
            raise RequestError(
                "chat_template holds no Jinja, so it would ignore the messages; give a template's text, not its file.",
                "chat_template",
            )
        return tokenizer.templates.get(given, given)
    if template := (has_tools and tokenizer.templates.get("tool_use")) or tokenizer.chat_template:
        return template
    raise RequestError("The model has no chat template; give one with --chat-template or chat_template=.", "messages")


def new_call_id(template: str) -> str:
    """One that the template takes on the next turn. Mistral's insist on nine letters and digits."""
    return uuid.uuid4().hex[-9:] if _NEEDS_SHORT_IDS.search(template) else f"call_{uuid.uuid4().hex[:24]}"


def outlines(messages: Sequence[Message]) -> list[list[Message]]:
    """The conversation twice, with other words in all but the system's messages. They end alike only in markup."""
    return [
        [message if message.get("role") == "system" else {**message, "content": filler} for message in messages]
        for filler in ("0", "1 2 3 4")
    ]


def text_of(message: Message) -> str:
    return "\n".join(_texts(message))


def _tool(tool: Any) -> Any:
    if inspect.isroutine(tool):
        from transformers.utils import get_json_schema

        return get_json_schema(tool)
    return tool


def _conversation(messages: Any, template: str, as_parts: bool) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("A conversation must be a list of one or more messages.", "messages")
    conversation = [_message(message) for message in messages]
    if any(message["role"] == "developer" for message in conversation) and not re.search("developer['\"]", template):
        conversation = _as_system(conversation)
    for message in conversation:
        texts = message["content"]
        message["content"] = [{"type": "text", "text": text} for text in texts] if as_parts else "\n".join(texts)
        if reasoning := message.get("reasoning") or message.get("reasoning_content"):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
            # gpt-oss's template refuses a call that comes with both.
            if _READS_THINKING.search(template) and not (any(texts) and "tool_calls" in message):
                message.setdefault("thinking", reasoning)
    if any("tool_calls" in message for message in conversation) and _NEEDS_SHORT_IDS.search(template):
        _shorten_ids(conversation)
    return conversation


def _message(message: Any) -> dict[str, Any]:
    """A copy whose content is a list of texts."""
    message = message.model_dump() if hasattr(message, "model_dump") else message
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("Each message must be an object with a role.", "messages")
    plain = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    plain["content"] = _texts(message)
    if calls := message.get("tool_calls"):
        plain["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list | tuple) else [calls])]
    return plain


def _as_system(conversation: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template without the role `developer`. Many take only one system message, so neighbours are joined."""
    joined: list[dict[str, Any]] = []
    for message in conversation:
        message["role"] = "system" if message["role"] == "developer" else message["role"]
        if joined and joined[-1]["role"] == message["role"] == "system":
            joined[-1]["content"] += message["content"]
        else:
            joined.append(message)
    return joined


def _shorten_ids(conversation: list[dict[str, Any]]) -> None:
    """A client may have its ids from elsewhere. A call and its result get the same new one."""
    for message in conversation:
        for holder, key in [(message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", ()))]:
            if key in holder and not _SHORT_ID.fullmatch(given := str(holder[key])):
                holder[key] = hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def _texts(message: Message) -> list[str]:
    content = message.get("content")
    return [] if content is None else [_text(part) for part in (content if isinstance(content, list) else [content])]


def _text(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__
    if kind in ("text", "input_text", "output_text", "refusal") and isinstance(
        text := part.get("refusal" if kind == "refusal" else "text"), str
    ):
        return text
    names = [kind, *part] if isinstance(part, Mapping) else [kind]
    if medium := next((name for name in names if isinstance(name, str) and _MEDIA.search(name)), None):
        raise RequestError(
            f"The base model is served as text only, so a message cannot hold {medium[:50]!r}. Send text.", "messages"
        )
    raise RequestError(f"Only text content is supported, but a {kind!r} part has no text.", "messages")


def _tool_call(call: Any) -> dict[str, Any]:
    """OpenAI sends arguments as a JSON string; templates expect an object."""
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        raise RequestError("Each tool call must be an object with a function.", "messages")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise RequestError(f"The arguments of tool call {function.get('name')!r} are not JSON.", "messages") from None
    return {**call, "function": {**function, "arguments": arguments}}
