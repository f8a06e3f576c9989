"""What the registry holds, as plain data.

There may be 100,000 names, so these are structs that the garbage collector does not track.
"""

import re
from collections.abc import Iterator
from typing import Literal

import msgspec

Action = Literal["load", "upload", "mix", "alias", "rollback", "unload", "save", "unlist"]
Pointer = str | dict[str, float] | None
"""What a name points to: a digest, an alias's weights by target, or nothing."""

UNLOADED = "unloaded"
"""The origin of a name that a router has unloaded, and that must not come back from a replica."""

_VERSION_OF_NAME = re.compile(r"(.+)@([0-9a-fA-F]{12,64})", re.DOTALL)


def split_digest(model: str) -> tuple[str, str | None]:
    """Split NAME@DIGEST, whose digest may be cut to twelve digits. Any other text is a name."""
    match = _VERSION_OF_NAME.fullmatch(model)
    if match is None:
        return model, None
    return match[1], match[2].lower()


class MixPart(msgspec.Struct, frozen=True, gc=False):
    """One version in a mix, which is itself no mix."""

    name: str
    digest: str
    weight: float


class AliasTarget(msgspec.Struct, frozen=True, gc=False):
    name: str
    digest: str | None
    """Without a digest, the target follows its name."""
    weight: float

    @property
    def model(self) -> str:
        """The target as a request would spell it."""
        return f"{self.name}@{self.digest}" if self.digest else self.name


class VersionRecord(msgspec.Struct, frozen=True, gc=False):
    """One digest that a name has had."""

    digest: str
    source: str
    """The path as it was given, `upload:` or `mix:...`."""
    location: str = ""
    """Where its files were found, with links and branches resolved. Empty if they have no place."""
    stored: bool = False
    """Whether the registry has a copy of its files."""
    size: int = 0
    """The size of its files."""
    rank: int | None = None
    author: str = ""
    created_at: float = 0.0
    parts: tuple[MixPart, ...] = ()


class NameRecord(msgspec.Struct, frozen=True, gc=False):
    """A name, which points to one of its versions, or to an alias's targets, or to nothing.

    A name that points to nothing stays for as long as a mix or an alias needs one of its versions,
    or --lora-modules or a replica must be told that it was unloaded.
    """

    name: str
    digest: str | None = None
    targets: tuple[AliasTarget, ...] = ()
    pinned: bool = False
    origin: str = "runtime"
    """This is "startup" for as long as it is what --lora-modules made it."""
    module: str = ""
    """The entry of --lora-modules that was last applied to it."""
    author: str = ""
    updated_at: float = 0.0
    revision: int = 0
    versions: tuple[VersionRecord, ...] = ()
    """The oldest comes first."""

    @property
    def is_served(self) -> bool:
        return bool(self.digest or self.targets)

    @property
    def is_empty(self) -> bool:
        return not (self.is_served or self.versions or self.module or self.origin == UNLOADED)

    @property
    def current(self) -> VersionRecord | None:
        return self.version(self.digest) if self.digest else None

    @property
    def pointer(self) -> Pointer:
        if self.targets:
            return {target.model: target.weight for target in self.targets}
        return self.digest

    def version(self, prefix: str) -> VersionRecord | None:
        """Return the newest version whose digest begins so."""
        for version in reversed(self.versions):
            if version.digest.startswith(prefix):
                return version
        return None

    def references(self) -> Iterator[tuple[str, str]]:
        """Yield the name and digest of each version that its alias or its mixes need."""
        for target in self.targets:
            if target.digest:
                yield target.name, target.digest
        for version in self.versions:
            for part in version.parts:
                yield part.name, part.digest


class AuditEntry(msgspec.Struct, frozen=True, kw_only=True):
    """One change. Its revision is one more than that of the change before it."""

    revision: int
    time: float
    author: str
    action: Action
    name: str
    before: Pointer
    after: Pointer
