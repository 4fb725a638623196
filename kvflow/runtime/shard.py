"""The bytes behind the books: a device's memory, host memory, and the stores below them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, Self

import anyio
import numpy as np

from kvflow.config import Config
from kvflow.devices.cpu import CpuDevice
from kvflow.devices.device import ArrayView, Device, Done, Memory, Mirror, Route, Stream
from kvflow.devices.meta import MetaDevice
from kvflow.devices.selection import select_device
from kvflow.devices.zeros import Zeros
from kvflow.errors import DeviceError, InvalidArgumentError, InvalidStateError
from kvflow.layout.groups import Layout
from kvflow.layout.page_map import MappedPages, PageMap, Slots
from kvflow.layout.tensors import EngineTensors
from kvflow.runtime.ranked_shard import RankedShard
from kvflow.runtime.room import DEVICE, HOST, Room
from kvflow.stores.chain import StoreChain
from kvflow.stores.store import Keys, Numbers, Pages, Store

_QUICK_BYTES = 16 << 20  # Mapping this much is not worth a thread.


class LocalShard:
    """A shard in this process. Its device pages are in kvflow's memory, or in `tensors`."""

    def __init__(
        self, room: Room, stores: Sequence[Store], tensors: EngineTensors | None = None
    ) -> None:
        self.room, self._tensors, config = room, tensors, room.config
        named = tensors.device if tensors and config.device == "auto" else config.device
        self._device: Device = select_device(named) if isinstance(named, str) else named
        self.name = self._device.name
        self.has_streams = type(self._device) not in (CpuDevice, MetaDevice)
        """Whether a forward pass can outlast its call, so that a fence may have to wait."""
        self._memories: dict[int, Memory] = {}
        self._maps: dict[int, PageMap] = {}
        if tensors:
            tensors.check_device(self.name)
            self._maps[DEVICE] = tensors.page_map
        self._zeros = Zeros(self._device)
        self.checked_stream(config.stream)
        self.stores = StoreChain(
            self._device,
            stores,
            namespace=room.layout.identity,
            largest_page=room.layout.largest_page,
            timeout=config.io_timeout,
        )

    @classmethod
    def of(cls, config: Config, stores: Sequence[Store], tensors: Any) -> Self:
        layout = Layout(config)
        checked = None if tensors is None else EngineTensors(tensors, config, layout)
        room = Room(config, layout, bool(stores), checked.pages if checked else None)
        return cls(room, stores, checked)

    @property
    def failure(self) -> DeviceError | None:
        return self._device.failure

    async def open(self, stack: contextlib.AsyncExitStack) -> tuple[int, bool]:
        """Gives `stack` all that there will be to close. Returns as `StoreChain.agree` does."""
        stack.callback(self._close_memories)
        self._device.open()
        stack.push_async_callback(self._device.aclose)
        for tier in (DEVICE, HOST):
            await self.allocate(tier, self.room.geometry(tier).slabs)
        if not self.stores.traits:
            return 0, True
        await self.stores.open()
        stack.push_async_callback(self.stores.aclose)
        generation, answered = await self.stores.agree(0)
        # A store serves nothing while it knows of a generation that it has not been told.
        return await self.stores.agree(generation) if generation else (0, answered)

    async def allocate(self, tier: int, slabs: int) -> None:
        """Give a tier's memory this many slabs, at the address that it has."""
        if tier == DEVICE and self._tensors:
            return
        geometry = self.room.geometry(tier)
        size = slabs * geometry.slab_bytes

        def work() -> None:
            if tier in self._memories:
                self._memories[tier].resize(size)
            elif size:
                allocate = self._device.allocate if tier == DEVICE else self._device.allocate_host
                self._memories[tier] = memory = allocate(size)
                self._maps[tier] = PageMap.of_arena(memory.address, geometry, self.room.page_bytes)

        mapped = self._memories[tier].size if tier in self._memories else 0
        if self.name == "meta" or size + mapped <= _QUICK_BYTES:
            work()
        else:
            await anyio.to_thread.run_sync(work)

    def _close_memories(self) -> None:
        self._zeros.close()
        for memory in self._memories.values():
            memory.close()

    async def change_revision(self) -> None:
        await self.stores.switch(self.room.layout.identity)

    def copy(self, route: Route, packed: bytes, done: Done) -> bool:
        """As `Device.copy`, for int32 rows of group, source and destination slot. -1 is zeros."""
        if self.name == "meta":
            return False
        moves = np.frombuffer(packed, np.int32).reshape(-1, 3)
        device, sources, targets = self._maps[DEVICE], moves[:, :2], moves[:, ::2]
        if route is Route.DEVICE_TO_HOST:
            spans = device.spans(sources, self._maps[HOST].addresses(targets))
        elif route is Route.HOST_TO_DEVICE:
            spans = device.spans(targets, self._maps[HOST].addresses(sources))[:, (1, 0, 2)]
        elif moves[0, 1] >= 0:
            spans = np.hstack([device.ranges(sources)[:, :1], device.ranges(targets)])
        elif self._tensors:
            addresses, sizes = device.ranges(targets).T
            return self._zeros.write(addresses, sizes, done)
        else:  # With its padding, which another group's pages may cover.
            return self._zeros.write(device.addresses(targets), device.strides(targets), done)
        return self._device.copy(route, np.ascontiguousarray(spans), done)

    def fence(self, stream: Stream, done: Done) -> bool:
        return self._device.fence(stream, done)

    def pages(self, keys: Keys, slots: Slots, tier: int) -> Any:
        """These slots, in the form that this shard's stores take."""
        page_map = self._maps[tier]
        if page_map.whole:
            return Pages(keys, page_map.addresses(slots), page_map.sizes(slots))
        return MappedPages(keys, slots, page_map)

    def checked_stream(self, stream: Stream) -> Stream:
        """Refused now, so that a drain never meets a stream that it cannot wait for."""
        if stream is not None and self.name.startswith("cuda"):
            from kvflow.devices.cuda.context import stream_handle

            stream_handle(stream)
        return stream

    def mirror(self, size: int) -> Mirror:
        return self._device.mirror(size)

    def pool(self, layer: int, draft: bool, scales: bool, buffer: str | None) -> ArrayView:
        location = self.room.layout.placement(layer, draft, buffer)
        part = location.scales if scales else location.values
        if part is None:
            raise InvalidArgumentError(f"layer {layer} has no scales; give it values_per_scale")
        if self._tensors:
            if view := self._tensors.view(location.group, part):
                return view
            raise InvalidStateError(f"layer {layer} is in several tensors of yours; use those")
        memory, geometry = self._memories[DEVICE], self.room.geometry(DEVICE)
        per_slab = geometry.pages_per_slab[location.group]
        # During a shrink, tables still name pages past the new size. During sleep none is mapped.
        slabs = memory.size // geometry.slab_bytes or geometry.slabs
        shape = (slabs * per_slab, *part.shape)
        strides = (geometry.slab_bytes // per_slab, *part.strides)
        return memory.view(part.offset, shape, strides, part.dtype)

    def byte_ranges(self, slots: Slots) -> Numbers:
        return np.ascontiguousarray(self._maps[DEVICE].ranges(slots))


Shard = LocalShard | RankedShard
"""Both have the same calls, which speak of slots and keys, and never of addresses."""
