"""The folders and S3 prefixes given with --adapter-source, and what counts as inside them."""

import os
from collections.abc import Iterable
from pathlib import Path

from manylora.errors import ConfigError, RequestError
from manylora.sources.layout import adapter_files
from manylora.sources.s3 import is_s3
from manylora.sources.tree import LocalTree, is_plain


class AdapterRoots:
    def __init__(self, sources: Iterable[str | os.PathLike[str]]) -> None:
        self._roots = [_root(os.fspath(source)) for source in sources]

    def __bool__(self) -> bool:
        return bool(self._roots)

    def candidates(self, name: str) -> list[str]:
        """Where an adapter of this name may be, in the order of the sources."""
        if not is_plain(name) or any(part.startswith(".") for part in name.split("/")):
            return []
        specs = [root + name for root in self._roots]
        return [spec for spec in specs if is_s3(spec) or (os.path.isdir(spec) and self._contains(spec))]

    def local_names(self) -> list[str]:
        folders = (name for root in self._roots if not is_s3(root) for name in LocalTree(Path(root)).list("").folders)
        return [name for name in folders if not name.startswith(".")]

    def check_spec(self, spec: str) -> None:
        """Refuse a place outside the sources, in words that do not tell whether it exists."""
        if not self._contains(spec):
            raise RequestError(
                f"{spec!r} is outside the adapter sources, to which loading is confined. "
                f"Give a path under {' or '.join(self._roots)}.",
                "lora_path",
            )

    def check_files(self, folder: Path) -> None:
        """Refuse an adapter any of whose files is a link out of the sources."""
        for name in adapter_files(LocalTree(folder), ""):
            if not self._contains(str(folder / name)):
                raise RequestError(
                    f"{name} in {folder} is a link that leaves the adapter sources. Copy the file there instead, "
                    "or add the link's target as another --adapter-source."
                )

    def _contains(self, spec: str) -> bool:
        if is_s3(spec):
            if not is_plain(spec.removeprefix("s3://").rstrip("/")):
                return False
        elif "\0" in spec:
            return False
        else:
            spec = os.path.realpath(os.path.expanduser(spec))
        # Resolved on each use, as a source may be a link that is repointed to publish a new set.
        roots = (root if is_s3(root) else os.path.join(os.path.realpath(root), "") for root in self._roots)
        return f"{spec}/".startswith(tuple(roots))


def _root(source: str) -> str:
    if is_s3(source):
        if not is_plain(source.removeprefix("s3://").rstrip("/")):
            raise ConfigError(f"The adapter source {source!r} is not a valid address; use s3://bucket/prefix.")
        return source.rstrip("/") + "/"
    path = os.path.expanduser(source)
    if not os.path.isdir(path):
        raise ConfigError(f"The adapter source {source!r} is not a folder. Create it, or give s3://bucket/prefix.")
    return os.path.join(os.path.abspath(path), "")
