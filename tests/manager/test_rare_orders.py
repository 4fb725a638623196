"""Orders of events that the simulator found, each cut down to a few calls."""

import asyncio
import functools

import pytest

from kvflow import Attention, Config, DeviceError, ModelSpec, Recurrent
from kvflow.testing import (
    ControlledDevice,
    ControlledStore,
    FakeEngine,
    checked_manager,
    run_in_virtual_time,
)

PAGE = 64
FULL = ModelSpec("full", [Attention(1, 4, dtype="float16")])


def in_virtual_time(test):
    @functools.wraps(test)
    def run(*arguments, **options):
        run_in_virtual_time(asyncio.wait_for(test(*arguments, **options), 600))

    return run


def config(model=FULL, pages=4, **options):
    defaults = {"device": ControlledDevice(), "device_size": (pages + 1) * PAGE}
    return Config(model, **{"tokens_per_block": 4, **defaults, **options})


@in_virtual_time
async def test_a_hit_in_the_way_of_its_own_copy_is_not_written_down_for_ever():
    target, draft = ModelSpec("a", [Recurrent(PAGE)]), ModelSpec("b", [Recurrent(PAGE)])
    async with checked_manager(config(target, 2, draft_model=draft, host_size=PAGE)) as manager:
        engine = FakeEngine(manager)
        await engine.serve([1, 2])
        assert await engine.serve([1, 2, 3]) == 2


@in_virtual_time
async def test_the_room_of_a_failed_hit_goes_to_whoever_is_first_in_line():
    settings = config(host_size=8 * PAGE)
    tokens = list(range(10))
    async with checked_manager(settings) as manager:
        engine = FakeEngine(manager)
        async with manager.request(tokens, max_new_tokens=6) as first:
            await engine.feed(first, tokens)
            await first.suspend()
            settings.device.hold("device_to_device")
            second = asyncio.create_task(engine.serve([0, 1, *range(20, 30)]))
            await asyncio.sleep(1)
            resuming = asyncio.create_task(first.resume())
            await asyncio.sleep(1)
            (copy,) = settings.device.pending
            copy.fail()
            settings.device.release()
            await resuming
            engine.check(first, tokens)
        await second


@in_virtual_time
async def test_a_probe_leaves_no_copy_unstarted():
    async with checked_manager(config(pages=16)) as manager:
        await FakeEngine(manager).serve(list(range(64)))
        await manager.resize("host", 16 * PAGE)
        await manager.probe([1])
        await asyncio.sleep(1)
        assert manager.stats().pages_in_use == 0


@in_virtual_time
async def test_a_host_tier_is_added_while_pages_are_leaving_the_device():
    settings = config()
    async with checked_manager(settings, stores=[ControlledStore()]) as manager:
        engine = FakeEngine(manager)
        settings.device.hold("device_to_host")
        await engine.serve(list(range(16)))
        waiting = asyncio.create_task(engine.serve(list(range(20, 36))))
        await asyncio.sleep(0.1)
        await manager.resize("host", 8 * PAGE)
        manager.audit()
        settings.device.release()
        await waiting


@in_virtual_time
async def test_a_spill_that_lands_after_its_deadline_leaves_nothing_pinned():
    disk = ControlledStore()
    async with checked_manager(config(), stores=[disk]) as manager:
        engine = FakeEngine(manager)
        async with manager.request([1, 2, 3]) as cache:
            await engine.feed(cache, [1, 2, 3])
            await cache.suspend()
            disk.hold("write")
            waiting = asyncio.create_task(engine.serve(list(range(20, 36))))
            await asyncio.sleep(manager.config.io_timeout + 0.1)
        await waiting
        disk.release()
        await asyncio.sleep(1)
        assert disk.keys
        assert not disk.pinned_keys


@in_virtual_time
async def test_a_request_that_a_full_host_turned_away_moves_once_the_host_has_room():
    async with checked_manager(config(pages=1, host_size=PAGE)) as manager:
        engine, caches = FakeEngine(manager), []
        for token in (1, 2):
            caches.append(await manager.acquire([token] * 4))
            await engine.feed(caches[-1], [token] * 4)
            await caches[-1].suspend()
        third = asyncio.create_task(engine.serve([3] * 4))
        await asyncio.sleep(10)
        assert [cache.tier for cache in caches] == ["host", "device"]
        await caches[0].release_resources()
        await third
        assert caches[1].tier == "host"
        await caches[1].release_resources()


@in_virtual_time
async def test_a_shrink_leaves_no_copy_unstarted():
    settings = config()
    async with checked_manager(settings, stores=[ControlledStore()]) as manager:
        settings.device.hold("device_to_host")
        await FakeEngine(manager).serve(list(range(16)))
        with pytest.raises(TimeoutError):  # It has chosen the pages that are to leave the device.
            await asyncio.wait_for(FakeEngine(manager).serve(list(range(20, 36))), 0.1)
        settings.device.release()
        await asyncio.sleep(1)
        await manager.resize("host", 8 * PAGE)
        await manager.resize("host", 6 * PAGE)
        await asyncio.sleep(1)
        assert manager.stats().pages_in_use == 0


@in_virtual_time
async def test_a_request_ended_by_the_copy_that_makes_its_room_takes_no_room():
    settings = config(host_size=8 * PAGE)
    async with checked_manager(settings) as manager:
        await FakeEngine(manager).serve(list(range(16)))
        await manager.settle()
        settings.device.break_down()
        with pytest.raises(DeviceError):
            await manager.add_dummy_requests(1, 16)
