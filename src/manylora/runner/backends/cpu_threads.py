"""How many threads a CPU's steps use.

A step's threads wait for each other hundreds of times. If one of them must share its core, or a
container's quota stops it, each such wait may last a time slice, and fewer threads are far faster.
"""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from manylora.kernels.native.openmp import find_openmp

_WINDOW_SECONDS = 0.1
"""The system counts idle time in hundredths of a second."""
_TOLERATED_LOAD = 0.35
"""A core counts as ours while other work takes less than this share of it."""


def cpu_quota(
    root: Path = Path("/sys/fs/cgroup"), memberships: Path = Path("/proc/self/cgroup")
) -> float:
    """Return the cores' worth of time that this process's control groups allow."""
    folders = [root, root / "cpu"]
    with contextlib.suppress(OSError):
        for line in memberships.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers == "" or "cpu" in controllers.split(","):
                group = Path(name.lstrip("/"))
                folders += [root / controllers / each for each in (group, *group.parents)]
    return min(map(_quota_in, folders))


def _quota_in(folder: Path) -> float:
    for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
        with contextlib.suppress(OSError):
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            if quota.isdigit():
                return int(quota) / int(period)
    return math.inf


class Clocks(NamedTuple):
    """In seconds."""

    wall: float
    own: float
    """Of all this process's threads."""
    idle: float
    """Of all the cores that it may run on."""


def read_clocks() -> Clocks:
    cores = dict(enumerate(psutil.cpu_times(percpu=True)))
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(cores)
    if not allowed <= cores.keys():  # a container may number its cores anew
        allowed = set(cores)
    idle = sum(cores[core].idle + getattr(cores[core], "iowait", 0) for core in allowed)
    return Clocks(time.monotonic(), time.process_time(), idle)


def usable_cores(before: Clocks, after: Clocks, cores_in_steps: float) -> int:
    """Return the cores that others left, or that steps got all the same, whichever are more."""
    left = (after.own - before.own + after.idle - before.idle) / (after.wall - before.wall)
    return max(1, int(max(left, cores_in_steps) + _TOLERATED_LOAD))


class ThreadCount:
    """Adapts the calling thread's count, unless the user has fixed it with OMP_NUM_THREADS."""

    def __init__(self, ranks: int) -> None:
        self._most = torch.get_num_threads()
        self._openmp = None if os.environ.get("OMP_NUM_THREADS") else find_openmp()
        if self._openmp:
            self._most = max(1, int(min(self._most, cpu_quota() / ranks)))
            self._openmp.set_threads(self._most)
            self._start_window(read_clocks())
            if self._clocks.idle == 0:  # as in gVisor, where every core would seem taken
                self._openmp = None

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        if self._openmp is None or self._most == 1:
            yield
            return
        began = time.monotonic()
        if began - self._clocks.wall > _WINDOW_SECONDS:
            clocks = read_clocks()
            cores_in_steps = self._own_in_steps / (self._wall_in_steps or math.inf)
            usable = usable_cores(self._clocks, clocks, cores_in_steps)
            self._openmp.set_threads(min(usable, self._most))
            self._start_window(clocks)
        own = time.process_time()
        yield
        self._own_in_steps += time.process_time() - own
        self._wall_in_steps += time.monotonic() - began

    def _start_window(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._own_in_steps = 0.0
        self._wall_in_steps = 0.0
