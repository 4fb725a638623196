import asyncio
import contextlib
import signal
import threading
import time

import anyio
import pytest
from rigs import config_of, prompt
from serving import Engine, config, expected

import kvflow
from kvflow.testing import ControlledDevice, FakeEngine, checked_manager

TOKENS = prompt(1, 65)


def poll_until(run, condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        run.poll()


def test_a_call_that_does_not_wait_does_not_turn_the_loop():
    async def mark():
        asyncio.get_running_loop().call_soon(turned.append, True)

    turned = []
    with kvflow.Runner() as run:
        manager = run.enter(checked_manager(config_of()))
        run(mark())
        assert run(FakeEngine(manager).serve(TOKENS)) == 0
        assert not turned
        run.poll()
        assert turned


def test_plain_methods_work_between_calls_and_transfers_end_by_polling(device_name, tmp_path):
    options = {"disk_path": tmp_path, "disk_size": "4MiB", "device": device_name}
    with kvflow.Runner() as run:
        manager = run.enter(checked_manager(config_of(pages=5, host_pages=5, **options)))
        engine = FakeEngine(manager)
        for number in (1, 2, 3):
            run(engine.serve(prompt(number, 65)))
        manager.keep(prompt(3, 65), seconds=0.001)
        poll_until(run, lambda: manager.stats().tiers["disk"].pages == 12)
        cache = manager.create(TOKENS)
        poll_until(run, cache.try_resume)
        poll_until(run, lambda: cache.state == "prefill")
        assert cache.reused_tokens == 64
        engine.check(cache, TOKENS)
        cache.finish()
        poll_until(run, lambda: cache.state == "released")


def test_a_synchronous_engine_never_waits_for_a_step():
    with kvflow.Runner() as run:
        settings = config(6, host_pages=32, admission="max_utilization", device=ControlledDevice())
        manager = run.enter(checked_manager(settings))
        scheduler = run.enter(kvflow.Scheduler(manager))
        engine, prompts = Engine(manager, scheduler), [prompt(n, 20) for n in range(4)]
        requests = [scheduler.submit(one, max_new_tokens=40) for one in prompts]
        while not all(one.finish_reason for one in requests):
            run.poll()
            if step := run(scheduler.next_step(wait=False)):
                run(step.report(**engine.forward(step)))
        assert [one.tokens for one in requests] == [expected(one, 40) for one in prompts]
        assert scheduler.stats().suspensions


def test_scopes_timeouts_and_task_groups_work_across_the_first_wait():
    @contextlib.asynccontextmanager
    async def task_group():
        async with anyio.create_task_group() as group:
            yield group

    async def timed_out(seconds):
        with anyio.move_on_after(seconds) as scope:
            await anyio.sleep_forever()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.Event().wait()
        return scope.cancelled_caught

    with kvflow.Runner() as run:
        group = run.enter(task_group())
        assert run(timed_out(0))
        assert run(timed_out(0.001))
        with pytest.raises(ZeroDivisionError):
            run(asyncio.to_thread(divmod, 1, 0))
    assert not group.cancel_scope.cancel_called


def test_an_interrupted_call_is_cancelled_and_the_runner_goes_on():
    def interrupt():
        if waiting:
            raise KeyboardInterrupt

    waiting = None
    with kvflow.Runner(meanwhile=interrupt) as run:
        manager = run.enter(checked_manager(config_of(pages=5)))
        first, waiting = run(manager.acquire(TOKENS)), manager.create(prompt(2, 65))
        with pytest.raises(KeyboardInterrupt):
            run(waiting.resume())
        assert waiting.state == "released"
        waiting = None
        run(asyncio.sleep(0.001))
        first.finish()


def test_a_busy_task_does_not_keep_poll_from_returning():
    async def spin():
        while True:
            await asyncio.sleep(0)

    async def start():
        return asyncio.create_task(spin())

    with kvflow.Runner() as run:
        task = run(start())
        run.poll()
    assert task.cancelled()


def test_misuse_is_refused_by_name():
    async def nested():
        run.poll()

    def elsewhere():
        with pytest.raises(kvflow.InvalidStateError, match="thread that opened it") as caught:
            run(asyncio.sleep(0))
        refused.append(caught)

    refused = []
    with kvflow.Runner() as run:
        with pytest.raises(kvflow.InvalidStateError, match="await the call"):
            run(nested())
        with pytest.raises(kvflow.InvalidArgumentError, match="plain method"):
            run(None)
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
    assert refused
    with pytest.raises(kvflow.InvalidStateError, match="not open"):
        run.poll()


def test_another_loop_and_a_call_within_a_wait_are_refused():
    def nested():
        run(asyncio.sleep(0))

    with kvflow.Runner(meanwhile=nested) as run:
        with pytest.raises(kvflow.InvalidStateError, match="a call is waiting"):
            run(asyncio.sleep(10))
    with kvflow.Runner() as run:
        manager = run.enter(kvflow.KVCacheManager(config_of()))
        with pytest.raises(kvflow.InvalidStateError, match="event loop"):
            asyncio.run(manager.acquire(TOKENS))


@pytest.fixture
def _ctrl_c():
    """A shell's background jobs ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("_ctrl_c")
@pytest.mark.parametrize("waiting", [False, True])
def test_ctrl_c_in_the_middle_of_a_change_is_put_off_until_its_end(waiting):
    with pytest.raises(KeyboardInterrupt), kvflow.Runner() as run:  # noqa: PT012
        manager = run.enter(kvflow.KVCacheManager(config_of()))
        cache = run(manager.acquire(TOKENS))
        unwatch = manager.watch(lambda: (unwatch(), signal.raise_signal(signal.SIGINT)))
        if waiting:

            async def finish_and_wait():
                asyncio.get_running_loop().call_soon(cache.finish)
                await asyncio.sleep(60)

            run(finish_and_wait())
        cache.finish()
        run.poll()
    assert [move.event for move in cache.history] == ["resume", "finish", "drained"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
