"""One seed, from its first request to its last check."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter

import attrs

from kvflow.errors import AuditError, ConfigError, KVFlowError
from kvflow.testing.simulator import actions
from kvflow.testing.simulator.clients import Client
from kvflow.testing.simulator.faults import note_fault, raising_logger
from kvflow.testing.simulator.instance import Instance
from kvflow.testing.simulator.scheduled import ScheduledLoad
from kvflow.testing.simulator.wanderer import Wanderer
from kvflow.testing.simulator.world import TICK, World
from kvflow.testing.store import ControlledStore
from kvflow.testing.virtual_time import StallError, run_in_virtual_time

_DEADLINE = 600.0  # Virtual seconds. The longest fault lasts six.
_RECOVERY = 20.0  # Enough for every fault, back-off and retry to end.
_INTERLUDES = (
    *(actions.clear, actions.restart, actions.outage, actions.roll_out) * 2,
    *(actions.set_revision, actions.roll_out_a_revision, actions.sleep),
    actions.damage,
)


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


class _Run:
    """Waves of requests on a fleet. Later waves come back for what the first has left."""

    def __init__(self, world: World) -> None:
        self._world, self._random = world, world.random
        self._fleet: list[Instance] = []
        self._turns_per_stats = self._random.choice((1, *[100] * 31))

    def after_turn(self) -> None:
        world = self._world
        world.turns += 1
        try:
            for instance in self._fleet if world.failure is None else ():
                instance.manager.audit()
                if world.turns % self._turns_per_stats == 0:
                    instance.stats()
        except AuditError as error:
            world.fail(error)

    async def main(self) -> None:
        world, loop = self._world, asyncio.get_running_loop()
        loop.set_exception_handler(
            lambda _, context: world.fail(
                context.get("exception") or AuditError(context["message"])
            )
        )
        deadline = loop.call_later(_DEADLINE, lambda: world.fail(self._stall()))
        with raising_logger(world) if world.chance(0.1) else contextlib.nullcontext():
            try:
                for _ in range(self._random.choice((1, 2, 2, 3)) if world.remote else 1):
                    await (instance := self._new_instance()).open()
                    self._fleet.append(instance)
                await self._load()
                deadline.cancel()
                for instance in self._fleet:
                    await instance.check_idle()
                    for name, tier in instance.stats().tiers.items():
                        if tier.reused_tokens:
                            world.note(f"reuse from {name}", tier.reused_tokens)
            except Exception as error:
                world.fail(error)
            for instance in self._fleet:
                await instance.close()

    def _new_instance(self) -> Instance:
        world = self._world
        while True:
            try:
                disks = [ControlledStore() for _ in range(world.ranks or 1) if world.disks]
                return Instance(world, self._fleet, disks)
            except ConfigError:
                world.draw_config()

    def _stall(self) -> StallError:
        caches = [
            one for instance in self._fleet for one in instance.caches if one.state != "released"
        ]
        lines = [f"  {cache!r} on {cache.tier}: {cache.why_waiting()}" for cache in caches]
        return StallError("\n".join([f"work is left after {_DEADLINE:g} virtual seconds", *lines]))

    def _instance(self) -> Instance:
        return self._random.choice(self._fleet)

    async def _load(self) -> None:
        world, random = self._world, self._random
        stores = world.disks or world.remote is not None
        comes_back = world.chance(0.8 if stores else 0.3 if world.config.host_size else 0.1)
        world.repeats = 0.4 if comes_back else 0.7
        scheduled = world.chance(0.25 if world.config.admission == "guaranteed" else 0.5)
        if scheduled:
            ScheduledLoad(self._instance()).start()
        for _ in range(random.choice((0, 0, 1, 1, 2, 4))):
            actions.start_action(self._instance())
        clients = (0, 0, 1) if scheduled else (2, 3) if comes_back else (2, 3, 3, 4, 6)
        await self._wave(random.choice(clients))
        world.repeats = 1
        if stores and world.chance(0.4):  # To a manager with nothing in memory, before any clear.
            index = random.randrange(len(self._fleet))
            actions.start_action(self._fleet[index], actions.restart, within=0)
            await world.until_over()
            await self._wave(random.randint(1, 3), self._fleet[index])
        for _ in range(random.choice((1, 1, 1, 1, 1, 2)) if comes_back else 0):
            await self._interlude()
            if world.chance(0.3):
                actions.start_action(self._instance(), within=8)
            await self._wave(random.randint(1, 3))

    async def _wave(self, clients: int, only: Instance | None = None) -> None:
        for _ in range(clients):
            (Wanderer if self._world.chance(0.25) else Client)(only or self._instance()).start()
        await self._world.until_over()
        self._world.at_next.clear()

    async def _interlude(self) -> None:
        """With no request running: clears, restarts and outages, and a store's rollback."""
        world, clears, remote = self._world, self._world.clears, self._world.remote
        if world.chance(0.7):
            await asyncio.sleep(20 * TICK)
        snapshot = (remote.snapshot(), clears.floor) if remote and world.chance(0.15) else None
        for _ in range(self._random.choice((1, 1, 2, 3))):
            actions.start_action(self._instance(), self._random.choice(_INTERLUDES), within=0)
            await world.until_over()
        if snapshot is not None:
            note_fault(world, "rolled back")
            roll_back, clears.floor = snapshot
            roll_back()
        if world.chance(0.3 if clears.in_touch else 0.7):
            await self._recover(ask=snapshot is not None or world.chance(0.3))

    async def _recover(self, ask: bool) -> None:
        """With no more faults, each clear reaches the store. If they `ask`, all managers learn."""
        world, clears = self._world, self._world.clears
        world.note("recover", ask)
        rate, world.fault_rate = world.fault_rate, 0
        await asyncio.sleep(_RECOVERY)
        serving = [instance for instance in self._fleet if instance.serving]
        for instance in serving * 2 if ask else ():
            await instance.manager.probe([0] * (world.config.tokens_per_block + 1))
            await asyncio.sleep(20 * TICK)
        if ask or not any(event == "rolled back" for _, event, _ in world.record):
            clears.floor = max([clears.floor, *(instance.floor for instance in serving)])
        if ask:
            clears.settled = clears.epoch
            for instance in serving:
                instance.floor = clears.floor
        clears.in_touch, world.fault_rate = True, rate


def simulate(seed: int) -> Simulation:
    """Run one seed. Raises SimulationError on a leak, a stall, a wrong byte or a failed audit."""
    world = World(seed)
    run = _Run(world)
    try:
        run_in_virtual_time(run.main(), after_turn=run.after_turn)
    except Exception as error:
        world.failure = world.failure or error
    simulation = Simulation(seed, world.describe(), world.record)
    if world.failure is not None:
        raise SimulationError(simulation, world.failure) from world.failure
    return simulation
