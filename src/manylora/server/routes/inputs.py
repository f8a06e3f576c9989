"""Makes tokenized prompts, or a prepared chat, from the fields of a request."""

from typing import Any

from fastapi import Request

from manylora.chat.conversation import Conversation, is_image, read_conversation, read_part
from manylora.errors import RequestError
from manylora.frontend.chat import PreparedChat, ReplyOptions, prepare_chat
from manylora.frontend.images import ImagePrompt, check_count
from manylora.frontend.model_handle import ModelHandle
from manylora.images.features import read_features
from manylora.server.routes.generation import sampling_params
from manylora.server.routes.schemas import (
    AllowedTools,
    Body,
    ChatSettings,
    Function,
    Object,
    TemplateFields,
    Tool,
)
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
    "mm_processor_kwargs",
)


def as_prompt_list(prompts: Any) -> list[Any]:
    """A field may hold one prompt, as text or token ids, or a list of them."""
    if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
        return [prompts]
    return prompts


def tokenize_options(body: Body) -> TokenizeOptions:
    return TokenizeOptions(
        **{name: getattr(body, name) for name in body.model_fields_set & set(_TOKENIZE_FIELDS)}
    )


async def conversation_of(
    model: ModelHandle, body: TemplateFields, messages: list[Object]
) -> Conversation:
    return await model.run(
        read_conversation, messages, [tool.definition for tool in body.tools or ()]
    )


def chat_options(request: Request, body: TemplateFields, *, replying: bool = True) -> ChatOptions:
    """`replying` is the default of `add_generation_prompt`."""
    if body.chat_template and not service_of(request).trust_request_chat_template:
        message = (
            "A request may bring its own chat_template only if the server has "
            "--trust-request-chat-template."
        )
        raise RequestError(message, "chat_template")
    prompts_a_reply = body.add_generation_prompt
    if prompts_a_reply is None:
        prompts_a_reply = replying and not body.continue_final_message
    return ChatOptions(
        chat_template=body.chat_template or None,
        add_generation_prompt=prompts_a_reply,
        continue_final_message=body.continue_final_message,
        documents=body.documents,
        chat_template_kwargs=body.chat_template_kwargs,
        reasoning_effort=body.reasoning_effort,
    )


async def tokenize_either(
    request: Request,
    model: ModelHandle,
    body: TemplateFields,
    field: str,
    messages: list[Object] | None,
    *,
    replying: bool,
) -> list[Prompt]:
    """Tokenize a body that has either `messages` or plain prompts under the name `field`."""
    prompts = getattr(body, field)
    if (prompts is None) == (messages is None):
        raise RequestError(f"Give exactly one of {field} and messages.", field)
    if messages is None:
        return await model.tokenize(as_prompt_list(prompts), tokenize_options(body))
    options = chat_options(request, body, replying=replying)
    conversation = await conversation_of(model, body, messages)
    return await model.tokenize_chats([conversation], options, tokenize_options(body))


async def tokenize_with_images(
    model: ModelHandle,
    token_ids: list[int],
    content_parts: list[Object],
    features: Object | None,
    options: TokenizeOptions,
) -> Prompt:
    """Token ids, whose images come as files in `content_parts` or as tensors in `features`."""
    if content_parts and features:
        raise RequestError("Give only one of content_parts and features.", "features")
    sources = []
    for index, given in enumerate(content_parts):
        part = read_part(given, "content_parts")
        if not is_image(part):
            raise RequestError("content_parts takes only images.", "content_parts")
        sources.append(part["image"]._replace(origin=f"item {index} of content_parts"))
    if sources:
        model.check_token_ids(token_ids, "token_ids")
    content = ImagePrompt(token_ids, sources) if sources else token_ids
    [prompt] = await model.tokenize([content], options)
    if not features:
        return prompt
    if len(prompt.token_ids) < len(token_ids):
        problem = "A prompt with features cannot be truncated, since they name its positions."
        raise RequestError(problem, "truncate_prompt_tokens")
    processor = model.text.images.processor_with(None)
    images = await model.run(read_features, features, token_ids, processor, model.info.images)
    check_count(len(images), model.args)
    return prompt._replace(images=images)


async def prepare(
    request: Request,
    model: ModelHandle,
    body: ChatSettings,
    conversation: Conversation,
    *,
    wants_reasoning: bool = False,
    may_cut_reasoning: bool = False,
) -> PreparedChat:
    """Render a conversation and choose its sampling. The keywords are those of `ReplyOptions`."""
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs=true.", "top_logprobs")
    max_tokens = body.max_completion_tokens
    if max_tokens is None:
        max_tokens = body.max_tokens
    logprobs = body.top_logprobs if body.logprobs else None
    params = sampling_params(body, model, max_tokens=max_tokens, logprobs=logprobs)
    functions, forced = _callable_tools(body)
    reply = ReplyOptions(
        tools={function.name: function.parameters for function in functions},
        strict={function.name for function in functions if function.strict},
        forced=forced,
        narrowed=isinstance(body.tool_choice, AllowedTools),
        parallel=body.parallel_tool_calls and not isinstance(body.tool_choice, Tool),
        tool_format=service_of(request).tool_format,
        wants_reasoning=wants_reasoning,
        include_reasoning=body.include_reasoning,
        may_cut_reasoning=may_cut_reasoning,
    )
    template = chat_options(request, body)
    return await prepare_chat(
        model, conversation, params, template=template, tokenize=tokenize_options(body), reply=reply
    )


def _callable_tools(body: ChatSettings) -> tuple[list[Function], bool]:
    """Return the tools that may be called, and whether one must be."""
    choice = body.tool_choice or "auto"
    functions = [tool.function for tool in body.tools or ()]
    if isinstance(choice, str):
        chosen = [] if choice == "none" else functions
        forced = choice == "required"
    else:
        listed = [choice] if isinstance(choice, Tool) else choice.allowed_tools.tools
        names = {tool.function.name for tool in listed}
        unknown = sorted(names - {function.name for function in functions})
        if unknown:
            problem = f"tool_choice names {unknown[0]!r}, which is not among the tools."
            raise RequestError(problem, "tool_choice")
        chosen = [function for function in functions if function.name in names]
        forced = isinstance(choice, Tool) or choice.allowed_tools.mode == "required"
    if forced and not chosen:
        raise RequestError("tool_choice needs tools.", "tool_choice")
    return chosen, forced
