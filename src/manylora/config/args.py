"""The settings of an engine and its front end, as keywords, attributes or command-line flags."""

# ruff: noqa: RUF009  (_setting returns a dataclass field)

import argparse
import copy
import difflib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Self, get_args

from manylora.config.engine import EngineConfig
from manylora.config.flags import (
    NEEDLESS_SWITCHES,
    NEEDLESS_VALUES,
    UNSUPPORTED,
    add_flag,
    parse_object,
    parse_size,
)
from manylora.config.speculation import read_speculation
from manylora.errors import ConfigError
from manylora.protocol import LogprobsMode

logger = logging.getLogger(__name__)

_FOREIGN = NEEDLESS_SWITCHES | NEEDLESS_VALUES | frozenset(UNSUPPORTED)


def _setting(
    default: Any,
    parse: Callable[[Any], Any],
    summary: str | None,
    *aliases: str,
    many: bool = False,
) -> Any:
    return field(
        default=default,
        metadata={"parse": parse, "summary": summary, "aliases": aliases, "many": many},
    )


def _length(value: str | int) -> int | None:
    return None if value in ("auto", "-1", -1) else parse_size(value)


@dataclass(init=False)
class EngineArgs:
    """Every field may be changed until an engine is built from it. vLLM's other settings are
    accepted or refused.
    """

    model: str = _setting(None, str, "the base model: a folder, a Hub id or an s3:// URL")
    revision: str | None = _setting(None, str, "the base model's branch, tag or commit on the Hub")
    served_model_name: str | list[str] | None = _setting(
        None, str, "names for the base model", many=True
    )
    hf_token: str | bool | None = _setting(
        None, str, "a Hub token (default: HF_TOKEN or the saved login)"
    )
    download_dir: str | None = _setting(None, str, "the cache for downloads from S3")
    disk_cache_size: int | str | None = _setting(
        None, parse_size, "the most that cache may hold, such as 100GiB"
    )
    trust_remote_code: bool = _setting(
        False, bool, "run the base model's own config and tokenizer code"
    )
    hf_overrides: dict[str, Any] | None = _setting(
        None, parse_object, "JSON that overrides fields of config.json"
    )
    runner: str = _setting("auto", str, "auto, generate or pooling")
    convert: str = _setting("auto", str, "auto, none, embed or classify")
    task: str | None = _setting(None, str, None)
    pooler_config: dict[str, Any] | None = _setting(
        None, parse_object, 'JSON, such as {"pooling_type": "MEAN"}', "--override-pooler-config"
    )
    model_impl: str = _setting(
        "auto", str, "auto, transformers for its own code, or vllm for built-in families only"
    )
    load_format: str = _setting("auto", str, "auto, safetensors, or dummy for random weights")
    dtype: Any = _setting("auto", str, "auto, float32, bfloat16 or float16")
    quantization: str | None = _setting(
        None, str, "fp8 or bitsandbytes: quantize a 16-bit base as it loads", "-q"
    )
    quantize_experts: bool = _setting(
        False, bool, "with bitsandbytes, also round a mixture's experts to 4 bits"
    )
    original_model: str | None = _setting(
        None, str, "what an AWQ or SmoothQuant base was made from (default: as its model card says)"
    )
    ignore_rescaling: bool = _setting(
        False, bool, "serve adapters on such a base as they are, without its scales"
    )
    kv_cache_dtype: str = _setting(
        "auto", str, "auto (the model's dtype), or fp8 for twice the tokens"
    )
    device: str = _setting("auto", str, "auto, cpu or cuda")
    seed: int | None = _setting(0, int, "seeds the requests that bring no seed")

    tokenizer: str | None = _setting(None, str, "another place for the base model's tokenizer")
    tokenizer_revision: str | None = _setting(None, str, "that tokenizer's revision on the Hub")
    skip_tokenizer_init: bool = _setting(
        False, bool, "load no tokenizer: token ids in, token ids out"
    )
    chat_template: str | None = _setting(
        None, str, "a Jinja file, or its text, in place of the base model's template"
    )
    chat_template_content_format: str = _setting(
        "auto", str, "give templates content as auto, string or openai"
    )
    default_chat_template_kwargs: dict[str, Any] | None = _setting(
        None, parse_object, "JSON variables for templates"
    )
    reasoning_parser: str | None = _setting(
        None,
        str,
        "the format of reasoning: auto (as the chat template shows), none, qwen3, deepseek_r1, ...",
    )
    generation_config: str = _setting(
        "auto", str, "sampling defaults: auto (the model's file), vllm (neutral values) or a folder"
    )
    override_generation_config: dict[str, Any] | None = _setting(
        None, parse_object, "JSON sampling defaults"
    )
    speculative_config: dict[str, Any] | None = _setting(
        None,
        parse_object,
        'JSON such as {"method": "suffix"}: guess tokens from earlier ones',
        "-sc",
    )
    max_logprobs: int = _setting(
        20, int, "the most top logprobs that a request may ask for; -1 for no limit"
    )
    logprobs_mode: Any = _setting(
        "raw_logprobs", str, f"what logprobs hold: {', '.join(get_args(LogprobsMode))}"
    )
    return_sampling_mask: bool = _setting(
        False, bool, "also give the tokens that each token was drawn among"
    )

    adapter_source: str | list[str] | None = _setting(
        None,
        str,
        "folders or s3:// prefixes whose adapters are served by name, on first use",
        many=True,
    )
    keep_adapter_files: bool = _setting(
        False, bool, "keep a copy of each loaded adapter's files in the disk cache"
    )
    adapter_memory: int | str | None = _setting(
        None, parse_size, "device memory for adapters, such as 2GiB"
    )
    host_adapter_memory: int | str | None = _setting(
        None, parse_size, "host memory for adapters kept ready"
    )
    max_adapter_bytes: int | str = _setting(
        EngineConfig.max_adapter_bytes, parse_size, "the largest adapter accepted"
    )

    max_model_len: int | None = _setting(
        None, _length, "the most tokens in a prompt and its output"
    )
    max_num_seqs: int | None = _setting(
        None, int, f"the most sequences in a step ({EngineConfig.max_num_seqs})"
    )
    max_num_batched_tokens: int | None = _setting(None, parse_size, "the most tokens in a step")
    gpu_memory_utilization: float = _setting(
        EngineConfig.gpu_memory_utilization, float, "the share of the GPU to use"
    )
    kv_cache_memory_bytes: int | str | None = _setting(
        None, parse_size, "the KV cache's size, such as 8GiB"
    )
    enable_prefix_caching: bool | None = _setting(
        True, bool, "reuse the KV cache of shared prefixes"
    )
    enforce_eager: bool = _setting(False, bool, "do not use CUDA graphs")
    tensor_parallel_size: int = _setting(1, int, "devices that share each layer", "-tp")
    data_parallel_size: int = _setting(1, int, "replicas of the engine, on Ray", "-dp")
    ray_address: str | None = _setting(None, str, "the Ray cluster for those replicas")

    hang_timeout: float = _setting(
        EngineConfig.hang_timeout, float, "seconds after which a still engine counts as hung"
    )
    enable_log_requests: bool = _setting(False, bool, "log each request, with its prompt")
    disable_log_stats: bool = _setting(False, bool, "do not log throughput")

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        for name, value in {"model": model, **settings}.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        name = "pooler_config" if name == "override_pooler_config" else name
        if name not in self.__dataclass_fields__ and name not in _FOREIGN:
            near = difflib.get_close_matches(name, [*self.__dataclass_fields__, *_FOREIGN], n=1)
            hint = f"Did you mean {near[0]}?" if near else "`manylora serve --help` lists them."
            raise ConfigError(f"{name} is not an engine setting. {hint}")
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> None:
        if name not in _FOREIGN:
            raise AttributeError(name)

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        group = parser.add_argument_group("engine")
        for setting in fields(cls):
            about = setting.metadata
            options = {
                "type": _flag_type(about["parse"]),
                "help": about["summary"] or argparse.SUPPRESS,
            }
            if about["many"]:
                options |= {"nargs": "+", "action": "extend"}
            add_flag(group, setting.name, *about["aliases"], default=setting.default, **options)
        for name in sorted(_FOREIGN):
            is_switch = name in NEEDLESS_SWITCHES or (
                name in UNSUPPORTED and UNSUPPORTED[name][0] is False
            )
            options = {"type": bool} if is_switch else {"nargs": "+"} if name in _LISTS else {}
            add_flag(group, name, *_SHORT_FLAGS.get(name, ()), help=argparse.SUPPRESS, **options)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        known = _FOREIGN.union(cls.__dataclass_fields__)
        return cls(
            **{
                name: value
                for name, value in vars(args).items()
                if name in known and value is not None
            }
        )

    def resolved(self) -> Self:
        """A checked copy, with sizes in bytes, lists as lists, and older spellings replaced."""
        self._account_for_foreign_settings()
        args = copy.copy(self)
        for setting in fields(self):
            setattr(args, setting.name, _checked(setting, getattr(self, setting.name)))
        if not args.model:
            raise ConfigError("No model was given; name a folder, a Hub id or an s3:// URL.")
        args.served_model_name = args.served_model_name or [args.model]
        resolver = os.environ.get("VLLM_LORA_RESOLVER_CACHE_DIR")
        args.adapter_source = args.adapter_source or ([resolver] if resolver else [])
        if args.task not in (None, "auto"):
            if args.task not in _TASKS:
                raise ConfigError(f"task is {args.task!r}; use one of auto, {', '.join(_TASKS)}.")
            args.runner, args.convert = _TASKS[args.task]
        if args.chat_template_content_format not in ("auto", "string", "openai"):
            raise ConfigError("chat_template_content_format must be auto, string or openai.")
        if args.logprobs_mode not in (modes := get_args(LogprobsMode)):
            raise ConfigError(
                f"logprobs_mode is {args.logprobs_mode!r}; use one of {', '.join(modes)}."
            )
        if args.return_sampling_mask and not args.logprobs_mode.startswith("processed"):
            raise ConfigError(
                "return_sampling_mask needs --logprobs-mode processed_logprobs, which it goes with."
            )
        if args.original_model and args.ignore_rescaling:
            raise ConfigError(
                "--ignore-rescaling leaves --original-model unused. Give one of them."
            )
        if args.data_parallel_size < 1 or args.max_logprobs < -1:
            raise ConfigError("data_parallel_size must be 1 or more, and max_logprobs -1 or more.")
        same_type = _dtype(args.kv_cache_dtype.lower()) == args.dtype
        args.kv_cache_dtype = (
            "auto" if same_type else args.kv_cache_dtype.lower().removesuffix("_e4m3")
        )
        args.engine_config(args.model)
        if unused := read_speculation(args.speculative_config)[1]:
            logger.warning(unused)
        return args

    def engine_config(
        self, folder: str, architectures: dict[str, Any] | None = None
    ) -> EngineConfig:
        """The engine's part of resolved settings, for the model now in `folder`."""
        given = {
            setting.name: getattr(self, setting.name, None) for setting in fields(EngineConfig)
        }
        given |= {"model": folder, "architectures": architectures}
        given["speculation"] = read_speculation(self.speculative_config)[0]
        return EngineConfig(**{name: value for name, value in given.items() if value is not None})

    def _account_for_foreign_settings(self) -> None:
        given = {
            name: value
            for name, value in vars(self).items()
            if name in _FOREIGN and value is not None
        }
        for name in given.keys() & UNSUPPORTED.keys():
            neutral, cure = UNSUPPORTED[name]
            if name == "lora_dtype" and _dtype(given[name]) == _dtype(self.dtype):
                continue
            if given[name] != neutral and str(given[name]).lower() != str(neutral).lower():
                flag = name.replace("_", "-")
                raise ConfigError(f"{name}={given[name]!r} (--{flag}) is not supported; {cure}.")
        if needless := sorted(given.keys() - UNSUPPORTED.keys()):
            logger.warning("Not needed by manylora, and ignored: %s.", ", ".join(needless))


class AsyncEngineArgs(EngineArgs):
    """The same settings, under the name that vLLM's asynchronous engine uses."""


_LISTS = ("lora_target_modules", "cuda_graph_sizes", "logits_processors")
_SHORT_FLAGS = {
    "pipeline_parallel_size": ("-pp",),
    "compilation_config": ("-cc", "-O"),
}
_DTYPES = {"half": "float16", "float": "float32"}
_TASKS = {
    "generate": ("generate", "auto"),
    "embed": ("pooling", "embed"),
    "embedding": ("pooling", "embed"),
    "classify": ("pooling", "classify"),
    "score": ("pooling", "auto"),
}


def _flag_type(parse: Callable[[Any], Any]) -> Callable[[str], Any]:
    """argparse hides the message of any other error."""

    def parse_flag(text: str) -> Any:
        try:
            return parse(text)
        except ConfigError as error:
            raise argparse.ArgumentTypeError(error) from None

    return parse if isinstance(parse, type) else parse_flag


def _dtype(value: Any) -> str:
    name = str(value).removeprefix("torch.")
    return _DTYPES.get(name, name)


def _checked(setting: Any, value: Any) -> Any:
    parse = setting.metadata["parse"]
    if value is None or (setting.name == "hf_token" and isinstance(value, bool)):
        return setting.default
    if setting.name == "dtype":
        return _dtype(value)
    if setting.metadata["many"]:
        return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]
    if not isinstance(parse, type):
        try:
            return parse(value)
        except ConfigError as error:
            raise ConfigError(f"{setting.name}: {error}") from None
    if not isinstance(value, {str: (str, os.PathLike), float: (int, float)}.get(parse, parse)):
        raise ConfigError(f"{setting.name} is {value!r}; it must be of type {parse.__name__}.")
    return parse(value)
