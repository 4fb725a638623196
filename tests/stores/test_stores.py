import asyncio
import contextlib
import ctypes
import gc

import numpy as np
import pytest
from stored_pages import MARKER, NAMESPACE, Sheet, content, held, keys_of, opened, until

from kvflow.devices.selection import select_device
from kvflow.errors import DeviceError, InvalidArgumentError, StoreError
from kvflow.stores.chain import StoreChain
from kvflow.stores.disk import DiskStore
from kvflow.testing import ControlledStore

MIB = 1 << 20


class FaultyStore(DiskStore):
    """A real store, whose reads and writes of the chosen pages hang until `go` is set."""

    def __init__(self, path, name="disk", size=256 * MIB):
        super().__init__(path / name, size)
        self.name = name
        self.hanging_reads = self.hanging_writes = ()
        self.go = asyncio.Event()
        self.broken = False
        self.calls = 0

    async def _enter(self, pages, numbers):
        self.calls += 1
        if self.broken:
            raise OSError("broken")
        if set(map(bytes, pages.keys)) & set(map(bytes, keys_of(numbers))):
            await self.go.wait()

    async def read(self, pages):
        await self._enter(pages, self.hanging_reads)
        return await super().read(pages)

    async def write(self, pages, ranks, *, pinned=False):
        written = await super().write(pages, ranks, pinned=pinned)
        await self._enter(pages, self.hanging_writes)
        return written


class WatchedDevice:
    """The cpu device, with copies that can be made to fail or to end late."""

    def __init__(self):
        self.real = select_device("cpu")
        self.failing = False
        self.held_back = None
        self.host_memory = []

    def allocate_host(self, size):
        self.host_memory.append(self.real.allocate_host(size))
        return self.host_memory[-1]

    def copy(self, route, spans, done):
        if self.failing:
            raise DeviceError("failed")
        if self.held_back is not None:
            self.held_back.append(done)
            return True
        return self.real.copy(route, spans, done)


@contextlib.asynccontextmanager
async def running(*tiers, largest_page=5000, timeout=10.0):
    device = WatchedDevice()
    device.real.open()
    stores = StoreChain(
        device, tiers, namespace=NAMESPACE, largest_page=largest_page, timeout=timeout
    )
    try:
        await stores.open()
        yield stores, device
    finally:
        await stores.aclose()
        await device.real.aclose()


async def save(stores, numbers, sizes=5000, **options):
    sheet = Sheet(numbers, sizes)
    return (await stores.save(sheet.pages, sheet.ranks, on_host=False, **options)).tolist()


async def load(stores, numbers, sizes=5000):
    """Returns the pages' sources, having checked that only right bytes arrived."""
    sheet = Sheet(numbers, sizes, blank=True)
    sources = (await stores.load(sheet.pages)).tolist()
    for row, source in enumerate(sources):
        assert sheet.is_right(row) if source else (sheet[row] == MARKER).all()
    return sources


async def test_more_than_the_staging_holds_goes_down_and_comes_back(tmp_path):
    sizes = [17, 5 * MIB + 3, 70_001, 7 * MIB, 4096] * 12
    async with running(FaultyStore(tmp_path), largest_page=max(sizes)) as (stores, device):
        assert device.host_memory[0].size == 128 * MIB < sum(sizes)
        assert all(await save(stores, range(60), sizes))
        assert await load(stores, range(61), [*sizes, 9]) == [1] * 60 + [0]
        counters = stores.counters()["disk"]
        assert counters.bytes_read == counters.bytes_written == sum(sizes)
        assert min(counters.read_seconds, counters.write_seconds) > 0
        assert (counters.errors, counters.usage.pages) == (0, 60)
    assert stores.counters()["disk"] == counters
    with pytest.raises(DeviceError, match="closed"):
        device.host_memory[0].view(0, (1,), (1,), "uint8")


async def test_many_callers_share_the_staging(tmp_path):
    async def caller(first):
        numbers = range(first, first + 300)
        assert all(await save(stores, numbers, 40))
        assert all(await load(stores, numbers, 40))

    async with running(FaultyStore(tmp_path), largest_page=40) as (stores, _):
        await asyncio.gather(*(caller(200 * index) for index in range(24)))


async def test_no_pages_are_no_work(tmp_path):
    async with running(FaultyStore(tmp_path)) as (stores, _):
        assert await save(stores, []) == await load(stores, []) == []
        assert await save(stores, [1], only=1) == [False]
        assert len(await stores.lookup(keys_of([]))) == 0


async def test_a_disk_lookup_does_not_yield(tmp_path):
    async with running(FaultyStore(tmp_path)) as (stores, _):
        await save(stores, [1])
        with pytest.raises(StopIteration) as ended:
            stores.lookup(keys_of([1, 2])).send(None)
        assert ended.value.value.tolist() == [True, False]


async def test_a_page_that_fails_on_disk_comes_from_the_next_store(tmp_path):
    disk, remote = FaultyStore(tmp_path), FaultyStore(tmp_path, "remote")
    async with running(disk, remote) as (stores, _):
        await save(stores, [0, 1])
        await save(stores, [2], only=1)
        with (tmp_path / "disk" / "kvflow.pages").open("r+b") as file:
            file.seek(4096)
            file.write(b"damage")
        assert (await stores.lookup(keys_of(range(4)))).tolist() == [True, True, True, False]
        assert await load(stores, range(4)) == [2, 1, 2, 0]
        assert stores.counters()["disk"].errors == 1

        calls = remote.calls
        assert all(await save(stores, range(3)))
        assert (remote.calls, await held(disk, range(3))) == (calls, [0, 1, 2])


async def test_a_hung_read_costs_only_its_own_page(tmp_path):
    disk = FaultyStore(tmp_path)
    async with running(disk, timeout=0.6) as (stores, _):
        await save(stores, range(16))
        disk.hanging_reads = [3]
        sheet = Sheet(range(8), 5000, blank=True)
        hung = asyncio.create_task(stores.load(sheet.pages))
        await asyncio.sleep(0)
        assert await load(stores, range(8, 16)) == [1] * 8
        assert not hung.done()
        assert (await hung).tolist() == [1, 1, 1, 0, 1, 1, 1, 1]
        assert not await stores.lookup(keys_of([3]))

        disk.go.set()
        await until(lambda: stores.lookup(keys_of([3])))
        assert (sheet[3] == MARKER).all()
        assert await load(stores, range(8)) == [1] * 8


async def test_a_hung_write_holds_neither_its_source_nor_reads(tmp_path):
    disk = FaultyStore(tmp_path)
    async with running(disk, timeout=0.3) as (stores, _):
        await save(stores, [0])
        disk.hanging_writes = range(1, 3000)
        staged = []
        assert not any(await save(stores, range(1, 3000), staged=lambda: staged.append(1)))
        assert staged == [1]
        assert await load(stores, [0]) == [1]

        calls = disk.calls
        assert (await save(stores, [5000]), disk.calls) == ([False], calls)
        disk.go.set()

        async def saved():
            return all(await save(stores, [5000]))

        await until(saved)


async def test_a_failing_store_is_backed_off_and_tried_again(tmp_path):
    disk = FaultyStore(tmp_path)
    async with running(disk) as (stores, _):
        await save(stores, [0])
        disk.broken = True
        for _ in range(50):
            assert await load(stores, [0]) == [0]
        assert 3 <= stores.counters()["disk"].errors == disk.calls - 1 < 10
        disk.broken = False

        async def loaded():
            return await load(stores, [0]) == [1]

        await until(loaded)


async def test_a_device_fault_is_a_miss(tmp_path):
    async with running(FaultyStore(tmp_path)) as (stores, device):
        await save(stores, [0])
        device.failing = True
        staged = []
        assert await save(stores, [0, 1], staged=lambda: staged.append(1)) == [True, False]
        assert await load(stores, [0]) == [0]
        assert (staged, stores.counters()["disk"].errors) == ([1], 2)


async def test_a_cancelled_save_keeps_its_source_until_the_copy_ends(tmp_path):
    async with running(FaultyStore(tmp_path)) as (stores, device):
        device.held_back, staged = [], []
        task = asyncio.create_task(save(stores, [0], staged=lambda: staged.append(1)))
        while not device.held_back:
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert staged == []
        device.held_back.pop()(None)
        assert staged == [1]


@pytest.mark.parametrize("turns", [0, 1, 2, 3, 5, 20])
async def test_clear_voids_earlier_saves_wherever_they_are(tmp_path, turns):
    async with running(FaultyStore(tmp_path)) as (stores, _):
        plain, pinned = Sheet(range(3000), 10), Sheet([5000], 10)
        saves = asyncio.gather(
            stores.save(plain.pages, plain.ranks, on_host=True),
            stores.save(pinned.pages, pinned.ranks, on_host=True, pinned=True),
        )
        for _ in range(turns):
            await asyncio.sleep(0)
        await stores.clear()
        await saves
        assert not (await stores.lookup(plain.pages.keys)).any()
        assert await load(stores, [5000], 10) == [1]
        await stores.discard(pinned.pages.keys)
    async with opened(FaultyStore(tmp_path)) as store:
        assert store.usage().pages == 0


async def test_a_touch_reaches_a_page_that_is_still_being_saved(tmp_path):
    async with running(FaultyStore(tmp_path)) as (stores, _):
        saving = asyncio.create_task(save(stores, [1, 2], 100))
        await asyncio.sleep(0)
        stores.touch(keys_of([1]), np.array([9], np.uint64))
        await saving
        await stores.resize(0, 5 * 4096)
        assert await load(stores, [1, 2], 100) == [1, 0]


async def test_open_is_all_or_nothing(tmp_path):
    (tmp_path / "remote").write_text("not a folder")
    with pytest.raises(StoreError, match="cannot be opened"):
        async with running(FaultyStore(tmp_path), FaultyStore(tmp_path, "remote")):
            pass
    async with running(FaultyStore(tmp_path)) as (stores, _):
        assert await save(stores, [1]) == [True]


async def test_resizing_needs_a_store_that_can():
    async with running(ControlledStore("remote")) as (stores, _):
        with pytest.raises(InvalidArgumentError, match="cannot be resized"):
            await stores.resize(0, MIB)


async def test_closing_leaves_the_staging_of_hung_io_mapped(tmp_path):
    disk = FaultyStore(tmp_path)
    async with running(disk, timeout=0.3) as (stores, device):
        memory = device.host_memory[0]
        disk.hanging_writes = [0]
        assert await save(stores, [0]) == [False]
    await asyncio.sleep(0.01)
    gc.collect()
    assert content(0, 5000) in ctypes.string_at(memory.address, memory.size)
    assert await save(stores, [1]) == [False]
    assert await load(stores, [0]) == [0]
