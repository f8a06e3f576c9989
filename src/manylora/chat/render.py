"""From a conversation to a prompt's text that holds all of it, or to an error that says why not."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from manylora.chat import omissions
from manylora.chat.adapt import ImageMarkup, adapt, variables_for_effort
from manylora.chat.conversation import Conversation
from manylora.chat.template import Template, TemplateFailure, choose_template, template_for
from manylora.errors import RequestError
from manylora.text.chat import ChatOptions
from manylora.text.tokenizer import Tokenizer

_RESERVED = frozenset(
    """self conversation conversations messages tools documents chat_template tokenize padding
    truncation max_length return_tensors return_dict return_assistant_tokens_mask tokenizer_kwargs
    sanitize_control_tokens""".split()  # noqa: SIM905
)


@dataclass(frozen=True, kw_only=True)
class RenderTask:
    """Plain data for `render`, which may run in another process."""

    conversation: Conversation
    template: str
    variables: Mapping[str, Any]
    defaults: Mapping[str, Any]
    """Variables that yield to the effort and to `variables`."""
    effort: str | None = None
    content_format: str = "auto"
    optional_messages: int = 0
    """How many opening messages the template may leave out."""
    markup: ImageMarkup | None = None
    """Set if the conversation has images."""


def render_task(
    tokenizer: Tokenizer,
    conversation: Conversation,
    options: ChatOptions,
    defaults: Mapping[str, Any] | None = None,
) -> RenderTask:
    if options.add_generation_prompt and options.continue_final_message:
        problem = "continue_final_message needs add_generation_prompt=false."
        raise RequestError(problem, "continue_final_message")
    variables = dict(options.chat_template_kwargs or {})
    reserved = sorted(_RESERVED.intersection([*variables, *(defaults or {})]))
    if reserved:
        problem = f"chat_template_kwargs cannot set {', '.join(reserved)}."
        raise RequestError(problem, "chat_template_kwargs")
    return RenderTask(
        conversation=conversation,
        template=choose_template(tokenizer, options.chat_template, bool(conversation.tools)),
        variables=variables,
        defaults={
            **tokenizer.hf.special_tokens_map,
            "add_generation_prompt": options.add_generation_prompt,
            "continue_final_message": options.continue_final_message,
            "documents": list(options.documents) if options.documents else None,
            **(defaults or {}),
        },
        effort=options.reasoning_effort,
        content_format=options.content_format or "auto",
    )


def render(task: RenderTask) -> str:
    template = template_for(task.template)
    effort = variables_for_effort(task.effort, template) if task.effort else {}
    variables = {**task.defaults, **effort, **task.variables}
    continues = bool(variables.get("continue_final_message"))
    for conversation in adapt(
        task.conversation, template, task.content_format, continues=continues, markup=task.markup
    ):
        try:
            text = template.render(conversation, variables)
        except TemplateFailure as error:
            failure = str(error)
            continue
        failure = ""
        lost = _first_lost(template, conversation, variables, text, task.optional_messages)
        lost = lost or _lost_images(task, text)
        if not lost:
            return text
    if failure:
        raise RequestError(failure + _blame(template, conversation, variables), "messages")
    raise RequestError(f"The chat template would leave out {lost}", "messages")


def _first_lost(
    template: Template,
    conversation: Conversation,
    variables: Mapping[str, Any],
    text: str,
    optional_messages: int,
) -> str | None:
    if omissions.is_surely_whole(conversation.messages, text):
        return None
    marked = omissions.marked(conversation.messages)
    try:
        marked_text = template.render(conversation._replace(messages=marked), variables)
    except TemplateFailure:  # it reads the content, and a mark is not what it expects
        return None
    for position, lost in omissions.lost(marked, marked_text).items():
        if position >= optional_messages:
            return lost
    return None


def _lost_images(task: RenderTask, text: str) -> str | None:
    if not task.markup:
        return None
    count = sum(len(message.images) for message in task.conversation.messages)
    shown = text.count(task.markup.placeholder)
    if shown >= count:
        return None
    return f"{count - shown} of the {count} images. Put them in messages of the user."


def _blame(template: Template, conversation: Conversation, variables: Mapping[str, Any]) -> str:
    """A sentence that names the message at which the template begins to fail, if there is one."""
    messages = conversation.messages
    variables = {**variables, "continue_final_message": False}

    def fails(count: int) -> bool:
        try:
            template.render(conversation._replace(messages=messages[:count]), variables)
        except TemplateFailure:
            return True
        return False

    roles = [message.role for message in messages]
    shortest = roles.index("user") + 1 if "user" in roles else 1
    greeting = [replace(messages[shortest - 1], role="user")]
    try:
        template.render(conversation._replace(messages=greeting), variables)
    except TemplateFailure:  # the cause is in the tools, the variables or the template
        return ""
    count = bisect.bisect_left(range(len(messages) + 1), True, lo=shortest, key=fails)
    if count > len(messages):
        return ""
    message = messages[0] if count == shortest else messages[count - 1]
    return f" (at {message.origin}, whose role is {message.role[:50]!r})"
