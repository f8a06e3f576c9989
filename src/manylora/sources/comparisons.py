"""What comparing a base with its original showed, kept on disk so that it is done once."""

import logging
import uuid
from dataclasses import dataclass
from pathlib import Path

import msgspec

from manylora.config.engine import Scales

logger = logging.getLogger(__name__)

_FOLDER = "rescalings-v1"
"""In the disk cache's root, but outside its budget: no download may evict these."""


@dataclass(frozen=True, kw_only=True)
class Comparison:
    original: str
    is_rescaled: bool
    scales: Scales | None = None
    mismatch: str = ""
    """Why that model is not the original, in which case there are no scales."""


def read_comparison(root: Path, fingerprint: str) -> Comparison | None:
    """The comparison that was kept for a base. None if there is none, or if it is damaged."""
    try:
        return msgspec.msgpack.decode(_path(root, fingerprint).read_bytes(), type=Comparison)
    except (OSError, msgspec.DecodeError):
        return None


def keep_comparison(root: Path, fingerprint: str, comparison: Comparison) -> None:
    path = _path(root, fingerprint)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgspec.msgpack.encode(comparison))
        draft.replace(path)
    except OSError as error:
        logger.warning(
            "Cannot write %s (%s), so the next start reads the original again.",
            path,
            error.strerror,
        )


def _path(root: Path, fingerprint: str) -> Path:
    return root / _FOLDER / f"{fingerprint}.msgpack"
