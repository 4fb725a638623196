"""What happens to a manager besides requests. To add one, write a function under `@action`."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from kvflow.errors import AuditError, ConfigError, InvalidStateError, OutOfPagesError, StoreError
from kvflow.events import Cleared, Event, Gap, Removed, Stored
from kvflow.testing.checked import LeakError
from kvflow.testing.simulator.calls import meddle
from kvflow.testing.simulator.faults import note_fault
from kvflow.testing.simulator.instance import Instance
from kvflow.testing.simulator.world import TICK

Action = Callable[[Instance], Awaitable[None]]
_ACTIONS: list[Action] = []


def action(weight: int) -> Callable[[Action], Action]:
    def register(function: Action) -> Action:
        _ACTIONS.extend([function] * weight)
        return function

    return register


def start_action(instance: Instance, chosen: Action | None = None, within: int = 25) -> None:
    """One action within this many ticks, in a task that may be cancelled."""
    world = instance.world
    drawn = chosen or world.random.choice(_ACTIONS)

    async def main() -> None:
        await asyncio.sleep(TICK * world.random.randint(0, within))
        world.note(drawn.__name__.replace("_", " "), instance.name)
        if drawn not in (restart, roll_out, roll_out_a_revision) and world.chance(0.15):
            world.later(3, task.cancel)
        await drawn(instance)

    task = instance.spawn(main())


@action(2)
async def keep(instance: Instance) -> None:
    random, job = instance.world.random, instance.world.job(instance.manager)
    seconds = random.choice((None, 5 * TICK))
    instance.manager.keep(job.prompt, priority=random.randint(0, 2), seconds=seconds, **job.scope)


@action(2)
async def prefetch(instance: Instance) -> None:
    job = instance.world.job(instance.manager)
    await instance.manager.prefetch(job.prompt, **job.scope)


@action(1)
async def probe(instance: Instance) -> None:
    job = instance.world.job(instance.manager)
    await instance.manager.probe(job.prompt, **job.scope)


@action(3)
async def clear(instance: Instance) -> None:
    await _clear_by(instance, instance.manager.clear)


async def _clear_by(instance: Instance, call: Callable[[], Awaitable[None]]) -> None:
    world, clears = instance.world, instance.world.clears
    instance.floor = clears.epoch = epoch = clears.epoch + 1
    world.note("epoch", (epoch, instance.name))
    try:
        await call()
    except StoreError:
        if not world.faulted and instance.serving:
            raise
        world.note("failed clear")
    else:
        clears.floor = max(clears.floor, epoch)


@action(2)
async def set_revision(instance: Instance) -> None:
    """To a new one, to the fleet's newest, or to one that it has had before."""
    world = instance.world
    new = f"step-{next(world.numbers)}"
    names = new, new, world.newest_revision, instance.revisions[0]
    await _revise(instance, world.random.choice(names))


async def _revise(instance: Instance, revision: str) -> None:
    world, repeated = instance.world, revision in instance.revisions
    world.note("to an earlier revision" if repeated else "to revision", (revision, instance.name))
    world.revised, world.newest_revision = True, revision
    instance.revisions.append(revision)
    call = partial(instance.manager.set_revision, revision)
    await (_clear_by(instance, call) if repeated else call())


@action(3)
async def sleep(instance: Instance) -> None:
    """Requests that still run are given the time to end, or are not."""
    world, manager = instance.world, instance.manager
    instance.sleeps += 1
    alone = instance.sleeps if instance.sleeps == instance.wakes + 1 else None
    try:
        with contextlib.suppress(OutOfPagesError):
            await manager.sleep(timeout=world.random.choice((3 * TICK, 30 * TICK, 3)))
            world.note("asleep", instance.name)
            if (
                instance.sleeps == alone
                and not world.pages
                and any(one.pages and one.pages.size for one in instance.devices)
            ):
                raise LeakError("device memory is still mapped after sleep")
            await asyncio.sleep(TICK * world.random.choice((0, 2, 10)))
            if world.chance(0.3):
                await set_revision(instance)
    finally:
        await manager.wake()
        instance.wakes += 1


@action(2)
async def resize(instance: Instance) -> None:
    world = instance.world
    tier = world.random.choice(["host"] + ["device"] * (not world.pages) + ["disk"] * world.disks)
    size = int(world.config.device_size * world.random.choice((0, 0.5, 0.7, 0.9, 1, 2)))
    world.note("to size", (tier, size))
    instance.resized = True
    try:
        await instance.manager.resize(tier, size, timeout=world.random.choice((3 * TICK, 30)))
    except (ConfigError, OutOfPagesError):
        return
    except InvalidStateError:
        if instance.sleeps == instance.wakes:
            raise
    else:
        world.note("resized")


@action(2)
async def set_quota(instance: Instance) -> None:
    world, random = instance.world, instance.world.random
    size = world.config.device_size
    cached, running = (random.choice((None, 0, size // 4, size // 2)) for _ in range(2))
    instance.has_quota |= running is not None
    tenant, weight = random.choice("ab"), random.choice((0.1, 1, 3))
    instance.manager.set_quota(tenant, cached=cached, running=running, weight=weight)


@action(2)
async def expect_return(instance: Instance) -> None:
    for cache in instance.caches[-3:]:
        cache.expect_return(instance.world.random.choice((0, 3 * TICK, 100)))


@action(1)
async def warm_up(instance: Instance) -> None:
    world, manager, random = instance.world, instance.manager, instance.world.random
    tokens = random.randint(1, min(world.length, manager.max_sequence_length))
    state = random.choice(("prefill", "decode"))
    with contextlib.suppress(OutOfPagesError):
        async with contextlib.AsyncExitStack() as stack:
            for cache in await manager.add_dummy_requests(
                random.randint(1, 2), tokens, state=state
            ):
                stack.push_async_exit(cache)
            await asyncio.sleep(world.delay())


@action(2)
async def meddle_with_anything(instance: Instance) -> None:
    for _ in range(3):
        meddle(instance, instance.world.random.choice((instance.manager, *instance.caches[-2:])))
        await asyncio.sleep(instance.world.delay())


def _apply(blocks: set[tuple[str, str, int]], event: Event) -> None:
    if isinstance(event, Cleared):
        blocks.clear()
    elif isinstance(event, Stored | Removed):
        named = {(event.tier, event.group, block) for block in event.hashes}
        (blocks.update if isinstance(event, Stored) else blocks.difference_update)(named)


@action(2)
async def follow_events(instance: Instance) -> None:
    """A router's view, kept by events alone, equals the next snapshot."""
    world = instance.world
    with instance.manager.events(max_blocks=world.random.choice((3, 1000, 1000))) as stream:
        events: list[Event] = [*stream.snapshot()]
        with anyio.move_on_after(TICK * world.random.randint(1, 30)):
            if world.chance(0.3):  # A reader that falls behind.
                await anyio.sleep_forever()
            async for event in stream:
                events.append(event)
        with contextlib.suppress(anyio.WouldBlock, anyio.EndOfStream):
            while True:
                events.append(stream.receive_nowait())
        followed: set[tuple[str, str, int]] = set()
        held = followed.copy()
        for event in events:
            _apply(followed, event)
        for event in stream.snapshot():
            _apply(held, event)
        if followed != held and Gap() not in events and instance.serving:
            raise AuditError(f"events and a snapshot differ in {len(followed ^ held)} blocks")
        if world.chance(0.5):
            await stream.aclose()


@action(2)
async def damage(instance: Instance) -> None:
    world = instance.world
    for store in instance.stores if world.fault_rate else ():
        note_fault(world, "lost pages")
        chosen = [key for key in store.keys if world.chance(0.3)]
        (store.vanish if world.chance(0.5) else store.corrupt)(chosen)


@action(1)
async def outage(instance: Instance) -> None:
    """The shared store is gone for a while, and often the weights change meanwhile."""
    world, store = instance.world, instance.world.remote
    if store is None or store.down:
        return
    note_fault(world, "store down", store)
    store.down = True
    try:
        if world.chance(0.7):
            start_action(instance, clear, within=0)
        await asyncio.sleep(world.random.choice((2 * TICK, 15 * TICK, 5)))
    finally:
        store.down = False


@action(1)
async def break_down(instance: Instance) -> None:
    if instance.world.chance(0.3):
        instance.world.faulted = True  # What it was handing off is lost with it.
        instance.world.random.choice(instance.devices).break_down()


@action(2)
async def lose_a_rank(instance: Instance) -> None:
    if instance.cluster:
        note_fault(instance.world, "silent rank")
        instance.cluster.lose_a_rank()


@action(1)
async def close(instance: Instance) -> None:
    if instance.world.chance(0.3):
        await instance.close()


@action(1)
async def restart(instance: Instance) -> None:
    if instance.restarting:
        return
    instance.restarting = True
    await instance.close()
    successor = Instance(instance.world, instance.fleet, instance.disks)
    await successor.open()
    instance.fleet[instance.fleet.index(instance)] = successor


async def roll_out(instance: Instance) -> None:
    """One manager takes new weights, and then the others are replaced."""
    await clear(instance)
    for other in [one for one in instance.fleet if one is not instance]:
        await restart(other)


async def roll_out_a_revision(instance: Instance) -> None:
    """One manager takes a revision, and then the others do."""
    await _revise(instance, revision := f"step-{next(instance.world.numbers)}")
    for other in instance.fleet:
        if other is not instance and other.serving:
            await _revise(other, revision)
