"""The bytes behind the books: a device, its memory and host memory, and the stores below them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import anyio

from kvflow.config import Config
from kvflow.devices.device import Device, Memory, Stream
from kvflow.devices.selection import select_device
from kvflow.devices.zeros import Zeros
from kvflow.layout.groups import Layout
from kvflow.runtime.room import DEVICE
from kvflow.stores.chain import StoreChain
from kvflow.stores.store import Store

_QUICK_BYTES = 16 << 20  # Mapping this much is not worth a thread.


class Shard:
    def __init__(self, config: Config, layout: Layout, stores: Sequence[Store]) -> None:
        named = config.device
        self.device: Device = select_device(named) if isinstance(named, str) else named
        self.memories: dict[int, Memory] = {}
        self.zeros = Zeros(self.device)
        self.stores = StoreChain(
            self.device,
            stores,
            namespace=layout.identity,
            largest_page=layout.largest_page,
            timeout=config.io_timeout,
        )

    async def open(self, stack: contextlib.AsyncExitStack, sizes: Sequence[int]) -> None:
        """`sizes` is by tier, and `stack` is given all that there will be to close."""
        stack.callback(self._close_memories)
        self.device.open()
        stack.push_async_callback(self.device.aclose)
        for tier, size in enumerate(sizes):
            await self.allocate(tier, size)
        if self.stores.traits:
            await self.stores.open()
            stack.push_async_callback(self.stores.aclose)

    async def allocate(self, tier: int, size: int) -> None:
        """Give a tier's memory this size, at the address that it has."""

        def work() -> None:
            if tier in self.memories:
                self.memories[tier].resize(size)
            elif size:
                allocate = self.device.allocate if tier == DEVICE else self.device.allocate_host
                self.memories[tier] = allocate(size)

        if self.device.name == "meta" or size + self.size(tier) <= _QUICK_BYTES:
            work()
        else:
            await anyio.to_thread.run_sync(work)

    def _close_memories(self) -> None:
        self.zeros.close()
        for memory in self.memories.values():
            memory.close()

    def size(self, tier: int) -> int:
        return self.memories[tier].size if tier in self.memories else 0

    def address(self, tier: int) -> int:
        return self.memories[tier].address if tier in self.memories else 0

    def checked_stream(self, stream: Stream) -> Stream:
        """Refused now, so that a drain never meets a stream that it cannot wait for."""
        if stream is not None and self.device.name.startswith("cuda"):
            from kvflow.devices.cuda.context import stream_handle

            stream_handle(stream)
        return stream
