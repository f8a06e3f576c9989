import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from manylora.kernels.native.openmp import find_openmp
from manylora.runner.backends import cpu_threads
from manylora.runner.backends.cpu_threads import Clocks, ThreadCount, cpu_quota, read_clocks

V1 = {"cpu.cfs_quota_us": "150000\n", "cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ("4:cpu,cpuacct:/docker/1", {f"cpu,cpuacct/{name}": V1[name] for name in V1}, 1.5),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ("", {}, math.inf),
    ],
)
def test_the_tightest_quota_counts(membership, files, cores, tmp_path):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path, tmp_path / "membership") == cores


def test_the_real_clocks_can_be_read():
    assert min(read_clocks()) >= 0


def thread_counts(monkeypatch, seconds, quota=math.inf, idle=1.0):
    """Run a step in each second, given the cores that it gets and the cores that stay idle.

    Return the thread count of each step, where PyTorch would use eight.
    """
    now = SimpleNamespace(wall=0.0, own=0.0, idle=idle)
    clock = SimpleNamespace(monotonic=lambda: now.wall, process_time=lambda: now.own)
    monkeypatch.setattr(cpu_threads, "time", clock)
    monkeypatch.setattr(cpu_threads, "read_clocks", lambda: Clocks(**vars(now)))
    monkeypatch.setattr(cpu_threads, "cpu_quota", lambda: quota)

    def run():
        torch.get_num_threads()  # a thread's first call sets its count
        find_openmp().set_threads(8)
        threads = ThreadCount(ranks=1)
        counts = []
        for own, idle in seconds:
            with threads.step():
                counts.append(torch.get_num_threads())
                now.wall += 1
                now.own += own
                now.idle += idle
        return counts

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def test_threads_give_way_to_a_neighbour_and_come_back(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    seconds = [(7.8, 0), (6.2, 0), (6, 0), (6, 2), (0.3, 0), (1, 7)]
    assert thread_counts(monkeypatch, seconds) == [8, 8, 6, 6, 8, 1]


def test_threads_stay_within_the_quota(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert thread_counts(monkeypatch, [(2, 6)] * 2, quota=2.5) == [2, 2]


def test_threads_are_kept_where_no_idle_time_is_counted(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert thread_counts(monkeypatch, [(1, 0)] * 2, quota=4, idle=0) == [4, 4]


def test_the_users_count_is_kept(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert thread_counts(monkeypatch, [(1, 0)] * 2, quota=2) == [8, 8]
