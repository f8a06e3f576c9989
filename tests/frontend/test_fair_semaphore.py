import asyncio

from manylora.concurrency.fair_semaphore import FairSemaphore


async def ask(room, owner, amount, has_reserve=False):
    task = asyncio.create_task(room.acquire(owner, amount, has_reserve=has_reserve))
    await asyncio.sleep(0)
    return task


async def test_who_holds_least_goes_next_and_a_reserve_does_not_wait():
    room = FairSemaphore(32)
    first, _, backlog = [await ask(room, "busy", 16) for _ in range(3)]
    quiet = await ask(room, "quiet", 16)
    assert not backlog.done() and not quiet.done()
    first.result().close()
    await quiet
    tenant = [await ask(room, "tenant", 1, has_reserve=True) for _ in range(3)]
    await asyncio.sleep(0)
    assert [task.done() for task in (backlog, *tenant)] == [False, True, True, False]
    assert (await ask(room, "busy", 0)).done()


async def test_a_cancelled_wait_keeps_nothing_and_too_much_goes_alone():
    room = FairSemaphore(4)
    first, large, small, late = [await ask(room, "a", amount) for amount in (2, 9, 2, 4)]
    large.cancel()
    (await small).close()
    first.result().close()
    late.cancel()  # it has been granted, but has not run since
    await asyncio.wait_for(room.acquire("a", 9, has_reserve=False), 60)
