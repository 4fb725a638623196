"""What happens to a manager besides requests."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from kvflow.errors import ConfigError, OutOfPagesError
from kvflow.testing.simulator.world import TICK, World


async def _keep(world: World) -> None:
    job, seconds = world.job(), world.random.choice((None, 5 * TICK))
    world.manager.keep(
        job.prompt, priority=world.random.randint(0, 2), seconds=seconds, **job.scope
    )


async def _prefetch(world: World) -> None:
    job = world.job()
    await world.manager.prefetch(job.prompt, **job.scope)


async def _probe(world: World) -> None:
    job = world.job()
    await world.manager.probe(job.prompt, **job.scope)


async def clear(world: World) -> None:
    world.weights += not world.scheduled  # A scheduler does not say when it matched a request.
    await world.manager.clear()


async def _resize(world: World) -> None:
    tier = world.random.choice(("device", "host"))
    size = int(world.config.device_size * world.random.choice((0, 0.5, 0.7, 0.9, 1, 2)))
    world.note("to size", (tier, size))
    with contextlib.suppress(ConfigError, OutOfPagesError):
        await world.manager.resize(tier, size, timeout=world.random.choice((3 * TICK, 30)))
        world.note("resized")


async def _warm_up(world: World) -> None:
    random = world.random
    tokens = random.randint(1, min(world.length, world.manager.max_sequence_length))
    state = random.choice(("prefill", "decode"))
    with contextlib.suppress(OutOfPagesError):
        async with contextlib.AsyncExitStack() as stack:
            for cache in await world.manager.add_dummy_requests(
                random.randint(1, 2), tokens, state=state
            ):
                stack.push_async_exit(cache)
            await asyncio.sleep(world.delay())


async def damage(world: World) -> None:
    for store in world.stores if world.fault_rate else ():
        chosen = [key for key in store.keys if world.chance(0.3)]
        (store.vanish if world.chance(0.5) else store.corrupt)(chosen)


async def _break_down(world: World) -> None:
    if world.chance(0.3):
        world.device.break_down()


async def _close(world: World) -> None:
    if world.chance(0.3):
        world.closing = True
        await world.manager.__aexit__()


_ACTIONS = (
    *(_keep, _prefetch, _resize, damage) * 2,
    *(_probe, clear, _warm_up, _break_down, _close),
)


def start_action(
    world: World, chosen: Callable[[World], Awaitable[None]] | None = None, within: int = 25
) -> None:
    """One action within this many ticks, in a task that may be cancelled."""
    action = chosen or world.random.choice(_ACTIONS)

    async def main() -> None:
        await asyncio.sleep(TICK * world.random.randint(0, within))
        world.note(action.__name__.strip("_").replace("_", " "))
        if world.chance(0.2):
            world.later(3, task.cancel)
        await action(world)

    task = world.spawn(main())
