"""From the device or the host to every store that lacks a page."""

from __future__ import annotations

import asyncio
import functools
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.devices.device import Route
from kvflow.stores.link import Link, Operation
from kvflow.stores.passage import Passage
from kvflow.stores.staging import Lease, pieces
from kvflow.stores.store import Keys, Mask, MemoryPages, Numbers, Pages, Store

_REMEMBERED_TOUCHES = 1024
_IN_PLACE_BYTES = 16 << 20
_IN_PLACE_PAGES = 2048

_Rows = NDArray[np.intp]
_Writes = list[tuple[Link, Operation, _Rows]]


@attrs.define
class Save:
    pages: MemoryPages
    ranks: Numbers
    on_host: bool
    pinned: bool
    clears: int
    on_staged: Callable[[], None] | None
    source_readers: int = 1
    failed: bool = False

    def release_source(self) -> None:
        self.source_readers -= 1
        if self.source_readers == 0 and self.on_staged is not None:
            self.on_staged()


class Saves:
    def __init__(self, passage: Passage, links: Sequence[Link]) -> None:
        self.clears = 0
        """A save from before the latest clear is void, unless it is pinned."""
        self._passage, self._links = passage, links
        self._tickets = itertools.count()
        self._running: OrderedDict[int, None] = OrderedDict()
        self._late_touches: deque[tuple[int, Keys, Numbers]] = deque(maxlen=_REMEMBERED_TOUCHES)

    def touch(self, keys: Keys, ranks: Numbers) -> None:
        for link in self._links:
            link.touch(keys, ranks)
        if self._running:
            self._late_touches.append((next(self._tickets), keys.copy(), ranks.copy()))

    async def run(self, save: Save, links: Sequence[Link]) -> Mask:
        ticket = next(self._tickets)
        self._running[ticket] = None
        stored = np.zeros(len(save.pages), np.bool_)
        writes: _Writes = []
        try:
            try:
                await self._hand_over(save, links, stored, writes)
            except (Exception, asyncio.CancelledError):  # But no callback from the collector.
                for link, operation, _ in writes:
                    if operation.pages.permit is not None:
                        link.abandon(operation)
                save.release_source()
                raise
            save.release_source()
            for _, operation, rows in writes:
                stored[rows[await operation.result()]] = True
        finally:
            save.failed = save.pinned and not stored.all()
            del self._running[ticket]
            self._repeat_touches()
        return np.zeros_like(stored) if self._is_void(save) else stored

    async def _hand_over(
        self, save: Save, links: Sequence[Link], stored: Mask, writes: _Writes
    ) -> None:
        """Start the writes. When this returns, only copies to staging still read the source."""
        to_stage: dict[Link, Mask] = {}
        for link in links:
            if (lacking := await self._lacking(link, save, stored)) is None:
                continue
            if not self._start_in_place(link, save, lacking, writes):
                to_stage[link] = lacking
        in_place = list(writes)
        await self._stage(save, to_stage, writes)
        late: dict[Link, Mask] = {}
        for link, operation, rows in in_place:
            await operation.result()
            if operation.abandoned:
                late.setdefault(link, np.zeros_like(stored))[rows] = True
        await self._stage(save, late, writes)

    async def _lacking(self, link: Link, save: Save, stored: Mask) -> Mask | None:
        """The pages to write, if there are any."""
        if not (link.agreement.holds or (save.pinned and link.traits.pins)):
            link.skipped_writes += len(stored)
            return None
        if save.pinned:
            # The write is what pins a page, so even one that is stored goes through it.
            return np.ones_like(stored)
        pages = save.pages
        held = await link.contains(pages.keys, pages.sizes) if self._passage.is_open else None
        if held is None:
            link.skipped_writes += len(pages)
            return None
        if count := np.count_nonzero(held):
            stored |= held
            link.touch(pages.keys[held], save.ranks[held])
        return ~held if count < len(held) else None

    def _start_in_place(self, link: Link, save: Save, lacking: Mask, writes: _Writes) -> bool:
        pages = self._passage.in_place(save.pages, on_host=save.on_host)
        if pages is None or not (self._is_writable(link) and link.works_in_place(link.writes)):
            return False
        if np.bitwise_or.reduce(pages.addresses | pages.sizes) % link.traits.in_place:
            return False
        wanted = lacking.nonzero()[0]
        pages = pages if len(wanted) == len(pages) else pages[wanted]
        for piece in pieces(pages.sizes, _IN_PLACE_BYTES, _IN_PLACE_PAGES):
            write = functools.partial(self._write, link.store, save, wanted[piece])
            writes.append(
                (link, link.start_in_place(link.writes, pages[piece], write), wanted[piece])
            )
        return True

    async def _stage(self, save: Save, lacking: dict[Link, Mask], writes: _Writes) -> None:
        if not lacking:
            return
        route = Route.HOST_TO_HOST if save.on_host else Route.DEVICE_TO_HOST
        wanted = functools.reduce(np.bitwise_or, lacking.values()).nonzero()[0]
        for piece in pieces(save.pages.sizes[wanted]):
            rows = wanted[piece]
            takers = [one for one in lacking if self._is_writable(one) and lacking[one][rows].any()]
            if not takers or self._is_void(save):
                continue
            source = save.pages[rows]
            if (lease := await self._passage.lease(self._passage.writing, source)) is None:
                takers[0].count_error()
                break
            with lease:
                save.source_readers += 1
                staged = functools.partial(self._staged, save, lease, self._links.index(takers[0]))
                spans = source.spans(lease.pages.addresses)
                if not await self._passage.copy(route, spans, lease, staged):
                    takers[0].count_error()
                    break
                for link in filter(self._is_writable, takers):
                    chosen = lacking[link][rows]
                    lacking[link][rows] = False
                    write = functools.partial(self._write, link.store, save, rows[chosen])
                    operation = link.start(link.writes, lease, lease.pages[chosen], write)
                    writes.append((link, operation, rows[chosen]))
        if not self._is_void(save):
            for link, left in lacking.items():
                link.skipped_writes += int(np.count_nonzero(left))

    def _staged(self, save: Save, lease: Lease, store: int, copied: bool) -> None:
        if copied and self._passage.is_open and not save.pinned and not self._is_void(save):
            self._passage.outbox.add(lease, store)
        save.release_source()

    async def _write(self, store: Store, save: Save, rows: _Rows, pages: Pages) -> Mask:
        # Nothing yields between this test and the store's call, whose own `clear` covers the rest.
        if self._is_void(save):
            return np.zeros(len(pages), np.bool_)
        written = await store.write(pages, save.ranks[rows], pinned=save.pinned)
        if save.failed:
            await store.discard(pages.keys)  # Its owner will never unpin it.
        return written

    def _is_void(self, save: Save) -> bool:
        return save.clears != self.clears and not save.pinned

    def _is_writable(self, link: Link) -> bool:
        return self._passage.is_open and link.accepts(link.writes, self._passage.writing.size)

    def _repeat_touches(self) -> None:
        """Apply each touch again, once the saves that were running at the time have ended."""
        oldest = next(iter(self._running), None)
        while self._late_touches and (oldest is None or self._late_touches[0][0] < oldest):
            _, keys, ranks = self._late_touches.popleft()
            for link in self._links:
                link.touch(keys, ranks)
