"""Samples of one prompt, limits on sharing, hints, and small requests passing a large one."""

import asyncio
import random

import pytest
from rigs import stays_pending
from serving import MODELS, POLICIES, config, expected, prompt, serving

import kvflow
from kvflow.testing import ControlledDevice


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("publish", [False, True])
async def test_samples_share_one_prefill(model, overlap, publish):
    tokens = prompt(1, 75)
    async with serving(config(120, model), max_batch_tokens=32) as (scheduler, engine):
        samples = scheduler.submit(tokens, max_new_tokens=5, n=4, publish=publish, request_id="r")
        await engine.finish(*samples, overlap=overlap)
        assert [one.request_id for one in samples] == ["r-0", "r-1", "r-2", "r-3"]
        assert [one.tokens for one in samples] == [expected(tokens, 5)] * 4
        assert [one.reused_tokens for one in samples] == [0, 74, 74, 74]
        assert scheduler.stats().tokens == 74 + 4 * 5
        assert bool(await engine.manager.probe(tokens + expected(tokens, 5))) == publish


async def test_no_sample_is_forked_from_kv_that_a_clear_has_overtaken():
    tokens = prompt(1, 75)
    async with serving(config(120), max_batch_tokens=32) as (scheduler, engine):
        samples = scheduler.submit(tokens, max_new_tokens=5, n=2)
        await engine.step()
        await engine.manager.clear()
        await engine.finish(*samples)
        assert [one.tokens for one in samples] == [expected(tokens, 5)] * 2
        assert [one.reused_tokens for one in samples] == [0, 0]


async def test_a_fork_that_a_clear_overtakes_while_it_waits_for_room_is_dropped():
    device, tokens = ControlledDevice(), prompt(1, 75)
    async with serving(config(14, host_pages=50, device=device)) as (scheduler, engine):
        device.hold("device_to_host")  # The leader takes every free page, so its fork must wait.
        await engine.finish(scheduler.submit(prompt(2, 9 * 16), max_new_tokens=1))
        samples = scheduler.submit(tokens, max_new_tokens=5, n=2)
        await engine.step()
        finishing = asyncio.create_task(engine.finish(*samples))
        await stays_pending(finishing)
        clearing = asyncio.create_task(engine.manager.clear())
        await asyncio.sleep(0)
        device.release()
        await asyncio.gather(clearing, finishing)
        assert [one.tokens for one in samples] == [expected(tokens, 5)] * 2
        assert [one.reused_tokens for one in samples] == [0, 0]


@pytest.mark.parametrize("admission", POLICIES)
@pytest.mark.parametrize(("pages", "rows"), [(7, 8), (100, 2)])
async def test_samples_that_find_no_room_or_row_follow_later(admission, pages, rows):
    tokens = prompt(1, 75)
    async with serving(config(pages, admission=admission), max_batch_size=rows) as (
        scheduler,
        engine,
    ):
        samples = scheduler.submit(tokens, max_new_tokens=20, n=5)
        await engine.finish(*samples)
        assert [one.tokens for one in samples] == [expected(tokens, 20)] * 5
        assert all(one.reused_tokens >= 64 for one in samples[1:])


@pytest.mark.parametrize("steps", range(4))
@pytest.mark.parametrize("cancelled", [0, 1])
async def test_a_cancelled_sample_leaves_the_others(steps, cancelled):
    tokens = prompt(1, 40)
    async with serving(config(50), max_batch_tokens=24) as (scheduler, engine):
        samples = scheduler.submit(tokens, max_new_tokens=5, n=3)
        for _ in range(steps):
            await engine.step()
        samples.pop(cancelled).cancel()
        await engine.finish(*samples)
        assert [one.tokens for one in samples] == [expected(tokens, 5)] * 2


async def test_reuse_is_limited_even_beside_a_request_that_computes_the_prefix():
    tokens = prompt(1, 200)
    async with serving(config(50)) as (scheduler, engine):
        both = [scheduler.submit(tokens, max_new_tokens=1, max_reused_tokens=n) for n in (None, 0)]
        assert len(await engine.step()) == 2
        later = scheduler.submit(tokens, max_new_tokens=1, max_reused_tokens=40)
        await engine.finish(later)
        assert [one.reused_tokens for one in (*both, later)] == [0, 0, 40]


async def test_the_hint_decides_which_conversation_stays():
    async with serving(config(16)) as (scheduler, engine):
        for number, seconds in enumerate([60, None, 0, None, None]):
            await engine.finish(
                scheduler.submit(prompt(number, 64), max_new_tokens=1, returns_within=seconds)
            )
        hits = [await engine.manager.probe(prompt(number, 65)) for number in range(3)]
        assert hits[0] == 64
        assert hits[1] > hits[2] == 0


@pytest.mark.parametrize(
    "options",
    [
        {"n": 0},
        {"n": 10**6},
        {"n": 2, "prefilled": print},
        {"n": 2, "max_reused_tokens": -1},
        {"returns_within": -1},
        {"returns_within": "soon"},
        {"tenant": 7},
    ],
)
async def test_a_bad_option_submits_nothing(options):
    async with serving(config(16)) as (scheduler, _):
        with pytest.raises(kvflow.InvalidArgumentError):
            scheduler.submit([1, 2, 3], max_new_tokens=1, **options)
        assert scheduler.stats().submitted == 0


async def first_steps(shapes, pages, max_batch_tokens=8192, **options):
    """The step in which each request, of a prompt length and new tokens, first runs."""
    settings = config(pages, device="meta")
    async with serving(settings, max_batch_tokens=max_batch_tokens) as (scheduler, engine):
        requests = [
            scheduler.submit(prompt(number, length), max_new_tokens=new, **options)
            for number, (length, new) in enumerate(shapes)
        ]
        first = {}
        while not all(one.finish_reason for one in requests):
            for one in (await engine.step()).requests:
                first.setdefault(one, len(engine.sizes))
    return [first[one] for one in requests]


async def test_small_requests_take_the_room_that_the_head_will_not_need():
    # 24 pages: 10 run, the head needs 18, and three of 2 pages fit beside it.
    first = await first_steps([(100, 60), (280, 8), *[(2, 30)] * 4], 24, stop_tokens=[9999])
    assert first == [1, 61, 1, 1, 1, 31]


async def test_a_request_that_ends_before_the_head_could_start_passes_it():
    shapes = [(100, 60), (376, 8), (20, 12)]
    assert await first_steps(shapes, 24) == [1, 61, 1]
    assert (await first_steps(shapes, 24, stop_tokens=[9999]))[2] > 61  # The first may end at once.


@pytest.mark.parametrize("seed", range(20))
async def test_passing_never_delays_the_head(seed):
    rng = random.Random(seed)
    running = [(rng.randrange(20, 90), rng.randrange(5, 60)) for _ in range(3)]
    left = 40 - sum(-(-sum(shape) // 16) for shape in running)
    shapes = [*running, (16 * rng.randrange(left + 1, 40) - 4, 4)]
    small = [(rng.randrange(1, 60), rng.randrange(1, 70)) for _ in range(12)]
    assert (await first_steps(shapes + small, 40))[3] == (await first_steps(shapes, 40))[3]


@pytest.mark.parametrize("stop_tokens", [[], [9999]])
async def test_a_long_prompt_does_not_pass_and_take_the_head_s_tokens(stop_tokens):
    shapes = [(250, 3), (3000, 8), (150, 8)]  # The last fits beside the head, in five steps.
    options = {"pages": 200, "max_batch_tokens": 32, "stop_tokens": stop_tokens}
    alone = await first_steps(shapes[:2], **options)
    assert (await first_steps(shapes, **options))[1] == alone[1]


async def test_a_long_prompt_passes_if_it_is_cached():
    async with serving(config(40, device="meta"), max_batch_tokens=32) as (scheduler, engine):
        await engine.finish(scheduler.submit(prompt(0, 100), max_new_tokens=1))
        running = scheduler.submit(prompt(1, 16), max_new_tokens=200, stop_tokens=[9999])
        await engine.step()
        scheduler.submit(prompt(2, 440), max_new_tokens=8)
        turn = scheduler.submit(prompt(0, 104), max_new_tokens=8)
        assert (await engine.step()).requests == (running, turn)
        scheduler.close()


@pytest.mark.parametrize("publish", [False, True])
async def test_samples_behind_a_large_request_still_share_one_prefill(publish):
    async with serving(config(40)) as (scheduler, engine):
        scheduler.submit(prompt(0, 100), max_new_tokens=60)
        scheduler.submit(prompt(1, 600), max_new_tokens=2)
        samples = scheduler.submit(prompt(2, 50), max_new_tokens=4, n=4, publish=publish)
        await engine.finish(*samples)
        assert [one.reused_tokens for one in samples] == [0, 49, 49, 49]
        scheduler.close()


@pytest.mark.parametrize("steps", [0, 1])
async def test_samples_share_one_prefill_when_the_first_is_cancelled(steps):
    async with serving(config(50), max_batch_tokens=24) as (scheduler, engine):
        first, *rest = scheduler.submit(prompt(1, 60), max_new_tokens=5, n=4, publish=False)
        for _ in range(steps):
            await engine.step()
        first.cancel()
        await engine.finish(*rest)
        assert [one.reused_tokens for one in rest] == [0, 59, 59]


@pytest.mark.parametrize("restart", [False, True])
async def test_samples_share_one_prefill_across_a_pause(restart):
    async with serving(config(50), max_batch_tokens=24) as (scheduler, engine):
        samples = scheduler.submit(prompt(1, 60), max_new_tokens=5, n=4, publish=False)
        await engine.step()
        await scheduler.pause(restart=restart)
        scheduler.resume()
        await engine.finish(*samples)
        assert [one.reused_tokens for one in samples] == [0, 59, 59, 59]
        assert [one.tokens for one in samples] == [expected(prompt(1, 60), 5)] * 4


async def test_the_hint_holds_for_a_request_that_its_client_ends():
    async with serving(config(16)) as (scheduler, engine):
        async with scheduler.submit(prompt(0, 64), max_new_tokens=9, returns_within=60):
            await engine.step()  # Its client has seen a whole tool call.
        for number in range(1, 6):
            await engine.finish(scheduler.submit(prompt(number, 64), max_new_tokens=1))
        assert await engine.manager.probe(prompt(0, 65)) == 64
