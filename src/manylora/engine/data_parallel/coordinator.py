"""Ray's driver, as a child process that its parent cannot tell from an engine's."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from manylora.engine import process
from manylora.errors import ConfigError

_CONNECT_SECONDS = 20


def host(config: Any, emit: Callable[[Any], None], on_ready: Callable[[Any], None]) -> None:
    real_home = str(Path.home())
    with contextlib.nullcontext() if config.address else _offline():
        import ray  # it reads its settings on import

        from manylora.engine.data_parallel.cluster import RayCluster
        from manylora.engine.data_parallel.pool import ReplicaPool

        try:
            _join(ray, config)
            # Ray has taken it over, but our parent drains first.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            cluster = RayCluster(config, {} if config.address else {"HOME": real_home})
            pool = ReplicaPool(cluster.start_replica, config.size, config.seed, emit)
            asyncio.run(pool.run(on_ready))
        finally:
            ray.shutdown()


def _join(ray: Any, config: Any) -> None:
    if not config.address:
        ray.init(
            "local", include_dashboard=False, _node_ip_address="127.0.0.1", logging_level="warning"
        )
        return
    try:
        # Ray would keep trying for many minutes.
        head = re.fullmatch(r"\[?([^/]+?)]?:(\d+)", config.address)
        if head:
            socket.create_connection((head[1], int(head[2])), _CONNECT_SECONDS).close()
        ray.init(config.address, runtime_env=config.runtime_env or None, logging_level="warning")
    except Exception as error:
        raise ConfigError(
            f"Cannot join the Ray cluster at {config.address!r}: {error}\n"
            "Give its head's HOST:PORT in --ray-address or RAY_ADDRESS, or neither to start a "
            "local Ray."
        ) from None


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    """Keep a local Ray on loopback, and from reporting usage or asking cloud metadata services
    where it is.
    """
    with tempfile.TemporaryDirectory(prefix="manylora-ray-") as home:
        # Only this file turns the metadata probe off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.pop("RAY_ADDRESS", None)
        os.environ.update(
            HOME=home,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            # Or, under `uv run`, each worker builds an environment of its own.
            RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        )
        yield


if __name__ == "__main__":
    sys.exit(process.main(host))
