"""The folders and S3 prefixes given with --adapter-source, and what counts as inside them."""

import contextlib
import itertools
import os
import posixpath
from collections.abc import Iterable, Sequence
from pathlib import Path

from manylora.errors import (
    ConfigError,
    ErrorText,
    ForbiddenError,
    ManyloraError,
    Place,
    RequestError,
)
from manylora.sources.layout import adapter_files, find_adapter
from manylora.sources.s3 import is_s3
from manylora.sources.tree import LocalTree, is_plain
from manylora.tenancy.caller import Caller

Links = Sequence[Sequence[str]]
"""For each link, its target's path from each source that has it."""


class AdapterRoots:
    """All methods but `confines` block."""

    def __init__(self, sources: Iterable[str | os.PathLike[str]]) -> None:
        self.roots = [_root(os.fspath(source)) for source in sources]

    def confines(self, caller: Caller) -> bool:
        """Whether the caller's loads by path must lie in them. A tenant's always must."""
        return bool(self.roots or caller.rights)

    def candidates(self, name: str) -> list[str]:
        """Where an adapter of this name may be, in the order of the sources."""
        if not is_source_name(name):
            return []
        specs = [root + name for root in self.roots]
        return [spec for spec in specs if is_s3(spec) or self._is_folder_inside(spec)]

    def check_spec(self, caller: Caller, spec: str) -> None:
        """Refuse a place that the caller may not load, without telling whether it exists."""
        is_in_own_folder = _is_in_own_folder(caller, spec)
        if caller.rights and not is_in_own_folder and not any(map(caller.sees, self._names(spec))):
            raise _not_callers()
        if not is_in_own_folder and not self._names(spec):
            raise RequestError(
                ErrorText(
                    Place(repr(spec)),
                    " is outside the adapter sources, to which loading is confined. Give a path "
                    "under ",
                    Place(" or ".join(self.roots)),
                    ".",
                ),
                "lora_path",
            )

    def check_files(self, caller: Caller, folder: Path) -> None:
        """Refuse an adapter with a file that is a link to where the caller may not load from."""
        for name in adapter_files(LocalTree(folder), ""):
            path = str(folder / name)
            if _is_in_own_folder(caller, path):
                continue
            if not self._names(path):
                raise RequestError(
                    ErrorText(
                        f"{name} in ",
                        Place(folder),
                        " is a link that leaves the adapter sources. Copy the file there "
                        "instead, or add the link's target as another --adapter-source.",
                    )
                )
            if not may_follow(caller, [self._names(path)]):
                raise _not_callers()

    def links(self, name: str, spec: str) -> Links:
        """Find where the links lead by which a name's folder, or a file in it, lies elsewhere."""
        if is_s3(spec):
            return ()
        paths = [spec]
        with contextlib.suppress(ManyloraError):  # loading it says what is wrong
            tree = LocalTree(Path(spec))
            folder = find_adapter(tree)
            paths += [os.path.join(spec, folder, file) for file in adapter_files(tree, folder)]
        found = []
        for names in filter(None, map(self._names, paths)):
            if not any(name in _with_parents(each) for each in names):
                found.append(names)
        return tuple(found)

    def _is_folder_inside(self, spec: str) -> bool:
        return os.path.isdir(spec) and bool(self._names(spec))

    def _names(self, spec: str) -> list[str]:
        """Return the path to a place from each source that it really lies in."""
        names = [name_under(root, spec) for root in self.roots]
        return [name for name in names if name is not None]


def is_source_name(name: str) -> bool:
    return is_plain(name) and not any(part.startswith(".") for part in name.split("/"))


def may_follow(caller: Caller, links: Links) -> bool:
    """Whether each of these links leads into an adapter that the caller sees."""
    for names in links:
        owners = [owner for name in names for owner in _with_parents(name)]
        if not any(map(caller.sees, owners)):
            return False
    return True


def _with_parents(path: str) -> list[str]:
    return list(itertools.accumulate(path.split("/"), posixpath.join))


def _is_in_own_folder(caller: Caller, spec: str) -> bool:
    folders = caller.rights.load_from if caller.rights else ()
    return any(name_under(folder, spec) is not None for folder in folders)


def _not_callers() -> ForbiddenError:
    return ForbiddenError(
        "This key may not load from that path. Give the folder of one of its own adapters in an "
        "adapter source, or ask the server's operator."
    )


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
