"""Work grows no faster than the requests that it touches. It is counted in calls, not timed."""

import asyncio
import sys

import pytest
from rigs import config_of, prompt

import kvflow
from kvflow.testing import ControlledDevice, ControlledStore, checked_manager, run_in_virtual_time


def calls_made_by(scenario, count):
    calls = 0

    def count_call(frame, *_):
        nonlocal calls
        calls += "kvflow/testing" not in frame.f_code.co_filename  # The harness may be slow.

    sys.setprofile(count_call)
    try:
        run_in_virtual_time(scenario(count))
    finally:
        sys.setprofile(None)
    return calls


async def suspended(manager, count):
    caches = [await manager.acquire(prompt(number, 16)) for number in range(count)]
    for number, cache in enumerate(caches):
        await cache.reserve(16)
        await cache.commit(prompt(number, 16), publish=False)
        await cache.suspend()
    return caches


async def spilling_to_a_store(count):
    store = ControlledStore("disk")
    store.on_start = lambda write: asyncio.get_running_loop().call_later(
        len(store.pending) / 1e4, write.complete
    )
    async with checked_manager(
        config_of(pages=count, device=ControlledDevice()), stores=[store]
    ) as manager:
        caches = await suspended(manager, count)
        for cache in [await manager.acquire(prompt(count, 16 * count)), *caches]:
            cache.finish()


async def reserving_in_a_crowd(count):
    store = ControlledStore("disk")
    store.on_start = lambda write: asyncio.get_running_loop().call_later(
        len(store.pending) / 1e4, write.complete
    )
    config = config_of(pages=2 * count, device=ControlledDevice(), admission="max_utilization")
    async with checked_manager(config, stores=[store]) as manager:
        caches = [await manager.acquire([n], max_new_tokens=20) for n in range(2 * count)]
        for cache in caches[:count]:
            await cache.reserve(1)
            await cache.suspend()
        await asyncio.gather(*(cache.reserve(20) for cache in caches[count:]))
        for cache in caches:
            cache.finish()


async def draining_one_by_one(count):
    device = ControlledDevice()
    async with checked_manager(config_of(pages=count, device=device)) as manager:
        caches = [await manager.acquire(prompt(number, 16)) for number in range(count)]
        device.hold("fence")
        for cache in caches:
            cache.cancel()
        while device.pending:
            device.pending[0].complete()
            await asyncio.sleep(0.001)


async def waiting_behind_the_stranded(count):
    config = config_of(pages=count + 1, host_pages=1, device=ControlledDevice())
    async with checked_manager(config) as manager:
        caches = await suspended(manager, count)
        large = manager.create(prompt(count, 16 * count))
        for cache in caches:
            if large.state == "suspended":
                large.try_resume()
            cache.finish()
            await asyncio.sleep(0.001)
        large.finish()


async def asking_why(count):
    async with (
        checked_manager(config_of(pages=1, device=ControlledDevice())) as manager,
        kvflow.Scheduler(manager) as scheduler,
    ):
        generations = [scheduler.submit([number], max_new_tokens=1) for number in range(count)]
        assert [one.why_waiting().position for one in generations] == list(range(count))
        for generation in generations:
            generation.cancel()


async def one_wide_step(count):
    async with (
        checked_manager(config_of(pages=count, device=ControlledDevice())) as manager,
        kvflow.Scheduler(manager, max_batch_size=count) as scheduler,
    ):
        for number in range(count):
            scheduler.submit([number], max_new_tokens=1)
        await (await scheduler.next_step()).report([1] * count)
        assert scheduler.stats().finished == count


@pytest.mark.parametrize(
    "scenario",
    [
        spilling_to_a_store,
        reserving_in_a_crowd,
        draining_one_by_one,
        waiting_behind_the_stranded,
        asking_why,
        one_wide_step,
    ],
)
def test_three_times_the_requests_take_about_three_times_the_calls(scenario):
    assert calls_made_by(scenario, 300) < 3.6 * calls_made_by(scenario, 100)
