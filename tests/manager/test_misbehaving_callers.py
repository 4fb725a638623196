"""Loggers and callbacks that raise, calls from other threads, and calls in odd orders."""

import asyncio
import logging

import numpy as np
import pytest
import structlog
from rigs import config_of, prompt, rig, until

import kvflow
from kvflow.testing import ControlledDevice, ControlledStore, FakeEngine, checked_manager

TOKENS = prompt(1, 65)


async def turns():
    for _ in range(30):
        await asyncio.sleep(0)


@pytest.mark.parametrize("error", [KeyError, asyncio.CancelledError])
async def test_a_logger_and_a_watcher_that_raise_keep_no_page(error, caplog, request):
    def broken(*_):
        raise error

    caplog.set_level(logging.DEBUG, "kvflow")
    structlog.configure(processors=[broken])
    request.addfinalizer(structlog.reset_defaults)
    device = ControlledDevice()
    async with rig(pages=5, host_pages=16, device=device) as (manager, engine):
        manager.watch(broken)
        device.fail_next("device_to_host")
        cache = await manager.acquire(TOKENS)
        await engine.feed(cache, TOKENS)
        cache.finish(ValueError())
        assert cache.state == "released"
        await engine.serve(prompt(2, 65))


async def test_a_cancelled_load_keeps_its_pages_after_an_early_look_up():
    config, store = config_of(pages=5), ControlledStore("remote")
    async with checked_manager(config, stores=[store]) as manager:
        await FakeEngine(manager).serve(TOKENS)
    async with checked_manager(config, stores=[store]) as manager:
        store.hold("lookup", "read")
        cache = manager.create(TOKENS)
        assert not cache.look_up()
        resuming = asyncio.create_task(cache.resume())
        await turns()
        assert len(store.pending) == 1
        store.pending[0].complete()
        await turns()
        resuming.cancel()
        await turns()
        assert (cache.state, manager.stats().pages_in_use) == ("draining", 4)
        store.release()
        await FakeEngine(manager).serve(prompt(2, 65))


async def test_a_request_that_ends_during_its_look_up_is_released_at_once():
    store = ControlledStore("remote")
    async with checked_manager(config_of(), stores=[store]) as manager:
        store.hold("lookup")
        cache = manager.create(TOKENS)
        cache.look_up()
        await turns()
        cache.cancel()
        assert cache.state == "released"


async def test_max_waiting_counts_requests_in_a_look_up():
    store = ControlledStore("remote")
    async with checked_manager(config_of(max_waiting=3), stores=[store]) as manager:
        store.hold("lookup")
        tasks = [asyncio.create_task(manager.acquire(prompt(n, 40))) for n in range(8)]
        await turns()
        store.release()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert [type(one) for one in outcomes] == [kvflow.Cache] * 3 + [kvflow.OverloadedError] * 5
        for cache in outcomes[:3]:
            cache.finish()


run = asyncio.run


FROM_ANOTHER_THREAD = {
    "finish": lambda it: it["cache"].finish(),
    "cancel": lambda it: it["cache"].cancel(),
    "reserve": lambda it: run(it["cache"].reserve(1)),
    "commit": lambda it: run(it["cache"].commit([])),
    "suspend": lambda it: run(it["cache"].suspend()),
    "fork": lambda it: run(it["cache"].fork()),
    "release": lambda it: run(it["cache"].release_resources()),
    "resume": lambda it: run(it["new"].resume()),
    "try_resume": lambda it: it["new"].try_resume(),
    "look_up": lambda it: it["new"].look_up(),
    "advance": lambda it: run(it["batch"].advance()),
    "upload": lambda it: it["batch"].tables(0, on_device=True, stream="other"),
    "create": lambda it: it["manager"].create(TOKENS),
    "keep": lambda it: it["manager"].keep(TOKENS),
    "clear": lambda it: run(it["manager"].clear()),
    "close": lambda it: run(it["manager"].__aexit__()),
    "events": lambda it: it["manager"].events(),
    "receive": lambda it: run(it["events"].receive()),
    "submit": lambda it: it["scheduler"].submit(TOKENS, max_new_tokens=1),
    "stop": lambda it: it["scheduler"].close(),
    "abort": lambda it: it["generation"].cancel(),
}


@pytest.mark.parametrize("call", FROM_ANOTHER_THREAD)
async def test_a_call_from_another_thread_is_refused_and_changes_nothing(call):
    async with (
        rig() as (manager, _),
        kvflow.Scheduler(manager) as scheduler,
        manager.request(TOKENS) as cache,
        manager.create(TOKENS) as new,
        scheduler.submit(TOKENS, max_new_tokens=1) as generation,
    ):
        parts = {"manager": manager, "scheduler": scheduler, "generation": generation}
        parts |= {"cache": cache, "new": new, "batch": manager.batch([cache])}
        parts["events"] = manager.events()
        before = manager.stats(), scheduler.stats()
        with pytest.raises(kvflow.InvalidStateError, match="another thread"):
            await asyncio.to_thread(FROM_ANOTHER_THREAD[call], parts)
        assert (await asyncio.to_thread(manager.stats), scheduler.stats()) == before


class RecordingDevice(ControlledDevice):
    def fence(self, stream, done):
        self.last_stream = stream
        return super().fence(stream, done)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(("call", "argument"), [("reserve", 10**6), ("commit", [1])])
async def test_a_refused_call_does_not_change_the_stream(batched, call, argument):
    device = RecordingDevice()
    async with rig(device=device, stream="mine") as (manager, _):
        async with manager.request(TOKENS) as cache:
            with pytest.raises(ValueError, match="cannot"):
                await getattr(manager.batch([cache]) if batched else cache, call)(
                    argument, stream="other"
                )
        assert device.last_stream == "mine"


async def test_numbers_from_arrays_are_taken_as_numbers():
    async with rig() as (manager, engine):
        await engine.serve(TOKENS)
        assert manager.keep(TOKENS, priority=np.array(3), seconds=np.float64(9)) == 65
        await manager.clear()


@pytest.mark.parametrize("moment", ["opening", "closing"])
async def test_a_cancelled_manager_has_unlocked_its_folder_when_its_task_ends(moment, tmp_path):
    config = config_of(disk_path=tmp_path, disk_size="4MiB")
    for delay in range(8):
        served = asyncio.Event()

        async def serve(served=served):
            async with kvflow.KVCacheManager(config) as manager:
                await FakeEngine(manager).serve(TOKENS)
                served.set()

        task = asyncio.create_task(serve())
        if moment == "closing":
            await served.wait()
        for _ in range(delay):
            await asyncio.sleep(0)
        for _ in range(2):
            task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([task])
        await serve()
        assert served.is_set()


async def test_limiting_reuse_lowers_no_counter():
    async with rig() as (manager, engine):
        await engine.serve(TOKENS)
        async with manager.request(TOKENS) as cache:
            await cache.limit_reuse(16)
        assert manager.stats().reused_tokens == 16
        async with manager.request(TOKENS) as cache:
            seen = manager.stats().reused_tokens
            await cache.limit_reuse(16)
            assert manager.stats().reused_tokens == seen
        await engine.serve(TOKENS)
        assert manager.stats().reused_tokens == 16 + 16 + 64


async def test_what_a_failed_load_did_bring_counts_for_its_store():
    config, store = config_of(), ControlledStore("disk")
    async with checked_manager(config, stores=[store]) as manager:
        await FakeEngine(manager).serve(TOKENS)
    async with checked_manager(config, stores=[store]) as manager:
        store.fail_next("read", after=2)
        assert await FakeEngine(manager).serve(TOKENS) == 32
        assert manager.stats().tiers["disk"].reused_tokens == 32


async def test_writes_that_a_lagging_store_skipped_are_counted():
    store = ControlledStore("disk")
    async with checked_manager(config_of(pages=5, io_timeout=0.02), stores=[store]) as manager:
        store.hold("write")
        for number in range(40):
            await FakeEngine(manager).serve(prompt(number, 65))
            await asyncio.sleep(0.002)
        await until(lambda: manager.stats().tiers["disk"].skipped_writes)


async def test_a_refused_fork_changes_no_figure():
    async with rig(pages=5) as (manager, engine), manager.request(TOKENS) as cache:
        await engine.feed(cache, TOKENS)
        before = manager.stats()
        with pytest.raises(kvflow.OutOfPagesError):
            await cache.fork()
        assert manager.stats() == before


async def test_a_manager_that_is_closed_while_it_opens_does_not_open(tmp_path):
    manager = kvflow.KVCacheManager(config_of(disk_path=tmp_path, disk_size="4MiB"))
    opening = asyncio.create_task(manager.__aenter__())
    await asyncio.sleep(0)
    await manager.__aexit__()
    with pytest.raises(kvflow.ManagerClosedError):
        await opening


async def test_a_forward_pass_in_a_thread_may_take_its_tables_and_an_ended_cache_may_end_again():
    async with rig() as (manager, _), manager.request(TOKENS) as cache:
        await cache.reserve(3)
        tables = await asyncio.to_thread(manager.batch([cache]).tables, 0, on_device=True)
        assert np.from_dlpack(tables.lengths)[0] == 3
        cache.finish()
        await asyncio.to_thread(cache.cancel)
