"""The cuda device's ordering and failures, over the stand-in driver."""

import asyncio
import re
import time
import types
from pathlib import Path

import anyio
import attrs
import numpy as np
import pytest
import standin
from cuda.bindings import driver as cuda
from device_kit import (
    GIB,
    KIB,
    MIB,
    copy,
    fence,
    noise,
    opened,
    pages,
    read,
    still_running,
    write,
)
from view_bytes import read_view

from kvflow.devices import completions
from kvflow.devices.cuda import device as cuda_device
from kvflow.devices.cuda import memory as cuda_memory
from kvflow.devices.device import Route
from kvflow.devices.selection import select_device
from kvflow.errors import DeviceError, InvalidArgumentError

DOWN, UP = Route.DEVICE_TO_HOST, Route.HOST_TO_DEVICE


@pytest.fixture
async def device(driver):
    async with opened("cuda:0") as device:
        yield device
        driver.release_everything()


@pytest.fixture
def pool(device):
    return device.allocate(MIB)


@pytest.fixture
def host(device):
    return device.allocate_host(MIB)


def lasting_handles(driver):
    return driver.live_handles() | {"events": "pooled"}


@pytest.mark.parametrize(
    ("settings", "batches", "singles"),
    [
        ({"version": 12040}, 0, 8),
        ({"version": 12080}, 1, 0),
        ({"version": 13000}, 1, 0),
        ({"host_pointers": 0}, 0, 8),
    ],
)
async def test_each_driver_gets_the_copy_call_that_it_has(driver, settings, batches, singles):
    driver.configure(**settings)
    async with opened("cuda") as device:
        pool, host = device.allocate(MIB), device.allocate_host(MIB)
        write(pool, 0, noise(MIB))
        assert await copy(device, DOWN, pages(pool, host, 8, MIB // 8)) is None
        assert read(host, 0, MIB) == noise(MIB)
    assert driver.calls("cuMemcpyBatchAsync") == batches
    assert driver.calls("cuMemcpyAsync") == singles


@pytest.mark.parametrize("route", [DOWN, Route.DEVICE_TO_DEVICE], ids=lambda route: route.name)
async def test_a_copy_from_the_device_follows_every_fence(driver, device, pool, host, route):
    target = host if route == DOWN else device.allocate(MIB)
    streams = [driver.stream(), driver.stream(), driver.default_stream]
    for index, stream in enumerate(streams):
        stream.hold()
        stream.write(pool.address + index, b"abc"[index : index + 1])
    fences = [fence(device, stream) for stream in streams]
    copied = copy(device, route, pages(pool, target, 1, 3))
    for index in (2, 0, 1):
        assert await still_running(copied, fences[index])
        streams[index].release()
        assert await fences[index] is None
    assert await copied is None
    assert read(target, 0, 3) == b"abc"


async def test_held_work_delays_no_other_stream(driver, device, pool, host):
    slow = driver.stream()
    slow.hold()
    held = [fence(device, slow), copy(device, DOWN, pages(pool, host, 1, KIB))]
    assert await fence(device, driver.stream()) is None
    assert await copy(device, UP, [(host.address + KIB, pool.address + KIB, KIB)]) is None
    assert await still_running(*held)


async def test_more_busy_streams_than_waiter_threads_all_report(driver, device):
    streams = [driver.stream() for _ in range(70)]
    for stream in streams:
        stream.hold()
    fences = [fence(device, stream) for stream in streams]
    assert await still_running(*fences)
    driver.release_everything()
    assert await asyncio.gather(*fences) == [None] * 70


async def test_fences_reuse_one_event_and_never_poll(driver, device):
    stream = driver.stream()
    for _ in range(200):
        await fence(device, stream)
    assert driver.calls("cuEventCreate") == 1
    assert driver.calls("cuEventSynchronize") == 200


async def test_a_stream_is_taken_in_every_usual_form(driver, device):
    stream = driver.stream()
    stream.hold()
    forms = [
        stream,
        stream.handle,
        np.uint64(stream.handle),
        cuda.CUstream(stream.handle),
        types.SimpleNamespace(__cuda_stream__=(0, stream.handle)),
        types.SimpleNamespace(cuda_stream=stream.handle),
    ]
    fences = [fence(device, form) for form in forms]
    assert await still_running(*fences)
    stream.release()
    assert await asyncio.gather(*fences) == [None] * len(forms)


@pytest.mark.parametrize(
    "stream",
    ["main", 1.0, True, -1, 7, 2**64, 1 << 40, types.SimpleNamespace(__cuda_stream__=lambda: 5)],
)
async def test_a_bad_stream_is_refused(device, stream):
    with pytest.raises(InvalidArgumentError, match="stream"):
        device.fence(stream, pytest.fail)
    with pytest.raises(InvalidArgumentError, match="stream"):
        device.mirror(8).upload(np.array([[0, 8]]), stream)
    assert device.failure is None


async def test_a_graph_capture_is_neither_joined_nor_broken(driver, device, pool, host):
    capturing = driver.stream()
    capturing.capture()
    with pytest.raises(InvalidArgumentError, match="graph"):
        device.fence(capturing, pytest.fail)
    assert await copy(device, UP, pages(host, pool, 1, KIB)) is None


@pytest.mark.parametrize("context", [0, 0xABC000])
async def test_the_threads_context_is_left_as_found(driver, context):
    cuda.cuCtxSetCurrent(context)
    try:
        async with opened("cuda:0") as device:
            pool, host = device.allocate(KIB), device.allocate_host(KIB)
            await copy(device, UP, pages(host, pool, 2, 8))
            device.mirror(8).upload(np.array([[0, 8]]), None)
            await fence(device, None)
            assert int(cuda.cuCtxGetCurrent()[1]) == context
        assert int(cuda.cuCtxGetCurrent()[1]) == context
    finally:
        cuda.cuCtxSetCurrent(0)


async def test_a_pool_of_80_gib_maps_and_unmaps_at_its_end(driver, device):
    pool = device.allocate(80 * GIB)
    write(pool, 80 * GIB - 2, b"ok")
    with pytest.raises(DeviceError, match="are free"):
        device.allocate(80 * GIB)
    pool.resize(GIB)
    assert driver.live_handles()["mappings"] == GIB // cuda_memory.DEVICE_PIECE_BYTES
    assert device.allocate(80 * GIB).size == 80 * GIB


async def test_a_copy_may_cross_from_piece_to_piece(monkeypatch, device):
    monkeypatch.setattr(cuda_memory, "DEVICE_PIECE_BYTES", 2 * MIB)
    monkeypatch.setattr(cuda_memory, "HOST_PIECE_BYTES", MIB)
    pool, host = device.allocate(3 * MIB), device.allocate_host(MIB + 1)
    pool.resize(8 * MIB)
    host.resize(8 * MIB)
    data = noise(7 * MIB)
    write(host, 5, data)
    assert await copy(device, UP, [(host.address + 5, pool.address + 999, len(data))]) is None
    assert read(pool, 999, len(data)) == data


@pytest.mark.parametrize("nth", [1, 3])
@pytest.mark.parametrize(
    ("kind", "call"),
    [
        ("allocate", "cuMemCreate"),
        ("allocate", "cuMemMap"),
        ("allocate", "cuMemSetAccess"),
        ("allocate", "cuMemsetD8Async"),
        ("allocate_host", "cuMemHostRegister"),
    ],
)
async def test_memory_that_is_half_taken_rolls_back_whole(
    monkeypatch, driver, device, kind, call, nth
):
    monkeypatch.setattr(cuda_memory, "DEVICE_PIECE_BYTES", 2 * MIB)
    monkeypatch.setattr(cuda_memory, "HOST_PIECE_BYTES", 2 * MIB)
    memory = getattr(device, kind)(MIB)
    write(memory, 0, b"kept")
    before = driver.live_handles()
    for attempt in (getattr(device, kind), memory.resize):
        driver.fail(call, nth=nth, code=standin.OUT_OF_MEMORY)
        with pytest.raises(DeviceError, match=f"{call} failed.*OUT_OF_MEMORY.*smaller size"):
            attempt(10 * MIB)
        assert driver.live_handles() == before
    assert memory.size == MIB
    memory.resize(10 * MIB)
    assert read(memory, 0, 10 * MIB) == b"kept".ljust(10 * MIB, b"\0")


@pytest.mark.parametrize(
    "call", ["cuMemAddressReserve", "cuMemSetAccess", "cuStreamCreate", "cuStreamSynchronize"]
)
async def test_a_mirror_that_is_half_made_rolls_back_whole(driver, device, call):
    before = driver.live_handles()
    driver.fail(call)
    with pytest.raises(DeviceError, match=call):
        device.mirror(KIB)
    assert driver.live_handles() == before


async def test_a_piece_that_would_not_unmap_goes_later(driver, device, pool):
    driver.fail("cuMemUnmap")
    pool.resize(0)
    assert (pool.size, driver.live_handles()["mappings"]) == (0, 1)
    pool.close()
    assert "mappings" not in driver.live_handles()


@pytest.mark.parametrize(
    ("call", "nth"),
    [
        ("cuDevicePrimaryCtxRetain", 1),
        ("cuDevicePrimaryCtxRetain", 2),
        ("cuStreamCreate", 3),
        ("cuMemHostRegister", 1),
    ],
)
async def test_a_failed_open_rolls_back_whole(driver, call, nth):
    device = select_device("cuda:0")
    driver.fail(call, nth=nth)
    with pytest.raises(DeviceError, match=call):
        device.open()
    assert driver.live_handles() == {}
    await device.aclose()


@pytest.mark.parametrize("call", ["cuStreamWaitEvent", "cuEventCreate", "cuMemcpyAsync"])
async def test_an_enqueue_that_starts_nothing_raises(driver, device, pool, host, call):
    stream = driver.stream()
    stream.hold()
    stream.write(pool.address, b"late")
    fence(device, stream)
    before = lasting_handles(driver)
    driver.fail(call)
    with pytest.raises(DeviceError, match="starting a copy"):
        device.copy(DOWN, np.array(pages(pool, host, 1, 4), np.uint64), pytest.fail)
    assert lasting_handles(driver) == before
    again = copy(device, DOWN, pages(pool, host, 1, 4))
    assert await still_running(again)
    stream.release()
    assert await again is None
    assert read(host, 0, 4) == b"late"


@pytest.mark.parametrize("record_fails", [False, True])
@pytest.mark.parametrize("version", [12040, 13000])
async def test_a_half_started_batch_fails_only_once_that_half_has_ended(
    driver, version, record_fails
):
    driver.configure(version=version)
    async with opened("cuda:0") as device:
        pool, host = device.allocate(KIB), device.allocate_host(KIB)
        write(pool, 0, b"abcd")
        driver.hold_copies(DOWN)
        driver.fail("cuMemcpyAsync", nth=3)
        driver.fail("cuMemcpyBatchAsync")
        driver.fail("cuEventRecord", times=record_fails)
        copied = copy(device, DOWN, pages(pool, host, 4, 1))
        assert await still_running(copied)
        driver.release_copies()
        assert isinstance(await copied, DeviceError)
        assert read(host, 0, 4) == b"ab\0\0"
        assert device.failure is None


async def test_a_sticky_error_fails_every_waiter_and_the_device_still_closes(
    driver, device, pool, host
):
    stream = driver.stream()
    stream.hold()
    driver.hold_copies()
    waiters = [fence(device, stream), copy(device, DOWN, pages(pool, host, 2, KIB))]
    waiters.append(copy(device, UP, pages(host, pool, 2, KIB)))
    failure_seen = asyncio.Future()
    device.fence(stream, lambda _: failure_seen.set_result(device.failure))
    driver.poison()
    for error in [*await asyncio.gather(*waiters), await failure_seen]:
        assert isinstance(error, DeviceError)
        assert "ILLEGAL_ADDRESS" in str(error)
    with pytest.raises(DeviceError, match="restart"):
        device.fence(None, pytest.fail)
    await device.aclose()
    assert driver.live_handles() == {}


async def test_a_sticky_error_is_noticed_by_the_next_call(driver, device):
    driver.poison()
    with pytest.raises(DeviceError, match="ILLEGAL_ADDRESS"):
        device.fence(None, pytest.fail)
    assert device.failure is not None


async def test_closing_over_a_hung_copy_returns_and_frees_only_when_it_ends(
    monkeypatch, driver, device, pool, host
):
    monkeypatch.setattr(completions, "CLOSE_SECONDS", 0.05)
    driver.hold_copies()
    copied = copy(device, DOWN, pages(pool, host, 2, KIB))
    await device.aclose()
    assert "closed" in str(copied.result())
    assert driver.live_handles()["mappings"] == 1
    driver.release_copies()
    with anyio.fail_after(10):
        while driver.live_handles():
            await anyio.sleep(0.005)


async def test_each_queued_step_reads_the_table_that_was_uploaded_for_it(driver, device):
    mirror, stream = device.mirror(8), driver.stream()
    address = mirror.view(0, (2,), "int32").address
    stream.hold()
    seen = []
    for step in range(1, 21):
        mirror.host[:] = step
        mirror.upload(np.array([[0, 2], [4, 4]]), stream)
        seen.append(stream.read(address, 8))
    stream.release()
    await fence(device, stream)
    assert [one.tolist() for one in seen] == [[n, n, 0, 0, n, n, n, n] for n in range(1, 21)]


async def test_an_upload_from_another_thread_may_end_before_its_call_returns(
    driver, device, monkeypatch
):
    mirror, stream, workers = device.mirror(8), driver.stream(), device._workers

    def upload_and_linger(*arguments):
        status = workers.cuda.upload(*arguments)
        time.sleep(0.1)
        return status

    slow = types.SimpleNamespace(upload=upload_and_linger)
    with monkeypatch.context() as patch:
        patch.setattr(device, "_workers", attrs.evolve(workers, cuda=slow))
        await asyncio.to_thread(mirror.upload, np.array([[0, 8]]), stream)
    mirror.close()
    await fence(device, stream)
    assert "mappings" not in driver.live_handles()


async def test_a_mirror_closed_under_an_upload_stays_mapped_until_it_ends(driver, device):
    mirror, stream = device.mirror(8), driver.stream()
    stream.hold()
    mirror.upload(np.array([[0, 8]]), stream)
    mirror.close()
    assert driver.live_handles()["mappings"] == 1
    stream.release()
    await fence(device, stream)
    assert "mappings" not in driver.live_handles()


async def test_a_dropped_mirror_stays_mapped_for_the_kernels_before_the_next_fence(driver, device):
    mirror, stream = device.mirror(8), driver.stream()
    mirror.host[:] = 7
    mirror.upload(np.array([[0, 8]]), stream)
    stream.hold()
    seen = stream.read(mirror.view(0, (2,), "int32").address, 8)
    del mirror
    await asyncio.sleep(0.02)
    fenced = fence(device, stream)
    stream.release()
    await fenced
    assert seen.tolist() == [7] * 8
    assert "mappings" not in driver.live_handles()


async def test_uploads_to_a_hung_stream_are_bounded_and_failures_return_their_slots(
    monkeypatch, driver
):
    monkeypatch.setattr(cuda_device, "RING_BYTES", 256 * KIB)
    async with opened("cuda:0") as device:
        mirror, stream, whole = device.mirror(8), driver.stream(), np.array([[0, 8]])
        for call in ["cuEventCreate"] * 4 + ["cuMemcpyAsync"] * 4:
            driver.fail(call)
            with pytest.raises(DeviceError, match="uploading"):
                mirror.upload(whole, stream)
        await fence(device, stream)
        monkeypatch.setattr(cuda_device, "UPLOAD_SECONDS", 0.02)
        stream.hold()
        mirror.host[:] = 1
        for _ in range(4):
            mirror.upload(whole, stream)
        with pytest.raises(DeviceError, match="earlier table uploads"):
            mirror.upload(whole, stream)
        stream.release()
        await fence(device, stream)
        assert read_view(mirror.view(0, (1,), "int32")) == 0x01010101


async def test_a_forked_child_gets_no_pinned_memory(host):
    """Otherwise each fork would copy the whole host tier."""
    smaps = Path("/proc/self/smaps").read_text()
    regions = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", smaps, re.MULTILINE | re.DOTALL)
    (flags,) = (one for low, high, one in regions if int(low, 16) <= host.address < int(high, 16))
    assert "dc" in flags.split()


async def test_views_describe_gpu_memory(device, pool, host):
    view = pool.view(16, (2, 3), (64, 2), "float16")
    assert view.__dlpack_device__() == (2, 0)
    assert view.__cuda_array_interface__ == {
        "version": 3,
        "data": (pool.address + 16, False),
        "shape": (2, 3),
        "strides": (64, 2),
        "typestr": "<f2",
    }
    assert not hasattr(view, "__array_interface__")
    assert not hasattr(host.view(0, (1,), (1,), "uint8"), "__cuda_array_interface__")


def test_the_stand_in_enforces_the_drivers_rules(driver):
    assert cuda.cuStreamCreate(1)[0] == cuda.CUresult.CUDA_ERROR_INVALID_CONTEXT
    cuda.cuCtxPushCurrent(cuda.cuDevicePrimaryCtxRetain(0)[1])
    assert cuda.cuMemAddressReserve(KIB, 0, 0, 0)[0]
    address = cuda.cuMemAddressReserve(2 * MIB, 0, 0, 0)[1]
    assert cuda.cuMemcpyAsync(address, address, 1, 0)[0]
    assert driver.live_handles() == {"contexts": 1, "reservations": 1}
    cuda.cuMemAddressFree(address, 2 * MIB)
    cuda.cuCtxPopCurrent()
    cuda.cuDevicePrimaryCtxRelease(0)
    assert len(driver.take_violations()) == 3
