"""A caller's parameters, checked against one model and turned into the engine's."""

from manylora.api.model import Model
from manylora.api.params import PoolingParams, SamplingParams
from manylora.errors import RequestError
from manylora.protocol import Grammar, Pooling, Sampling
from manylora.text.grammar import compile_grammar
from manylora.text.prompts import need_tokenizer

_GREEDY_BELOW = 1e-5
_MAX_BIAS = 100.0
_CAN_DO = {"generate": "generates text", "embed": "makes embeddings", "classify": "classifies and scores"}
_TO_DO = {
    "generate": "generate text; serve a causal language model with --runner generate",
    "embed": "make embeddings; serve it with --runner pooling --convert embed",
    "classify": "classify or score; serve a cross-encoder or a classifier, or use --runner pooling --convert classify",
}


def check_task(model: Model, task: str | None) -> None:
    """None stands for any pooling task."""
    wanted = "classify" if task == "score" else task or ("embed" if model.generates else model.info.task)
    if wanted != model.info.task:
        raise RequestError(f"This model {_CAN_DO[model.info.task]}, and cannot {_TO_DO[wanted]}.", "model")


def check_prompts(model: Model, prompts: list[list[int]]) -> None:
    model.check_id_lists(prompts, "prompt")
    if not all(prompts):
        raise RequestError("A prompt has no tokens; give at least one.", "prompt")
    if (longest := max(map(len, prompts))) > model.max_model_len - model.generates:
        room = ", with its output" if model.generates else ""
        raise RequestError(
            f"A prompt has {longest} tokens, but the model's maximum context length is {model.max_model_len} tokens"
            f"{room}. Shorten it, or set truncate_prompt_tokens (-1 keeps as much as fits).",
            "prompt",
        )


def pooling_for(model: Model, params: PoolingParams) -> Pooling:
    params.check()
    check_task(model, params.task)
    if params.dimensions is not None and model.info.task != "embed":
        raise RequestError("dimensions applies to embeddings only; leave it out.", "dimensions")
    return Pooling(use_activation=params.use_activation, dimensions=params.dimensions)


def sampling_for(model: Model, params: SamplingParams) -> Sampling:
    """For the first choice, before `max_tokens` is cut to fit a prompt."""
    params.check()
    check_task(model, "generate")
    most_logprobs = min(model.vocab_size, model.args.max_logprobs if model.args.max_logprobs >= 0 else model.vocab_size)
    for name in ("logprobs", "prompt_logprobs"):
        if (count := getattr(params, name) or 0) > most_logprobs:
            raise RequestError(f"{name} is {count}, and the limit is {most_logprobs} (--max-logprobs).", name)
    grammar = _grammar(model, params)
    stops = _token_ids(model, params.stop_token_ids, "stop_token_ids")
    if grammar or not params.ignore_eos:  # a finished grammar leaves nothing else to say
        eos = model.text.eos_token_ids.union(model.info.eos_token_ids)
        stops += tuple(token for token in eos if 0 <= token < model.vocab_size)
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
        seed=None if params.seed is None or params.seed == -1 else int(params.seed) % 2**63,
        stop_token_ids=frozenset(stops),
        logit_bias=_logit_bias(model, params),
        allowed_token_ids=_token_ids(model, params.allowed_token_ids, "allowed_token_ids") or None,
        bad_words=_bad_words(model, params),
        grammar=grammar,
        logprobs=params.logprobs,
        prompt_logprobs=params.prompt_logprobs,
    )
    if params.stop:
        need_tokenizer(model.text, "A stop string", "stop")
    _check_some_token_is_left(model, sampling)
    return sampling


def _token_ids(model: Model, given: list[int] | None, param: str) -> tuple[int, ...]:
    if given is None:
        return ()
    model.check_token_ids(given, param)
    return tuple(dict.fromkeys(map(int, given)))


def _logit_bias(model: Model, params: SamplingParams) -> dict[int, float]:
    if not params.logit_bias:
        return {}
    try:
        tokens = [int(token) if isinstance(token, str) else token for token in params.logit_bias]
    except ValueError:
        raise RequestError("The keys of logit_bias must be token ids.", "logit_bias") from None
    model.check_token_ids(tokens, "logit_bias")
    biases = (float(min(max(bias, -_MAX_BIAS), _MAX_BIAS)) for bias in params.logit_bias.values())
    return dict(zip(map(int, tokens), biases, strict=True))


def _bad_words(model: Model, params: SamplingParams) -> tuple[tuple[int, ...], ...]:
    """Each word at the start of a text, and after a space."""
    if not params.bad_words:
        return ()
    tokenizer = need_tokenizer(model.text, "bad_words", "bad_words")
    words = [word.lstrip().encode(errors="replace").decode() or word for word in params.bad_words]
    spellings = map(tuple, tokenizer.encode(words + [f" {word}" for word in words]))
    return tuple(dict.fromkeys(ids for ids in spellings if ids and max(ids) < model.vocab_size))


def _grammar(model: Model, params: SamplingParams) -> Grammar | None:
    if not (structured := params.structured_outputs or params.guided_decoding):
        return None
    for name in ("min_tokens", "allowed_token_ids"):
        if getattr(params, name):
            raise RequestError(f"{name} could leave a structured output with no token to choose; drop one.", name)
    return compile_grammar(
        need_tokenizer(model.text, "Structured output", "structured_outputs"),
        *structured.constraint(),
        compact=structured.disable_any_whitespace,
        whitespace_pattern=structured.whitespace_pattern,
    )


def _check_some_token_is_left(model: Model, sampling: Sampling) -> None:
    banned = {word[-1] for word in sampling.bad_words}.union(sampling.stop_token_ids if sampling.min_tokens else ())
    if banned.issuperset(sampling.allowed_token_ids) if sampling.allowed_token_ids else len(banned) >= model.vocab_size:
        raise RequestError(
            "allowed_token_ids, bad_words and min_tokens together may leave no token to choose.", "allowed_token_ids"
        )
