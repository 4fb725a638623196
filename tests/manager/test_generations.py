"""What may not be shared stays unshared, by every route."""

import asyncio
import contextlib
import random

import pytest
import servers
from rigs import config_of, prompt

import kvflow
from kvflow.events import Cleared
from kvflow.testing import ControlledStore, FakeEngine, checked_manager

TOKENS = prompt(1, 65)


@pytest.fixture
def store():
    return ControlledStore("remote")


@contextlib.asynccontextmanager
async def worker(*stores, **options):
    async with checked_manager(config_of(**options), stores=stores) as manager:
        yield manager, FakeEngine(manager)


async def computed(manager, engine, tokens=TOKENS):
    cache = await manager.acquire(tokens, max_new_tokens=4)
    await engine.feed(cache, tokens)
    return cache


async def test_a_clear_reaches_the_memory_and_the_disk_of_another_manager(store):
    disk = ControlledStore("disk")
    async with worker(store, disk) as (first, engine), worker(store) as (second, _):
        await engine.serve(TOKENS)
        await first.settle()
        with first.events() as events:
            await second.clear()
            assert await engine.serve(TOKENS) == 0
            assert events.receive_nowait() == Cleared()
        await first.settle()
        assert await second.probe(TOKENS) == 64  # They go on sharing.


async def test_a_manager_that_was_away_does_not_serve_its_old_disk(store, tmp_path):
    disk = {"disk_path": tmp_path, "disk_size": "4MiB"}
    async with worker(store, **disk) as (_, engine):
        await engine.serve(TOKENS)
    async with worker(store) as (other, _):
        await other.clear()
    async with worker(store, **disk) as (_, engine):
        assert await engine.serve(TOKENS) == 0
    async with worker(**disk) as (_, engine):  # The disk has recorded the generation.
        assert await engine.serve(TOKENS) == 64


async def test_an_idle_manager_that_closes_writes_nothing_old(store):
    async with worker(store) as (new, _):
        async with worker(store) as (old, engine):
            await engine.serve(TOKENS)
            await old.settle()
            await new.clear()
        assert (store.keys, await new.probe(TOKENS)) == ([], 0)


async def test_a_store_that_comes_back_from_a_snapshot_is_put_right(store):
    async with worker(store) as (manager, engine):
        await engine.serve(TOKENS)
        await manager.settle()
        roll_back = store.snapshot()
        await manager.clear()
        roll_back()
        assert await manager.probe(TOKENS) == 0
        async with worker(store) as (other, _):
            assert await other.probe(TOKENS) == 0


async def test_a_clear_while_the_server_is_paused_holds_and_reaches_others_unaided():
    with servers.server() as server:
        options = {"remote_url": server.url, "io_timeout": 0.2}
        async with worker(**options) as (manager, engine), worker(**options) as (other, _):
            await engine.serve(TOKENS)
            await manager.settle()
            assert await other.probe(TOKENS) == 64
            server.pause()
            with pytest.raises(kvflow.StoreError):
                await manager.clear()
            server.resume()
            async with asyncio.timeout(20):
                while await other.probe(TOKENS):
                    await asyncio.sleep(0.05)
            assert await manager.probe(TOKENS) == 0


async def test_a_clear_is_not_hidden_by_an_earlier_one_from_a_faster_clock(store, monkeypatch):
    async with worker(store) as (slow, _), worker(store) as (fast, engine):
        with monkeypatch.context() as patch:
            patch.setattr("time.time_ns", lambda: 4 * 10**18)
            await fast.clear()
        await engine.serve(TOKENS)
        await slow.clear()
        assert await engine.serve(TOKENS) == 0


async def test_clears_after_one_from_a_faster_clock_do_not_pick_one_generation(store, monkeypatch):
    monkeypatch.setattr("secrets.randbelow", random.Random(0).randrange)
    async with worker(store) as (first, engine), worker(store) as (second, _):
        with monkeypatch.context() as patch:
            patch.setattr("time.time_ns", lambda: 4 * 10**18)
            await first.clear()
        for _ in range(5):
            await second.probe(TOKENS)  # Both are in one generation, ahead of their clocks.
            await first.clear()
            await engine.serve(TOKENS)
            await second.clear()
            assert await engine.serve(TOKENS) == 0


@pytest.mark.parametrize("answers", [True, False])
async def test_a_clear_that_later_ones_overtake_ends_as_its_store_has_answered(store, answers):
    async with worker(store) as (manager, _):
        agree, later = store.agree, []

        async def overtaken(generation):
            if len(later) < 50 and not first.done():
                later.append(asyncio.create_task(manager.clear()))
                await asyncio.sleep(0.001)
            return await agree(generation) if answers else None

        store.agree = overtaken
        first = asyncio.create_task(manager.clear())
        with contextlib.nullcontext() if answers else pytest.raises(kvflow.StoreError):
            await first
        assert bool(await agree(0)) == answers
        assert len(later) < 50  # It has not waited for them to stop.
        failures = await asyncio.gather(*later, return_exceptions=True)
        assert [failure is None for failure in failures] == [answers] * len(later)


@pytest.mark.parametrize("who_clears", [0, 1])
@pytest.mark.parametrize("forked", [False, True])
async def test_a_request_from_before_a_clear_is_not_handed_off(store, who_clears, forked):
    async with worker(store) as (prefill, engine), worker(store) as (decode, _):
        async with await computed(prefill, engine) as cache:
            await (prefill, decode)[who_clears].clear()
            async with await cache.fork() if forked else contextlib.nullcontext(cache) as leaving:
                with pytest.raises(kvflow.StoreError, match="cleared"):
                    await leaving.hand_off()
            await engine.feed(cache, [*TOKENS, 1, 2])
        assert await decode.probe(TOKENS) == 0


async def test_a_ticket_from_before_a_clear_is_lost_even_if_its_pages_are_not(store):
    async with worker(store) as (prefill, engine), worker(store) as (decode, _):
        async with await computed(prefill, engine) as cache:
            ticket = await cache.hand_off()
        await prefill.clear()
        with pytest.raises(kvflow.PageLostError):
            await decode.acquire(TOKENS, prefilled=ticket)


async def test_a_ticket_from_after_a_clear_is_shared_by_a_manager_that_missed_it(store):
    async with worker(store) as (prefill, engine), worker(store) as (decode, decoder):
        await prefill.clear()
        async with await computed(prefill, engine) as cache:
            ticket = await cache.hand_off()
        await prefill.settle()
        store.vanish(set(store.keys) - set(store.pinned_keys))
        async with decode.request(TOKENS, prefilled=ticket) as cache:
            decoder.check(cache, TOKENS)
        assert await decoder.serve(TOKENS) == 64


async def test_a_ticket_works_once_for_simultaneous_claims(store):
    async with worker(store) as (first, engine), worker(store) as (second, _):
        async with await computed(first, engine) as cache:
            ticket = await cache.hand_off()
        claims = [one.acquire(TOKENS, prefilled=ticket) for one in (first, second, second)]
        outcomes = await asyncio.gather(*claims, return_exceptions=True)
        [winner] = [one for one in outcomes if not isinstance(one, kvflow.PageLostError)]
        await winner.release_resources()


@pytest.mark.parametrize("route", ["direct", "scheduler", "restarted"])
async def test_an_unshared_request_stays_so_where_it_is_handed_off(store, route):
    async with worker(store) as (prefill, engine), worker(store) as (decode, _):
        async with prefill.request(TOKENS) as cache:
            await cache.reserve(65)
            engine.forward(cache, TOKENS)
            await cache.commit(TOKENS, publish=False)
            ticket = await cache.hand_off()
        if route == "direct":
            await (await decode.acquire(TOKENS, prefilled=ticket)).release_resources()
        else:
            async with kvflow.Scheduler(decode) as scheduler:
                generation = scheduler.submit([*TOKENS, 5], max_new_tokens=3, prefilled=ticket)
                await (await scheduler.next_step()).report([7])
                if route == "restarted":
                    await scheduler.pause(restart=True)
                    scheduler.resume()
                while generation.finish_reason is None:
                    await (await scheduler.next_step()).report([7])
        await decode.settle()
        assert (await decode.probe(TOKENS), await prefill.probe(TOKENS)) == (0, 0)


async def test_a_request_that_its_caller_fills_learns_of_a_clear_first(store):
    """Or its pages would be exchanged for the equal ones from before the clear."""
    async with worker(store) as (first, engine), worker(store) as (second, _):
        await engine.serve(TOKENS)
        old = await computed(first, engine)
        await first.settle()
        await second.clear()
        async with old, first.request(TOKENS, prefilled=True, max_new_tokens=1) as cache:
            await cache.reserve(1)
            await cache.commit([7])
            assert set(cache.page_table(0)).isdisjoint(old.page_table(0))


async def test_a_hit_in_memory_waits_for_the_news_of_a_clear_however_slow_the_store(store):
    async def slowly(generation, agree=store.agree):
        await asyncio.sleep(0.15)
        return await agree(generation)

    async with worker(store) as (first, engine), worker(store) as (second, _):
        await engine.serve(TOKENS)
        await first.settle()
        await second.clear()
        store.agree = slowly
        assert await first.probe(TOKENS) == 0


@pytest.mark.parametrize("kind", ["disk", "remote"])
async def test_a_fill_from_before_a_clear_is_not_shared(kind):
    async with worker(ControlledStore(kind)) as (manager, _):
        async with manager.create(TOKENS, prefilled=True, max_new_tokens=1) as cache:
            await manager.clear()
            await cache.resume()
            await cache.reserve(1)
            await cache.commit([1])
        assert await manager.probe(TOKENS) == 0


async def test_a_cancelled_hand_off_leaves_nothing_in_the_store(store):
    async with worker(store) as (manager, engine):
        cache = await computed(manager, engine)
        await manager.settle()
        store.hold("write")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(cache.hand_off(), 0.05)
        store.release()
        await asyncio.sleep(0.05)
        await manager.settle()
        assert store.pinned_keys == []


@pytest.mark.parametrize("host_pages", [0, 4000])
async def test_requests_go_on_while_a_large_clear_is_swept(host_pages):
    prompts = [prompt(number, 2000) for number in range(12)]
    config = config_of(block=1, pages=25_000, host_pages=host_pages, device="meta")
    async with checked_manager(config) as manager:

        async def serve(tokens):
            async with manager.request(tokens) as cache:
                await cache.reserve(len(tokens) - cache.reused_tokens)
                await cache.commit(tokens[cache.reused_tokens :])
            return cache.reused_tokens

        for tokens in prompts:
            await serve(tokens)
        with manager.events() as events:
            clearing = asyncio.create_task(manager.clear())
            await asyncio.sleep(0)
            assert manager.stats().tiers["device"].pages > 0, "it was all done in one turn"
            assert events.snapshot() == []
            for tokens in prompts[:8]:
                assert await serve(tokens) == 0
                manager.audit()
            await clearing
            heard = [events.receive_nowait() for _ in range(8)]
            assert [list(event.tokens) for event in heard] == prompts[:8]
        assert manager.stats().tiers["device"].pages == 8 * 2000
        assert [await manager.probe(tokens) for tokens in prompts] == [1999] * 8 + [0] * 4
