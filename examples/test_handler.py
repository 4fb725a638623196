"""Testing a request handler of your own. Run it with `pytest examples/test_handler.py`.

Both handlers serve the right bytes and release their cache when all goes well. Only cancelling
them at each await tells them apart.
"""

import asyncio

import pytest

from kvflow.testing import FakeEngine, LeakError, cancel_at_each_await

PROMPT = list(range(40))
REPLY = [7, 8, 9]


async def send(message):
    """Stands for a write to the client, who may hang up."""
    await asyncio.sleep(0)


async def generate(manager, cache):
    engine = FakeEngine(manager)  # In place of the model: it checks every byte that it reads.
    await engine.feed(cache, PROMPT)
    for count, token in enumerate(REPLY, 1):
        await engine.feed(cache, PROMPT + REPLY[:count])
        await send(token)


async def faulty_handler(manager):
    cache = await manager.acquire(PROMPT, max_new_tokens=len(REPLY))
    await send("200 OK")  # A client that hangs up here leaks the cache.
    try:
        await generate(manager, cache)
    finally:
        await cache.release_resources()


async def corrected_handler(manager):
    async with manager.request(PROMPT, max_new_tokens=len(REPLY)) as cache:
        await send("200 OK")
        await generate(manager, cache)


@pytest.mark.asyncio
@pytest.mark.parametrize("handler", [faulty_handler, corrected_handler])
async def test_a_client_that_stays(handler, kvflow_manager):
    await handler(kvflow_manager)
    await handler(kvflow_manager)
    assert kvflow_manager.stats().reused_tokens == len(PROMPT) - 1


@pytest.mark.asyncio
async def test_the_faulty_handler_leaks_when_its_client_hangs_up(kvflow_config):
    with pytest.raises(LeakError, match=r"acquired at \S+ in faulty_handler") as caught:
        await cancel_at_each_await(faulty_handler, kvflow_config)
    print(caught.value, *caught.value.__notes__, sep="\n")


@pytest.mark.asyncio
async def test_the_corrected_handler_survives_every_cancellation(kvflow_config):
    assert await cancel_at_each_await(corrected_handler, kvflow_config) > len(REPLY)
