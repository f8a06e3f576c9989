"""Probes and renders the templates that come with adapters and requests, in a process with limits
on time and memory.

Jinja's sandbox keeps a template from reaching Python, but not from looping forever or building a
huge string.
"""

import contextlib
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Hashable
from multiprocessing.connection import Connection
from typing import Any

from manylora.chat.render import RenderTask, render
from manylora.chat.template import renderer
from manylora.concurrency.fair_executor import FairExecutor
from manylora.concurrency.processes import describe_exit, killed_if_stalled, start_module
from manylora.config.engine import EngineConfig
from manylora.errors import RequestError, UnavailableError

CPU_SECONDS = 1.0
"""For each conversation, with the probes that it is the first to need."""
_MESSAGES_PER_EXTRA_SECOND = 200
_MOST_EXTRA_SECONDS = 3
"""A chat may be rendered four times, and some published templates take time in the square of its
length.
"""
QUICK_SECONDS = 0.2
_BAR = 4
"""Who has used up the limit waits this many times as long for another long attempt: loops must not
take a whole core.
"""
MEMORY_BYTES = 2**29
EXTRA_CHARACTERS = 2**20
"""How much a conversation's text may exceed twice the size of its input."""


class TemplateSandbox:
    """Each conversation is tried briefly in one process, and starts over in a second if that was
    not enough.

    So templates that loop wait for one another, and not the others for them.
    """

    def __init__(self, hang_timeout: float = EngineConfig.hang_timeout) -> None:
        self._lanes = [_RenderLane(hang_timeout / 3), _RenderLane(hang_timeout / 3)]

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()

    async def render(self, task: RenderTask, owner: Hashable = None) -> str:
        quick, slow = self._lanes
        extra = len(task.conversation.messages) // _MESSAGES_PER_EXTRA_SECOND
        seconds = CPU_SECONDS + min(extra, _MOST_EXTRA_SECONDS)

        def last_try() -> str:
            text = slow.render(task, seconds)
            if text is None:
                slow.executor.bar(owner, _BAR * seconds)
                raise RequestError(
                    f"The chat template ran for more than {seconds:g} s.", "messages"
                )
            return text

        text = await quick.executor.run(owner, quick.render, task, QUICK_SECONDS)
        return await slow.executor.run(owner, last_try) if text is None else text


class _RenderLane:
    """Its process starts on first use, and again after it has died or hung."""

    def __init__(self, hang_timeout: float) -> None:
        self.executor = FairExecutor("manylora-templates", threads=1, each=1)
        self._hang_timeout = hang_timeout
        self._worker: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._closed = False

    def render(self, task: RenderTask, cpu_seconds: float) -> str | None:
        """None if the time ran out."""
        try:
            request = pickle.dumps(task)
        except Exception as error:
            raise RequestError(
                f"Messages, tools and variables must be plain data: {error}", "messages"
            ) from None
        answer = self._exchange(request, cpu_seconds)
        # Not by a limit of ours, so the template is not to blame.
        if answer == -signal.SIGKILL and not self._closed:
            answer = self._exchange(request, cpu_seconds)
        if answer == -signal.SIGKILL:
            raise UnavailableError(
                f"The process that renders chat templates {describe_exit(answer)}. Retry."
            )
        if isinstance(answer, int) and answer != -signal.SIGVTALRM:
            raise RequestError("The chat template took too much time or memory.", "messages")
        if isinstance(answer, RequestError):
            raise answer
        return answer if isinstance(answer, str) else None

    def close(self) -> None:
        self._closed = True
        self.executor.fail(UnavailableError("The engine was shut down."))
        worker = self._worker
        if worker:
            worker[0].kill()
            worker[0].wait()

    def _exchange(self, request: bytes, cpu_seconds: float) -> Any:
        """The process's answer, or else its exit status."""
        if self._worker is None or self._worker[0].poll() is not None:
            self._stop()
            self._worker = start_module("manylora.chat.sandbox")
        process, connection = self._worker
        try:
            with killed_if_stalled(process, self._hang_timeout):
                connection.send(cpu_seconds)
                connection.send_bytes(request)
                return connection.recv()
        except (EOFError, OSError):
            self._stop()
            return process.returncode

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


def _answer(seconds: float, request: bytes) -> str | RequestError | None:
    try:
        # The first timer stops Python code. The second ends the process, should a call into C
        # outlast the first.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        signal.setitimer(signal.ITIMER_VIRTUAL, 2 * seconds)
        try:
            text = render(pickle.loads(request))
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except _OutOfTime:
        return None
    except RequestError as error:
        return error
    if len(text) > 2 * len(request) + EXTRA_CHARACTERS:
        return RequestError(
            f"The chat template wrote {len(text):,} characters, far more than its input.",
            "messages",
        )
    return text


def _main() -> None:
    import psutil

    connection = Connection(int(sys.argv[1]))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, _interrupt)
    renderer().apply_chat_template(
        [{"role": "user", "content": ""}], chat_template="warm", tokenize=False
    )
    limit = psutil.Process().memory_info().vms + MEMORY_BYTES
    with contextlib.suppress(ValueError, OSError):  # a tighter limit is already in force
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    with contextlib.suppress(EOFError, OSError):
        while True:
            connection.send(_answer(connection.recv(), connection.recv_bytes()))


if __name__ == "__main__":
    _main()
