import asyncio
import contextlib
import itertools
import random

import numpy as np
import pytest
from rigs import (
    FULL,
    config_of,
    device_pages,
    idle,
    prompt,
    rig,
    state_of_one_page,
    stays_pending,
    until,
    windowed,
)

import kvflow
from kvflow.testing import FakeEngine, checked_manager


def pages_by_group(manager):
    return {
        name: group.pages_in_use for name, group in manager.stats().tiers["device"].groups.items()
    }


async def test_a_window_lets_its_stale_pages_go():
    tokens, peaks = prompt(1, 705), {}
    async with rig(FULL, windowed(128, 1), block=32) as (manager, engine):
        async with manager.request(tokens[:256], max_new_tokens=449) as cache:
            await engine.feed(cache, tokens[:256])
            for length in range(257, 706):
                await cache.reserve(1)
                peaks[length] = device_pages(manager)
                await engine.feed(cache, tokens[:length])
    assert (max(peaks[length] for length in range(257, 705)), peaks[705]) == (28, 29)


@pytest.mark.parametrize(("pages", "limit"), [(128, 1024), (64, 1020)])
async def test_extra_tokens_count_against_the_pool_and_not_the_model(pages, limit):
    model = kvflow.ModelSpec("m", [FULL], max_length=1024)
    config = kvflow.Config(
        model, device="cpu", device_size=f"{(pages + 1) * 16} tokens", extra_tokens=4
    )
    async with checked_manager(config) as manager:
        assert manager.max_sequence_length == limit
        await FakeEngine(manager).serve(prompt(1, limit - 3), [1, 2, 3])
        with pytest.raises(kvflow.RequestTooLargeError, match=str(limit)):
            await manager.acquire(prompt(1, limit - 3), max_new_tokens=4)


async def test_rejected_drafts_are_given_back_and_never_reused():
    tokens = prompt(1, 19)
    async with rig(draft_tokens=4) as (manager, engine):
        async with manager.request(tokens[:14], max_new_tokens=2) as cache:
            await engine.feed(cache, tokens[:14])
            await cache.reserve(5)
            assert device_pages(manager) == 2
            engine.forward(cache, tokens)
            await cache.commit(tokens[14:16])
            assert device_pages(manager) == 1
            with pytest.raises(kvflow.RequestTooLargeError):
                await cache.reserve(5)
        assert await engine.serve([*tokens, 0]) == 16


async def test_a_reserve_above_the_chunk_succeeds_only_with_room_to_spare():
    async with rig(windowed(16), pages=12, max_chunk_tokens=16) as (manager, engine):
        async with manager.request(prompt(1, 400)) as cache:
            with pytest.raises(kvflow.OutOfPagesError):
                await cache.reserve(200)
            assert (cache.state, device_pages(manager)) == ("prefill", 0)
            await engine.feed(cache, prompt(1, 400), chunk=160)


DRAFT = {"draft_model": kvflow.ModelSpec("draft", [windowed(128)]), "draft_tokens": 4}


async def test_a_decode_warm_up_takes_only_the_window():
    async with rig(windowed(128), block=32, pages=16, max_chunk_tokens=64, **DRAFT) as (manager, _):
        before = manager.stats()
        [cache] = await manager.add_dummy_requests(1, 8192)
        assert cache.state == "decode"
        assert set(pages_by_group(manager).values()) <= {5, 6}
        assert manager.batch([cache]).tables(0, draft=True).lengths.tolist() == [8196]
        await cache.commit([5])
        await cache.release_resources()
        assert manager.stats() == before


@pytest.mark.parametrize("state", ["prefill", "decode"])
async def test_warm_up_is_all_or_nothing_wherever_the_room_runs_out(state):
    refused = 0
    for pages in range(8, 70):
        async with rig(FULL, pages=pages, **DRAFT) as (manager, engine):
            await engine.serve(prompt(1, 40))
            before = manager.stats(), manager.free_pages()
            try:
                caches = await manager.add_dummy_requests(8, 50, state=state)
            except kvflow.OutOfPagesError:
                refused += 1
                assert (manager.stats(), manager.free_pages()) == before
                continue
            assert ({cache.state for cache in caches}, device_pages(manager)) == ({state}, 64)
            for cache in caches:
                await cache.release_resources()
    assert refused == 64 - 8


async def test_a_cancelled_warm_up_leaves_nothing(control):
    async with rig(pages=16, host_pages=32, **control.options) as (manager, engine):
        control.hold("device_to_host")
        await engine.serve(prompt(1, 128))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(manager.add_dummy_requests(4, 64), 0.02)
        control.release()
        await until(lambda: manager.free_pages() == {"full": 16})


async def test_a_request_that_waits_for_the_draft_cache_holds_nothing():
    draft = kvflow.ModelSpec("draft", [FULL] * 7)
    async with rig(pages=80, draft_model=draft) as (manager, engine):
        assert manager.max_resident_sequences(64) == 2
        running = [await manager.acquire(prompt(n, 64)) for n in (1, 2)]
        free = manager.free_pages()
        third = asyncio.create_task(engine.serve(prompt(3, 64)))
        assert await stays_pending(third)
        assert (manager.free_pages(), manager.stats().pages_in_use) == (free, 0)
        for cache in running:
            await cache.release_resources()
        await third


async def test_all_groups_share_the_hosts_one_budget():
    layers = [kvflow.Attention(8, 128, dtype="float16"), windowed(64), kvflow.Recurrent(3_000_001)]
    async with rig(*layers, device="meta", device_size="32MiB", host_size="64MiB") as (manager, _):
        for number in range(200):
            async with manager.request(prompt(number, 200)) as cache:
                await cache.reserve(200)
                await cache.commit(prompt(number, 200))
        host = manager.stats().tiers["host"]
        assert all(group.pages for group in host.groups.values())
        assert 48 << 20 < host.used_bytes <= host.capacity_bytes <= 64 << 20


def random_config(rng):
    def layer():
        if rng.random() < 0.2:
            return kvflow.Recurrent(rng.randint(1, 900))
        window = rng.choice([None, rng.randint(1, 40)])
        sinks = rng.choice([0, rng.randint(1, 12)]) if window else 0
        return kvflow.Attention(rng.randint(1, 3), 4, dtype="float16", window=window, sinks=sinks)

    def model():
        return kvflow.ModelSpec("m", [layer() for _ in range(rng.randint(1, 3))], max_length=150)

    return kvflow.Config(
        model(),
        draft_model=rng.choice([None, None, model()]),
        device="meta",
        device_size=rng.randint(14_000, 40_000),
        tokens_per_block=rng.choice([1, 3, 4, 8]),
        max_chunk_tokens=rng.randint(1, 40),
        draft_tokens=rng.choice([0, 0, 3]),
        extra_tokens=rng.choice([0, 0, 1, 5]),
    )


async def admitted(manager, lengths):
    """How many of these requests get in at once. They then run to the end, in the largest steps."""
    async with contextlib.AsyncExitStack() as stack:
        caches = []
        for length in lengths:
            try:
                cache = await stack.enter_async_context(manager.create([0] * length))
            except kvflow.RequestTooLargeError:
                break
            if not cache.try_resume():
                break
            caches.append(cache)
        for cache in caches:
            while (left := cache.prompt_tokens - cache.committed_tokens) > 0:
                step = min(left, manager.config.max_chunk_tokens)
                await cache.reserve(step)
                await cache.commit([0] * step, publish=False)
        manager.audit()
        return len(caches)


@pytest.mark.parametrize("seed", range(120))
async def test_every_capacity_query_equals_what_trying_shows(seed):
    rng = random.Random(seed)
    async with checked_manager(random_config(rng)) as manager:
        limit, batch_size = manager.max_sequence_length, rng.randint(2, 6)
        assert [await admitted(manager, [n]) for n in (limit, limit + 1)] == [1, 0]
        longest = manager.longest_sequence(batch_size)
        assert not longest or await admitted(manager, [longest] * batch_size) == batch_size
        assert await admitted(manager, [longest + 1] * batch_size) < batch_size
        length = rng.randint(1, limit)
        assert await admitted(manager, itertools.repeat(length)) == manager.max_resident_sequences(
            length
        )
        assert manager.free_pages() == manager.total_pages()
        async with manager.request([1] * length):
            available = manager.available_tokens()
            assert not available or await admitted(manager, [available]) == 1
            assert await admitted(manager, [available + 1]) == 0


@pytest.mark.parametrize("seed", range(60))
async def test_the_pages_to_finish_are_the_most_that_any_run_holds(seed):
    """Tries every position and the largest reserve there, so it knows nothing of the formula."""
    rng = random.Random(seed)
    config = random_config(rng)
    async with checked_manager(config) as manager:
        length = rng.randint(1, min(manager.max_sequence_length, 70))
        prompt_tokens, step = rng.randint(1, length), rng.choice([None, 1, 4])
        options = {"max_new_tokens": length - prompt_tokens, "max_decode_tokens": step}
        chunk = max(config.max_chunk_tokens, 1 + config.draft_tokens)
        step, peak, promised = max(min(step or chunk, chunk), 1 + config.draft_tokens), {}, {}
        for position in range(length + 1):
            async with manager.request([0] * prompt_tokens, **options) as cache:
                held = pages_by_group(manager)
                promised = promised or {
                    name: n + held[name] for name, n in cache.pages_to_finish().items()
                }
                for _ in range(position):
                    await cache.reserve(1)
                    await cache.commit([0], publish=False)
                most = (
                    min(chunk, prompt_tokens + step - position)
                    if position < prompt_tokens
                    else step
                )
                await cache.reserve(min(most, length + config.draft_tokens - position))
                peak = {
                    name: max(n, peak.get(name, 0)) for name, n in pages_by_group(manager).items()
                }
        assert peak == promised


async def test_memory_follows_the_load_between_groups_at_gemma_3_page_sizes(driver):
    head = {"kv_heads": 16, "head_dim": 128, "dtype": "bfloat16"}
    layers = [kvflow.Attention(**head)] * 10 + [kvflow.Attention(**head, window=1024)] * 52
    options = {"device": "cuda:0", "device_size": "64GiB", "max_chunk_tokens": 2048}
    rng, numbers = random.Random(0), itertools.count()

    async def fill(lengths):
        """Admit and prefill requests until one does not fit."""
        caches = []
        while True:
            tokens = prompt(next(numbers), rng.randint(*lengths))
            cache = manager.create(tokens, max_new_tokens=64, max_decode_tokens=1)
            while not cache.try_resume():
                if cache.why_waiting().cause == "memory":
                    cache.cancel()
                    return caches
                await asyncio.sleep(0.001)
            await cache.resume() if cache.state == "suspended" else None
            for start in range(0, len(tokens), 2048):
                await cache.reserve(len(tokens[start : start + 2048]))
                await cache.commit(tokens[start : start + 2048])
            caches.append(cache)

    async with rig(*layers, **options) as (manager, _):
        address, lasting = manager.pool(0).address, []
        for lengths in [(300, 900), (20_000, 40_000)] * 2 + [(300, 900)]:
            caches = await fill(lengths)
            groups = manager.stats().tiers["device"].groups.values()
            used = sum(group.pages_in_use * group.page_bytes for group in groups)
            promised = sum(
                pages * group.page_bytes
                for cache in caches + lasting
                for pages, group in zip(cache.pages_to_finish().values(), groups, strict=True)
            )
            print(
                f"{len(caches)} requests: {used / 2**36:.1%} held, {promised / 2**36:.1%} promised"
            )
            assert used + promised >= 0.9 * 2**36
            lasting = lasting or [
                caches.pop(at) for at in range(len(caches) - 1, 0, -len(caches) // 5)
            ]
            manager.audit()
            for cache in caches:
                await cache.release_resources()
        assert manager.pool(0).address == address
        for cache in lasting:
            await cache.release_resources()


@pytest.mark.parametrize("layers", [[FULL], [FULL, FULL, FULL, state_of_one_page()]])
async def test_tiers_change_size_under_running_requests(device_name, layers):
    tokens = prompt(1, 60)
    async with rig(*layers, pages=24, device=device_name) as (manager, engine):
        address, size, limit = (
            manager.pool(0).address,
            manager.config.device_size,
            manager.max_sequence_length,
        )
        async with manager.request(tokens) as cache:
            await engine.feed(cache, tokens[:30])
            await manager.resize("device", "8MiB")
            await manager.resize("host", "1MiB")
            await engine.serve(prompt(2, 2 * limit))
            await manager.resize("device", size)
            await engine.feed(cache, tokens)
        assert (manager.pool(0).address, manager.max_sequence_length) == (address, limit)
        assert await manager.probe(prompt(2, 2 * limit + 1)) == 2 * limit
        await idle(manager)
        await manager.resize("host", 0)
        assert manager.stats().tiers["host"].pages == 0
        await engine.serve(prompt(3, limit))


async def test_shrinking_waits_for_the_requests_in_the_way_or_changes_nothing():
    async with rig(pages=16) as (manager, engine):
        small = config_of(pages=8).device_size
        first, last = [await manager.acquire(prompt(n, 128)) for n in (1, 2)]
        await engine.feed(first, prompt(1, 128))
        await engine.feed(last, prompt(2, 128))
        await first.release_resources()
        with pytest.raises(kvflow.OutOfPagesError, match="could not finish"):
            await manager.resize("device", small // 2)
        with pytest.raises(kvflow.OutOfPagesError, match="nothing has changed"):
            await manager.resize("device", small, timeout=0.01)
        assert manager.total_pages() == {"full": 16}
        shrink = asyncio.create_task(manager.resize("device", small))
        assert await stays_pending(shrink)
        engine.check(last, prompt(2, 128))
        await last.release_resources()
        await shrink
        assert (manager.total_pages(), await engine.serve(prompt(1, 128))) == ({"full": 8}, 127)


@pytest.mark.parametrize(
    ("call", "arguments"), [("resize", ["device", "100 tokens"]), ("sleep", [])]
)
async def test_only_waiting_for_requests_can_time_out_however_large_the_cache(call, arguments):
    tokens = prompt(1, 30_000)
    async with rig(block=1, pages=40_000, device="meta") as (manager, _):
        async with manager.request(tokens) as cache:
            await cache.reserve(len(tokens))
            await cache.commit(tokens)
        await getattr(manager, call)(*arguments, timeout=0)
        assert manager.stats().tiers["device"].pages <= 100


async def test_a_shrink_that_takes_many_turns_still_times_out_behind_a_request():
    async with rig(block=1, pages=40_000, device="meta") as (manager, _):
        async with manager.request(tokens := prompt(1, 30_000)) as cache:
            await cache.reserve(len(tokens))
            await cache.commit(tokens)
        async with manager.request(prompt(2, 10)) as cache:
            await cache.reserve(10)
            with pytest.raises(kvflow.OutOfPagesError, match="still held"):
                await asyncio.wait_for(manager.resize("device", "100 tokens", timeout=0.01), 20)


async def test_the_books_keep_every_block_as_they_outgrow_what_was_prepared():
    async with kvflow.KVCacheManager(config_of(pages=1024, device="meta")) as manager:
        prompts = [np.arange(4096) + number for number in range(300)]
        await manager.resize("device", f"{2 * 4096 * len(prompts)} tokens")
        for tokens in prompts:
            async with manager.request(tokens) as cache:
                await cache.reserve(len(tokens))
                await cache.commit(tokens)
        assert [await manager.probe(tokens) for tokens in prompts] == [4095] * len(prompts)
        await manager.clear()
        for share in (0.9, 0.1, 0.8, 2):
            await manager.resize("device", f"{int(share * 4096 * len(prompts))} tokens")
            manager.audit()
