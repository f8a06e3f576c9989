"""A field that we do not declare is applied, refused by name, or harmless."""

import pytest
from pydantic import ValidationError

from manylora.server.routes import schemas
from manylora.server.routes.anthropic.messages_input import MessagesRequest
from manylora.server.routes.openai.responses_input import ResponsesRequest
from manylora.server.routes.trainers import GenerateRequest

HELLO = [{"role": "user", "content": "Hello"}]
GENERATING = {
    schemas.ChatRequest: {"messages": HELLO},
    schemas.CompletionRequest: {"prompt": "Hello"},
    ResponsesRequest: {"input": "Hello"},
    MessagesRequest: {"messages": HELLO},
}
BODIES = GENERATING | {
    schemas.EmbeddingRequest: {"input": "Hello"},
    schemas.ClassifyRequest: {"input": "Hello"},
    schemas.ScoreRequest: {"queries": "a", "documents": "b"},
    schemas.RerankRequest: {"query": "a", "documents": [{"text": "b", "next": "c"}]},
    schemas.TokenizeRequest: {"prompt": "Hello"},
    schemas.DetokenizeRequest: {"tokens": [1]},
    GenerateRequest: {"token_ids": [1]},
}
HARMLESS = {
    **dict.fromkeys(
        ("user", "service_tier", "safety_identifier", "prompt_cache_key", "x_trace", "id"), "a"
    ),
    "metadata": {"a": "b"},
    "store": False,
    "extra_body": {},
    "do_sample": True,
    "modle": None,
    "model": "a",
    "model_name": "a",
    "lora_scale": 1,
}


def refusal(kind, body):
    with pytest.raises(ValidationError) as caught:
        kind.model_validate(body)
    return str(schemas.describe_invalid(caught.value.errors()))


@pytest.mark.parametrize("kind", BODIES)
def test_no_other_way_to_name_an_adapter_gets_the_base_model(kind):
    assert kind.model_validate(BODIES[kind] | HARMLESS).model == "a"
    for name in (
        "modle",
        "Model",
        "models",
        "model_name",
        "lora_id",
        "loraId",
        "adapter_path",
        "lora_pth",
    ):
        message = refusal(kind, BODIES[kind] | {name: "a"})
        assert name in message and "`model`" in message
    assert "extra_body" in refusal(kind, BODIES[kind] | {"extra_body": {"model": "a"}})


@pytest.mark.parametrize("kind", GENERATING)
@pytest.mark.parametrize(
    ("field", "cure"),
    [
        ({"temprature": 0}, "`temperature`"),
        ({"topP": 0.5}, "`top_p`"),
        ({"enable_thinking": False}, "chat_template_kwargs"),
        ({"regex": "yes|no"}, "structured_outputs"),
        ({"sampling_params": {"max_tokens": 2}}, "in the body itself"),
        ({"typical_p": 0.5}, "top_p"),
        ({"stop": ["a"], "stop_strings": ["b"]}, "keep one"),
    ],
)
def test_a_field_that_would_change_the_answer_is_refused_with_the_cure(kind, field, cure):
    assert cure in refusal(kind, GENERATING[kind] | field)


@pytest.mark.parametrize("kind", GENERATING)
def test_other_names_for_our_fields_are_applied(kind):
    body = kind.model_validate(GENERATING[kind] | {"max_new_tokens": 2, "repeat_penalty": 1.5})
    limit = body.max_output_tokens if kind is ResponsesRequest else body.max_tokens
    assert (limit, body.repetition_penalty) == (2, 1.5)


def test_nested_objects_and_loads_are_checked_too():
    chat = {"messages": HELLO}
    tools = [{"type": "function", "function": {"name": "f", "paramters": {}}}]
    assert "`parameters`" in refusal(schemas.ChatRequest, chat | {"tools": tools})
    format = {"type": "json_object", "schema": {"type": "object"}}
    assert "json_schema" in refusal(schemas.ChatRequest, chat | {"response_format": format})
    assert "`pinned`" in refusal(
        schemas.LoadRequest, {"lora_name": "a", "lora_path": "a", "pined": True}
    )
    assert "unknown fields" in refusal(schemas.ChatRequest, chat | {f"x{n}": n for n in range(400)})


def test_what_coding_agents_send_unasked_is_taken():
    assert (
        ResponsesRequest.model_validate({"input": "Hello", "text": {"verbosity": "low"}}).input
        == "Hello"
    )
    assert MessagesRequest.model_validate({"messages": HELLO, "speed": "fast"}).seed is None


@pytest.mark.parametrize(
    ("kind", "module", "name"),
    [
        (
            schemas.ChatRequest,
            "openai.types.chat.completion_create_params",
            "CompletionCreateParamsBase",
        ),
        (
            schemas.CompletionRequest,
            "openai.types.completion_create_params",
            "CompletionCreateParamsBase",
        ),
        (schemas.EmbeddingRequest, "openai.types.embedding_create_params", "EmbeddingCreateParams"),
        (
            ResponsesRequest,
            "openai.types.responses.response_create_params",
            "ResponseCreateParamsBase",
        ),
        (MessagesRequest, "anthropic.types.beta.message_create_params", "MessageCreateParamsBase"),
    ],
)
def test_no_field_of_an_sdk_is_taken_for_a_misspelling(kind, module, name):
    fields = getattr(pytest.importorskip(module), name).__annotations__
    others = fields.keys() - kind.model_fields.keys() - kind.lacking.keys() - kind.synonyms.keys()
    assert "model" in fields
    assert kind.model_validate(BODIES[kind] | dict.fromkeys(others, "a")) == kind.model_validate(
        BODIES[kind]
    )
