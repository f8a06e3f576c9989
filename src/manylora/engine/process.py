"""Hosts an engine for a parent process, as `python -m manylora.engine.process FD`.

Over the connection, the parent sends (log level, EngineConfig) and then commands. The child sends
ModelInfo, events and log records, and lastly the exception that stopped it, if one did.
"""

import contextlib
import gc
import logging
import logging.handlers
import os
import pickle
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from manylora.concurrency.processes import keep_freed_memory, paused_collector, portable
from manylora.config.engine import EngineConfig
from manylora.engine import messages
from manylora.protocol import Event, Shutdown

if TYPE_CHECKING:
    from manylora.engine.engine import Engine

_ORPHAN_GRACE_SECONDS = 3
"""How long the engine has to shut down in order once its parent has gone."""


def host(
    config: EngineConfig, emit: Callable[[Event], None], on_ready: Callable[["Engine"], None]
) -> None:
    """Build an engine and run it until Shutdown."""
    with paused_collector():
        import torch

        from manylora.engine.engine import Engine

    engine = Engine(config, emit)
    if engine.info.device == "cuda":
        # Threads that read adapters would otherwise each spin on every core.
        torch.set_num_threads(1)
    else:
        keep_freed_memory()
    on_ready(engine)
    engine.run()


class _Parent:
    """The child's end of the connection. Any thread may send."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._pid = os.getppid()
        self._sending = threading.RLock()
        self._deliver: Callable[[Any], None] | None = None

    def send(self, message: Any) -> None:
        # `listen` notices that the parent has gone.
        with self._sending, contextlib.suppress(OSError):
            self._connection.send(message)

    put_nowait = send  # for logging's QueueHandler

    def attach(self, engine: "Engine") -> None:
        """Start to pass commands to the engine, and tell the parent that it is ready."""
        gc.collect()
        gc.freeze()  # a full collection over torch's objects would stall a step
        self._deliver = engine.send
        self.send(engine.info)

    def listen(self, setup: "queue.SimpleQueue[bytes]") -> None:
        """Pass on commands until the parent hangs up or dies, and then end this process."""
        try:
            setup.put(self._connection.recv_bytes())
            while os.getppid() == self._pid:  # a fork of the parent may hold the connection open
                if self._connection.poll(1):
                    command = messages.read(self._connection)
                    assert self._deliver
                    self._deliver(command)
        except (EOFError, OSError):
            pass
        except Exception as error:
            self.send(portable(error))
        if self._deliver:
            self._deliver(Shutdown())
            time.sleep(_ORPHAN_GRACE_SECONDS)
        os._exit(1)


def main(host: Callable[..., None] = host) -> int:
    """Set up this process, call `host` with the parent's config, and return the exit code."""
    # The parent drains its requests on these signals, and stops us afterwards.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # oneDNN would keep code and buffers for a thousand shapes, at up to 1.5 MB each. These hold a
    # model's products at a dozen batch sizes. Any other takes 1 ms to make again.
    for cache in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(cache, "64")
    sys.setswitchinterval(1e-4)  # threads that read adapters must not keep the step waiting

    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    parent = _Parent(connection)
    setup: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=parent.listen, args=[setup], daemon=True).start()
    try:
        level, config = pickle.loads(setup.get())
        logger = logging.getLogger("manylora")
        logger.setLevel(level)
        logger.addHandler(logging.handlers.QueueHandler(parent))  # type: ignore[arg-type]
        logger.propagate = False
        host(config, parent.send, parent.attach)
    except BaseException as error:
        parent.send(portable(error))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
