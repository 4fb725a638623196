import asyncio
import os
import random
import resource
import stat
import subprocess
import sys
import time

import numpy as np
import pytest
from stored_pages import NAMESPACE, OTHER_NAMESPACE, Sheet, get, held, keys_of, opened, put
from structlog.testing import capture_logs

import kvflow
from kvflow.errors import ConfigError, StoreError
from kvflow.stores.disk import DiskStore
from kvflow.testing import FakeEngine, checked_manager

BLOCK = 4096
MIB = 1 << 20


def room_for(blocks):
    return (3 + blocks + -(-blocks // 46)) * BLOCK


def folder_size(folder):
    return sum(path.stat().st_size for path in [folder, *folder.iterdir()])


def span(*bounds):
    return list(range(*bounds))


@pytest.mark.parametrize("direct", [True, False])
async def test_pages_of_any_size_survive_a_restart(tmp_path, direct):
    sizes = [1, 33, 4095, 4096, 4097, 24_576, 100_001, 3 * MIB + 7]
    async with opened(DiskStore(tmp_path, 8 * MIB, direct=direct)) as store:
        assert await put(store, range(8), sizes) == span(8)
        assert await get(store, range(9), [*sizes, 10]) == span(8)
        assert direct or not store.direct
    async with opened(DiskStore(tmp_path, 8 * MIB, direct=not direct)) as store:
        assert await get(store, range(8), sizes) == span(8)
        assert (store.usage().pages, store.usage().errors) == (8, 0)


async def test_files_are_private(tmp_path):
    tmp_path.chmod(0o755)
    async with opened(DiskStore(tmp_path, MIB)):
        assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700
        assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}


async def test_a_second_opener_is_refused(tmp_path):
    script = (
        "import asyncio, sys; from kvflow.stores.disk import DiskStore;"
        "asyncio.run(DiskStore(sys.argv[1], 1 << 20).open(bytes(32)))"
    )
    async with opened(DiskStore(tmp_path, MIB)) as store:
        await put(store, range(3))
        with pytest.raises(StoreError, match="in use"):
            await DiskStore(tmp_path, MIB).open(NAMESPACE)
        other = subprocess.run([sys.executable, "-Pc", script, tmp_path], capture_output=True)
        assert b"StoreError" in other.stderr
        assert b"in use" in other.stderr
        assert await get(store, range(3)) == span(3)


async def test_a_cancelled_open_leaves_the_folder_free(tmp_path):
    task = asyncio.create_task(DiskStore(tmp_path, MIB).open(NAMESPACE))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    async with asyncio.timeout(10):
        while True:
            await asyncio.sleep(0.05)
            try:
                async with opened(DiskStore(tmp_path, MIB)) as store:
                    assert await put(store, [1]) == [1]
                break
            except StoreError:
                continue


async def test_a_bad_path_or_size_is_a_typed_error(tmp_path):
    (tmp_path / "file").write_text("text")
    with pytest.raises(StoreError, match="Choose a folder"):
        await DiskStore(tmp_path / "file", MIB).open(NAMESPACE)
    for size in (0, 100, 1 << 70):
        with pytest.raises(ConfigError, match="disk_size"):
            DiskStore(tmp_path, size)


async def test_the_lowest_rank_is_evicted_first(tmp_path):
    async with opened(DiskStore(tmp_path, room_for(4))) as store:
        await put(store, [13, 11, 10, 12], BLOCK)
        store.touch(keys_of([10, 13]), np.array([50, 1], np.uint64))
        assert await put(store, [20], BLOCK) == [20]
        assert await put(store, [5], BLOCK) == []
        assert await held(store, span(30)) == [10, 12, 13, 20]
        assert (store.usage().evictions, store.usage().errors) == (1, 0)
    async with opened(DiskStore(tmp_path, room_for(4))) as store:
        await put(store, [21, 22, 23], BLOCK)
        assert await get(store, range(30), BLOCK) == [10, 21, 22, 23]


async def test_pages_ranked_by_a_clock_that_ran_ahead_give_way(tmp_path):
    def now():
        return int(time.time() * 1000) << 20

    async with opened(DiskStore(tmp_path, room_for(1))) as store:
        await put(store, [2 * now()], BLOCK)
    async with opened(DiskStore(tmp_path, room_for(1))) as store:
        await asyncio.sleep(0.05)
        assert await put(store, [now()], BLOCK)
        assert 0.04 < store.usage().eviction_age_seconds < 60


async def test_eviction_ages_add_up(tmp_path):
    def rank(age):
        return int((time.time() - age) * 1000) << 20

    async with opened(DiskStore(tmp_path, room_for(1))) as store:
        for age in (3000, 1000, 0):
            assert await put(store, [rank(age)], BLOCK)
        assert store.usage().evictions == 2
        assert 4000 <= store.usage().eviction_age_seconds < 4100


async def test_scattered_space_serves_a_large_page(tmp_path):
    async with opened(DiskStore(tmp_path, room_for(200))) as store:
        await put(store, range(200), 50)
        store.touch(keys_of(range(0, 200, 2)), np.full(100, 5000, np.uint64))
        assert await put(store, [1000], 100 * BLOCK) == [1000]
    async with opened(DiskStore(tmp_path, room_for(200))) as store:
        assert await get(store, [1000], 100 * BLOCK) == [1000]
        assert await get(store, range(200), 50) == span(0, 200, 2)
        assert await put(store, [9999], 201 * BLOCK) == []
        assert store.usage().pages == 101


async def test_the_folder_stays_within_its_quota_under_mixed_sizes(tmp_path):
    (tmp_path / ".notes").write_bytes(bytes(30_000))
    rng = random.Random(1)
    sizes = [rng.choice([40, 9000, 70_000, 300_000]) for _ in range(400)]
    async with opened(DiskStore(tmp_path, 2 * MIB)) as store:
        for first in range(0, 400, 4):
            assert len(await put(store, range(first, first + 4), sizes[first : first + 4])) == 4
            assert folder_size(tmp_path) <= 2 * MIB
        kept = await get(store, range(400), sizes)
        assert kept == span(kept[0], 400)
        assert store.usage().used_bytes > 1.5 * MIB


async def test_a_key_is_stored_once(tmp_path):
    async with opened(DiskStore(tmp_path, MIB)) as store:
        results = await asyncio.gather(*(put(store, [1, 2, 1]) for _ in range(8)))
        assert results == [[1, 2, 1]] * 8
        assert store.usage().used_bytes == 4 * BLOCK


async def test_a_pinned_page_stays_until_it_is_discarded_or_a_restart(tmp_path):
    async with opened(DiskStore(tmp_path, room_for(4))) as store:
        await put(store, [1, 100, 101, 102], BLOCK)
        assert await put(store, [1, 2, 3], BLOCK, pinned=True) == [1, 2, 3]
        await put(store, [200], BLOCK)
        await store.clear()
        await store.discard(keys_of([3]))
        assert await get(store, range(300), BLOCK) == [1, 2]
    async with opened(DiskStore(tmp_path, room_for(4))) as store:
        assert store.usage().pages == 0


async def test_another_models_pages_are_not_served_and_go_only_by_eviction(tmp_path):
    async with opened(DiskStore(tmp_path, room_for(6)), OTHER_NAMESPACE) as store:
        await put(store, range(4), BLOCK)
    async with opened(DiskStore(tmp_path, room_for(6))) as store:
        assert await get(store, range(4), BLOCK) == []
        await put(store, [10, 11, 12], BLOCK)
        await store.clear()
    async with opened(DiskStore(tmp_path, room_for(6)), OTHER_NAMESPACE) as store:
        assert await get(store, range(20), BLOCK) == [1, 2, 3]


async def test_clear_covers_writes_in_flight_and_lasts(tmp_path):
    async with opened(DiskStore(tmp_path, 64 * MIB)) as store:
        await put(store, [0])
        sheets = [Sheet([number], 300_000) for number in range(1, 40)]
        writes = [asyncio.create_task(store.write(each.pages, each.ranks)) for each in sheets]
        await asyncio.sleep(0)
        await store.clear()
        assert await put(store, [39], 300_000) == [39]
        await asyncio.gather(*writes)
        assert await held(store, span(40)) == [39]
    async with opened(DiskStore(tmp_path, 64 * MIB)) as store:
        assert await held(store, span(40)) == [39]


async def test_reopening_with_half_the_quota_keeps_the_highest_ranks(tmp_path):
    async with opened(DiskStore(tmp_path, room_for(200))) as store:
        await put(store, range(100))
    for _ in range(2):
        async with opened(DiskStore(tmp_path, room_for(100))) as store:
            assert folder_size(tmp_path) <= room_for(100)
            assert await get(store, range(100)) == span(50, 100)


async def test_resizing_keeps_pinned_pages_readable_throughout(tmp_path):
    async with opened(DiskStore(tmp_path, room_for(200))) as store:
        await put(store, range(10, 100))
        await put(store, range(10), pinned=True)
        with pytest.raises(StoreError, match="suspended requests"):
            await store.resize(room_for(19))
        assert store.usage().pages == 100

        shrinking = asyncio.create_task(store.resize(room_for(40)))
        while not shrinking.done():
            assert await get(store, range(10)) == span(10)
        await shrinking
        assert folder_size(tmp_path) <= store.usage().capacity_bytes == room_for(40)
        assert await get(store, range(100)) == span(10) + span(90, 100)

        await store.resize(room_for(400))
        await put(store, range(100, 280))
        assert store.usage().pages == 200


async def test_writing_resumes_when_a_full_disk_has_room_again(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    async with opened(DiskStore(tmp_path, room_for(10_000))) as store:
        resource.setrlimit(resource.RLIMIT_FSIZE, (6001 * BLOCK, limits[1]))
        try:
            assert await put(store, range(10), 1000 * BLOCK) == span(6)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert store.usage().errors == 4
        assert await put(store, range(10), 1000 * BLOCK) == span(10)
        assert await get(store, range(10), 1000 * BLOCK) == span(10)


def flip_a_bit(file):
    os.pwrite(file, bytes([os.pread(file, 1, 4 * BLOCK + 9)[0] ^ 1]), 4 * BLOCK + 9)


def truncate(file):
    os.ftruncate(file, 4 * BLOCK + 512)


def swap(file):
    both = os.pread(file, 2 * BLOCK, 4 * BLOCK)
    os.pwrite(file, both[BLOCK:] + both[:BLOCK], 4 * BLOCK)


@pytest.mark.parametrize(
    ("damage", "left"),
    [(flip_a_bit, [0, 1, 2, 4, 5, 6, 7]), (truncate, [0, 1, 2]), (swap, [0, 1, 2, 5, 6, 7])],
)
async def test_a_damaged_page_is_a_miss_and_is_forgotten(tmp_path, damage, left):
    async with opened(DiskStore(tmp_path, MIB)) as store:
        await put(store, range(8), BLOCK)
        with (tmp_path / "kvflow.pages").open("r+b") as file:
            damage(file.fileno())
        assert await get(store, range(8), BLOCK) == left
        assert await held(store, span(8)) == left
        assert store.usage().errors == 8 - len(left)
        await put(store, range(8), BLOCK)
        assert await get(store, range(8), BLOCK) == span(8)


async def test_no_counter_of_the_disk_drops_when_its_manager_closes(tmp_path):
    model = kvflow.ModelSpec("m", [kvflow.Attention(kv_heads=4, head_dim=64, dtype="float16")])
    sizes = {"device_size": "1MiB", "disk_size": "1MiB"}
    config = kvflow.Config(model, device="cpu", disk_path=tmp_path, **sizes)
    async with checked_manager(config) as manager:
        for number in range(4):
            await FakeEngine(manager).serve([number] * 512)
            await manager.settle()
        evictions = manager.stats().tiers["disk"].evictions
    assert manager.stats().tiers["disk"].evictions >= evictions > 0


async def test_a_quota_beyond_the_disk_is_warned_of(tmp_path):
    with capture_logs() as logs:
        async with opened(DiskStore(tmp_path, MIB)) as store:
            assert not logs
            await store.resize(1 << 59)
        async with opened(DiskStore(tmp_path, 1 << 59)):
            assert ["exceeds the room" in entry["event"] for entry in logs] == [True, True]
