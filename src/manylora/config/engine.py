"""The engine's frozen settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from manylora.errors import ConfigError

PAGE_TOKENS = 16
"""Tokens in one page of the KV cache, which is also the grain of the prefix cache."""
MAX_RANK = 8192
"""Bounds a step's LoRA scratch. A replaced linear layer counts as the rank of its narrower side."""

AT_LOAD = ("fp8", "bitsandbytes")
"""The quantizations that can be applied to a 16-bit base as it loads."""

_QUANTIZATION_NAMES = {
    "none": None,
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
    "fp8_per_channel": "fp8",
    "fp8_per_tensor": "fp8",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}
"""vLLM's, where they differ from ours."""

_CHOICES = {
    "runner": ("auto", "generate", "pooling"),
    "convert": ("auto", "none", "embed", "classify"),
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "model_impl": ("auto", "vllm", "transformers"),
    "load_format": ("auto", "safetensors", "dummy"),
    "kv_cache_dtype": ("auto", "fp8"),
    "quantization": (None, *AT_LOAD, "awq", "gptq", "compressed-tensors", "modelopt", "mxfp4"),
}
_POSITIVE = (
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_memory_bytes",
    "adapter_memory",
    "max_adapter_bytes",
    "tensor_parallel_size",
)


class Speculation(NamedTuple):
    method: str
    """`ngram` guesses from the request's own tokens, and `suffix` also from its adapter's earlier
    answers.
    """
    tokens: int
    """The most guesses for a request in a step."""
    shortest: int
    longest: int
    """How many of the request's last tokens must match, and how many are compared."""
    factor: float = 1.0
    """For `suffix`: guesses for each token that matched."""


@dataclass(frozen=True, kw_only=True)
class Scales:
    """What AWQ or SmoothQuant multiplied the original's tensors by.

    Each value is float32, by site: one scale for each channel, or for each expert's channels.
    """

    inputs: dict[str, bytes] = field(default_factory=dict, repr=False)
    """Of a matrix's columns."""
    outputs: dict[str, bytes] = field(default_factory=dict, repr=False)
    """Of a matrix's rows or a norm's weight, and of their biases. NaN where a norm is zero."""


@dataclass(frozen=True, kw_only=True)
class Rescaling:
    """A base whose channels were, or may have been, rescaled before it was quantized."""

    names: tuple[str, ...]
    """What an adapter that was trained on this very base would call it."""
    original: str | None
    scales: Scales | None = None
    problem: str = ""
    """Why there are no scales. Tenants read it, so it has no path or model's name."""
    detail: str = ""
    """More of the problem, for the operator alone."""
    is_outage: bool = False
    """The problem may pass."""


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """What one replica's engine needs. `None` and "auto" leave the choice to the engine."""

    model: str
    """A local folder: the front end has already fetched it."""
    runner: str = "auto"
    convert: str = "auto"
    pooler_config: Mapping[str, Any] = field(default_factory=dict)
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)
    architectures: Mapping[str, str | type] = field(default_factory=dict)
    """Registered architectures: a class, or "module:Class"."""
    trust_remote_code: bool = False
    model_impl: str = "auto"
    """`transformers` for its code even where a built-in family fits; `vllm`, as vLLM has it, for
    never.
    """
    load_format: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    quantize_experts: bool = False
    """bitsandbytes leaves experts in 16 bits, as transformers does, unless this is set."""
    rescaling: Rescaling | None = None
    """Found by the front end, so that all ranks and replicas have the same."""
    kv_cache_dtype: str = "auto"
    device: str = "auto"
    seed: int = 0
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    adapter_memory: int | None = None
    """Bytes of adapters on the device that computes."""
    host_adapter_memory: int | None = None
    """Bytes of packed adapters kept in host memory, ready to be copied to the device."""
    max_adapter_bytes: int = 16 * 2**30
    """The largest weights file that the loader opens."""
    enable_prefix_caching: bool = True
    speculation: Speculation | None = None
    enforce_eager: bool = False
    tensor_parallel_size: int = 1
    overlap: bool | None = None
    """Launch a step before the last is committed.

    By default on a GPU, which then never waits for the host.
    """
    hang_timeout: float = 30.0
    """Seconds without progress after which a child process counts as hung."""
    online: bool = False
    """Callers wait on every step, as a server's do.

    On a GPU, adapters are then read in another process.
    """

    def __post_init__(self) -> None:
        if isinstance(self.quantization, str):
            name = self.quantization.lower()
            object.__setattr__(self, "quantization", _QUANTIZATION_NAMES.get(name, name))
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ConfigError(
                    f"{name} is {value!r}; use one of {', '.join(filter(None, choices))}."
                )
        for name in _POSITIVE:
            if (value := getattr(self, name)) is not None and (
                not isinstance(value, int) or value < 1
            ):
                raise ConfigError(f"{name} is {value!r}; use a whole number of 1 or more.")
        if self.host_adapter_memory is not None and self.host_adapter_memory < 0:
            raise ConfigError(
                f"host_adapter_memory is {self.host_adapter_memory}; use 0 or more bytes."
            )
        if not self.hang_timeout >= 1:
            raise ConfigError(
                f"hang_timeout is {self.hang_timeout}; use 1 or more seconds, or inf for no limit."
            )
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ConfigError(
                f"gpu_memory_utilization is {self.gpu_memory_utilization}; use a fraction in (0, "
                "1]."
            )


@dataclass(frozen=True, kw_only=True)
class PoolConfig(EngineConfig):
    """Several replicas on Ray."""

    size: int
    address: str | None
    """None: start a local Ray."""
    runtime_env: dict[str, Any] = field(default_factory=dict)

    def for_replica(self) -> EngineConfig:
        return EngineConfig(
            **{setting.name: getattr(self, setting.name) for setting in fields(EngineConfig)}
        )
