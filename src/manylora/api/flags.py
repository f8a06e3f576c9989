"""Command-line conventions shared with vLLM, and what becomes of the vLLM settings that manylora does not have."""

import argparse
import json
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from manylora.errors import ConfigError

NEEDLESS_SWITCHES = frozenset(
    """enable_lora fully_sharded_loras enable_lora_bias enable_lora_embedding_modules specialize_active_lora
    enable_tower_connector_lora enable_mixed_moe_lora_format enable_moe_shared_loras enable_chunked_prefill
    async_scheduling disable_custom_all_reduce disable_async_output_proc disable_cascade_attn use_v2_block_manager
    disable_log_requests use_tqdm_on_load worker_use_ray engine_use_ray enable_sleep_mode""".split()  # noqa: SIM905
)
NEEDLESS_VALUES = frozenset(
    """max_loras max_lora_rank max_cpu_loras max_lora_cls_labels max_expert_lora_rank lora_extra_vocab_size
    lora_split_k_reduction swap_space block_size guided_decoding_backend distributed_executor_backend
    data_parallel_backend compilation_config max_seq_len_to_capture cuda_graph_sizes num_scheduler_steps
    scheduling_policy preemption_mode prefix_caching_hash_algo max_parallel_loading_workers tokenizer_pool_size
    speculative_config attention_backend max_log_len""".split()  # noqa: SIM905
)
"""Accepted and unused: none of them changes a result."""

UNSUPPORTED: Mapping[str, tuple[Any, str]] = MappingProxyType(
    {
        "quantization": ("none", "serve the unquantized checkpoint"),
        "kv_cache_dtype": ("auto", "the KV cache has the model's dtype"),
        "lora_dtype": ("auto", "adapters compute in the model's dtype"),
        "lora_target_modules": (None, "an adapter is always applied whole"),
        "long_lora_scaling_factors": (None, "set the RoPE scaling with hf_overrides"),
        "rope_scaling": (None, "set it with hf_overrides"),
        "rope_theta": (None, "set it with hf_overrides"),
        "disable_sliding_window": (False, "set sliding_window with hf_overrides"),
        "default_mm_loras": (None, "only text models are served"),
        "limit_mm_per_prompt": (None, "only text models are served"),
        "enable_prompt_embeds": (False, "prompts are text or token ids"),
        "pipeline_parallel_size": (1, "use tensor_parallel_size"),
        "enable_expert_parallel": (False, "only dense models are served"),
        "cpu_offload_gb": (0, "use tensor_parallel_size for a model that does not fit"),
        "tokenizer_mode": ("auto", "tokenizers come from transformers"),
        "config_format": ("auto", "configs come from transformers"),
        "model_impl": ("auto", "register other architectures with ModelRegistry"),
        "logprobs_mode": ("raw_logprobs", "logprobs are the model's own, before penalties and temperature"),
        "logits_processors": (None, "use logit_bias, allowed_token_ids or structured output"),
        "structured_outputs_config": (None, "set whitespace options in each request's structured_outputs"),
        "kv_transfer_config": (None, "each replica keeps its own KV cache"),
    }
)
"""Refused unless left at the value given here, with what to do instead."""

_UNITS = MappingProxyType({"": 0, "k": 1, "m": 2, "g": 3, "t": 4})


def parse_size(text: str | int) -> int:
    """A count or a size. As in vLLM, 4k is 4,000 and 4K is 4,096; 2GB is decimal and 2GiB binary."""
    if isinstance(text, int) and not isinstance(text, bool):
        return text
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?([kmgt]?)(ib?|b|)", str(text).strip(), re.IGNORECASE)
    if not match:
        raise ConfigError(f"{text!r} is not a size; write a number, with a unit if you like, such as 512MiB or 2GiB.")
    number, unit, suffix = match.groups()
    binary = suffix.lower().startswith("i") or (unit.isupper() and not suffix)
    return int(float(number) * (1024 if binary else 1000) ** _UNITS[unit.lower()])


def parse_object(text: str | Mapping[str, Any]) -> dict[str, Any]:
    try:
        value = json.loads(text) if isinstance(text, str) else text
    except ValueError as error:
        raise ConfigError(f"{text!r} is not valid JSON: {error}.") from None
    if not isinstance(value, Mapping):
        raise ConfigError(f"{text!r} is not a JSON object or a dict.")
    return dict(value)


def add_flag(parser: Any, name: str, *aliases: str, **options: Any) -> None:
    """Add --some-name to a parser or a group, and --some_name unlisted. A `bool` flag also gets its --no- forms."""
    if options.get("type") is bool:
        del options["type"]
        options["action"] = argparse.BooleanOptionalAction
    parser.add_argument(f"--{name.replace('_', '-')}", *aliases, dest=name, **options)
    if "_" in name:
        parser.add_argument(f"--{name}", dest=name, **options | {"help": argparse.SUPPRESS})


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Also reads underscores as dashes, `--config FILE.yaml`, and `--flag.key VALUE` for a JSON flag."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = [_dashed(word) for word in (sys.argv[1:] if args is None else args)]
        try:
            if "--config" not in self._option_string_actions:
                words = _with_config(words)
            words = _with_dotted_keys(words)
        except ConfigError as error:
            self.error(str(error))
        return super().parse_known_args([self._spelling(word) for word in words], namespace)

    def _spelling(self, word: str) -> str:
        """A caller's own flag may have been declared with underscores."""
        flag, equals, value = word.partition("=")
        if flag.startswith("--") and flag not in self._option_string_actions:
            flag = next((known for known in self._option_string_actions if _dashed(known) == flag), flag)
        return flag + equals + value


def _dashed(word: str) -> str:
    return re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word)


def _take_value(word: str, rest: list[str]) -> str:
    flag, equals, value = word.partition("=")
    if not equals and not rest:
        raise ConfigError(f"{flag} needs a value.")
    return value if equals else rest.pop(0)


def _with_config(words: list[str]) -> list[str]:
    """Add the file's settings, but for those that are also typed."""
    typed: list[str] = []
    settings: dict[str, list[str]] = {}
    while words:
        word = words.pop(0)
        if word.partition("=")[0] == "--config":
            settings |= _read_config(_take_value(word, words))
        else:
            typed.append(word)
    flags = {word.partition("=")[0] for word in typed}
    from_files = [word for flag, setting in settings.items() if f"--{flag}" not in flags for word in setting]
    first_flag = next((index for index, word in enumerate(typed) if word.startswith("-")), len(typed))
    return [*typed[:first_flag], *from_files, *typed[first_flag:]]


def _read_config(path: str) -> dict[str, list[str]]:
    import yaml

    try:
        settings = yaml.safe_load(Path(path).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read --config {path}: {error}") from None
    if not isinstance(settings, dict | None):
        raise ConfigError(f"--config {path} must map flag names to values, such as `port: 8000`.")
    words = {}
    for name, value in (settings or {}).items():
        flag = str(name).removeprefix("--").replace("_", "-")
        if isinstance(value, bool):
            words[flag] = [f"--{flag}" if value else f"--no-{flag}"]
        elif isinstance(value, list):
            words[flag] = [f"--{flag}", *map(_as_word, value)] if value else []
        elif value is not None:
            words[flag] = [f"--{flag}={_as_word(value)}"]
    return words


def _as_word(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def _with_dotted_keys(words: list[str]) -> list[str]:
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    while words:
        word = words.pop(0)
        flag, *keys = word.partition("=")[0].split(".")
        if not (flag.startswith("--") and keys):
            plain.append(word)
            continue
        text = _take_value(word, words)
        target = objects.setdefault(flag, {})
        for key in keys[:-1]:
            if not isinstance(target := target.setdefault(key, {}), dict):
                raise ConfigError(f"{word} sets a key inside {key}, which already has a value.")
        try:
            target[keys[-1]] = json.loads(text)
        except ValueError:
            target[keys[-1]] = text
    return plain + [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]
