import asyncio
import contextlib
import subprocess
import sys
import time

import pytest
import servers
from stored_pages import MARKER, NAMESPACE, Sheet, get, opened, put, until
from test_stores import MIB, WatchedDevice, load, running, save

from kvflow.devices.selection import select_device
from kvflow.errors import StoreError
from kvflow.stores.chain import StoreChain
from kvflow.stores.disk import DiskStore
from kvflow.stores.staging import Staging
from kvflow.stores.valkey.store import RemoteStore
from kvflow.testing import ControlledStore, run_in_virtual_time

LEFT_OPEN = """
import asyncio, sys, threading, kvflow
from kvflow.testing import FakeEngine

class Hung(kvflow.Store):
    contains = lambda self, batch: [False] * len(batch)
    read = delete = lambda self, batch: None
    write = lambda self, batch: threading.Event().wait()

async def work():
    model = kvflow.ModelSpec("m", [kvflow.Attention(kv_heads=1, head_dim=64, dtype="float32")])
    config = kvflow.Config(
        model, device="cpu", device_size="16MiB", disk_path=sys.argv[1], disk_size="64MiB",
        stores=[Hung()],
    )
    manager = await kvflow.KVCacheManager(config).__aenter__()
    for number in range(4):
        await FakeEngine(manager).serve([number] * 4000)
    return manager

manager = asyncio.new_event_loop().run_until_complete(work())
"""


def test_a_program_ends_with_its_manager_open_and_its_writes_hanging(tmp_path):
    ended = subprocess.run([sys.executable, "-Pc", LEFT_OPEN, tmp_path], timeout=60)
    assert ended.returncode == 0


@pytest.mark.parametrize("call", ["open", "clear", "resize", "aclose"])
def test_no_call_of_a_store_can_hang_its_chain(call):
    async def main():
        store = ControlledStore("disk")
        setattr(store, call, lambda *_: asyncio.Event().wait())
        async with running(store, largest_page=10) as (chain, _):
            await chain.clear()
            await chain.resize(0, MIB)

    if call == "aclose":
        assert run_in_virtual_time(main()) is None
    else:
        with pytest.raises(StoreError, match="did not end"):
            run_in_virtual_time(main())


async def test_a_blocked_loop_does_not_make_a_store_look_dead():
    def slowly(operation, turns=3):
        time.sleep(0.03)
        loop = asyncio.get_running_loop()
        loop.call_soon(slowly, operation, turns - 1) if turns else operation.complete()

    store = ControlledStore("remote")
    store.on_start = slowly
    async with running(store, timeout=0.02) as (chain, _):
        assert (await save(chain, [1]), await load(chain, [1])) == ([True], [1])
        assert chain.counters()["remote"].errors == 0


async def test_a_queue_that_moves_is_no_silence():
    store, free_at = ControlledStore("disk"), 0.0

    def in_turn(operation):
        nonlocal free_at
        loop = asyncio.get_running_loop()
        free_at = max(free_at, loop.time()) + 0.01
        loop.call_at(free_at, operation.complete)

    store.on_start = in_turn
    async with running(store, timeout=0.1) as (chain, _):
        saved = await asyncio.gather(*(save(chain, [number], 10) for number in range(40)))
        assert saved == [[True]] * 40


async def test_each_waiter_for_staging_is_woken_about_once(monkeypatch):
    staging, pages, wakes = Staging(0, 4096, 1.0, lambda: None), Sheet([1], 10).pages, []
    wait = asyncio.Event.wait
    monkeypatch.setattr(asyncio.Event, "wait", lambda event: wakes.append(1) or wait(event))

    async def use():
        with await staging.lease(pages, 1.0):
            await asyncio.sleep(0)

    await asyncio.gather(*(use() for _ in range(2000)))
    assert len(wakes) <= 4000


@pytest.mark.parametrize("turns", [1, 2, 3, 6])
@pytest.mark.parametrize("call", ["open", "aclose"])
async def test_the_folder_is_unlocked_when_a_cancelled_call_ends(tmp_path, call, turns):
    device = WatchedDevice()
    device.real.open()
    disk = DiskStore(tmp_path, MIB)
    chain = StoreChain(device, [disk], namespace=NAMESPACE, largest_page=10, timeout=5)
    if call == "aclose":
        await chain.open()
    task = asyncio.create_task(getattr(chain, call)())
    for _ in range(turns):
        await asyncio.sleep(0)
        task.cancel()
    await asyncio.wait([task])
    async with opened(DiskStore(tmp_path, MIB)) as store:
        assert store.usage().capacity_bytes == MIB
    await device.real.aclose()


@contextlib.asynccontextmanager
async def in_host_memory(store, timeout):
    device = select_device("cpu")
    device.open()
    chain = StoreChain(device, [store], namespace=NAMESPACE, largest_page=MIB, timeout=timeout)
    await chain.open()
    try:
        yield chain
    finally:
        await chain.aclose()
        await device.aclose()


async def test_host_pages_are_not_staged_unless_the_store_is_slow(tmp_path):
    class SlowDisk(DiskStore):
        async def write(self, pages, ranks, *, pinned=False):
            in_place.append(pages.permit is not None)
            await go.wait()
            return await super().write(pages, ranks, pinned=pinned)

    disk, in_place, go, staged = SlowDisk(tmp_path, 8 * MIB), [], asyncio.Event(), asyncio.Event()
    async with in_host_memory(disk, 10) as chain:
        sheet = Sheet(range(4), 8192)
        work = chain.save(sheet.pages, sheet.ranks, on_host=True, staged=staged.set)
        saving = asyncio.create_task(work)
        await staged.wait()
        sheet.memory[:] = 7  # The pages are their owner's again, with both writes yet to run.
        go.set()
        assert ((await saving).all(), in_place) == (True, [True, False])
        assert await get(disk, range(4), 8192) == [0, 1, 2, 3]


async def test_a_read_in_place_that_is_given_up_never_lands():
    with servers.server() as server:
        remote = RemoteStore(server.url, timeout=5)
        async with in_host_memory(remote, 0.3) as chain:
            await put(remote, [1], MIB)
            server.pause()
            sheet = Sheet([1], MIB, blank=True)
            assert not (await chain.load(sheet.pages)).any()
            server.resume()
            await until(lambda: get(remote, [1], MIB))
            await asyncio.sleep(0.05)
            assert (sheet[0] == MARKER).all()
