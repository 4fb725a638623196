"""The stores as the manager sees them.

Every page passes through staging, so I/O that hangs holds no device or host page.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any

import anyio
import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.devices.device import ArrayView, Device, Memory, Route, Spans
from kvflow.errors import DeviceError, InvalidArgumentError, KVFlowError, StoreError
from kvflow.stores.deadlines import within
from kvflow.stores.link import SLOWEST_RATE, Link, Operation, StoreCounters
from kvflow.stores.outbox import Outbox
from kvflow.stores.staging import Lease, Staging, pieces, staging_size
from kvflow.stores.store import Keys, Mask, MemoryPages, Numbers, Pages, Store
from kvflow.stores.threads import in_own_thread

__all__ = ["StoreChain", "StoreCounters"]

_READ_LANES = 6
_REMEMBERED_TOUCHES = 1024

# These views keep staging mapped while hung I/O may use it, even after its device has closed.
_quarantined: dict[StoreChain, ArrayView] = {}


@attrs.define
class _Save:
    pages: MemoryPages
    ranks: Numbers
    route: Route
    pinned: bool
    clears: int
    stored: Mask
    on_staged: Callable[[], None] | None
    source_readers: int = 1
    over: bool = False

    def release_source(self) -> None:
        self.source_readers -= 1
        if self.source_readers == 0 and self.on_staged is not None:
            self.on_staged()


class StoreChain:
    """Stores, nearest first. Only `open`, `clear` and `resize` raise: elsewhere a fault is a miss.

    `timeout` bounds, in seconds, how long a store may make no progress.
    """

    def __init__(
        self,
        device: Device,
        stores: Sequence[Store],
        *,
        namespace: bytes,
        largest_page: int,
        timeout: float,
    ) -> None:
        self._device = device
        self._links = [Link(store, timeout) for store in stores]
        self.traits = [link.traits for link in self._links]
        self._namespace = namespace
        self._largest_page = largest_page
        self._timeout = timeout
        self._upkeep_seconds = max(4 * timeout, 5.0)  # To open, clear or resize: a disk must sync.
        self._memory: Memory | None = None
        self._reading = self._writing = Staging(0, 0, timeout, lambda: None)
        self._outbox = Outbox()
        self._open = False
        self._clears = 0
        self._tickets = itertools.count()
        self._saving: OrderedDict[int, None] = OrderedDict()  # The running saves' tickets.
        self._late_touches: deque[tuple[int, Keys, Numbers]] = deque(maxlen=_REMEMBERED_TOUCHES)

    async def open(self) -> None:
        """Open every store, or none."""
        reading = staging_size(self._largest_page, pages=3)
        writing = staging_size(self._largest_page, pages=2)
        allocating = self._upkeep_seconds + (reading + writing) / SLOWEST_RATE

        async def allocate() -> None:
            self._memory = await in_own_thread(
                lambda: self._device.allocate_host(reading + writing),
                undo=lambda memory: memory.close(),
            )

        try:
            for link in self._links:
                work = functools.partial(link.store.open, self._namespace)
                seconds = self._upkeep_seconds + link.traits.seconds_to_open
                await _bounded(work, f"opening the {link.traits.name} tier", seconds)
            await _bounded(allocate, "allocating the stores' staging", allocating)
        except asyncio.CancelledError:
            await _to_the_end(self._close(self._upkeep_seconds))  # An open may still be running.
            raise
        except Exception:
            await self.aclose()
            raise
        assert self._memory is not None
        start, on_idle = self._memory.address, self._end_quarantine
        self._reading = Staging(start, reading, self._timeout, on_idle)
        self._writing = Staging(start + reading, writing, self._timeout, on_idle)
        self._open = True

    async def switch(self, namespace: bytes) -> None:
        """Later calls go to this namespace, and running ones to either. It does not yield."""
        self._namespace = namespace
        for link in self._links:
            link.switch(namespace)

    async def lookup(self, keys: Keys) -> Mask:
        """Which keys some store has, or is being given. Instant stores do not yield."""
        found = np.zeros(len(keys), np.bool_)
        for outgoing in self._outbox.find(keys):
            found[outgoing.rows] = True
        for link in self._links:
            rows = np.flatnonzero(~found & link.not_stuck(keys))
            if len(rows) and self._readable(link):
                held = await link.contains(keys[rows])
                if held is not None:
                    found[rows] = held
        return found

    async def load(self, pages: MemoryPages) -> NDArray[np.uint8]:
        """Bring verified pages to the device. Gives for each 1 + its store's index, or 0."""
        sources = await self._load_outgoing(pages)
        for index, link in enumerate(self._links):
            wanted = (sources == 0) & link.not_stuck(pages.keys)
            # Asking first costs a round trip, unless the index is in memory.
            if link.traits.instant and (held := await link.contains(pages.keys)) is not None:
                wanted &= held
            rows = np.flatnonzero(wanted)
            loaded = await self._load_from(link, pages[rows])
            sources[rows[loaded]] = 1 + index
        return sources

    def save(
        self,
        pages: MemoryPages,
        ranks: Numbers,
        *,
        on_host: bool,
        staged: Callable[[], None] | None = None,
        pinned: bool = False,
        only: int | None = None,
    ) -> Coroutine[Any, Any, Mask]:
        """Write pages to every store that lacks them, or to the one whose index is `only`.

        True where one has the page. `staged` is called once, when the source is no longer read.
        This is no `async def`, so that a `clear` also voids a save whose task has not begun.
        """
        route = Route.HOST_TO_HOST if on_host else Route.DEVICE_TO_HOST
        stored = np.zeros(len(pages), np.bool_)
        save = _Save(pages, ranks, route, pinned, self._clears, stored, staged)
        links = [link for at, link in enumerate(self._links) if only in (None, at)]
        return self._save(save, links)

    def touch(self, keys: Keys, ranks: Numbers) -> None:
        """Raise ranks, also of pages that a running save has yet to write."""
        for link in self._links:
            link.touch(keys, ranks)
        if self._saving:
            self._late_touches.append((next(self._tickets), keys.copy(), ranks.copy()))

    async def discard(self, keys: Keys) -> None:
        for link in self._links:
            await link.discard(keys)

    async def claim(self, key: Keys, index: int) -> bool:
        """Remove one page from one store. True for exactly one caller among all processes."""
        return self._open and await self._links[index].claim(key.reshape(1, -1))

    async def agree(self, generation: int) -> tuple[int, bool]:
        """Have every store record `generation`, unless it has a higher one.

        Returns the highest generation, and whether every store answered. Each answer was asked
        for after this call began. Only a shared store, or a record to write, makes it yield.
        """
        if not self._open:
            return generation, False
        asked = [link.agree_soon(generation) for link in self._links if link.traits.shared]
        answers = [await link.agree(generation) for link in self._links if not link.traits.shared]
        answers += [await asyncio.shield(answer) for answer in asked]
        return max([generation, *filter(None, answers)]), None not in answers

    async def clear(self) -> None:
        """Clear every store, and void the running saves.

        Raises StoreError if a store cannot, once the others have.
        """
        self._clears += 1
        self._outbox.clear()
        clearing = [
            _bounded(
                link.store.clear,
                f"clearing the {link.traits.name} tier",
                self._upkeep_seconds + link.traits.seconds_to_clear,
            )
            for link in self._links
        ]
        for outcome in await asyncio.gather(*clearing, return_exceptions=True):
            if outcome is not None:
                raise outcome

    async def resize(self, index: int, size: int) -> None:
        store: Any = self._links[index].store
        if not store.traits.resizable:
            raise InvalidArgumentError(f"the {store.name} tier cannot be resized from here")
        seconds = self._upkeep_seconds + store.traits.seconds_to_clear
        await _bounded(lambda: store.resize(size), f"resizing the {store.name} tier", seconds)

    def counters(self) -> dict[str, StoreCounters]:
        return {link.traits.name: link.counters() for link in self._links}

    async def aclose(self) -> None:
        """Give running writes one timeout to end, and the stores another to close.

        A cancellation takes effect only after that.
        """
        await _to_the_end(self._close(max(self._timeout, 1.0)))

    async def _close(self, patience: float) -> None:
        self._open = False
        self._outbox.clear()
        self._reading.close()
        self._writing.close()
        if running := [task for link in self._links for task in link.tasks]:
            with contextlib.suppress(TimeoutError):
                await within(self._timeout, lambda: asyncio.wait(running))
            for task in running:
                task.cancel()
        try:
            self._close_staging()
        finally:
            await asyncio.gather(*(link.aclose(patience) for link in self._links))

    def _close_staging(self) -> None:
        memory, self._memory = self._memory, None
        if memory is not None:
            if not (self._reading.idle and self._writing.idle):
                _quarantined[self] = memory.view(0, (memory.size,), (1,), "uint8")
            memory.close()

    def _end_quarantine(self) -> None:
        if self._reading.idle and self._writing.idle:
            _quarantined.pop(self, None)

    def _readable(self, link: Link) -> bool:
        return self._open and link.accepts(link.reads, self._reading.size)

    def _writable(self, link: Link) -> bool:
        return self._open and link.accepts(link.writes, self._writing.size)

    async def _lease(self, staging: Staging, pages: MemoryPages) -> Lease | None:
        return await staging.lease(pages, self._timeout + staging.size / SLOWEST_RATE)

    async def _load_outgoing(self, pages: MemoryPages) -> NDArray[np.uint8]:
        sources = np.zeros(len(pages), np.uint8)
        found = self._outbox.find(pages.keys)
        with contextlib.ExitStack() as holding:
            for outgoing in found:
                outgoing.lease.hold()
                holding.enter_context(outgoing.lease)
            for outgoing in found:
                lease = outgoing.lease
                spans = pages[outgoing.rows].spans(lease.pages.addresses[outgoing.staged_rows])
                if await self._copy(Route.HOST_TO_DEVICE, _swapped(spans), lease):
                    sources[outgoing.rows] = 1 + outgoing.store
        return sources

    async def _load_from(self, link: Link, pages: MemoryPages) -> Mask:
        loaded = np.zeros(len(pages), np.bool_)

        async def lane(queue: Iterator[slice]) -> None:
            for rows in queue:
                if not self._readable(link):
                    return
                if (lease := await self._lease(self._reading, pages[rows])) is None:
                    link.count_error()
                    return
                with lease:
                    if self._readable(link):
                        loaded[rows] = await self._load_piece(link, lease, pages[rows])

        plan = list(pieces(pages.sizes))
        queue = iter(plan)
        if len(plan) <= 1:
            await lane(queue)
        else:
            await asyncio.gather(*(lane(queue) for _ in plan[:_READ_LANES]))
        return loaded

    async def _load_piece(self, link: Link, lease: Lease, pages: MemoryPages) -> Mask:
        loaded = np.zeros(len(pages), np.bool_)
        whole = _start_read(link, lease)
        if len(pages) > 1 and await whole.is_late(self._timeout / 3):
            await self._load_singly(link, whole, pages, loaded)
        verified = await whole.result()
        return loaded | await self._deliver(link, lease, pages, verified & ~loaded)

    async def _load_singly(
        self, link: Link, whole: Operation, pages: MemoryPages, loaded: Mask
    ) -> None:
        """While a piece is late, read its pages one by one: a page that hangs costs only itself."""
        patience = self._timeout / 3
        stalls = 0
        for row in range(len(pages)):
            answered = whole.outcome.done() and not whole.abandoned
            if stalls == 2 or answered or not self._readable(link):
                return
            page = pages[row : row + 1]
            if (lease := await self._reading.lease(page, patience)) is None:
                return
            with lease:
                single = _start_read(link, lease, patience)
                verified = await single.result()
                stalls += single.abandoned
                loaded[row : row + 1] = await self._deliver(link, lease, page, verified)

    async def _deliver(self, link: Link, lease: Lease, pages: MemoryPages, chosen: Mask) -> Mask:
        """Copy the chosen pages from staging to the device, and say which arrived."""
        if not chosen.any():
            return chosen
        spans = _swapped(pages[chosen].spans(lease.pages.addresses[chosen]))
        if await self._copy(Route.HOST_TO_DEVICE, spans, lease):
            return chosen
        link.count_error()
        return np.zeros_like(chosen)

    async def _save(self, save: _Save, links: list[Link]) -> Mask:
        ticket = next(self._tickets)
        self._saving[ticket] = None
        try:
            try:
                writes = await self._stage(save, links)
            except (Exception, asyncio.CancelledError):  # But no callback from the collector.
                save.release_source()
                raise
            save.release_source()
            for operation, rows in writes:
                save.stored[rows[await operation.result()]] = True
        finally:
            save.over = True
            del self._saving[ticket]
            self._repeat_touches()
        return np.zeros_like(save.stored) if self._is_void(save) else save.stored

    def _is_void(self, save: _Save) -> bool:
        return save.clears != self._clears and not save.pinned

    async def _stage(
        self, save: _Save, links: list[Link]
    ) -> list[tuple[Operation, NDArray[np.intp]]]:
        """Start the writes. Returns each, with its rows of the save."""
        writes = []
        lacking = {link: await self._lacking(link, save) for link in links}
        wanted = np.flatnonzero(np.any(list(lacking.values()), axis=0))
        for piece in pieces(save.pages.sizes[wanted]):
            rows = wanted[piece]
            takers = [each for each in links if self._writable(each) and lacking[each][rows].any()]
            if not takers or self._is_void(save):
                continue
            source = save.pages[rows]
            if (lease := await self._lease(self._writing, source)) is None:
                takers[0].count_error()
                break
            with lease:
                save.source_readers += 1
                staged = functools.partial(self._staged, save, lease, self._links.index(takers[0]))
                spans = source.spans(lease.pages.addresses)
                if not await self._copy(save.route, spans, lease, staged):
                    takers[0].count_error()
                    break
                for link in filter(self._writable, takers):
                    chosen = lacking[link][rows]
                    lacking[link][rows] = False
                    pages = lease.pages[chosen]
                    call = functools.partial(self._write, link.store, save, pages, rows[chosen])
                    writes.append((link.start(link.writes, lease, pages, call), rows[chosen]))
        if not self._is_void(save):
            for link, left in lacking.items():
                link.skipped_writes += int(left.sum())
        return writes

    def _staged(self, save: _Save, lease: Lease, store: int, copied: bool) -> None:
        if copied and self._open and not save.pinned and not self._is_void(save):
            self._outbox.add(lease, store)
        save.release_source()

    async def _lacking(self, link: Link, save: _Save) -> Mask:
        if save.pinned:
            # The write is what pins a page, so even one that is stored goes through it.
            return np.ones(len(save.pages), np.bool_)
        held = await link.contains(save.pages.keys) if self._open else None
        if held is None:
            link.skipped_writes += len(save.pages)
            return np.zeros(len(save.pages), np.bool_)
        save.stored |= held
        link.touch(save.pages.keys[held], save.ranks[held])
        return ~held

    async def _write(self, store: Store, save: _Save, pages: Pages, rows: NDArray[np.intp]) -> Mask:
        # Nothing yields between this test and the store's call, whose own `clear` covers the rest.
        if self._is_void(save):
            return np.zeros(len(pages), np.bool_)
        written = await store.write(pages, save.ranks[rows], pinned=save.pinned)
        if save.pinned and save.over:  # Its owner was told that it failed, so would never unpin it.
            await store.discard(pages.keys)
        return written

    def _repeat_touches(self) -> None:
        """Apply each touch again, once the saves that were running at the time have ended."""
        oldest = next(iter(self._saving), None)
        while self._late_touches and (oldest is None or self._late_touches[0][0] < oldest):
            _, keys, ranks = self._late_touches.popleft()
            for link in self._links:
                link.touch(keys, ranks)

    async def _copy(
        self,
        route: Route,
        spans: Spans,
        lease: Lease,
        on_end: Callable[[bool], None] | None = None,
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


def _swapped(spans: Spans) -> Spans:
    return np.ascontiguousarray(spans[:, [1, 0, 2]])


def _start_read(link: Link, lease: Lease, patience: float | None = None) -> Operation:
    pages = lease.pages
    return link.start(link.reads, lease, pages, lambda: link.store.read(pages), patience=patience)


async def _bounded(work: Callable[[], Awaitable[None]], action: str, seconds: float) -> None:
    try:
        await within(seconds, work)
    except TimeoutError:
        raise StoreError(
            f"{action} did not end in {seconds:.0f} s. Check its health, or raise io_timeout"
        ) from None
    except KVFlowError:
        raise
    except Exception as error:
        raise StoreError(f"{action} failed with {type(error).__name__}; try again") from error


async def _to_the_end(work: Coroutine[Any, Any, None]) -> None:
    """Await `work`, which has its own deadline, and only then pass on a cancellation."""
    task, cancelled = asyncio.create_task(work), None
    with anyio.CancelScope(shield=True):
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancelled = error
    if cancelled is not None:
        raise cancelled
    task.result()
