"""Everyone finishes: with a scheduler under either policy, and without one."""

import asyncio
from pathlib import Path

import numpy as np
import pytest
import scheduler_search as search
from serving import POLICIES, config, expected, prompt, serving

import kvflow
from kvflow.testing import ControlledDevice, FakeEngine, checked_manager

QWEN = Path(__file__).parents[3] / "shared/data/configs/Qwen3.5-9B.json"


async def nothing_to_fill(cache):
    pass


@pytest.mark.skipif(not QWEN.exists(), reason="needs Qwen3.5-9B's config.json")
@pytest.mark.parametrize("prefilled", [None, nothing_to_fill])
@pytest.mark.parametrize("policy", POLICIES)
async def test_four_times_more_hybrid_requests_than_fit_all_finish(policy, prefilled):
    model = kvflow.ModelSpec.from_hf_config(QWEN)
    settings = kvflow.Config(model, device="meta", device_size="16GiB", admission=policy)
    async with serving(settings) as (scheduler, engine):
        requests = [
            scheduler.submit(np.arange(500) + n, max_new_tokens=2000, prefilled=prefilled)
            for n in range(485)
        ]
        most = steps = 0
        while scheduler.stats().finished < 485:
            step = await scheduler.next_step()
            assert len(step.tokens)
            most, steps = max(most, len(step)), steps + 1
            await step.report(step.counts[step.samples])
        assert steps <= 8200
        assert all(len(request.tokens) == 2000 for request in requests)
        if policy == "guaranteed":
            assert most == engine.manager.max_resident_sequences(2500)


@pytest.mark.parametrize("prefilled", [False, True])
async def test_independent_tasks_that_outgrow_the_pool_together_all_finish(prefilled):
    running = most = 0

    async def grow(tokens):
        nonlocal running, most
        async with manager.request(tokens[:32], max_new_tokens=224, prefilled=prefilled) as cache:
            running += 1
            most = max(most, running)
            while (start := cache.committed_tokens) < 256:
                await cache.reserve(8)
                await asyncio.sleep(0)
                await cache.commit(tokens[start : start + 8])
            running -= 1
        return cache.committed_tokens

    async with checked_manager(config(4 * 18 + 2, "recurrent hybrid", device="meta")) as manager:
        assert manager.max_resident_sequences(256) == 4
        assert await asyncio.gather(*(grow(prompt(n, 256)) for n in range(16))) == [256] * 16
        assert most == 4


@pytest.mark.parametrize("policy", POLICIES)
async def test_one_can_resume_when_both_tiers_are_full_of_suspended_requests(policy):
    async with checked_manager(config(8, host_pages=8, admission=policy)) as manager:
        engine, caches = FakeEngine(manager), {}
        for seed in range(4):
            cache = caches[seed] = await manager.acquire(prompt(seed, 63))
            await engine.feed(cache, prompt(seed, 63))
            await cache.suspend()
        assert [cache.tier for cache in caches.values()] == ["host"] * 2 + ["device"] * 2

        async def finish(seed):
            async with caches[seed] as cache:
                await cache.resume()
                engine.check(cache, prompt(seed, 63))

        await asyncio.wait_for(asyncio.gather(*map(finish, caches)), 30)


@pytest.mark.parametrize("policy", POLICIES)
async def test_pages_about_to_be_freed_spare_a_victim(policy):
    device = ControlledDevice()
    settings = config(64, host_pages=64, device=device, admission=policy)
    async with serving(settings) as (scheduler, engine):
        oldest = scheduler.submit(prompt(0, 126), max_new_tokens=6)
        others = [scheduler.submit(prompt(n, 113), max_new_tokens=12) for n in range(1, 8)]
        for _ in range(3):
            await engine.step()
        device.hold()
        for request in others[:4]:
            request.cancel()  # They drain until their forward passes are known to have ended.
        asyncio.get_running_loop().call_later(0.02, device.release)
        await engine.finish(oldest, *others)
        assert oldest.tokens == expected(prompt(0, 126), 6)
        assert scheduler.stats().suspensions == scheduler.stats().drops == 0


async def test_one_missing_page_takes_one_victim_however_slow_its_copies_are():
    device = ControlledDevice()
    settings = config(64, host_pages=64, device=device, admission="max_utilization")
    async with serving(settings) as (scheduler, engine):
        requests = [
            scheduler.submit(prompt(n, 113 if n else 126), max_new_tokens=6) for n in range(8)
        ]
        device.hold("device_to_host")
        for _ in range(3):
            await engine.step()
        asyncio.get_running_loop().call_later(0.02, device.release)
        await engine.finish(*requests)
        assert (scheduler.stats().suspensions, scheduler.stats().drops) == (1, 0)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("priority", [0, 1])
async def test_a_long_request_starts_though_short_ones_keep_arriving(policy, priority):
    settings = config(16, device="meta", admission=policy)
    async with serving(settings, ageing_steps=20) as (scheduler, engine):

        async def step_with_an_arrival():
            tokens = prompt(len(engine.sizes), 20)
            scheduler.submit(tokens, max_new_tokens=6, priority=priority)
            await engine.step()

        for _ in range(10):
            await step_with_an_arrival()
        long = scheduler.submit(prompt(-1000, 240), max_new_tokens=6)
        for _ in range(20 * priority + 7):
            await step_with_an_arrival()
        assert long.tokens


@pytest.mark.parametrize("policy", POLICIES)
async def test_drafts_and_chunks_together_stay_within_the_budget(policy):
    settings = config(128, device="meta", admission=policy, draft_tokens=20)
    async with serving(settings, max_batch_tokens=110) as (scheduler, engine):
        requests = [scheduler.submit(prompt(n, 210), max_new_tokens=60) for n in range(7)]
        await engine.finish(*requests)
        assert max(tokens for _, tokens in engine.sizes) == 110
        assert [one.tokens for one in requests] == [expected(one.prompt, 60) for one in requests]


@pytest.mark.parametrize("policy", POLICIES)
async def test_a_chunked_prefill_at_the_limit_is_not_charged_again(policy):
    settings = config(16, admission=policy)
    async with serving(settings, max_batch_tokens=32) as (scheduler, engine):
        first, second = (scheduler.submit(prompt(n, 255), max_new_tokens=1) for n in range(2))
        await engine.finish(first)
        assert engine.sizes == [(1, 32)] * 7 + [(1, 31)]
        await engine.finish(second)
        assert scheduler.stats().drops == 0


def test_a_sample_of_the_small_cases_never_stalls():
    totals = search.search(search.run_small, search.small_cases()[::53])
    assert min(totals["suspensions"], totals["drops"]) > 0


def test_seeded_larger_cases_never_stall_or_starve():
    totals = search.search(search.run_seed, range(60))
    assert min(totals["suspensions"], totals["drops"]) > 0
