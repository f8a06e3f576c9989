"""Command-line conventions shared with vLLM, and what becomes of the vLLM settings that manylora
does not have.
"""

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
    disable_log_requests use_tqdm_on_load worker_use_ray engine_use_ray language_model_only""".split()  # noqa: SIM905
)
NEEDLESS_VALUES = frozenset(
    """max_loras max_lora_rank max_cpu_loras max_lora_cls_labels max_expert_lora_rank lora_extra_vocab_size
    lora_split_k_reduction swap_space block_size guided_decoding_backend distributed_executor_backend
    data_parallel_backend compilation_config max_seq_len_to_capture cuda_graph_sizes num_scheduler_steps
    scheduling_policy preemption_mode prefix_caching_hash_algo max_parallel_loading_workers tokenizer_pool_size
    attention_backend max_log_len""".split()  # noqa: SIM905
)
"""Accepted and unused: none of them changes a result."""

UNSUPPORTED: Mapping[str, tuple[Any, str]] = MappingProxyType(
    {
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
        "enable_expert_parallel": (False, "use tensor_parallel_size"),
        "cpu_offload_gb": (0, "use tensor_parallel_size for a model that does not fit"),
        "tokenizer_mode": ("auto", "tokenizers come from transformers"),
        "config_format": ("auto", "configs come from transformers"),
        "logits_processors": (None, "use logit_bias, allowed_token_ids or structured output"),
        "structured_outputs_config": (
            None,
            "set whitespace options in each request's structured_outputs",
        ),
        "enable_sleep_mode": (
            False,
            "the engine keeps its memory, so give the trainer a GPU of its own",
        ),
        "kv_transfer_config": (None, "each replica keeps its own KV cache"),
    }
)
"""Refused unless left at the value given here, with what to do instead."""

_UNITS = MappingProxyType({"": 0, "k": 1, "m": 2, "g": 3, "t": 4})


def parse_size(text: str | int) -> int:
    """A count or a size. As in vLLM, 4k is 4,000 and 4K is 4,096; 2GB is decimal and 2GiB binary."""
    if isinstance(text, int) and not isinstance(text, bool):
        return text
    match = re.fullmatch(
        r"(\d{1,20}(?:\.\d+)?) ?([kmgt]?)(ib?|b|)", str(text).strip(), re.IGNORECASE
    )
    if not match:
        raise ConfigError(
            f"{text!r} is not a size; write a number, with a unit if you like, such as 512MiB or "
            "2GiB."
        )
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
    """Add --some-name to a parser or a group, and --some_name unlisted.

    A `bool` flag also gets its --no- forms.
    """
    if options.get("type") is bool:
        del options["type"]
        options["action"] = argparse.BooleanOptionalAction
    parser.add_argument(f"--{name.replace('_', '-')}", *aliases, dest=name, **options)
    if "_" in name:
        parser.add_argument(f"--{name}", dest=name, **options | {"help": argparse.SUPPRESS})


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Also reads underscores as dashes, `--config FILE.yaml`, and `--flag.key VALUE` for a JSON
    flag.
    """

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = [_dashed(word) for word in (sys.argv[1:] if args is None else args)]
        namespace = argparse.Namespace() if namespace is None else namespace
        try:
            words = _with_dotted_keys(words)
            if "--config" not in self._option_string_actions:
                words = self._load_config(words, namespace)
        except (ConfigError, argparse.ArgumentError) as error:
            self.error(str(error))
        return super().parse_known_args([self._spelling(word) for word in words], namespace)

    def _load_config(self, words: list[str], defaults: argparse.Namespace) -> list[str]:
        """Make defaults of the files' settings, but for those that are also typed.

        Returns the words left to parse.
        """
        typed: list[str] = []
        settings: dict[str, list[tuple[Any, Any]]] = {}
        while words:
            if (word := words.pop(0)).partition("=")[0] == "--config":
                settings |= _read_config(_take_value(word, words))
            else:
                typed.append(word)
        given = {action.dest for word in typed if (action := self._action(word))}
        unknown = []  # dotted keys, a subcommand's flags, or mistakes
        for flag, values in settings.items():
            for value, written in values:
                if not (action := self._action(flag)):
                    unknown.append(
                        flag if value is True else f"{flag}={_texts(value, written, False)[0]}"
                    )
                elif action.dest not in given:
                    self._set(action, defaults, self._spelling(flag), value, written)
        return typed + _with_dotted_keys(unknown)

    def _set(
        self,
        action: argparse.Action,
        defaults: argparse.Namespace,
        flag: str,
        value: Any,
        written: Any,
    ) -> None:
        action.required = False
        if action.nargs != 0:
            texts = _texts(value, written, action.type in (None, str))
            if len(texts) > 1 and action.nargs in (None, "?"):
                raise ConfigError(f"{flag} takes one value, but --config gives it {len(texts)}.")
            action(self, defaults, self._get_values(action, texts), flag)
        elif not isinstance(value, bool):
            raise ConfigError(f"{flag} is {value!r} in --config; write true or false.")
        elif chosen := self._action(flag := flag if value else f"--no-{flag[2:]}"):
            chosen(self, defaults, [], flag)

    def _action(self, word: str) -> argparse.Action | None:
        return self._option_string_actions.get(self._spelling(word).partition("=")[0])

    def _spelling(self, word: str) -> str:
        """A caller's own flag may have been declared with underscores."""
        flag, equals, value = word.partition("=")
        if flag.startswith("--") and flag not in self._option_string_actions:
            flag = next(
                (known for known in self._option_string_actions if _dashed(known) == flag), flag
            )
        return flag + equals + value


def _dashed(word: str) -> str:
    return re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word)


def _take_value(word: str, rest: list[str]) -> str:
    flag, equals, value = word.partition("=")
    if not equals and not rest:
        raise ConfigError(f"{flag} needs a value.")
    return value if equals else rest.pop(0)


def _read_config(path: str) -> dict[str, list[tuple[Any, Any]]]:
    """Each flag's values, as YAML reads them and as they were written.

    A repeated key counts as a repeated flag.
    """
    import yaml

    class Loader(yaml.SafeLoader):
        """Also reads 1e-5 as a number, as JSON does."""

    Loader.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), None
    )
    settings: dict[str, list[tuple[Any, Any]]] = {}
    try:
        loader = Loader(Path(path).read_bytes())
        if not isinstance(root := loader.get_single_node(), yaml.MappingNode | None):
            raise ConfigError(
                f"--config {path} must map flag names to values, such as `port: 8000`."
            )
        for key, node in root.value if root else ():
            flag, value = (
                _dashed(f"--{str(key.value).removeprefix('--')}"),
                loader.construct_object(node, deep=True),
            )
            # As a template leaves it when its variable is unset.
            if flag == "--api-key" and value in (None, []):
                raise ConfigError(
                    f"--config {path} has an empty api-key. Give a key, or remove it to serve "
                    "everyone."
                )
            written = [item.value for item in node.value] if isinstance(value, list) else node.value
            settings.setdefault(flag, []).extend([] if value in (None, []) else [(value, written)])
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read --config {path}: {error}") from None
    return settings


def _texts(value: Any, written: Any, is_text: bool) -> list[str]:
    if isinstance(value, list) and not any(isinstance(each, list) for each in value):
        return [_texts(*item, is_text)[0] for item in zip(value, written, strict=True)]
    if is_text and isinstance(written, str):
        # YAML would make 83 of the key 0123, 1.1 of the name 1.10, and False of the name no.
        return [written]
    return [json.dumps(value, default=str) if isinstance(value, dict | list) else str(value)]


def _with_dotted_keys(words: list[str]) -> list[str]:
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    while words:
        word = words.pop(0)
        flag, *keys = word.partition("=")[0].split(".")
        if not (re.fullmatch(r"--.+|-[a-z]{2}", flag) and keys):
            plain.append(word)
            continue
        text = _take_value(word, words)
        target = objects.setdefault(flag, {})
        for key in keys[:-1]:
            if not isinstance(target := target.setdefault(key, {}), dict):
                raise ConfigError(f"{word} sets a key inside {key}, which already has a value.")
        if keys[-1].endswith("+"):
            if not isinstance(items := target.setdefault(keys[-1][:-1], []), list):
                raise ConfigError(f"{word} adds to {keys[-1][:-1]}, which is not a list.")
            items += text.split(",")
            continue
        try:
            target[keys[-1]] = json.loads(text)
        except ValueError:
            target[keys[-1]] = text
    return plain + [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]
