"""Each kind of layer in the formula, the tiers, forks and hand-offs, with its bytes checked."""

import itertools
import random
from functools import partial

import attrs
import numpy as np
import pytest
import servers
from rigs import FULL, config_of, idle, prompt, windowed

import kvflow
from kvflow import Attention, Buffer, CrossAttention, EncoderInput, Recurrent, SharedKV
from kvflow.testing import FakeEngine, checked_manager

BLOCK = 4
CROSS = CrossAttention(1, 4, dtype="float16")
half = partial(Buffer, dtype="float16")
with_buffers = lambda layer, **buffers: attrs.evolve(layer, buffers=buffers)  # noqa: E731
chunked = lambda size: attrs.evolve(FULL, window=size, chunked=True)  # noqa: E731
MODELS = {
    "index": [with_buffers(FULL, index=Buffer(4, dtype="float8_e4m3fn", values_per_scale=2)), FULL],
    "history": [
        with_buffers(
            windowed(6),
            compressed=half(4, tokens_per_entry=2, whole_history=True),
            coarse=half(4, tokens_per_entry=7, whole_history=True),
            compressor=Recurrent(16),
        )
    ],
    "page scales": [
        with_buffers(windowed(6), scale=Buffer(1, dtype="float8_e8m0fnu", tokens_per_entry="page"))
    ],
    "narrow values": [Attention(2, 4, dtype="float16", value_dim=2)],
    "shared": [FULL, windowed(6), SharedKV(0), SharedKV(1)],
    "chunks": [chunked(10), FULL],
    "only chunks": [chunked(8)],
    "cross": [with_buffers(FULL, cross=CROSS)] * 2,
    "cross apart": [windowed(6), CROSS, Recurrent(24)],
    "draft states": [FULL, Recurrent(24)],
}
TOKENS = prompt(1, 40)


def config_for(name, draft_states=True, **options):
    options = {"pages": 400, "block": BLOCK, "draft_tokens": 2, "max_chunk_tokens": 8} | options
    config = config_of(*MODELS[name], **options)
    return attrs.evolve(config, model=attrs.evolve(config.model, draft_states=draft_states))


def scope_for(name, digest="a"):
    return {"media": [EncoderInput(digest, 10)]} if "cross" in name else {}


each_kind = pytest.mark.parametrize("name", MODELS)


@each_kind
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("tier", ["device", "host", "disk", "remote"])
async def test_a_prefix_comes_back_from_each_tier(name, layout, tier, tmp_path):
    host = {"host_pages": 2000, "pages": 120}  # Few enough that the other prompts push it out.
    lower = {"host": host, "disk": {"disk_path": tmp_path, "disk_size": "8MiB"}}
    lower["remote"] = {"remote_url": tmp_path.as_uri()}
    config, scope = config_for(name, layout=layout, **lower.get(tier, {})), scope_for(name)
    async with checked_manager(config) as manager:
        engine = FakeEngine(manager)
        await engine.serve(TOKENS[:25], **scope)
        for other in range(2, 42) if tier == "host" else ():
            await engine.serve(prompt(other, 48), **scope_for(name, str(other)))
            await idle(manager)
        if not (stored := tier in ("disk", "remote")):
            assert await engine.serve([*TOKENS[:24], 7], [8, 9], **scope) == 24
    if stored:
        async with checked_manager(config) as manager:
            assert await FakeEngine(manager).serve([*TOKENS[:24], 7], [8, 9], **scope) == 24
    # A hit at the very start of a chunk reads no page.
    assert manager.stats().tiers[tier].reused_tokens or name == "only chunks"


@each_kind
async def test_forks_go_their_own_ways(name):
    scope = scope_for(name)
    async with checked_manager(config_for(name)) as manager:
        engine = FakeEngine(manager)
        async with manager.request(TOKENS[:13], max_new_tokens=20, **scope) as parent:
            async with await parent.fork() as early:
                await engine.feed(early, TOKENS[:15], **scope)
            await engine.feed(parent, TOKENS[:14], **scope)
            async with await parent.fork() as child:
                for length in range(15, 30):
                    await engine.feed(child, [*TOKENS[:14], *range(length - 14)], **scope)
                    await engine.feed(parent, TOKENS[:length], **scope)
                    manager.audit()


@each_kind
@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_a_request_suspended_before_its_commit_keeps_its_drafts(name, tier, tmp_path):
    lower = {"host": {"host_pages": 2000}, "disk": {"disk_path": tmp_path, "disk_size": "8MiB"}}
    scope = scope_for(name)
    async with checked_manager(config_for(name, pages=100, **lower[tier])) as manager:
        engine = FakeEngine(manager)
        async with manager.request(TOKENS[:14], max_new_tokens=9, **scope) as cache:
            await engine.feed(cache, TOKENS[:14], **scope)
            await cache.reserve(3)
            engine.forward(cache, [*TOKENS[:16], 5], **scope)
            await cache.suspend()
            others = []
            while cache.tier == "device":
                others.append(await manager.acquire([1], max_new_tokens=8, **scope_for(name, "b")))
            assert cache.tier == tier
            for other in others:
                await other.release_resources()
            await cache.resume()
            await cache.commit(TOKENS[14:16])
            await engine.feed(cache, TOKENS[:22], **scope)


async def test_a_hand_off_carries_each_kind_whatever_the_sender_drafts():
    with servers.server() as server:
        for name in MODELS:
            scope = scope_for(name)
            async with (
                checked_manager(config_for(name, remote_url=server.url, draft_tokens=0)) as sender,
                checked_manager(config_for(name, remote_url=server.url)) as receiver,
            ):
                async with sender.request(TOKENS[:23], **scope) as cache:
                    await FakeEngine(sender).feed(cache, TOKENS[:23], **scope)
                    ticket = await cache.hand_off()
                if scope:
                    with pytest.raises(kvflow.PageLostError):
                        await receiver.acquire(
                            TOKENS[:23], prefilled=ticket, **scope_for(name, "b")
                        )
                options = {"max_new_tokens": 9, "prefilled": ticket, **scope}
                async with receiver.request(TOKENS[:23], **options) as cache:
                    assert not cache.needs_encoder
                    await FakeEngine(receiver).feed(cache, TOKENS[:30], **scope)


@each_kind
@pytest.mark.parametrize("fixed", [{}, {"max_rows": 4, "max_length": 64}])
async def test_a_batch_keeps_what_each_row_accepts(name, fixed):
    scopes = [scope_for(name, digest) for digest in "abc"]
    async with checked_manager(config_for(name)) as manager:
        engine, rows = FakeEngine(manager), [prompt(n, 5 + n) for n in range(3)]
        caches = [
            await manager.acquire(row, max_new_tokens=30, **scope)
            for row, scope in zip(rows, scopes, strict=True)
        ]
        for cache, row, scope in zip(caches, rows, scopes, strict=True):
            await engine.feed(cache, row, **scope)
        batch = manager.batch(caches, **fixed)
        for step in range(8):
            await batch.reserve(3)
            engine.forward_batch(batch, [[*row, step, 8, 9] for row in rows], scopes=scopes)
            kept = [[step, 8, 9][: 1 + (step + n) % 3] for n in range(3)]
            await batch.commit(np.concatenate(kept), list(map(len, kept)))
            rows = [row + more for row, more in zip(rows, kept, strict=True)]
        for cache in caches:
            await cache.release_resources()
        for row, scope in zip(rows, scopes, strict=True):
            assert await engine.serve([*row, 1], **scope) == len(row)


@each_kind
async def test_the_formula_admits_just_what_it_says_and_warms_up(name):
    config = config_for(name, device="meta")
    config = attrs.evolve(config, model=attrs.evolve(config.model, max_encoder_length=10))
    async with kvflow.KVCacheManager(config) as manager:
        count = manager.max_resident_sequences(30)
        for cache in await manager.add_dummy_requests(count, 30):
            await cache.release_resources()
        caches = [
            manager.create([n], max_new_tokens=29, **scope_for(name, str(n)))
            for n in range(count + 1)
        ]
        assert [cache.try_resume() for cache in caches] == [True] * count + [False]


@each_kind
@pytest.mark.parametrize("host", [{}, {"host_pages": 400}])
async def test_a_scheduler_drafts_preempts_and_clears(name, host):
    config = config_for(name, admission="max_utilization", **host)
    async with kvflow.KVCacheManager(attrs.evolve(config, device="meta")) as manager:
        needed = manager.create([0], max_new_tokens=36, **scope_for(name)).pages_to_finish()
        share = sum(needed[group] / pages for group, pages in manager.total_pages().items())
    config = attrs.evolve(config, device_size=int(config.device_size * share * 1.6))
    chance, asked = random.Random(0), {}
    async with checked_manager(config) as manager, kvflow.Scheduler(manager) as scheduler:
        engine = FakeEngine(manager)
        for length in range(1, 12, 2):
            tokens, scope = list(TOKENS[:length]), scope_for(name, chance.choice("ab"))
            asked[scheduler.submit(tokens, max_new_tokens=24, **scope)] = tokens, scope
        while scheduler.stats().finished < len(asked):
            step = await scheduler.next_step()
            fed = np.split(step.tokens, np.cumsum(step.counts)[:-1])
            rows = [
                [*(asked[one][0] + one.tokens)[: cache.committed_tokens], *new]
                for one, cache, new in zip(step.requests, step.batch.caches, fed, strict=True)
            ]
            engine.forward_batch(step.batch, rows, scopes=[asked[one][1] for one in step.requests])
            accepted = [chance.randint(0, count) for count in step.draft_counts[step.samples]]
            sampled = [chance.randint(1, 2) for _ in accepted]
            await step.report(sampled, accepted=accepted, drafts=[[1, 2]] * len(accepted))
            if scheduler.stats().steps == 20:
                await manager.clear()
        preempted = scheduler.stats().drops + scheduler.stats().suspensions
        assert preempted or name == "cross apart"  # Its requests hardly grow.


async def test_the_formula_gives_the_peak_of_chunked_attention():
    for size, step, length in itertools.product((1, 3, 4, 6, 8, 11), (1, 2, 5), (2, 9, 14, 40)):
        config = config_of(chunked(size), block=BLOCK, device="meta", max_chunk_tokens=step)
        async with kvflow.KVCacheManager(config) as manager:
            cache, peak = manager.create([0], max_new_tokens=length - 1), 0
            (promised,) = cache.pages_to_finish().values()
            await cache.resume()
            for position in range(length):
                await cache.reserve(min(step, length - position))
                peak = max(peak, np.count_nonzero(cache.page_table(0)))
                await cache.commit([0])
            assert peak == promised


async def test_an_encoders_kv_serves_only_an_equal_input_and_is_held_once():
    async with checked_manager(config_for("cross")) as manager:
        engine, same = FakeEngine(manager), scope_for("cross")
        async with manager.request(TOKENS, **same) as first:
            assert first.needs_encoder
            async with manager.request([1], **same) as too_soon:
                assert too_soon.needs_encoder
            await engine.feed(first, TOKENS, **same)
            free = manager.stats().tiers["device"].pages_in_use
            async with manager.request([1], **same) as second:
                assert not second.needs_encoder
                assert manager.stats().tiers["device"].pages_in_use == free
                await engine.feed(second, [1], **same)
        others = [{"media": [EncoderInput(*input)]} for input in (("b", 10), ("a", 9), ("a", 12))]
        for scope in [*others, same | {"salt": "s"}, same | {"adapter": "x"}]:
            async with manager.request(TOKENS, **scope) as cache:
                assert (cache.needs_encoder, cache.reused_tokens) == (True, 0)
        async with manager.request(TOKENS) as cache:
            assert (cache.needs_encoder, cache.reused_tokens) == (False, 0)
        await manager.clear()
        async with manager.request(TOKENS, **same) as cache:
            assert cache.needs_encoder


async def test_a_prompt_of_one_token_finds_its_encoders_kv_on_disk(tmp_path):
    config, scope = config_for("cross", disk_path=tmp_path, disk_size="8MiB"), scope_for("cross")
    for needed in (True, False):
        async with checked_manager(config) as manager, manager.request([0], **scope) as cache:
            assert cache.needs_encoder == needed
            await FakeEngine(manager).feed(cache, [0], **scope)


@pytest.mark.parametrize("name", ["cross", "cross apart"])
@pytest.mark.parametrize("tier", ["host", "disk", None])
async def test_a_reused_encoders_kv_survives_a_spill_before_the_first_step(name, tier, tmp_path):
    lower = {"host": {"host_pages": 200}, "disk": {"disk_path": tmp_path, "disk_size": "8MiB"}}
    scope = scope_for(name)
    async with checked_manager(config_for(name, **lower.get(tier, {}))) as manager:
        engine = FakeEngine(manager)
        await engine.serve([0], **scope)
        async with manager.request([1], **scope) as cache:
            await cache.suspend()
            if tier:
                await manager.sleep()
            else:
                with pytest.raises(kvflow.OutOfPagesError):
                    await manager.sleep(timeout=0.01)
            await manager.wake()
            await cache.resume()
            assert not cache.needs_encoder
            await engine.feed(cache, [1], **scope)


@pytest.mark.parametrize(
    ("name", "limit", "media", "error", "cause"),
    [
        ("index", None, [EncoderInput("a", 1)], kvflow.InvalidArgumentError, "no cross-attention"),
        ("cross", None, [EncoderInput("a", 1)] * 2, kvflow.InvalidArgumentError, "at most one"),
        ("cross", 9, [EncoderInput("a", 10)], kvflow.RequestTooLargeError, "limit of 9"),
        ("cross", None, [EncoderInput("a", 10**6)], kvflow.RequestTooLargeError, "do not fit"),
    ],
)
async def test_an_encoder_input_that_cannot_be_served_is_refused(name, limit, media, error, cause):
    config = config_for(name)
    config = attrs.evolve(config, model=attrs.evolve(config.model, max_encoder_length=limit))
    async with checked_manager(config) as manager:
        with pytest.raises(error, match=cause):
            manager.create([1], media=media)


async def test_without_draft_states_the_engine_still_rolls_its_own_state_back():
    async with checked_manager(config_for("draft states", draft_states=False)) as manager:
        engine = FakeEngine(manager)
        async with manager.request(TOKENS[:5], max_new_tokens=9) as cache:
            await engine.feed(cache, TOKENS[:5])
            await cache.reserve(3)
            (page,) = cache.page_table(1)
            engine.forward(cache, TOKENS[:8], accepted=1)
            await cache.commit(TOKENS[5:6])
            assert cache.page_table(1).tolist() == [page]
            engine.check(cache, TOKENS)


async def test_pools_have_the_shapes_that_the_manual_gives():
    layers = [*MODELS["history"], *MODELS["narrow values"], SharedKV(0), *MODELS["page scales"]]
    async with checked_manager(config_of(*layers, block=BLOCK)) as manager:
        assert manager.pool(0, buffer="compressed").shape[1:] == (2, 4)
        assert manager.pool(0, buffer="coarse").shape[1:] == (1, 4)
        assert manager.pool(1).shape[1:] == (BLOCK, 2, 6)
        assert manager.pool(3, buffer="scale").shape[1:] == (1, 1)
        assert manager.pool(2, buffer="coarse").address == manager.pool(0, buffer="coarse").address
        for buffer in ("index", 3, []):
            with pytest.raises(kvflow.InvalidArgumentError, match=r"no buffer.*'compressed'"):
                manager.pool(0, buffer=buffer)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: [FULL, SharedKV(1)], "its own KV"),
        (lambda: [SharedKV(1), FULL], "an earlier layer"),
        (lambda: [FULL, SharedKV(0), SharedKV(1)], "has its own"),
        (lambda: [attrs.evolve(FULL, chunked=True)], "needs window"),
        (lambda: [with_buffers(FULL, a=SharedKV(0))], "buffers must be"),
        (lambda: [with_buffers(FULL, a=MODELS["index"][0])], "cannot have buffers"),
        (lambda: [with_buffers(FULL, a=half(2, tokens_per_entry="block"))], "tokens_per_entry"),
        (lambda: [attrs.evolve(windowed(4), chunked="no")], "chunked must be True or False"),
        (lambda: [half(2)], "layers must be"),
        (lambda: [CROSS], "decoder's own attention"),
    ],
)
def test_impossible_layers_are_refused(make, cause):
    with pytest.raises(kvflow.ConfigError, match=cause):
        kvflow.KVCacheManager(config_of(*make()))


def test_shards_split_the_heads_of_buffers_and_keep_shared_layers_together():
    cross = attrs.evolve(CROSS, kv_heads=4)
    model = kvflow.ModelSpec("m", [with_buffers(FULL, cross=cross, index=half(8)), SharedKV(0)])
    buffers = dict(model.shard(tensor_parallel=2).layers[0].buffers)
    assert buffers == {"cross": attrs.evolve(CROSS, kv_heads=2), "index": half(8)}
    with pytest.raises(kvflow.ConfigError, match="earlier pipeline stage"):
        model.shard(pipeline_parallel=2, pipeline_rank=1)


def test_every_new_setting_is_part_of_the_key():
    variants = [*MODELS.values(), [windowed(8)], [with_buffers(FULL, other=CROSS)] * 2]
    variants += [[with_buffers(FULL, a=half(4, tokens_per_entry=n))] for n in (4, 5, "page")]
    identities = {kvflow.layout.groups.Layout(config_of(*layers)).identity for layers in variants}
    assert len(identities) == len(variants)
