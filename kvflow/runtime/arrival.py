"""A request's way onto the device: its look-up, its turn in line, and its loads."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from kvflow.errors import PageLostError
from kvflow.placement import (
    IN_LINE,
    LOADING,
    LOOKING_UP,
    NEW,
    ON_DEVICE,
    PARKED,
    READY,
    RESTING,
    Placements,
)
from kvflow.runtime.admission import Admission
from kvflow.runtime.copies import Copies
from kvflow.runtime.offload import Offload
from kvflow.runtime.progress import Clock, Progress
from kvflow.runtime.request import FILL, HAND_OFF, Request
from kvflow.runtime.room import Room
from kvflow.runtime.tasks import Tasks, detach
from kvflow.runtime.totals import Totals

_REMATCHES = 3  # After this many failed loads a request goes on with no hit.


class Superseded(Exception):
    """The request ended while a handler waited. The handler holds nothing, so it just stops."""


def check_live(request: Request) -> None:
    if request.ended:
        raise Superseded


def _lost(request: Request) -> PageLostError:
    return PageLostError(
        f"a page of {request.id} could not be brought to the device; compute it again"
    )


def _credited(hit: tuple[int, ...], earlier: tuple[int, ...]) -> tuple[int, ...]:
    """What an earlier attempt brought to the device still came from where that one found it."""
    tokens, brought = list(hit), max(0, hit[0] - earlier[0])
    tokens += [0] * (len(earlier) - len(hit))
    for tier, before in enumerate(earlier[1:], 1):
        moved = min(brought, before)
        tokens[0], tokens[tier], brought = tokens[0] - moved, tokens[tier] + moved, brought - moved
    return tuple(tokens)


class Arrivals:
    def __init__(
        self,
        room: Room,
        placements: Placements[Request],
        admission: Admission,
        copies: Copies,
        offload: Offload,
        totals: Totals,
        tasks: Tasks,
        clock: Clock,
        progress: Progress,
    ) -> None:
        self._books, self._placements, self._admission = room.books, placements, admission
        self._copies, self._offload, self._totals = copies, offload, totals
        self._tasks, self._clock, self._progress = tasks, clock, progress
        self._has_stores = bool(offload.traits)
        self.on_loss: Callable[[Request, str, PageLostError], None]
        """Ends a request that no handler is running for."""

    def look_up(self, request: Request) -> bool:
        """Start its one look-up, if it needs any. Returns whether there is none left to await."""
        if request.place is NEW and self._has_stores:
            self._placements.move(request, LOOKING_UP)
            self._tasks.run(self._look_up(request))
        return request.place is not LOOKING_UP

    async def _look_up(self, request: Request) -> None:
        """It moves no bytes, so the request may end under it."""
        if request.reuse_limit is not None:
            request.memory_hit = await self._offload.look_up(request.sequence, request.reuse_limit)
        elif request.origin in (HAND_OFF, FILL):
            fresh = not request.stale
            fresh &= await self._offload.learn_generation()
            # A fill is still to be written, and only a parcel of this generation can be loaded.
            if fresh or request.origin is HAND_OFF:
                request.sequence.publishing, request.stale = not request.unshared, False
        if request.place is LOOKING_UP:
            self._placements.move(request, READY)
            request.notify()
            self._progress.advance()  # Whoever called try_resume is watching for this.

    async def await_look_up(self, request: Request) -> None:
        if not self.look_up(request):
            await self._until(request, lambda: request.place is not LOOKING_UP)

    def try_admit(self, request: Request) -> bool:
        """Whether it has its room, without passing anyone in line."""
        admission = self._admission
        return request.sequence.on_device or (
            self.look_up(request) and admission.line.head is None and admission.try_admit(request)
        )

    def lift(self, request: Request) -> bool:
        """Start to bring one that stays suspended from the host to the device, if there is room."""
        if admitted := self._admission.try_admit(request):
            self._tasks.run(self._park_on_arrival(request))
        return admitted

    async def _park_on_arrival(self, request: Request) -> None:
        await self._await_copies(request)
        if request.pending or request.place is not LOADING:  # It has resumed or ended meanwhile.
            return
        if self._books.damaged(request.sequence):
            self.on_loss(request, "fail", _lost(request))
            return
        self._books.arrive(request.sequence, request.origin is not FILL)
        self._placements.move(request, PARKED)
        self._progress.advance()

    async def _await_copies(self, request: Request) -> None:
        if self._books.waiting(request.sequence):
            await detach()
            while ticket := self._books.waiting(request.sequence):
                await self._copies.end_of(ticket).wait()

    def match_again(self, request: Request, limit: int) -> None:
        """Give the hit back and take its place at the front of the line, in one step."""
        if request.reuse_limit is None:
            self._totals.count_hit(request, -1)
        self._admission.withdraw(request, READY)
        self.drop_parcel(request)
        self._books.restart(request.sequence)
        request.reuse_limit = limit
        self._admission.enter(request, first=True)
        self._progress.advance()  # Another may be ahead of it, and want that room.

    def store_of(self, request: Request) -> str | None:
        """The name of the store that keeps its pages for it, if one does."""
        parcel = request.parcel
        return (
            self._offload.traits[parcel.store].name if parcel and parcel.keys is not None else None
        )

    def drop_parcel(self, request: Request) -> None:
        if request.parcel is not None:
            self._offload.discard(request.parcel)
            request.parcel = None

    async def bring_in(self, request: Request) -> None:
        """Await admission, and then the transfers that bring its pages to the device."""
        admission = self._admission
        if request.place in RESTING:
            admission.withdraw(request, ON_DEVICE)
            return
        if self._has_stores and not self.look_up(request):
            admission.expect(request)
            await self.await_look_up(request)
        if request.place is not LOADING and request.place is not IN_LINE:
            if request.ended:
                raise Superseded
            admission.enter(request)
        if (
            request.reuse_limit is not None
            and request.place is LOADING
            and not (request.memory_hit or request.reused)
            and (hit := self._books.arrive_at_once(request.sequence))
        ):
            request.reused = hit
        else:
            await self._await_pages(request)
        if not request.admitted:
            self._totals.count_admission(request)
        if request.reuse_limit is not None:
            self._totals.count_hit(request)
            if self._has_stores:
                self._offload.repair.note(request.sequence)
        request.reuse_limit, request.admitted, request.memory_hit = None, True, 0
        self._placements.move(request, ON_DEVICE)

    async def _await_pages(self, request: Request) -> None:
        books, sequence, failures = self._books, request.sequence, 0
        while True:
            if request.place is IN_LINE:
                await self._await_turn(request)
            if books.waiting(sequence):
                await self._await_copies(request)
            check_live(request)
            if sequence.committed < request.memory_hit and await self._find_evicted_hit(request):
                continue
            if await self._load(request) and not books.damaged(sequence):
                break
            if request.reuse_limit is None:
                raise _lost(request)
            failures += 1
            self.match_again(request, request.reuse_limit if failures < _REMATCHES else 0)
        books.arrive(sequence, request.origin is not FILL)

    async def _until(self, request: Request, condition: Callable[[], bool]) -> None:
        await detach()
        while not condition():
            await request.changed()

    async def _await_turn(self, request: Request) -> None:
        counted, started = request.counted, self._clock.now()
        self._totals.waits += counted
        await self._until(request, lambda: request.place is not IN_LINE)
        self._totals.wait_seconds += (self._clock.now() - started) * counted

    async def _find_evicted_hit(self, request: Request) -> bool:
        """Memory lost part of the hit while it queued. Returns whether the stores have more."""
        sequence, limit = request.sequence, request.reuse_limit or 0
        await self._offload.look_up(sequence, limit)
        check_live(request)
        request.memory_hit = 0
        if more := self._books.probe(sequence, limit) > sequence.committed:
            self.match_again(request, limit)
        return more

    async def _load(self, request: Request) -> bool:
        """Fill the pages that only a store has. Returns whether all of them came."""
        sequence, offload = request.sequence, self._offload
        if request.parcel is not None:
            loaded = await offload.load_parcel(sequence, request.parcel)
            check_live(request)
            self.drop_parcel(request)
            return loaded
        if request.reuse_limit is None:
            return True
        device, host, stored = sequence.reused
        hit: tuple[int, ...] = device, host
        loaded = True
        if sequence.needs_loads:
            sources = await offload.load_hit(sequence)
            check_live(request)
            # A block's pages may come from several stores, so its tokens are shared out.
            ends = np.bincount(sources, minlength=1 + len(offload.traits))[1:].cumsum()
            hit += tuple(np.diff(ends * stored // len(sources), prepend=0).tolist())
            if not (loaded := bool(sources.all())):
                self._books.keep_loaded(sequence, sources != 0)
        request.reused = _credited(hit, request.reused) if request.reused else hit
        return loaded
