"""A prefix in use stays whole in a shared store, and what was cleared stays gone."""

import asyncio

import pytest
import servers

import kvflow
from kvflow.testing import ControlledStore, FakeEngine, checked_manager

FULL = kvflow.Attention(kv_heads=1, head_dim=8, dtype="float16")
MODEL = kvflow.ModelSpec("m", [FULL])
PROMPT = list(range(161))


@pytest.fixture(scope="module")
def shared_server():
    with servers.server() as one:
        yield one


@pytest.fixture
def server(shared_server):
    shared_server.call("FLUSHALL")
    return shared_server


def manager_of(server, model=MODEL, **settings):
    settings = {"device": "cpu", "device_size": "4MiB", "io_timeout": 10} | settings
    return checked_manager(kvflow.Config(model, remote_url=server.url, **settings))


async def serve(manager, prompt=PROMPT, **scope):
    reused = await FakeEngine(manager).serve(prompt, **scope)
    await manager.settle()
    return reused


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def lose_all(server):
    server.call("FLUSHALL")


def lose_one(server):
    server.call("UNLINK", server.call("RANDOMKEY"))


def cut_one_short(server):
    server.call("SET", server.call("RANDOMKEY"), "short")


def restart(server):
    server.kill()
    server.start()


@pytest.mark.parametrize("lose", [lose_all, lose_one, cut_one_short, restart])
@pytest.mark.parametrize("prompt", [PROMPT, PROMPT[:160]], ids=["ragged", "whole"])
async def test_a_hit_in_memory_writes_again_what_the_server_lost(server, lose, prompt):
    async with manager_of(server) as worker, manager_of(server) as peer:
        await serve(worker, prompt)
        lose(server)
        assert await serve(worker, prompt) == len(prompt) - 1
        assert await serve(peer) == 160


async def test_only_what_was_lost_is_written_and_nobody_has_to_ask(server):
    async with manager_of(server) as worker:
        await serve(worker)
        written = worker.stats().tiers["remote"].bytes_written
        lose_one(server)
        async with worker.request(PROMPT):
            await until(lambda: worker.stats().tiers["remote"].bytes_written > written)
        await worker.settle()
        assert worker.stats().tiers["remote"].bytes_written == written // 10 * 11


async def test_a_prefix_of_several_rounds_is_repaired_to_its_end(server):
    prompt = list(range(16 * 2500 + 1))
    async with manager_of(server) as worker:
        await serve(worker, prompt)
        lose_all(server)
        async with worker.request(prompt):
            await until(lambda: server.call("DBSIZE") == 2500)


async def test_a_hybrid_is_repaired_in_every_group(server):
    window = kvflow.Attention(kv_heads=1, head_dim=8, dtype="float16", window=32)
    model = kvflow.ModelSpec("hybrid", [FULL, window])
    async with manager_of(server, model) as worker, manager_of(server, model) as peer:
        await serve(worker)
        lose_all(server)
        await serve(worker)
        assert await serve(peer) == 160


async def test_a_long_request_repairs_its_own_pages_when_it_ends(server, monkeypatch):
    monkeypatch.setattr("kvflow.runtime.repair._LONG_SECONDS", 0.01)
    async with manager_of(server) as worker:
        async with worker.request(PROMPT) as cache:
            await cache.reserve(len(PROMPT))
            await cache.commit(PROMPT)
            await worker.settle()
            lose_all(server)
            await asyncio.sleep(0.02)
        await worker.settle()
        assert server.call("DBSIZE") == 10


async def test_a_repair_that_is_due_brings_back_nothing_that_was_cleared(server):
    async with manager_of(server) as worker, manager_of(server) as peer:
        await serve(worker)
        async with worker.request(PROMPT):
            await peer.clear()
        await worker.settle()
        assert server.call("KEYS", "kvflow:1:*") == []
        assert await worker.probe(PROMPT) == await peer.probe(PROMPT) == 0


async def test_many_hits_cost_a_store_one_question():
    store, asked = ControlledStore("remote"), []
    config = kvflow.Config(MODEL, device="cpu", device_size="1MiB")
    async with checked_manager(config, stores=[store]) as manager:
        await serve(manager)
        store.on_start = lambda call: (asked.append(len(call.keys)), call.complete())
        caches = [manager.create(PROMPT) for _ in range(8)]
        await asyncio.gather(*(cache.resume() for cache in caches))
        await manager.settle()
        assert asked == [10]
        for cache in caches:
            cache.cancel()


@pytest.mark.parametrize("has_media", [False, True])
async def test_keys_that_were_hashed_on_a_thread_are_the_same(server, has_media):
    """The writer's long prompt goes to a thread, and the reader's start of it does not."""
    prompt = list(range(16 * 600))
    scope = {"media": [kvflow.Media(b"picture", 20, 30)]} if has_media else {}
    async with manager_of(server) as writer, manager_of(server) as reader:
        await serve(writer, prompt[:100], **scope)
        await serve(writer, prompt, **scope)
        assert await serve(reader, prompt[: 16 * 500 + 1], **scope) == 16 * 500
        assert await serve(reader, [*prompt, 0], **scope) == 16 * 600
