"""Bounded host memory through which pages pass between a store and their real place."""

from __future__ import annotations

import asyncio
import bisect
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator

import attrs
import numpy as np

from kvflow.stores.deadlines import Deadlines
from kvflow.stores.store import ALIGNMENT, Mask, MemoryPages, Numbers, Pages

_PIECE_BYTES = 8 << 20  # Each piece costs the event loop about as much, whatever its size.
_PIECE_PAGES = 256
_PIECES = 8

_kept_for_good: list[object] = []


def padded(sizes: Numbers) -> Numbers:
    """The room that pages of these sizes take in staging."""
    return (sizes + np.uint64(ALIGNMENT - 1)) & ~np.uint64(ALIGNMENT - 1)


def _padded_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def staging_size(largest_page: int, *, pages: int) -> int:
    """Room for several pieces, and for `pages` of the largest page."""
    largest = _padded_size(max(largest_page, 1))
    return max(_PIECES * min(_PIECE_BYTES, _PIECE_PAGES * largest), pages * largest)


def pieces(
    sizes: Numbers, most_bytes: int = _PIECE_BYTES, most_pages: int = _PIECE_PAGES
) -> Iterator[slice]:
    """Cut rows into runs that move together. A large page is a piece by itself."""
    if 0 < len(sizes) <= most_pages and len(sizes) * _padded_size(int(sizes.max())) <= most_bytes:
        yield slice(None)
        return
    ends = np.cumsum(padded(sizes))
    start = 0
    while start < len(sizes):
        limit = (ends[start - 1] if start else np.uint64(0)) + np.uint64(most_bytes)
        fitting = int(np.searchsorted(ends, limit, side="right"))
        stop = min(max(fitting, start + 1), start + most_pages)
        yield slice(start, stop)
        start = stop


async def keeping(memory: object, call: Awaitable[Mask]) -> Mask:
    """Await a store's read or write outside staging. If that is cancelled, its I/O may go on."""
    try:
        return await call
    except asyncio.CancelledError:
        _kept_for_good.append(memory)
        raise


@attrs.define(eq=False)
class Lease:
    """Staging for some pages. It is given back when its last holder lets go."""

    pages: Pages
    """The pages, at their addresses in staging."""

    size: int
    _give_back: Callable[[], None]
    _holders: int = 1

    @property
    def held(self) -> bool:
        return self._holders > 0

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if self._holders == 0:
            self._give_back()

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class Staging:
    """Leases ranges of one stretch of memory, first come, first served."""

    def __init__(
        self, address: int, size: int, timeout: float, on_idle: Callable[[], None]
    ) -> None:
        self.size = size
        self._address = address
        self._on_idle = on_idle
        self._leased: list[tuple[int, int]] = []
        self._line: OrderedDict[asyncio.Event, None] = OrderedDict()
        self._deadlines = Deadlines(timeout)
        self._closed = False

    @property
    def idle(self) -> bool:
        return not self._leased

    async def lease(self, pages: MemoryPages, patience: float) -> Lease | None:
        """None if there is no room, and none comes back for `patience` seconds."""
        room = padded(pages.sizes)
        size = int(room.sum())
        if self._closed or size > self.size:
            return None
        if self._line or (start := self._find_gap(size)) is None:
            try:
                start = await self._deadlines.limit(patience, lambda: self._wait_for_gap(size))
            except TimeoutError:
                start = None
            if start is None:
                return None
        extent = (start, start + size)
        bisect.insort(self._leased, extent)
        addresses = np.cumsum(room) - room + np.uint64(self._address + start)
        staged = Pages(pages.keys, addresses, pages.sizes)
        return Lease(staged, size, lambda: self._give_back(extent))

    def close(self) -> None:
        """Lease nothing more."""
        self._closed = True
        for turn in self._line:
            turn.set()

    async def _wait_for_gap(self, size: int) -> int | None:
        turn = asyncio.Event()
        self._line[turn] = None
        try:
            while not self._closed:
                if self._first() is turn and (start := self._find_gap(size)) is not None:
                    return start
                turn.clear()
                await turn.wait()
            return None
        finally:
            was_first = self._first() is turn
            del self._line[turn]
            if was_first:
                self._wake_first()

    def _first(self) -> asyncio.Event | None:
        return next(iter(self._line), None)

    def _find_gap(self, size: int) -> int | None:
        start = 0
        for first, end in self._leased:
            if first - start >= size:
                return start
            start = end
        return start if self.size - start >= size else None

    def _give_back(self, extent: tuple[int, int]) -> None:
        self._leased.remove(extent)
        if self._line:
            self._deadlines.progress()
        self._wake_first()
        if self.idle:
            self._on_idle()

    def _wake_first(self) -> None:
        if (turn := self._first()) is not None:
            turn.set()
