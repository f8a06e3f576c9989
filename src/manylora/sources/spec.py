"""What a user wrote for an adapter, parsed once."""

import enum
import os
from pathlib import Path
from typing import NamedTuple

from manylora.sources.hub import HubSpec
from manylora.sources.mix import MIX
from manylora.sources.s3 import is_s3
from manylora.sources.upload import UPLOAD


class SourceKind(enum.Enum):
    FOLDER = enum.auto()
    HUB = enum.auto()
    S3 = enum.auto()
    UPLOAD = enum.auto()
    MIX = enum.auto()


class Source(NamedTuple):
    kind: SourceKind
    text: str

    @property
    def is_remote(self) -> bool:
        return self.kind in (SourceKind.HUB, SourceKind.S3)

    @property
    def place(self) -> str | Path:
        """What to give `Fetcher`, which never takes a Path for a Hub id."""
        return self.text if self.is_remote else Path(self.text)


def parse_source(text: str, *, may_be_hub: bool) -> Source:
    """With `may_be_hub`, what is no folder may be a Hub id, and finding that out blocks."""
    if text.startswith(MIX):
        kind = SourceKind.MIX
    elif text == UPLOAD:
        kind = SourceKind.UPLOAD
    elif is_s3(text):
        kind = SourceKind.S3
    elif may_be_hub and HubSpec.parse(text) and not os.path.exists(os.path.expanduser(text)):
        kind = SourceKind.HUB
    else:
        kind = SourceKind.FOLDER
    return Source(kind, text)
