"""The router's frozen settings."""

import math
from dataclasses import dataclass, field

from manylora.config.engine import EngineConfig
from manylora.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class FleetSettings:
    api_key: str | None = field(default=None, repr=False)
    """The key for the router's own calls to replicas."""
    ca_file: str | None = None
    scrape_interval: float = 0.5
    listing_interval: float = 5.0
    probe_timeout: float = 5.0
    silence_timeout: float = 30.0
    """How long a replica may leave probes unanswered before its requests are given up."""
    max_replica_queue: int = 256
    max_imbalance: float = 0.65
    assume_on_demand: bool = False
    max_adapter_bytes: int = EngineConfig.max_adapter_bytes
    tenants: bool = False
    """Whether the router has --tenants."""

    def __post_init__(self) -> None:
        for name in ("scrape_interval", "listing_interval", "max_replica_queue", "max_imbalance"):
            if not 0 < getattr(self, name) < math.inf:
                raise ConfigError(
                    f"--{name.replace('_', '-')} is {getattr(self, name)}; use a number above 0."
                )


@dataclass(frozen=True, kw_only=True)
class PickerSettings:
    grpc_port: int = 9002
    grpc_health_port: int = 9003
    secure_serving: bool = True
    cert_path: str | None = None
    fallback_endpoints: int = 0

    def __post_init__(self) -> None:
        for name in ("grpc_port", "grpc_health_port"):
            port = getattr(self, name)
            if not 0 <= port <= 65535:
                raise ConfigError(
                    f"--{name.replace('_', '-')} is {port}; use 1 to 65535, or 0 for any free port."
                )
        if self.fallback_endpoints < 0:
            raise ConfigError(f"--fallback-endpoints is {self.fallback_endpoints}; use 0 or more.")
        if self.cert_path and not self.secure_serving:
            raise ConfigError(
                "--cert-path is set, but --secure-serving is off. Drop one of the two."
            )
