"""The flags that say where the registry is, which `manylora serve` and `manylora route` share."""

import argparse
import os
from dataclasses import dataclass, field
from typing import Self

from manylora.errors import ConfigError

NONE = "none"
_VARIABLE = "MANYLORA_REGISTRY"


@dataclass(frozen=True, kw_only=True)
class RegistrySettings:
    place: str | None = field(default=None, repr=False)
    """A folder, a PostgreSQL URL or "none". The default is a folder in the state directory."""
    files: str | None = None

    def __post_init__(self) -> None:
        for flag, value in ("--registry", self.place), ("--registry-files", self.files):
            if value is not None and not value.strip():
                raise ConfigError(f"{flag} is empty. Give it a value, or leave it out.")
        if self.place and "://" in self.place and not self.is_postgres:
            scheme = self.place.partition("://")[0]
            raise ConfigError(
                f"--registry cannot be a {scheme}:// address. Give a folder, a postgresql:// URL "
                "or none. Files may go to S3 with --registry-files."
            )
        if self.files and "://" in self.files and not self.files.startswith("s3://"):
            raise ConfigError("--registry-files must be a folder or s3://bucket/prefix.")
        if self.is_postgres and not self.files:
            raise ConfigError(
                "A registry in PostgreSQL needs --registry-files: s3://bucket/prefix, or a folder "
                "that every replica has."
            )
        if self.files and (self.place is None or self.is_none):
            raise ConfigError("--registry-files needs --registry, with a folder or a URL.")

    @property
    def is_none(self) -> bool:
        return self.place is not None and self.place.lower() == NONE

    @property
    def is_postgres(self) -> bool:
        scheme, separator, _ = (self.place or "").partition("://")
        return bool(separator) and scheme.partition("+")[0] in ("postgres", "postgresql")

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("registry")
        group.add_argument(
            "--registry",
            metavar="PLACE",
            help="where names, versions and usage are kept: a folder, a postgresql:// URL or none "
            f"(default: ${_VARIABLE}, or a folder under $XDG_STATE_HOME)",
        )
        group.add_argument(
            "--registry-files",
            metavar="PLACE",
            help="where uploaded adapters are kept: a folder or s3://bucket/prefix (default: in "
            "the registry's folder)",
        )

    @classmethod
    def from_flags(cls, args: argparse.Namespace) -> Self:
        place = args.registry
        if place is None:
            place = os.environ.get(_VARIABLE) or None
        return cls(place=place, files=args.registry_files)
