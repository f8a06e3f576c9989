"""The Hugging Face Hub. Files go to its usual cache, which transformers and PEFT share and we never
trim.
"""

import glob
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from http import HTTPStatus
from pathlib import Path
from posixpath import basename, join
from typing import Any, NamedTuple

from manylora.errors import (
    Detail,
    ErrorText,
    ManyloraError,
    NotFoundError,
    Place,
    SourceError,
    UnavailableError,
)
from manylora.signals.progress import ProgressLog
from manylora.sources.layout import ADAPTER_CONFIG, IMAGE_FILES, TOKENIZER_FILES
from manylora.sources.tree import Listing, LocalTree, is_plain

logger = logging.getLogger(__name__)

_SPEC = re.compile(r"(?:hf://)?(\w[\w.-]*(?:/\w[\w.-]*)?)(?:/([^@]+?))?/?(?:@(.+))?", re.ASCII)
_LISTING_SECONDS = 30
_RANGE_RETRIES = 2
_LISTED_IN_FULL = 1000
"""A repository's summary may stop at about this many files."""
_LISTINGS = "trees", "manylora-v1"
"""Folders of a repository's cache whose COMMIT.json lists its files: huggingface_hub's, and that of
manylora 0.1.
"""


class HubSpec(NamedTuple):
    repo: str
    subfolder: str
    revision: str | None

    @classmethod
    def parse(cls, text: str) -> "HubSpec | None":
        match = _SPEC.fullmatch(text)
        if match is None or not all(is_plain(part) for part in match.groups() if part):
            return None
        return cls(match[1], match[2] or "", match[3])

    @property
    def names_a_commit(self) -> bool:
        return bool(re.fullmatch("[0-9a-f]{40}", self.revision or ""))

    def __str__(self) -> str:
        path = join(self.repo, self.subfolder).rstrip("/")
        return f"{path}@{self.revision}" if self.revision else path


def unfetched_image_files(folder: Path) -> list[str]:
    """The image files that an adapter in the Hub's cache has on the Hub, but not in its folder."""
    for snapshot in (folder, *folder.parents):
        if snapshot.parent.name == "snapshots":
            recorded = _recorded_files(snapshot.parent.parent, snapshot.name)
            below = folder.relative_to(snapshot)
            listed = [name for name in IMAGE_FILES if (below / name).as_posix() in recorded]
            return [name for name in listed if not (folder / name).is_file()]
    return []


def _recorded_files(storage: Path, commit: str) -> Sequence[str]:
    """Every file of the commit, cached or not. Empty if nothing noted them."""
    for folder in _LISTINGS:
        with suppress(OSError, ValueError, LookupError, TypeError):
            return tuple(json.loads((storage / folder / f"{commit}.json").read_bytes())["files"])
    return ()


def _bytes_in(folder: Path) -> int:
    total = 0
    for file in folder.glob("*"):
        with suppress(OSError):  # a download is renamed as it ends
            total += file.stat().st_size
    return total


class HubTree:
    """One commit of a repository; or, when the Hub is out of reach, as much of it as the cache
    holds.

    With `fresh`, the caller wants the branch as it is now, for which the cache cannot stand in.
    """

    def __init__(self, spec: HubSpec, token: str | bool | None, fresh: bool = False) -> None:
        from huggingface_hub import HfApi, RepoFile, constants

        self._spec = spec
        self._token = token
        self._storage = Path(constants.HF_HUB_CACHE, "models--" + spec.repo.replace("/", "--"))
        try:
            api = HfApi(token=token)
            info = api.model_info(
                spec.repo, revision=spec.revision, files_metadata=True, timeout=_LISTING_SECONDS
            )
            sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
            if len(sizes) >= _LISTED_IN_FULL:
                entries = api.list_repo_tree(spec.repo, recursive=True, revision=info.sha)
                sizes = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
        except (
            Exception
        ) as error:  # The HTTP library, and so the type of its errors, differs between releases.
            self._online = False
            self._commit = self._fall_back(error, fresh)
            self._snapshot = snapshot = self._storage / "snapshots" / self._commit
            self._sizes = {
                file.relative_to(snapshot).as_posix(): 0
                for file in snapshot.rglob("*")
                if file.is_file()
            }
            recorded = _recorded_files(self._storage, self._commit)
            # A download of a whole repository brings .gitattributes, which every one has.
            self._knows_all_files = bool(recorded) or ".gitattributes" in self._sizes
            # What an adapter lacks must be missed, not passed over. A base runs on what
            # transformers fetched.
            adapters = tuple(
                path.removesuffix(ADAPTER_CONFIG)
                for path in recorded
                if basename(path) == ADAPTER_CONFIG
            )
            # Its text needs no image files, and `unfetched_image_files` keeps images from it.
            needed = (path for path in recorded if basename(path) not in IMAGE_FILES)
            self._sizes |= {path: 0 for path in needed if path.startswith(adapters)}
        else:
            self._online = self._knows_all_files = True
            self._commit = str(info.sha)
            self._snapshot = self._storage / "snapshots" / self._commit
            self._sizes = sizes
        self._files: dict[str, set[str]] = defaultdict(set)
        self._folders: dict[str, set[str]] = defaultdict(set)
        for path in filter(is_plain, self._sizes):
            parts = path.split("/")
            self._files["/".join(parts[:-1])].add(parts[-1])
            for depth, part in enumerate(parts[:-1]):
                self._folders["/".join(parts[:depth])].add(part)
        if not any(self.list("")):
            raise NotFoundError(
                ErrorText(Place(self), " has no files. Check the subfolder and the revision.")
            )

    def __str__(self) -> str:
        if self._online:
            return str(self._spec)
        return f"{self._spec} (the cached part, as the Hub is out of reach)"

    def address(self, folder: str) -> str:
        """Return a spec that will always mean this folder of this commit."""
        return f"hf://{HubSpec(self._spec.repo, self._full(folder), self._commit)}"

    def list(self, folder: str) -> Listing:
        path = self._full(folder)
        return Listing(frozenset(self._files.get(path, ())), sorted(self._folders.get(path, ())))

    def read(self, path: str) -> bytes:
        self._download([path])
        return (self._snapshot / self._full(path)).read_bytes()

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        if not (self._snapshot / self._full(path)).is_file():
            data = self._request_range(path, start, stop) if self._online else None
            if data is not None:
                return data
            self._download([path])  # from a mirror that sends only whole files
        return LocalTree(self._snapshot).read_range(self._full(path), start, stop)

    def _request_range(self, path: str, start: int, stop: int) -> bytes | None:
        from huggingface_hub import hf_hub_url, utils

        url = hf_hub_url(self._spec.repo, self._full(path), revision=self._commit)
        headers = utils.build_hf_headers(token=self._token) | {"Range": f"bytes={start}-{stop - 1}"}
        options: dict[str, Any] = {
            "headers": headers,
            "timeout": _LISTING_SECONDS,
            "follow_redirects": True,
        }
        try:
            with utils.http_stream_backoff(
                "GET", url, max_retries=_RANGE_RETRIES, **options
            ) as response:
                utils.hf_raise_for_status(response)
                if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                    return None
                return response.read()
        except Exception as error:
            raise self._explain(error) from error

    def size(self, path: str) -> int:
        return self._sizes[self._full(path)]

    def fetch(self, folder: str, names: Sequence[str]) -> Path:
        local = self._snapshot / self._full(folder)
        if not self._knows_all_files and ADAPTER_CONFIG in names:
            if folder:
                raise SourceError(
                    ErrorText(
                        Place(self),
                        f" has an adapter in {folder}, but its repository may have others. Run "
                        "`manylora pull` on it while online, or give the folder ",
                        Place(local),
                        " to serve that as it is.",
                    )
                )
            if not self._knows_tokenizer(names):
                raise SourceError(
                    ErrorText(
                        Place(self),
                        " has only the files that PEFT downloads, and its repository may also "
                        "have a tokenizer or a chat template. Run `manylora pull` on it while "
                        "online, or, if it has none, give the folder ",
                        Place(local),
                        " to serve that as it is.",
                    )
                )
        paths = [join(folder, name) for name in names]
        with self._progress_of(paths):
            self._download(paths)
        # Only now may the library point the branch at this commit: offline, the last whole download
        # must be found.
        if self._online and self._cached_commit() != self._commit:
            self._ask_library(paths, self._spec.revision)
        return local

    def _knows_tokenizer(self, names: Sequence[str]) -> bool:
        """Whether transformers has fetched the tokenizer and its template, or has noted that there
        is none.
        """
        absent = self._storage / ".no_exist" / self._commit / self._full("tokenizer_config.json")
        return any(name in TOKENIZER_FILES for name in names) or absent.exists()

    def _full(self, path: str) -> str:
        return join(self._spec.subfolder, path).rstrip("/")

    def _missing(self, paths: Sequence[str]) -> Sequence[str]:
        return [path for path in paths if not (self._snapshot / self._full(path)).is_file()]

    def _progress_of(self, paths: Sequence[str]) -> AbstractContextManager[object]:
        """Log a download, unless the library draws its own bars."""
        from huggingface_hub.utils import are_progress_bars_disabled

        missing = self._missing(paths)
        if not missing or not self._online or not are_progress_bars_disabled():
            return nullcontext()
        size = sum(map(self.size, missing))
        blobs = self._storage / "blobs"
        before = _bytes_in(blobs)
        task = f"Downloading {self._spec}"
        return ProgressLog(task, size, in_bytes=True, measure=lambda: _bytes_in(blobs) - before)

    def _download(self, paths: Sequence[str]) -> None:
        missing = self._missing(paths)
        if self._online and (missing or not _recorded_files(self._storage, self._commit)):
            self._ask_library(paths, self._commit)
        elif missing:
            raise SourceError(
                ErrorText(
                    Place(self), f" lacks {missing[0]}. Run `manylora pull` on it while online."
                )
            )

    def _ask_library(self, paths: Sequence[str], revision: str | None) -> None:
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(self._full(path)) for path in paths]
        try:
            snapshot_download(
                self._spec.repo, revision=revision, allow_patterns=patterns, token=self._token
            )
        except Exception as error:
            raise self._explain(error) from error

    def _cached_commit(self) -> str | None:
        ref = self._storage / "refs" / (self._spec.revision or "main")
        return ref.read_text().strip() if os.path.isfile(ref) else self._spec.revision

    def _fall_back(self, error: Exception, fresh: bool) -> str:
        from huggingface_hub import errors

        commit = self._cached_commit()
        cached = commit and os.path.isdir(self._storage / "snapshots" / commit)
        if not commit or not cached:
            raise self._explain(error) from error
        if not isinstance(error, errors.OfflineModeIsEnabled):
            # A commit means the same files for good, even once its history has been squashed.
            needs_hub = fresh or isinstance(error, errors.RevisionNotFoundError)
            if needs_hub and commit != self._spec.revision:
                raise self._explain(error) from error
            logger.warning(
                "Using the cached copy of %s, as the Hub did not answer for it: %s",
                self._spec,
                error,
            )
        return commit

    def _explain(self, error: Exception) -> ManyloraError:
        from huggingface_hub import errors

        repo = self._spec.repo
        neither = ErrorText("There is no folder ", Place(repr(str(self._spec))), ", and")
        if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(
            error.__cause__, Exception
        ):
            error = error.__cause__
        match error:
            case errors.GatedRepoError():
                return SourceError(
                    ErrorText(
                        Place(repo), " is gated. Accept its terms on the Hub, and set HF_TOKEN."
                    )
                )
            case errors.RevisionNotFoundError():
                return NotFoundError(
                    ErrorText(
                        Place(repo),
                        f" has no revision {self._spec.revision!r}. Give a branch, tag or commit.",
                    )
                )
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                return NotFoundError(
                    ErrorText(
                        neither,
                        " no Hub repository ",
                        Place(repo),
                        ". Check the name; if private, set HF_TOKEN.",
                    )
                )
            case errors.OfflineModeIsEnabled():
                return NotFoundError(
                    ErrorText(
                        neither,
                        " the Hub's cache has no copy while HF_HUB_OFFLINE is set. Check the "
                        "name, or run `manylora pull` on it while online.",
                    )
                )
        cause = " ".join(str(error).split())
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status == 429:
            return UnavailableError(
                ErrorText(
                    "The Hub's rate limit keeps ",
                    Place(repo),
                    " from being fetched. Retry, or set HF_TOKEN.",
                )
            )
        if status is None or status >= 500:
            return UnavailableError(
                ErrorText(
                    Place(repo),
                    " cannot be fetched from the Hub just now. Retry",
                    Detail(f": {cause}"),
                )
            )
        return SourceError(
            ErrorText(
                neither,
                " the Hub refuses to give ",
                Place(repo),
                ". Check the name and HF_TOKEN",
                Detail(f": {cause}"),
            )
        )
