"""Tells whether an adapter's folder or prefix has changed, and how lately, without reading it."""

from posixpath import join
from typing import NamedTuple

from manylora.errors import AdapterError
from manylora.sources.layout import adapter_files, find_adapter
from manylora.sources.s3 import S3Tree
from manylora.sources.tree import LocalTree


class SaveState(NamedTuple):
    files: int
    """A number that changes when the adapter's files do."""
    weights: int | None
    """The same for its weights alone. None if there is no whole adapter."""
    written_at: float


def save_state(tree: LocalTree | S3Tree) -> SaveState:
    try:
        folder = find_adapter(tree)
        paths = [join(folder, name) for name in adapter_files(tree, folder)]
        is_whole = True
    except AdapterError:  # any file may then be the start of a save
        folder = ""
        paths = sorted(tree.list(folder).files)
        is_whole = False
    marks = [(path, *tree.mark(path)) for path in paths]
    times = [written_at for _, _, written_at in marks]
    if isinstance(tree, LocalTree):
        times.append(tree.listed_at(folder))
    weights = hash(marks[-1]) if is_whole else None
    return SaveState(hash(tuple(marks)), weights, max(times, default=0.0))
