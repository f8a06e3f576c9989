"""The engine's frozen settings."""

from collections.abc import Mapping
from dataclasses import FrozenInstanceError, dataclass, field, fields
from typing import Any, NamedTuple

from manylora.config.constraints import Constraints
from manylora.config.settings import EngineSettings
from manylora.errors import ConfigError

PAGE_TOKENS = 16
"""Tokens in one page of the KV cache, which is also the grain of the prefix cache."""
MAX_RANK = 8192
"""Bounds a step's LoRA scratch. A replaced linear layer counts as the rank of its narrower side."""

_QUANTIZATION_NAMES = {
    "none": None,
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
    "fp8_per_channel": "fp8",
    "fp8_per_tensor": "fp8",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}
"""Our name for each quantization that vLLM names differently."""


class Speculation(NamedTuple):
    method: str
    """`ngram` drafts from the request's own tokens, and `suffix` also from earlier answers.

    `mtp` drafts as `ngram` does and with a draft head, and `auto` too if the checkpoint has one.
    """
    tokens: int
    """The most draft tokens for a request in a step."""
    shortest: int
    """How many of the request's last tokens must match."""
    longest: int
    """How many of the request's last tokens are compared."""
    factor: float = 1.0
    """For `suffix`: how many tokens are drafted for each token that matched."""
    head_tokens: int = 0
    """The most tokens that a head drafts."""
    assistant: str | None = None
    """A draft head that is a checkpoint of its own."""


@dataclass(frozen=True, kw_only=True)
class Scales:
    """What AWQ or SmoothQuant multiplied the original's tensors by.

    Each value is float32, by site: one scale for each channel, or for each expert's channels.
    """

    inputs: dict[str, bytes] = field(default_factory=dict, repr=False)
    """The scales of a matrix's columns."""
    outputs: dict[str, bytes] = field(default_factory=dict, repr=False)
    """The scales of a matrix's rows or a norm's weight, and of their biases.

    They are NaN where a norm is zero.
    """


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
    """Whether the problem may pass."""


@dataclass(kw_only=True)
class EngineConfig(EngineSettings):
    """What one replica's engine needs: checked settings, and what the front end has found out.

    `model` is a local folder, which the front end has already fetched.
    """

    architectures: Mapping[str, str | type] = field(default_factory=dict)
    """Registered architectures: a class, or "module:Class"."""
    rescaling: Rescaling | None = None
    """The front end finds this, so that all ranks and replicas have the same."""
    speculation: Speculation | None = None
    wants_images: bool = False
    """Whether a flag asks for images, so that the engine may not start without its tower."""
    overlap: bool | None = None
    """Whether to launch a step before the last is committed.

    That is the default on a GPU, which then never waits for the host.
    """
    online: bool = False
    """Whether callers wait on every step, as a server's do.

    On a GPU, adapters are then read in another process.
    """

    def __post_init__(self) -> None:
        if isinstance(self.quantization, str):
            name = self.quantization.lower()
            object.__setattr__(self, "quantization", _QUANTIZATION_NAMES.get(name, name))
        violation = _CONSTRAINTS.violation(self)
        if violation:
            raise ConfigError(violation.message)

    def __setattr__(self, name: str, value: Any) -> None:
        # `frozen=True` cannot be used on a subclass of the mutable EngineSettings.
        if name in vars(self) or name not in self.__dataclass_fields__:
            raise FrozenInstanceError(f"cannot assign to field {name!r}")
        super().__setattr__(name, value)


_CONSTRAINTS = Constraints(EngineConfig)


@dataclass(kw_only=True)
class PoolConfig(EngineConfig):
    """The settings of several replicas on Ray."""

    size: int
    address: str | None
    """The Ray cluster, or None to start a local one."""
    runtime_env: dict[str, Any] = field(default_factory=dict)

    def for_replica(self) -> EngineConfig:
        names = [setting.name for setting in fields(EngineConfig)]
        return EngineConfig(**{name: vars(self)[name] for name in names})
