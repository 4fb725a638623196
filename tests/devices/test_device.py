"""What every device that holds bytes must do."""

import asyncio
import ctypes
import gc
import mmap
import time

import anyio
import numpy as np
import pytest
import standin
from device_kit import GIB, KIB, MIB, copy, fence, noise, opened, pages, read, write
from view_bytes import read_bytes, read_view, write_bytes, write_view

from kvflow.devices.device import Route
from kvflow.devices.selection import select_device
from kvflow.errors import DeviceError, InvalidArgumentError


@pytest.fixture
async def device(device_name):
    async with opened(device_name) as device:
        yield device


def ends_of(device, route, size):
    on_host = {
        Route.HOST_TO_HOST: (1, 1),
        Route.HOST_TO_DEVICE: (1, 0),
        Route.DEVICE_TO_HOST: (0, 1),
    }
    makers = (device.allocate, device.allocate_host)
    return [makers[side](size) for side in on_host.get(route, (0, 0))]


@pytest.mark.parametrize("route", Route, ids=lambda route: route.name)
async def test_any_size_and_alignment_is_copied_exactly(device, route):
    size = 12 * MIB
    source, destination = ends_of(device, route, size)
    data = noise(size)
    write(source, 0, data)
    random = np.random.default_rng(1)
    lengths = [
        0,
        1,
        15,
        17,
        63,
        1023,
        1024,
        1087,
        4099,
        5 * MIB + 7,
        *random.integers(1, 9999, 300),
    ]
    expected, rows, to = bytearray(size), [], 0
    for length in map(int, lengths):
        start, to = int(random.integers(size - length)), to + int(random.integers(70))
        rows.append((source.address + start, destination.address + to, length))
        expected[to : to + length] = data[start : start + length]
        to += length
    assert await copy(device, route, rows) is None
    assert read(destination, 0, size) == expected


async def test_an_empty_batch_is_complete(device):
    assert not device.copy(Route.DEVICE_TO_HOST, np.empty((0, 3), np.uint64), pytest.fail)


async def test_a_large_ragged_page_goes_past_4_gib_and_back(device):
    size, offset = 40 * MIB + 5, 4 * GIB + 48 * MIB + 3
    # The cpu's addresses past `size` take memory only where they are touched.
    pool = device.allocate(0 if device.name == "cpu" else offset + size + 1)
    try:
        pool.view(offset, (size + 1,), (1,), "uint8")
    except InvalidArgumentError:
        pytest.skip("needs a machine with more than 4 GiB of memory")
    host, data = device.allocate_host(2 * size), noise(size)
    write(host, 0, data)
    there = pool.address + offset
    assert await copy(device, Route.HOST_TO_DEVICE, [(host.address, there, size)]) is None
    assert await copy(device, Route.DEVICE_TO_HOST, [(there, host.address + size, size)]) is None
    assert read(pool, offset - 1, size + 2) == b"\0" + data + b"\0"
    assert read(host, size, size) == data


@pytest.mark.parametrize("kind", ["allocate", "allocate_host"])
async def test_resizing_keeps_the_address_and_the_bytes_and_adds_zeros(device, kind):
    memory = getattr(device, kind)(3 * MIB + 100)
    address = memory.address
    assert address % (4 * KIB) == 0
    assert read(memory, 0, memory.size) == bytes(memory.size)
    await anyio.to_thread.run_sync(memory.resize, 9 * MIB)
    data = noise(9 * MIB)
    write(memory, 0, data)
    memory.resize(MIB + 5)
    assert memory.size == MIB + 5
    memory.resize(9 * MIB)
    assert memory.address == address
    assert read(memory, 0, 9 * MIB) == data[: MIB + 5].ljust(9 * MIB, b"\0")


@pytest.mark.parametrize("kind", ["allocate", "allocate_host"])
async def test_more_than_the_machine_has_is_refused(device, kind):
    with pytest.raises(DeviceError, match="smaller size"):
        getattr(device, kind)(1 << 50)
    memory = getattr(device, kind)(MIB)
    with pytest.raises(DeviceError, match="smaller size"):
        memory.resize(1 << 70)
    with pytest.raises(InvalidArgumentError, match="negative"):
        memory.resize(-1)
    assert memory.size == MIB


async def test_a_view_outlives_its_memory_and_its_device(device):
    memory = device.allocate(MIB)
    view = memory.view(0, (MIB,), (1,), "uint8")
    memory.close()
    with pytest.raises(DeviceError, match="closed"):
        memory.view(0, (1,), (1,), "uint8")
    await device.aclose()
    del memory
    gc.collect()
    write_bytes(view, MIB - 3, b"abc")
    assert read_bytes(view, MIB - 3, 3).tobytes() == b"abc"


async def test_a_strided_view_skips_the_other_layers(device):
    memory = device.allocate(4 * KIB)
    write_view(memory.view(8, (4, 2), (32, 4), "float32"), 2, values=[1.5, 2.5])
    whole = read_view(memory.view(0, (4, 8), (32, 4), "float32"))
    assert whole[2, 2:4].tolist() == [1.5, 2.5]
    assert np.count_nonzero(whole) == 2


async def test_a_mirror_shows_only_what_was_uploaded(device):
    mirror = device.mirror(64)
    table = mirror.view(0, (4, 4), "int32")
    mirror.host.view(np.int32)[:] = np.arange(1, 17)
    mirror.upload(np.array([[4, 8], [20, 0], [60, 4]]), None)
    mirror.host[:] = 0xFF
    await fence(device, None)
    assert read_view(table).ravel().tolist() == [0, 2, 3, *[0] * 12, 16]


@pytest.mark.parametrize("ranges", [[[0, 4], [60, 8]], [[-4, 4]], [[4, -4]], [0, 4]])
async def test_a_mirror_refuses_bad_ranges_whole(device, ranges):
    mirror = device.mirror(64)
    mirror.host[:] = 1
    with pytest.raises(InvalidArgumentError, match="64 table bytes"):
        mirror.upload(np.array(ranges), None)
    await fence(device, None)
    assert not read_view(mirror.view(0, (8,), "int64")).any()


async def test_a_copy_sees_what_was_enqueued_before_a_fence(device):
    size = 8 * MIB
    mirror, host = device.mirror(size), device.allocate_host(size)
    table = mirror.view(0, (size // 4,), "int32")
    for step in range(1, 4):
        mirror.host[:] = step
        mirror.upload(np.array([[0, size]]), None)
    fenced = fence(device, None)
    assert await copy(device, Route.DEVICE_TO_HOST, [(table.address, host.address, size)]) is None
    assert read(host, 0, size) == b"\3" * size
    assert await fenced is None


async def test_an_upload_may_be_larger_than_the_staging_ring(device):
    size = 40 * MIB + 4
    mirror, data = device.mirror(size), noise(size)
    mirror.host[:] = np.frombuffer(data, np.uint8)
    mirror.upload(np.array([[0, size]]), None)
    await fence(device, None)
    assert read_view(mirror.view(0, (size // 4,), "int32")).tobytes() == data


async def test_closing_waits_for_copies_and_then_refuses_more(device):
    source, destination = ends_of(device, Route.DEVICE_TO_HOST, 16 * MIB)
    rows = pages(source, destination, 8, 2 * MIB)
    copies = [copy(device, Route.DEVICE_TO_HOST, [row]) for row in rows]
    await device.aclose()
    assert [one.result() for one in copies] == [None] * 8
    await device.aclose()
    with pytest.raises(DeviceError, match="not open"):
        copy(device, Route.DEVICE_TO_HOST, rows)


async def test_a_cancelled_close_still_calls_every_done(device):
    source, destination = ends_of(device, Route.HOST_TO_HOST, 32 * MIB)
    rows = pages(source, destination, 16, 2 * MIB)
    copies = [copy(device, Route.HOST_TO_HOST, rows) for _ in range(20)]
    with anyio.CancelScope() as scope:
        scope.cancel()
        await device.aclose()
    assert all(one.done() for one in copies)
    assert all(one.result() is None or "closed" in str(one.result()) for one in copies)


async def test_a_done_that_raises_does_not_strand_the_others(device):
    source, destination = ends_of(device, Route.DEVICE_TO_HOST, 2 * MIB)
    first, second = pages(source, destination, 2, MIB)
    reported = asyncio.Queue()
    asyncio.get_running_loop().set_exception_handler(lambda _, info: reported.put_nowait(info))
    device.copy(Route.DEVICE_TO_HOST, np.array([first], np.uint64), lambda _: 1 / 0)
    assert await copy(device, Route.DEVICE_TO_HOST, [second]) is None
    assert isinstance((await reported.get())["exception"], ZeroDivisionError)


def test_copies_complete_under_uvloop(device_name):
    uvloop = pytest.importorskip("uvloop")

    async def round_trip():
        async with opened(device_name) as device:
            source, destination = ends_of(device, Route.DEVICE_TO_HOST, MIB)
            write(source, 0, noise(MIB))
            await copy(device, Route.DEVICE_TO_HOST, pages(source, destination, 4, MIB // 4))
            return read(destination, 0, MIB)

    assert uvloop.run(round_trip()) == noise(MIB)


def resident_pages(address, size):
    states = np.zeros(size // mmap.PAGESIZE, np.uint8)
    arguments = ctypes.c_void_p(address), ctypes.c_size_t(size), ctypes.c_void_p(states.ctypes.data)
    assert ctypes.CDLL(None).mincore(*arguments) == 0
    return int((states & 1).sum())


@pytest.mark.parametrize("kind", ["allocate", "allocate_host"])
async def test_size_zero_gives_all_memory_back_and_an_old_view_works_again(device, kind):
    size = 5 * MIB + 7
    memory = getattr(device, kind)(size)
    view = memory.view(0, (size,), (1,), "uint8")
    for _ in range(2):
        write_bytes(view, 0, noise(size))
        memory.resize(0)
        if view.__dlpack_device__()[0] == 1 or standin.is_active():
            assert resident_pages(memory.address, 6 * MIB) == 0
        memory.resize(size)
        assert memory.address == view.address
        assert not read_bytes(view, 0, size).any()


def test_work_starts_and_runs_between_turns_of_the_loop(device_name):
    device, ended = select_device(device_name), []

    async def open_it():
        device.open()

    with asyncio.Runner() as runner:
        runner.run(open_it())
        source, destination = ends_of(device, Route.DEVICE_TO_HOST, MIB)
        write(source, 0, b"\1" * MIB)
        device.mirror(8).upload(np.array([[0, 8]]), None)
        started = device.fence(None, ended.append)
        spans = np.array(pages(source, destination, 1, MIB), np.uint64)
        started += device.copy(Route.DEVICE_TO_HOST, spans, ended.append)
        while read(destination, 0, MIB) != b"\1" * MIB:
            time.sleep(0.001)
        assert not ended
        runner.run(device.aclose())
    assert ended == [None] * started
