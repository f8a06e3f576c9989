"""The settings of an engine and its front end, as keywords, attributes or command-line flags."""

# ruff: noqa: RUF009  (`setting` returns a dataclass field)

import argparse
import copy
import difflib
import logging
import os
from collections.abc import Callable
from dataclasses import MISSING, Field, dataclass, fields
from typing import Annotated, Any, Self, get_args

import msgspec

from manylora.config.constraints import Constraints, builtin, number, one_of, whole_number
from manylora.config.engine import EngineConfig, Speculation
from manylora.config.flags import OTLP_HELP, add_flag, parse_media_limits, parse_object, parse_size
from manylora.config.settings import EngineSettings, Flag, Positive, setting
from manylora.config.speculation import read_speculation
from manylora.config.vllm_flags import ENGINE_FLAGS, add_vllm_flags, check_vllm_flags
from manylora.errors import ConfigError
from manylora.protocol import LogprobsMode

logger = logging.getLogger(__name__)

_DTYPE_NAMES = {"half": "float16", "float": "float32"}
_TASKS = {
    "generate": ("generate", "auto"),
    "embed": ("pooling", "embed"),
    "embedding": ("pooling", "embed"),
    "classify": ("pooling", "classify"),
    "score": ("pooling", "auto"),
}
"""The `runner` and the `convert` that each value of vLLM's older `task` stands for."""
_LOGPROBS_MODES = get_args(LogprobsMode)


@dataclass(init=False)
class EngineArgs(EngineSettings):
    """The engine's settings and the front end's, which may change until an engine is built.

    vLLM's other settings are ignored or refused, as `vllm_flags.py` lists them.
    """

    revision: str | None = setting(None, str, "the base model's branch, tag or commit on the Hub")
    served_model_name: str | list[str] | None = setting(
        None, str, "names for the base model", many=True
    )
    hf_token: str | bool | None = setting(
        None, str, "a Hub token (default: HF_TOKEN or the saved login)"
    )
    download_dir: str | None = setting(None, str, "the cache for downloads from S3")
    disk_cache_size: int | None = setting(
        None, parse_size, "the most that cache may hold, such as 100GiB"
    )
    task: Annotated[str, one_of("auto", *_TASKS)] | None = setting(None, str, None)
    original_model: str | None = setting(
        None, str, "what an AWQ or SmoothQuant base was made from (default: as its model card says)"
    )
    ignore_rescaling: bool = setting(
        False, bool, "serve adapters on such a base as they are, without its scales"
    )

    tokenizer: str | None = setting(None, str, "another place for the base model's tokenizer")
    tokenizer_revision: str | None = setting(None, str, "that tokenizer's revision on the Hub")
    skip_tokenizer_init: bool = setting(
        False, bool, "load no tokenizer: token ids in, token ids out"
    )
    chat_template: str | None = setting(
        None, str, "a Jinja file, or its text, in place of the base model's template"
    )
    chat_template_content_format: Annotated[str, one_of("auto", "string", "openai")] = setting(
        "auto", str, "give templates content as auto, string or openai"
    )
    default_chat_template_kwargs: dict[str, Any] | None = setting(
        None, parse_object, "JSON variables for templates"
    )
    reasoning_parser: str | None = setting(
        None,
        str,
        "the format of reasoning: auto (as the chat template shows), none, qwen3, deepseek_r1, ...",
    )
    generation_config: str = setting(
        "auto", str, "sampling defaults: auto (the model's file), vllm (neutral values) or a folder"
    )
    override_generation_config: dict[str, Any] | None = setting(
        None, parse_object, "JSON sampling defaults"
    )
    speculative_config: dict[str, Any] | None = setting(
        None,
        parse_object,
        'JSON such as {"method": "suffix"}: where draft tokens come from. "none" turns them off',
        "-sc",
    )
    max_logprobs: Annotated[int, whole_number(-1)] = setting(
        20, int, "the most top logprobs that a request may ask for; -1 for no limit"
    )
    logprobs_mode: Annotated[str, one_of(*_LOGPROBS_MODES)] = setting(
        "raw_logprobs", str, f"what logprobs hold: {', '.join(_LOGPROBS_MODES)}"
    )
    return_sampling_mask: bool = setting(
        False, bool, "also give the tokens that each token was drawn among"
    )

    allowed_media_domains: str | list[str] | None = setting(
        None, str, "hosts, or HOST:PORT, from which images may be downloaded", many=True
    )
    allowed_local_media_path: str | None = setting(
        None, str, "a folder whose images may be named by file: URLs"
    )
    limit_mm_per_prompt: dict[str, Any] | None = setting(
        None, parse_media_limits, 'JSON such as {"image": 4}: the most images in a prompt (999)'
    )
    mm_processor_kwargs: dict[str, Any] | None = setting(
        None, parse_object, 'JSON such as {"max_pixels": 1048576} for the image processor'
    )
    mm_processor_cache_gb: Annotated[float, number(0, 2**20)] = setting(
        1.0, float, "GiB of host memory for images that are sent again"
    )
    max_image_bytes: Positive = setting(32 * 2**20, parse_size, "the largest image file accepted")
    # An 8,000-pixel square fits, as do phones' 64 megapixels. Pillow refuses over twice as many.
    max_image_pixels: Annotated[int, whole_number(1, 2**27)] = setting(
        2**26, parse_size, "the most pixels in an image's file"
    )
    # A pixel takes 3 to 6 bytes. These are 680 images of 1024 by 768, more than a step runs.
    max_pending_pixels: Positive = setting(
        2**29, parse_size, "pixels that unfinished requests may hold; past them, images wait"
    )
    image_fetch_timeout: Annotated[float, number(0.001, 3600)] = setting(
        10.0, float, "seconds in which an image must download"
    )

    adapter_source: str | list[str] | None = setting(
        None,
        str,
        "folders or s3:// prefixes whose adapters are served by name, on first use",
        many=True,
    )
    keep_adapter_files: bool = setting(
        False, bool, "copy each adapter's files as it loads, to the registry or the disk cache"
    )
    data_parallel_size: Positive = setting(1, int, "replicas of the engine, on Ray", "-dp")
    ray_address: str | None = setting(None, str, "the Ray cluster for those replicas")
    enable_log_requests: bool = setting(False, bool, "log each request, with its prompt")
    otlp_traces_endpoint: str | None = setting(None, str, OTLP_HELP)
    disable_log_stats: bool = setting(False, bool, "do not log throughput")

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        super().__init__()
        for name, value in {"model": model, **settings}.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "override_pooler_config":
            name = "pooler_config"
        if not self._accepts(name):
            near = difflib.get_close_matches(name, [*self.__dataclass_fields__, *ENGINE_FLAGS], n=1)
            hint = f"Did you mean {near[0]}?" if near else "`manylora serve --help` lists them."
            raise ConfigError(f"{name} is not an engine setting. {hint}")
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> None:
        """A setting of vLLM's that was not given reads as None."""
        if name not in ENGINE_FLAGS:
            raise AttributeError(name)

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        group = parser.add_argument_group("engine")
        for field in fields(cls):
            flag: Flag = field.metadata["flag"]
            options = {
                "type": _argparse_type(flag.parse),
                "default": None if field.default is MISSING else field.default,
                "help": flag.summary or argparse.SUPPRESS,
            }
            if flag.many:
                options |= {"nargs": "+", "action": "extend"}
            add_flag(group, field.name, *flag.aliases, **options)
        add_vllm_flags(group, ENGINE_FLAGS)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        settings = {}
        for name, value in vars(args).items():
            if cls._accepts(name) and value is not None:
                settings[name] = value
        return cls(**settings)

    def resolved(self) -> Self:
        """A checked copy, with sizes in bytes, lists as lists, and older spellings replaced."""
        self._check_vllm_settings()
        args = copy.copy(self)
        for field in fields(self):
            setattr(args, field.name, _parsed(field, getattr(self, field.name)))
        args._complete()
        args._check()
        warning = read_speculation(args.speculative_config).warning
        if warning:
            logger.warning(warning)
        return args

    def engine_config(
        self, folder: str, architectures: dict[str, Any] | None = None
    ) -> EngineConfig:
        """The engine's part of resolved settings, for the model now in `folder`."""
        shared = {field.name: vars(self)[field.name] for field in fields(EngineSettings)}
        shared["model"] = folder
        image_flags = (
            self.allowed_media_domains,
            self.allowed_local_media_path,
            self.mm_processor_kwargs,
            self.max_image_tokens,
            (self.limit_mm_per_prompt or {}).get("image"),
        )
        return EngineConfig(
            **shared,
            wants_images=any(image_flags),
            architectures=architectures or {},
            speculation=self._speculation(),
        )

    def _speculation(self) -> Speculation | None:
        if self.load_format == "dummy" and not self.speculative_config:
            return None  # random weights repeat themselves, so drafts would falsify any timing
        return read_speculation(self.speculative_config).speculation

    @classmethod
    def _accepts(cls, name: str) -> bool:
        return name in cls.__dataclass_fields__ or name in ENGINE_FLAGS

    def _check_vllm_settings(self) -> None:
        given = dict(vars(self))
        if _dtype_name(given.get("lora_dtype")) == _dtype_name(self.dtype):
            given["lora_dtype"] = None  # that is what adapters compute in anyway
        check_vllm_flags(given, ENGINE_FLAGS)

    def _complete(self) -> None:
        """Fill in the settings that follow from others."""
        self.served_model_name = self.served_model_name or [self.model]
        if not self.adapter_source:
            resolver = os.environ.get("VLLM_LORA_RESOLVER_CACHE_DIR")
            self.adapter_source = [resolver] if resolver else []
        if self.task in _TASKS:
            self.runner, self.convert = _TASKS[self.task]
        if (self.limit_mm_per_prompt or {}).get("image") == 0:
            self.language_model_only = True
        cache_dtype = self.kv_cache_dtype.lower()
        if _dtype_name(cache_dtype) == self.dtype:
            cache_dtype = "auto"
        self.kv_cache_dtype = cache_dtype.removesuffix("_e4m3")

    def check_model_is_given(self) -> None:
        if not self.model:
            raise ConfigError("No model was given; name a folder, a Hub id or an s3:// URL.")

    def _check(self) -> None:
        self.check_model_is_given()
        violation = _CONSTRAINTS.violation(self)
        if violation:
            raise ConfigError(violation.message)
        if self.return_sampling_mask and not self.logprobs_mode.startswith("processed"):
            raise ConfigError(
                "return_sampling_mask needs --logprobs-mode processed_logprobs, which it goes with."
            )
        if self.original_model and self.ignore_rescaling:
            raise ConfigError(
                "--ignore-rescaling leaves --original-model unused. Give one of them."
            )
        self.engine_config(self.model)  # which checks the shared settings


class AsyncEngineArgs(EngineArgs):
    """The same settings, under the name that vLLM's asynchronous engine uses."""


_CONSTRAINTS = Constraints(EngineArgs, skip=EngineSettings)


def _argparse_type(parse: Callable[[Any], Any]) -> Callable[[str], Any]:
    """Wrap a parser so that argparse shows its message, as it does only for its own error."""
    if isinstance(parse, type):
        return parse

    def parse_flag(text: str) -> Any:
        try:
            return parse(text)
        except ConfigError as error:
            raise argparse.ArgumentTypeError(error) from None

    return parse_flag


def _dtype_name(value: Any) -> str:
    name = str(value).removeprefix("torch.")
    return _DTYPE_NAMES.get(name, name)


def _parsed(field: Field, value: Any) -> Any:
    """The value that a setting would have if it had been given as a flag."""
    flag: Flag = field.metadata["flag"]
    if field.name == "hf_token" and value is False:
        return False  # send no token, not even the saved login
    if value is None or (field.name == "hf_token" and value is True):
        return {} if field.default is MISSING else field.default
    if field.name == "dtype":
        return _dtype_name(value)
    if flag.many:
        items = value if isinstance(value, list | tuple) else [value]
        return [str(item) for item in items]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    try:
        if isinstance(flag.parse, type):
            return msgspec.convert(builtin(value), flag.parse)
        return flag.parse(value)
    except msgspec.ValidationError:
        kind = flag.parse.__name__
        raise ConfigError(f"{field.name} is {value!r}; it must be of type {kind}.") from None
    except ConfigError as error:
        raise ConfigError(f"{field.name}: {error}") from None
