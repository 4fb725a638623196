"""Eviction: what is known without learning, what is learned, and that it is LRU until then."""

import asyncio
import itertools
import random

import pytest
from rigs import FULL, config_of, prompt, windowed

import kvflow
from kvflow.testing import FakeEngine, checked_manager

BLOCK = 16
STATE = kvflow.Recurrent(state_bytes=8 * BLOCK * FULL.bytes_per_token)


def open_manager(*layers, eviction="adaptive", **options):
    options = {"device": "meta", "pages": 256} | options
    return checked_manager(config_of(*layers, eviction=eviction, **options))


async def serve(manager, prompts):
    reused = []
    for tokens in prompts:
        async with manager.request(tokens) as cache:
            reused.append(cache.reused_tokens)
            rest = tokens[cache.reused_tokens :]
            await cache.reserve(len(rest))
            await cache.commit(rest)
    return reused


async def under_each_policy(prompts, *layers, **options):
    results = []
    for eviction in ("adaptive", "lru"):
        async with open_manager(*layers, eviction=eviction, **options) as manager:
            results.append(await serve(manager, prompts))
    return results


def favourite(number):
    return prompt(number, 8 * BLOCK + 1)


def favourites_among_scans(rounds, favourites=16):
    """Each favourite returns after more single-use pages than LRU can hold."""
    for index in range(rounds):
        yield favourite(index % favourites)
        yield prompt(100 + index, 32 * BLOCK)


def test_it_is_the_default():
    assert kvflow.Config(kvflow.ModelSpec("test", [FULL])).eviction == "adaptive"


@pytest.mark.parametrize("layers", [[FULL], [FULL, windowed(24)], [FULL, STATE]])
@pytest.mark.parametrize("host_pages", [0, 200])
async def test_it_is_lru_until_it_has_evidence(layers, host_pages):
    rng = random.Random(1)
    prompts = [prompt(rng.randrange(9), rng.randrange(200, 400)) for _ in range(15)]
    adaptive, lru = await under_each_policy(prompts, *layers, pages=60, host_pages=host_pages)
    assert adaptive == lru
    assert 0 < lru.count(0) < len(lru)


async def test_it_stays_lru_where_lru_misses_nothing():
    prompts = [prompt(number, 100) for new in range(600) for number in (new + 20, new)]
    adaptive, lru = await under_each_policy(prompts, pages=400)
    assert adaptive == lru
    assert all(lru[41::2])


@pytest.mark.parametrize("tiers", [{}, {"pages": 64, "host_pages": 256}], ids=["device", "host"])
async def test_it_learns_to_keep_what_returns_through_scans(tiers):
    adaptive, lru = await under_each_policy(list(favourites_among_scans(300)), **tiers)
    assert not any(lru)
    assert adaptive[-200::2] == [8 * BLOCK] * 100


async def test_the_disk_learns_too_and_its_ranks_outlast_a_restart(tmp_path):
    async def favourites_found(eviction):
        layer = kvflow.Attention(kv_heads=1, head_dim=64, dtype="float16")
        options = {"device": "cpu", "pages": 16 * 40, "eviction": eviction}
        options |= {"disk_path": tmp_path / eviction, "disk_size": f"{300 * BLOCK} tokens"}
        async with open_manager(layer, **options) as manager:
            await serve(manager, favourites_among_scans(150))
        async with open_manager(layer, **options) as manager:
            return sum([await manager.probe(favourite(number)) for number in range(16)])

    assert await favourites_found("adaptive") > 1.4 * await favourites_found("lru")


async def test_it_gives_up_a_plan_that_the_traffic_has_left_behind():
    # The long prompts, which it has learned to drop at once, now return.
    returning = [prompt(1000 + new - back, 32 * BLOCK) for new in range(100) for back in (0, 2)]
    adaptive, lru = await under_each_policy([*favourites_among_scans(300), *returning])
    assert sum(adaptive[-150:]) >= 0.99 * sum(lru[-150:]) > 0


async def test_a_priority_outweighs_what_was_learned():
    kept = prompt(99, 32 * BLOCK + 1)
    async with open_manager() as manager:
        prompts = favourites_among_scans(400)
        await serve(manager, [*itertools.islice(prompts, 600), kept])
        manager.keep(kept)
        assert all((await serve(manager, prompts))[-100::2])
        assert await manager.probe(kept) == 32 * BLOCK


async def test_it_follows_each_conversation_s_rhythm():
    # Four quick conversations fit. Among them come slow ones, whose turns push those out of LRU.
    def turns():
        for turn in range(400):
            yield prompt(turn % 4 + 4 * (turn // 80), 40 * BLOCK + turn % 80 * 2)
            yield prompt(1000 + turn % 40, 40 * BLOCK + turn // 40 * 2)

    adaptive, lru = await under_each_policy(list(turns()), pages=230)
    assert sum(adaptive[100:300]) > 2 * sum(lru[100:300])
    assert sum(map(bool, adaptive[-200::2])) >= 85


async def test_a_new_prefix_is_worth_keeping_even_if_none_returns_for_hundreds_of_requests():
    rng, turns = random.Random(0), []
    for number in range(1500):
        time = number
        for turn in range(1, 10):
            turns.append((time, prompt(number, turn * BLOCK + 1)))
            time += 200 * rng.lognormvariate(0, 0.5)
            if time > 1500 or rng.random() < 0.35:
                break
    adaptive, lru = await under_each_policy([tokens for _, tokens in sorted(turns)], pages=2400)
    assert sum(adaptive) > 0.985 * sum(lru)


async def test_a_shared_prefix_outlasts_the_branches_that_are_worth_keeping():
    system = prompt(77, 4 * BLOCK)
    prompts = [system + tokens for tokens in favourites_among_scans(300)]
    adaptive, _ = await under_each_policy(prompts)
    assert adaptive[-200::2] == [12 * BLOCK] * 100


async def test_it_goes_on_when_its_history_overflows():
    async with open_manager(pages=32) as manager:
        await serve(manager, [kept := favourite(0)])
        manager.keep(kept)
        await serve(manager, ([number, number] for number in range(17_000)))
        manager.keep(kept, priority=0)
        assert await serve(manager, [favourite(1), favourite(1)]) == [0, 8 * BLOCK]
        await serve(manager, map(favourite, range(2, 7)))
        assert await manager.probe(kept) == 0


async def chat(manager, tokens, reply=()):
    """One turn, in the chunks that the manual asks for. Returns its reused tokens."""
    async with manager.request(tokens, max_new_tokens=len(reply)) as cache:
        while (at := cache.committed_tokens) < len(tokens):
            end = min(at + manager.config.max_chunk_tokens, cache.snapshot_position or len(tokens))
            await cache.reserve(end - at)
            await cache.commit(tokens[at:end])
        if reply:
            await cache.reserve(len(reply))
            await cache.commit(reply)
    return cache.reused_tokens


either_policy = pytest.mark.parametrize("eviction", ["adaptive", "lru"])


@either_policy
@pytest.mark.parametrize("rewritten", [0, 20])
@pytest.mark.parametrize(("layer", "pages"), [(windowed(24), 250), (STATE, 320)])
async def test_what_no_turn_will_resume_from_goes_first(eviction, layer, pages, rewritten):
    talks = [prompt(number, 32 * BLOCK) for number in range(4)]
    options = {"eviction": eviction, "pages": pages, "max_chunk_tokens": 4 * BLOCK}
    async with open_manager(FULL, layer, **options) as manager:
        for turn, (number, talk) in itertools.product(range(1, 6), enumerate(talks)):
            reply = prompt(10 * turn + number, 7)
            assert await chat(manager, talk, reply) > (len(talk) - 150 if turn > 1 else -1)
            talk[len(talk) - rewritten :] = ([] if rewritten else reply) + prompt(99 + turn, 40)


@either_policy
async def test_passed_windows_do_not_take_the_rest_of_their_slabs_with_them(eviction):
    rng, layers = random.Random(0), [FULL] * 5 + [windowed(64)] * 26
    talks = [prompt(number, 200 * BLOCK) for number in range(8)]
    options = {"eviction": eviction, "pages": 28_000, "max_chunk_tokens": 128 * BLOCK}
    async with open_manager(*layers, **options) as manager:
        for turn in range(20):
            for number, talk in enumerate(talks):
                assert await chat(manager, talk) >= (len(talk) - 40 if turn else 0)
                talk += prompt(100 + 10 * turn + number, rng.randrange(1, 40))
            await chat(manager, prompt(1000 + turn, rng.randrange(100, 200) * BLOCK))


@either_policy
@pytest.mark.parametrize("layer", [windowed(24), STATE])
async def test_where_prompts_part_stays_a_place_to_resume_from(eviction, layer):
    system = prompt(0, 8 * BLOCK)
    options = {"eviction": eviction, "pages": 120, "max_chunk_tokens": 4 * BLOCK}
    async with open_manager(FULL, layer, **options) as manager:
        hits = [await chat(manager, system + prompt(n, 30 * BLOCK)) for n in range(1, 12)]
    assert hits[2:] == [len(system)] * 9


@either_policy
async def test_a_snapshot_that_many_resume_from_comes_back_to_the_device(eviction):
    system = prompt(0, 8 * BLOCK)
    async with open_manager(FULL, STATE, eviction=eviction, pages=120, host_pages=2000) as manager:
        for number in range(1, 4):
            await chat(manager, system + prompt(number, 4 * BLOCK))
        await chat(manager, prompt(9, 100 * BLOCK))
        read = []
        for number in range(10, 14):
            assert await chat(manager, system + prompt(number, 2 * BLOCK)) == len(system)
            read.append(manager.stats().tiers["host"].bytes_read)
    assert 0 < read[0] == read[-1]


@either_policy
@pytest.mark.parametrize("layers", [[FULL], [FULL, windowed(24)], [FULL, STATE]])
@pytest.mark.parametrize("cached_first", [True, False])
async def test_a_waiting_request_s_prefix_goes_last_until_it_leaves(eviction, layers, cached_first):
    async def flood(start):
        for number in range(start, start + 12):
            await chat(manager, favourite(number))

    async with open_manager(*layers, eviction=eviction, pages=70) as manager:
        if not cached_first:
            waiting = manager.create(favourite(0))
            await flood(100)
        await chat(manager, favourite(0))
        if cached_first:
            waiting = manager.create(favourite(0))
        await flood(200)
        assert waiting.probe() == 8 * BLOCK
        waiting.cancel()
        await flood(300)
        assert await manager.probe(favourite(0)) == 0


@either_policy
async def test_of_waiting_requests_the_first_keeps_its_prefix_longest(eviction):
    async with open_manager(eviction=eviction, pages=30) as manager:
        await serve(manager, map(favourite, range(3)))
        waiting = [manager.create(favourite(number)) for number in range(3)]
        await serve(manager, [prompt(9, 13 * BLOCK)])
        assert [cache.probe() // BLOCK for cache in waiting] == [8, 8, 1]
        for cache in waiting:
            cache.cancel()


@either_policy
async def test_a_conversation_that_will_return_is_kept_for_as_long_as_it_says(eviction):
    async def say(number, seconds):
        async with manager.request(favourite(number)) as cache:
            cache.expect_return(seconds)
            await cache.reserve(8 * BLOCK + 1)
            await cache.commit(favourite(number))

    async def kept(flood):
        await serve(manager, map(favourite, flood))
        return [await manager.probe(favourite(number)) // BLOCK for number in range(3)]

    async with open_manager(eviction=eviction, pages=36) as manager:
        await say(0, 1000)
        await say(1, 0.2)
        await serve(manager, [favourite(3)])
        await say(2, 0)
        assert await kept([4]) == [8, 8, 0]
        assert await manager.probe(favourite(3)) == 8 * BLOCK
        assert await kept(range(10, 14)) == [8, 8, 0]
        await asyncio.sleep(0.25)
        assert await kept(range(20, 25)) == [8, 0, 0]
        assert await kept([0, *range(30, 35)]) == [0, 0, 0]  # It has returned.


async def test_the_same_requests_get_the_same_hits():
    rng = random.Random(2)
    prompts = [prompt(int(rng.paretovariate(0.4)) % 9999, 150) for _ in range(1500)]
    adaptive, lru = await under_each_policy(prompts)
    async with open_manager() as manager:
        assert await serve(manager, prompts) == adaptive != lru


@pytest.mark.parametrize(
    "layers", [[FULL], [windowed(24)], [STATE], [FULL, windowed(24, 2), STATE]]
)
async def test_bytes_and_books_stay_right_while_it_learns_and_tiers_change_size(layers):
    rng, page = random.Random(3), BLOCK * FULL.bytes_per_token
    talks, reused = [[] for _ in range(30)], 0
    async with open_manager(*layers, device="cpu", pages=120) as manager:
        engine = FakeEngine(manager)
        for step in range(300):
            talk = talks[rng.randrange(len(talks))]
            if len(talk) > 250 or rng.random() < 0.2:
                talk.clear()
            talk += rng.choices(range(1000), k=rng.randrange(1, 90))
            answer = rng.choices(range(1000), k=rng.randrange(1, 20))
            async with manager.request(talk, max_new_tokens=len(answer)) as cache:
                reused += cache.reused_tokens
                await engine.feed(cache, talk)
                talk += answer
                await engine.feed(cache, talk, chunk=len(answer))
            if step in (180, 220, 280):
                await manager.resize("host", {180: 100, 220: 2000, 280: 0}[step] * page)
            if step % 20 == 0:
                manager.audit()
    assert reused
