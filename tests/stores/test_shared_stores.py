"""What a folder, S3 and Mooncake all do."""

import asyncio
import contextlib
import importlib.util
import itertools
import os
import random
import shutil
import subprocess
import sys
import time
import traceback

import pytest
from shared_stores import Folder, Minio, Mooncake, flipped, has_only_loopback, running
from stored_pages import NAMESPACE, get, keys_of, opened, put, until

import kvflow
from kvflow.stores.selection import for_the_chain, store_at
from kvflow.testing import FakeEngine, check_store, checked_manager

MODEL = kvflow.ModelSpec("m", [kvflow.Attention(kv_heads=2, head_dim=16, dtype="float16")])
HAS_MOONCAKE = importlib.util.find_spec("mooncake") is not None
KINDS = [Folder, Minio] + [Mooncake] * (HAS_MOONCAKE and has_only_loopback())
NUMBERS = itertools.count(1)


@pytest.fixture(scope="module", params=KINDS)
def place(request, tmp_path_factory):
    with running(request.param, tmp_path_factory.mktemp("place")) as one:
        yield one


def new_prompt():
    return [next(NUMBERS), *range(160)]


def manager_of(url, io_timeout=10, **settings):
    settings |= {"device": "cpu", "device_size": "1MiB", "io_timeout": io_timeout}
    return checked_manager(kvflow.Config(MODEL, remote_url=url, **settings))


def store_of(url):
    return opened(for_the_chain(store_at(url, 20)))


async def reused(manager, prompt):
    """The engine checks every byte that it reuses."""
    tokens = await FakeEngine(manager).serve(prompt)
    await manager.settle()
    return tokens


async def reused_anew(url, prompt):
    async with manager_of(url) as manager:
        return await reused(manager, prompt)


@pytest.mark.skipif(Mooncake in KINDS, reason="this is that network")
def test_mooncake_in_a_network_of_its_own():
    """Its client listens on every interface, so it is given none but loopback."""
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "-"]
    if not HAS_MOONCAKE:
        pytest.skip("Mooncake is not installed")
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("`unshare` and `ip` cannot make a private network here")
    tests = [sys.executable, "-Pm", "pytest", __file__, "-q", "-k", "Mooncake", "--show-capture=no"]
    assert subprocess.run([*isolated, *tests]).returncode == 0


async def test_it_conforms(place):
    await check_store(place.url)


async def test_it_serves_prefixes_hand_offs_and_clears(place):
    prompt = new_prompt()
    async with manager_of(place.url) as first, manager_of(place.url) as second:
        assert [await reused(first, prompt), await reused(second, prompt)] == [0, 160]
        other = new_prompt()
        cache = await first.acquire(other)
        await FakeEngine(first).feed(cache, other)
        ticket = await cache.hand_off()
        arrived = await second.acquire(other, prefilled=ticket)
        assert arrived.committed_tokens == len(other)
        await arrived.release_resources()
        await cache.release_resources()
        await first.clear()
        assert await reused(second, prompt) == 0
        assert await reused(first, prompt) == 160


@pytest.mark.parametrize(
    "change",
    [
        lambda content: flipped(content, 9),
        lambda content: flipped(content, len(content) - 9),
        lambda content: content[: len(content) // 2],
        lambda content: content + b"more",
        lambda content: None,
    ],
    ids=["value", "end", "cut", "longer", "lost"],
)
async def test_damage_is_a_miss_and_is_mended(place, change):
    prompt = new_prompt()
    await reused_anew(place.url, prompt)
    await asyncio.to_thread(place.damage, change)
    assert [await reused_anew(place.url, prompt) for _ in range(2)] == [0, 160]


async def test_a_scan_lists_each_value_once_with_its_size(place):
    store = store_at(place.url, 20)
    async with opened(for_the_chain(store)) as threaded:
        await threaded.clear()
        await put(threaded, range(1500), 10)
        await put(threaded, range(1400, 1600), 10)
        await threaded.discard(keys_of([7]))
        await threaded.agree(3)
        prefix = f"{NAMESPACE[:16].hex()}/"
        keys = keys_of(number for number in range(1600) if number != 7)
        expected = sorted((prefix + key.tobytes().hex(), 18) for key in keys)
        assert sorted(store.scan(prefix)) == expected
        assert set(store.scan("")) >= set(expected)
        await threaded.clear()
        assert list(store.scan(prefix)) == []


async def test_of_many_users_one_wins_a_claim_and_the_highest_generation_stays(place):
    async with contextlib.AsyncExitStack() as stack:
        stores = [await stack.enter_async_context(store_of(place.url)) for _ in range(4)]
        await put(stores[0], range(2000, 2012), pinned=True)
        for number in range(2000, 2012):
            assert sum(await asyncio.gather(*(s.claim(keys_of([number])) for s in stores))) == 1
            generations = random.Random(number).sample(range(10 * number, 10 * number + 9), 4)
            await asyncio.gather(*(s.agree(g) for s, g in zip(stores, generations, strict=True)))
            assert await stores[0].agree(0) == max(generations)


@pytest.mark.parametrize("fault", ["kill", "pause"])
async def test_a_server_that_fails_gives_misses_in_time_and_is_used_again(place, fault):
    for program in place.programs:
        prompt = new_prompt()
        await reused_anew(place.url, prompt)
        async with manager_of(place.url, io_timeout=0.5) as manager:
            await reused(manager, new_prompt())
            getattr(program, fault)()
            try:
                async with asyncio.timeout(20):
                    assert await FakeEngine(manager).serve(prompt) == 0
                    async with manager_of(place.url, io_timeout=0.5, close_timeout=1) as late:
                        assert await FakeEngine(late).serve(prompt) == 0
            finally:
                program.start() if fault == "kill" else program.resume()
            async with manager_of(place.url) as other:

                async def shares():
                    await reused(manager, prompt := new_prompt())
                    await asyncio.sleep(0.2)
                    return await other.probe(prompt) == 160

                await until(shares)


async def write_for_ever(url):
    async with store_of(url) as store:
        for start in itertools.count(0, 8):
            await put(store, range(start, start + 8), 30_000)
            print(start + 8, flush=True)


@pytest.mark.parametrize("signal", [9, 19], ids=["killed", "paused"])
async def test_a_writer_that_stops_leaves_whole_pages_and_holds_nobody_up(place, signal):
    async with store_of(place.url) as store:
        await store.clear()
        command = [sys.executable, __file__, place.url]
        environment = os.environ | {"PYTHONPATH": ":".join(sys.path)}
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as writer:
            try:
                written = [int(writer.stdout.readline()) for _ in range(5)][-1]
                time.sleep(0.005)
                writer.send_signal(signal)
                assert (await get(store, range(400), 30_000))[:written] == list(range(written))
                new = [10**6, 10**6 + 1]
                assert await put(store, new) == await get(store, new) == new
            finally:
                writer.kill()


@pytest.mark.parametrize(
    "url",
    [
        "s3://",
        "s3://key:hunter2/x@bucket",
        "s3://key:12/hunter2@bucket",
        "s3://:hunter2@bucket",
        "s3://key:hunter2@bucket/../x",
        "s3://bucket?secret=hunter2",
        "s3://bucket?endpoint=hunter2:9000",
        "s3://bucket?region=",
        "s3://bucket?size=1GiB&size=2GiB",
        "file://hunter2/relative",
        "file:///x?size=hunter2",
        "file:///x?size=10",
        "file:///x?sise=1GiB",
        "file:///x#hunter2",
        "mooncake://",
        "mooncake://host:hunter2",
        "mooncake://user:hunter2@host",
        "mooncake://host?protocol=hunter2",
        "mooncake://host?admin_port=70000",
    ],
)
def test_a_malformed_url_is_refused_and_not_repeated(url):
    with pytest.raises(kvflow.ConfigError, match="Its form is") as raised:
        store_at(url, 1)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


if __name__ == "__main__":
    asyncio.run(write_for_ever(sys.argv[1]))
