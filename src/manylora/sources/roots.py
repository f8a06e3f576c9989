"""The folders and S3 prefixes given with --adapter-source, and what counts as inside them."""

import os
from collections.abc import Iterable
from pathlib import Path

from manylora.errors import ConfigError, ErrorText, ForbiddenError, Place, RequestError
from manylora.sources.layout import adapter_files
from manylora.sources.s3 import is_s3
from manylora.sources.tree import LocalTree, is_plain
from manylora.tenancy.caller import current_caller


class AdapterRoots:
    def __init__(self, sources: Iterable[str | os.PathLike[str]]) -> None:
        self._roots = [_root(os.fspath(source)) for source in sources]

    def __bool__(self) -> bool:
        """Whether they confine the caller's loads. A tenant is always confined."""
        return bool(self._roots or current_caller().rights)

    def candidates(self, name: str) -> list[str]:
        """Where an adapter of this name may be, in the order of the sources."""
        if not is_plain(name) or any(part.startswith(".") for part in name.split("/")):
            return []
        specs = [root + name for root in self._roots]
        return [
            spec for spec in specs if is_s3(spec) or (os.path.isdir(spec) and self._is_inside(spec))
        ]

    def local_names(self) -> list[str]:
        folders = (
            name
            for root in self._roots
            if not is_s3(root)
            for name in LocalTree(Path(root)).list("").folders
        )
        return [name for name in folders if not name.startswith(".")]

    def check_spec(self, spec: str) -> None:
        """Refuse a place outside the sources, in words that do not tell whether it exists."""
        if current_caller().rights and not self._is_callers(spec):
            raise ForbiddenError(
                "This key may not load from that path. Give the folder of one of its own "
                "adapters in an adapter source, or ask the server's operator."
            )
        if not self._is_inside(spec):
            raise RequestError(
                ErrorText(
                    Place(repr(spec)),
                    " is outside the adapter sources, to which loading is confined. Give a path "
                    "under ",
                    Place(" or ".join(self._roots)),
                    ".",
                ),
                "lora_path",
            )

    def check_files(self, folder: Path) -> None:
        """Refuse an adapter any of whose files is a link out of the sources."""
        for name in adapter_files(LocalTree(folder), ""):
            if not self._is_inside(str(folder / name)):
                raise RequestError(
                    ErrorText(
                        f"{name} in ",
                        Place(folder),
                        " is a link that leaves the adapter sources. Copy the file there "
                        "instead, or add the link's target as another --adapter-source.",
                    )
                )

    def _is_inside(self, spec: str) -> bool:
        return any(
            name_under(root, spec) is not None for root in (*self._roots, *_callers_folders())
        )

    def _is_callers(self, spec: str) -> bool:
        names = filter(None, [name_under(root, spec) for root in self._roots])
        in_own_folder = any(name_under(root, spec) is not None for root in _callers_folders())
        return in_own_folder or any(map(current_caller().sees, names))


def _callers_folders() -> tuple[str, ...]:
    rights = current_caller().rights
    return rights.load_from if rights else ()


def name_under(root: str, spec: str) -> str | None:
    """The path from a folder or prefix to a place inside it, or None for a place outside."""
    if is_s3(spec):
        if not is_plain(spec.removeprefix("s3://").rstrip("/")):
            return None
    elif "\0" in spec:
        return None
    else:
        spec = os.path.realpath(os.path.expanduser(spec))
    # Resolved on each use, as a source may be a link that is repointed to publish a new set.
    root = os.path.join(root if is_s3(root) else os.path.realpath(os.path.expanduser(root)), "")
    return f"{spec}/".removeprefix(root).rstrip("/") if f"{spec}/".startswith(root) else None


def _root(source: str) -> str:
    if is_s3(source):
        if not is_plain(source.removeprefix("s3://").rstrip("/")):
            raise ConfigError(
                f"The adapter source {source!r} is not a valid address; use s3://bucket/prefix."
            )
        return source.rstrip("/") + "/"
    path = os.path.expanduser(source)
    if not os.path.isdir(path):
        raise ConfigError(
            f"The adapter source {source!r} is not a folder. Create it, or give s3://bucket/prefix."
        )
    return os.path.join(os.path.abspath(path), "")
