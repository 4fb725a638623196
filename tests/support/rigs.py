"""Small models and pools, and a manager with a fake engine, for the manager's tests."""

import asyncio
import contextlib

import attrs

import kvflow
from kvflow.testing import FakeEngine, checked_manager

FULL = kvflow.Attention(kv_heads=1, head_dim=4, dtype="float16")


def windowed(window, sinks=0):
    return attrs.evolve(FULL, window=window, sinks=sinks)


def state_of_one_page(block=16):
    return kvflow.Recurrent(state_bytes=FULL.bytes_per_token * block)


def config_of(*layers, pages=64, host_pages=0, block=16, name="test", **options):
    """Sizes count pages of one FULL layer, without the null page."""
    page = FULL.bytes_per_token * block
    sizes = {"device_size": (pages + 1) * page, "host_size": host_pages * page}
    options = {"device": "cpu", "eviction": "lru", "tokens_per_block": block} | sizes | options
    return kvflow.Config(kvflow.ModelSpec(name, layers or [FULL]), **options)


@contextlib.asynccontextmanager
async def rig(*layers, wrap_store=None, **options):
    """A manager that must end with no page in use and a clean audit, and its engine."""
    async with checked_manager(config_of(*layers, **options), wrap_store=wrap_store) as manager:
        yield manager, FakeEngine(manager)


def prompt(number, length):
    """Prompts with different numbers differ from their first token."""
    return list(range(number * 100_000, number * 100_000 + length))


async def reuse(engine, cached, length):
    """The tokens reused, and checked, by the first `length` cached tokens and a new one."""
    manager, tokens = engine._manager, [*cached[:length], 99_999]
    async with manager.request(tokens) as cache:
        engine.check(cache, tokens)
    return cache.reused_tokens


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.001)


async def idle(manager):
    await until(lambda: manager.stats().pages_in_use == 0)


async def stays_pending(task):
    await asyncio.sleep(0.02)
    return not task.done()


def device_pages(manager):
    return manager.stats().tiers["device"].pages_in_use
