"""Result files, and the description of the machine that goes into each."""

import json
import os
import platform
import re
import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from manylora.errors import ConfigError

FORMAT = 1
_PACKAGES = ("manylora", "torch", "triton", "transformers", "peft", "sentence-transformers", "vllm")

Record = dict[str, Any]


def new_record(kind: str, argv: Sequence[str]) -> Record:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "format": FORMAT,
        "kind": kind,
        "command": shlex.join(["manylora", "bench", *_without_secrets(argv)]),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions,
        "cpu": f"{_cpu_name()}, {cores} cores",
    }


def _without_secrets(argv: Sequence[str]) -> list[str]:
    """Result files get published."""
    return [
        "***"
        if previous == "--api-key"
        else re.sub(r"(?<=^--api-key=).*|(?<=://)[^/]*(?=@)", "***", word, flags=re.S)
        for previous, word in zip(["", *argv], argv, strict=False)
    ]


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next(
        (line.partition(":")[2].strip() for line in lines if line.startswith("model name")),
        platform.machine(),
    )


def save(record: Record, path: Path) -> None:
    """Replace the file whole, so that a run that is cut off leaves valid JSON."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(record, indent=1) + "\n")
        draft.replace(path)
    except OSError as error:
        if draft.is_file():
            draft.unlink()
        raise ConfigError(
            f"{path} cannot be written ({error.strerror}). Name another file with --output."
        ) from None


def load(path: Path) -> Record:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(
            f"{path} cannot be read ({error}). Give a JSON file that `manylora bench` wrote."
        ) from None
    if not isinstance(record, dict) or record.get("kind") not in ("offline", "online", "traffic"):
        raise ConfigError(
            f"{path} does not hold results. Give a JSON file that `manylora bench` wrote."
        )
    if record.get("format") != FORMAT:
        raise ConfigError(
            f"{path} has format {record.get('format')!r}, not {FORMAT}. Use the version that "
            "wrote it."
        )
    return record
