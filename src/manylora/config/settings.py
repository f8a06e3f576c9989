"""The settings that users give and the engine reads, each declared once with its flag."""

# ruff: noqa: RUF009  (`setting` returns a dataclass field)

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from manylora.config.constraints import fraction, one_of, whole_number
from manylora.config.flags import parse_object, parse_size

AT_LOAD = ("fp8", "bitsandbytes", "int8", "int4")
"""The quantizations that can be applied to a 16-bit base as it loads."""
_QUANTIZATIONS = (*AT_LOAD, "awq", "gptq", "compressed-tensors", "modelopt", "mxfp4")

Positive = Annotated[int, whole_number(1)]
_Timeout = Annotated[float, Meta(ge=1, description="1 or more seconds, or inf for no limit")]


class Flag(NamedTuple):
    """How a setting is written on the command line."""

    parse: Callable[[Any], Any]
    summary: str | None
    """None hides the flag from --help."""
    aliases: tuple[str, ...]
    many: bool


def setting(
    default: Any,
    parse: Callable[[Any], Any],
    summary: str | None,
    *aliases: str,
    many: bool = False,
) -> Any:
    """A dataclass field that is also a flag."""
    metadata = {"flag": Flag(parse, summary, aliases, many)}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def _parse_length(value: str | int) -> int | None:
    if value in ("auto", "-1", -1):
        return None
    return parse_size(value)


@dataclass(kw_only=True)
class EngineSettings:
    """What `EngineArgs` and `EngineConfig` share. None and "auto" leave the choice to the engine.

    The types are those of checked values. `EngineArgs` also takes what a flag would, such as
    "2GiB", until it is resolved.
    """

    model: str = setting(None, str, "the base model: a folder, a Hub id or an s3:// URL")
    trust_remote_code: bool = setting(
        False, bool, "run the base model's own config and tokenizer code"
    )
    hf_overrides: Mapping[str, Any] = setting(
        {}, parse_object, "JSON that overrides fields of config.json"
    )
    runner: Annotated[str, one_of("auto", "generate", "pooling")] = setting(
        "auto", str, "auto, generate or pooling"
    )
    convert: Annotated[str, one_of("auto", "none", "embed", "classify")] = setting(
        "auto", str, "auto, none, embed or classify"
    )
    pooler_config: Mapping[str, Any] = setting(
        {}, parse_object, 'JSON, such as {"pooling_type": "MEAN"}', "--override-pooler-config"
    )
    model_impl: Annotated[str, one_of("auto", "vllm", "transformers")] = setting(
        "auto", str, "auto, transformers for its own code, or vllm for built-in families only"
    )
    load_format: Annotated[str, one_of("auto", "safetensors", "dummy")] = setting(
        "auto", str, "auto, safetensors, or dummy for random weights"
    )
    dtype: Annotated[str, one_of("auto", "float32", "bfloat16", "float16")] = setting(
        "auto", str, "auto, float32, bfloat16 or float16"
    )
    quantization: Annotated[str, one_of(*_QUANTIZATIONS)] | None = setting(
        None, str, "fp8, int8, int4 or bitsandbytes: quantize a 16-bit base as it loads", "-q"
    )
    quantize_experts: bool = setting(
        False, bool, "with bitsandbytes, also round a mixture's experts to 4 bits"
    )
    kv_cache_dtype: Annotated[str, one_of("auto", "fp8")] = setting(
        "auto", str, "auto (the model's dtype), or fp8 for twice the tokens"
    )
    device: str = setting("auto", str, "auto, cpu or cuda")
    seed: int = setting(0, int, "seeds the requests that bring no seed")

    language_model_only: bool = setting(
        False, bool, "leave the vision tower unloaded, and refuse images"
    )
    max_image_tokens: Positive | None = setting(
        None, parse_size, "the most tokens of one image, for which memory is kept"
    )

    adapter_memory: Positive | None = setting(
        None, parse_size, "device memory for adapters, such as 2GiB"
    )
    host_adapter_memory: Annotated[int, whole_number(0)] | None = setting(
        None, parse_size, "host memory for adapters kept ready"
    )
    max_adapter_bytes: Positive = setting(16 * 2**30, parse_size, "the largest adapter accepted")

    max_model_len: Positive | None = setting(
        None, _parse_length, "the most tokens in a prompt and its output"
    )
    max_num_seqs: Positive = setting(256, int, "the most sequences in a step")
    max_num_batched_tokens: Positive | None = setting(None, parse_size, "the most tokens in a step")
    gpu_memory_utilization: Annotated[float, fraction()] = setting(
        0.9, float, "the share of the GPU to use"
    )
    kv_cache_memory_bytes: Positive | None = setting(
        None, parse_size, "the KV cache's size, such as 8GiB"
    )
    enable_prefix_caching: bool = setting(True, bool, "reuse the KV cache of shared prefixes")
    enforce_eager: bool = setting(False, bool, "do not use CUDA graphs")
    tensor_parallel_size: Positive = setting(1, int, "devices that share each layer", "-tp")
    hang_timeout: _Timeout = setting(
        30.0, float, "seconds after which a still engine counts as hung"
    )
