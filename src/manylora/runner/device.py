"""Choosing the device, the dtype and the backend."""

import os
from typing import Any

import torch

from manylora.config import EngineConfig
from manylora.errors import ConfigError
from manylora.layers.parallel import Ranks
from manylora.runner.backend import Backend
from manylora.runner.cpu import CpuBackend


def choose_device(config: EngineConfig, ranks: Ranks) -> torch.device:
    name = config.device if config.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or not (index or "0").isdigit():
        raise ConfigError(f"device is {name!r}; use auto, cpu, cuda or cuda:N.")
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise ConfigError(f"device is {name!r}, but PyTorch {torch.__version__} sees {count} GPUs. Use --device cpu.")
    device = torch.device(kind, (int(index or 0) + ranks.rank) % count)
    torch.cuda.set_device(device)
    return device


def choose_dtype(config: EngineConfig, device: torch.device, model_config: Any) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if device.type == "cpu":
        return torch.float32
    trained_in_half = getattr(model_config, "dtype", None) in (torch.float16, "float16")
    has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bfloat16 and not trained_in_half else torch.float16


def choose_backend(config: EngineConfig, device: torch.device) -> Backend:
    if device.type == "cpu" and os.environ.get("MANYLORA_KERNELS") != "triton":
        return CpuBackend()
    from manylora.runner.gpu.backend import GpuBackend, InterpretedBackend

    return (GpuBackend if device.type == "cuda" else InterpretedBackend)(device, config.enforce_eager)
