"""Answers a ledger's lines, adapter by adapter, so that each is loaded once and dropped when its
lines are done.
"""

import asyncio
import json
import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

from starlette.types import ASGIApp, Message

from manylora.batch import lines
from manylora.batch.ledger import Ledger, Pending
from manylora.errors import ManyloraError, RequestError
from manylora.frontend.frontend import Frontend
from manylora.http.errors import error_body, status_of
from manylora.http.identity import ADAPTER_HEADER
from manylora.sources.mix import MIX, parse_mix

logger = logging.getLogger(__name__)

_LOADS = 4
"""Adapters that may be loading, or waiting to send their lines."""
_RETRY_SECONDS = (1, 4)
_TRANSIENT = (429, 503)


class Answer(NamedTuple):
    status: int
    body: bytes
    identity: str = ""


class Batch:
    """`modules` holds each name's path, and `window` is the most lines that are unfinished at once."""

    def __init__(
        self,
        engine: Frontend,
        app: ASGIApp,
        ledger: Ledger,
        modules: Mapping[str, str],
        window: int,
    ) -> None:
        self._engine, self._app, self._ledger, self._modules = engine, app, ledger, modules
        self._window = asyncio.Semaphore(window)
        self._parts = {
            part for path in modules.values() if path.startswith(MIX) for part, _ in parse_mix(path)
        }
        self._part_loads = asyncio.Lock()
        self._sizes: dict[str, int | None] = {}
        """The bytes of each adapter in use. None while it loads."""
        self._largest = 0
        self._starting = 0
        self._changed = asyncio.Event()
        self.on_result: Callable[[], object] = lambda: None
        self.postponed = 0
        """Lines that a source's outage kept from running.

        They have no result, and the next run tries them again.
        """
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
        sizes = [self._largest if size is None else size for size in self._sizes.values()]
        has_guess = self._largest or None not in self._sizes.values()
        return (
            bool(has_guess)
            and self._starting < _LOADS
            and sum(sizes) + self._largest <= self._engine.info.adapter_memory
        )

    async def _run_model(self, model: str) -> None:
        refusal, size = None, 0
        try:
            size = await self._load(model)
        except ManyloraError as error:
            await self._engine.check_health()
            refusal = _refusal(error)
        self._sizes[model], self._largest = size, max(size, self._largest)
        self._changed.set()
        async with asyncio.TaskGroup() as tasks:
            for pending in self._ledger.pending(model):
                await self._window.acquire()
                tasks.create_task(self._run_line(pending, refusal))
            self._starting -= 1
            self._changed.set()
        if model in self._engine.catalog and model not in self._parts:
            await self._engine.catalog.unload(model)
        del self._sizes[model]
        self._changed.set()

    async def _load(self, model: str) -> int:
        if model in self._parts or self._modules.get(model, "").startswith(MIX):
            async with self._part_loads:
                await self._load_module(model, ())
        else:
            await self._load_module(model, ())
        with await self._engine.resolve(model) as target:
            return target.adapter.nbytes if target.adapter else 0

    async def _load_module(self, name: str, mixes: tuple[str, ...]) -> None:
        """A mix's parts come first. Other names are left to the adapter sources."""
        if (path := self._modules.get(name)) is None or name in self._engine.catalog:
            return
        if name in mixes:
            raise RequestError(f"The mix {name!r} is a part of itself.", "mix")
        for part, _ in parse_mix(path) if path.startswith(MIX) else ():
            await self._load_module(part, (*mixes, name))
        await self._engine.catalog.load(name, path)

    async def _run_line(self, pending: Pending, refusal: Answer | None) -> None:
        try:
            line = lines.parse(pending.text)
            line.model()
            if pending.first != pending.number:
                raise RequestError(
                    f"Line {pending.first} has the same custom_id. Give each its own.", "custom_id"
                )
        except RequestError as error:
            answer = _refusal(RequestError(f"Line {pending.number}: {error}", error.param))
            custom_id = lines.custom_id_of(pending.text)
        else:
            answer, custom_id = refusal or await self._ask(line), line.custom_id
        if answer.status in _TRANSIENT:
            self.postponed += 1
            self.outage = json.loads(answer.body)["error"]["message"]
        else:
            self._ledger.record(pending.number, lines.result(custom_id, *answer))
            self.on_result()
        self._window.release()

    async def _ask(self, line: lines.Line) -> Answer:
        answer = await _post(self._app, line.url, bytes(line.body))
        for seconds in _RETRY_SECONDS:
            if answer.status in _TRANSIENT:
                await self._engine.check_health()
                await asyncio.sleep(seconds)
                answer = await _post(self._app, line.url, bytes(line.body))
        return answer


def _refusal(error: ManyloraError) -> Answer:
    status = status_of(error)
    return Answer(
        status, json.dumps(error_body(status, str(error), getattr(error, "param", None))).encode()
    )


async def _post(app: ASGIApp, path: str, body: bytes) -> Answer:
    """Call a route without a socket."""
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    headers = [(b"content-type", b"application/json")]
    scope = {
        "type": "http",
        "method": "POST",
        "path": path,
        "query_string": b"",
        "headers": headers,
    }
    try:
        await app(scope, incoming.get, send)
    except Exception:  # the app has answered 500, and raises so that a server may log it
        if not sent:
            raise
        logger.exception("A request to %s failed", path)
    head, *pieces = sent
    identity = dict(head["headers"]).get(ADAPTER_HEADER.encode(), b"").decode()
    return Answer(head["status"], b"".join(piece.get("body", b"") for piece in pieces), identity)
