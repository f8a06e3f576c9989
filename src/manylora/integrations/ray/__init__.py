"""Data parallelism: replicas of the engine as Ray actors, behind the channel of a single engine.

Ray's driver is a child process, the coordinator. So Ray's settings, signal handlers and threads stay out of the
caller's process, and a local Ray ends when the caller does.
"""

import importlib.util
import os
import sys
from dataclasses import dataclass, field, fields
from typing import Any

from manylora.api.channel import Channel, Deliver, ProcessChannel
from manylora.config import EngineConfig
from manylora.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class FleetConfig(EngineConfig):
    size: int
    address: str | None
    """None: start a local Ray."""
    runtime_env: dict[str, Any] = field(default_factory=dict)

    def for_replica(self) -> EngineConfig:
        return EngineConfig(**_engine_settings(self))


def open_channel(config: EngineConfig, deliver: Deliver, *, size: int, address: str | None = None) -> Channel:
    """The cluster is `address`, or else the one that this process has joined, RAY_ADDRESS, or a new local one."""
    if importlib.util.find_spec("ray") is None:
        raise ConfigError("Data parallelism runs on Ray. Install it with: pip install 'manylora[ray]'")
    runtime_env = {}
    if not address and (ray := sys.modules.get("ray")) and ray.is_initialized():
        context = ray.get_runtime_context()
        address, runtime_env = context.gcs_address, dict(context.runtime_env)
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    fleet = FleetConfig(
        **_engine_settings(config), size=size, address=None if address == "local" else address, runtime_env=runtime_env
    )
    return ProcessChannel(fleet, deliver, module=f"{__name__}.coordinator")


def _engine_settings(config: EngineConfig) -> dict[str, Any]:
    return {setting.name: getattr(config, setting.name) for setting in fields(EngineConfig)}
