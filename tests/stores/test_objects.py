"""Packs in a folder, where S3 adds nothing, and what is S3's own."""

import asyncio
import os
import random
import shutil
import subprocess
import sys
import time
import traceback

import numpy as np
import pytest
from shared_stores import Folder, Minio, running
from stored_pages import OTHER_NAMESPACE, Sheet, get, held, keys_of, opened, put, until

import kvflow
from kvflow.stores.objects import pack, upkeep
from kvflow.stores.objects import store as pack_store
from kvflow.stores.selection import for_the_chain, store_at

KIB, MIB = 1 << 10, 1 << 20


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with running(Minio, tmp_path_factory.mktemp("minio")) as one:
        yield one


def store_of(url, *namespace):
    return opened(for_the_chain(store_at(url, 20)), *namespace)


def size_of(path):
    return sum(each.stat().st_size for each in path.rglob("*") if each.is_file())


def rank(depth=0):
    return (time.time_ns() // 10**6 << 20) + 2**20 - 1 - depth


async def put_ranked(store, numbers, ranks, size=100 * KIB):
    sheet = Sheet(numbers, size)
    return await store.write(sheet.pages, np.full(len(numbers), ranks, np.uint64))


async def test_small_pages_share_an_object_that_others_cannot_read(folder, tmp_path):
    async with store_of(folder.url) as store:
        await put(store, range(256), 100)
        assert len(folder.paths()) == 1
        shutil.rmtree(tmp_path)
        assert await held(store, range(256)) == []
        assert await put(store, [1]) == await get(store, [1]) == [1]
    assert (tmp_path / "kvflow-1").stat().st_mode & 0o077 == 0


async def test_three_users_agree_with_a_set_whatever_they_do(folder):
    chance, present = random.Random(1), set()
    async with store_of(folder.url) as a, store_of(folder.url) as b, store_of(folder.url) as c:
        for _ in range(150):
            store, numbers = (
                chance.choice([a, b, c]),
                chance.sample(range(60), chance.randint(1, 20)),
            )
            if (dice := chance.random()) < 0.4:
                present.update(await put(store, numbers, 50))
            elif dice < 0.7:
                await store.discard(keys_of(numbers))
                present.difference_update(numbers)
            elif dice < 0.72:
                await store.clear()
                present.clear()
            store, numbers = chance.choice([a, b, c]), chance.choices(range(60), k=40)
            expected = [number for number in numbers if number in present]
            assert await held(store, numbers) == await get(store, numbers, 50) == expected
    folder.objects.delete(folder.paths("news"))
    async with store_of(folder.url) as late:
        assert await held(late, range(60)) == sorted(present)


async def test_a_folder_evicts_what_nobody_has_used_of_any_model(folder, tmp_path):
    url = f"{folder.url}?size=2MiB"
    (tmp_path / "notes.txt").touch()
    async with store_of(url) as user, store_of(url, OTHER_NAMESPACE) as flooder:
        for number in range(3):
            await put_ranked(user, [number], rank() - (1000 << 20))
        await put(user, [3], pinned=True)
        user.touch(keys_of([1]), np.array([rank() + (60_000 << 20)], np.uint64))
        for number in range(100, 160):
            await put_ranked(flooder, [number], rank())
            assert size_of(tmp_path) <= 2 * MIB
        assert await held(user, range(4)) == [1, 3]
        assert await held(flooder, [100, 150, 159]) == [150, 159]
        assert 1.5 * MIB < flooder.usage().used_bytes <= flooder.usage().capacity_bytes == 2 * MIB
    assert (tmp_path / "notes.txt").exists()


async def test_of_a_prompt_that_does_not_fit_the_head_is_kept(folder):
    async with store_of(f"{folder.url}?size=1MiB") as store:
        assert (await put_ranked(store, range(20), rank())).tolist() == [True] * 9 + [False] * 11
        await store.clear()
        head = rank()
        for depth in range(30):
            await put_ranked(store, [depth], head - 16 * depth)
        assert await held(store, range(7)) == list(range(7))


async def test_the_number_of_packs_has_a_limit(folder, monkeypatch):
    monkeypatch.setattr(pack_store, "_MOST_PACKS", 10)
    async with store_of(folder.url) as store:
        for number in range(30):
            await put(store, [number], 10)
    assert 9 <= len(folder.paths()) <= 10


async def flood(url, seed):
    async with store_of(url) as store:
        chance = random.Random(seed)
        for _ in range(60):
            start = chance.randrange(400)
            await put_ranked(store, range(start, start + 4), rank(), 50 * KIB)
            await get(store, range(start - 8 if start > 8 else 0, start + 8), 50 * KIB)


def test_processes_that_flood_a_folder_leave_it_within_its_size(folder, tmp_path):
    command = [sys.executable, __file__, f"{folder.url}?size=4MiB"]
    environment = os.environ | {"PYTHONPATH": ":".join(sys.path)}
    writers = [subprocess.Popen([*command, str(seed)], env=environment) for seed in range(3)]
    assert [writer.wait(100) for writer in writers] == [0, 0, 0]
    assert 2 * MIB < size_of(tmp_path) <= 4 * MIB


async def test_what_has_expired_or_was_left_by_a_killed_writer_goes(folder, tmp_path, monkeypatch):
    async with store_of(folder.url) as store:
        await put(store, [1])
        await put(store, [2, 3], pinned=True)
        assert await store.claim(keys_of([2]))
    kept = folder.paths()[0]
    staged = tmp_path / f"{kept}#1"
    for path in (staged, tmp_path / folder.paths("claims")[0]):
        path.touch()
        os.utime(path, (0, 0))
    (tmp_path / "kvflow-1/news/0").touch()
    monkeypatch.setattr(pack, "_HAND_OFF_SECONDS", 0)
    monkeypatch.setattr(upkeep, "_ROUND_SECONDS", 0.05)

    async def is_tidy():
        return not staged.exists()

    async with store_of(folder.url):
        await until(is_tidy)
    assert (folder.paths(), folder.paths("claims")) == ([kept], [])
    assert "kvflow-1/news/0" not in folder.paths("news")


async def test_a_folder_that_cannot_be_made_is_a_typed_error(folder, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(kvflow.StoreError, match="Not a directory"):
        await for_the_chain(store_at(f"{folder.url}/file", 1)).open(OTHER_NAMESPACE)


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [("hunter2", "hunter3", "credentials"), ("@cache", "@none", "does not exist")],
)
async def test_what_s3_refuses_is_a_typed_error_that_hides_the_secret(minio, right, wrong, cause):
    with pytest.raises(kvflow.StoreError, match=cause) as raised:
        await for_the_chain(store_at(minio.url.replace(right, wrong), 20)).open(OTHER_NAMESPACE)
    assert "hunter" not in "".join(traceback.format_exception(raised.value))


async def test_s3_is_kept_within_a_size(minio):
    async with store_of(f"{minio.url}&size=1MiB") as store:
        for number in range(20):
            await put_ranked(store, [number], rank())
        assert await held(store, [0, 19]) == [19]
        assert len(minio.paths()) <= 10
        await store.clear()


if __name__ == "__main__":
    asyncio.run(flood(sys.argv[1], int(sys.argv[2])))
