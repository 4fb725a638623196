"""Moves suspended requests off the device, whole, when their room is wanted."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterator

from kvflow._native.core import Outcome
from kvflow.placement import (
    IN_STORE,
    ON_HOST,
    PARKED,
    READY,
    STRANDED,
    TO_HOST,
    TO_STORE,
    Place,
    Placements,
)
from kvflow.runtime.copies import Copies
from kvflow.runtime.offload import Offload, Parcel
from kvflow.runtime.progress import Progress
from kvflow.runtime.request import Request
from kvflow.runtime.room import DONE, HOST, Room
from kvflow.runtime.tasks import Tasks

_RETRY_SECONDS = 0.5
_QUICK_RETRIES = 8  # The stranded requests that one wake-up tries in vain. A timer tries the rest.


class Spill:
    """A suspended request keeps its pages and its promise until a lower tier has all of them. So
    it can always resume at once, or has left the device whole.
    """

    def __init__(
        self,
        room: Room,
        placements: Placements[Request],
        copies: Copies,
        offload: Offload,
        tasks: Tasks,
        progress: Progress,
    ) -> None:
        self._room, self._books, self._placements = room, room.books, placements
        self._copies, self._offload = copies, offload
        self._tasks, self._progress = tasks, progress
        self._parked, self._stranded = placements.at[PARKED], placements.at[STRANDED]
        self.to_host = placements.at[TO_HOST]
        self.leaving: dict[Request, int] = {}
        """Those that are spilling or draining, and the slabs that each will free."""
        self.slabs_coming = 0
        self._failed: set[Request] = set()  # Stranded by a fault: these wait for the timer.
        self._stranded_in: list[int] | None = None
        self._host_spills = 0
        self._retry: asyncio.TimerHandle | None = None
        self._retry_all = False

    def expect(self, request: Request) -> None:
        """Its room will soon be free, so nobody else need move for it."""
        self.leaving[request] = slabs = request.slabs_charged()
        self.slabs_coming += slabs

    def settle(self, request: Request, place: Place) -> None:
        """Move it to `place`, and expect nothing more of it."""
        self.slabs_coming -= self.leaving.pop(request, 0)
        self._placements.move(request, place)

    def recall(self, request: Request, place: Place) -> None:
        """It is resting, and is no longer to be spilled."""
        if request.place is TO_HOST:
            self._books.cancel_spill(request.sequence)
        request.parcel = None
        self._failed.discard(request)
        self.settle(request, place)

    def make_room(self, slabs: int) -> bool:
        """Have this many slabs on their way. Returns whether any is free already."""
        if not self._parked and not self._stranded:
            return False
        goal, started = slabs - self.slabs_coming, []
        for request in self._candidates():
            if goal <= 0:
                break
            charged = request.slabs_charged()
            if self._start(request):
                goal -= charged
                started.append(request)
        return self._flush(started)

    def remove(self, chosen: Callable[[Request], bool]) -> bool:
        """Spill the chosen, whatever room there is. Returns as `make_room` does."""
        resting = [one for one in (*self._stranded, *self._parked) if one not in self._failed]
        return self._flush([one for one in resting if chosen(one) and self._start(one)])

    def _flush(self, started: list[Request]) -> bool:
        self._copies.flush()
        for request in started:
            if request.place is TO_HOST:
                self._finish(request)
        return any(request.place in (READY, ON_HOST) for request in started)

    def _candidates(self) -> Iterator[Request]:
        """The longest suspended first; the stranded only if the host may answer otherwise."""
        if self._stranded and (self._retry_all or self._host_state() != self._stranded_in):
            retries = len(self._stranded) if self._retry_all else _QUICK_RETRIES
            for _ in range(len(self._stranded)):
                if not retries:
                    self._retry_later()
                    break
                request = next(iter(self._stranded))
                if request in self._failed:
                    self._placements.move(request, STRANDED)
                else:
                    yield request
                retries -= request.place is STRANDED
            self._retry_all, self._stranded_in = False, self._host_state()
        elif not self._stranded:
            self._stranded_in = self._host_state()
        while self._parked:
            yield next(iter(self._parked))

    def _start(self, request: Request) -> bool:
        sequence, store = request.sequence, self._offload.spill_store
        if not (sequence.reserved or request.has_encoder_output()):  # It has nothing to lose.
            self._books.vacate(sequence)
            self._placements.move(request, READY)
        elif self._books.start_spill(sequence):
            self._host_spills += 1
            self._placements.move(request, TO_HOST)
            self.expect(request)
        elif store is not None:
            request.parcel = Parcel(store, os.urandom(32), request.tokens_with_pages())
            self._placements.move(request, TO_STORE)
            self.expect(request)
            self._tasks.run(self._to_store(request, request.parcel))
        else:
            self._placements.move(request, STRANDED)
        return request.place is not STRANDED

    def _host_state(self) -> list[int]:
        """Differs after anything that could let the host take a request that it turned away."""
        copied = sum(traffic.bytes + traffic.errors for traffic in self._copies.traffic)
        groups = range(len(self._room.layout.groups))
        in_use = (self._books.usage(HOST, group)[1] for group in groups)
        return [self._room.geometry(HOST).slabs, self._host_spills, copied, *in_use]

    def finish_host_spills(self) -> None:
        """Copies end in about the order of their starts, so this looks only at the oldest."""
        while self.to_host:
            self._finish(request := next(iter(self.to_host)))
            if request.place is TO_HOST:
                return

    def _finish(self, request: Request) -> None:
        outcome = self._books.finish_spill(request.sequence)
        if outcome is DONE:
            self.settle(request, ON_HOST)
        elif outcome is Outcome.NO_ROOM:
            self._fail(request)

    async def _to_store(self, request: Request, parcel: Parcel) -> None:
        saved = await self._offload.save_parcel(request.sequence, parcel)
        if request.parcel is not parcel:  # It resumed or ended meanwhile.
            self._offload.discard(parcel)
            return
        if saved:
            self._books.vacate(request.sequence)
            self.settle(request, IN_STORE)
        else:
            self._fail(request)
        self._progress.advance()

    def _fail(self, request: Request) -> None:
        """Nothing is lost: it is still on the device."""
        request.parcel = None
        self._failed.add(request)
        self.settle(request, STRANDED)
        self._retry_later()

    def _retry_later(self) -> None:
        def retry() -> None:
            self._retry, self._retry_all = None, True
            self._failed.clear()
            self._progress.advance()

        if self._retry is None:
            self._retry = self._tasks.later(_RETRY_SECONDS, retry)
