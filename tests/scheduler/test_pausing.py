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
