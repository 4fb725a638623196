"""Changing a tier's size while requests run, and sleep, which gives the whole device up."""

from __future__ import annotations

from collections.abc import Awaitable

import anyio

from kvflow.errors import InvalidArgumentError, InvalidStateError, OutOfPagesError
from kvflow.layout.capacity import Capacity
from kvflow.placement import ON_HOST, Placements
from kvflow.runtime.arrival import Arrivals
from kvflow.runtime.copies import Copies
from kvflow.runtime.gate import Gate
from kvflow.runtime.progress import Progress
from kvflow.runtime.request import Request
from kvflow.runtime.room import DEVICE, HOST, Room, device_capacity, sized_host
from kvflow.runtime.shard import Shard
from kvflow.runtime.spill import Spill
from kvflow.runtime.sweep import PAUSE_SECONDS, Sweeper

_LEAST_FENCE_SECONDS = 0.1  # A fence is heard of later, even on an idle stream.


class Resizer:
    """Each change is all or nothing. The books hand memory out only while it is mapped."""

    pages_per_turn = Sweeper.pages_per_turn

    def __init__(
        self,
        room: Room,
        shard: Shard,
        placements: Placements[Request],
        arrivals: Arrivals,
        spill: Spill,
        copies: Copies,
        gate: Gate,
        progress: Progress,
    ) -> None:
        self._room, self._shard, self._placements = room, shard, placements
        self._arrivals, self._spill, self._copies = arrivals, spill, copies
        self._gate, self._progress = gate, progress
        self._stores = {one.name: n for n, one in enumerate(shard.stores.traits) if one.resizable}
        self.tiers = ["device", "host", *self._stores]
        self._one_at_a_time = anyio.Lock()
        self._asleep = False

    async def resize(self, tier: str, size: int, timeout: float) -> None:
        async with self._one_at_a_time:
            if tier in self._stores:
                await self._shard.stores.resize(self._stores[tier], size)
                self._room.books.set_disk_size(size)
            else:
                await self._resize_memory(DEVICE if tier == "device" else HOST, size, timeout)

    async def sleep(self, timeout: float) -> None:
        async with self._one_at_a_time:
            if self._asleep:
                return
            self._set_limit(DEVICE, 1)  # The null page's slab alone.
            try:
                await self._vacate(DEVICE, timeout, null_page_too=True)
                await self._shard.allocate(DEVICE, 0)
            except Exception:
                await self._restore(DEVICE)
                raise
            self._asleep = True

    async def wake(self) -> None:
        async with self._one_at_a_time:
            if self._asleep:
                await self._restore(DEVICE)
                self._asleep = False

    async def _resize_memory(self, tier: int, size: int, timeout: float) -> None:
        room, old = self._room, self._room.geometry(tier)
        if tier == HOST:
            new = sized_host(old, size)
        elif not old.shared:
            raise InvalidArgumentError(
                "your own tensors set the device's size, which cannot change"
            )
        elif self._asleep:
            raise InvalidStateError("the device is asleep; wake the manager first")
        else:
            new = old.with_size(size)
            self._check_requests_fit(device_capacity(room.config, room.layout, new))
        try:
            if new.slabs < old.slabs:
                room.set_geometry(tier, new)
                self._set_limit(tier, new.slabs)
                await self._vacate(tier, timeout)
            await self._shard.allocate(tier, new.slabs)
        except Exception:
            room.set_geometry(tier, old)
            await self._restore(tier)
            raise
        room.set_geometry(tier, new)
        self._set_limit(tier, new.slabs)

    async def _restore(self, tier: int) -> None:
        """Some ranks may have changed their memory, though another could not."""
        slabs = self._room.geometry(tier).slabs
        await self._shard.allocate(tier, slabs)
        self._set_limit(tier, slabs)

    def _check_requests_fit(self, capacity: Capacity) -> None:
        for request in self._placements:
            needed = request.pages_needed(request.sequence.max_committed)
            if not request.ended and not capacity.fits(needed):
                raise OutOfPagesError(
                    f"{request.id!r} could not finish on so small a device; let it end first"
                )

    def _set_limit(self, tier: int, slabs: int) -> None:
        self._room.books.set_limit(tier, slabs)
        self._progress.advance()

    async def _vacate(self, tier: int, timeout: float, null_page_too: bool = False) -> None:
        """A running request's pages cannot move, since its table names them. So this waits."""
        move_requests = self._clear_device if tier == DEVICE else self._clear_host
        deadline, sliced = anyio.current_time() + timeout, False

        async def wait_for(change: Awaitable[None]) -> None:
            with anyio.CancelScope(deadline=deadline):
                return await change
            raise OutOfPagesError(
                f"requests still held the memory to give up after {timeout:g} s, so nothing has "
                "changed; suspend or release them, give suspended ones room in a lower tier, or "
                "give a longer timeout"
            )

        while not (gone := self._room.books.vacate_end(tier, self.pages_per_turn)):
            moved = self._copies.flush() or (gone is not None and move_requests())
            if gone is None:  # The next slice waits for nobody, so it has no deadline.
                await anyio.sleep(PAUSE_SECONDS)
            elif not moved:
                # After a look that took several turns, the change to wait for may have passed.
                await wait_for(
                    anyio.sleep(PAUSE_SECONDS) if sliced else self._progress.changed.wait()
                )
            sliced = gone is None
            self._gate.check_open()
        self._progress.advance()  # The last look may have queued writes too.
        # A pass of padding alone holds no page, and unmapping does not wait for it.
        if null_page_too and (ticket := self._copies.fence(self._room.config.stream)):
            deadline = max(deadline, anyio.current_time() + _LEAST_FENCE_SECONDS)
            await wait_for(self._copies.end_of(ticket).wait())
            self._gate.check_open()

    def _clear_device(self) -> bool:
        """Start to move suspended requests out of the way. Returns whether any has gone."""
        room, spill = self._room, self._spill
        if (short := -room.free_slabs()) > 0:
            return spill.make_room(short)
        return spill.remove(lambda request: room.books.in_the_way(request.sequence, DEVICE))

    def _clear_host(self) -> bool:
        """Those in the way go through the device, and from there to wherever there is room."""
        books = self._room.books
        lifted = False
        for request in list(self._placements.at[ON_HOST]):
            if request.place is ON_HOST and books.in_the_way(request.sequence, HOST):
                if request.pending or not self._arrivals.lift(request):
                    break
                lifted = True
        return lifted
