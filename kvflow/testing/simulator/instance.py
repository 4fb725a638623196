"""One manager from its opening to its closing, as one process of a fleet would hold it."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from functools import partial
from typing import Any

import attrs

from kvflow.cache import Cache
from kvflow.errors import (
    DeviceError,
    KVFlowError,
    ManagerClosedError,
    PageLostError,
    RequestTooLargeError,
)
from kvflow.stats import Stats
from kvflow.testing.checked import CheckedManager, LeakError
from kvflow.testing.device import Operation
from kvflow.testing.engine import WrongBytesError
from kvflow.testing.simulator.cluster import Cluster
from kvflow.testing.simulator.counters import check_none_fell
from kvflow.testing.simulator.faults import decide, misbehave
from kvflow.testing.simulator.models import own_tensors
from kvflow.testing.simulator.provenance import Provenance
from kvflow.testing.simulator.streams import Stream, StreamDevice, StreamEngine
from kvflow.testing.simulator.world import TICK, Job, World
from kvflow.testing.store import ControlledStore


class Instance:
    """Its devices are its own, its disks go to its successor, and the remote store is shared.

    It has a device and perhaps a disk for each rank.
    """

    engine: StreamEngine | Cluster

    def __init__(self, world: World, fleet: list[Instance], disks: list[ControlledStore]) -> None:
        self.world, self.fleet, self.disks = world, fleet, disks
        self.name = f"instance-{next(world.numbers)}"
        self.streams = [Stream() for _ in range(world.random.randint(1, 3))]
        self.revisions = [world.newest_revision]
        shared = [world.remote] if world.remote else []
        self.stores = disks + shared
        model = attrs.evolve(world.config.model, revision=world.newest_revision)
        config = attrs.evolve(world.config, model=model, stream=self.streams[0])
        self.cluster: Cluster | None = None
        if world.ranks:
            stores: Any = [disks[rank : rank + 1] + shared for rank in range(world.ranks)]
            self.cluster = Cluster(world, config, stores)
            self.devices = [rank.device for rank in self.cluster.members]
            self.manager = CheckedManager(config, stores[0], ranks=self.cluster.ranks)
        else:
            self.devices = [StreamDevice()]
            config = attrs.evolve(config, device=self.devices[0])
            self.manager = CheckedManager(
                config, self.stores, tensors=own_tensors(config, world.pages)
            )
        if config.tokens_per_block % 2 == 0:  # So that even a small clear or resize takes turns.
            self.manager._sweeper.pages_per_turn = 2
            self.manager._resizer.pages_per_turn = 16
        for device in self.devices:
            device.late = world.chance(0.7)
        self.floor = 0
        """The epoch of the last clear that it made, or is sure to have learnt of."""
        self.closing = self.restarting = self.resized = self.has_quota = False
        self.sleeps = self.wakes = 0
        """The calls that have begun, and those that have ended."""
        self.caches: list[Cache] = []
        """All that its clients were ever given."""
        self._stats: Stats | None = None
        self._pinned_before = self._pinned()

    def _pinned(self) -> set[bytes]:
        return {key for disk in self.disks for key in disk.pinned_keys}

    async def open(self) -> None:
        world = self.world
        for device in self.devices:
            device.on_start = partial(self._decide, device)
        for store in self.stores:
            store.on_start = partial(decide, world, store)
        if self.cluster:
            await self.cluster.open()
            self.manager.watch(self.cluster.wake)
        self._watch_loads()
        await self.manager.__aenter__()
        self.engine = self.cluster or StreamEngine(self.manager, world.fail)
        if world.chance(0.05):
            world.note("raising watcher")
            self.manager.watch(misbehave)

    def _watch_loads(self) -> None:
        """Whoever gets a freed page often wants the same bytes in it, and would notice nothing."""
        offload = self.manager._offload
        load_hit, read = offload.load_hit, offload._stores.load
        live: list[Any] = []  # As a read ends. Reporting that may rightly release its request.

        async def watched_read(pages: Any) -> Any:
            sources = await read(pages)
            live[:] = (request.sequence for request in self.manager._placements)
            return sources

        async def watched_hit(sequence: Any) -> Any:
            sources = await load_hit(sequence)
            if sequence not in live:
                self.world.fail(WrongBytesError("pages were freed under a store's read"))
            return sources

        offload._stores.load = watched_read  # type: ignore[method-assign]
        offload.load_hit = watched_hit  # type: ignore[method-assign]

    def _decide(self, device: StreamDevice, operation: Operation) -> None:
        """A load into a freed page seldom meets its victim, so this does not wait for that."""
        if operation.kind == "host_to_device" and operation in device.pending and self.serving:
            groups = self.stats().tiers["device"].groups.values()
            held = sum(group.pages_in_use * group.page_bytes for group in groups)
            if sum(size for *_, size in operation.spans) > held:
                self.world.fail(WrongBytesError("a load writes to pages that have been freed"))
        decide(self.world, None, operation)

    async def close(self) -> None:
        self.closing = True
        await self.manager.__aexit__(None, None, None)
        if self.cluster:
            await self.cluster.close()
        if any(count for state, count in self.stats().states.items() if state != "released"):
            raise LeakError("a request outlived its manager")

    @property
    def serving(self) -> bool:
        return not self.closing and not self.broken

    @property
    def broken(self) -> bool:
        lost = self.cluster is not None and self.cluster.lost
        return lost or any(device.failure for device in self.devices)

    def has_pages(self, cache: Cache) -> bool:
        """Whether any page holds its committed tokens."""
        if self.cluster is None:
            return len(cache.byte_ranges()) > 0
        books, sequence = self.manager._room.books, cache._request.sequence
        return len(books.own_slots(sequence, b"", sequence.committed)[1]) > 0

    def request_id(self) -> str:
        return f"request-{next(self.world.numbers)}@{self.name}"

    def provenance(self, job: Job) -> Provenance:
        """For a request that is created now."""
        clears, plain = self.world.clears, self.engine.content(job.tokens, job.scope)
        floors = self.floor, clears.floor, clears.settled
        return Provenance(clears, plain, *floors, self.revisions, len(self.revisions) - 1)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self.world.spawn(work, self.excuses)

    def excuses(self, error: BaseException) -> bool:
        """Whether something that this seed did explains the error."""
        if isinstance(error, PageLostError):
            return self.world.faulted
        if isinstance(error, RequestTooLargeError):
            return self.has_quota and "quota" in str(error)
        if isinstance(error, ManagerClosedError):
            return self.closing
        return isinstance(error, DeviceError) and self.broken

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
        if self.cluster and self.broken:  # The manager learns of that only when it needs the rank.
            return
        parts: list[StreamDevice | ControlledStore] = [*self.devices, *self.stores]
        for part in parts:
            part.on_start = None
            part.release()
        await asyncio.sleep(TICK)
        await manager.check_idle()
        if left := self._pinned() - self._pinned_before:
            raise LeakError(f"{len(left)} pages of suspended requests are left on the disk")
        if manager.available_tokens() != manager.max_sequence_length:
            raise LeakError("the idle device has no room for the longest request")
