"""Turns a caller's SamplingParams or PoolingParams into the engine's, for one model."""

from dataclasses import replace
from typing import cast

from manylora.errors import RequestError
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.params import PoolingParams, SamplingParams
from manylora.protocol import Grammar, LogprobsMode, Pooling, Sampling, ThinkingBudget
from manylora.text.grammar import compile_grammar
from manylora.text.prompts import need_tokenizer

_GREEDY_BELOW = 1e-5
"""A lower temperature means greedy decoding, as in vLLM."""
_MAX_BIAS = 100.0
"""A logit bias is clamped to this, as OpenAI's API has it."""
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


def check_task(model: ModelHandle, task: str | None) -> None:
    """Refuse a task that the model does not serve. None stands for any pooling task."""
    served = model.info.task
    if task == "score":
        task = "classify"
    elif not task:
        task = "embed" if model.generates else served
    if task != served:
        raise RequestError(f"This model {_CAN_DO[served]}, and cannot {_TO_DO[task]}.", "model")


def pooling_for(model: ModelHandle, params: PoolingParams) -> Pooling:
    params.check()
    check_task(model, params.task)
    if params.dimensions is not None and model.info.task != "embed":
        raise RequestError("dimensions applies to embeddings only; leave it out.", "dimensions")
    return Pooling(use_activation=params.use_activation, dimensions=params.dimensions)


def sampling_for(
    model: ModelHandle, params: SamplingParams, budget: ThinkingBudget | None = None
) -> Sampling:
    """The parameters of the first choice, before `max_tokens` is cut to fit a prompt."""
    params.check()
    check_task(model, "generate")
    _check_logprob_counts(model, params)
    grammar = _grammar(model, params)
    stops = _token_ids(model, params.stop_token_ids, "stop_token_ids")
    if grammar or not params.ignore_eos:  # a finished grammar leaves nothing else to say
        eos = model.text.eos_token_ids.union(model.info.eos_token_ids)
        stops += tuple(token for token in eos if 0 <= token < model.vocab_size)
    if budget:
        source = grammar.source if grammar else ""
        grammar = Grammar(source, model.tokenizer.vocabulary.folder(), budget)
    seed = None
    if params.seed is not None and params.seed != -1:
        seed = int(params.seed) % 2**63

    sampling = Sampling(
        max_tokens=int(params.max_tokens or model.max_model_len),
        min_tokens=int(params.min_tokens),
        temperature=float(params.temperature) if params.temperature >= _GREEDY_BELOW else 0.0,
        top_k=int(params.top_k) if 0 < params.top_k < model.vocab_size else 0,
        top_p=max(float(params.top_p), 1e-9),
        min_p=float(params.min_p),
        repetition_penalty=float(params.repetition_penalty),
        presence_penalty=float(params.presence_penalty),
        frequency_penalty=float(params.frequency_penalty),
        seed=seed,
        stop_token_ids=frozenset(stops),
        logit_bias=_logit_bias(model, params),
        allowed_token_ids=_token_ids(model, params.allowed_token_ids, "allowed_token_ids") or None,
        bad_words=_bad_words(model, params),
        grammar=grammar,
        logprobs=params.logprobs,
        prompt_logprobs=params.prompt_logprobs,
        logprobs_mode=cast(LogprobsMode, model.args.logprobs_mode),
    )
    suppressed = _suppressed_tokens(model, params, sampling)
    if suppressed:
        sampling = replace(sampling, suppressed_tokens=suppressed)
    if model.args.return_sampling_mask and sampling.is_cut and not params.skip_sampling_mask:
        sampling = replace(sampling, sampling_mask=True, logprobs=sampling.logprobs or 0)
    if params.stop:
        need_tokenizer(model.text, "A stop string", "stop")
    _check_some_token_is_left(model, sampling)
    if budget:
        _check_reasoning_can_close(sampling, budget)
    return sampling


def _check_logprob_counts(model: ModelHandle, params: SamplingParams) -> None:
    limit = model.vocab_size
    if model.args.max_logprobs >= 0:
        limit = min(limit, model.args.max_logprobs)
    for name, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
        if count and count > limit:
            message = f"{name} is {count}, and the limit is {limit} (--max-logprobs)."
            raise RequestError(message, name)


def _token_ids(model: ModelHandle, given: list[int] | None, param: str) -> tuple[int, ...]:
    if given is None:
        return ()
    model.check_token_ids(given, param)
    return tuple(dict.fromkeys(map(int, given)))


def _logit_bias(model: ModelHandle, params: SamplingParams) -> dict[int, float]:
    if not params.logit_bias:
        return {}
    try:
        tokens = [int(token) if isinstance(token, str) else token for token in params.logit_bias]
    except ValueError:
        raise RequestError("The keys of logit_bias must be token ids.", "logit_bias") from None
    model.check_token_ids(tokens, "logit_bias")
    biases = (float(min(max(bias, -_MAX_BIAS), _MAX_BIAS)) for bias in params.logit_bias.values())
    return dict(zip(map(int, tokens), biases, strict=True))


def _suppressed_tokens(
    model: ModelHandle, params: SamplingParams, sampling: Sampling
) -> tuple[int, ...]:
    """The request's own list, or the generation config's less the tokens that it asks for."""
    if params.suppress_tokens is not None:
        return _token_ids(model, params.suppress_tokens, "suppress_tokens")
    suppressed = model.text.generation.suppressed_tokens
    if not suppressed or sampling.allowed_token_ids:
        return ()
    return tuple(
        token
        for token in suppressed
        if token < model.vocab_size and sampling.logit_bias.get(token, 0) <= 0
    )


def _bad_words(model: ModelHandle, params: SamplingParams) -> tuple[tuple[int, ...], ...]:
    """The token ids of each word, at the start of a text and after a space."""
    if not params.bad_words:
        return ()
    tokenizer = need_tokenizer(model.text, "bad_words", "bad_words")
    words = [word.lstrip() or word for word in params.bad_words]
    spellings = map(tuple, tokenizer.encode(words + [f" {word}" for word in words]))
    return tuple(dict.fromkeys(ids for ids in spellings if ids and max(ids) < model.vocab_size))


def _grammar(model: ModelHandle, params: SamplingParams) -> Grammar | None:
    structured = params.structured
    if not structured:
        return None
    for name in ("min_tokens", "allowed_token_ids"):
        if getattr(params, name):
            raise RequestError(
                f"{name} could leave a structured output with no token to choose; drop one.", name
            )
    return compile_grammar(
        need_tokenizer(model.text, "Structured output", "structured_outputs"),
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


def _check_some_token_is_left(model: ModelHandle, sampling: Sampling) -> None:
    banned = {word[-1] for word in sampling.bad_words}
    banned.update(sampling.suppressed_tokens)
    if sampling.min_tokens:
        banned.update(sampling.stop_token_ids)
    if sampling.allowed_token_ids:
        none_left = banned.issuperset(sampling.allowed_token_ids)
    else:
        none_left = len(banned) >= model.vocab_size
    if none_left:
        raise RequestError(
            "allowed_token_ids, bad_words, suppress_tokens and min_tokens together may leave no "
            "token to choose.",
            "allowed_token_ids",
        )
