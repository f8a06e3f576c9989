"""Renders the templates that come with adapters and requests, in a process with limits on time and memory.

Jinja's sandbox keeps a template from reaching Python, but not from looping forever or building a huge string.
"""

import contextlib
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from manylora.errors import RequestError
from manylora.ipc import start_module
from manylora.text.chat import render, renderer

CPU_SECONDS = 1.0
"""For each conversation."""
MEMORY_BYTES = 2**29
EXTRA_CHARACTERS = 2**20
"""How much a conversation's text may exceed twice the size of its input."""


class TemplateSandbox:
    """The process starts on first use, and again after a template has brought it down."""

    def __init__(self) -> None:
        self._queue = ThreadPoolExecutor(1, thread_name_prefix="manylora-templates")
        self._worker: tuple[subprocess.Popen[bytes], Connection] | None = None

    def render(self, arguments: Mapping[str, Any]) -> Future[list[str]]:
        return self._queue.submit(self._render, arguments)

    def close(self) -> None:
        self._queue.shutdown(cancel_futures=True)
        self._stop()

    def _render(self, arguments: Mapping[str, Any]) -> list[str]:
        return [self._render_one({**arguments, "conversation": [chat]}) for chat in arguments["conversation"]]

    def _render_one(self, arguments: Mapping[str, Any]) -> str:
        try:
            request = pickle.dumps(arguments)
        except Exception as error:
            raise RequestError(f"Messages, tools and variables must be plain data: {error}", "messages") from None
        if self._worker is None or self._worker[0].poll() is not None:
            self._stop()
            self._worker = start_module("manylora.text.sandbox")
        connection = self._worker[1]
        try:
            connection.send_bytes(request)
            answer = connection.recv()
        except (EOFError, OSError):
            self._stop()
            answer = RequestError("The chat template took too much time or memory.", "messages")
        if isinstance(answer, RequestError):
            raise answer
        return answer

    def _stop(self) -> None:
        if self._worker:
            process, connection = self._worker
            self._worker = None
            process.kill()
            process.wait()
            connection.close()


class _OutOfTime(BaseException):
    pass


def _interrupt(*_: Any) -> None:
    raise _OutOfTime


def _answer(request: bytes) -> str | RequestError:
    try:
        # The first timer stops Python code. The second ends the process, should a call into C outlast the first.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        signal.setitimer(signal.ITIMER_VIRTUAL, 2 * CPU_SECONDS)
        try:
            [text] = render(pickle.loads(request))
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except _OutOfTime:
        return RequestError(f"The chat template ran for more than {CPU_SECONDS:g} s.", "messages")
    except RequestError as error:
        return error
    if len(text) > 2 * len(request) + EXTRA_CHARACTERS:
        return RequestError(f"The chat template wrote {len(text):,} characters, far more than its input.", "messages")
    return text


def _main() -> None:
    import psutil

    connection = Connection(int(sys.argv[1]))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, _interrupt)
    renderer().apply_chat_template([{"role": "user", "content": ""}], chat_template="warm", tokenize=False)
    limit = psutil.Process().memory_info().vms + MEMORY_BYTES
    with contextlib.suppress(ValueError, OSError):  # a tighter limit is already in force
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    with contextlib.suppress(EOFError, OSError):
        while True:
            connection.send(_answer(connection.recv_bytes()))


if __name__ == "__main__":
    _main()
