"""The chain of stores for callers that block: it runs on an event loop in a thread of its own."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable
from typing import Any, TypeVar

import anyio
import attrs
import numpy as np
from anyio.from_thread import start_blocking_portal
from numpy.typing import NDArray

from kvflow.config import Config
from kvflow.devices.cpu import CpuDevice
from kvflow.log import log
from kvflow.runtime.generations import Generations
from kvflow.runtime.offload import ranks_of
from kvflow.runtime.tasks import Tasks
from kvflow.stores.chain import StoreChain, StoreCounters
from kvflow.stores.selection import configured_stores
from kvflow.stores.store import Keys, Mask, MemoryPages, Numbers

_Answer = TypeVar("_Answer")


class StoreClient:
    """Any thread may call it. A call returns only when the caller's memory is no longer touched."""

    def __init__(self, config: Config, namespace: bytes, largest_page: int) -> None:
        self._device = CpuDevice()
        self._stores = StoreChain(
            self._device,
            configured_stores(config),
            namespace=namespace,
            largest_page=largest_page,
            timeout=config.io_timeout,
        )
        self.tiers = [traits.name for traits in self._stores.traits]
        self.largest_page = largest_page
        self._tasks = Tasks(lambda error: log.error("store upkeep failed", cause=repr(error)))
        self._generations = Generations(self._stores, self._tasks)
        with contextlib.ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal())
            stack.enter_context(self._portal.wrap_async_context_manager(self._opened()))
            self._closing = stack.pop_all()

    def look_up(self, keys: Keys, depths: Numbers, wanted: Mask) -> Mask:
        """Which of the `wanted` keys a store has. All of the keys count as used."""
        return self._portal.call(self._look_up, keys, depths, wanted)

    def load(self, pages: MemoryPages) -> NDArray[np.uint8]:
        """For each page, 1 + the index of the tier that it came from, or 0."""
        return self._portal.call(self._load, pages)

    def save(self, pages: MemoryPages, depths: Numbers) -> Mask:
        return self._portal.call(self._save, pages, depths)

    def clear(self) -> None:
        self._portal.call(self._clear)

    def counters(self) -> dict[str, StoreCounters]:
        return self._portal.call(self._stores.counters)

    def close(self) -> None:
        self._closing.close()

    # The rest runs on the loop.

    @contextlib.asynccontextmanager
    async def _opened(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            self._device.open()
            stack.push_async_callback(self._device.aclose)
            await self._stores.open()
            stack.push_async_callback(self._stores.aclose)
            self._generations.start(*await self._stores.agree(0))
            self._tasks.start(await stack.enter_async_context(anyio.create_task_group()))
            stack.callback(self._tasks.stop)
            yield

    async def _look_up(self, keys: Keys, depths: Numbers, wanted: Mask) -> Mask:
        named = self._generations.keys(keys)
        self._stores.touch(named, ranks_of(time.time(), depths))
        found = await self._unless_cleared(self._stores.lookup(named[wanted]))
        return await self._look_up(keys, depths, wanted) if found is None else found

    async def _load(self, pages: MemoryPages) -> NDArray[np.uint8]:
        sources = await self._unless_cleared(self._stores.load(self._named(pages)))
        return await self._load(pages) if sources is None else sources

    async def _save(self, pages: MemoryPages, depths: Numbers) -> Mask:
        await self._generations.agree()
        ranks = ranks_of(time.time(), depths)
        return await self._stores.save(self._named(pages), ranks, on_host=True)

    async def _clear(self) -> None:
        self._generations.advance()
        await self._generations.clear_stores()

    def _named(self, pages: Any) -> MemoryPages:
        named: MemoryPages = attrs.evolve(pages, keys=self._generations.keys(pages.keys))
        return named

    async def _unless_cleared(self, asking: Awaitable[_Answer]) -> _Answer | None:
        """None if a clear has outdated the answer. News of one costs no round trip of its own."""
        changes = self._generations.changes
        answer, _ = await asyncio.gather(asking, self._generations.agree())
        return answer if changes == self._generations.changes else None
