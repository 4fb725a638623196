import asyncio
import inspect

import anyio
import attrs
import pytest

from kvflow import InvalidStateError, Scheduler
from kvflow.testing import ControlledDevice, FakeEngine, LeakError, checked_manager

PROMPT = list(range(40))


def this_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


async def test_the_fixture_gives_an_open_manager(kvflow_manager):
    engine = FakeEngine(kvflow_manager)
    assert await engine.serve(PROMPT) == 0
    assert await engine.serve(PROMPT) >= 32


async def test_each_leak_is_reported_with_its_line(kvflow_config):
    lines = []

    async def leak():
        async with checked_manager(kvflow_config) as manager:
            _, line = await manager.acquire(PROMPT, request_id="forgotten"), this_line()
            lines.append(line)
            _, line = manager.create(PROMPT), this_line()
            lines.append(line)
            _, line = await manager.add_dummy_requests(1, 20), this_line()
            lines.append(line)
            async with manager.request(PROMPT, request_id="tidy") as parent:
                _, line = await parent.fork(), this_line()
                lines.append(line)

    with pytest.raises(LeakError, match="4 request") as caught:
        await leak()
    for line in lines:
        assert f"acquired at {line} in leak" in str(caught.value)
    assert "'forgotten', in state prefill" in str(caught.value)
    assert "tidy" not in str(caught.value)


async def test_a_drain_in_progress_is_no_leak(kvflow_config):
    device = ControlledDevice()
    async with checked_manager(attrs.evolve(kvflow_config, device=device)) as manager:
        cache = await manager.acquire(PROMPT)
        device.hold("fence")
        cache.cancel()
        await asyncio.sleep(0)
        assert cache.state == "draining"
    assert cache.state == "released"


async def test_the_tests_own_error_is_not_hidden_by_the_leak_it_causes(kvflow_config):
    async def fail():
        async with checked_manager(kvflow_config) as manager:
            await manager.acquire(PROMPT)
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await fail()


@pytest.mark.parametrize("client", ["gives up reading", "never reads"])
async def test_closing_a_scheduler_does_not_hide_an_abandoned_generation(kvflow_config, client):
    async def careless(scheduler):
        generation = scheduler.submit(PROMPT, max_new_tokens=4, request_id="forgotten")
        if client == "gives up reading":
            with anyio.move_on_after(0):
                await generation.receive()

    async def leak():
        async with checked_manager(kvflow_config) as manager, Scheduler(manager) as scheduler:
            work = careless(scheduler)
            await (asyncio.create_task(work) if client == "never reads" else work)
            scheduler.submit(PROMPT, max_new_tokens=4, request_id="tidy").cancel()

    with pytest.raises(LeakError, match=r"(?s)1 request.*'forgotten'.*submitted at .* in careless"):
        await leak()


async def test_a_generation_whose_client_hears_of_the_closing_is_no_leak(kvflow_config):
    async with checked_manager(kvflow_config) as manager, Scheduler(manager) as scheduler:
        reading = asyncio.create_task(scheduler.submit(PROMPT, max_new_tokens=4).receive())
    assert isinstance(reading.exception(), InvalidStateError)
