"""What a caller, or a sentence-transformers folder, says about how chats are rendered."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    chat_template: str | None = None
    """A template's text, or the name of one of the tokenizer's."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Any] | None = None
    """The tools of conversations that are given as plain lists of messages."""
    documents: Sequence[Mapping[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    content_format: str | None = None
    """The form of content: "string", "openai" (a list of parts), or "auto" (as it was sent).

    "inferred" is sentence-transformers' rule: parts if the template loops over content.
    """
    reasoning_effort: str | None = None
    """The template gets the nearest effort that it knows."""
