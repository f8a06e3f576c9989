"""Ray clusters on loopback, for tests under tests/e2e/isolated/."""

import contextlib
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.isolation import in_namespaces
from tests.support.server import wait_until


@contextlib.contextmanager
def two_nodes(hidden):
    """Its address, and a function that removes the second node.

    In namespaces, the nodes find `hidden` empty.
    """
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(hidden)]
    command = [*(hide if in_namespaces() else []), sys.executable, "-m", __name__]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as cluster:
        address = next(line.split()[1] for line in cluster.stdout if line.startswith("address "))
        yield address, lambda: print(file=cluster.stdin, flush=True)


@contextlib.contextmanager
def head_node():
    """One node, started as docs/guide/fleet.md says, and found by the address "auto"."""
    ray = Path(sys.executable).with_name("ray")
    subprocess.run(
        [ray, "get-auth-token", "--generate"], check=True, stdout=subprocess.DEVNULL
    )  # in the run's own HOME
    command = [ray, "start", "--head", "--node-ip-address", "127.0.0.1", "--block"]
    with subprocess.Popen([*command, "--port", "0", "--object-store-memory", str(10**8)]) as node:
        try:
            address_file = Path(os.environ["RAY_TMPDIR"], "ray", "ray_current_cluster")
            wait_until(lambda: address_file.exists() or node.poll() is not None, 600)
            assert node.poll() is None
            yield
        finally:
            node.terminate()


class ReplicaLog(logging.Handler):
    """What the replicas' coordinator has said."""

    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())

    def __enter__(self):
        logging.getLogger("manylora").setLevel(logging.DEBUG)
        logging.getLogger("manylora").addHandler(self)
        return self

    def __exit__(self, *_):
        logging.getLogger("manylora").removeHandler(self)

    def find(self, pattern):
        return re.findall(pattern, "\n".join(self.lines))

    def workers(self):
        """The process id of each replica's latest worker."""
        return {
            int(index): int(pid)
            for index, pid in self.find(r"Replica (\d+) is ready: process (\d+)")
        }


def _main():
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    second = cluster.add_node(**node)
    print("address", cluster.address, flush=True)
    for _ in sys.stdin:
        cluster.remove_node(second, allow_graceful=False)
    cluster.shutdown()


if __name__ == "__main__":
    _main()
