import asyncio

import numpy as np
import pytest
import servers
from stored_pages import NAMESPACE, OTHER_NAMESPACE, keys_of, opened, put
from test_stores import MIB, load, running, save

from kvflow.stores.disk import DiskStore
from kvflow.stores.store import traits_of
from kvflow.stores.valkey.store import RemoteStore
from kvflow.testing import ControlledStore

LARGEST = 2**53 - 1


class OldWrapper:
    """It has only the calls that the first release's stores had."""

    def __init__(self, store):
        self.name = store.name
        for call in [
            "open",
            "contains",
            "read",
            "write",
            "touch",
            "discard",
            "clear",
            "usage",
            "aclose",
        ]:
            setattr(self, call, getattr(store, call))


async def test_the_disk_keeps_a_generation_through_a_clear_a_restart_and_damage(tmp_path):
    async with running(DiskStore(tmp_path, MIB)) as (chain, _):
        assert await chain.agree(LARGEST) == (LARGEST, True)
        await chain.clear()
        with pytest.raises(StopIteration) as ended:
            chain.agree(3).send(None)
        assert ended.value.value == (LARGEST, True)
    for name in ("kvflow.index", "kvflow.pages"):
        with (tmp_path / name).open("r+b") as file:
            file.write(bytes(4096))
        async with opened(DiskStore(tmp_path, MIB)) as store:
            assert await store.agree(0) == LARGEST
    async with opened(DiskStore(tmp_path, MIB), OTHER_NAMESPACE) as store:
        assert await store.agree(0) == 0


@pytest.mark.parametrize("scripts", ["+eval", "-eval"])
async def test_a_server_keeps_the_highest_generation_and_gives_a_page_to_one_claim(scripts):
    with servers.server() as server:
        allowed = ["+get", "+getrange", "+set", "+exists", "+unlink", "+scan", "+cluster|slots"]
        server.call("ACL", "SETUSER", "kv", "on", ">pw", "~kvflow:*", *allowed, scripts)
        url = server.url.replace("//", "//kv:pw@")
        async with opened(RemoteStore(url)) as first, opened(RemoteStore(url)) as second:
            assert (await first.agree(0), server.call("DBSIZE")) == (0, 0)
            await asyncio.gather(*((first, second)[n % 2].agree(LARGEST - n) for n in range(9)))
            await first.clear()
            assert await second.agree(1) == LARGEST
            server.call("FLUSHALL")
            assert [await first.agree(7), await second.agree(0)] == [7, 7]

            await put(first, [1], 70_000)
            claims = [store.claim(keys_of([1])) for store in (first, second) * 3]
            assert (sum(await asyncio.gather(*claims)), server.call("DBSIZE")) == (1, 1)


async def test_callers_share_a_request_but_none_that_was_already_sent():
    store, asked, go = ControlledStore("remote"), [], asyncio.Event()
    agree = store.agree

    async def slow(generation):
        asked.append(answer := await agree(generation))
        await go.wait()
        return answer

    store.agree = slow
    async with running(store) as (chain, _):
        early = asyncio.create_task(chain.agree(0))
        while not asked:
            await asyncio.sleep(0)
        await agree(5)
        late = asyncio.gather(*(chain.agree(1) for _ in range(100)))
        go.set()
        assert (await early, set(await late), asked) == ((0, True), {(5, True)}, [0, 5])


async def test_a_store_that_was_down_or_rolled_back_is_told_again():
    store = ControlledStore("remote")
    async with running(store) as (chain, _):
        await save(chain, [1])
        roll_back = store.snapshot()
        store.down = True
        assert (await chain.agree(4), await load(chain, [1])) == ((4, False), [0])
        store.down = False
        assert (await chain.agree(4), await load(chain, [1])) == ((4, True), [1])
        await chain.clear()
        roll_back()
        assert (await store.agree(0), len(store.keys)) == (0, 1)
        await chain.agree(4)
        assert await store.agree(0) == 4


async def test_a_wrapper_without_the_newer_calls_still_works():
    disk, remote = OldWrapper(ControlledStore("disk")), OldWrapper(ControlledStore("remote"))
    assert (traits_of(disk).pins, traits_of(disk).shared, traits_of(remote).shared) == (1, 0, 1)
    async with running(disk, remote) as (chain, _):
        assert await save(chain, [1]) == [True]
        assert await chain.agree(3) == (3, True)
        assert sum(await asyncio.gather(*(chain.claim(keys_of([1]), 1) for _ in range(3)))) == 1


@pytest.mark.parametrize("answer", [OSError(), asyncio.CancelledError(), None, "text", [True] * 9])
async def test_whatever_a_store_answers_is_a_miss(answer):
    def call(*arguments, **options):
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def awaited(*arguments, **options):
        if isinstance(answer, BaseException):
            raise answer
        return answer

    store = ControlledStore("remote")
    store.touch = store.usage = call
    store.contains = store.read = store.write = store.discard = store.agree = awaited
    async with running(store) as (chain, _):
        assert await save(chain, [1]) == await save(chain, [1], pinned=True) == [False]
        assert await load(chain, [1]) == [0]
        assert not await chain.lookup(keys_of([1]))
        assert await chain.agree(2) == (2, False)
        await chain.discard(keys_of([1]))
        chain.touch(keys_of([1]), np.ones(1, np.uint64))
        assert chain.counters()["remote"].skipped_writes == 1


async def test_a_switch_changes_the_pages_and_the_generation_but_for_pinned_pages(tmp_path):
    async with running(DiskStore(tmp_path, MIB)) as (chain, _):
        await save(chain, [1])
        await save(chain, [2], pinned=True)
        await chain.agree(5)
        await chain.switch(OTHER_NAMESPACE)
        assert (await load(chain, [1, 2]), await chain.agree(0)) == ([0, 1], (0, True))
        assert await save(chain, [3]) == [True]
        await chain.clear()
        await chain.discard(keys_of([2]))
        await chain.switch(NAMESPACE)
        assert (await load(chain, [1, 2, 3]), await chain.agree(0)) == ([1, 0, 0], (5, True))


@pytest.mark.parametrize("name", ["disk", "remote"])
async def test_a_store_whose_generation_is_unknown_serves_and_takes_nothing(name):
    store = ControlledStore(name)
    async with running(store) as (chain, _):
        await save(chain, [1])
    await store.agree(9)
    async with running(store) as (chain, _):
        store.down = True
        assert await chain.agree(0) == (0, False)
        store.down = False
        assert not await chain.lookup(keys_of([1]))
        assert await save(chain, [2]) == [False]
        assert [await chain.agree(0), await chain.agree(9)] == [(9, True)] * 2
        assert await chain.lookup(keys_of([1]))


async def test_a_store_that_is_back_serves_the_first_look_up():
    store = ControlledStore("remote")
    async with running(store) as (chain, _):
        await save(chain, [1])
        store.down = True
        await chain.agree(0)
        store.down = False
        assert await load(chain, [1]) == [0]
        assert await chain.lookup(keys_of([1]))
