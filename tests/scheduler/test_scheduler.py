import asyncio
import contextlib
import random
import threading

import anyio
import numpy as np
import pytest
from serving import MODELS, POLICIES, Engine, config, expected, prompt, serving

import kvflow
from kvflow.testing import ControlledDevice, ControlledStore, checked_manager, run_in_virtual_time


async def read(generation):
    return [token async for token in generation]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("host_pages", "drafts", "overlap"), [(0, 3, False), (64, 0, True)])
async def test_every_request_gets_its_own_tokens(policy, model, host_pages, drafts, overlap):
    pages = 6 * len(MODELS[model])
    settings = config(pages, model, host_pages=host_pages, admission=policy, draft_tokens=drafts)
    async with serving(settings, max_batch_tokens=24, min_shared_tokens=16) as (scheduler, engine):
        prompts = [prompt(0, 20 * (n % 2)) + prompt(n, 3 * n) for n in range(1, 5)]
        requests = [scheduler.submit(one, max_new_tokens=24) for one in prompts]
        await engine.finish(*requests, overlap=overlap)
        for one, request in zip(prompts, requests, strict=True):
            assert await read(request) == expected(one, 24)
            assert request.finish_reason == "length"


@pytest.mark.parametrize("overlap", [False, True])
async def test_rows_that_change_places_keep_their_own_tokens_and_ends(overlap):
    draw = random.Random(0)
    async with serving(config(128), max_batch_size=6) as (scheduler, engine):
        wanted = {}
        for seed in range(40):
            tokens = expected(prompt(seed, 5), draw.randint(1, 9))
            stop = draw.sample(tokens, seed % 2)
            request = scheduler.submit(
                prompt(seed, 5), max_new_tokens=len(tokens), stop_tokens=stop
            )
            wanted[request] = tokens[: tokens.index(*stop) + 1] if stop else tokens, bool(stop)
        await engine.finish(*wanted, overlap=overlap)
        for request, (tokens, stops) in wanted.items():
            assert request.tokens == tokens
            assert request.finish_reason == ("stop" if stops else "length")


async def test_a_reader_that_gives_up_leaves_the_token_to_another():
    async with serving(config(32)) as (scheduler, engine):
        request = scheduler.submit(prompt(0, 5), max_new_tokens=3)
        impatient, patient = (asyncio.create_task(request.receive()) for _ in range(2))
        await asyncio.sleep(0)
        impatient.cancel()
        await engine.step()
        assert [await patient] == expected(prompt(0, 5), 1)
        await engine.finish(request)
        assert await read(request) == expected(prompt(0, 5), 3)[1:]


async def test_clients_read_while_the_engine_loops_and_closing_ends_the_loop():
    async with serving(config(32)) as (scheduler, engine):

        async def loop():
            async for step in scheduler:
                await step.report(**engine.forward(step))

        async def client(seed):
            async with scheduler.submit(prompt(seed, 9), max_new_tokens=5) as generation:
                assert isinstance(generation, anyio.abc.ObjectReceiveStream)
                assert await read(generation) == expected(prompt(seed, 9), 5)

        running = asyncio.create_task(loop())
        await asyncio.gather(*map(client, range(4)))
        cut_short = scheduler.submit([1], max_new_tokens=5)
        scheduler.close()
        await running
        with pytest.raises(kvflow.InvalidStateError, match="closed"):
            await read(cut_short)
        with pytest.raises(kvflow.InvalidStateError, match="closed"):
            scheduler.submit([1], max_new_tokens=5)


def test_an_engine_with_nothing_to_run_waits_without_spinning():
    turns = []

    async def main():
        async with serving(config(4, device=ControlledDevice())) as (scheduler, engine):
            async with engine.manager.request(prompt(0, 64)):
                request = scheduler.submit([1, 2], max_new_tokens=1)
                with anyio.move_on_after(3600):
                    await scheduler.next_step()
                assert request.why_waiting().cause == "memory"
            await engine.finish(request)

    run_in_virtual_time(main(), after_turn=lambda: turns.append(1))
    assert len(turns) < 50


@pytest.mark.parametrize(("drafts", "overlap"), [(0, False), (0, True), (4, False)])
@pytest.mark.parametrize("index", range(4))
async def test_a_stop_token_is_the_last_token(drafts, overlap, index):
    async with serving(config(8, draft_tokens=drafts)) as (scheduler, engine):
        tokens = expected([1, 2, 3], 20)
        request = scheduler.submit([1, 2, 3], max_new_tokens=20, stop_tokens={tokens[index]})
        await engine.finish(request, overlap=overlap)
        assert (await read(request), request.finish_reason) == (tokens[: index + 1], "stop")


async def test_a_prompt_alone_is_cached_and_samples_nothing():
    async with serving(config(8), max_batch_tokens=32) as (scheduler, engine):
        first = scheduler.submit(prompt(0, 50), max_new_tokens=0)
        await engine.finish(first, overlap=True)
        second = scheduler.submit(prompt(0, 60), max_new_tokens=1)
        await engine.finish(second)
        assert (await read(first), first.finish_reason, second.reused_tokens) == ([], "length", 50)


async def test_the_next_step_is_prepared_before_its_input_is_known():
    async with serving(config(8)) as (scheduler, _):
        scheduler.submit([1, 2, 3], max_new_tokens=1)
        longer = scheduler.submit([4, 5], max_new_tokens=2)
        first = await scheduler.next_step()
        second = await first.prepare_next()
        assert (second.requests, second.carried.tolist()) == ((longer,), [1])
        assert second.batch.tables(0).positions.tolist() == [2]
        with pytest.raises(kvflow.InvalidStateError, match="in order"):
            await second.report([9])
        await first.report([7, 8])
        assert second.tokens.tolist() == [8]
        assert await second.prepare_next() is None
        await second.report([9])
        assert await read(longer) == [8, 9]


async def test_fixed_tables_keep_their_address():
    settings = config(64)
    async with serving(settings, max_batch_size=8, fixed_tables=True) as (scheduler, engine):
        addresses = set()
        for length in (3, 90, 200):
            scheduler.submit(prompt(length, length), max_new_tokens=9)
            step = await scheduler.next_step()
            addresses.add(
                np.from_dlpack(step.batch.tables(0, on_device=True).page_table).ctypes.data
            )
            await step.report(**engine.forward(step))
        assert len(addresses) == 1


async def test_a_row_cancelled_during_its_forward_pass_keeps_its_pages_until_the_report():
    async with serving(config(4)) as (scheduler, engine):
        async with scheduler.submit(prompt(0, 60), max_new_tokens=4) as request:
            step, go = await scheduler.next_step(), threading.Event()
            forward = asyncio.create_task(asyncio.to_thread(lambda: go.wait() and [5]))
        assert (await read(request), request.finish_reason) == ([], "cancelled")
        assert engine.manager.stats().pages_in_use == 4
        go.set()
        await step.report(await forward)
        assert (engine.manager.stats().pages_in_use, request.tokens) == (0, [])


async def test_a_failed_step_fails_its_own_requests_alone():
    async with serving(config(16), max_batch_size=1) as (scheduler, engine):
        failing, spared = (scheduler.submit(prompt(0, 40), max_new_tokens=3) for _ in range(2))
        await (await scheduler.next_step()).fail(cause := RuntimeError("secret words"))
        with pytest.raises(kvflow.EngineError, match="RuntimeError") as caught:
            await read(failing)
        assert caught.value.__cause__ is cause
        assert "secret" not in str(caught.value)
        await engine.finish(spared)
        assert (spared.tokens, spared.reused_tokens) == (expected(prompt(0, 40), 3), 0)


async def test_pages_published_ahead_of_a_pass_that_fails_are_never_served():
    async with serving(config(16)) as (scheduler, engine):
        scheduler.submit(prompt(0, 64), max_new_tokens=3)
        first = await scheduler.next_step()
        misled = scheduler.submit(prompt(0, 70), max_new_tokens=3)
        second = await first.prepare_next()
        await first.fail(RuntimeError())
        await second.report([0] * second.samples.sum())
        assert isinstance(misled.error, kvflow.EngineError)
        later = scheduler.submit(prompt(0, 70), max_new_tokens=3)
        await engine.finish(later)
        assert later.reused_tokens == 0


async def test_a_broken_device_reaches_the_engine_and_every_client():
    device = ControlledDevice()
    async with serving(config(4, device=device)) as (scheduler, engine):
        requests = [scheduler.submit(prompt(n, 40), max_new_tokens=9) for n in range(2)]
        await engine.step()
        device.break_down()
        with pytest.raises(kvflow.DeviceError):
            await engine.step()
        assert [type(request.error) for request in requests] == [kvflow.DeviceError] * 2


async def test_leaving_the_scheduler_takes_back_an_unreported_step():
    async with serving(config(4)) as (scheduler, engine):
        scheduler.submit(prompt(0, 40), max_new_tokens=9)
        step = await scheduler.next_step()
    await step.report([1])
    assert engine.manager.stats().pages_in_use == 0


async def test_priority_goes_first_until_waiting_outweighs_it():
    async with serving(config(16), max_batch_size=1, ageing_steps=10) as (scheduler, engine):
        low = scheduler.submit([1], max_new_tokens=1)
        while not low.finish_reason:
            scheduler.submit([2], max_new_tokens=1, priority=2)
            await engine.step()
        assert scheduler.stats().steps == 21


async def test_the_line_is_bounded_and_says_why_each_request_waits():
    async with serving(config(4), max_waiting=2) as (scheduler, engine):
        running = scheduler.submit(prompt(0, 40), max_new_tokens=8)
        assert running.why_waiting().cause == "step"
        await engine.step()
        head = scheduler.submit(prompt(1, 20), max_new_tokens=8, request_id="head")
        last = scheduler.submit([1], max_new_tokens=16)  # Too large to pass the head.
        with pytest.raises(kvflow.OverloadedError, match="max_waiting"):
            scheduler.submit([1], max_new_tokens=1)
        await engine.step()
        assert running.why_waiting() is None
        reason = head.why_waiting()
        assert (reason.cause, reason.pool) == ("memory", "device")
        assert (*reason.pages_needed.values(), *reason.pages_free.values()) == (2, 1)
        reason = last.why_waiting()
        assert (reason.cause, reason.behind, reason.position) == ("queue", "head", 1)
        head.cancel()
        await engine.finish(last)
        assert last.finish_reason == "length"


@pytest.mark.parametrize("model", MODELS)
async def test_a_prefix_that_is_being_computed_is_waited_for(model):
    async with serving(config(200, model), max_batch_tokens=512) as (scheduler, engine):
        prompts = [prompt(0, 100) + prompt(n, 30) for n in range(1, 5)]
        requests = [scheduler.submit(one, max_new_tokens=2) for one in prompts]
        salted = scheduler.submit(prompts[1], max_new_tokens=2, salt="x", payload={"salt": "x"})
        step = await scheduler.next_step()
        assert step.requests == (requests[0], salted)
        reason = requests[1].why_waiting()
        assert (reason.cause, reason.behind) == ("prefix", requests[0].request_id)
        await step.report(**engine.forward(step))
        await engine.finish(*requests, salted)
        assert [request.reused_tokens // 16 for request in (*requests, salted)] == [0, 6, 6, 6, 0]


async def test_a_request_goes_on_when_the_one_it_waited_for_is_cancelled():
    async with serving(config(64, max_chunk_tokens=32)) as (scheduler, engine):
        leader, follower = (scheduler.submit(prompt(0, 200), max_new_tokens=2) for _ in range(2))
        await engine.step()
        leader.cancel()
        await engine.finish(follower)
        assert (follower.tokens, follower.reused_tokens) == (expected(prompt(0, 200), 2), 32)


async def test_others_keep_stepping_while_a_prefix_is_restored():
    device = ControlledDevice()
    async with serving(config(8, host_pages=32, device=device)) as (scheduler, engine):
        for seed in range(3):
            await engine.finish(scheduler.submit(prompt(seed, 64), max_new_tokens=0))
        device.hold("host_to_device")
        other = scheduler.submit([1], max_new_tokens=9)
        restored = scheduler.submit(prompt(0, 66), max_new_tokens=1)
        await engine.finish(other)
        assert (restored.status, restored.why_waiting().cause) == ("loading", "copies")
        device.release()
        await engine.finish(restored)
        assert restored.reused_tokens == 64


@pytest.mark.parametrize(("host_pages", "suspensions", "drops"), [(16, 1, 0), (0, 0, 1)])
async def test_pressure_falls_on_the_least_important(host_pages, suspensions, drops):
    preempted = []

    def note(request):
        if request.status == "suspended":
            preempted.append(request)

    settings = config(4, host_pages=host_pages, admission="max_utilization")
    async with serving(settings, on_status=note) as (scheduler, engine):
        low, high = (scheduler.submit(prompt(n, 8), max_new_tokens=56, priority=n) for n in (0, 1))
        await engine.finish(low, high)
        stats = scheduler.stats()
        assert (preempted, stats.suspensions, stats.drops) == ([low], suspensions, drops)
        assert stats.recomputed_tokens == 32 * drops
        assert low.tokens == expected(prompt(0, 8), 56)


async def test_a_suspended_request_whose_only_copy_is_corrupt_is_recomputed():
    disk, settings = ControlledStore("disk"), config(4, admission="max_utilization")
    async with (
        checked_manager(settings, stores=[disk]) as manager,
        kvflow.Scheduler(manager) as scheduler,
    ):
        engine = Engine(manager, scheduler)
        first, second = (scheduler.submit(prompt(n, 8), max_new_tokens=56) for n in (0, 1))
        while second.status != "suspended":
            await engine.step()
        disk.corrupt(disk.pinned_keys)
        await engine.finish(first, second)
        assert (scheduler.stats().suspensions, scheduler.stats().drops) == (1, 1)
        assert second.tokens == expected(prompt(1, 8), 56)


async def test_a_hand_off_is_decoded_without_a_prefill():
    remote, tokens = ControlledStore("remote"), prompt(0, 40)
    settings = config(8)
    async with (
        checked_manager(settings, stores=[remote]) as manager,
        kvflow.Scheduler(manager) as scheduler,
    ):
        engine = Engine(manager, scheduler)
        async with manager.request(tokens[:-1]) as cache:
            await engine.fake.feed(cache, tokens[:-1])
            ticket = await cache.hand_off()
        request = scheduler.submit(tokens, max_new_tokens=4, prefilled=ticket)
        await engine.finish(request)
        assert (request.tokens, scheduler.stats().tokens) == (expected(tokens, 4), 4)


async def test_a_fill_keeps_its_pages_until_it_ends_and_its_failure_is_its_own():
    ended = asyncio.Event()

    async def slow_to_stop(cache):
        try:
            await asyncio.Event().wait()
        finally:
            await ended.wait()

    async def broken(cache):
        raise OSError

    async with serving(config(8)) as (scheduler, engine):
        slow = scheduler.submit(prompt(0, 30), max_new_tokens=1, prefilled=slow_to_stop)
        failed = scheduler.submit(prompt(1, 30), max_new_tokens=1, prefilled=broken)
        await engine.finish(scheduler.submit([1], max_new_tokens=4))
        assert isinstance(failed.error.__cause__, OSError)
        slow.cancel()
        await asyncio.sleep(0)
        assert engine.manager.stats().pages_in_use == 2
        ended.set()


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": []},
        {"prompt": "text"},
        {"prompt": [-1]},
        {"max_new_tokens": -1},
        {"max_new_tokens": 1.5},
        {"max_new_tokens": 10**6},
        {"priority": 101},
        {"priority": "high"},
        {"priority": np.array([1, 2])},
        {"stop_tokens": 7},
        {"stop_tokens": ["a"]},
        {"prefilled": True},
        {"salt": 3},
        {"media": 3},
    ],
)
async def test_a_bad_request_is_refused_and_changes_nothing(options):
    async with serving(config(4)) as (scheduler, _):
        with pytest.raises((kvflow.InvalidArgumentError, kvflow.RequestTooLargeError)):
            scheduler.submit(**{"prompt": [1, 2], "max_new_tokens": 1} | options)
        assert scheduler.stats().submitted == 0


async def test_a_bad_report_is_refused_and_the_step_can_still_be_reported():
    async with serving(config(4, draft_tokens=2)) as (scheduler, _):
        request = scheduler.submit([1, 2], max_new_tokens=5)
        step = await scheduler.next_step()
        for sampled, options in [
            ([], {}),
            ([-1], {}),
            ([1], {"accepted": 1}),
            ([1], {"drafts": []}),
        ]:
            with pytest.raises(kvflow.InvalidArgumentError):
                await step.report(sampled, **options)
        with pytest.raises(kvflow.InvalidStateError, match="not reported"):
            await scheduler.next_step()
        await step.report([3], drafts=[[4, 5]])
        with pytest.raises(kvflow.InvalidStateError, match="already"):
            await step.report([3])
        step = await scheduler.next_step()
        assert (step.tokens.tolist(), step.draft_counts.tolist()) == ([3, 4, 5], [2])
        await step.report([9], accepted=[1])
        assert request.tokens == [3, 4, 9]


@pytest.mark.parametrize("timeout", [asyncio.timeout, anyio.fail_after])
@pytest.mark.parametrize("seed", range(3))
def test_an_engine_that_keeps_timing_out_of_next_step_loses_no_request(timeout, seed):
    device, rng = ControlledDevice(), random.Random(seed)
    settings = config(5, host_pages=16, device=device, admission="max_utilization")

    async def main():
        device.on_start = lambda copy: asyncio.get_running_loop().call_later(1, copy.complete)
        async with serving(settings) as (scheduler, engine):
            requests = [scheduler.submit(prompt(n, 14), max_new_tokens=22) for n in range(4)]
            timeouts = 0
            while not all(request.finish_reason for request in requests):
                try:
                    async with contextlib.AsyncExitStack() as stack:
                        limit = timeout(rng.uniform(0.1, 2))
                        if timeout is asyncio.timeout:
                            await stack.enter_async_context(limit)
                        else:
                            stack.enter_context(limit)
                        step = await scheduler.next_step()
                except TimeoutError:
                    timeouts += 1
                else:
                    await step.report(**engine.forward(step))
            assert timeouts
            assert [one.tokens for one in requests] == [
                expected(one.prompt, 22) for one in requests
            ]

    run_in_virtual_time(main())


async def test_look_ups_in_the_remote_tier_overlap():
    remote = ControlledStore("remote")
    async with (
        checked_manager(config(32), stores=[remote]) as manager,
        kvflow.Scheduler(manager) as scheduler,
    ):
        remote.hold("lookup")
        requests = [scheduler.submit(prompt(n, 40), max_new_tokens=1) for n in range(5)]
        with anyio.move_on_after(0.05):
            await scheduler.next_step()
        assert (len(remote.pending), requests[0].why_waiting().cause) == (5, "lookup")
        remote.release()
        await Engine(manager, scheduler).finish(*requests)


async def test_a_scope_cancels_a_reader_that_gets_a_token_in_every_turn():
    async def read():
        with scope:
            async with generation:
                async for token in generation:
                    seen.append(token)

    scope, seen = anyio.CancelScope(), []
    async with serving(config(40)) as (scheduler, engine):
        generation = scheduler.submit(prompt(1, 20), max_new_tokens=200)
        other = scheduler.submit(prompt(2, 20), max_new_tokens=30)
        reader = asyncio.create_task(read())
        for _ in range(3):
            await engine.step()
        asyncio.get_running_loop().call_later(0, scope.cancel)
        await engine.finish(other)
        assert reader.done()
        assert generation.finish_reason == "cancelled"
        assert 0 < len(seen) <= 12


async def test_a_step_begun_in_a_cancelled_scope_is_prepared_all_the_same():
    device = ControlledDevice()
    settings = config(6, host_pages=20, device=device, admission="max_utilization")
    async with serving(settings) as (scheduler, engine):
        prompts = [prompt(number, 20) for number in range(2)]
        generations = [scheduler.submit(one, max_new_tokens=60) for one in prompts]
        await engine.step()
        device.hold("fence")  # So that suspending a row has to wait.
        with anyio.CancelScope() as scope:
            scope.cancel()
            while step := await scheduler.next_step(wait=False):
                await step.report(**engine.forward(step))
        device.release()
        async with asyncio.timeout(20):
            await engine.finish(*generations)
        assert [one.tokens for one in generations] == [expected(one, 60) for one in prompts]
