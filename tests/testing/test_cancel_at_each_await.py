import asyncio
import contextlib

import pytest

from kvflow import Scheduler
from kvflow.testing import (
    FakeEngine,
    LeakError,
    StallError,
    SwallowedCancellationError,
    WrongBytesError,
    cancel_at_each_await,
    checked_manager,
)
from kvflow.testing.cancellation import WAYS

PROMPT = list(range(40))


async def test_a_tidy_handler_passes_and_kvflows_own_waits_count(kvflow_config):
    async def handler(manager):
        async with manager.request(PROMPT) as cache:
            await FakeEngine(manager).feed(cache, PROMPT)
            await cache.suspend()
            await cache.resume()

    assert await cancel_at_each_await(handler, kvflow_config) >= 2


@pytest.mark.parametrize("way", WAYS)
async def test_a_leak_is_found_at_the_one_await_that_has_it(kvflow_config, way):
    async def handler(manager):
        await asyncio.sleep(0)
        cache = await manager.acquire(PROMPT)
        await asyncio.sleep(0.001)
        async with cache:
            await asyncio.sleep(0)

    with pytest.raises(LeakError, match=f"cancelled by {way} as wait 2 began, at {__file__}"):
        await cancel_at_each_await(handler, kvflow_config, ways=[way])


@pytest.mark.parametrize("way", WAYS)
async def test_a_swallowed_cancellation_is_found(kvflow_config, way):
    async def handler(manager):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0.001)

    with pytest.raises(SwallowedCancellationError):
        await cancel_at_each_await(handler, kvflow_config, ways=[way])


async def test_a_clean_up_that_awaits_survives_one_cancel_but_not_two(kvflow_config):
    async def handler(manager):
        cache = await manager.acquire(PROMPT)
        try:
            await asyncio.sleep(0)
        except asyncio.CancelledError:
            await asyncio.sleep(0)
            cache.cancel()
            raise
        cache.cancel()

    assert await cancel_at_each_await(handler, kvflow_config, ways=["task", "timeout"]) == 1
    for way in ("task_twice", "scope"):
        with pytest.raises(LeakError):
            await cancel_at_each_await(handler, kvflow_config, ways=[way])


async def test_a_result_lost_to_a_late_cancellation_is_found(kvflow_config):
    async def handler(manager):
        (await asyncio.create_task(manager.acquire(PROMPT))).cancel()

    with pytest.raises(LeakError, match="as wait 1 ended"):
        await cancel_at_each_await(handler, kvflow_config)


async def test_the_set_up_is_fresh_each_time_and_never_cancelled(kvflow_config):
    hits = []

    @contextlib.asynccontextmanager
    async def warm():
        async with checked_manager(kvflow_config) as manager:
            await asyncio.sleep(0)
            await FakeEngine(manager).serve(PROMPT[:32])
            yield manager

    async def handler(manager):
        hits.append(await FakeEngine(manager).serve(PROMPT))
        await asyncio.sleep(0)

    assert await cancel_at_each_await(handler, warm) == 1
    assert set(hits) == {32}


async def test_a_handler_that_hangs_is_a_stall(kvflow_config):
    async def handler(manager):
        await asyncio.Event().wait()

    with pytest.raises(StallError):
        await cancel_at_each_await(handler, kvflow_config, timeout=0.05)


async def wrong_bytes(manager):
    async with manager.request(PROMPT, max_new_tokens=1) as cache:
        await FakeEngine(manager).feed(cache, PROMPT)
        await asyncio.sleep(0)
        await cache.reserve(1)
        await cache.commit([7])
        FakeEngine(manager).check(cache, [*PROMPT, 7])


async def leak(manager):
    await manager.acquire(PROMPT)
    await asyncio.sleep(0)


async def own_timeout(manager):
    await asyncio.sleep(0)
    raise TimeoutError


@pytest.mark.parametrize("ways", [WAYS, ["task_twice"], ["timeout"]])
@pytest.mark.parametrize(
    ("handler", "error"),
    [(wrong_bytes, WrongBytesError), (leak, LeakError), (own_timeout, TimeoutError)],
)
async def test_what_goes_wrong_anyway_is_not_blamed_on_a_cancellation(
    kvflow_config, handler, error, ways
):
    with pytest.raises(error) as caught:
        await cancel_at_each_await(handler, kvflow_config, ways=ways)
    assert caught.value.__notes__ == ["in a run that was not cancelled"]


def served(config, ending):
    @contextlib.asynccontextmanager
    async def set_up():
        async with checked_manager(config) as manager, Scheduler(manager) as scheduler:

            async def engine():
                async for step in scheduler:
                    await step.report([1] * int(step.samples.sum()))

            running = asyncio.create_task(engine())
            yield scheduler
            while ending == "drains" and scheduler.stats().finished < scheduler.stats().submitted:
                await asyncio.sleep(0)
            scheduler.close()
            await running

    return set_up


@pytest.mark.parametrize("ending", ["closes", "drains"])
async def test_a_generation_that_outlives_its_client_is_a_leak(kvflow_config, ending):
    async def careless(scheduler):
        async for _ in scheduler.submit([1, 2, 3], max_new_tokens=4):
            pass

    async def tidy(scheduler):
        async with scheduler.submit([1, 2, 3], max_new_tokens=4) as generation:
            async for _ in generation:
                pass

    assert await cancel_at_each_await(tidy, served(kvflow_config, ending))
    with pytest.raises(LeakError, match=r"(?s)submitted at .* in careless.*cancelled by task"):
        await cancel_at_each_await(careless, served(kvflow_config, ending))
