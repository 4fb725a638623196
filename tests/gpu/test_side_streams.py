"""Slow forward passes on the engine's streams, racing offload, cancellation and reuse."""

import asyncio
import random

import pytest
from cards import Model, StandIn, config_for

import kvflow


async def client(model, draw, told_stream):
    number, length = draw.randrange(1, 7), draw.choice([20, 45, 64])
    tokens, ending = [number] * length, draw.choice(["decode", "decode", "suspend", "cancel"])
    async with model.manager.request(tokens, max_new_tokens=1, stream=told_stream) as cache:
        batch = model.new_batch(cache)
        if cache.committed_tokens < (snapshot := cache.snapshot_position or 0) < length:
            await batch.reserve(snapshot - cache.committed_tokens)
            model.step(batch, number, slow=True)
            await cache.commit(tokens[cache.committed_tokens : snapshot])
        await batch.reserve(length - cache.committed_tokens)
        model.step(batch, number, slow=True)
        if ending == "cancel":
            asyncio.current_task().cancel()
            await asyncio.Event().wait()
        await cache.commit(tokens[cache.committed_tokens :])
        if ending == "suspend":
            await cache.suspend()
            await asyncio.sleep(0)
            await cache.resume()
        await batch.reserve(1)
        model.step(batch, number, slow=True)


async def race(card, tell_stream, hybrid=False):
    """Returns the tokens that were read, those that were wrong, and the manager's figures."""
    config = config_for(card, pages=20 if hybrid else 14, host_pages=96, hybrid=hybrid)
    async with kvflow.KVCacheManager(config) as manager:
        models = [Model(card, manager, card.stream()) for _ in range(2)]
        async with asyncio.TaskGroup() as clients:
            for seed in range(60):
                model = models[seed % 2]
                clients.create_task(client(model, random.Random(seed), tell_stream(model.stream)))
        counts = [model.tokens_read_and_wrong() for model in models]
        manager.audit()
        return *map(sum, zip(*counts, strict=True)), manager.stats()


@pytest.mark.parametrize("hybrid", [False, True], ids=["attention", "hybrid"])
async def test_no_pass_reads_a_page_too_early_or_after_it_was_reused(card, hybrid):
    read, wrong, stats = await race(card, tell_stream=lambda stream: stream, hybrid=hybrid)
    assert read > 60 * 20
    assert wrong == 0
    assert stats.tiers["host"].bytes_written > 0
    assert stats.tiers["host"].bytes_read > 0


@pytest.mark.parametrize("device_name", ["standin"], indirect=True)
async def test_the_race_is_real(card: StandIn):
    """Told of an idle stream, the manager has nothing to wait for, and the model must notice."""
    idle = card.stream()
    _, wrong, _ = await race(card, tell_stream=lambda _: idle)
    assert wrong > 0
