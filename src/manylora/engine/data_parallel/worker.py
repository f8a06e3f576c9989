"""The Ray actor: it holds one engine's process, and a folder for files that its node cannot see."""

import asyncio
import contextlib
import logging
import os
import pickle
import shutil
import socket
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from manylora.concurrency.processes import portable
from manylora.config.engine import EngineConfig
from manylora.engine.channel import ProcessChannel
from manylora.engine.data_parallel.files import fingerprint
from manylora.errors import ManyloraError
from manylora.protocol import AdapterRef, Command, ModelInfo
from manylora.sources import identify

POLL_SECONDS = 2


class ReplicaActor:
    def __init__(self, name: str, environment: Mapping[str, str]) -> None:
        os.environ.update(environment)
        # A successor on the same node has the same name, and so clears up after a worker that was
        # killed.
        self._folder = Path(tempfile.gettempdir(), name)
        shutil.rmtree(self._folder, ignore_errors=True)
        self._channel: ProcessChannel | None = None
        self._news: list[Any] = []
        self._has_news = asyncio.Event()

    async def locate(self) -> tuple[str, int, str]:
        return socket.gethostname(), os.getpid(), str(self._folder)

    async def fingerprint(self, folder: Path, names: list[str]) -> str | None:
        return await asyncio.to_thread(fingerprint, folder, names)

    async def sees(self, ref: AdapterRef, max_bytes: int) -> bool:
        """Whether the path holds the same adapter here."""
        try:
            return await asyncio.to_thread(identify, ref.name, ref.path, max_bytes) == ref
        except ManyloraError:
            return False

    async def append(self, name: str, data: bytes) -> None:
        def write() -> None:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(self._folder / name, "ab") as file:
                file.write(data)

        await asyncio.to_thread(write)

    async def discard(self, name: str) -> None:
        await asyncio.to_thread(shutil.rmtree, self._folder / name, ignore_errors=True)

    async def start(
        self, packed: bytes, neighbours: int, level: int
    ) -> tuple[ModelInfo | BaseException]:
        """Start the engine, as one of `neighbours` replicas on this node.

        The outcome is in a tuple, since Ray treats a bare exception as its own.
        """
        loop = asyncio.get_running_loop()

        def deliver(event: Any) -> None:
            loop.call_soon_threadsafe(
                self._note, portable(event) if isinstance(event, BaseException) else event
            )

        logger = logging.getLogger("manylora")
        logger.setLevel(level)
        logger.addHandler(_Relay(deliver))
        logger.propagate = False
        # Last, so that what is installed here comes first.
        sys.path.append(str(self._folder / "code"))
        try:
            self._channel = ProcessChannel(_share_memory(pickle.loads(packed), neighbours), deliver)
            return (await asyncio.to_thread(self._channel.wait_ready),)
        except Exception as error:
            return (portable(error),)

    async def send(self, commands: list[Command]) -> None:
        assert self._channel
        for command in commands:
            self._channel.send(command)

    async def poll(self) -> list[Any]:
        """Return events, log records and the engine's last error.

        It answers even with none, to show that it lives.
        """
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), POLL_SECONDS)
        self._has_news.clear()
        news = self._news
        self._news = []
        return news

    async def stop(self) -> None:
        await self.discard("")
        if self._channel:
            self._channel.process.kill()  # it has nothing to save
            await asyncio.to_thread(self._channel.close)

    def _note(self, event: Any) -> None:
        self._news.append(event)
        self._has_news.set()


class _Relay(logging.Handler):
    def __init__(self, deliver: Any) -> None:
        super().__init__()
        self.emit = deliver  # type: ignore[method-assign]


def _share_memory(config: EngineConfig, neighbours: int) -> EngineConfig:
    """Divide the host's memory among replicas. An engine's defaults assume that it has all."""
    if neighbours == 1:
        return config
    share = psutil.virtual_memory().total // (4 * neighbours * config.tensor_parallel_size)
    if config.device == "cpu":
        return replace(config, adapter_memory=config.adapter_memory or share)
    if config.host_adapter_memory is None:
        return replace(config, host_adapter_memory=share)
    return config
