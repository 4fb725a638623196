import asyncio
import contextlib
import logging
import subprocess
import sys

import anyio
import pytest
import structlog
import uvloop
from rigs import config_of, device_pages, idle, prompt, rig, stays_pending, until

import kvflow
from kvflow import lifecycle
from kvflow.testing import ControlledDevice, FakeEngine

TOKENS = prompt(1, 40)


def releases(cache):
    return sum(move.destination == "released" for move in cache.history)


async def cache_in(state, manager, engine, device):
    cache = await manager.acquire(TOKENS, max_new_tokens=8)
    if state == "decode":
        await engine.feed(cache, TOKENS)
    elif state == "suspended":
        await cache.suspend()
    elif state == "draining":
        device.hold("fence")
        cache.cancel()
    elif state == "released":
        await cache.release_resources()
    assert cache.state == state
    return cache


async def commit_prompt(cache):
    await cache.reserve(0 if cache.state == "decode" else 40)
    await cache.commit([] if cache.state == "decode" else TOKENS)


async def fail(cache):
    with contextlib.suppress(KeyError, TimeoutError):
        async with asyncio.timeout(0.01), cache:
            raise KeyError


async def finish(cache):
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(cache.release_resources(), 0.01)


async def cancel(cache):
    cache.cancel()


CALLS = {
    "resume": kvflow.Cache.resume,
    "suspend": kvflow.Cache.suspend,
    "prompt_committed": commit_prompt,
    "finish": finish,
    "fail": fail,
    "cancel": cancel,
}
ILLEGAL = None
OUTCOMES = {
    "suspended": ["prefill", ILLEGAL, ILLEGAL, "released", "released", "released"],
    "prefill": [ILLEGAL, "suspended", "decode", "released", "released", "released"],
    "decode": [ILLEGAL, "suspended", "decode", "released", "released", "released"],
    "draining": [ILLEGAL, ILLEGAL, ILLEGAL, "draining", "draining", "draining"],
    "released": [ILLEGAL, ILLEGAL, ILLEGAL, "released", "released", "released"],
}


@pytest.mark.parametrize("event", CALLS)
@pytest.mark.parametrize("state", OUTCOMES)
async def test_every_call_in_every_state(state, event):
    device = ControlledDevice()
    async with rig(device=device) as (manager, engine):
        cache = await cache_in(state, manager, engine, device)
        before, pages = cache.history, device_pages(manager)
        expected = OUTCOMES[state][list(CALLS).index(event)]
        if expected is ILLEGAL:
            call = "reserve" if event == "prompt_committed" else event
            with pytest.raises(kvflow.InvalidStateError, match=f"{call} .* state {state}"):
                await CALLS[event](cache)
        else:
            await CALLS[event](cache)
        assert cache.state == (expected or state)
        if cache.state == state:
            assert (cache.history, device_pages(manager)) == (before, pages)
        else:
            assert cache.history[len(before)].event == event
        device.release()
        await cache.release_resources()
        assert releases(cache) == 1


class Probe:
    """Stands for a request and the handlers, to see what the machine itself does."""

    def __init__(self, state, handler=None):
        self.state, self.moves, self.handler = state, [], handler

    def prompt_remains(self):
        return True

    def moved(self, request, move):
        self.moves.append(lifecycle.MOVES[move])

    def __getattr__(self, name):
        return self.handler or (lambda _: asyncio.sleep(0))


@pytest.mark.parametrize("event", [*CALLS, "drained"])
@pytest.mark.parametrize("state", kvflow.State)
async def test_the_machine_takes_exactly_the_edges_of_the_table(state, event):
    probe = Probe(state)
    edges = [edge for edge in lifecycle.TABLE if edge.event == event and state in edge.sources]
    if edges:
        await lifecycle.TRIGGERS[event](probe, probe)
        assert probe.moves == [(state, event, edges[0].destination)]
        assert probe.state == edges[0].destination
    else:
        with pytest.raises(kvflow.InvalidStateError, match=f"{event} .* state {state}"):
            await lifecycle.TRIGGERS[event](probe, probe)
        assert (probe.state, probe.moves) == (state, [])


async def test_the_machine_runs_handlers_in_the_driving_task_and_passes_cancellation_on(caplog):
    seen = []

    async def wait(_):
        seen.append(asyncio.current_task())
        await asyncio.Event().wait()

    probe = Probe(kvflow.State.PREFILL, wait)
    first = asyncio.create_task(lifecycle.TRIGGERS["suspend"](probe, probe))
    second = asyncio.create_task(lifecycle.TRIGGERS["cancel"](probe, probe))
    assert await stays_pending(first), "one transition cancelled another"
    assert seen == [first, second]
    for task in seen:
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert (probe.state, caplog.records) == ("prefill", [])


async def test_a_request_that_never_waits_costs_no_task_and_never_yields():
    async with rig(device="meta") as (manager, _):
        yielded = []
        asyncio.get_running_loop().call_soon(yielded.append, True)
        tasks = asyncio.all_tasks()
        async with manager.request(TOKENS) as cache:
            await commit_prompt(cache)
        assert (yielded, asyncio.all_tasks()) == ([], tasks)
        assert [move.destination for move in cache.history] == [
            "prefill",
            "decode",
            "draining",
            "released",
        ]


async def by_task(work, times=1):
    task = asyncio.create_task(work)
    assert await stays_pending(task)
    for _ in range(times):
        task.cancel()
        await asyncio.sleep(0)
    with pytest.raises(asyncio.CancelledError):
        await task


async def by_task_twice(work):
    await by_task(work, 2)


async def by_timeout(work):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.02):
            await work


async def by_scope(work):
    with anyio.move_on_after(0.02) as scope:
        await work
    assert scope.cancelled_caught


async def waiting_call(where, manager, engine, control, stack):
    """A cache, and a call on it that will wait."""
    tokens = prompt(1, 64)
    if where in ("admission", "load"):
        await engine.serve(tokens)
        blocker = await stack.enter_async_context(manager.request(prompt(2, 128)))
        await engine.feed(blocker, prompt(2, 128))
        if where == "load":
            await blocker.release_resources()
            control.hold("host_to_device")
        cache = manager.create([*tokens, 7])
        return cache, cache.resume()
    if where == "reserve":
        control.hold("device_to_host")
        await engine.serve(prompt(2, 128))
        cache = await manager.acquire(tokens)
        return cache, cache.reserve(64)
    cache = await manager.acquire(tokens)
    await engine.feed(cache, tokens)
    if where == "restore":
        await cache.suspend()
        await engine.serve(prompt(2, 128))
        control.hold("host_to_device")
        return cache, cache.resume()
    control.hold("fence")
    return cache, cache.suspend() if where == "suspend" else cache.release_resources()


@pytest.mark.parametrize("cancel", [by_task, by_task_twice, by_timeout, by_scope])
@pytest.mark.parametrize("where", ["admission", "load", "reserve", "suspend", "restore", "release"])
async def test_cancelling_any_wait_releases_exactly_once(control, where, cancel):
    async with rig(pages=8, host_pages=32, **control.options) as (manager, engine):
        async with contextlib.AsyncExitStack() as stack:
            cache, call = await waiting_call(where, manager, engine, control, stack)
            await cancel(call)
            assert cache.state in ("draining", "released")
            control.release()
        await until(lambda: cache.state == "released")
        assert releases(cache) == 1
        assert await engine.serve([*prompt(1, 64), 7]) <= 64


async def test_an_error_in_the_block_takes_the_failure_edge_and_is_not_wrapped(device_name):
    with pytest.raises(KeyError):  # noqa: PT012
        async with rig(device=device_name) as (manager, engine), manager.request(TOKENS) as cache:
            await engine.feed(cache, TOKENS[:20])
            raise KeyError
    assert [move.event for move in cache.history] == ["resume", "fail", "drained"]


async def test_closing_ends_running_suspended_and_waiting_requests(device_name):
    manager = kvflow.KVCacheManager(config_of(pages=6, device=device_name))
    with pytest.raises(kvflow.ManagerClosedError, match="async with"):
        await manager.acquire(TOKENS)
    await asyncio.create_task(manager.__aenter__())
    running, suspended = await manager.acquire(TOKENS), await manager.acquire(prompt(2, 40))
    await running.reserve(40)
    await suspended.reserve(40)
    await suspended.suspend()
    waiting = asyncio.create_task(manager.acquire(prompt(3, 40)))
    assert await stays_pending(waiting)
    await asyncio.create_task(manager.__aexit__(None, None, None))
    with pytest.raises(kvflow.ManagerClosedError):
        await waiting
    with pytest.raises(kvflow.ManagerClosedError):
        await running.reserve(1)
    assert (releases(running), releases(suspended), manager.stats().pages_in_use) == (1, 1, 0)


async def test_closing_does_not_wait_for_ever_for_a_forward_pass():
    device = ControlledDevice()
    async with kvflow.KVCacheManager(config_of(device=device, close_timeout=0.01)) as manager:
        cache = await manager.acquire(TOKENS)
        await cache.reserve(40)
        device.hold("fence")
    assert (releases(cache), manager.stats().pages_in_use) == (1, 0)


async def test_pages_that_a_late_close_releases_are_not_copied_into_freed_memory():
    device = ControlledDevice()
    config = config_of(pages=6, host_pages=20, device=device, close_timeout=0.01)
    async with kvflow.KVCacheManager(config) as manager:
        for tokens in (prompt(1, 48), prompt(2, 48)):
            await FakeEngine(manager).feed(await manager.acquire(tokens), tokens)
        device.hold("fence")
    assert (device.pending, manager.stats().pages_in_use) == ([], 0)


async def test_a_manager_closes_inside_a_cancelled_scope():
    with anyio.CancelScope() as scope:
        async with kvflow.KVCacheManager(config_of()) as manager:
            cache = await manager.acquire(TOKENS)
            scope.cancel()
            await anyio.sleep_forever()
    assert (scope.cancelled_caught, cache.state) == (True, "released")


async def test_admission_is_in_order_and_a_cancelled_waiter_lets_the_next_in():
    async with rig(pages=8, max_waiting=2) as (manager, _):
        first = await manager.acquire(prompt(1, 64))
        long = manager.create(prompt(2, 128), request_id="long")
        short = manager.create(prompt(3, 16))
        waits = [asyncio.create_task(cache.resume()) for cache in (long, short)]
        assert await stays_pending(waits[1])
        assert (long.why_waiting().cause, long.why_waiting().pages_needed) == (
            "memory",
            {"full": 8},
        )
        assert (short.why_waiting().behind, short.why_waiting().position) == ("long", 1)
        with pytest.raises(kvflow.OverloadedError):
            await manager.acquire(prompt(4, 16))
        with pytest.raises(kvflow.RequestTooLargeError):
            await manager.acquire(prompt(4, 129))
        waits[0].cancel()
        await waits[1]
        assert manager.stats().waits == 2
        await first.release_resources()
        await short.release_resources()


async def test_requests_with_one_prefix_are_charged_for_it_once():
    async with rig(pages=12) as (manager, engine), contextlib.AsyncExitStack() as stack:
        await engine.serve(prompt(1, 128))
        for last in range(4):
            cache = await stack.enter_async_context(manager.create([*prompt(1, 128), last]))
            assert cache.try_resume()
        assert manager.free_pages() == {"full": 0}


def test_it_runs_under_uvloop():
    async def main():
        async with rig(pages=8, host_pages=64) as (manager, engine):
            await asyncio.gather(*(engine.serve(prompt(n, 100), [1, 2]) for n in range(5)))
            assert await engine.serve(prompt(0, 100)) == 99
            await idle(manager)

    uvloop.run(main())


async def test_transitions_and_failures_are_logged_without_prompts_or_salts(caplog):
    caplog.set_level(logging.DEBUG, "kvflow")
    async with rig() as (manager, engine):
        with structlog.testing.capture_logs() as lines, contextlib.suppress(KeyError):
            async with manager.request(TOKENS, salt="pepper", request_id="r1") as cache:
                await engine.feed(cache, TOKENS, salt="pepper")
                raise KeyError(TOKENS)
    moves = [(line["request_id"], line["destination"]) for line in lines if "destination" in line]
    assert moves == [("r1", state) for state in ("prefill", "decode", "draining", "released")]
    [failure] = [line for line in lines if line["log_level"] == "warning"]
    assert (failure["error"], failure["released_pages"]) == ("KeyError", 3)
    assert "pepper" not in str(lines)
    assert str(TOKENS[0]) not in str(lines)


def test_it_is_quiet_by_default_and_loads_neither_torch_nor_cuda():
    program = """
import asyncio, contextlib, sys, kvflow
async def main():
    model = kvflow.ModelSpec("m", [kvflow.Recurrent(8)])
    async with kvflow.KVCacheManager(kvflow.Config(model, device="cpu", device_size=99)) as manager:
        with contextlib.suppress(KeyError):
            async with manager.request([1]):
                raise KeyError
asyncio.run(main())
assert not {"torch", "cuda.bindings"} & set(sys.modules)
"""
    ran = subprocess.run([sys.executable, "-Pc", program], capture_output=True, check=False)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, b"", b"")
