"""The books and the memory that they describe: starts the copies they ask for, and reports back."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from functools import partial

import anyio
import attrs

from kvflow._native import core
from kvflow.config import Config
from kvflow.devices.device import Device, Memory, Route, Stream
from kvflow.errors import ConfigError, DeviceError
from kvflow.layout.capacity import Capacity
from kvflow.layout.groups import Geometry, Layout
from kvflow.log import log
from kvflow.runtime.tasks import Signal
from kvflow.sizes import format_size

DEVICE, HOST = 0, 1
DONE = core.Outcome.DONE  # In Python 3.11, looking a member up costs as much as a call.
_QUICK_BYTES = 16 << 20  # Mapping this much is not worth a thread.


@attrs.define
class Traffic:
    """The copies of one route."""

    bytes: int = 0
    seconds: float = 0.0
    errors: int = 0


def device_capacity(config: Config, layout: Layout, geometry: Geometry) -> Capacity:
    capacity = Capacity(config, layout, geometry)
    if not capacity.max_sequence_length:
        least, tried = 0, capacity
        while not tried.max_sequence_length:  # Another size may be cut into other slabs.
            slabs = 1 + tried.slabs_for(tried.pages_needed(1))
            least = max(least + 1, slabs * tried.geometry.slab_bytes)
            tried = Capacity(config, layout, layout.carve(least))
        raise ConfigError(
            f"the device size has no room for the null page and one request; give at least "
            f"{least:,} bytes ({format_size(least)})"
        )
    return capacity


def sized_host(geometry: Geometry, size: int) -> Geometry:
    if 0 < size < geometry.slab_bytes:
        raise ConfigError(
            f"the host size holds no page; give at least {geometry.slab_bytes:,} bytes, or 0"
        )
    return geometry.with_size(size)


def _native_geometry(geometry: Geometry) -> core.Geometry:
    return core.Geometry(geometry.slabs, geometry.slab_bytes, list(geometry.pages_per_slab))


class Tiers:
    def __init__(self, config: Config, device: Device, *, has_stores: bool) -> None:
        self.device = device
        self.layout = layout = Layout(config)
        self.capacity = device_capacity(config, layout, layout.carve(config.device_size))
        host = layout.carve(config.host_size or config.device_size)
        self.host_geometry = sized_host(host, config.host_size)
        self.memories: dict[int, Memory] = {}
        self.books = core.Books(self._settings(config, has_stores))
        self.traffic = [Traffic() for _ in Route]
        self.changed = Signal()
        # Set by the manager.
        self.on_completion: Callable[[], None] = self.changed.notify
        self.on_failure: Callable[[Exception], None]
        self.on_work: list[Callable[[], None]] = []
        self.clock: Callable[[], float] = time.monotonic
        self._epoch = 0.0

    def _settings(self, config: Config, has_stores: bool) -> core.Settings:
        groups, device = self.layout.groups, self.capacity.geometry
        blocks = -(-config.max_chunk_tokens // config.tokens_per_block)
        chunk_bytes = sum(one.page_bytes * (2 if one.recurrent else blocks) for one in groups)
        return core.Settings(
            config.tokens_per_block,
            config.extra_tokens,
            [
                core.Group(one.page_bytes, one.window or 0, one.sinks, one.recurrent)
                for one in groups
            ],
            _native_geometry(device),
            _native_geometry(self.host_geometry),
            min(chunk_bytes, device.size // 8),
            has_stores,
            config.eviction,
        )

    def start_clock(self) -> None:
        loop = asyncio.get_running_loop()
        stock = getattr(loop.time, "__func__", None) is asyncio.BaseEventLoop.time
        self.clock = time.monotonic if stock else loop.time  # The same, less a Python call.
        self._epoch = self.clock()

    def tell_time(self) -> float:
        """Give the books, which have no clock, the time. Returns the loop's."""
        now = self.clock()
        self.books.now = now - self._epoch
        return now

    async def allocate(self, tier: int, size: int) -> None:
        """Give a tier's memory this size, at the address that it has."""

        def work() -> None:
            if tier in self.memories:
                self.memories[tier].resize(size)
            elif size:
                allocate = self.device.allocate if tier == DEVICE else self.device.allocate_host
                self.memories[tier] = allocate(size)

        if self.device.name == "meta" or size + self.memory_size(tier) <= _QUICK_BYTES:
            work()
        else:
            await anyio.to_thread.run_sync(work)

    def close_memories(self) -> None:
        for memory in self.memories.values():
            memory.close()

    def memory_size(self, tier: int) -> int:
        return self.memories[tier].size if tier in self.memories else 0

    def address(self, tier: int) -> int:
        return self.memories[tier].address if tier in self.memories else 0

    def flush(self) -> bool:
        """Start what the books have queued. Returns whether any of it has ended already."""
        books = self.books
        if not books.has_work:
            return False
        ended = False
        while batches := books.take_copies(self.address(DEVICE), self.address(HOST)):
            for ticket, route, spans, size in batches:
                account = partial(self._account, ticket, route, size, self.clock())
                try:
                    if self.device.copy(Route(route), spans, partial(self._copied, account)):
                        continue
                    account(None)
                except DeviceError as error:
                    account(error)
                ended = True
        for listener in self.on_work:
            listener()
        return ended

    def _account(
        self, ticket: int, route: int, size: int, started: float, error: DeviceError | None
    ) -> None:
        traffic = self.traffic[route]
        traffic.seconds += self.tell_time() - started
        self.books.finish(ticket, error is None)
        if error is None:
            traffic.bytes += size
            return
        traffic.errors += 1
        log.warning("copy failed", route=Route(route).name.lower(), bytes=size, error=str(error))
        self.check_device()

    def check_device(self) -> None:
        """After a copy has failed: a sticky error is the manager's end, and no mere miss."""
        if self.device.failure:
            self.on_failure(self.device.failure)

    def _copied(
        self, account: Callable[[DeviceError | None], None], error: DeviceError | None
    ) -> None:
        account(error)
        self.on_completion()

    def checked_stream(self, stream: Stream) -> Stream:
        """Refused now, so that a drain never meets a stream that it cannot wait for."""
        if stream is not None and self.device.name.startswith("cuda"):
            from kvflow.devices.cuda.context import stream_handle

            stream_handle(stream)
        return stream

    def fence(self, stream: Stream) -> int:
        """A ticket that ends with the work now on `stream`, or 0 if there is none.

        Without it no page could safely be used again, so a failure here is the manager's end.
        """

        def passed(error: DeviceError | None) -> None:
            if error is not None:
                self.on_failure(error)
            self.books.finish(ticket, True)
            self.on_completion()

        try:
            if not self.device.fence(stream, passed):
                return 0
        except DeviceError as error:
            self.on_failure(error)
            raise
        ticket = self.books.open_fence()
        return ticket
