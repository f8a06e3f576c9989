"""One OpenAI-compatible server: what it serves, and the timing of a streamed request."""

import contextlib
import json
import resource
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import numpy as np

from manylora.errors import ConfigError

_TOKEN_IDS = 10, 250
"""Within every vocabulary. Which tokens a prompt has does not change a dense model's speed."""
_TEXT = (
    "the of and to in is it that for on as with was at by an be this from or had not but all one"
)
_WORDS = _TEXT.split()
_FAILURES = (
    aiohttp.ClientError,
    aiohttp.http.HttpProcessingError,
    TimeoutError,
    ValueError,
    LookupError,
)


@dataclass
class Timing:
    model: str
    arrival: float
    """When it was due. Latencies count from here, so a client that falls behind hides nothing."""
    sent: float
    first: float = 0.0
    last: float = 0.0
    tokens: int = 0
    error: str | None = None
    choices: int = 1
    token_ids: list[int] = field(default_factory=list)
    longest_gap: float = 0.0

    def note(self, token_ids: list[int] | None) -> None:
        """A chunk has come. If it does not name its tokens, it counts as one."""
        now = time.perf_counter()
        self.longest_gap = max(self.longest_gap, now - (self.last or now))
        self.first = self.first or now
        self.last = now
        self.tokens += 1 if token_ids is None else len(token_ids)
        self.token_ids += token_ids or ()


def allow_many_sockets() -> None:
    """A burst has a socket for each request."""
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )


def api_root(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(
            f"{url!r} is not a server's URL; write one such as http://localhost:8000."
        )
    root = url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return root if root.endswith("/v1") else f"{root}/v1"


class Client:
    def __init__(
        self, http: aiohttp.ClientSession, url: str, chat: bool, extra_body: Mapping[str, Any]
    ) -> None:
        self._http = http
        self._root = api_root(url)
        self._chat = chat
        self._extra_body = extra_body
        # Unseeded, or a second run would find its prompts in the prefix cache.
        self._rng = np.random.default_rng()

    async def models(self) -> list[dict[str, Any]]:
        try:
            return await self._entries("models")
        except _FAILURES as error:
            raise ConfigError(
                f"{self._root}/models cannot be listed: {_describe(error)}. Check the URL and "
                "--api-key."
            ) from None

    async def ranks(self) -> dict[str, int]:
        """Of the adapters that a manylora server has read. Other servers do not tell."""
        try:
            return {
                entry["id"]: entry["rank"]
                for entry in await self._entries("adapters")
                if entry.get("rank")
            }
        except _FAILURES:
            return {}

    async def version(self) -> str | None:
        try:
            answer = await self._get(f"{self._root.removesuffix('/v1')}/version")
        except _FAILURES:
            return None
        return answer.get("manylora_version") or answer.get("version")

    async def _get(self, url: str) -> dict[str, Any]:
        async with self._http.get(url, allow_redirects=False) as response:
            await _check(response)
            return _object(await response.read())

    async def _entries(self, route: str) -> list[dict[str, Any]]:
        entries = (await self._get(f"{self._root}/{route}")).get("data")
        if not isinstance(entries, list) or not all(
            isinstance(entry, dict) and "id" in entry for entry in entries
        ):
            raise ValueError("the answer is not a list of models")
        return entries

    def body(self, model: str, prompt_tokens: int, output_tokens: int) -> bytes:
        if self._chat:
            text = " ".join(self._rng.choice(_WORDS, prompt_tokens))
            prompt: dict[str, Any] = {"messages": [{"role": "user", "content": text}]}
        else:
            prompt = {"prompt": self._rng.integers(*_TOKEN_IDS, prompt_tokens).tolist()}
        fields = {
            "model": model,
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            **prompt,
        }
        fields |= {"stream": True, "stream_options": {"include_usage": True}, **self._extra_body}
        return json.dumps(
            {name: value for name, value in fields.items() if value is not None}
        ).encode()

    async def stream(self, model: str, body: bytes, arrival: float, key: str = "") -> Timing:
        timing = Timing(model, arrival, time.perf_counter())
        url = f"{self._root}/{'chat/' * self._chat}completions"
        headers = {"content-type": "application/json"}
        if key:
            headers["authorization"] = f"Bearer {key}"
        try:
            async with self._http.post(
                url, data=body, headers=headers, allow_redirects=False
            ) as response:
                await _check(response)
                await _read_events(response, timing)
        except _FAILURES as error:
            timing.error = _describe(error)
        return timing


async def _lines(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Those that are not empty. aiohttp's own reader is slower, and refuses a line that echoes a
    long prompt.
    """
    rest = b""
    async for chunk in response.content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in filter(None, lines):
            yield line
    yield rest


async def _read_events(response: aiohttp.ClientResponse, timing: Timing) -> None:
    counted = None
    finished = False
    async for line in _lines(response):
        data = line.removeprefix(b"data:").strip()
        if not line.startswith(b"data:") or data == b"[DONE]":
            continue
        event = _object(data)
        if event.get("error"):
            raise ValueError(f"the stream ended with {event['error']}")
        counted = (event.get("usage") or {}).get("completion_tokens", counted)
        for choice in event.get("choices") or ():
            finished |= bool(choice.get("finish_reason"))
            delta = choice.get("delta") or {}
            if "role" in delta and not delta.get("content") and not finished:
                continue  # a chat's opening chunk may come before any token
            timing.note(choice.get("token_ids"))
    if not finished:
        raise ValueError("the stream ended without a finish reason")
    timing.tokens = counted or timing.tokens


def _object(data: bytes) -> dict[str, Any]:
    value = json.loads(data.decode())
    if not isinstance(value, dict):
        raise ValueError("the answer is not a JSON object")
    return value


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise ValueError(
            f"HTTP {response.status}: {(await response.content.read(300)).decode(errors='replace')}"
        )


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer within --timeout"
    return str(error) or type(error).__name__
