"""Usage through outages and crashes."""

import asyncio
import contextlib
import shutil
import time
from unittest.mock import Mock

import pytest

from manylora.errors import UnavailableError
from manylora.registry import usage, usage_rows
from manylora.registry.location import open_registry
from manylora.registry.settings import RegistrySettings
from manylora.registry.usage import UsageLog
from manylora.registry.usage_records import UsageFilter
from manylora.sources.cache import DiskCache
from tests.support.replicas import eventually

DAY = 86_400


@pytest.fixture(autouse=True)
def quick_writes(monkeypatch):
    monkeypatch.setattr(usage, "_WRITE_SECONDS", 0.01)


@contextlib.asynccontextmanager
async def writer(folder, clock=lambda: 0):
    registry = open_registry(RegistrySettings(place=str(folder)), None, "base", DiskCache())
    log = UsageLog(clock)
    try:
        async with log.writing_to(registry):
            yield log
    finally:
        await registry.close()


async def requests_by_day(log):
    return {row.day: row.requests for row in await log.read(UsageFilter())}


def spooled(folder):
    return "".join(file.read_text() for file in folder.glob("usage*/*.json"))


@pytest.mark.parametrize("commits", [False, True])
async def test_an_outage_and_a_crash_lose_nothing_and_count_nothing_twice(
    tmp_path, monkeypatch, commits
):
    """A lost connection leaves it open whether the write was made."""
    write_totals = usage_rows.write_totals

    def fail(database, totals):
        if commits:
            write_totals(database, totals)
        raise UnavailableError("away")

    async with writer(tmp_path / "live") as log:
        log.add("acme", "sql", "d1", 10, 0, 1)
        assert await requests_by_day(log) == {"1970-01-01": 1}
        with monkeypatch.context() as outage:
            outage.setattr(usage_rows, "write_totals", fail)
            for _ in range(2):
                log.add("acme", "sql", "d1", 10, 0, 1)
            with pytest.raises(UnavailableError):
                await log.read(UsageFilter())
        # What a kill would leave, had the outage gone on.
        async with log._writing:
            await eventually(lambda: '"requests":3' in spooled(tmp_path / "live"))
            shutil.copytree(tmp_path / "live", tmp_path / "crashed")
        assert await requests_by_day(log) == {"1970-01-01": 3}
    assert not spooled(tmp_path / "live")

    [spool] = (tmp_path / "crashed").glob("usage*/*.json")
    shutil.copy(spool, spool.with_name("again.json"))
    spool.with_name("damaged.json").write_bytes(b"")
    async with writer(tmp_path / "crashed") as first, writer(tmp_path / "crashed") as second:
        first.add("acme", "sql", "d1", 10, 0, 1)
        await asyncio.gather(requests_by_day(first), requests_by_day(second))
        [row] = await second.read(UsageFilter())
        assert (row.requests, row.prompt_tokens, row.completion_tokens) == (4, 40, 4)
    assert not spooled(tmp_path / "crashed")


async def test_a_stop_in_an_outage_spools_what_still_waits_for_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(usage_rows, "write_totals", Mock(side_effect=UnavailableError("away")))
    async with writer(tmp_path) as log:
        log._spool_thread.submit(time.sleep, 0.5)
        log.add("acme", "sql", "d1", 10, 0, 1)
        await eventually(lambda: not log._spool_is_behind)
    assert '"requests":1' in spooled(tmp_path)


async def test_a_clock_that_goes_back_over_midnight_loses_nothing(tmp_path):
    times = iter([DAY - 1, DAY - 1, DAY, DAY - 1])
    async with writer(tmp_path, lambda: next(times)) as log:
        for _ in range(4):
            log.add("", "", "", 1, 0, 1)
            await requests_by_day(log)
        assert await requests_by_day(log) == {"1970-01-01": 3, "1970-01-02": 1}


async def test_an_older_copy_of_another_registrys_sums_lowers_nothing(tmp_path):
    async with writer(tmp_path / "replica") as replica, writer(tmp_path / "router") as router:
        copies = []
        for _ in range(2):
            replica.add("acme", "sql", "d1", 1, 0, 1)
            copies.append(await replica.read(UsageFilter()))
        for rows in (*copies, *copies[::-1]):
            await router.copy(replica.registry_id, rows)
        await router.copy(router.registry_id, copies[-1])
        assert await router.read(UsageFilter()) == copies[-1]
