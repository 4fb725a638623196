import array
import asyncio

import numpy as np
import pytest
from rigs import FULL, device_pages, idle, prompt, reuse, rig, state_of_one_page, windowed

import kvflow

CACHED = prompt(1, 300)


@pytest.mark.parametrize("length", [1, 15, 16, 17, 99, 100])
async def test_reuse_goes_down_to_the_token(device_name, length):
    async with rig(device=device_name) as (_, engine):
        await engine.serve(CACHED[:100])
        assert await reuse(engine, CACHED, length) == length
        assert await engine.serve(CACHED[:100]) == 99


async def test_a_repeated_prompt_that_fills_the_pool_is_reused_in_full():
    async with rig(pages=8) as (_, engine):
        assert [await engine.serve(CACHED[:128]) for _ in range(3)] == [0, 127, 127]


async def test_generated_tokens_and_the_partial_block_count(device_name):
    async with rig(block=128, device=device_name) as (_, engine):
        await engine.serve(CACHED[:163], CACHED[163:260])
        assert await reuse(engine, CACHED, 260) == 260


async def test_two_requests_that_compute_one_prompt_end_up_sharing_it(device_name):
    async with rig(device=device_name) as (manager, engine):
        caches = [await manager.acquire(CACHED[:64], max_new_tokens=1) for _ in range(2)]
        for cache in caches:
            await cache.reserve(64)
        assert device_pages(manager) == 8
        for cache in caches:
            await engine.feed(cache, CACHED[:64])
        assert caches[0].page_table(0).tolist() == caches[1].page_table(0).tolist()
        for cache in caches:
            await engine.feed(cache, CACHED[:65])
            await cache.release_resources()
        assert manager.stats().tiers["device"].pages == 5


async def test_images_that_differ_in_any_byte_share_only_the_text(device_name):
    tokens, digest = prompt(1, 32) + [7] * 64, bytes(range(32))
    async with rig(pages=256, device=device_name) as (_, engine):
        await engine.serve(tokens, media=[kvflow.Media(digest, 32, 64)])
        for at in range(32):
            other = digest[:at] + b"\xff" + digest[at + 1 :]
            assert await engine.serve(tokens, media=[kvflow.Media(other, 32, 64)]) == 32
        assert await engine.serve(tokens) == 32
        assert await engine.serve(tokens, media=[kvflow.Media(digest, 32, 64)]) == 95


async def test_salts_and_adapters_keep_prefixes_apart(device_name):
    scopes = [
        {},
        {"adapter": "v1"},
        {"adapter": "v2"},
        {"adapter": ""},
        {"salt": "v1"},
        {"salt": b"v1"},
        {"salt": ""},
        {"salt": "v", "adapter": "1"},
        {"salt": "\udc80 é\n"},
    ]
    async with rig(device=device_name) as (_, engine):
        assert {await engine.serve(CACHED[:40], **scope) for scope in scopes} == {0}
        assert {await engine.serve(CACHED[:40], **scope) for scope in scopes} == {39}


async def test_an_idle_manager_reports_zeros(device_name):
    async with rig(host_pages=0, device=device_name) as (manager, _):
        stats = manager.stats()
        host = stats.tiers["host"]
        figures = (
            stats.hit_rate,
            stats.pages_in_use,
            stats.errors,
            host.utilization,
            host.mean_eviction_age,
        )
        assert not any((*figures, *stats.states.values()))


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        bytes,
        lambda tokens: range(40),
        lambda tokens: [np.int64(token) for token in tokens],
        lambda tokens: array.array("H", tokens),
        lambda tokens: memoryview(array.array("q", tokens)),
        lambda tokens: np.array(tokens, np.uint64),
        lambda tokens: np.array(tokens, ">i4"),
        lambda tokens: np.repeat(tokens, 2)[::2],
        lambda tokens: np.array(tokens[::-1], np.int8)[::-1],
    ],
)
async def test_tokens_come_in_any_integer_container(convert):
    tokens = list(range(40))
    async with rig() as (manager, engine):
        await engine.serve(tokens[:20])
        async with manager.request(convert(tokens)) as cache:
            assert cache.reused_tokens == 20
            await cache.reserve(20)
            await cache.commit(convert(tokens)[20:])
        assert await manager.probe(tokens) == 39


@pytest.mark.parametrize("odd", [0, 2**30 - 1, 2**30, 2**31 - 1, np.int32(7)])
async def test_a_list_is_read_like_an_array_wherever_an_unusual_token_lies(odd):
    async with rig() as (manager, engine):
        for place in range(19):
            tokens = prompt(place + 1, 19)
            tokens[place] = odd
            await engine.serve(tokens)
            assert await manager.probe(np.array([*tokens, 1])) == 19


@pytest.mark.parametrize("bad", [-1, 2**31, 2**64 + 1, 1.0, None, "1"])
async def test_a_bad_token_is_named_wherever_it_lies(bad):
    async with rig() as (manager, _):
        for place in range(19):
            tokens = prompt(1, 19)
            tokens[place] = bad
            with pytest.raises(kvflow.InvalidArgumentError, match=f"item {place} "):
                manager.create(tokens)


async def test_eviction_is_oldest_first_and_tail_first_and_a_probe_refreshes_nothing():
    async with rig(pages=8) as (manager, engine):
        await engine.serve(prompt(1, 64))
        await engine.serve(prompt(2, 64))
        assert (await manager.probe(prompt(1, 65)), manager.stats().pages_in_use) == (64, 0)
        await engine.serve(prompt(3, 48))
        assert [await manager.probe(prompt(n, 65)) for n in (1, 2, 3)] == [16, 64, 48]


async def test_a_cap_limits_the_hit():
    async with rig() as (manager, engine):
        await engine.serve(CACHED[:64])
        async with manager.request(CACHED[:64], max_reused_tokens=21) as cache:
            assert cache.reused_tokens == 21
            await engine.feed(cache, CACHED[:64])


async def test_nothing_is_published_from_an_unpublished_commit_on():
    async with rig() as (manager, engine):
        async with manager.request(CACHED[:80]) as cache:
            await engine.feed(cache, CACHED[:32])
            await cache.reserve(16)
            engine.forward(cache, CACHED[:48])
            await cache.commit(CACHED[32:48], publish=False)
            await engine.feed(cache, CACHED[:80])
        assert await reuse(engine, CACHED, 80) == 32


async def test_clearing_forgets_everything_and_lets_running_requests_finish():
    async with rig(pages=8, host_pages=16) as (manager, engine):
        await engine.serve(prompt(2, 128))
        async with manager.request(CACHED[:80]) as cache:
            await engine.feed(cache, CACHED[:40])
            await manager.clear()
            manager.audit()
            await engine.feed(cache, CACHED[:80])
        await idle(manager)
        assert sum(tier.pages for tier in manager.stats().tiers.values()) == 0


async def test_a_kept_prefix_outlives_newer_ones_until_its_time_is_up():
    async with rig(pages=8) as (manager, engine):
        await engine.serve(CACHED[:64])
        assert manager.keep(CACHED[:32], priority=2) == 32
        assert manager.keep(CACHED[:64], seconds=0.01) == 64
        for number in (2, 3, 4):
            await engine.serve(prompt(number, 64))
        assert await manager.probe(CACHED) == 64
        await asyncio.sleep(0.02)
        for number in (5, 6):
            await engine.serve(prompt(number, 64))
        assert await manager.probe(CACHED) == 32
        assert await engine.serve(prompt(7, 128)) == 0  # Keeping never stands in a request's way.


async def test_prefetch_brings_a_prefix_up_and_counts_as_no_request(device_name):
    async with rig(pages=8, host_pages=32, device=device_name) as (manager, engine):
        await engine.serve(CACHED[:64])
        async with manager.request(prompt(2, 128)) as other:
            await engine.feed(other, prompt(2, 128))
            assert await manager.prefetch(CACHED[:64]) == 0
            await other.suspend()
            assert (await manager.prefetch(CACHED[:64]), other.tier) == (0, "device")
        assert await manager.prefetch(CACHED[:64]) == 64
        assert await engine.serve(CACHED[:65]) == 64
        stats = manager.stats()
        assert (stats.requests, stats.tiers["device"].reused_tokens) == (3, 64)


async def test_a_hit_is_a_length_that_every_group_has():
    async with rig(FULL, windowed(64), pages=32, max_chunk_tokens=64) as (manager, engine):
        await engine.serve(CACHED[:256], chunk=64)
        manager.keep(CACHED[:192])
        await engine.serve(prompt(2, 64))
        assert await manager.probe([*CACHED[:256], 0]) == 192
        assert await reuse(engine, CACHED, 256) == 192


async def test_under_a_window_a_longer_prefix_can_hit_where_a_shorter_cannot():
    async with rig(windowed(64), block=32, pages=6) as (manager, engine):
        await engine.serve(CACHED[:128])
        await engine.serve(prompt(2, 128))  # The two stale blocks are the oldest.
        assert await manager.probe([*CACHED[:96], 0]) == 0
        assert await reuse(engine, CACHED, 128) == 128


async def test_recurrent_state_resumes_only_at_a_snapshot_and_from_a_private_copy(device_name):
    async with rig(FULL, state_of_one_page(32), block=32, device=device_name) as (manager, engine):
        await engine.serve(CACHED[:64], chunk=32)
        assert [await reuse(engine, CACHED, n) for n in (32, 48, 96)] == [32, 32, 64]
        one, two = [await manager.acquire([*CACHED[:64], last]) for last in (1, 2)]
        assert one.page_table(1) != two.page_table(1)
        for cache, last in ((one, 1), (two, 2)):
            await engine.feed(cache, [*CACHED[:64], last])
            await cache.release_resources()
        assert await reuse(engine, CACHED, 64) == 64


async def test_the_cache_asks_for_a_snapshot_where_prompts_fork():
    async with rig(FULL, state_of_one_page(32), block=32) as (manager, engine):
        await engine.serve(CACHED[:96], chunk=96)
        sibling = CACHED[:64] + prompt(2, 70)
        async with manager.request(sibling) as cache:
            assert (cache.reused_tokens, cache.snapshot_position) == (0, 64)
            await engine.feed(cache, sibling[:64])
            assert cache.snapshot_position == 128
            await engine.feed(cache, sibling)
        assert await engine.serve(CACHED[:64] + prompt(3, 40)) == 64


async def test_the_state_at_the_end_of_a_turn_serves_the_next_turn():
    async with rig(FULL, state_of_one_page()) as (_, engine):
        await engine.serve(CACHED[:40], CACHED[40:55])
        assert [await reuse(engine, CACHED, n) for n in (55, 54, 70)] == [55, 32, 55]


async def test_a_state_that_ran_past_its_commit_is_never_reused():
    async with rig(FULL, state_of_one_page()) as (manager, engine):
        async with manager.request(CACHED[:40], max_new_tokens=8) as cache:
            await engine.feed(cache, CACHED[:40])
            await cache.reserve(1)
            engine.forward(cache, CACHED[:41])
        assert await reuse(engine, CACHED, 41) == 32


@pytest.mark.parametrize("host_pages", [64, 9])
async def test_target_and_draft_come_back_together(device_name, host_pages):
    options = {"draft_model": kvflow.ModelSpec("draft", [FULL]), "host_pages": host_pages}
    async with rig(pages=14, device=device_name, **options) as (manager, engine):
        await engine.serve(CACHED[:96])
        await engine.serve(prompt(2, 112))
        await idle(manager)
        reused = await reuse(engine, CACHED, 96)
        assert reused == 96 if host_pages == 64 else reused < 96


@pytest.mark.parametrize("layers", [[FULL], [FULL, windowed(20, 2), state_of_one_page()]])
async def test_forks_share_the_prefix_and_own_their_tails(device_name, layers):
    async with rig(*layers, device=device_name) as (manager, engine):
        parent = await manager.acquire(CACHED[:40], max_new_tokens=20)
        await engine.feed(parent, CACHED[:42])
        family = [parent, await parent.fork(), await parent.fork(max_new_tokens=18)]
        tables = [cache.page_table(0).tolist() for cache in family]
        assert len({tuple(table[:2]) for table in tables}) == 1
        assert len({table[2] for table in tables}) == 3
        for number, cache in enumerate(family):
            await engine.feed(cache, CACHED[:42] + prompt(number + 2, 18))
            await cache.release_resources()
            manager.audit()


async def test_a_fork_with_no_room_is_refused_and_its_parent_goes_on():
    async with (
        rig(pages=4) as (manager, engine),
        manager.request(CACHED[:20], max_new_tokens=40) as cache,
    ):
        await engine.feed(cache, CACHED[:20])
        with pytest.raises(kvflow.OutOfPagesError):
            await cache.fork()
        await engine.feed(cache, CACHED[:60])


@pytest.mark.parametrize("layout", ["NHD", "HND"])
async def test_every_shape_of_layer_survives_the_host(device_name, layout):
    layers = [
        kvflow.Attention(3, 8, dtype="bfloat16"),
        kvflow.NoCache(),
        kvflow.Attention(2, 32, dtype="float4_e2m1fn", values_per_scale=16),
        kvflow.Attention(
            1, 6, dtype="float8_e4m3fn", values_per_scale=6, scale_dtype="float32", window=9
        ),
        kvflow.LatentAttention(10, dtype="float32", window=40, sinks=17),
        kvflow.Recurrent(77),
    ]
    options = {"device_size": 40_000, "host_size": "1MB", "max_chunk_tokens": 32, "layout": layout}
    async with rig(*layers, device=device_name, **options) as (manager, engine):
        for number in range(1, 6):
            await engine.serve(prompt(number, 100))
        assert (
            await engine.serve(prompt(1, 110)) == manager.stats().tiers["host"].reused_tokens == 100
        )
        tokens_and_heads = (16, 2) if layout == "NHD" else (2, 16)
        assert manager.pool(2).shape[1:] == (2, *tokens_and_heads, 16)
        assert manager.pool(2, scales=True).shape[1:] == (2, *tokens_and_heads, 2)
        assert (manager.pool(4).shape[1:], manager.pool(5).shape[1:]) == ((16, 10), (77,))


@pytest.mark.parametrize("kept", range(5))
async def test_ending_other_keeps_leaves_the_blocks_that_one_still_covers(kept):
    rows = [CACHED[: 16 * number] + prompt(number + 2, 16) for number in range(5)]
    async with rig(pages=16) as (manager, engine):
        for row in rows:
            await engine.serve(row)
            manager.keep(row)
        for row in rows[:kept] + rows[kept + 1 :]:
            manager.keep(row, priority=0)
        for number in range(10, 16):
            await engine.serve(prompt(number, 64))
        hits = [await manager.probe([*row, 0]) for row in rows]
        assert hits == [16 * (min(number, kept) + (number == kept)) for number in range(5)]


async def test_a_fork_does_not_publish_pages_that_its_parent_has_yet_to_receive():
    async with rig() as (manager, _):
        async with manager.request(CACHED[:40], prefilled=True) as parent:
            (await parent.fork()).cancel()
        assert await manager.probe(CACHED) == 0


async def test_one_in_line_is_admitted_once_the_prompt_that_it_can_share_is_committed():
    tokens = prompt(1, 65)
    async with rig(pages=6) as (manager, engine), manager.request(tokens) as first:
        waiting = asyncio.create_task(manager.acquire(tokens))
        await asyncio.sleep(0)
        assert manager.stats().waiting == 1
        await engine.feed(first, tokens)
        async with await asyncio.wait_for(waiting, 5) as second:
            assert second.reused_tokens == 64
