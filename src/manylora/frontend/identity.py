"""What decides an engine's answers, beside the adapter.

Results that are kept in a file are kept with it.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from manylora.frontend.frontend import Frontend
from manylora.sources.fingerprint import base_fingerprint, fingerprint_files
from manylora.sources.layout import TOKENIZER_FILES

_COVERED = frozenset({"model", "revision", "dtype", "task", "original_model", "ignore_rescaling"})
"""Settings whose effect is recorded, in place of their values."""
_WITHOUT_EFFECT = frozenset(
    {
        "adapter_memory",
        "adapter_source",
        "allowed_local_media_path",
        "allowed_media_domains",
        "data_parallel_size",
        "device",
        "disable_log_stats",
        "disk_cache_size",
        "download_dir",
        "enable_log_requests",
        "enable_prefix_caching",
        "enforce_eager",
        "gpu_memory_utilization",
        "hang_timeout",
        "hf_token",
        "host_adapter_memory",
        "image_fetch_timeout",
        "keep_adapter_files",
        "kv_cache_memory_bytes",
        "language_model_only",
        "limit_mm_per_prompt",
        "max_adapter_bytes",
        "max_image_bytes",
        "max_image_pixels",
        "max_image_tokens",
        "max_logprobs",
        "max_model_len",
        "max_num_batched_tokens",
        "max_num_seqs",
        "max_pending_pixels",
        "mm_processor_cache_gb",
        "model_impl",
        "otlp_traces_endpoint",
        "ray_address",
        "served_model_name",
        "speculative_config",
        "tensor_parallel_size",
    }
)
"""Settings that change at most the rounding, or which requests are accepted.

Any setting that is not listed counts.
"""
_TEXT_FILES = (
    *TOKENIZER_FILES,
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)
_PATH_SETTINGS = ("tokenizer", "chat_template", "generation_config")


def describe_engine(engine: Frontend) -> dict[str, Any]:
    """Describe the base and the settings that decide its answers, as plain JSON.

    Settings at their defaults are left out, so that a new one does not void older files.
    """
    args = engine.args
    description: dict[str, Any] = {
        "base": base_fingerprint(engine.folder, weights=args.load_format != "dummy"),
        "dtype": engine.info.dtype,
    }
    rescaling = engine.config.rescaling
    if rescaling and rescaling.scales:
        description["rescaling"] = "folded"
    elif rescaling:
        description["rescaling"] = "refused"
    for setting in fields(args):
        value = getattr(args, setting.name)
        if setting.name in _COVERED or setting.name in _WITHOUT_EFFECT:
            continue
        if value in (setting.default, {}):
            continue
        if setting.name in _PATH_SETTINGS:
            value = _content(value)
        description[setting.name] = value
    return json.loads(json.dumps(description, default=str))


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Say in words how two descriptions differ. The text is empty if they are equal."""
    found = []
    for name in sorted(before.keys() | now.keys()):
        if before.get(name) == now.get(name):
            continue
        if name == "base":
            found.append("the base model's files have changed")
        else:
            found.append(f"{name} was {_shown(before, name)} and is now {_shown(now, name)}")
    return "; ".join(found)


def _shown(description: Mapping[str, Any], name: str) -> str:
    return f"{json.dumps(description[name]):.100}" if name in description else "not set"


def _content(setting: str) -> str:
    """Describe a file or folder by its contents, which may change under one name."""
    path = Path(os.path.expanduser(setting))
    if os.path.isfile(path):
        return f"a file with the hash {fingerprint_files(path.parent, [path.name])[:16]}"
    if os.path.isdir(path):
        names = [name for name in _TEXT_FILES if (path / name).is_file()]
        return f"a folder with the hash {fingerprint_files(path, names)[:16]}"
    return setting
