"""Changing a tier's size while requests run."""

from __future__ import annotations

import anyio

from kvflow.errors import OutOfPagesError
from kvflow.layout.capacity import Capacity
from kvflow.layout.groups import Geometry
from kvflow.placement import Placements
from kvflow.runtime.copies import Copies
from kvflow.runtime.progress import Progress
from kvflow.runtime.request import Request
from kvflow.runtime.room import DEVICE, HOST, Room, device_capacity, sized_host
from kvflow.runtime.shard import Shard


class Resizer:
    def __init__(
        self,
        room: Room,
        shard: Shard,
        placements: Placements[Request],
        copies: Copies,
        progress: Progress,
    ) -> None:
        self._room, self._shard, self._placements = room, shard, placements
        self._copies, self._progress = copies, progress
        self._stores = {one.name: n for n, one in enumerate(shard.stores.traits) if one.resizable}
        self.tiers = ["device", "host", *self._stores]
        self._one_at_a_time = anyio.Lock()

    async def resize(self, tier: str, size: int, timeout: float) -> None:
        async with self._one_at_a_time:
            if tier in self._stores:
                await self._shard.stores.resize(self._stores[tier], size)
                self._room.books.set_disk_size(size)
            else:
                await self._resize_memory(DEVICE if tier == "device" else HOST, size, timeout)

    async def _resize_memory(self, tier: int, size: int, timeout: float) -> None:
        """All or nothing. The books hand memory out only while it is mapped."""
        room, old = self._room, self._room.geometry(tier)
        if tier == HOST:
            new = sized_host(old, size)
        else:
            new = old.with_size(size)
            self._check_requests_fit(device_capacity(room.config, room.layout, new))
        if new.slabs >= old.slabs:
            await self._shard.allocate(tier, new.size)
            self._apply(tier, new)
            return
        self._apply(tier, new)
        try:
            await self._vacate(tier, timeout)
            await self._shard.allocate(tier, new.size)
        except Exception:
            self._apply(tier, old)
            raise

    def _check_requests_fit(self, capacity: Capacity) -> None:
        for request in self._placements:
            needed = request.pages_needed(request.sequence.max_committed)
            if not request.ended and not capacity.fits(needed):
                raise OutOfPagesError(
                    f"{request.id!r} could not finish on so small a device; let it end first"
                )

    def _apply(self, tier: int, geometry: Geometry) -> None:
        self._room.set_geometry(tier, geometry)
        self._progress.advance()

    async def _vacate(self, tier: int, timeout: float) -> None:
        """A page in use cannot move, since a table names it. So this waits for its request."""
        with anyio.move_on_after(timeout):
            while not self._room.books.vacate_end(tier):
                if not self._copies.flush():
                    await self._progress.changed.wait()
            self._progress.advance()  # The last look may have queued writes too.
            return
        raise OutOfPagesError(
            f"requests still held the memory to give up after {timeout:g} s, so the size is "
            "unchanged; release some, or give a longer timeout"
        )
