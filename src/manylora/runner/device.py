"""Choosing the device, the dtype and the backend."""

import logging
import os
from pathlib import Path
from typing import Any

import torch

from manylora.config.engine import EngineConfig
from manylora.errors import ConfigError
from manylora.models.loading.sitemap import SiteMap
from manylora.runner.adapters.norms import NormMeter
from manylora.runner.backends.cpu import CpuBackend
from manylora.runner.backends.interface import Backend
from manylora.weights.sharding import Ranks

logger = logging.getLogger(__name__)

_AMPERE = (8, 0)
_BEYOND_FLOAT16 = ("gemma2", "gemma3", "gemma4")
"""The model types whose activations overflow float16."""
_OLDEST_DRIVERS = {"12": 525, "13": 580}
"""The oldest NVIDIA driver that works, by major version of CUDA."""


def choose_device(config: EngineConfig, ranks: Ranks) -> torch.device:
    """Return this rank's device, and make it the current one."""
    name = config.device
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        if config.device == "auto" and _has_nvidia_gpu():
            logger.warning(
                "THIS MACHINE HAS AN NVIDIA GPU THAT PYTORCH CANNOT USE, SO THE MODEL RUNS ON "
                "THE CPU, SLOWLY. %s With --device cuda this is an error; with --device cpu, it "
                "is not reported.",
                _what_torch_needs(),
            )
        return torch.device(name)
    if kind != "cuda" or not (index or "0").isdigit():
        raise ConfigError(f"device is {name!r}; use auto, cpu, cuda or cuda:N.")
    first_index = int(index or 0)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if first_index >= count:
        cure = "Name one of them." if count else f"{_what_torch_needs()} Or use --device cpu."
        raise ConfigError(
            f"device is {name!r}, but PyTorch {torch.__version__} sees {count} GPUs. {cure}"
        )
    device = torch.device(kind, (first_index + ranks.rank) % count)
    torch.cuda.set_device(device)
    if torch.cuda.get_device_capability(device) < _AMPERE:
        logger.warning(
            "The %s is older than Ampere, so kernels may fail to compile.",
            torch.cuda.get_device_name(device),
        )
    return device


def _has_nvidia_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path("/dev").glob("nvidia[0-9]*"))


def _what_torch_needs() -> str:
    cuda = torch.version.cuda
    if not cuda:
        return f"PyTorch {torch.__version__} was built without CUDA: install a build that has it."
    oldest = _OLDEST_DRIVERS.get(cuda.partition(".")[0])
    driver = f"NVIDIA driver {oldest} or later" if oldest else "an NVIDIA driver for that version"
    return (
        f"PyTorch {torch.__version__} was built for CUDA {cuda}, and needs {driver}, with its "
        "libcuda.so.1 on the library path. nvidia-smi shows the driver's version. Update it, or "
        "install a PyTorch for an older CUDA."
    )


def choose_dtype(config: EngineConfig, device: torch.device, model_config: Any) -> torch.dtype:
    has_bfloat16 = device.type == "cpu" or torch.cuda.get_device_capability(device) >= _AMPERE
    if config.dtype == "bfloat16" and not has_bfloat16:
        name = torch.cuda.get_device_name(device)
        raise ConfigError(
            f"dtype is bfloat16, in which the {name} cannot compute. Use --dtype auto, float16 or "
            "float32."
        )
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if device.type == "cpu":
        return torch.float32
    if str(getattr(model_config, "model_type", "")).startswith(_BEYOND_FLOAT16):
        return torch.bfloat16 if has_bfloat16 else torch.float32
    trained_in_half = getattr(model_config, "dtype", None) in (torch.float16, "float16")
    return torch.bfloat16 if has_bfloat16 and not trained_in_half else torch.float16


def choose_backend(config: EngineConfig, device: torch.device) -> Backend:
    if device.type == "cpu" and os.environ.get("MANYLORA_KERNELS") != "triton":
        return CpuBackend(config.tensor_parallel_size)
    from manylora.runner.backends.cuda.backend import GpuBackend, InterpretedBackend

    if device.type == "cuda":
        return GpuBackend(device, config.enforce_eager)
    return InterpretedBackend(device, config.enforce_eager)


def start_norm_meter(sites: SiteMap, device: torch.device, dtype: torch.dtype) -> NormMeter | None:
    """What measures DoRA's norms on a GPU. A CPU reads the base's files for them."""
    if device.type != "cuda":
        return None
    from manylora.runner.backends.cuda.norms import GpuNormMeter

    meter = GpuNormMeter(sites.held_matrices(), device)
    meter.warm_up(dtype)
    return meter
