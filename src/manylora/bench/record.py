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
_KINDS = ("offline", "online", "traffic", "probe")
_PACKAGES = ("manylora", "torch", "triton", "transformers", "peft", "sentence-transformers", "vllm")

Record = dict[str, Any]


class Recorder:
    """Keeps a run's record, and saves it at each change, so that a failure loses nothing."""

    def __init__(self, record: Record, path: Path) -> None:
        self.record = record
        self.path = path

    def update(self, **fields: Any) -> None:
        self.record.update(fields)
        save(self.record, self.path)

    def add(self, entry: Record, *lines: str, section: str = "results") -> None:
        """Append an entry to a section of the record, and print the lines that report it."""
        self.record.setdefault(section, []).append(entry)
        save(self.record, self.path)
        print(*lines, sep="\n", flush=True)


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
    """Result files get published, so hide the key, and any password in a URL."""
    words = []
    for previous, word in zip(["", *argv], argv, strict=False):
        if previous == "--api-key":
            words.append("***")
        elif word.startswith("--api-key="):
            words.append("--api-key=***")
        else:
            words.append(re.sub(r"(?<=://)[^/]*(?=@)", "***", word))
    return words


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    if info.exists():
        for line in info.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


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
    if not isinstance(record, dict) or record.get("kind") not in _KINDS:
        raise ConfigError(
            f"{path} does not hold results. Give a JSON file that `manylora bench` wrote."
        )
    if record.get("format") != FORMAT:
        raise ConfigError(
            f"{path} has format {record.get('format')!r}, not {FORMAT}. Use the version that "
            "wrote it."
        )
    return record
