"""What `generation_config.json` means here. Each of transformers' fields is applied or refused."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

_NUMBERS: Mapping[str, str] = MappingProxyType(
    {
        "temperature": "temperature",
        "top_k": "top_k",
        "top_p": "top_p",
        "min_p": "min_p",
        "repetition_penalty": "repetition_penalty",
        "presence_penalty": "presence_penalty",
        "frequency_penalty": "frequency_penalty",
        "max_new_tokens": "max_tokens",
    }
)
"""With their names in SamplingParams."""

APPLIED = frozenset({*_NUMBERS, "do_sample", "stop_strings", "suppress_tokens", "bad_words_ids"})

_NO_BEAMS = "there is no beam search"
_OTHER_CUT_OFFS = "the cut-offs are top_k, top_p and min_p"
_PENALTIES = "requests can set repetition_penalty and frequency_penalty"
_MIN_TOKENS = "requests can set min_tokens"
_BIASES = "requests can set logit_bias, bad_words and structured_outputs"
_OTHER_METHOD = "decoding is greedy or sampled"
REFUSED: Mapping[str, tuple[tuple[Any, ...], str]] = MappingProxyType(
    {
        "num_beams": ((1,), _NO_BEAMS),
        "constraints": (([],), _BIASES),
        "force_words_ids": (([],), _BIASES),
        "sequence_bias": (([], {}), _BIASES),
        "begin_suppress_tokens": (([],), _BIASES),
        "forced_bos_token_id": ((), _BIASES),
        "forced_eos_token_id": ((), "a reply that reaches max_tokens is cut there"),
        "exponential_decay_length_penalty": ((), "requests can set max_tokens"),
        "max_time": ((), "requests can set max_tokens"),
        "min_length": ((0, 1), _MIN_TOKENS),  # it counts the prompt
        "min_new_tokens": ((0,), _MIN_TOKENS),
        "no_repeat_ngram_size": ((0,), _PENALTIES),
        "encoder_no_repeat_ngram_size": ((0,), _PENALTIES),
        "encoder_repetition_penalty": ((1,), _PENALTIES),
        "typical_p": ((1,), _OTHER_CUT_OFFS),
        "top_h": ((), _OTHER_CUT_OFFS),
        "epsilon_cutoff": ((0,), _OTHER_CUT_OFFS),
        "eta_cutoff": ((0,), _OTHER_CUT_OFFS),
        "penalty_alpha": ((0,), _OTHER_METHOD),
        "dola_layers": ((), _OTHER_METHOD),
        "guidance_scale": ((1,), _OTHER_METHOD),
        "token_healing": ((False,), "prompts are not changed"),
        "watermarking_config": ((), "text is not watermarked"),
    }
)
"""With the values that change nothing, beside null, and what there is instead."""

HARMLESS = frozenset(
    {
        # Each request chooses these. `max_length` is in most files only as a stale default.
        *("max_length", "num_return_sequences", "return_dict_in_generate", "renormalize_logits"),
        *("output_attentions", "output_hidden_states", "output_logits", "output_scores"),
        # These belong to beam search.
        *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory"),
        # These change only the speed.
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len"),
        *("compile_config", "disable_compile", "continuous_batching_config", "prefill_chunk_size"),
        *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
        *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"),
        *("assistant_confidence_threshold", "assistant_early_exit", "assistant_ensemble_weight"),
        *("assistant_lookbehind", "target_lookbehind"),
        # Logits that are not finite are an error here.
        "remove_invalid_values",
        # The profile reads the end token, and a decoder needs none of the others.
        *("eos_token_id", "bos_token_id", "pad_token_id", "decoder_start_token_id"),
        *("_from_model_config", "transformers_version"),
    }
)


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Keywords of SamplingParams."""
    suppressed_tokens: tuple[int, ...] = ()
    problems: tuple[str, ...] = ()
    """The fields that cannot be applied."""


def read_generation(
    files: Iterable[Mapping[str, Any]], overrides: Mapping[str, Any], eos_token_ids: frozenset[int]
) -> GenerationSettings:
    """Later files win, field by field. In `overrides`, null takes a field away."""
    config: dict[str, Any] = {}
    for file in files:
        _lay_over(config, {name: value for name, value in file.items() if value is not None})
    _lay_over(config, overrides)
    config = {name: value for name, value in config.items() if value is not None}

    problems = [
        f"{name} is {str(config[name])[:50]}, but {instead}"
        for name, (neutral, instead) in REFUSED.items()
        if name in config and config[name] not in neutral
    ]
    suppressed = _token_ids(config.get("suppress_tokens", []), "suppress_tokens")
    words = config.get("bad_words_ids", [])
    if not isinstance(words, list):
        raise ValueError("bad_words_ids in the generation config is not a list")
    for word in words:
        suppressed |= _token_ids(word, "a word of bad_words_ids") - eos_token_ids  # as transformers
    if any(len(word) > 1 for word in words):
        problems.append(f"bad_words_ids has a word of several tokens, but {_BIASES}")
    return GenerationSettings(
        sampling_defaults=_sampling_defaults(config),
        suppressed_tokens=tuple(sorted(suppressed)),
        problems=tuple(problems),
    )


def _lay_over(config: dict[str, Any], layer: Mapping[str, Any]) -> None:
    if layer.get("temperature") is not None:  # whoever sets one means it to be used
        config.pop("do_sample", None)
    config.update(layer)


def _sampling_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {}
    for name in _NUMBERS.keys() & config.keys():
        if not isinstance(config[name], int | float):
            raise ValueError(f"{name} in the generation config is {config[name]!r}, not a number")
        defaults[_NUMBERS[name]] = config[name]
    # transformers is greedy without `do_sample`. But most files that lack it were written
    # automatically and say nothing of decoding, and OpenAI's clients expect a temperature of 1.
    samples = config.get("do_sample", True)
    if not isinstance(samples, bool):
        raise ValueError(f"do_sample in the generation config is {samples!r}, not true or false")
    if not samples:
        defaults["temperature"] = 0.0
    if config.get("stop_strings"):
        defaults["stop"] = config["stop_strings"]
    return defaults


def _token_ids(value: Any, name: str) -> set[int]:
    if not isinstance(value, list) or not all(type(token) is int and token >= 0 for token in value):
        raise ValueError(f"{name} in the generation config is not a list of token ids")
    return set(value)
