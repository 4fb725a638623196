"""The CUDA driver's rules, as an engine meets them through the manager."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cuda
from device_kit import KIB, MIB, copy, noise, opened, pages, read, write
from rigs import config_of, idle, prompt, stays_pending
from view_bytes import read_view

import kvflow
from kvflow.cli.bench.limits import memory_limit
from kvflow.devices.cuda import memory as cuda_memory
from kvflow.devices.device import Route

IMPLICIT_CAPTURE = 906


@pytest.fixture
async def manager(driver):
    async with kvflow.KVCacheManager(config_of(device="cuda:0", host_pages=64)) as manager:
        yield manager
        driver.release_everything()


def capture_mode():
    mode = cuda.cuThreadExchangeStreamCaptureMode(cuda.CUstreamCaptureMode(0))[1]
    cuda.cuThreadExchangeStreamCaptureMode(mode)
    return int(mode)


@pytest.mark.parametrize("size", ["8MiB", "40MiB"], ids=["on the loop", "on a thread"])
@pytest.mark.parametrize("tier", ["device", "host"])
async def test_a_resize_leaves_a_capture_whole(driver, manager, tier, size):
    driver.stream().capture()
    await manager.resize(tier, size)
    await manager.resize(tier, "4KiB")
    assert driver.take_violations() == []
    assert capture_mode() == 0


async def test_a_batchs_first_tables_leave_a_capture_whole(driver, manager):
    stream = driver.stream()
    async with manager.request(prompt(1, 20), stream=stream) as cache:
        batch = manager.batch([cache])
        await batch.reserve(20)
        driver.stream().capture()
        lengths = batch.tables(0, on_device=True).lengths
        stream.synchronize()
        assert read_view(lengths)[0] == 20


@pytest.mark.parametrize(
    "collect", [gc.collect, lambda: asyncio.to_thread(gc.collect)], ids=["here", "on a thread"]
)
async def test_collecting_a_batch_leaves_a_capture_whole(driver, manager, collect):
    mappings = driver.live_handles()["mappings"]
    async with manager.request(prompt(1, 20)) as cache:
        cycle = [manager.batch([cache])]
        cycle.append(cycle)
        cycle[0].tables(0, on_device=True)
    await idle(manager)
    driver.stream().capture()
    del cycle
    if asyncio.iscoroutine(collecting := collect()):
        await collecting
    assert driver.live_handles()["mappings"] == mappings
    assert capture_mode() == 0


async def test_opening_and_closing_leave_a_capture_whole(driver):
    driver.stream().capture()
    async with kvflow.KVCacheManager(config_of(device="cuda:0", host_pages=4)):
        pass
    assert driver.take_violations() == []


async def test_the_default_stream_is_refused_and_not_lost_while_another_captures(driver, manager):
    capturing, tokens = driver.stream(blocking=True), prompt(1, 20)
    async with manager.request(tokens) as cache, manager.request(prompt(2, 20)) as other:
        await cache.reserve(20)
        await other.reserve(20)
        batch = manager.batch([cache])
        capturing.capture()
        with pytest.raises(kvflow.InvalidArgumentError, match="graph"):
            await cache.commit(tokens)
        with pytest.raises(kvflow.InvalidArgumentError, match="graph"):
            batch.tables(0, on_device=True)
        await other.release_resources()
        capturing.capture(False)
        await cache.commit(tokens)
    async with manager.request(tokens) as again:
        assert again.reused_tokens == 19


async def test_the_per_thread_stream_of_another_thread_is_waited_for(driver, manager):
    stream = driver.per_thread_stream
    with ThreadPoolExecutor(1) as engine:
        cache = await manager.acquire(prompt(1, 20), stream=stream)
        await cache.reserve(20)
        engine.submit(stream.hold).result()
        released = asyncio.ensure_future(cache.release_resources())
        assert await stays_pending(released)
        engine.submit(stream.release).result()
        await released


async def test_tables_reach_the_per_thread_stream_of_another_thread_in_order(driver, manager):
    stream = driver.per_thread_stream
    with ThreadPoolExecutor(1) as engine:
        async with manager.request(prompt(1, 20), stream=stream) as cache:
            batch = manager.batch([cache], max_rows=1)
            await batch.reserve(7)
            lengths = batch.tables(0, on_device=True).lengths
            stream.synchronize()
            engine.submit(stream.hold).result()
            seen = [engine.submit(stream.read, lengths.address, 4).result()]
            await batch.reserve(20)
            batch.tables(0, on_device=True)
            seen.append(engine.submit(stream.read, lengths.address, 4).result())
            await asyncio.sleep(0.02)
            engine.submit(stream.release).result()
            engine.submit(stream.synchronize).result()
    assert [one[0] for one in seen] == [7, 20]


async def test_the_benchmarks_plain_copy_stays_within_each_registration(monkeypatch, driver):
    monkeypatch.setattr(cuda_memory, "HOST_PIECE_BYTES", MIB)
    async with opened("cuda:0") as device:
        host, data = device.allocate_host(3 * MIB + KIB), noise(3 * MIB + KIB)
        write(host, 0, data)
        with memory_limit(device, host) as limit:
            write(host, 0, bytes(host.size))
            limit.write()
        assert read(host, 0, host.size) == data


async def copy_in_parts(count):
    async with opened("cuda:0") as device:
        pool, host, data = device.allocate(MIB), device.allocate_host(MIB), noise(16 * count)
        write(host, 0, data)
        assert await copy(device, Route.HOST_TO_DEVICE, pages(host, pool, count, 16)) is None
        assert read(pool, 0, len(data)) == data


async def test_a_huge_load_goes_in_batches_that_the_driver_survives(driver):
    await copy_in_parts(65_536)
    assert (driver.largest("batch"), driver.calls("cuMemcpyBatchAsync")) == (1024, 64)


@pytest.mark.parametrize(
    ("setting", "batches", "singles"), [("0", 0, 9), (" 4 ", 2, 1), ("", 1, 0)]
)
async def test_batches_can_be_made_smaller_or_turned_off(
    monkeypatch, driver, setting, batches, singles
):
    monkeypatch.setenv("KVFLOW_CUDA_MAX_BATCH", setting)
    await copy_in_parts(9)
    assert (driver.calls("cuMemcpyBatchAsync"), driver.calls("cuMemcpyAsync")) == (batches, singles)


@pytest.mark.parametrize("setting", ["off", "-1", "1e3", "9" * 30])
async def test_a_bad_batch_size_is_refused(monkeypatch, driver, setting):
    monkeypatch.setenv("KVFLOW_CUDA_MAX_BATCH", setting)
    with pytest.raises(kvflow.ConfigError, match="KVFLOW_CUDA_MAX_BATCH"):
        await copy_in_parts(1)


async def test_a_later_batch_that_fails_is_reported_once_the_earlier_ones_have_ended(driver):
    async with opened("cuda:0") as device:
        pool, host = device.allocate(MIB), device.allocate_host(MIB)
        driver.hold_copies()
        driver.fail("cuMemcpyAsync")
        copied = copy(device, Route.HOST_TO_DEVICE, pages(host, pool, 1025, 16))
        assert await stays_pending(copied)
        driver.release_copies()
        assert isinstance(await copied, kvflow.DeviceError)


def test_the_stand_in_knows_the_rules_of_capture(driver):
    cuda.cuCtxPushCurrent(cuda.cuDevicePrimaryCtxRetain(0)[1])
    driver.stream(blocking=True).capture()
    assert cuda.cuStreamIsCapturing(0)[0] == IMPLICIT_CAPTURE
    assert driver.take_violations() == []
    assert cuda.cuMemHostRegister(np.zeros(8).ctypes.data, 64, 0)[0]
    assert driver.take_violations() == ["cuMemHostRegister broke a graph capture"]
    cuda.cuCtxPopCurrent()
    cuda.cuDevicePrimaryCtxRelease(0)
