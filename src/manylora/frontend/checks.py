"""Checks a call's requests against their models, before any of them is submitted."""

import copy
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from manylora.config.constraints import INT64_MAX
from manylora.errors import RequestError
from manylora.frontend import replies, thinking
from manylora.frontend.engine_params import pooling_for, sampling_for
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.params import PoolingParams, SamplingParams, StructuredOutputsParams
from manylora.frontend.request import PromptRequest
from manylora.protocol import Pooling, Sampling, ThinkingBudget
from manylora.text.grammar import is_compiled

_Key = tuple[int, int, replies.ReasoningState | None, ThinkingBudget | None]
"""What decides the engine's parameters: the model, the caller's, and the prompt's end."""
_Checked = tuple[SamplingParams | PoolingParams, Sampling | Pooling]
"""A private copy of the caller's parameters, and the engine's."""


async def check_requests(requests: list[PromptRequest]) -> list[Sampling | Pooling]:
    """Check the requests, and return the engine's parameters for each.

    Each request gets its `packed_ids`, and a copy of its `params` that the caller cannot change.
    Parameters that many requests share are checked once.
    """
    budgets: list[ThinkingBudget | None] = [None] * len(requests)
    if any(thinking.has_budget(request.params) for request in requests):
        budgets = await requests[0].model.run(_thinking_budgets, requests)  # it may decode prompts
    keys: list[_Key] = []
    for request, budget in zip(requests, budgets, strict=True):
        reasoning = replies.reasoning_state(request.model, request.params, request.prompt)
        keys.append((id(request.model), id(request.params), reasoning, budget))

    distinct = dict(zip(keys, requests, strict=True))
    if any(_is_slow(request, reasoning) for (_, _, reasoning, _), request in distinct.items()):
        checked = await requests[0].model.run(_check_distinct, distinct)
    else:
        checked = _check_distinct(distinct)

    by_model: dict[ModelHandle, list[PromptRequest]] = {
        request.model: [] for request in distinct.values()
    }
    engine_params = []
    for key, request in zip(keys, requests, strict=True):
        request.params, params = checked[key]
        engine_params.append(params)
        by_model[request.model].append(request)
        if type(request.priority) is not int or request.priority:
            _check_priority(request.priority)
        if request.cache_salt:
            _check_cache_salt(request.cache_salt)
    for model, own_requests in by_model.items():
        _check_prompts(model, own_requests)
    return engine_params


def paired(queries: Sequence[Any], documents: Sequence[Any]) -> Sequence[Any]:
    """A query for each document."""
    if not documents or len(queries) not in (1, len(documents)):
        raise RequestError(
            f"Cannot pair {len(queries)} queries with {len(documents)} documents; "
            "give one or more documents, and one query or one for each.",
            "documents",
        )
    if len(queries) == len(documents):
        return queries
    return [queries[0]] * len(documents)


def _thinking_budgets(requests: list[PromptRequest]) -> list[ThinkingBudget | None]:
    budgets = []
    for request in requests:
        budget = None
        if thinking.has_budget(request.params):
            assert isinstance(request.params, SamplingParams)
            budget = thinking.budget_for(request.model, request.params, request.prompt.token_ids)
        budgets.append(budget)
    return budgets


def _is_slow(request: PromptRequest, reasoning: replies.ReasoningState | None) -> bool:
    """Whether the check tokenizes or compiles, and so must run on a thread."""
    params = request.params
    if not isinstance(params, SamplingParams):
        return False
    tokenizer = request.model.text.tokenizer
    if thinking.has_budget(params) and tokenizer and not tokenizer.vocabulary.is_saved:
        return True
    if params.bad_words:
        return True
    structured = params.structured
    if not structured:
        return False
    if (
        reasoning is not None
        or not tokenizer
        or not isinstance(structured, StructuredOutputsParams)
    ):
        return True
    return not is_compiled(
        tokenizer,
        *structured.constraint(),
        compact=structured.disable_any_whitespace,
        whitespace_pattern=structured.whitespace_pattern,
    )


def _check_distinct(requests: dict[_Key, PromptRequest]) -> dict[_Key, _Checked]:
    checked: dict[_Key, _Checked] = {}
    for key, request in requests.items():
        _, _, reasoning, budget = key
        params = copy.copy(request.params)
        if isinstance(params, SamplingParams):
            if reasoning is not None:
                params = replies.after_reasoning(request.model, params, reasoning)
            checked[key] = params, sampling_for(request.model, params, budget)
        elif isinstance(params, PoolingParams):
            checked[key] = params, pooling_for(request.model, params)
        else:
            kind = type(params).__name__
            raise RequestError(f"Expected SamplingParams or PoolingParams, not {kind}.")
    return checked


def _check_priority(priority: Any) -> None:
    is_whole = isinstance(priority, Integral) and not isinstance(priority, bool)
    if not is_whole or not -INT64_MAX - 1 <= priority <= INT64_MAX:
        message = f"priority is {priority!r}; use a whole number within 64 bits."
        raise RequestError(message, "priority")


def _check_cache_salt(salt: Any) -> None:
    if not isinstance(salt, str) or not salt.isprintable():
        raise RequestError("cache_salt must be printable text.", "cache_salt")


def _check_prompts(model: ModelHandle, requests: list[PromptRequest]) -> None:
    arrays = model.pack_ids([request.prompt.token_ids for request in requests], "prompt")
    for request, packed_ids in zip(requests, arrays, strict=True):
        request.packed_ids = packed_ids
    if not all(arrays):
        raise RequestError("A prompt has no tokens; give at least one.", "prompt")
    model.check_length(max(map(len, arrays)))
