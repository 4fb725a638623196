"""One manager from its opening to its closing, as one process of a fleet would hold it."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from functools import partial
from typing import Any

import attrs

from kvflow.cache import Cache
from kvflow.errors import DeviceError, KVFlowError, ManagerClosedError, PageLostError
from kvflow.stats import Stats
from kvflow.testing.checked import CheckedManager, LeakError
from kvflow.testing.device import Operation
from kvflow.testing.engine import WrongBytesError
from kvflow.testing.simulator.counters import check_none_fell
from kvflow.testing.simulator.faults import decide, misbehave
from kvflow.testing.simulator.provenance import Provenance
from kvflow.testing.simulator.streams import Stream, StreamDevice, StreamEngine
from kvflow.testing.simulator.world import TICK, Job, World
from kvflow.testing.store import ControlledStore


class Worker:
    """Its device is its own, its disk goes to its successor, and the remote store is shared."""

    engine: StreamEngine

    def __init__(self, world: World, fleet: list[Worker], disk: ControlledStore | None) -> None:
        self.world, self.fleet, self.disk = world, fleet, disk
        self.name = f"worker-{next(world.numbers)}"
        self.device = StreamDevice()
        self.device.late = world.chance(0.7)
        self.streams = [Stream() for _ in range(world.random.randint(1, 3))]
        self.stores = [store for store in (disk, world.remote) if store is not None]
        config = attrs.evolve(world.config, device=self.device, stream=self.streams[0])
        self.manager = CheckedManager(config, self.stores)
        self.floor = 0
        """The epoch of the last clear that it made, or is sure to have learnt of."""
        self.closing = self.restarting = self.resized = False
        self.caches: list[Cache] = []
        """All that its clients were ever given."""
        self._stats: Stats | None = None
        self._pinned_before = set(disk.pinned_keys if disk else ())

    async def open(self) -> None:
        world = self.world
        self.device.on_start = self._decide
        for store in self.stores:
            store.on_start = partial(decide, world, store)
        await self.manager.__aenter__()
        self.engine = StreamEngine(self.manager, world.fail)
        if world.chance(0.05):
            world.note("raising watcher")
            self.manager.watch(misbehave)

    def _decide(self, operation: Operation) -> None:
        """A load into a freed page seldom meets its victim, so this does not wait for that."""
        if operation.kind == "host_to_device" and operation in self.device.pending and self.serving:
            groups = self.stats().tiers["device"].groups.values()
            held = sum(group.pages_in_use * group.page_bytes for group in groups)
            if sum(size for *_, size in operation.spans) > held:
                self.world.fail(WrongBytesError("a load writes to pages that have been freed"))
        decide(self.world, None, operation)

    async def close(self) -> None:
        self.closing = True
        await self.manager.__aexit__(None, None, None)
        if any(count for state, count in self.stats().states.items() if state != "released"):
            raise LeakError("a request outlived its manager")

    @property
    def serving(self) -> bool:
        return not self.closing and self.device.failure is None

    def request_id(self) -> str:
        return f"request-{next(self.world.numbers)}@{self.name}"

    def provenance(self, job: Job) -> Provenance:
        """For a request that is created now."""
        clears, plain = self.world.clears, self.engine.content(job.tokens, job.scope)
        return Provenance(clears, plain, self.floor, clears.floor, clears.settled)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self.world.spawn(work, self.excuses)

    def excuses(self, error: BaseException) -> bool:
        """Whether something that this seed did explains the error."""
        if isinstance(error, PageLostError):
            return self.world.faulted
        if isinstance(error, ManagerClosedError):
            return self.closing
        return isinstance(error, DeviceError) and self.device.failure is not None

    def stats(self) -> Stats:
        """The manager's, checked against the last that were read."""
        before, self._stats = self._stats, self.manager.stats()
        check_none_fell(before, self._stats)
        return self._stats

    async def check_idle(self) -> None:
        manager = self.manager
        try:
            manager.events().close()  # Any call would do: a manager that has failed says why.
        except KVFlowError as error:
            if self.excuses(error):
                return
            raise
        parts: list[StreamDevice | ControlledStore] = [self.device, *self.stores]
        for part in parts:
            part.on_start = None
            part.release()
        await asyncio.sleep(TICK)
        await manager.check_idle()
        if self.disk and (left := set(self.disk.pinned_keys) - self._pinned_before):
            raise LeakError(f"{len(left)} pages of suspended requests are left on the disk")
        if manager.available_tokens() != manager.max_sequence_length:
            raise LeakError("the idle device has no room for the longest request")
