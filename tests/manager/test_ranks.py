"""One manager, and workers that own the bytes."""

import asyncio
import pickle

import attrs
import numpy as np
import pytest
import servers
from parallel import TWO_HEADS, cluster
from rigs import config_of, prompt

import kvflow
from kvflow.testing import ControlledDevice

TOKENS = prompt(1, 70)
HYBRID = [TWO_HEADS, attrs.evolve(TWO_HEADS, window=20)]


@pytest.mark.parametrize("layers", [[TWO_HEADS], HYBRID], ids=["full", "hybrid"])
async def test_hits_inside_a_block_forks_and_the_host_work_on_every_rank(layers, device_name):
    devices = device_name, "cpu"
    async with cluster(*layers, pages=12 * len(layers), host_pages=99, devices=devices) as (
        manager,
        engine,
    ):
        await engine.serve(TOKENS)
        assert await engine.serve([*TOKENS, 5, 6], [7, 8]) == 70
        async with manager.request(TOKENS[:20], max_new_tokens=2) as cache:
            await engine.feed(cache, TOKENS[:20])
            async with await cache.fork() as child:
                await engine.feed(child, [*TOKENS[:20], 1])
            await cache.suspend()
            await engine.serve(prompt(2, manager.max_sequence_length))
            assert cache.tier == "host"
            await cache.resume()
            engine.check(cache, TOKENS[:20])


async def test_each_rank_reads_its_own_disk_and_a_hit_is_what_all_have(tmp_path):
    async with cluster(folder=tmp_path) as (_, engine):
        await engine.serve(TOKENS)
    async with cluster(folder=tmp_path) as (manager, engine):
        assert await engine.serve(TOKENS) == 64
        assert manager.stats().tiers["disk"].bytes_read == 4 * 16 * 16
    pages = tmp_path / "1" / "kvflow.pages"
    damaged = bytearray(pages.read_bytes())
    damaged[3 * 4096] ^= 1
    pages.write_bytes(damaged)
    async with cluster(folder=tmp_path) as (manager, engine):
        assert await engine.serve(TOKENS) == 32
        assert manager.stats().errors == 1


async def test_a_copy_that_fails_on_one_rank_is_a_miss_on_all():
    device = ControlledDevice()
    async with cluster(pages=5, host_pages=99, devices=("cpu", device)) as (manager, engine):
        await engine.serve(TOKENS)
        await engine.serve(prompt(2, manager.max_sequence_length))
        device.fail_next("host_to_device", times=9)
        assert await engine.serve(TOKENS) == 0


@pytest.mark.parametrize("layer", [TWO_HEADS, kvflow.LatentAttention(8, dtype="float16")])
async def test_hand_offs_clears_and_revisions_reach_every_rank(layer):
    with servers.server() as server:
        async with (
            cluster(layer, remote_url=server.url) as (prefill, first),
            cluster(layer, remote_url=server.url) as (decode, second),
        ):
            async with prefill.request(TOKENS) as cache:
                await first.feed(cache, TOKENS)
                ticket = await cache.hand_off()
            async with decode.request(TOKENS, prefilled=ticket) as cache:
                second.check(cache, TOKENS)
            await prefill.clear()
            assert await decode.probe(TOKENS) == 0
            await prefill.set_revision("new")
            await first.serve(TOKENS)
            await prefill.settle()
            assert await decode.probe(TOKENS) == 0
            await decode.set_revision("new")
            assert await second.serve(TOKENS) == 64


async def test_a_request_on_the_disks_survives_sleep_and_a_new_revision(tmp_path):
    async with cluster(folder=tmp_path) as (manager, engine), manager.request(TOKENS) as cache:
        await engine.feed(cache, TOKENS)
        before = [np.asarray(one.pool(0))[cache.page_table(0)] for one in engine.workers]
        await cache.suspend()
        await manager.sleep()
        await manager.set_revision("new")
        await manager.wake()
        assert cache.tier == "disk"
        await cache.resume()
        for worker, expected in zip(engine.workers, before, strict=True):
            assert np.asarray(worker.pool(0))[cache.page_table(0)].tobytes() == expected.tobytes()


@pytest.mark.parametrize("form", ["padded", "indptr"])
@pytest.mark.parametrize("fixed", [{}, {"max_rows": 8, "max_tokens": 4096, "max_length": 4096}])
async def test_workers_keep_up_with_the_tables_from_small_changes(form, fixed):
    async with cluster(*HYBRID, pages=2000) as (manager, engine):
        caches = [await manager.acquire(prompt(n, 1000), max_new_tokens=40) for n in range(4)]
        batch, sizes = manager.batch(caches, **fixed), []
        for step in range(36):
            count = 1 if step else 1000
            await batch.reserve(count)
            sizes.append(len(pickle.dumps(engine.exchange(batch, form))))
            for layer in (0, 1):
                ours, theirs = batch.tables(layer, form), engine.workers[1].tables(layer)
                assert all(map(np.array_equal, attrs.astuple(ours), attrs.astuple(theirs)))
                padded = engine.workers[0].tables(layer, on_device=True)
                assert np.array_equal(np.from_dlpack(padded.lengths)[: len(batch)], ours.lengths)
            await batch.commit([t for n in range(len(batch)) for t in prompt(n, count)], count)
            if step == 20:
                batch.remove(caches[1])
        assert sorted(sizes)[18] < 1500  # The page tables alone take 2,000 bytes.
        for cache in caches:
            cache.finish()


async def test_workers_own_their_tensors():
    def tensors():
        return [np.zeros((2, 6, 16, 1, 4), np.float16)]

    options = {"tensors": tensors, "ranks": kvflow.Ranks(2, pages=6), "host_pages": 32}
    async with cluster(**options) as (manager, engine):
        assert manager.total_pages() == {"full": 5}
        for number in (1, 2):
            await engine.serve(prompt(number, 70))
        assert await engine.serve(TOKENS) == 69


@pytest.mark.parametrize("how", ["falls silent", "breaks down", "is declared dead"])
async def test_a_lost_rank_ends_every_request_with_a_typed_error(how):
    device, ranks = ControlledDevice(), kvflow.Ranks(2, timeout=0.1)
    async with cluster(pages=5, devices=("cpu", device), ranks=ranks) as (manager, engine):
        cache = await manager.acquire(TOKENS)
        waiting = asyncio.create_task(manager.acquire(prompt(2, 70)))
        await asyncio.sleep(0.15)  # A rank that nobody needs may be silent.
        if how == "falls silent":
            engine.silent.add(1)
        elif how == "breaks down":
            device.hold("fence")
        else:
            with pytest.raises(kvflow.DeviceError, match="rank 1 is lost: it crashed"):
                ranks.fail(1, "it crashed")
        cache.finish()
        if how == "breaks down":
            engine.exchange()
            device.break_down()
        with pytest.raises(kvflow.DeviceError, match="rank 1 is lost"):
            await asyncio.wait_for(waiting, 20)


async def test_disagreement_and_misuse_are_refused_by_name():
    ranks = kvflow.Ranks(1)
    with pytest.raises(kvflow.InvalidStateError, match="no open manager"):
        ranks.orders()
    async with (
        kvflow.KVCacheManager(config_of(), ranks=ranks) as manager,
        kvflow.Worker(config_of(pages=9), 0) as worker,
    ):
        with pytest.raises(kvflow.ConfigError, match="another manager"):
            kvflow.KVCacheManager(config_of(), ranks=ranks)
        with pytest.raises(kvflow.InvalidStateError, match=r"Worker\.pool"):
            manager.pool(0)
        with pytest.raises(kvflow.InvalidArgumentError, match="ranks 0 to 0"):
            ranks.accept([(1, 0, ())])
        first, second = ranks.orders(), ranks.orders()
        with pytest.raises(kvflow.InvalidStateError, match="in order"):
            worker.execute(second)
        with pytest.raises(kvflow.ConfigError, match="device pages"):
            worker.execute(first)
        ranks.accept([worker.report()])
        with pytest.raises(kvflow.DeviceError, match="device pages"):
            await manager.acquire(TOKENS)


async def test_ranks_that_are_given_one_config_do_not_read_each_others_pages(monkeypatch):
    monkeypatch.setattr(kvflow.ModelSpec, "shard", lambda model, **_: model)
    with servers.server() as server:
        for reused in (0, 64):
            async with cluster(remote_url=server.url) as (_, engine):
                assert await engine.serve(TOKENS) == reused
