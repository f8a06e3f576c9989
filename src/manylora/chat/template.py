"""Chat templates: choosing one, running it, and probing it for what it can take."""

import functools
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from manylora.chat import omissions, past_calls
from manylora.chat.conversation import (
    Content,
    Conversation,
    Message,
    Object,
    ToolCall,
    image_part,
    text_part,
)
from manylora.errors import ConfigError, RequestError
from manylora.text.tokenizer import Tokenizer

NO_EFFORTS = ("none", "off")
"""OpenAI's word for no reasoning, and Qwen4's."""

_KEPT_TEMPLATES = 64
_MAY_NEED_SHORT_IDS = re.compile(r"\[TOOL_CALLS\]|length\s*!=\s*9\b")

_PROBE_VARIABLES = {"bos_token": "", "eos_token": "", "add_generation_prompt": True}
_ID = "probe0001"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_FUNCTION = {"name": "look", "description": "Look.", "parameters": _PARAMETERS}
_ARGUMENTS = {"key": "value0001"}
_USER = Message("user", "text")
_ANSWER = Message("assistant", "text")
_RESULT = Message("tool", "text", call_id=_ID)


class Template:
    """Answers questions about a template by rendering small conversations, once for each question.

    Anything here may run the template, so one that is not trusted is only used in the sandbox.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self._answers: dict[tuple[Any, ...], bool] = {}

    def render(self, conversation: Conversation, variables: Mapping[str, Any]) -> str:
        try:
            messages = past_calls.as_written(conversation.messages, self.source)
            return renderer().apply_chat_template(
                [message.as_dict() for message in messages],
                tools=list(conversation.tools) or None,
                chat_template=self.source,
                tokenize=False,
                **variables,
            )
        except MemoryError:
            raise RequestError("The chat template used too much memory.", "messages") from None
        except Exception as error:  # a template can raise anything
            raise TemplateFailure(
                f"The chat template failed: {str(error)[:1000]}", "messages"
            ) from None

    def takes(self, *turns: str) -> bool:
        """Whether it renders all of a conversation that has these kinds of turn."""
        key = ("turns", *turns)
        if key not in self._answers:
            self._answers[key] = self._is_whole([self._sample(turn) for turn in turns])
        return self._answers[key]

    def takes_content(self, turns: Sequence[str], position: int, parts: int) -> bool:
        """Whether one of these turns may have so many parts as its content. Zero means a string."""
        key = ("content", *turns, position, parts)
        if key not in self._answers:
            messages = [self._sample(turn) for turn in turns]
            content: Content = [text_part("text")] * parts if parts else "text"
            messages[position] = replace(messages[position], content=content)
            self._answers[key] = self._is_whole(messages, as_given=position)
        return self._answers[key]

    def shows_images(self, turns: Sequence[str], position: int, placeholder: str) -> bool:
        """Whether it writes the placeholder for each image in one of these turns, and its text."""
        key = ("images", *turns, position, placeholder)
        if key not in self._answers:
            messages = [self._sample(turn) for turn in turns]
            content = [image_part(0), text_part("text"), image_part(1)]
            messages[position] = replace(messages[position], content=content)
            is_counted = (self._try(messages) or "").count(placeholder) == 2
            self._answers[key] = is_counted and self._is_whole(messages, as_given=position)
        return self._answers[key]

    def takes_effort(self, effort: str) -> bool:
        key = ("effort", effort)
        if key not in self._answers:
            self._answers[key] = (
                self._try([self._sample("user")], **effort_variables(effort)) is not None
            )
        return self._answers[key]

    @functools.cached_property
    def knows_developer(self) -> bool:
        """Many templates print any role, though their models never saw this one."""
        return bool(re.search("developer['\"]", self.source))

    @functools.cached_property
    def needs_parts(self) -> bool:
        return not self._is_whole([_USER], as_given=0) and self._is_whole(
            [_as_parts(_USER)], as_given=0
        )

    @functools.cached_property
    def needs_arguments_as_text(self) -> bool:
        contents = ("", None)
        if any(self._shows_call(content, _ARGUMENTS) for content in contents):
            return False
        return any(self._shows_call(content, json.dumps(_ARGUMENTS)) for content in contents)

    @functools.cached_property
    def empty_contents(self) -> tuple[Content, ...]:
        """The ways to say that a call has no text, with which the call is rendered."""
        forms: tuple[Content, ...] = ("", None, [])
        return tuple(form for form in forms if self._shows_call(form, self._arguments))

    @functools.cached_property
    def needs_short_ids(self) -> bool:
        long_id = "call_" + "0" * 24
        call = self._sample("call")
        call = replace(call, calls=[call.calls[0]._replace(id=long_id)])
        result = replace(self._sample("tool"), call_id=long_id)
        return self.takes("user", "call", "tool") and not self._is_whole(
            [self._sample("user"), call, result]
        )

    @functools.cached_property
    def shows_ids(self) -> bool:
        """Whether the model can tell by ids which call a result belongs to."""
        text = self._try([self._sample(turn) for turn in ("user", "call", "tool")]) or ""
        return text.count(_ID) >= 2

    @functools.cached_property
    def needed_members(self) -> Object:
        """The members that every tool must have, each with a value that says nothing."""
        blanks = {"description": "", "parameters": {"type": "object", "properties": {}}}
        needed = {}
        for key, blank in blanks.items():
            without = {name: value for name, value in _FUNCTION.items() if name != key}
            if self._takes_tool(_FUNCTION) and not self._takes_tool(without):
                needed[key] = blank
        return needed

    @functools.cached_property
    def needs_defaults_as_text(self) -> bool:
        """gpt-oss's template adds the default of a choice to a string."""
        choice = {"type": "integer", "description": "A key.", "enum": [1, 2], "default": 1}
        parameters = {"type": "object", "properties": {"key": choice}}
        return self._takes_tool(_FUNCTION) and not self._takes_tool(
            _FUNCTION | {"parameters": parameters}
        )

    @property
    def _arguments(self) -> Any:
        return json.dumps(_ARGUMENTS) if self.needs_arguments_as_text else _ARGUMENTS

    def _sample(self, turn: str) -> Message:
        """A message of one kind, in a form that the template takes."""
        if turn == "empty":
            message = replace(_ANSWER, content="")
        elif turn == "tool":
            message = _RESULT
        elif turn in ("call", "calls", "text and call", "thought, text and call"):
            calls = [ToolCall("look", self._arguments, _ID)] * (2 if turn == "calls" else 1)
            content = "text" if "text" in turn else next(iter(self.empty_contents), "")
            message = Message("assistant", content, "thought" if "thought" in turn else "", calls)
        else:
            message = Message(turn, "text")
        return _as_parts(message) if self.needs_parts else message

    def _shows_call(self, content: Content, arguments: Any) -> bool:
        call = Message("assistant", content, calls=[ToolCall("look", arguments, _ID)])
        text = self._try([self._sample("user"), call]) or ""
        if _ARGUMENTS["key"] not in text:
            return False
        # Some templates print an absent text as Python does.
        printed = str(content)
        return not printed or text.count(printed) <= self._plain.count(printed)

    @functools.cached_property
    def _plain(self) -> str:
        return self._try([self._sample("user")]) or ""

    def _takes_tool(self, function: Object) -> bool:
        return (
            self._try([self._sample("user")], [{"type": "function", "function": function}])
            is not None
        )

    def _is_whole(self, messages: Sequence[Message], as_given: int | None = None) -> bool:
        """With `as_given`, only the message at that position has to be in the prompt."""
        marked = omissions.marked(messages)
        text = self._try(marked)
        if text is None:
            return False
        lost = omissions.lost(marked, text)
        return not lost if as_given is None else as_given not in lost

    def _try(
        self, messages: Sequence[Message], tools: Sequence[Object] = (), **variables: Any
    ) -> str | None:
        try:
            return self.render(Conversation(messages, tools), _PROBE_VARIABLES | variables)
        except TemplateFailure:
            return None


class TemplateFailure(RequestError):
    """The template raised an exception, which another form of the conversation may avoid."""


def _as_parts(message: Message) -> Message:
    return replace(message, content=[text_part(message.text)]) if message.text else message


@functools.lru_cache(_KEPT_TEMPLATES)
def template_for(source: str) -> Template:
    return Template(source)


@functools.cache
def renderer() -> Any:
    """transformers renders templates through a tokenizer, but needs no vocabulary for it."""
    from tokenizers import Tokenizer as Backend
    from tokenizers.models import BPE
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=Backend(BPE()))


def effort_variables(effort: str) -> Object:
    """Templates have three names for whether and how much to reason."""
    reasons = effort not in NO_EFFORTS
    return {"reasoning_effort": effort, "enable_thinking": reasons, "thinking": reasons}


def read_template(setting: str) -> str:
    """The --chat-template setting: a template's text, or its file."""
    from jinja2 import TemplateSyntaxError

    try:
        source = setting if _is_jinja(setting) else Path(setting).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        problem = f"chat_template {setting!r} is neither Jinja nor a readable UTF-8 file: {error}"
        raise ConfigError(problem) from None
    if not _is_jinja(source):
        raise ConfigError(
            f"chat_template {setting!r} holds no Jinja, so it would ignore the messages."
        )
    try:
        Template(source).render(Conversation([_USER]), {})
    except RequestError as error:  # other failures may be the fault of this trial conversation
        cause = error.__context__
        if isinstance(cause, TemplateSyntaxError):
            problem = f"chat_template is not valid Jinja, at line {cause.lineno}: {cause.message}"
            raise ConfigError(problem) from None
    return source


def choose_template(tokenizer: Tokenizer, given: str | None, has_tools: bool) -> str:
    """`given` is a template's text, or the name of one of the tokenizer's."""
    if given:
        if given not in tokenizer.templates and not _is_jinja(given):
            raise RequestError(
                "chat_template holds no Jinja, so it would ignore the messages; give a "
                "template's text, not its file.",
                "chat_template",
            )
        return tokenizer.templates.get(given, given)
    if has_tools and tokenizer.templates.get("tool_use"):
        return tokenizer.templates["tool_use"]
    if not tokenizer.chat_template:
        problem = "The model has no chat template; give one with --chat-template or chat_template=."
        raise RequestError(problem, "messages")
    return tokenizer.chat_template


def new_call_id(source: str) -> str:
    """An id that the template takes on the next turn. Mistral's want nine letters and digits."""
    if _MAY_NEED_SHORT_IDS.search(source):
        return uuid.uuid4().hex[-9:]
    return f"call_{uuid.uuid4().hex[:24]}"


def _is_jinja(text: str) -> bool:
    return "{%" in text or "{{" in text
