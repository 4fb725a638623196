"""The way between pages and stores.

A page in host memory goes in place, to a store that will let go of it when told to. Any other
passes through staging, and so does whatever is late. Either way, I/O that hangs holds no page.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from kvflow.devices.cpu import CpuDevice
from kvflow.devices.device import ArrayView, Device, Memory, Route, Spans
from kvflow.errors import DeviceError
from kvflow.stores.link import SLOWEST_RATE
from kvflow.stores.outbox import Outbox
from kvflow.stores.staging import Lease, Staging, staging_size
from kvflow.stores.store import MemoryPages, Pages
from kvflow.stores.threads import in_own_thread

# These views keep staging mapped while hung I/O may use it, even after its device has closed.
_quarantined: dict[Passage, ArrayView] = {}


class Passage:
    def __init__(self, device: Device, largest_page: int, timeout: float) -> None:
        self.is_open = False
        self.reading = self.writing = Staging(0, 0, timeout, lambda: None)
        self.outbox = Outbox()
        self._device, self._timeout = device, timeout
        self._sizes = staging_size(largest_page, pages=3), staging_size(largest_page, pages=2)
        self.size = sum(self._sizes)
        self._memory: Memory | None = None

    async def open(self) -> None:
        self._memory = await in_own_thread(
            lambda: self._device.allocate_host(self.size), undo=lambda memory: memory.close()
        )
        start, (reading, writing) = self._memory.address, self._sizes
        self.reading = Staging(start, reading, self._timeout, self._end_quarantine)
        self.writing = Staging(start + reading, writing, self._timeout, self._end_quarantine)
        self.is_open = True

    def stop(self) -> None:
        """Let nothing more pass."""
        self.is_open = False
        self.outbox.clear()
        self.reading.close()
        self.writing.close()

    def close(self) -> None:
        memory, self._memory = self._memory, None
        if memory is not None:
            if not (self.reading.idle and self.writing.idle):
                _quarantined[self] = memory.view(0, (memory.size,), (1,), "uint8")
            memory.close()

    def in_place(self, pages: MemoryPages, *, on_host: bool = False) -> Pages | None:
        """The pages, if a store could use them where they lie."""
        reachable = on_host or isinstance(self._device, CpuDevice)
        return pages if reachable and isinstance(pages, Pages) else None

    async def lease(self, staging: Staging, pages: MemoryPages) -> Lease | None:
        return await staging.lease(pages, self._timeout + staging.size / SLOWEST_RATE)

    async def copy(
        self, route: Route, spans: Spans, lease: Lease, on_end: Callable[[bool], None] | None = None
    ) -> bool:
        """The lease is held, and `on_end` put off, until the copy ends: a cancel cannot stop it."""
        outcome: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

        def done(error: DeviceError | None) -> None:
            lease.release()
            if not outcome.done():
                outcome.set_result(error is None)
            if on_end is not None:
                on_end(error is None)

        lease.hold()
        try:
            started = self._device.copy(route, spans, done)
        except DeviceError as error:
            done(error)
        else:
            if not started:
                done(None)
        return await outcome

    def _end_quarantine(self) -> None:
        if self.reading.idle and self.writing.idle:
            _quarantined.pop(self, None)
