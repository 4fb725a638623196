"""Sleep, new revisions, and shrinking a tier under suspended requests."""

import asyncio
import contextlib
from pathlib import Path

import attrs
import numpy as np
import pytest
import servers
from rigs import FULL, config_of, prompt, rig, state_of_one_page, stays_pending, until, windowed

import kvflow
from kvflow.testing import ControlledDevice, ControlledStore, FakeEngine, checked_manager

TOKENS = prompt(1, 70)
MODELS = {"full": [FULL], "hybrid": [FULL, windowed(20, 2), state_of_one_page()]}


async def suspended(stack, manager, engine, numbers):
    caches = {}
    for number in numbers:
        caches[number] = await stack.enter_async_context(manager.request(prompt(number, 40)))
        await engine.feed(caches[number], prompt(number, 40))
        await caches[number].suspend()
    return caches


async def check_resumed(engine, caches):
    for number, cache in caches.items():
        await cache.resume()
        engine.check(cache, prompt(number, 40))
        await cache.release_resources()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_after_waking_all_is_as_before(model, tier, device_name, tmp_path):
    lower = {"host_pages": 99} if tier == "host" else {"disk_path": tmp_path, "disk_size": "4MiB"}
    async with (
        rig(*MODELS[model], device=device_name, **lower) as (manager, engine),
        contextlib.AsyncExitStack() as stack,
    ):
        await engine.serve(TOKENS)
        caches = await suspended(stack, manager, engine, (2, 3))
        address, longest = manager.pool(0).address, manager.max_sequence_length
        for _ in range(2):
            await manager.sleep()
        assert (manager.stats().tiers["device"].pages, caches[2].tier) == (0, tier)
        waiting = asyncio.create_task(engine.serve([*TOKENS, 5]))
        assert await stays_pending(waiting)
        for _ in range(2):
            await manager.wake()
        assert await waiting == (70 if tier == "host" else 64)
        assert (manager.pool(0).address, manager.max_sequence_length) == (address, longest)
        await check_resumed(engine, caches)


async def test_sleep_gives_the_cpu_its_memory_back():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    async with rig(device_size="128MiB") as (manager, _):
        np.asarray(manager.pool(0))[1:] = 1
        before = resident()
        await manager.sleep()
        assert before - resident() > 120 << 20


async def test_sleep_unmaps_all_of_a_gpu(driver):
    async with rig(*MODELS["hybrid"], device="cuda:0", host_pages=99) as (manager, engine):
        await engine.serve(TOKENS)
        await manager.sleep()
        assert "mappings" not in driver.live_handles()


@pytest.mark.parametrize("obstacle", ["running", "suspended with no lower tier"])
async def test_a_sleep_that_would_lose_a_request_is_refused(obstacle):
    async with rig() as (manager, engine), manager.request(TOKENS) as cache:
        await engine.feed(cache, TOKENS)
        if obstacle != "running":
            await cache.suspend()
        with pytest.raises(kvflow.OutOfPagesError, match="suspend or release"):
            await manager.sleep(timeout=0.02)
        await engine.serve(prompt(2, 70))
        if obstacle != "running":
            await cache.resume()
        engine.check(cache, TOKENS)


@pytest.mark.parametrize("model", MODELS)
async def test_shrinking_the_device_moves_only_those_in_the_way(model):
    async with (
        rig(*MODELS[model], host_pages=200) as (manager, engine),
        contextlib.AsyncExitStack() as stack,
    ):
        caches = await suspended(stack, manager, engine, range(1, 7))
        await caches.pop(2).release_resources()
        held = manager.stats().tiers["device"].pages_in_use
        await manager.resize("device", (held + 1) * 16 * FULL.bytes_per_token, timeout=20)
        assert (caches[1].tier, caches[6].tier) == ("device", "host")
        await check_resumed(engine, caches)


@pytest.mark.parametrize("host_pages", [0, 4])
async def test_shrinking_the_host_moves_suspended_requests_on(host_pages, tmp_path):
    async with (
        rig(pages=6, host_pages=40, disk_path=tmp_path, disk_size="4MiB") as (manager, engine),
        contextlib.AsyncExitStack() as stack,
    ):
        caches = await suspended(stack, manager, engine, range(1, 8))
        assert caches[5].tier == "host"
        await manager.resize("host", host_pages * 16 * FULL.bytes_per_token, timeout=20)
        assert "disk" in {cache.tier for cache in caches.values()}
        await check_resumed(engine, caches)


async def test_a_revision_is_shared_with_its_own_kind_alone(tmp_path):
    with servers.server() as server:
        options = {"host_pages": 32, "pages": 5, "remote_url": server.url}
        async with rig(disk_path=tmp_path, disk_size="4MiB", **options) as (manager, engine):
            for number in (1, 2):
                await engine.serve(prompt(number, 70))
            await manager.settle()
            waiting = manager.create(TOKENS)
            while not waiting.look_up():
                await asyncio.sleep(0.001)
            await manager.set_revision("new")
            assert await manager.probe(prompt(2, 70)) == 0
            async with waiting:
                await waiting.resume()
                assert waiting.reused_tokens == 0
                await FakeEngine(manager).feed(waiting, TOKENS)
        for revision in ("", "new"):  # Each checks that the bytes are its own weights'.
            config = config_of(**options)
            config = attrs.evolve(config, model=attrs.evolve(config.model, revision=revision))
            async with checked_manager(config) as other:
                assert await FakeEngine(other).serve(TOKENS) == 64


async def test_a_revision_needs_no_store_and_a_running_request_shares_nothing_more():
    store = ControlledStore("remote")
    async with checked_manager(config_of(), stores=[store]) as manager:
        async with manager.request(TOKENS) as cache:
            engine = FakeEngine(manager)
            await engine.feed(cache, TOKENS[:40])
            await manager.settle()
            store.down = True
            await manager.set_revision("new")
            store.down = False
            await engine.feed(cache, TOKENS)
        assert await manager.probe(TOKENS) == 0


async def test_a_revision_that_is_given_again_is_cleared(tmp_path):
    async with rig(disk_path=tmp_path, disk_size="4MiB") as (manager, engine):
        await engine.serve(TOKENS)
        await manager.settle()
        for revision in ("new", ""):
            await manager.set_revision(revision)
        assert await manager.probe(TOKENS) == 0


async def test_sleep_waits_for_a_pass_that_no_request_is_part_of():
    device = ControlledDevice()
    async with rig(device=device) as (manager, _):
        device.hold("fence")  # A graph of padding alone, which writes the null page.
        with pytest.raises(kvflow.OutOfPagesError):
            await manager.sleep(timeout=0.02)
        sleeping = asyncio.create_task(manager.sleep())
        assert await stays_pending(sleeping)
        device.release()
        await sleeping


async def test_closing_waits_to_discard_a_spill_that_was_recalled():
    disk = ControlledStore()
    async with checked_manager(config_of(), stores=[disk]) as manager:
        async with manager.request([1, 2, 3]) as cache:
            await FakeEngine(manager).feed(cache, [1, 2, 3])
            await cache.suspend()
            disk.hold("write")
            with pytest.raises(kvflow.OutOfPagesError):
                await manager.sleep(timeout=0.02)
            await cache.resume()
        settling = asyncio.create_task(manager.settle())
        assert await stays_pending(settling)
        disk.release()
        await settling
        assert not disk.pinned_keys


@pytest.mark.parametrize("kind", ["fence", "device_to_host"])
async def test_sleep_succeeds_if_a_busy_loop_hears_of_the_end_and_the_deadline_together(
    kind, monkeypatch
):
    device, loop = ControlledDevice(), asyncio.get_running_loop()
    async with rig(pages=8, host_pages=20, device=device) as (manager, engine):
        async with manager.request(TOKENS) as cache:
            await engine.feed(cache, TOKENS)
            await cache.suspend()
            device.hold(kind)
            sleeping = asyncio.create_task(manager.sleep(timeout=100))
            await until(lambda: [one.kind for one in device.pending] == [kind])
            assert await stays_pending(sleeping)
            device.on_start = lambda operation: loop.call_soon(operation.complete)  # As on a GPU.
            loop.call_later(50, device.release)
            monkeypatch.setattr(loop, "time", lambda now=loop.time: now() + 200)
            await sleeping
            assert cache.tier == "host"
            await manager.wake()
