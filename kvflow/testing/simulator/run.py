"""One seed, from its first request to its last check."""

from __future__ import annotations

import asyncio
from collections import Counter

import attrs

from kvflow.errors import AuditError, KVFlowError
from kvflow.testing.checked import LeakError
from kvflow.testing.device import ControlledDevice
from kvflow.testing.simulator.actions import clear, damage, start_action
from kvflow.testing.simulator.clients import Client
from kvflow.testing.simulator.scheduled import ScheduledLoad
from kvflow.testing.simulator.streams import StreamEngine
from kvflow.testing.simulator.world import TICK, World
from kvflow.testing.store import ControlledStore
from kvflow.testing.virtual_time import StallError, run_in_virtual_time

_DEADLINE = 600.0  # Virtual seconds. The longest fault lasts six.


@attrs.frozen
class Simulation:
    """What one seed did. The same seed gives the same, with the same kvflow."""

    seed: int
    setting: str = attrs.field(repr=False)
    record: list[tuple[float, str, object]] = attrs.field(repr=False)
    """The virtual time, name and details of each event."""

    @property
    def counts(self) -> Counter[str]:
        return Counter(event for _, event, _ in self.record)

    def __str__(self) -> str:
        events = (f"{time / TICK:9.1f} ms  {event} {more}" for time, event, more in self.record)
        return "\n".join([self.setting, *events])


class SimulationError(KVFlowError, AssertionError):
    """A seed failed. `__cause__` is what went wrong, and `simulation` what led to it."""

    def __init__(self, simulation: Simulation, cause: BaseException) -> None:
        seed = simulation.seed
        super().__init__(
            f"seed {seed}: {type(cause).__name__}: {cause}\n"
            f"Replay it with `python -m kvflow.testing.simulator --seeds {seed} --trace`"
        )
        self.simulation = simulation


def _stall(world: World) -> StallError:
    caches = list(map(world.manager._cache_of, world.manager._placements))
    lines = [f"  {cache!r} on {cache.tier}: {cache.why_waiting()}" for cache in caches]
    return StallError("\n".join([f"work is left after {_DEADLINE:g} virtual seconds", *lines]))


async def _wave(world: World, clients: int) -> None:
    world.over.clear()
    for _ in range(clients):
        Client(world).start()
    await world.over.wait()


async def _run_load(world: World) -> None:
    """A second wave comes back for what the first has left in the lower tiers."""
    random = world.random
    comes_back = world.chance(0.7 if world.stores else 0.3 if world.config.host_size else 0)
    if world.scheduled:
        world.spawn(ScheduledLoad(world).run())
    for _ in range(random.choice((0, 0, 0, 1, 2, 4))):
        start_action(world)
    if comes_back:
        world.repeats = 0.3
    clients = (0, 0, 1) if world.scheduled else (2, 3) if comes_back else (2, 3, 3, 4, 6)
    await _wave(world, random.choice(clients))
    if comes_back and world.failure is None and world.manager._gate.refusal is None:
        world.repeats = 1
        if world.stores and world.chance(0.6):
            await asyncio.sleep(20 * TICK)
            world.note("forget memory")  # As a restart would.
            world.manager._room.books.clear()
        if world.chance(0.4):
            start_action(world, random.choice((clear, damage)), within=0)
        await _wave(world, random.randint(1, 2))


async def _check_idle(world: World) -> None:
    manager, services = world.manager, world.manager._gate
    if services.refusal is not None:
        if not world.excuses(services.refusal):
            raise services.refusal
        return
    parts: list[ControlledDevice | ControlledStore] = [world.device, *world.stores]
    for part in parts:
        part.on_start = None
        part.release()
    await asyncio.sleep(TICK)
    await manager.check_idle()
    for name, tier in manager.stats().tiers.items():
        if tier.reused_tokens:
            world.note(f"reuse from {name}", tier.reused_tokens)
    if (disk := manager.stores.get("disk")) and (left := getattr(disk, "pinned_keys", ())):
        raise LeakError(f"{len(left)} pages of suspended requests are left on the disk")
    if manager.available_tokens() != manager.max_sequence_length:
        raise LeakError("the idle device has no room for the longest request")


async def _main(world: World) -> None:
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(
        lambda _, context: world.fail(context.get("exception") or AuditError(context["message"]))
    )
    async with world.manager as manager:
        world.engine = StreamEngine(manager, world.fail)
        deadline = loop.call_later(_DEADLINE, lambda: world.fail(_stall(world)))
        await _run_load(world)
        deadline.cancel()
        if world.failure is None:
            await _check_idle(world)
        world.closing = True
    if world.failure is None and manager._placements:
        raise LeakError("a request outlived its manager")


def simulate(seed: int) -> Simulation:
    """Run one seed. Raises SimulationError on a leak, a stall, a wrong byte or a failed audit."""
    world = World(seed)

    def audit() -> None:
        if world.failure is None:
            try:
                world.manager.audit()
            except AuditError as error:
                world.fail(error)

    try:
        run_in_virtual_time(_main(world), after_turn=audit)
    except Exception as error:
        world.failure = world.failure or error
    simulation = Simulation(seed, world.describe(), world.record)
    if world.failure is not None:
        raise SimulationError(simulation, world.failure) from world.failure
    return simulation
