"""The disk and remote tiers, through the manager."""

import asyncio
import hashlib
import json
import resource
import struct

import attrs
import numpy as np
import pytest
import servers
from rigs import FULL, idle, prompt, reuse, rig, state_of_one_page, stays_pending, until, windowed
from view_bytes import read_bytes, write_bytes

import kvflow
from kvflow.runtime.shard import LocalShard
from kvflow.testing import ControlledStore

CACHED = prompt(1, 128)
HYBRID = [FULL, windowed(20, 2), state_of_one_page()]


@pytest.fixture
def disk(tmp_path):
    return {"disk_path": tmp_path / "store", "disk_size": "4MiB"}


class Wrapped:
    """Gives the test the controls of the manager's real store."""

    def __call__(self, store):
        self.store = ControlledStore(store)
        return self.store


async def store_eight_blocks(disk):
    """Returns the bytes of each page."""
    async with rig(**disk) as (manager, engine), manager.request(CACHED) as cache:
        await engine.feed(cache, CACHED)
        return [np.asarray(manager.pool(0))[page].tobytes() for page in cache.page_table(0)]


def documented_keys(tokens, block=16):
    """The keys of docs/formats.md, for the default rig."""
    model = [["test", "", "", [[[2, 1, 4], "float16", None, 0, []]]]]
    identity = hashlib.sha256(json.dumps([1, block, "NHD", model]).encode()).digest()
    key, keys = hashlib.sha256(identity + bytes(32)).digest(), []
    for start in range(0, len(tokens), block):
        key = hashlib.sha256(key + struct.pack(f"<{block}i", *tokens[start : start + block]))
        key = key.digest()
        keys.append(hashlib.sha256(key + struct.pack("<i", 0)).digest())
    return keys


@pytest.mark.parametrize("block", [1, 5, 6, 8, 16, 21, 22, 24, 25, 38, 40, 64, 256])
async def test_keys_are_the_documented_chain(disk, block):
    """The sizes lie on both sides of each edge in SHA-256's padding."""
    tokens = prompt(1, 3 * block)
    async with rig(wrap_store=(wrapped := Wrapped()), block=block, **disk) as (_, engine):
        await engine.serve(tokens)
    assert wrapped.store.keys == documented_keys(tokens, block)


@pytest.mark.parametrize("layers", [[FULL], HYBRID], ids=["full", "hybrid"])
@pytest.mark.parametrize("host_pages", [0, 16])
async def test_prefixes_come_back_from_disk_after_eviction_and_restart(
    device_name, disk, layers, host_pages
):
    options = {"pages": 24, "host_pages": host_pages, "device": device_name, **disk}
    scope = {"salt": "tenant", "media": [kvflow.Media("cat", 20, 9)]}
    async with rig(*layers, **options) as (manager, engine):
        await engine.serve(CACHED, **scope)
        for number in range(2, 9):
            await engine.serve(prompt(number, 128))
        assert await engine.serve([*CACHED, 1], **scope) == 128
        assert manager.stats().tiers["disk"].reused_tokens == 128
    async with rig(*layers, **options) as (manager, engine):
        assert await engine.serve([*CACHED, 1], salt="other", media=scope["media"]) == 0
        assert (
            await manager.probe([*CACHED, 1], salt="tenant", media=[kvflow.Media("dog", 20, 9)])
            <= 16
        )
        assert await manager.probe([*CACHED, 1], **scope) == 128
        assert await engine.serve(CACHED, **scope) == (127 if layers == [FULL] else 112)


@pytest.mark.parametrize("damage", ["flip", "truncate", "swap"])
async def test_a_damaged_block_ends_the_hit(disk, damage):
    pages = await store_eight_blocks(disk)
    path = disk["disk_path"] / "kvflow.pages"
    data = bytearray(path.read_bytes())
    fourth, fifth, size = data.index(pages[3]), data.index(pages[4]), len(pages[3])
    if damage == "flip":
        data[fourth + 9] ^= 4
    elif damage == "swap":
        data[fourth : fourth + size], data[fifth : fifth + size] = pages[4], pages[3]
    else:
        del data[fourth + size // 2 :]
    path.write_bytes(data)
    async with rig(**disk) as (_, engine):
        assert await reuse(engine, CACHED, 128) == 48


async def test_a_hung_read_ends_the_hit_and_holds_nobody_else_up(disk):
    await store_eight_blocks(disk)
    fourth = documented_keys(CACHED)[3]
    async with rig(wrap_store=(wrapped := Wrapped()), io_timeout=0.3, **disk) as (manager, engine):
        wrapped.store.on_start = lambda call: None if fourth in call.keys else call.complete()
        hung = asyncio.create_task(reuse(engine, CACHED, 128))
        await until(lambda: wrapped.store.pending)
        await engine.serve(prompt(2, 10))
        assert not hung.done()
        assert await hung == 48
        assert manager.stats().tiers["disk"].errors
        wrapped.store.release()


async def test_a_hit_that_is_evicted_while_its_request_queues_comes_from_disk(disk):
    async with rig(pages=9, **disk) as (manager, engine):
        await engine.serve(CACHED)
        async with manager.request(prompt(2, 144)) as ahead:
            queued = asyncio.create_task(reuse(engine, CACHED, 128))
            assert await stays_pending(queued)
            await engine.feed(ahead, prompt(2, 144))
        assert await queued == 128


async def test_a_block_that_vanishes_after_the_lookup_is_forgotten(disk):
    await store_eight_blocks(disk)
    async with rig(wrap_store=(wrapped := Wrapped()), **disk) as (manager, engine):
        wrapped.store.corrupt([documented_keys(CACHED)[4]])
        assert await reuse(engine, CACHED, 128) == 64
        read = manager.stats().tiers["disk"].bytes_read
        assert await reuse(engine, CACHED, 128) == 64
        assert manager.stats().tiers["disk"].bytes_read == read


@pytest.mark.parametrize(
    "other",
    [
        {"model": kvflow.ModelSpec("test", [FULL], revision="b")},
        {"model": kvflow.ModelSpec("test", [attrs.evolve(FULL, dtype="bfloat16")])},
        {"model": kvflow.ModelSpec("test", [attrs.evolve(FULL, kv_heads=2, head_dim=2)])},
        {"model": kvflow.ModelSpec("test", [FULL], shard_id="tp1of2")},
        {"layout": "HND"},
    ],
)
async def test_another_configuration_of_the_same_size_never_hits(disk, other):
    await store_eight_blocks(disk)
    async with rig(**disk) as (manager, _):
        config = attrs.evolve(manager.config, **other)
    async with kvflow.KVCacheManager(config) as manager:
        assert await manager.probe(CACHED) == 0
    async with rig(**disk) as (_, engine):
        assert await reuse(engine, CACHED, 128) == 128


async def test_requests_go_on_while_writes_fail_and_writing_resumes_unaided(disk):
    async with rig(pages=9, wrap_store=(wrapped := Wrapped()), **disk) as (manager, engine):
        wrapped.store.on_start = lambda call: call.fail()
        for number in range(1, 9):
            assert await engine.serve(prompt(number, 128)) == 0
        await idle(manager)
        assert not wrapped.store.keys
        wrapped.store.on_start = None
        async with asyncio.timeout(30):
            while not wrapped.store.keys:
                await engine.serve(prompt(number := number + 1, 128))
                await asyncio.sleep(0.05)


async def test_a_store_that_never_answers_holds_requests_up_only_briefly(disk):
    async with rig(pages=16, wrap_store=(wrapped := Wrapped()), io_timeout=60, **disk) as (
        _,
        engine,
    ):
        wrapped.store.hold("write")
        async with asyncio.timeout(30):
            for number in range(20):
                assert await engine.serve(prompt(number, 128)) == 0
        wrapped.store.release()


@pytest.mark.parametrize("cleared", [False, True])
async def test_a_prefix_evicted_while_its_write_runs_is_served_until_a_clear(
    device_name, disk, cleared
):
    options = {"pages": 9, "device": device_name, "io_timeout": 60, **disk}
    async with rig(wrap_store=(wrapped := Wrapped()), **options) as (manager, engine):
        wrapped.store.hold("write")
        await engine.serve(CACHED)
        await engine.serve(prompt(2, 9 * 16))
        if cleared:
            await manager.clear()
        assert not wrapped.store.keys
        assert await engine.serve([*CACHED, 1]) == (0 if cleared else 128)
        assert manager.stats().tiers["disk"].reused_tokens == (0 if cleared else 128)


async def test_the_disk_shrinks_to_a_smaller_quota_and_keeps_the_heads(disk):
    def folder_bytes():
        return sum(path.stat().st_blocks * 512 for path in disk["disk_path"].iterdir())

    tokens = prompt(1, 900 * 16)
    async with rig(pages=901, **disk) as (_, engine):
        await engine.serve(tokens)
    assert folder_bytes() > 3 << 20
    async with rig(pages=901, **disk | {"disk_size": "2MiB"}) as (manager, _):
        assert folder_bytes() <= 2 << 20
        assert 400 * 16 < await manager.probe(tokens) < 512 * 16
        await manager.resize("disk", "1MiB")
        assert folder_bytes() <= 1 << 20


async def test_clearing_covers_a_write_in_flight_and_a_restart(disk):
    async with rig(host_pages=16, wrap_store=(wrapped := Wrapped()), **disk) as (manager, engine):
        await engine.serve(CACHED[:64])
        await until(lambda: len(wrapped.store.keys) == 4)
        wrapped.store.hold("write")
        await engine.serve(CACHED)
        await until(lambda: wrapped.store.pending)
        await manager.clear()
        wrapped.store.release()
        await idle(manager)
        assert await manager.probe(CACHED) == 0
    async with rig(**disk) as (manager, _):
        assert await manager.probe(CACHED) == 0


@pytest.mark.parametrize("corrupt", [False, True])
async def test_a_suspended_request_goes_to_disk_and_back_or_fails_cleanly(
    device_name, disk, corrupt
):
    wrapped = Wrapped()
    async with rig(*HYBRID, pages=18, wrap_store=wrapped, device=device_name, **disk) as (
        manager,
        engine,
    ):
        cache = await manager.acquire(CACHED[:70], max_new_tokens=10)
        await engine.feed(cache, CACHED[:75])
        await cache.suspend()
        await engine.serve(prompt(2, 128))
        assert cache.tier == "disk"
        if corrupt:
            wrapped.store.corrupt(wrapped.store.pinned_keys[-1:])
            with pytest.raises(kvflow.PageLostError):
                await cache.resume()
            await until(lambda: cache.state == "released")
        else:
            await cache.resume()
            await engine.feed(cache, CACHED[:80])
            await cache.release_resources()
        await until(lambda: not wrapped.store.pinned_keys)


async def test_a_cancelled_request_keeps_its_pages_until_its_read_ends(disk):
    await store_eight_blocks(disk)
    async with rig(pages=9, wrap_store=(wrapped := Wrapped()), io_timeout=60, **disk) as (
        manager,
        engine,
    ):
        wrapped.store.hold("read")
        loading = asyncio.create_task(manager.acquire([*CACHED, 1]))
        await until(lambda: wrapped.store.pending)
        loading.cancel()
        other = asyncio.create_task(engine.serve(prompt(2, 128)))
        assert await stays_pending(other)
        wrapped.store.release()
        await other
        assert loading.cancelled()


async def test_managers_share_prefixes_through_a_server_that_dies_and_returns():
    async def shared(number):
        await writer.serve(prompt(number, 128))
        await asyncio.sleep(0.05)
        return await reader.serve([*prompt(number, 128), 1])

    async def hits_again(first):
        async with asyncio.timeout(40):
            while await shared(first := first + 1) != 128:
                continue

    with servers.server() as server:
        options = {"remote_url": server.url, "io_timeout": 0.3}
        async with rig(**options) as (_, writer), rig(**options) as (manager, reader):
            await hits_again(0)
            assert manager.stats().tiers["remote"].reused_tokens >= 128
            for first, stop, restart in (
                (1000, server.pause, server.resume),
                (2000, server.kill, server.start),
            ):
                stop()
                assert await asyncio.gather(*map(shared, range(first, first + 4))) == [0] * 4
                restart()
                await hits_again(first + 4)


async def test_a_hand_off_carries_the_partial_block_the_state_and_no_stale_page(device_name):
    tokens = prompt(1, 110)
    with servers.server() as server:
        options = {"remote_url": server.url, "device": device_name}
        async with (
            rig(*HYBRID, **options) as (prefill, first),
            rig(*HYBRID, **options) as (decode, second),
        ):
            async with prefill.request(tokens[:100], salt="a") as cache:
                await first.feed(cache, tokens[:100], salt="a")
                ticket = await cache.hand_off()
            for wrong, salt in ((tokens[:100], "b"), (tokens[1:101], "a")):
                with pytest.raises(kvflow.PageLostError):
                    await decode.acquire(wrong, salt=salt, prefilled=ticket)
            async with decode.request(
                tokens[:100], max_new_tokens=10, salt="a", prefilled=ticket
            ) as cache:
                assert (cache.state, cache.committed_tokens) == ("decode", 100)
                assert decode.stats().tiers["remote"].bytes_read == (7 + 3 + 1) * 256
                await second.feed(cache, tokens, salt="a")


async def test_pages_move_as_byte_ranges_and_are_published_only_once_vouched_for(device_name):
    tokens = prompt(1, 110)
    async with (
        rig(*HYBRID, device=device_name) as (prefill, first),
        rig(*HYBRID, device=device_name) as (decode, second),
    ):
        async with decode.request(tokens[:100], prefilled=True):
            pass
        assert await decode.probe(tokens) == 0
        async with (
            prefill.request(tokens[:100]) as source,
            decode.request(tokens[:100], max_new_tokens=10, prefilled=True) as target,
        ):
            await first.feed(source, tokens[:100])
            theirs, ours = prefill.pool(0), decode.pool(0)
            for (start, size), (end, _) in zip(
                source.byte_ranges().tolist(), target.byte_ranges().tolist(), strict=True
            ):
                write_bytes(
                    ours, end - ours.address, read_bytes(theirs, start - theirs.address, size)
                )
            await second.feed(target, tokens)
        assert await reuse(second, tokens, 110) == 110


async def test_a_hit_suspended_to_disk_before_its_first_reserve_comes_back(disk):
    async with rig(pages=4, extra_tokens=4, **disk) as (manager, engine):
        await engine.serve(CACHED[:32])
        async with manager.request(CACHED[:33]) as cache:
            await cache.suspend()
            await engine.serve(prompt(2, 56))
            assert cache.tier == "disk"
            await cache.resume()
            await engine.feed(cache, CACHED[:33])


async def test_the_first_prefix_after_a_full_disk_has_room_again_is_stored(disk):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    async with rig(pages=9, **disk) as (manager, engine):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            for number in range(2, 8):
                await engine.serve(prompt(number, 128))
                await idle(manager)
                await asyncio.sleep(0.02)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert manager.stats().tiers["disk"].errors
        await engine.serve(CACHED)
    async with rig(**disk) as (_, engine):
        assert await reuse(engine, CACHED, 128) == 128


async def test_a_clear_voids_a_hand_off_that_nobody_has_claimed():
    with servers.server() as server:
        async with rig(remote_url=server.url) as (manager, engine):
            async with manager.request(CACHED) as cache:
                await engine.feed(cache, CACHED)
                ticket = await cache.hand_off()
            await manager.clear()
            with pytest.raises(kvflow.PageLostError):
                await manager.acquire(CACHED, max_new_tokens=1, prefilled=ticket)
            assert await manager.probe(CACHED) == 0


async def test_a_slow_server_gets_the_patience_that_io_timeout_asks_for():
    with servers.server() as server:
        async with rig(remote_url=server.url, io_timeout=60) as (_, engine):
            await engine.serve(CACHED)
        async with rig(remote_url=server.url, io_timeout=60) as (manager, _):
            server.pause()
            asyncio.get_running_loop().call_later(1.3, server.resume)
            assert await manager.probe([*CACHED, 1]) == 128


async def test_a_slow_start_does_not_rank_pages_in_the_future(disk, monkeypatch):
    allocate = LocalShard.allocate

    async def slowly(*arguments):
        await asyncio.sleep(0.5)
        await allocate(*arguments)

    tokens = prompt(1, 40 * 16 + 1)
    with monkeypatch.context() as patch:
        patch.setattr(LocalShard, "allocate", slowly)
        async with rig(**disk) as (_, engine):
            await engine.serve(tokens)
    async with rig(**disk | {"disk_size": 24 * 4096}) as (manager, _):
        assert await manager.probe(tokens) == 20 * 16
