"""Answers a ledger's lines through the server's own routes, adapter by adapter.

Each adapter is loaded once, and dropped when its lines are done.
"""

import asyncio
import json
import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

import httpx
from starlette.types import ASGIApp

from manylora.batch import lines
from manylora.batch.ledger import Ledger, PendingLine
from manylora.errors import ManyloraError, RequestError
from manylora.frontend.frontend import Frontend
from manylora.http.errors import error_body, response_for_bug, status_of
from manylora.http.guard import Guard
from manylora.http.identity import ADAPTER_HEADER
from manylora.http.settings import HttpSettings
from manylora.sources.mix import MIX, parse_mix
from manylora.tenancy.caller import OPERATOR

logger = logging.getLogger(__name__)

_MAX_STARTING = 4
"""Adapters that may be loading, or waiting to send their lines."""
_RETRY_SECONDS = (1, 4)
_TRANSIENT = (429, 503)


class LineResult(NamedTuple):
    status: int
    body: bytes
    identity: str = ""


class BatchRunner:
    """`modules` holds each name's path, and at most `window` lines are unfinished at once."""

    def __init__(
        self,
        engine: Frontend,
        app: ASGIApp,
        ledger: Ledger,
        modules: Mapping[str, str],
        window: int,
    ) -> None:
        self._engine = engine
        self._names = engine.catalog.view(OPERATOR)
        guarded = Guard(app, HttpSettings(max_pending_requests=window))
        self._transport = httpx.ASGITransport(guarded)  # calls a route without a socket
        self._ledger = ledger
        self._modules = modules
        self._window = asyncio.Semaphore(window)
        self._parts = {part for path in modules.values() for part in _parts_of(path)}
        self._part_loads = asyncio.Lock()
        self._sizes: dict[str, int | None] = {}
        """The bytes of each adapter in use. None while it loads."""
        self._largest = 0
        self._starting = 0
        self._changed = asyncio.Event()
        self.on_result: Callable[[], object] = lambda: None
        self.postponed = 0
        """Lines that a source's outage kept from running. The next run tries them again."""
        self.outage = ""

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for model in self._ledger.models():
                    while self._sizes and not self._has_room():
                        self._changed.clear()
                        await self._changed.wait()
                    self._sizes[model] = None
                    self._starting += 1
                    tasks.create_task(self._run_model(model))
        except ExceptionGroup as errors:
            first: Exception = errors
            while isinstance(first, ExceptionGroup):
                first = first.exceptions[0]
            raise first from None

    def _has_room(self) -> bool:
        """Whether one more adapter fits on the device, if it is like the largest so far."""
        if self._starting >= _MAX_STARTING:
            return False
        if not self._largest and None in self._sizes.values():
            return False  # no adapter's size is known yet
        in_use = sum(self._largest if size is None else size for size in self._sizes.values())
        return in_use + self._largest <= self._engine.info.adapter_memory

    async def _run_model(self, model: str) -> None:
        refusal = None
        size = 0
        try:
            size = await self._load(model)
        except ManyloraError as error:
            await self._engine.check_health()
            refusal = _refusal(error)
        self._sizes[model] = size
        self._largest = max(size, self._largest)
        self._changed.set()
        async with asyncio.TaskGroup() as tasks:
            for pending in self._ledger.pending(model):
                await self._window.acquire()
                tasks.create_task(self._run_line(pending, refusal))
            self._starting -= 1
            self._changed.set()
        if model in self._names and model not in self._parts:
            await self._names.unload(model)
        del self._sizes[model]
        self._changed.set()

    async def _load(self, model: str) -> int:
        if model in self._parts or self._modules.get(model, "").startswith(MIX):
            async with self._part_loads:
                await self._load_module(model, ())
        else:
            await self._load_module(model, ())
        with await self._engine.resolve(model, OPERATOR) as handle:
            return handle.adapter.nbytes if handle.adapter else 0

    async def _load_module(self, name: str, mixes: tuple[str, ...]) -> None:
        """A mix's parts come first. Other names are left to the adapter sources."""
        path = self._modules.get(name)
        if path is None or name in self._names:
            return
        if name in mixes:
            raise RequestError(f"The mix {name!r} is a part of itself.", "mix")
        for part in _parts_of(path):
            await self._load_module(part, (*mixes, name))
        await self._names.load(name, path)

    async def _run_line(self, pending: PendingLine, refusal: LineResult | None) -> None:
        try:
            line = lines.parse(pending.text)
            line.model()
            if pending.first != pending.number:
                raise RequestError(
                    f"Line {pending.first} has the same custom_id. Give each its own.", "custom_id"
                )
        except RequestError as error:
            result = _refusal(RequestError(f"Line {pending.number}: {error}", error.param))
            custom_id = lines.custom_id_of(pending.text)
        else:
            result = refusal or await self._ask(line)
            custom_id = line.custom_id
        if result.status in _TRANSIENT:
            self.postponed += 1
            self.outage = json.loads(result.body)["error"]["message"]
        else:
            self._ledger.record(pending.number, lines.result(custom_id, *result))
            self.on_result()
        self._window.release()

    async def _ask(self, line: lines.Line) -> LineResult:
        result = await self._post(line)
        for seconds in _RETRY_SECONDS:
            if result.status in _TRANSIENT:
                await self._engine.check_health()
                await asyncio.sleep(seconds)
                result = await self._post(line)
        return result

    async def _post(self, line: lines.Line) -> LineResult:
        request = httpx.Request(
            "POST",
            f"http://localhost{line.url}",
            content=bytes(line.body),
            headers={"content-type": "application/json"},
        )
        try:
            response = await self._transport.handle_async_request(request)
        except Exception as error:  # a bug in a route fails only its line
            logger.exception("A request to %s failed", line.url)
            return LineResult(500, bytes(response_for_bug(error).body))
        identity = response.headers.get(ADAPTER_HEADER, "")
        return LineResult(response.status_code, await response.aread(), identity)


def _parts_of(path: str) -> list[str]:
    """Return the names that a mix is made of. Any other adapter has none."""
    if not path.startswith(MIX):
        return []
    return [name for name, _ in parse_mix(path)]


def _refusal(error: ManyloraError) -> LineResult:
    status = status_of(error)
    body = error_body(status, str(error), getattr(error, "param", None))
    return LineResult(status, json.dumps(body).encode())
