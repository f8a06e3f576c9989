"""Runs a file of tests where Ray can reach nothing but loopback, and where no process outlives the
run.

Ray always gets the settings that keep it off the network. Where the machine allows it, it also gets
namespaces.
"""

import contextlib
import fcntl
import functools
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_UNSHARE = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--fork",
    "--mount-proc",
    "--kill-child",
]
_SET_INTERFACE_FLAGS, _UP_LOOPBACK_RUNNING = 0x8914, 0x49


@functools.cache
def has_namespaces():
    return (
        bool(shutil.which("unshare"))
        and subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0
    )


def in_namespaces():
    return [name for _, name in socket.if_nameindex()] == [
        "lo"
    ] and "MANYLORA_TEST_NAMESPACES" in os.environ


def run_isolated(file, *arguments, gpus=False, **output):
    # Short, since Ray keeps its sockets there.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        Path(home, "ray").mkdir()
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "PYTEST_"))
        }
        environment |= {"HOME": home, "RAY_TMPDIR": home, "TMPDIR": home, "HF_HOME": f"{home}/hf"}
        environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        environment |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
        environment |= {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "no:cacheprovider",
            "-m",
            "",
            str(file),
            *arguments,
        ]
        if has_namespaces():
            command = [*_UNSHARE, sys.executable, __file__, "--first-process", *command]
        return subprocess.run(command, env=environment, cwd=_ROOT, **output)


def _first_process(command):
    with socket.socket() as handle:
        fcntl.ioctl(
            handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP_LOOPBACK_RUNNING)
        )
    tests = os.posix_spawn(command[0], command, os.environ | {"MANYLORA_TEST_NAMESPACES": "1"})
    while (ended := os.wait())[0] != tests:  # orphans come to us
        pass
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":  # python tests/support/isolation.py FILE [pytest's flags]
    with contextlib.suppress(KeyboardInterrupt):
        first = sys.argv[1] == "--first-process"
        sys.exit(_first_process(sys.argv[2:]) if first else run_isolated(*sys.argv[1:]).returncode)
