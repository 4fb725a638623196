"""The disk and remote tiers as the manager sees them.

Every page passes through staging, so I/O that hangs holds no device or host page.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any

import anyio
import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.devices.device import ArrayView, Device, Memory, Route
from kvflow.errors import DeviceError, InvalidArgumentError, StoreError
from kvflow.log import log
from kvflow.stores.guard import SLOWEST_RATE, Guard, StoreCounters, Transfer
from kvflow.stores.outbox import Outbox
from kvflow.stores.staging import Lease, Staging, pieces, staging_size
from kvflow.stores.store import Keys, Mask, Numbers, Pages, Store
from kvflow.stores.threads import in_own_thread

__all__ = ["SOURCES", "StoreCounters", "Stores"]

SOURCES = {"disk": 2, "remote": 3}
"""What `Stores.load` reports for a page, by the name of the store that it came from."""

_READ_LANES = 6
_REMEMBERED_TOUCHES = 1024
_SECONDS_TO_CLEAR_OR_RESIZE = 300.0

# These views keep staging mapped while hung I/O may use it, even after its device has closed.
_quarantined: dict[Stores, ArrayView] = {}


@attrs.define
class _Save:
    pages: Pages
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


class Stores:
    """Stores, nearest first. `lookup`, `load` and `save` report a fault as a miss.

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
        self._guards = [Guard(store, timeout) for store in stores]
        self._namespace = namespace
        self._largest_page = largest_page
        self._timeout = timeout
        self._memory: Memory | None = None
        self._reading = self._writing = Staging(0, 0, lambda: None)
        self._outbox = Outbox()
        self._open = False
        self._clears = 0
        self._tickets = itertools.count()
        self._saving: dict[int, None] = {}  # the tickets of running saves, oldest first
        self._late_touches: deque[tuple[int, Keys, Numbers]] = deque(maxlen=_REMEMBERED_TOUCHES)

    async def open(self) -> None:
        """Open every store, or none."""
        reading = staging_size(self._largest_page, pages=3)
        writing = staging_size(self._largest_page, pages=2)
        try:
            for guard in self._guards:
                await guard.store.open(self._namespace)
            self._memory = await in_own_thread(
                lambda: self._device.allocate_host(reading + writing),
                undo=lambda memory: memory.close(),
            )
        except BaseException:
            await self.aclose()
            raise
        self._reading = Staging(self._memory.address, reading, self._end_quarantine)
        self._writing = Staging(self._memory.address + reading, writing, self._end_quarantine)
        self._open = True

    async def lookup(self, keys: Keys) -> Mask:
        """Which keys some store has, or is being given. With only a disk, it does not yield."""
        found = np.zeros(len(keys), np.bool_)
        for outgoing in self._outbox.find(keys):
            found[outgoing.rows] = True
        for guard in self._guards:
            rows = np.flatnonzero(~found & guard.not_stuck(keys))
            if len(rows) and self._readable(guard):
                held = await guard.contains(keys[rows])
                if held is not None:
                    found[rows] = held
        return found

    async def load(self, pages: Pages) -> NDArray[np.uint8]:
        """Bring verified pages to device addresses. Gives each one's `SOURCES` value, or 0."""
        sources = await self._load_outgoing(pages)
        for guard in self._guards:
            wanted = (sources == 0) & guard.not_stuck(pages.keys)
            # Asking first costs a round trip, unless the index is in memory.
            if (
                guard.store.name == "disk"
                and (held := await guard.contains(pages.keys)) is not None
            ):
                wanted &= held
            rows = np.flatnonzero(wanted)
            loaded = await self._load_from(guard, pages[rows])
            sources[rows[loaded]] = SOURCES[guard.store.name]
        return sources

    def save(
        self,
        pages: Pages,
        ranks: Numbers,
        *,
        on_host: bool,
        staged: Callable[[], None] | None = None,
        pinned: bool = False,
        only: str | None = None,
    ) -> Coroutine[Any, Any, Mask]:
        """Write pages to every store that lacks them, or to `only`. True where one has the page.

        `staged` is called once, when the source is no longer read. This is no `async def`, so that
        a `clear` also voids a save whose task has not begun.
        """
        route = Route.HOST_TO_HOST if on_host else Route.DEVICE_TO_HOST
        stored = np.zeros(len(pages), np.bool_)
        save = _Save(pages, ranks, route, pinned, self._clears, stored, staged)
        return self._save(save, [each for each in self._guards if only in (None, each.store.name)])

    def touch(self, keys: Keys, ranks: Numbers) -> None:
        """Raise ranks, also of pages that a running save has yet to write."""
        for guard in self._guards:
            guard.store.touch(keys, ranks)
        if self._saving:
            self._late_touches.append((next(self._tickets), keys.copy(), ranks.copy()))

    async def discard(self, keys: Keys) -> None:
        for guard in self._guards:
            await guard.discard(keys)

    async def clear(self) -> None:
        """Clear every store, and void the running saves. Raises StoreError if a store cannot."""
        self._clears += 1
        self._outbox.clear()
        failures: list[StoreError] = []

        async def clear(store: Store) -> None:
            try:
                await _bounded(store.clear(), f"clearing the {store.name} tier")
            except StoreError as error:
                failures.append(error)

        async with anyio.create_task_group() as tasks:
            for guard in self._guards:
                tasks.start_soon(clear, guard.store)
        if failures:
            raise failures[0]

    async def resize(self, size: int) -> None:
        """Change the disk store's quota."""
        for guard in self._guards:
            if resize := getattr(guard.store, "resize", None):
                return await _bounded(resize(size), "resizing the disk tier")
        raise InvalidArgumentError("there is no disk tier to resize; set disk_path and disk_size")

    def counters(self) -> dict[str, StoreCounters]:
        return {guard.store.name: guard.counters() for guard in self._guards}

    async def aclose(self) -> None:
        """Give running writes one timeout to end, and the stores another to close."""
        self._open = False
        self._outbox.clear()
        self._reading.close()
        self._writing.close()
        running = [task for guard in self._guards for task in guard.tasks]
        with anyio.CancelScope(shield=True):
            try:
                if running:
                    await asyncio.wait(running, timeout=self._timeout)
            finally:
                for task in running:
                    task.cancel()
                self._close_staging()
                await self._close_stores()

    async def _close_stores(self) -> None:
        closing = {asyncio.create_task(guard.store.aclose()): guard for guard in self._guards}
        if closing:
            await asyncio.wait(closing, timeout=self._timeout)
        for task, guard in closing.items():
            if task.cancel() or task.exception():
                log.warning("store did not close cleanly", store=guard.store.name)

    def _close_staging(self) -> None:
        memory, self._memory = self._memory, None
        if memory is not None:
            if not (self._reading.idle and self._writing.idle):
                _quarantined[self] = memory.view(0, (memory.size,), (1,), "uint8")
            memory.close()

    def _end_quarantine(self) -> None:
        if self._reading.idle and self._writing.idle:
            _quarantined.pop(self, None)

    def _readable(self, guard: Guard) -> bool:
        return self._open and guard.accepts(guard.reads, self._reading.size)

    def _writable(self, guard: Guard) -> bool:
        return self._open and guard.accepts(guard.writes, self._writing.size)

    async def _lease(self, staging: Staging, pages: Pages) -> Lease | None:
        return await staging.lease(pages, self._timeout + staging.size / SLOWEST_RATE)

    async def _load_outgoing(self, pages: Pages) -> NDArray[np.uint8]:
        sources = np.zeros(len(pages), np.uint8)
        found = self._outbox.find(pages.keys)
        with contextlib.ExitStack() as holding:
            for outgoing in found:
                outgoing.lease.hold()
                holding.enter_context(outgoing.lease)
            for outgoing in found:
                lease, target = outgoing.lease, pages.addresses[outgoing.rows]
                staged = lease.pages[outgoing.staged_rows]
                if await self._copy(Route.HOST_TO_DEVICE, staged, target, lease):
                    sources[outgoing.rows] = SOURCES[outgoing.store]
        return sources

    async def _load_from(self, guard: Guard, pages: Pages) -> Mask:
        loaded = np.zeros(len(pages), np.bool_)

        async def lane(queue: Iterator[slice]) -> None:
            for rows in queue:
                if not self._readable(guard):
                    return
                if (lease := await self._lease(self._reading, pages[rows])) is None:
                    guard.count_error()
                    return
                with lease:
                    if self._readable(guard):
                        loaded[rows] = await self._load_piece(guard, lease, pages[rows])

        plan = list(pieces(pages.sizes))
        queue = iter(plan)
        if len(plan) <= 1:
            await lane(queue)
        else:
            async with anyio.create_task_group() as tasks:
                for _ in plan[:_READ_LANES]:
                    tasks.start_soon(lane, queue)
        return loaded

    async def _load_piece(self, guard: Guard, lease: Lease, pages: Pages) -> Mask:
        loaded = np.zeros(len(pages), np.bool_)
        whole = _start_read(guard, lease)
        if len(pages) > 1 and await whole.wait(self._timeout / 3) is None:
            await self._load_singly(guard, whole, pages, loaded)
        verified = await guard.finish(whole)
        return loaded | await self._deliver(guard, lease, pages, verified & ~loaded)

    async def _load_singly(self, guard: Guard, whole: Transfer, pages: Pages, loaded: Mask) -> None:
        """While a piece is late, read its pages one by one: a page that hangs costs only itself."""
        patience = self._timeout / 3
        stalls = 0
        for row in range(len(pages)):
            if stalls == 2 or whole.task.done() or not self._readable(guard):
                return
            page = pages[row : row + 1]
            if (lease := await self._reading.lease(page, patience)) is None:
                return
            with lease:
                single = _start_read(guard, lease)
                if (verified := await single.wait(patience)) is None:
                    guard.abandon(single)
                    stalls += 1
                else:
                    loaded[row : row + 1] = await self._deliver(guard, lease, page, verified)

    async def _deliver(self, guard: Guard, lease: Lease, pages: Pages, chosen: Mask) -> Mask:
        """Copy the chosen pages from staging to the device, and say which arrived."""
        if not chosen.any():
            return chosen
        route, target = Route.HOST_TO_DEVICE, pages.addresses[chosen]
        if await self._copy(route, lease.pages[chosen], target, lease):
            return chosen
        guard.count_error()
        return np.zeros_like(chosen)

    async def _save(self, save: _Save, guards: list[Guard]) -> Mask:
        ticket = next(self._tickets)
        self._saving[ticket] = None
        try:
            async with anyio.create_task_group() as writers:
                try:
                    await self._stage(save, guards, writers.start_soon)
                finally:
                    save.release_source()
        finally:
            save.over = True
            del self._saving[ticket]
            self._repeat_touches()
        return np.zeros_like(save.stored) if self._is_void(save) else save.stored

    def _is_void(self, save: _Save) -> bool:
        return save.clears != self._clears and not save.pinned

    async def _stage(self, save: _Save, guards: list[Guard], spawn: Callable[..., object]) -> None:
        lacking = {guard: await self._lacking(guard, save) for guard in guards}
        wanted = np.flatnonzero(np.any(list(lacking.values()), axis=0))
        for piece in pieces(save.pages.sizes[wanted]):
            rows = wanted[piece]
            takers = [each for each in guards if self._writable(each) and lacking[each][rows].any()]
            if not takers or self._is_void(save):
                continue
            source = save.pages[rows]
            if (lease := await self._lease(self._writing, source)) is None:
                takers[0].count_error()
                return
            with lease:
                save.source_readers += 1
                target = lease.pages.addresses
                staged = functools.partial(self._staged, save, lease, takers[0].store.name)
                if not await self._copy(save.route, source, target, lease, staged):
                    takers[0].count_error()
                    return
                for guard in filter(self._writable, takers):
                    chosen = lacking[guard][rows]
                    pages = lease.pages[chosen]
                    call = functools.partial(self._write, guard.store, save, pages, rows[chosen])
                    transfer = guard.start(guard.writes, lease, pages, call)
                    spawn(_record_write, guard, transfer, save.stored, rows[chosen])

    def _staged(self, save: _Save, lease: Lease, store: str, copied: bool) -> None:
        if copied and self._open and not save.pinned and not self._is_void(save):
            self._outbox.add(lease, store)
        save.release_source()

    async def _lacking(self, guard: Guard, save: _Save) -> Mask:
        if save.pinned:
            # The write is what pins a page, so even one that is stored goes through it.
            return np.ones(len(save.pages), np.bool_)
        held = await guard.contains(save.pages.keys) if self._open else None
        if held is None:
            return np.zeros(len(save.pages), np.bool_)
        save.stored |= held
        guard.store.touch(save.pages.keys[held], save.ranks[held])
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
            for guard in self._guards:
                guard.store.touch(keys, ranks)

    async def _copy(
        self,
        route: Route,
        source: Pages,
        target: Numbers,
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

        spans = np.stack([source.addresses, target, source.sizes], axis=1)
        lease.hold()
        try:
            started = self._device.copy(route, spans, done)
        except DeviceError as error:
            done(error)
        else:
            if not started:
                done(None)
        return await outcome


def _start_read(guard: Guard, lease: Lease) -> Transfer:
    return guard.start(guard.reads, lease, lease.pages, lambda: guard.store.read(lease.pages))


async def _record_write(
    guard: Guard, transfer: Transfer, stored: Mask, rows: NDArray[np.intp]
) -> None:
    written = await guard.finish(transfer)
    stored[rows[written]] = True


async def _bounded(work: Coroutine[Any, Any, None], action: str) -> None:
    with anyio.move_on_after(_SECONDS_TO_CLEAR_OR_RESIZE):
        return await work
    raise StoreError(f"{action} did not end in {_SECONDS_TO_CLEAR_OR_RESIZE:.0f} s; try again")
