import os
import shutil
import subprocess
import sys

import pytest

from manylora.errors import ConfigError, SourceError
from manylora.sources import DiskCache
from tests.support.folders import files_in, write

HOLDER = """
import sys
from manylora.sources import DiskCache

def fill(folder):
    (folder / "data").write_text("x" * 100)
    if sys.argv[2] == "downloading":
        print(flush=True)
        input()

print(DiskCache(sys.argv[1]).acquire("theirs", 100, fill), flush=True)
input()
"""


def get(cache, key):
    return cache.acquire(key, 100, lambda folder: write(folder, {"data": "x" * 100}))


@pytest.fixture
def other_process(tmp_path):
    processes = []

    def start(stage):
        command = [sys.executable, "-c", HOLDER, tmp_path, stage]
        processes.append(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        return processes[-1], processes[-1].stdout.readline().strip()

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_the_least_recently_used_idle_entry_goes_first(tmp_path):
    cache = DiskCache(tmp_path, max_bytes=300)
    held, older, newer = (get(cache, key) for key in "abc")
    for when, folder in enumerate([held, newer, older]):
        os.utime(folder, (when, when))
    cache.release(older)
    os.utime(older, (5, 5))
    cache.release(newer)
    get(cache, "d")
    assert [held.exists(), older.exists(), newer.exists()] == [True, False, True]
    assert [cache.reacquire(older), cache.reacquire(newer)] == [False, True]
    assert held.relative_to(tmp_path).parts[0] == "v1"


def test_entries_in_use_outlast_the_budget(tmp_path, caplog):
    cache = DiskCache(tmp_path, max_bytes=0)
    first = get(cache, "a")
    cache.release(get(cache, "a"))
    get(cache, "b")
    assert first.exists()
    assert "over its budget" in caplog.text
    cache.close()
    get(cache, "c")
    assert not first.exists()


def test_another_process_keeps_its_entry_until_it_dies(tmp_path, other_process):
    process, theirs = other_process("holding")
    cache = DiskCache(tmp_path, max_bytes=100)
    get(cache, "a")
    assert os.path.isdir(theirs)
    process.kill()
    process.wait()
    get(cache, "b")
    assert not os.path.isdir(theirs)


def test_a_killed_download_is_never_seen_and_is_cleared_away(tmp_path, other_process):
    process, _ = other_process("downloading")
    process.kill()
    process.wait()
    folder = DiskCache(tmp_path).acquire(
        "theirs", 100, lambda folder: write(folder, {"data": "y" * 100})
    )
    assert (
        [file.read_text() for file in tmp_path.rglob("data")]
        == ["y" * 100]
        == [(folder / "data").read_text()]
    )


def test_two_processes_downloading_at_once_share_one_entry(tmp_path, other_process):
    process, _ = other_process("downloading")
    ours = get(DiskCache(tmp_path), "theirs")
    print(file=process.stdin, flush=True)
    assert process.stdout.readline().strip() == str(ours)
    assert list(tmp_path.rglob("data")) == [ours / "data"]


def test_a_failed_download_leaves_nothing(tmp_path):
    def fill(folder):
        write(folder, {"data": "half"})
        raise OSError(28, "No space left on device")

    with pytest.raises(SourceError, match=r"No space left.*--download-dir"):
        DiskCache(tmp_path).acquire("a", 100, fill)
    assert {os.path.basename(name) for name in files_in(tmp_path)} == {"lock"}


@pytest.mark.parametrize(
    "damage",
    [lambda entry: (entry / "data").unlink(), lambda entry: shutil.rmtree(entry.parents[1])],
)
def test_a_damaged_cache_mends_itself(tmp_path, damage):
    cache = DiskCache(tmp_path)
    damage(get(cache, "a"))
    assert files_in(get(cache, "a")) == {"data"}


def test_settings_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("MANYLORA_CACHE_DIR", str(tmp_path / "unused"))
    assert DiskCache().root == tmp_path / "unused"
    assert not (tmp_path / "unused").exists()
    monkeypatch.setenv("MANYLORA_CACHE_BYTES", "lots")
    with pytest.raises(ConfigError, match="MANYLORA_CACHE_BYTES"):
        DiskCache()
