"""Adaptive eviction: what it learns, and that it is LRU until then."""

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
    prompts = [prompt(rng.randrange(25), rng.randrange(1, 300)) for _ in range(70)]
    adaptive, lru = await under_each_policy(prompts, *layers, pages=100, host_pages=host_pages)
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
            await serve(manager, favourites_among_scans(400))
        async with open_manager(layer, **options) as manager:
            return sum([await manager.probe(favourite(number)) for number in range(16)])

    assert await favourites_found("adaptive") > 1.4 * await favourites_found("lru")


async def test_it_gives_up_a_plan_that_the_traffic_has_left_behind():
    # The long prompts, which it has learned to drop at once, now return.
    returning = [prompt(1000 + new - back, 32 * BLOCK) for new in range(100) for back in (0, 2)]
    adaptive, lru = await under_each_policy([*favourites_among_scans(300), *returning])
    assert sum(adaptive[-150:]) >= sum(lru[-150:]) > 0


async def test_a_priority_outweighs_what_was_learned():
    kept = prompt(99, 32 * BLOCK + 1)
    async with open_manager() as manager:
        prompts = favourites_among_scans(400)
        await serve(manager, [*itertools.islice(prompts, 600), kept])
        manager.keep(kept)
        assert all((await serve(manager, prompts))[-100::2])
        assert await manager.probe(kept) == 32 * BLOCK


async def test_window_pages_far_from_where_requests_resume_go_first():
    # Each prompt returns once, at its end. Its full-attention pages fit, but not with the others.
    prompts = [prompt(number, 32 * BLOCK + 1) for new in range(300) for number in (new + 6, new)]
    adaptive, lru = await under_each_policy(prompts, FULL, windowed(24), pages=500)
    assert sum(adaptive[-200:]) > sum(lru[-200:])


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
