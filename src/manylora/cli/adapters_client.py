"""The calls that `manylora adapters` makes. Each failure is an error for the user to read."""

import contextlib
import ssl
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from manylora.errors import ConfigError, ManyloraError, RequestError, SourceError
from manylora.http.identity import ADAPTER_HEADER, parse_identity
from manylora.http.routes import LOAD_PATH, UNLOAD_PATH, UPLOAD_PREFIX
from manylora.sources.archive import Archive
from manylora.sources.layout import find_adapter
from manylora.sources.tree import LocalTree
from manylora.sources.upload import Upload

Progress = Callable[[Iterable[bytes], int], Iterator[bytes]]
"""Passes on the pieces of a transfer of this size."""

_CONNECT_SECONDS = 10
_SECONDS_OF_SILENCE = 900
"""A change is answered only when every replica has loaded it."""


class AdaptersClient:
    def __init__(self, url: str, key: str | None, ca_file: str | None, progress: Progress) -> None:
        self._url = _root_url(url)
        self._progress = progress
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ConfigError("The API key must be printable ASCII. Copy it again.")
        try:
            verify = ssl.create_default_context(cafile=ca_file) if ca_file else True
        except OSError as error:
            raise ConfigError(f"Cannot read --ca-certs {ca_file}: {error}.") from None
        self._http = httpx.Client(
            base_url=self._url,
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(_SECONDS_OF_SILENCE, connect=_CONNECT_SECONDS),
            verify=verify,
        )

    def close(self) -> None:
        self._http.close()

    def entries(self) -> list[dict[str, Any]]:
        return self._get("/v1/adapters")["data"]

    def record(self, name: str) -> dict[str, Any]:
        return self._get(_path_of(name))

    def changes(self, name: str) -> list[dict[str, Any]]:
        """The newest come first."""
        return self._get("/v1/audit", name=name)["data"]

    def alias(self, name: str, shares: Mapping[str, float], replace: bool) -> None:
        body = {"lora_name": name, "alias": shares, "load_inplace": replace}
        with self._call("POST", LOAD_PATH, json=body):
            pass

    def unload(self, name: str) -> None:
        with self._call("POST", UNLOAD_PATH, json={"lora_name": name}):
            pass

    def upload(self, name: str, folder: Path, pinned: bool | None) -> str:
        """Send the adapter that is in or below a folder, and return its digest."""
        if not folder.is_dir():
            raise SourceError(
                f"{folder} is not a folder. Give the name first, and then the folder."
            )
        with Archive(folder / find_adapter(LocalTree(folder))) as archive:
            options = {
                "content": self._progress(archive.pieces(), archive.size),
                "headers": {
                    "content-type": "application/x-tar",
                    "content-length": str(archive.size),
                },
                "params": {} if pinned is None else {"pinned": pinned},
            }
            with self._call("PUT", _path_of(name), **options) as response:
                return self._identity(response)[1]

    def download(self, model: str, folder: Path) -> tuple[str, str]:
        """Return the version's name and digest. The folder appears whole, or not at all."""
        try:
            if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
                raise ConfigError(f"{folder} is not empty. Give a new or an empty folder.")
            parent = folder.absolute().parent
            parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".pull-", dir=parent) as scratch:
                draft = Path(scratch, "adapter")
                identity = self._download_to(model, draft)
                draft.rename(folder.absolute())
        except OSError as error:
            raise SourceError(f"Cannot write to {folder}: {error.strerror}.") from None
        return identity

    def _download_to(self, model: str, draft: Path) -> tuple[str, str]:
        with self._call("GET", _path_of(model), params={"download": True}) as response:
            name, digest = self._identity(response)
            size = int(response.headers.get("content-length", 0))
            files = Upload(draft, size or 2**63)
            with contextlib.suppress(RequestError):  # it was cut off
                files.unpack(self._progress(response.iter_bytes(), size))
                if files.finish(name)[0].digest == digest:
                    return name, digest
        raise SourceError(f"The files of {name!r} did not arrive whole. Try again.")

    def _get(self, path: str, **query: str) -> Any:
        with self._call("GET", path, params=query) as response:
            response.read()
            try:
                return response.json()
            except ValueError:
                raise self._not_manylora(response) from None

    @contextlib.contextmanager
    def _call(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if response.status_code != 200:
                    response.read()
                    raise self._refusal(response)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise ManyloraError(
                f"Cannot reach {self._url}: {error}. Start the server, or give its --url."
            ) from None
        except httpx.HTTPError as error:
            raise ManyloraError(
                f"The call to {self._url} broke off ({error!r}). A change may have been made even "
                "so: see `manylora adapters versions`."
            ) from None

    def _refusal(self, response: httpx.Response) -> ManyloraError:
        if response.status_code == 401:
            return ManyloraError("The API key is missing or wrong. Give it in --api-key.")
        try:
            message = response.json()["error"]["message"]
        except (ValueError, LookupError, TypeError):
            return self._not_manylora(response)
        return ManyloraError(message.replace("Set load_inplace", "Add --replace"))

    def _identity(self, response: httpx.Response) -> tuple[str, str]:
        identity = parse_identity(response.headers.get(ADAPTER_HEADER, ""))
        if identity is None:
            raise self._not_manylora(response)
        return identity

    def _not_manylora(self, response: httpx.Response) -> ManyloraError:
        return ManyloraError(
            f"{self._url} answers {response.status_code}, and not as manylora does. Check --url."
        )


def _root_url(text: str) -> str:
    """Take an address as it is given to an OpenAI client too, with /v1."""
    text = text.strip().rstrip("/").removesuffix("/v1")
    url = text if "://" in text else f"http://{text}"
    with contextlib.suppress(httpx.InvalidURL):
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host:
            return url
    raise ConfigError(f"--url is {text!r}; write it as http://HOST:PORT.")


def _path_of(name: str) -> str:
    if not name:
        raise ConfigError("The adapter's name is empty.")
    return UPLOAD_PREFIX + quote(name, safe="").replace(".", "%2E")  # ".." would be resolved
