"""From the stores to the device. Only verified pages are reported."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from kvflow.devices.device import Route
from kvflow.stores.link import Link, Operation
from kvflow.stores.passage import Passage
from kvflow.stores.staging import Lease, pieces
from kvflow.stores.store import Mask, MemoryPages

_LANES = 6


class Loads:
    def __init__(self, passage: Passage, links: Sequence[Link], timeout: float) -> None:
        self._passage, self._links = passage, links
        self._patience = timeout / 3

    def is_readable(self, link: Link) -> bool:
        return self._passage.is_open and link.accepts(link.reads, self._passage.reading.size)

    async def load(self, pages: MemoryPages) -> NDArray[np.uint8]:
        sources = await self._load_outgoing(pages)
        for index, link in enumerate(self._links):
            if not (link.agreement.holds or link.traits.pins):  # Pinned pages outlive a clear.
                continue
            wanted = link.without_stuck(pages.keys, sources == 0)
            # Asking first costs a round trip, unless the index is in memory.
            if link.traits.instant and (held := await link.contains(pages.keys)) is not None:
                wanted &= held
            if len(rows := np.flatnonzero(wanted)):
                sources[rows[await self._load_from(link, pages[rows])]] = 1 + index
        return sources

    async def _load_outgoing(self, pages: MemoryPages) -> NDArray[np.uint8]:
        sources = np.zeros(len(pages), np.uint8)
        found = self._passage.outbox.find(pages.keys)
        with contextlib.ExitStack() as holding:
            for outgoing in found:
                outgoing.lease.hold()
                holding.enter_context(outgoing.lease)
            for outgoing in found:
                if await self._copy(outgoing.lease, outgoing.staged_rows, pages[outgoing.rows]):
                    sources[outgoing.rows] = 1 + outgoing.store
        return sources

    async def _load_from(self, link: Link, pages: MemoryPages) -> Mask:
        loaded = np.zeros(len(pages), np.bool_)

        async def lane(queue: Iterator[slice]) -> None:
            for rows in queue:
                if (verified := await self._load_piece(link, pages[rows])) is None:
                    return
                loaded[rows] = verified

        plan = list(pieces(pages.sizes))
        queue = iter(plan)
        if len(plan) == 1:
            await lane(queue)
        else:
            # Every lane must have ended when this does, since it may be filling pages in place.
            await asyncio.gather(*(lane(queue) for _ in plan[:_LANES]), return_exceptions=True)
        return loaded

    async def _load_piece(self, link: Link, pages: MemoryPages) -> Mask | None:
        """None if the store should not be asked for more."""
        if not self.is_readable(link):
            return None
        if link.works_in_place(link.reads) and (own := self._passage.in_place(pages)) is not None:
            operation = link.start_in_place(link.reads, own, link.store.read)
            try:
                verified = await operation.result()
            finally:
                link.abandon(operation)
            if not operation.abandoned:
                return verified
        if (lease := await self._passage.lease(self._passage.reading, pages)) is None:
            link.count_error()
            return None
        with lease:
            return await self._load_staged(link, lease, pages) if self.is_readable(link) else None

    async def _load_staged(self, link: Link, lease: Lease, pages: MemoryPages) -> Mask:
        loaded = np.zeros(len(pages), np.bool_)
        whole = link.start(link.reads, lease, lease.pages, link.store.read)
        if len(pages) > 1 and await whole.is_late(self._patience):
            await self._load_singly(link, whole, pages, loaded)
        verified = await whole.result()
        return loaded | await self._deliver(link, lease, pages, verified & ~loaded)

    async def _load_singly(
        self, link: Link, whole: Operation, pages: MemoryPages, loaded: Mask
    ) -> None:
        """While a piece is late, read its pages one by one: a page that hangs costs only itself."""
        stalls = 0
        for row in range(len(pages)):
            answered = whole.ended and not whole.abandoned
            if stalls == 2 or answered or not self.is_readable(link):
                return
            page = pages[row : row + 1]
            if (lease := await self._passage.reading.lease(page, self._patience)) is None:
                return
            with lease:
                single = link.start(link.reads, lease, lease.pages, link.store.read, self._patience)
                verified = await single.result()
                stalls += single.abandoned
                loaded[row : row + 1] = await self._deliver(link, lease, page, verified)

    async def _deliver(self, link: Link, lease: Lease, pages: MemoryPages, chosen: Mask) -> Mask:
        """Copy the chosen pages from staging to the device, and say which arrived."""
        if not chosen.any() or await self._copy(lease, chosen, pages[chosen]):
            return chosen
        link.count_error()
        return np.zeros_like(chosen)

    async def _copy(self, lease: Lease, rows: Mask | NDArray[np.intp], target: MemoryPages) -> bool:
        spans = target.spans(lease.pages.addresses[rows])
        swapped = np.ascontiguousarray(spans[:, [1, 0, 2]])
        return await self._passage.copy(Route.HOST_TO_DEVICE, swapped, lease)
