"""A CUDA graph is captured and replayed while copies, resizes and garbage collection go on."""

import asyncio
import gc

import pytest
from cards import PAGE_BYTES, Model, config_for

import kvflow

PAGES, PROMPTS, LENGTH = 16, range(1, 7), 64
LARGEST = "80MiB"


@pytest.fixture
def _collect_only_on_request():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


async def disturb(model):
    """All that the manager may do beside a capture. It runs no torch code."""
    manager = model.manager
    for number in PROMPTS:
        async with manager.request([number] * LENGTH) as cache:
            assert cache.reused_tokens == LENGTH - 1
            garbage = [model.new_batch(cache)]
            garbage.append(garbage)
            garbage[0].tables(0, on_device=True)
        del garbage
        if number % 2:
            await asyncio.to_thread(gc.collect, 1)
        else:
            gc.collect(1)
    for tier, pages in (("device", PAGES), ("host", 64)):
        await manager.resize(tier, LARGEST)
        await manager.resize(tier, pages * PAGE_BYTES)


@pytest.mark.usefixtures("_collect_only_on_request")
async def test_a_graph_is_captured_and_replayed_beside_the_managers_work(card):
    stream = card.stream()
    async with kvflow.KVCacheManager(config_for(card, PAGES, 64, stream=stream)) as manager:
        await manager.resize("device", LARGEST)
        model = Model(card, manager, stream)  # Its view covers every page that there will ever be.
        await manager.resize("device", PAGES * PAGE_BYTES)
        for number in PROMPTS:
            await model.prefill(number, LENGTH)
        (dummy,) = await manager.add_dummy_requests(1, tokens=1)
        batch = model.new_batch(dummy)
        forward_pass = model.forward_pass(batch, slow=True)
        model.select(0)
        card.launch(stream, forward_pass)  # Torch wants a warm-up.
        before = model.tokens_read_and_wrong()

        loaded = manager.stats().tiers["host"].bytes_read
        with card.capture(forward_pass) as replay:
            await disturb(model)
        assert manager.stats().tiers["host"].bytes_read > loaded
        await dummy.release_resources()

        steps = 20
        async with manager.request([9], max_new_tokens=steps) as cache:
            batch.set_rows([cache])
            model.select(9)
            disturbing = asyncio.ensure_future(disturb(model))
            for _ in range(steps):
                await batch.reserve(1)
                batch.tables(0, on_device=True)
                replay(stream)
                await batch.commit([9])
                await asyncio.sleep(0.001)
        await disturbing
        read, wrong = model.tokens_read_and_wrong()
        assert (read - before[0], wrong - before[1]) == (sum(range(steps + 1)), 0)

        for number in PROMPTS:
            assert await model.prefill(number, LENGTH) == LENGTH - 1
        assert model.tokens_read_and_wrong()[1] == wrong
        manager.audit()
