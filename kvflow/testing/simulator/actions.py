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
from kvflow.testing.simulator.worker import Worker
from kvflow.testing.simulator.world import TICK

Action = Callable[[Worker], Awaitable[None]]
_ACTIONS: list[Action] = []


def action(weight: int) -> Callable[[Action], Action]:
    def register(function: Action) -> Action:
        _ACTIONS.extend([function] * weight)
        return function

    return register


def start_action(worker: Worker, chosen: Action | None = None, within: int = 25) -> None:
    """One action within this many ticks, in a task that may be cancelled."""
    world = worker.world
    drawn = chosen or world.random.choice(_ACTIONS)

    async def main() -> None:
        await asyncio.sleep(TICK * world.random.randint(0, within))
        world.note(drawn.__name__.replace("_", " "), worker.name)
        if drawn not in (restart, roll_out, roll_out_a_revision) and world.chance(0.15):
            world.later(3, task.cancel)
        await drawn(worker)

    task = worker.spawn(main())


@action(2)
async def keep(worker: Worker) -> None:
    random, job = worker.world.random, worker.world.job(worker.manager)
    seconds = random.choice((None, 5 * TICK))
    worker.manager.keep(job.prompt, priority=random.randint(0, 2), seconds=seconds, **job.scope)


@action(2)
async def prefetch(worker: Worker) -> None:
    job = worker.world.job(worker.manager)
    await worker.manager.prefetch(job.prompt, **job.scope)


@action(1)
async def probe(worker: Worker) -> None:
    job = worker.world.job(worker.manager)
    await worker.manager.probe(job.prompt, **job.scope)


@action(3)
async def clear(worker: Worker) -> None:
    await _clear_by(worker, worker.manager.clear)


async def _clear_by(worker: Worker, call: Callable[[], Awaitable[None]]) -> None:
    world, clears = worker.world, worker.world.clears
    worker.floor = clears.epoch = epoch = clears.epoch + 1
    world.note("epoch", (epoch, worker.name))
    try:
        await call()
    except StoreError:
        if not world.faulted and worker.serving:
            raise
        world.note("failed clear")
    else:
        clears.floor = max(clears.floor, epoch)


@action(2)
async def set_revision(worker: Worker) -> None:
    """To a new one, to the fleet's newest, or to one that it has had before."""
    world = worker.world
    new = f"step-{next(world.numbers)}"
    names = new, new, world.newest_revision, worker.revisions[0]
    await _revise(worker, world.random.choice(names))


async def _revise(worker: Worker, revision: str) -> None:
    world, repeated = worker.world, revision in worker.revisions
    world.note("to an earlier revision" if repeated else "to revision", (revision, worker.name))
    world.revised, world.newest_revision = True, revision
    worker.revisions.append(revision)
    call = partial(worker.manager.set_revision, revision)
    await (_clear_by(worker, call) if repeated else call())


@action(3)
async def sleep(worker: Worker) -> None:
    """Requests that still run are given the time to end, or are not."""
    world, manager = worker.world, worker.manager
    worker.sleeps += 1
    alone = worker.sleeps if worker.sleeps == worker.wakes + 1 else None
    try:
        with contextlib.suppress(OutOfPagesError):
            await manager.sleep(timeout=world.random.choice((3 * TICK, 30 * TICK, 3)))
            world.note("asleep", worker.name)
            if (
                worker.sleeps == alone
                and not world.pages
                and any(one.pages and one.pages.size for one in worker.devices)
            ):
                raise LeakError("device memory is still mapped after sleep")
            await asyncio.sleep(TICK * world.random.choice((0, 2, 10)))
            if world.chance(0.3):
                await set_revision(worker)
    finally:
        await manager.wake()
        worker.wakes += 1


@action(2)
async def resize(worker: Worker) -> None:
    world = worker.world
    tier = world.random.choice(["host"] + ["device"] * (not world.pages) + ["disk"] * world.disks)
    size = int(world.config.device_size * world.random.choice((0, 0.5, 0.7, 0.9, 1, 2)))
    world.note("to size", (tier, size))
    worker.resized = True
    try:
        await worker.manager.resize(tier, size, timeout=world.random.choice((3 * TICK, 30)))
    except (ConfigError, OutOfPagesError):
        return
    except InvalidStateError:
        if worker.sleeps == worker.wakes:
            raise
    else:
        world.note("resized")


@action(2)
async def set_quota(worker: Worker) -> None:
    world, random = worker.world, worker.world.random
    size = world.config.device_size
    cached, running = (random.choice((None, 0, size // 4, size // 2)) for _ in range(2))
    worker.has_quota |= running is not None
    tenant, weight = random.choice("ab"), random.choice((0.1, 1, 3))
    worker.manager.set_quota(tenant, cached=cached, running=running, weight=weight)


@action(2)
async def expect_return(worker: Worker) -> None:
    for cache in worker.caches[-3:]:
        cache.expect_return(worker.world.random.choice((0, 3 * TICK, 100)))


@action(1)
async def warm_up(worker: Worker) -> None:
    world, manager, random = worker.world, worker.manager, worker.world.random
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
async def meddle_with_anything(worker: Worker) -> None:
    for _ in range(3):
        meddle(worker, worker.world.random.choice((worker.manager, *worker.caches[-2:])))
        await asyncio.sleep(worker.world.delay())


def _apply(blocks: set[tuple[str, str, int]], event: Event) -> None:
    if isinstance(event, Cleared):
        blocks.clear()
    elif isinstance(event, Stored | Removed):
        named = {(event.tier, event.group, block) for block in event.hashes}
        (blocks.update if isinstance(event, Stored) else blocks.difference_update)(named)


@action(2)
async def follow_events(worker: Worker) -> None:
    """A router's view, kept by events alone, equals the next snapshot."""
    world = worker.world
    with worker.manager.events(max_blocks=world.random.choice((3, 1000, 1000))) as stream:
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
        if followed != held and Gap() not in events and worker.serving:
            raise AuditError(f"events and a snapshot differ in {len(followed ^ held)} blocks")
        if world.chance(0.5):
            await stream.aclose()


@action(2)
async def damage(worker: Worker) -> None:
    world = worker.world
    for store in worker.stores if world.fault_rate else ():
        note_fault(world, "lost pages")
        chosen = [key for key in store.keys if world.chance(0.3)]
        (store.vanish if world.chance(0.5) else store.corrupt)(chosen)


@action(1)
async def outage(worker: Worker) -> None:
    """The shared store is gone for a while, and often the weights change meanwhile."""
    world, store = worker.world, worker.world.remote
    if store is None or store.down:
        return
    note_fault(world, "store down", store)
    store.down = True
    try:
        if world.chance(0.7):
            start_action(worker, clear, within=0)
        await asyncio.sleep(world.random.choice((2 * TICK, 15 * TICK, 5)))
    finally:
        store.down = False


@action(1)
async def break_down(worker: Worker) -> None:
    if worker.world.chance(0.3):
        worker.world.faulted = True  # What it was handing off is lost with it.
        worker.world.random.choice(worker.devices).break_down()


@action(2)
async def lose_a_rank(worker: Worker) -> None:
    if worker.cluster:
        note_fault(worker.world, "silent rank")
        worker.cluster.lose_a_rank()


@action(1)
async def close(worker: Worker) -> None:
    if worker.world.chance(0.3):
        await worker.close()


@action(1)
async def restart(worker: Worker) -> None:
    if worker.restarting:
        return
    worker.restarting = True
    await worker.close()
    successor = Worker(worker.world, worker.fleet, worker.disks)
    await successor.open()
    worker.fleet[worker.fleet.index(worker)] = successor


async def roll_out(worker: Worker) -> None:
    """One manager takes new weights, and then the others are replaced."""
    await clear(worker)
    for other in [one for one in worker.fleet if one is not worker]:
        await restart(other)


async def roll_out_a_revision(worker: Worker) -> None:
    """One manager takes a revision, and then the others do."""
    await _revise(worker, revision := f"step-{next(worker.world.numbers)}")
    for other in worker.fleet:
        if other is not worker and other.serving:
            await _revise(other, revision)
