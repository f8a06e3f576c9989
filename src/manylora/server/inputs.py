"""From the fields of a request to what a model tokenizes."""

from typing import Any

from fastapi import Request

from manylora.errors import RequestError
from manylora.frontend.target import Target
from manylora.server.schemas import Body, Object, TemplateFields
from manylora.server.service import service_of
from manylora.text.chat import ChatOptions
from manylora.text.prompts import Prompt, TokenizeOptions

_TOKENIZE_FIELDS = (
    "add_special_tokens",
    "truncate_prompt_tokens",
    "truncation_side",
    "prompt_name",
    "max_tokens_per_query",
    "max_tokens_per_doc",
)


def as_batch(prompts: Any) -> list[Any]:
    is_one = isinstance(prompts, str) or not prompts or isinstance(prompts[0], int)
    return [prompts] if is_one else prompts


def tokenize_options(body: Body) -> TokenizeOptions:
    return TokenizeOptions(**{name: getattr(body, name) for name in body.model_fields_set & set(_TOKENIZE_FIELDS)})


def tool_definitions(body: TemplateFields) -> list[Object]:
    return [tool.model_dump(exclude_none=True) for tool in body.tools or ()]


async def tokenize_chat(
    request: Request,
    model: Target,
    body: TemplateFields,
    messages: list[Object],
    *,
    replying: bool = True,
    **extra: Any,
) -> list[Prompt]:
    """`replying` is the default of `add_generation_prompt`; `extra` holds more variables for the template."""
    if body.chat_template and not service_of(request).trust_request_chat_template:
        message = "A request may bring its own chat_template only if the server has --trust-request-chat-template."
        raise RequestError(message, "chat_template")
    prompts_a_reply = body.add_generation_prompt
    options = ChatOptions(
        chat_template=body.chat_template or None,
        add_generation_prompt=replying and not body.continue_final_message
        if prompts_a_reply is None
        else prompts_a_reply,
        continue_final_message=body.continue_final_message,
        tools=tool_definitions(body) or None,
        documents=body.documents,
        chat_template_kwargs=extra | body.chat_template_kwargs,
    )
    return await model.tokenize_chats([messages], options, tokenize_options(body))


async def tokenize_either(
    request: Request, model: Target, body: TemplateFields, field: str, messages: list[Object] | None, *, replying: bool
) -> list[Prompt]:
    """For a body that has either `messages` or plain prompts under the name `field`."""
    prompts = getattr(body, field)
    if (prompts is None) == (messages is None):
        raise RequestError(f"Give exactly one of {field} and messages.", field)
    if messages is None:
        return await model.tokenize(as_batch(prompts), tokenize_options(body))
    return await tokenize_chat(request, model, body, messages, replying=replying)
