"""Copies and forward passes that are slow, or fail."""

import asyncio
import gc

import pytest
from rigs import FULL, config_of, device_pages, idle, prompt, rig, stays_pending, until
from view_bytes import read_view, write_view

import kvflow
from kvflow.testing import FakeEngine


async def push_to_host(manager, engine, tokens, pages):
    await engine.serve(tokens)
    await engine.serve(prompt(9, pages * 16))
    await idle(manager)


async def test_a_cancelled_load_keeps_its_pages_until_it_ends(control):
    async with rig(pages=64, host_pages=256, **control.options) as (manager, engine):
        tokens = prompt(1, 129)
        for _ in range(20):
            await push_to_host(manager, engine, tokens[:128], 64)
            control.hold("host_to_device")
            task = asyncio.create_task(manager.acquire(tokens))
            await until(lambda: manager.stats().tiers["host"].pages_in_use >= 8)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert device_pages(manager) >= 8
            assert manager.free_pages()["full"] <= 56
            control.release()
            await idle(manager)
            await until(lambda: manager.free_pages() == {"full": 64})
        assert await engine.serve(tokens) == 128


async def test_a_page_under_a_write_is_not_given_to_the_next_request(control):
    async with rig(pages=8, host_pages=32, **control.options) as (_, engine):
        control.hold("device_to_host")
        await engine.serve(prompt(1, 128))
        second = asyncio.create_task(engine.serve(prompt(2, 128)))
        assert await stays_pending(second)
        control.release()
        await second
        assert await engine.serve(prompt(1, 128)) == 127


async def test_pages_wait_for_the_forward_pass_of_the_request_that_had_them(control):
    async with rig(pages=4, **control.options) as (manager, engine):
        first = await manager.acquire(prompt(1, 64))
        await first.reserve(64)
        control.hold("fence")
        release = asyncio.create_task(first.release_resources())
        second = asyncio.create_task(engine.serve(prompt(2, 64)))
        assert await stays_pending(second)
        assert first.state == "draining"
        control.release()
        await asyncio.gather(release, second)


async def test_a_hit_on_another_stream_waits_for_the_pass_that_writes_it(driver):
    writer, reader = driver.stream(), driver.stream()
    async with rig(device="cuda:0") as (manager, _):
        pool = manager.pool(0)
        async with manager.request(prompt(1, 16), stream=writer) as first:
            await first.reserve(16)
            writer.hold()
            writer.write(
                pool.address + int(first.page_table(0)[0]) * pool.strides[0], b"\x07" * 256
            )
            await first.commit(prompt(1, 16))
            hit = asyncio.create_task(manager.acquire(prompt(1, 17), stream=reader))
            assert await stays_pending(hit)
            writer.release()
            async with await hit as second:
                assert read_view(pool, second.page_table(0)[0]).tobytes() == b"\x07" * 256


async def test_a_failed_load_is_a_miss_and_exposes_nothing(control):
    async with rig(pages=9, host_pages=64, **control.options) as (manager, engine):
        tokens = prompt(1, 129)
        await push_to_host(manager, engine, tokens[:128], 9)
        async with manager.request(prompt(5, 144)) as marker:
            await marker.reserve(144)
            for page in marker.page_table(0):
                write_view(manager.pool(0), page, values=-1.0)
        await idle(manager)
        control.fail_next("host_to_device", after=2)
        assert await engine.serve(tokens) <= 32
        assert manager.stats().errors >= 1
        control.release()


async def test_a_failed_write_loses_only_a_hit(control):
    async with rig(pages=8, host_pages=64, **control.options) as (manager, engine):
        control.fail_next("device_to_host")
        await push_to_host(manager, engine, prompt(1, 128), 8)
        assert manager.stats().tiers["host"].errors >= 1
        assert await engine.serve(prompt(1, 128)) < 127


async def test_a_failed_spill_leaves_the_suspended_request_whole(control):
    async with rig(pages=8, host_pages=64, **control.options) as (manager, engine):
        async with manager.request(prompt(1, 90)) as cache:
            await engine.feed(cache, prompt(1, 90))
            await cache.suspend()
            control.fail_next("device_to_host")
            await engine.serve(prompt(2, 128))
            assert (cache.tier, manager.stats().errors > 0) == ("host", True)
            control.release()
            await cache.resume()
            engine.check(cache, prompt(1, 90))


async def test_resuming_during_a_spill_does_not_leave_a_torn_copy(control):
    tokens = prompt(1, 30)
    async with rig(pages=8, host_pages=64, **control.options) as (manager, engine):
        async with manager.request(tokens[:20], max_new_tokens=10) as cache:
            await engine.feed(cache, tokens[:20])
            await cache.suspend()
            control.hold("device_to_host")
            other = asyncio.create_task(engine.serve(prompt(2, 128)))
            assert await stays_pending(other)
            await cache.resume()
            control.release()
            await engine.feed(cache, tokens)
            await cache.suspend()
            await other
            await cache.resume()
            engine.check(cache, tokens)


async def test_without_a_lower_tier_a_suspended_request_keeps_its_room(device_name):
    async with rig(pages=8, device=device_name) as (manager, engine):
        async with manager.request(prompt(1, 90)) as cache:
            await engine.feed(cache, prompt(1, 90))
            await cache.suspend()
            other = asyncio.create_task(engine.serve(prompt(2, 128)))
            assert await stays_pending(other)
            await cache.resume()
            engine.check(cache, prompt(1, 90))
        await other


async def test_pages_are_written_down_ahead_of_need(control):
    async with rig(pages=64, host_pages=256, **control.options) as (manager, engine):
        for number in range(8):
            await engine.serve(prompt(number, 128))
        await idle(manager)
        control.hold("device_to_host")
        await asyncio.wait_for(engine.serve(prompt(8, 128)), 10)
        control.release()


async def test_a_sticky_error_reaches_every_waiter_and_the_manager_closes(driver):
    async with kvflow.KVCacheManager(
        config_of(pages=16, host_pages=64, device="cuda:0")
    ) as manager:
        engine = FakeEngine(manager)
        await push_to_host(manager, engine, prompt(1, 64), 16)
        running = await manager.acquire(prompt(2, 64))
        driver.hold_copies()
        waiters = [
            asyncio.create_task(engine.serve(prompt(n, size))) for n, size in ((1, 65), (3, 250))
        ]
        assert await stays_pending(waiters[0])
        driver.poison()
        for waiter in waiters:
            with pytest.raises(kvflow.DeviceError):
                await waiter
        with pytest.raises(kvflow.DeviceError):
            await running.reserve(1)
        with pytest.raises(kvflow.DeviceError):
            await manager.acquire([1])
    assert (running.state, manager.stats().pages_in_use) == ("released", 0)


@pytest.mark.parametrize("nth", [1, 2, 3])
@pytest.mark.parametrize("call", ["cuMemSetAccess", "cuMemHostRegister", "cuStreamCreate"])
async def test_a_failure_while_opening_rolls_back_whole(driver, tmp_path, call, nth):
    config = config_of(device="cuda:0", host_pages=8, disk_path=tmp_path, disk_size="4MiB")
    driver.fail(call, nth)
    try:
        async with kvflow.KVCacheManager(config):
            assert nth > 1
    except kvflow.DeviceError as error:
        assert call in str(error)  # noqa: PT017
    await until(lambda: not driver.live_handles())
    driver.release_everything()
    async with kvflow.KVCacheManager(config) as manager:
        assert await FakeEngine(manager).serve(prompt(1, 40)) == 0


@pytest.mark.parametrize("state_bytes", [1001, 70 << 20])
async def test_odd_and_huge_pages_cross_every_tier(device_name, tmp_path, state_bytes):
    layer, room = kvflow.Recurrent(state_bytes), state_bytes + 16
    options = {"device_size": 2 * room, "disk_path": tmp_path, "disk_size": 4 * room + (4 << 20)}
    for host_size, tier in ((room, "host"), (0, "disk")):
        async with rig(
            layer, device=device_name, host_size=host_size, io_timeout=30, **options
        ) as (manager, engine):
            async with manager.request([1, 2, 3]) as cache:
                await engine.feed(cache, [1, 2, 3])
                await cache.suspend()
                async with manager.request([4]):
                    assert cache.tier == tier
                await cache.resume()
                engine.check(cache, [1, 2, 3])


async def test_pages_past_four_gibibytes_move_exactly(driver):
    layer = kvflow.Attention(kv_heads=64, head_dim=256, dtype="float16")
    options = {"device": "cuda:0", "device_size": (4096 + 4) << 20, "host_size": "4MiB"}
    async with rig(layer, **options) as (manager, engine):
        async with manager.request(prompt(1, 4096 * 16)) as filler:
            await filler.reserve(4096 * 16)
            async with manager.request(prompt(2, 40)) as cache:
                await engine.feed(cache, prompt(2, 40))
                assert cache.page_table(0).min() > 4096
                await cache.suspend()
                await engine.serve(prompt(3, 48))
                await cache.resume()
                engine.check(cache, prompt(2, 40))


async def test_ranks_agree_on_the_smaller_hit(control):
    tokens = prompt(1, 140)
    options = {"pages": 12, "host_pages": 64}
    async with rig(**options) as good, rig(**options, **control.options) as bad:
        for manager, engine in (good, bad):
            await engine.serve(tokens[:128])
            await engine.serve(prompt(9, 9 * 16))
            await idle(manager)
        control.fail_next("host_to_device")
        caches = [await manager.acquire(tokens) for manager, _ in (good, bad)]
        control.release()
        agreed = min(cache.reused_tokens for cache in caches) - 3
        assert 0 < agreed < caches[0].reused_tokens == 128
        for cache, (manager, engine) in zip(caches, (good, bad), strict=True):
            assert await cache.limit_reuse(agreed) == cache.committed_tokens == agreed
            await cache.reserve(len(tokens) - agreed)
            manager.audit()  # No page that is about to be written is shared.
            await engine.feed(cache, tokens)
            await cache.release_resources()
            assert manager.stats().reused_tokens == agreed


async def test_auto_says_what_it_chose_and_cuda_without_one_is_clear(driver):
    async with rig(FULL, device="auto") as (manager, _):
        assert manager.device == "cuda:0"
    driver.configure(gpus=0)
    async with rig(FULL, device="auto") as (manager, _):
        assert manager.device == "cpu"
    with pytest.raises(kvflow.DeviceError, match="cpu"):
        kvflow.KVCacheManager(config_of(device="cuda"))


async def test_a_batch_with_no_stream_waits_for_the_stream_of_its_rows(driver):
    writer, reader = driver.stream(), driver.stream()
    async with (
        rig(device="cuda:0") as (manager, _),
        manager.request(prompt(1, 16), stream=writer) as first,
    ):
        batch = manager.batch([first])
        await batch.reserve(16)
        writer.hold()
        await batch.commit(prompt(1, 16), 16)
        hit = asyncio.create_task(manager.acquire(prompt(1, 17), stream=reader))
        assert await stays_pending(hit)
        writer.release()
        async with await hit as second:
            batch.add(second)
            with pytest.raises(kvflow.InvalidArgumentError, match="different streams"):
                await batch.reserve(0)
            await batch.reserve(0, stream=writer)


async def test_a_row_that_ran_elsewhere_in_between_drains_on_its_batchs_stream(driver):
    ours, other = driver.stream(), driver.stream()
    async with rig(device="cuda:0") as (manager, _):
        cache = await manager.acquire(prompt(1, 16), max_new_tokens=1)
        batch = manager.batch([cache], stream=ours)
        await cache.reserve(16, stream=other)
        await cache.commit(prompt(1, 16))
        await batch.reserve(1)
        ours.hold()
        release = asyncio.create_task(cache.release_resources())
        assert await stays_pending(release)
        ours.release()
        await release


@pytest.mark.parametrize("host_pages", [64, 80, 96])
async def test_making_room_for_a_hit_does_not_evict_it_from_a_small_host(host_pages):
    tokens = prompt(1, 64 * 16)
    async with rig(pages=64, host_pages=host_pages) as (manager, engine):
        await push_to_host(manager, engine, tokens, 64)
        cached = await manager.probe(tokens)
        assert await engine.serve(tokens) == cached > 48 * 16


async def test_a_request_that_ends_while_its_stream_is_capturing_is_still_released(driver):
    stream = driver.stream()
    async with rig(device="cuda:0", stream=stream) as (manager, _):
        cache = await manager.acquire(prompt(1, 32))
        await cache.reserve(32)
        stream.hold()
        await cache.commit(prompt(1, 32))
        stream.capture()
        releasing = asyncio.create_task(cache.release_resources())
        assert await stays_pending(releasing)
        stream.capture(False)
        stream.release()
        await releasing
        assert (cache.state, manager.stats().pages_in_use) == ("released", 0)


async def test_a_dropped_batch_keeps_its_tables_until_its_forward_pass_has_run(driver):
    stream = driver.stream()
    async with rig(device="cuda:0", stream=stream) as (manager, _):
        async with manager.request(prompt(1, 5)) as cache:
            batch = manager.batch([cache])
            await batch.reserve(5)
            address = batch.tables(0, on_device=True).lengths.address
            stream.synchronize()
            stream.hold()
            lengths = stream.read(address, 4)
            await batch.commit(prompt(1, 5), counts=[5])
            mapped = driver.live_handles()["mappings"]
            del batch
            await asyncio.sleep(0.1)
            gc.collect()
            still_mapped = driver.live_handles()["mappings"]
            stream.release()
        assert (still_mapped, lengths.view("int32")[0]) == (mapped, 5)
        await until(lambda: driver.live_handles()["mappings"] < mapped)
