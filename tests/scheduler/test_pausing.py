"""Pausing, restarting, steps taken without waiting, and slow fills."""

import asyncio

import pytest
from serving import POLICIES, config, expected, prompt, serving

import kvflow
from kvflow.testing import ControlledDevice


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("restart", [False, True])
async def test_a_pause_loses_no_token_and_counts_no_request_twice(policy, restart):
    async with serving(config(40, "all kinds", admission=policy)) as (scheduler, engine):
        prompts = [prompt(number, 30) for number in range(3)]
        requests = [scheduler.submit(one, max_new_tokens=8) for one in prompts]
        for _ in range(3):
            await engine.step()
        await scheduler.pause(restart=restart)
        assert await scheduler.next_step(wait=False) is None
        assert requests[0].why_waiting().cause == "paused"
        stats = engine.manager.stats()
        assert (stats.states["decode"], bool(stats.pages_in_use)) == (0, not restart)
        scheduler.resume()
        await engine.finish(*requests)
        assert [one.tokens for one in requests] == [expected(one, 8) for one in prompts]
        stats = engine.manager.stats()
        assert (stats.requests, stats.prompt_tokens, stats.reused_tokens) == (3, 90, 0)


async def test_a_pause_waits_for_the_running_step_and_is_refused_to_its_own_engine():
    async with serving(config(8)) as (scheduler, engine):
        request = scheduler.submit(prompt(1, 20), max_new_tokens=3)
        step = await scheduler.next_step()
        with pytest.raises(kvflow.InvalidStateError, match="report it"):
            await scheduler.pause()
        pausing = asyncio.create_task(scheduler.pause())
        await asyncio.sleep(0.01)
        assert not pausing.done()
        await step.report(**engine.forward(step))
        await pausing
        assert request.status == "suspended"
        scheduler.resume()
        await engine.finish(request)


@pytest.mark.parametrize("then", ["take it", "wait for it", "pause", "close"])
async def test_a_step_that_needs_a_copy_is_prepared_behind_a_call_that_does_not_wait(then):
    device = ControlledDevice()
    async with serving(config(4, host_pages=16, device=device)) as (scheduler, engine):
        device.hold("device_to_host")
        await engine.finish(scheduler.submit(prompt(1, 64), max_new_tokens=0))
        request = scheduler.submit(prompt(2, 60), max_new_tokens=2)
        for _ in range(3):
            assert await scheduler.next_step(wait=False) is None
            await asyncio.sleep(0)
        device.release()
        if then == "close":
            request.cancel()
            return
        if then == "take it":
            while (step := await scheduler.next_step(wait=False)) is None:
                await asyncio.sleep(0)
            await step.report(**engine.forward(step))
        elif then == "pause":
            await scheduler.pause()
            scheduler.resume()
        await engine.finish(request)
        assert request.tokens == expected(prompt(2, 60), 2)


@pytest.mark.parametrize("others", [1, 4])
async def test_a_fill_that_never_ends_stops_no_more_important_request(others):
    async def hang(cache):
        await asyncio.Event().wait()

    async with serving(config(12, admission="max_utilization")) as (scheduler, engine):
        requests = [scheduler.submit(prompt(n, 10), max_new_tokens=100) for n in range(others)]
        slow = scheduler.submit(prompt(9, 100), max_new_tokens=2, prefilled=hang, priority=-100)
        async with asyncio.timeout(20):
            await engine.finish(*requests, slow)
        assert slow.tokens == expected(prompt(9, 100), 2)


async def test_a_restart_leaves_no_request_its_cache():
    settings = config(6, host_pages=20, admission="max_utilization")
    async with serving(settings, max_batch_size=2) as (scheduler, engine):
        prompts = [prompt(number, 30) for number in range(3)]
        requests = [scheduler.submit(one, max_new_tokens=40) for one in prompts]
        while not scheduler.stats().suspensions:
            await engine.step()
        assert [one.status for one in requests] == ["decode", "suspended", "waiting"]
        before = engine.manager.stats().states["released"]
        await scheduler.pause(restart=True)
        await engine.manager.set_revision("new")
        await engine.manager.settle()
        assert engine.manager.stats().states["released"] == before + 3
        starts = {}
        scheduler.resume()
        while not all(one.finish_reason for one in requests):
            step = await scheduler.next_step()
            for one, cache in zip(step.requests, step.batch.caches, strict=True):
                starts.setdefault(one, cache.committed_tokens)
            await step.report(**engine.forward(step))
        assert list(starts.values()) == [0, 0, 0]
        assert [one.tokens for one in requests] == [expected(one, 40) for one in prompts]


async def test_paused_requests_count_as_waiting():
    async with serving(config(40), max_waiting=3) as (scheduler, engine):
        requests = [scheduler.submit(prompt(n, 10), max_new_tokens=5) for n in range(2)]
        await engine.step()
        await scheduler.pause()
        requests.append(scheduler.submit([1], max_new_tokens=1))
        assert (scheduler.stats().waiting, scheduler.stats().running) == (3, 0)
        with pytest.raises(kvflow.OverloadedError):
            scheduler.submit([2], max_new_tokens=1)
        scheduler.resume()
        await engine.finish(*requests)


@pytest.mark.parametrize("restart", [False, True])
async def test_a_pause_does_not_wait_for_a_fill(restart):
    async def hang(cache):
        await asyncio.Event().wait()

    async with serving(config(12)) as (scheduler, engine), asyncio.timeout(20):
        slow = scheduler.submit(prompt(9, 100), max_new_tokens=2, prefilled=hang)
        await engine.finish(scheduler.submit([1], max_new_tokens=2))
        assert slow.status == "loading"
        await scheduler.pause(restart=restart)
        await engine.manager.sleep()
        await engine.manager.wake()
        scheduler.resume()
        await engine.finish(slow)
        assert slow.tokens == expected(prompt(9, 100), 2)


@pytest.mark.parametrize("reported", [False, True])
@pytest.mark.parametrize("turns", [1, 2, 3])
async def test_a_cancelled_pause_lets_the_scheduler_go_on(reported, turns):
    async with serving(config(8)) as (scheduler, engine), asyncio.timeout(20):
        request = scheduler.submit(prompt(1, 20), max_new_tokens=5)
        step = await scheduler.next_step()
        if reported:
            await step.report(**engine.forward(step))
        pausing = asyncio.create_task(scheduler.pause())
        for _ in range(turns):
            await asyncio.sleep(0)
        assert pausing.cancel()
        if not reported:
            await step.report(**engine.forward(step))
        await engine.finish(request)
        assert request.tokens == expected(prompt(1, 20), 5)


async def test_a_cancelled_pause_does_not_end_another():
    async with serving(config(8)) as (scheduler, engine):
        request = scheduler.submit(prompt(1, 20), max_new_tokens=5)
        step = await scheduler.next_step()
        first, second = (asyncio.create_task(scheduler.pause()) for _ in range(2))
        await asyncio.sleep(0)
        first.cancel()
        await step.report(**engine.forward(step))
        await second
        assert request.why_waiting().cause == "paused"
        request.cancel()


async def test_a_step_that_was_never_taken_is_never_counted():
    device = ControlledDevice()
    async with serving(config(4, host_pages=16, device=device)) as (scheduler, engine):
        device.hold("device_to_host")
        await engine.finish(scheduler.submit(prompt(1, 64), max_new_tokens=0))
        request = scheduler.submit(prompt(2, 60), max_new_tokens=2)
        assert await scheduler.next_step(wait=False) is None
        device.release()
        await engine.manager.settle()
        await asyncio.sleep(0.01)
        assert scheduler.stats().steps == 1
        await scheduler.pause()
        assert scheduler.stats().steps == 1
        scheduler.resume()
        await engine.finish(request)
        assert (scheduler.stats().steps, scheduler.stats().tokens) == (3, 64 + 60 + 1)


async def test_a_second_pause_waits_for_the_suspensions_of_the_first():
    async with serving(config(8)) as (scheduler, engine):
        request = scheduler.submit(prompt(1, 20), max_new_tokens=5)
        await engine.step()
        first = asyncio.create_task(scheduler.pause())
        await asyncio.sleep(0)
        await scheduler.pause()
        assert engine.manager.stats().states["decode"] == 0
        await first
        request.cancel()
