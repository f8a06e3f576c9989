"""A caller's parameters, checked against one target and turned into the engine's."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from manylora.errors import RequestError
from manylora.frontend import replies, thinking
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.output_state import Entry
from manylora.frontend.params import (
    PoolingParams,
    SamplingParams,
    StructuredOutputsParams,
    check_integer,
)
from manylora.protocol import Grammar, Pooling, Sampling, ThinkingBudget
from manylora.text.grammar import compile_grammar, is_compiled
from manylora.text.prompts import need_tokenizer

_GREEDY_BELOW = 1e-5
_MAX_BIAS = 100.0
_CAN_DO = {
    "generate": "generates text",
    "embed": "makes embeddings",
    "classify": "classifies and scores",
}
_TO_DO = {
    "generate": "generate text; serve a causal language model with --runner generate",
    "embed": "make embeddings; serve it with --runner pooling --convert embed",
    "classify": (
        "classify or score; serve a cross-encoder or a classifier, or use --runner pooling "
        "--convert classify"
    ),
}


async def check_entries(entries: list[Entry]) -> list[Sampling | Pooling]:
    """The engine's parameters for each entry.

    Each distinct pair of target and parameters is checked once.
    """
    budgets: list[ThinkingBudget | None] = [None] * len(entries)
    if any(thinking.has_budget(entry.params) for entry in entries):  # this may decode the prompts
        budgets = await entries[0].target.run(lambda: list(map(_budget, entries)))
    keys = [
        (id(entry.target), id(entry.params), _reasoning_state(entry), budget)
        for entry, budget in zip(entries, budgets, strict=True)
    ]
    distinct = dict(zip(keys, entries, strict=True))

    def check_params() -> dict[Any, tuple[Any, Sampling | Pooling]]:
        return {
            key: _check_params(entry.target, copy.copy(entry.params), *key[2:])
            for key, entry in distinct.items()
        }

    slow = any(_is_slow(entry, reasoning) for (_, _, reasoning, _), entry in distinct.items())
    checked = await entries[0].target.run(check_params) if slow else check_params()
    shares: dict[ModelHandle, list[Entry]] = {entry.target: [] for entry in distinct.values()}
    found = []
    for key, entry in zip(keys, entries, strict=True):
        shares[entry.target].append(entry)
        entry.params, ours = checked[key]  # a copy, which the caller cannot change
        found.append(ours)
        if type(entry.priority) is not int or entry.priority:
            check_integer("priority", entry.priority)
        if entry.cache_salt and not (
            isinstance(entry.cache_salt, str) and entry.cache_salt.isprintable()
        ):
            raise RequestError("cache_salt must be printable text.", "cache_salt")
    for target, share in shares.items():
        _check_prompts(target, share)
    return found


def _is_slow(entry: Entry, reasoning: replies.ReasoningState | None) -> bool:
    if not isinstance(params := entry.params, SamplingParams):
        return False
    structured, tokenizer = (
        params.structured_outputs or params.guided_decoding,
        entry.target.text.tokenizer,
    )
    if thinking.has_budget(params) and tokenizer and not tokenizer.vocabulary.is_saved:
        return True
    if params.bad_words or not structured:
        return bool(params.bad_words)
    if (
        reasoning is not None
        or not tokenizer
        or not isinstance(structured, StructuredOutputsParams)
    ):
        return True
    compact, pattern = structured.disable_any_whitespace, structured.whitespace_pattern
    return not is_compiled(
        tokenizer, *structured.constraint(), compact=compact, whitespace_pattern=pattern
    )


def _reasoning_state(entry: Entry) -> replies.ReasoningState | None:
    return replies.reasoning_state(entry.target, entry.params, entry.prompt)


def _budget(entry: Entry) -> ThinkingBudget | None:
    if not thinking.has_budget(entry.params):
        return None
    assert isinstance(entry.params, SamplingParams)
    return thinking.budget_for(entry.target, entry.params, entry.prompt.token_ids)


def _check_params(
    target: ModelHandle,
    params: Any,
    reasoning: replies.ReasoningState | None,
    budget: ThinkingBudget | None,
) -> tuple[Any, Sampling | Pooling]:
    if isinstance(params, SamplingParams):
        if reasoning is not None:
            params = replies.after_reasoning(target, params, reasoning)
        return params, sampling_for(target, params, budget)
    if isinstance(params, PoolingParams):
        return params, pooling_for(target, params)
    raise RequestError(f"Expected SamplingParams or PoolingParams, not {type(params).__name__}.")


def check_task(target: ModelHandle, task: str | None) -> None:
    """None stands for any pooling task."""
    wanted = (
        "classify"
        if task == "score"
        else task or ("embed" if target.generates else target.info.task)
    )
    if wanted != target.info.task:
        raise RequestError(
            f"This model {_CAN_DO[target.info.task]}, and cannot {_TO_DO[wanted]}.", "model"
        )


def _check_prompts(target: ModelHandle, entries: list[Entry]) -> None:
    prompts = target.pack_ids([entry.prompt.token_ids for entry in entries], "prompt")
    for entry, packed in zip(entries, prompts, strict=True):
        entry.packed = packed
    if not all(prompts):
        raise RequestError("A prompt has no tokens; give at least one.", "prompt")
    target.check_length(max(map(len, prompts)))


def paired(queries: Sequence[Any], documents: Sequence[Any]) -> Sequence[Any]:
    """A query for each document."""
    if not documents or len(queries) not in (1, len(documents)):
        raise RequestError(
            f"Cannot pair {len(queries)} queries with {len(documents)} documents; "
            "give one or more documents, and one query or one for each.",
            "documents",
        )
    return queries if len(queries) == len(documents) else [queries[0]] * len(documents)


def pooling_for(target: ModelHandle, params: PoolingParams) -> Pooling:
    params.check()
    check_task(target, params.task)
    if params.dimensions is not None and target.info.task != "embed":
        raise RequestError("dimensions applies to embeddings only; leave it out.", "dimensions")
    return Pooling(use_activation=params.use_activation, dimensions=params.dimensions)


def sampling_for(
    target: ModelHandle, params: SamplingParams, budget: ThinkingBudget | None = None
) -> Sampling:
    """For the first choice, before `max_tokens` is cut to fit a prompt."""
    params.check()
    check_task(target, "generate")
    most_logprobs = min(
        target.vocab_size,
        target.args.max_logprobs if target.args.max_logprobs >= 0 else target.vocab_size,
    )
    for name in ("logprobs", "prompt_logprobs"):
        if (count := getattr(params, name) or 0) > most_logprobs:
            raise RequestError(
                f"{name} is {count}, and the limit is {most_logprobs} (--max-logprobs).", name
            )
    grammar = _grammar(target, params)
    stops = _token_ids(target, params.stop_token_ids, "stop_token_ids")
    if grammar or not params.ignore_eos:  # a finished grammar leaves nothing else to say
        eos = target.text.eos_token_ids.union(target.info.eos_token_ids)
        stops += tuple(token for token in eos if 0 <= token < target.vocab_size)
    if budget:
        source = grammar.source if grammar else ""
        grammar = Grammar(source, target.tokenizer.vocabulary.folder(), budget)
    sampling = Sampling(
        max_tokens=int(params.max_tokens or target.max_model_len),
        min_tokens=int(params.min_tokens),
        temperature=float(params.temperature) if params.temperature >= _GREEDY_BELOW else 0.0,
        top_k=int(params.top_k) if 0 < params.top_k < target.vocab_size else 0,
        top_p=max(float(params.top_p), 1e-9),
        min_p=float(params.min_p),
        repetition_penalty=float(params.repetition_penalty),
        presence_penalty=float(params.presence_penalty),
        frequency_penalty=float(params.frequency_penalty),
        seed=None if params.seed is None or params.seed == -1 else int(params.seed) % 2**63,
        stop_token_ids=frozenset(stops),
        logit_bias=_logit_bias(target, params),
        allowed_token_ids=_token_ids(target, params.allowed_token_ids, "allowed_token_ids") or None,
        bad_words=_bad_words(target, params),
        grammar=grammar,
        logprobs=params.logprobs,
        prompt_logprobs=params.prompt_logprobs,
        logprobs_mode=target.args.logprobs_mode,
    )
    suppressed = _suppressed_tokens(target, params, sampling)
    if suppressed:
        sampling = replace(sampling, suppressed_tokens=suppressed)
    if target.args.return_sampling_mask and sampling.is_cut and not params.skip_sampling_mask:
        sampling = replace(sampling, sampling_mask=True, logprobs=sampling.logprobs or 0)
    if params.stop:
        need_tokenizer(target.text, "A stop string", "stop")
    _check_some_token_is_left(target, sampling)
    if budget:
        _check_reasoning_can_close(sampling, budget)
    return sampling


def _token_ids(target: ModelHandle, given: list[int] | None, param: str) -> tuple[int, ...]:
    if given is None:
        return ()
    target.check_token_ids(given, param)
    return tuple(dict.fromkeys(map(int, given)))


def _logit_bias(target: ModelHandle, params: SamplingParams) -> dict[int, float]:
    if not params.logit_bias:
        return {}
    try:
        tokens = [int(token) if isinstance(token, str) else token for token in params.logit_bias]
    except ValueError:
        raise RequestError("The keys of logit_bias must be token ids.", "logit_bias") from None
    target.check_token_ids(tokens, "logit_bias")
    biases = (float(min(max(bias, -_MAX_BIAS), _MAX_BIAS)) for bias in params.logit_bias.values())
    return dict(zip(map(int, tokens), biases, strict=True))


def _suppressed_tokens(
    target: ModelHandle, params: SamplingParams, sampling: Sampling
) -> tuple[int, ...]:
    """A request may ask for a token that the generation config suppresses."""
    if params.suppress_tokens is not None:
        return _token_ids(target, params.suppress_tokens, "suppress_tokens")
    suppressed = target.text.generation.suppressed_tokens
    if not suppressed or sampling.allowed_token_ids:
        return ()
    return tuple(
        token
        for token in suppressed
        if token < target.vocab_size and sampling.logit_bias.get(token, 0) <= 0
    )


def _bad_words(target: ModelHandle, params: SamplingParams) -> tuple[tuple[int, ...], ...]:
    """Each word at the start of a text, and after a space."""
    if not params.bad_words:
        return ()
    tokenizer = need_tokenizer(target.text, "bad_words", "bad_words")
    words = [word.lstrip().encode(errors="replace").decode() or word for word in params.bad_words]
    spellings = map(tuple, tokenizer.encode(words + [f" {word}" for word in words]))
    return tuple(dict.fromkeys(ids for ids in spellings if ids and max(ids) < target.vocab_size))


def _grammar(target: ModelHandle, params: SamplingParams) -> Grammar | None:
    if not (structured := params.structured_outputs or params.guided_decoding):
        return None
    for name in ("min_tokens", "allowed_token_ids"):
        if getattr(params, name):
            raise RequestError(
                f"{name} could leave a structured output with no token to choose; drop one.", name
            )
    return compile_grammar(
        need_tokenizer(target.text, "Structured output", "structured_outputs"),
        *structured.constraint(),
        compact=structured.disable_any_whitespace,
        whitespace_pattern=structured.whitespace_pattern,
    )


def _check_reasoning_can_close(sampling: Sampling, budget: ThinkingBudget) -> None:
    closing = set(budget.closing_again)
    if sampling.allowed_token_ids and not closing.issubset(sampling.allowed_token_ids):
        obstacle = "allowed_token_ids"
    elif any(word[-1] in closing and closing.issuperset(word) for word in sampling.bad_words):
        obstacle = "bad_words"
    elif closing.intersection(sampling.suppressed_tokens):
        obstacle = "suppress_tokens"
    elif sampling.min_tokens and closing & sampling.stop_token_ids:
        obstacle = "min_tokens"
    else:
        return
    raise RequestError(
        f"thinking_token_budget closes the reasoning with {budget.close}, which {obstacle} rules "
        "out; drop one.",
        obstacle,
    )


def _check_some_token_is_left(target: ModelHandle, sampling: Sampling) -> None:
    banned = {word[-1] for word in sampling.bad_words}.union(
        sampling.stop_token_ids if sampling.min_tokens else ()
    )
    banned.update(sampling.suppressed_tokens)
    if (
        banned.issuperset(sampling.allowed_token_ids)
        if sampling.allowed_token_ids
        else len(banned) >= target.vocab_size
    ):
        raise RequestError(
            "allowed_token_ids, bad_words, suppress_tokens and min_tokens together may leave no "
            "token to choose.",
            "allowed_token_ids",
        )
