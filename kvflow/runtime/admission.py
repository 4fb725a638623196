"""Who gets the device next, and which suspended requests leave it to make room."""

from __future__ import annotations

import asyncio
import itertools
import os
from collections import OrderedDict
from typing import TYPE_CHECKING

from kvflow._native.core import Outcome
from kvflow.errors import OverloadedError
from kvflow.runtime.copies import DONE, HOST

if TYPE_CHECKING:
    from kvflow.runtime.request import Request
    from kvflow.runtime.services import Services

_SPILL_RETRY_SECONDS = 0.5


class Admission:
    """A suspended request keeps its pages and its promise ("parked") until the room is wanted and
    a lower tier has taken all of them. So it can always resume, or has left the device whole.
    """

    def __init__(self, services: Services) -> None:
        self._services = services
        self._books = services.books
        self._returning: OrderedDict[Request, None] = OrderedDict()
        self._arriving: OrderedDict[Request, None] = OrderedDict()
        # With the time before which it is not to spill.
        self._parked: OrderedDict[Request, float] = OrderedDict()
        # Parked too, but the host turned them away, and would again while it is in this state.
        self._turned_away: OrderedDict[Request, float] = OrderedDict()
        self._turned_away_in: list[int] | None = None
        self._host_spills = 0
        self._to_host: set[Request] = set()
        self._to_disk: dict[Request, bytes] = {}
        self._retry: asyncio.TimerHandle | None = None
        self._pumping = False
        self.draining: set[Request] = set()

    def __len__(self) -> int:
        return len(self._returning) + len(self._arriving)

    def __contains__(self, request: Request) -> bool:
        return request in self._returning or request in self._arriving

    @property
    def head(self) -> Request | None:
        return next(iter(self._returning or self._arriving), None)

    def ahead_of(self, request: Request) -> int:
        queue = (*self._returning, *self._arriving)
        return queue.index(request) if request in self else len(queue)

    @property
    def full(self) -> bool:
        return len(self._arriving) >= self._services.config.max_waiting

    def check_not_full(self) -> None:
        if self.full:
            limit = self._services.config.max_waiting
            raise OverloadedError(
                f"{limit:,} requests are waiting already; retry later, or raise Config.max_waiting"
            )

    def enter(self, request: Request, *, first: bool = False) -> None:
        """Admit `request` in its turn. Those that have run before go ahead of new ones."""
        if not (self._arriving or self._returning) and request.place() is DONE:
            self._services.tiers.flush()
            return
        queue = self._returning if request.admitted_before else self._arriving
        queue[request] = None
        if first:
            queue.move_to_end(request, last=False)
        if request is self.head:
            self.pump()

    def leave(self, request: Request) -> None:
        """It no longer waits, and is no longer to be spilled."""
        self._returning.pop(request, None)
        self._arriving.pop(request, None)
        self._parked.pop(request, None)
        self._turned_away.pop(request, None)
        self._to_disk.pop(request, None)
        if request in self._to_host:
            self._to_host.remove(request)
            self._books.cancel_spill(request.sequence)

    def park(self, request: Request) -> None:
        self._parked[request] = 0.0

    def pump(self) -> None:
        """Admit for as long as the first in line fits. Called whenever room may have appeared."""
        if self._pumping or not (self._arriving or self._returning or self._to_host):
            return
        self._pumping = True
        try:
            if self._to_host:
                self._finish_host_spills()
            while (request := self.head) is not None and self.try_admit(request):
                self.leave(request)
                request.signal.notify()
        finally:
            self._pumping = False

    def try_admit(self, request: Request) -> bool:
        while not request.ended:
            outcome = request.place()
            if outcome is DONE:
                self._services.tiers.flush()
                return True
            request.shortfall = self._books.shortfall if outcome is Outcome.NO_ROOM else 0
            if not self.make_room(outcome):
                break
        return False

    def make_room(self, outcome: Outcome) -> bool:
        """Start what would cure `outcome`. Returns whether to try again at once."""
        services = self._services
        if outcome is Outcome.NO_ROOM:
            return self._spill(self._books.shortfall)
        if services.tiers.flush():
            return True
        if services.archive:
            services.archive.held_up()
        return False

    @property
    def room_is_coming(self) -> bool:
        return bool(self.draining or self._to_host or self._to_disk)

    def _spill(self, slabs: int) -> bool:
        if not self._parked and not self._turned_away:
            return False
        for request in (*self.draining, *self._to_host, *self._to_disk):
            slabs -= request.slabs_charged()
        freed = slabs > 0 and self._start_spills(slabs)
        self._services.tiers.flush()
        return self._finish_host_spills() or freed

    def _start_spills(self, slabs: int) -> bool:
        """Move the longest parked out of `slabs`. Returns whether any has left already."""
        archive, now, host = (
            self._services.archive,
            self._services.tiers.clock(),
            self._host_state(),
        )
        again = () if host == self._turned_away_in else self._turned_away.items()
        self._turned_away_in = host
        freed, leaving, staying = False, [], []
        for request, not_before in itertools.chain(again, self._parked.items()):
            if now < not_before:
                self._retry_later()
                continue
            empty = not request.sequence.reserved  # It has nothing to lose.
            if not empty and self._books.start_spill(request.sequence):
                self._host_spills += 1
                self._to_host.add(request)
            elif not empty and archive and "disk" in archive.names:
                self._to_disk[request] = secret = os.urandom(32)
                self._services.tasks.run(self._spill_to_disk(request, secret))
            elif not empty:
                staying.append(request)
                continue
            leaving.append(request)
            slabs -= request.slabs_charged()
            if empty:
                self._books.vacate(request.sequence)
                freed = True
            if slabs <= 0:
                break
        for request in (*leaving, *staying):
            self._parked.pop(request, None)
        for request in leaving:
            self._turned_away.pop(request, None)
        self._turned_away.update(dict.fromkeys(staying, 0.0))
        return freed

    def _host_state(self) -> list[int]:
        """Differs after anything that could let the host take a request that it turned away."""
        tiers = self._services.tiers
        copied = sum(traffic.bytes + traffic.errors for traffic in tiers.traffic)
        in_use = (self._books.usage(HOST, group)[1] for group in range(len(tiers.layout.groups)))
        return [tiers.host_geometry.slabs, self._host_spills, copied, *in_use]

    def _finish_host_spills(self) -> bool:
        freed = False
        for request in sorted(self._to_host, key=lambda one: one.number):
            outcome = self._books.finish_spill(request.sequence)
            if outcome is not Outcome.BUSY:
                self._to_host.remove(request)
            if outcome is Outcome.NO_ROOM:
                self._spill_failed(request)
            freed |= outcome is DONE
        return freed

    async def _spill_to_disk(self, request: Request, secret: bytes) -> None:
        archive = self._services.archive
        assert archive is not None
        keys = await archive.save_own(request.sequence, secret, request.capacity_tokens, "disk")
        if self._to_disk.get(request) is not secret:  # It resumed or ended meanwhile.
            if keys is not None:
                archive.discard(keys)
            return
        del self._to_disk[request]
        if keys is None:
            self._spill_failed(request)
        else:
            request.left_for_disk(secret, keys)
        self._services.advance()

    def _spill_failed(self, request: Request) -> None:
        """Nothing is lost: it is still on the device."""
        self._parked[request] = self._services.tiers.clock() + _SPILL_RETRY_SECONDS
        self._retry_later()

    def _retry_later(self) -> None:
        def retry() -> None:
            self._retry = None
            self._services.advance()

        if self._retry is None:
            self._retry = asyncio.get_running_loop().call_later(_SPILL_RETRY_SECONDS, retry)
