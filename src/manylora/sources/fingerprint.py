"""Tells copies of a model from other models, without reading their weights whole."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from manylora.sources.layout import MODEL_CARD, model_files
from manylora.sources.tree import LocalTree, unreadable

_SAMPLE_BYTES = 1024
_MAX_HEADER_BYTES = 100 * 2**20


def base_fingerprint(folder: Path, weights: bool = True) -> str:
    """Hash the files that affect the output. Users' files store it, so it must not change."""
    names = [name for name in model_files(LocalTree(folder), weights) if name != MODEL_CARD]
    return fingerprint_files(folder, names)


def fingerprint_files(folder: Path, names: Sequence[str]) -> str:
    digest = hashlib.sha256()
    try:
        for name in sorted(names):
            with open(folder / name, "rb") as file:
                samples = _sample_tensors(file) if name.endswith(".safetensors") else None
                file.seek(0)
                own = hashlib.sha256(samples) if samples else hashlib.file_digest(file, "sha256")
            digest.update(f"{own.hexdigest()}  {name}\n".encode())
    except OSError as error:
        raise unreadable(error) from error
    return digest.hexdigest()


def _sample_tensors(file: BinaryIO) -> bytes | None:
    """The header and the middle of every tensor, since training may have changed only a few.

    None if damaged.
    """
    size = int.from_bytes(file.read(8), "little")
    if size > _MAX_HEADER_BYTES:
        return None
    header = file.read(size)
    samples = [header]
    try:
        for name, entry in json.loads(header).items():
            if name != "__metadata__":
                start, stop = entry["data_offsets"]
                offset = max(start, (start + stop - _SAMPLE_BYTES) // 2)
                samples.append(
                    os.pread(file.fileno(), min(_SAMPLE_BYTES, stop - offset), 8 + size + offset)
                )
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return None
    return b"".join(samples)
