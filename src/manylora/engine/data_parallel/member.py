"""The coordinator's handle on one replica: its commands, its events and the files it needs."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import ray
from ray.exceptions import RayError, RayTaskError

from manylora.config.engine import EngineConfig
from manylora.engine.data_parallel.files import base_files, fingerprint
from manylora.errors import Detail, EngineDeadError, ErrorText, Place, SourceError
from manylora.protocol import (
    AdapterRef,
    Command,
    DropAdapter,
    ModelInfo,
    Progress,
    Reply,
    TierChanged,
)
from manylora.sources import read_adapter

logger = logging.getLogger(__name__)

_PIECE_BYTES = 16 * 2**20
_SILENCE_SECONDS = 120
_STOP_SECONDS = 2
_TOKENIZERS = "tokenizers"


class Needs(NamedTuple):
    """The files that a request names: its adapter's, and the tokenizer of its grammar."""

    adapter: AdapterRef | None
    tokenizer: str | None


class MemberLost(EngineDeadError):
    """Raised by whatever waits for a replica that has died."""


class Member:
    info: ModelInfo

    def __init__(self, index: int, actor: Any) -> None:
        self.index = index
        self._actor = actor
        self._outbox: list[Command] = []
        self._sending: asyncio.Task[None] | None = None
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Reply | None]] = {}
        self._staged: dict[str, dict[str, asyncio.Task[str]]] = {}
        """The worker's paths for the front end's, by adapter digest, or under _TOKENIZERS."""
        self._transfers = asyncio.Semaphore(4)
        self._lost: MemberLost | None = None

    async def locate(self) -> None:
        host, pid, self._folder = await self._ask("locate")
        self.place = f"process {pid} on {host}"

    async def start(
        self, config: EngineConfig, base: Path, sources: Mapping[str, bytes], neighbours: int
    ) -> None:
        self._max_bytes = config.max_adapter_bytes
        config = replace(
            config, model=await self._mirror(base, base_files(base, config.load_format != "dummy"))
        )
        await self._copy("code", sources)
        (result,) = await self._ask(
            "start", cloudpickle.dumps(config), neighbours, logger.getEffectiveLevel()
        )
        if isinstance(result, BaseException):
            raise result
        self.info = result

    async def stop(self) -> None:
        self._lose("it was stopped")
        with contextlib.suppress(RayError, TimeoutError):
            await asyncio.wait_for(self._actor.stop.remote(), _STOP_SECONDS)
        ray.kill(self._actor)

    async def events(self) -> AsyncIterator[Progress | TierChanged]:
        """Yield the replica's events, until it is lost and this raises MemberLost."""
        while True:
            try:
                news = await asyncio.wait_for(self._ask("poll"), _SILENCE_SECONDS)
            except TimeoutError:
                raise self._lose(f"it has not responded for {_SILENCE_SECONDS} s") from None
            for event in news:
                if isinstance(event, BaseException):
                    raise self._lose(
                        str(event) if isinstance(event, EngineDeadError) else repr(event)
                    )
                if isinstance(event, logging.LogRecord):
                    event.msg = f"Replica {self.index}: {event.msg}"
                    logging.getLogger(event.name).handle(event)
                elif not isinstance(event, Reply):
                    yield event
                else:
                    reply = self._calls.pop(event.call, None)
                    if reply and not reply.done():
                        reply.set_result(event)

    def send(self, command: Command) -> None:
        self._outbox.append(command)
        if not self._sending or self._sending.done():
            self._sending = asyncio.create_task(self._flush())

    async def call(self, command: Callable[..., Command], *arguments: Any) -> Any:
        """Send a command that has a call number, and return the value of its reply."""
        if self._lost:
            raise self._lose("")
        number = next(self._numbers)
        waiting = asyncio.get_running_loop().create_future()
        self._calls[number] = waiting
        self.send(command(number, *arguments))
        reply = await waiting
        if reply is None:
            raise self._lose("")
        if reply.error:
            raise reply.error
        return reply.value

    async def stage(self, ref: AdapterRef) -> AdapterRef:
        """Return the same adapter, at a path that the worker can read."""

        async def folder(each: AdapterRef) -> AdapterRef:
            """A mix has copies of its own, since its parts may be dropped before it is."""
            return replace(
                each, path=await self._once(ref.digest, each.path, lambda: self._stage(each))
            )

        if ref.parts:
            return replace(
                ref, parts=tuple([(await folder(part), weight) for part, weight in ref.parts])
            )
        return await folder(ref)

    async def stage_all(self, needs: Needs) -> Needs:
        async def mirror(folder: str) -> str:
            return await self._once(
                _TOKENIZERS, folder, lambda: self._mirror(Path(folder), ["tokenizer.json"])
            )

        ref, tokenizer = needs
        return Needs(ref and await self.stage(ref), tokenizer and await mirror(tokenizer))

    def drop(self, digest: str) -> None:
        def discard(staging: asyncio.Task[str]) -> None:
            if (
                not staging.cancelled()
                and not staging.exception()
                and staging.result().startswith(self._folder)
            ):
                self._actor.discard.remote(Path(staging.result()).name)

        self.send(DropAdapter(digest))
        for staging in self._staged.pop(digest, {}).values():
            staging.add_done_callback(discard)

    async def _once(
        self, kind: str, path: str, stage: Callable[[], Coroutine[Any, Any, str]]
    ) -> str:
        paths = self._staged.setdefault(kind, {})
        if path not in paths:
            paths[path] = asyncio.create_task(stage())
        try:
            return await asyncio.shield(paths[path])
        except Exception:
            paths.pop(path, None)
            raise

    async def _mirror(self, folder: Path, names: list[str]) -> str:
        """Return a path at which the replica has these files, sending them if need be."""
        ours = await asyncio.to_thread(fingerprint, folder, names)
        theirs = await self._ask("fingerprint", folder, names)
        if ours and ours == theirs:
            return str(folder)
        logger.info("Replica %d cannot see %s; sending it through Ray.", self.index, folder)
        copy = f"copy-{next(self._numbers)}"
        try:
            for name in names:
                with open(folder / name, "rb") as file:
                    while piece := await asyncio.to_thread(file.read, _PIECE_BYTES):
                        await self._copy(copy, {name: piece})
        except OSError as error:
            raise SourceError(
                ErrorText(
                    "Cannot send ", Place(folder), f" to replica {self.index}", Detail(f": {error}")
                )
            ) from None
        return f"{self._folder}/{copy}"

    async def _stage(self, ref: AdapterRef) -> str:
        if await self._ask("sees", ref, self._max_bytes):
            return ref.path
        async with self._transfers:
            files = await asyncio.to_thread(read_adapter, ref, self._max_bytes)
            name = f"adapter-{next(self._numbers)}"
            await self._copy(name, files)
        logger.debug("Replica %d cannot see %s; sent it through Ray.", self.index, ref.path)
        return f"{self._folder}/{name}"

    async def _copy(self, folder: str, files: Mapping[str, bytes]) -> None:
        try:
            for name, data in files.items():
                for start in range(0, max(1, len(data)), _PIECE_BYTES):
                    await self._ask(
                        "append", f"{folder}/{name}", data[start : start + _PIECE_BYTES]
                    )
        except SourceError:
            self._actor.discard.remote(folder)
            raise

    async def _flush(self) -> None:
        """Send commands one call at a time, since Ray may reorder an async actor's calls."""
        with contextlib.suppress(MemberLost):
            while self._outbox:
                commands = self._outbox
                self._outbox = []
                await self._ask("send", commands)

    async def _ask(self, method: str, *arguments: Any) -> Any:
        if self._lost:
            raise self._lose("")
        try:
            return await getattr(self._actor, method).remote(*arguments)
        except RayTaskError as error:
            if isinstance(error.cause, OSError):
                raise SourceError(
                    ErrorText(
                        f"Replica {self.index} (",
                        Place(self.place),
                        ") cannot store the files sent to it",
                        Detail(f": {error.cause}"),
                        ". Free space in its TMPDIR, or put the files on storage that it shares.",
                    )
                ) from None
            raise self._lose(repr(error.cause)) from None
        except RayError as error:
            raise self._lose(str(error)) from None

    def _lose(self, cause: str) -> MemberLost:
        """Mark the replica as lost, and return an error with the first cause that was given."""
        self._lost = self._lost or MemberLost(
            ErrorText(f"Replica {self.index} was lost", Detail(f": {cause}"))
        )
        for reply in self._calls.values():
            if not reply.done():
                reply.set_result(None)
        return MemberLost(*self._lost.args)
