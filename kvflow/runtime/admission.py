"""Who gets the device next."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable

import attrs

from kvflow._native.core import Outcome
from kvflow.errors import OutOfPagesError, OverloadedError
from kvflow.placement import (
    IN_LINE,
    LOADING,
    LOOKING_UP,
    RESIDENT,
    RESTING,
    Place,
    Placements,
)
from kvflow.runtime.copies import Copies
from kvflow.runtime.gate import Gate
from kvflow.runtime.line import Line
from kvflow.runtime.offload import Offload
from kvflow.runtime.progress import Clock, Progress
from kvflow.runtime.request import Request
from kvflow.runtime.room import DONE, Room
from kvflow.runtime.spill import Spill
from kvflow.runtime.tenants import Tenants, Turns
from kvflow.sizes import format_size

_FEW = 16
_SECONDS_PER_TRY = 1e-4


@attrs.frozen
class WaitReason:
    """Why a request is not running yet."""

    cause: str
    """`queue`, `memory`, `quota`, `copies` or `lookup`; the scheduler adds causes of its own."""
    pool: str | None = None
    pages_needed: dict[str, int] = attrs.Factory(dict)
    """By group, what admission would promise it."""
    pages_free: dict[str, int] = attrs.Factory(dict)
    behind: str | None = None
    """The id of the request at the head of the line."""
    position: int = 0

    def __str__(self) -> str:
        text = f"waiting for {self.cause}"
        if self.behind is not None:
            text += f", at position {self.position} behind {self.behind!r}"
        for group, pages in self.pages_needed.items():
            text += f"; {self.pool} pages of {group}: {pages} needed, {self.pages_free[group]} free"
        return text


class Admission:
    """Requests are admitted in order, those that have run before ahead of new ones."""

    def __init__(
        self,
        room: Room,
        placements: Placements[Request],
        spill: Spill,
        copies: Copies,
        offload: Offload,
        gate: Gate,
        clock: Clock,
        progress: Progress,
    ) -> None:
        self._room, self._books, self._placements = room, room.books, placements
        self._spill, self._copies, self._offload = spill, copies, offload
        self._gate, self._clock, self._progress = gate, clock, progress
        self.line: Line[Request] | Turns[Request] = Line()
        self.tenants = Tenants(room)
        self.max_waiting = room.config.max_waiting
        self._tickets = itertools.count(1)
        self.newcomers: set[Request] = set()  # Those that max_waiting bounds.
        self._short: dict[Request, int] = {}  # The free slabs that each was last found to need.
        self._pumping = False
        self._crowd = self._crowd_lacks = 0  # Those in `get_room`, and the slabs that they lack.
        progress.followers.append(self.pump)

    def check_not_full(self, tenant: int) -> None:
        if len(self.newcomers) >= (limit := self.max_waiting):
            if tenant:
                self.take_turns()
            if isinstance(self.line, Turns) and self.line.has_share(
                tenant, len(self.newcomers), limit
            ):
                return
            raise OverloadedError(
                f"{limit:,} requests are waiting already; retry later, or raise Config.max_waiting"
            )

    def take_turns(self) -> None:
        """A tenant is being named."""
        if isinstance(self.line, Line):
            self.line = Turns(self.line, self.tenants, lambda request: request)
            self._placements.on_move = self.tenants.recount

    def shortfall(self, request: Request) -> int:
        """The slabs that it lacks, if its last attempt was refused for room."""
        return self._short.get(request, 0) - self._room.free_slabs()

    def expect(self, request: Request) -> None:
        """It waits, in line or for the look-up that comes before."""
        if not request.admitted:
            self.newcomers.add(request)

    def enter(self, request: Request, *, first: bool = False) -> None:
        may_run = not request.tenant or self.tenants.may_run(request)
        if may_run and not self.line.ranks and self.place(request) is DONE:
            if self._books.has_work:
                self._copies.flush()
            return
        self.expect(request)
        self._placements.move(request, IN_LINE)
        self.line.add(request, (not request.admitted, next(self._tickets) * (-1 if first else 1)))
        if request is self.line.head:
            self.pump()

    def withdraw(self, request: Request, place: Place) -> None:
        """Move it to `place`, out of whatever it waited for."""
        if request.place in RESTING:
            self._spill.recall(request, place)
            return
        if self.newcomers or self._short or self.line.ranks:
            self.newcomers.discard(request)
            self._short.pop(request, None)
            self.line.discard(request)
        self._placements.move(request, place)

    def place(self, request: Request) -> Outcome:
        """One attempt to give it its promise and its pages."""
        books, sequence = self._books, request.sequence
        self._clock.tell_books()
        if request.reuse_limit is not None:
            outcome = books.admit(sequence, request.promise(), request.reuse_limit)
        elif sequence.on_host:
            outcome = books.admit_from_host(sequence, request.promise())
        else:
            outcome = books.admit_blank(sequence, request.promise())
        if outcome is DONE:
            self.withdraw(request, LOADING)
            if self.tenants.named:
                self.tenants.admit(request)
        return outcome

    def pump(self) -> None:
        """Admit for as long as the first in line fits. Called whenever room may have appeared."""
        if self._pumping or not (self.line.ranks or self._spill.to_host):
            return
        self._pumping = True
        try:
            self._spill.finish_host_spills()
            while (request := self.line.head) is not None and self.try_admit(request):
                request.notify()
        finally:
            self._pumping = False

    def try_admit(self, request: Request) -> bool:
        if request.tenant and not self.tenants.may_run(request):
            self._short.pop(request, None)
            return False
        while self._gate.refusal is None and not self._awaits_spills(request):
            outcome = self.place(request)
            if outcome is DONE:
                self._copies.flush()
                return True
            if outcome is Outcome.NO_ROOM:
                self._short[request] = self._room.free_slabs() + self._books.shortfall
            else:
                self._short.pop(request, None)
            if not self._make_room(outcome):
                break
        return False

    def _awaits_spills(self, request: Request) -> bool:
        """An attempt costs as much as its hit is long, so not each of many spills earns one."""
        if len(self._spill.leaving) < 2 or request not in self._short:
            return False
        return 0 < self._short[request] - self._room.free_slabs() <= self._spill.slabs_coming

    def _make_room(self, outcome: Outcome) -> bool:
        """Start what would cure `outcome`. Returns whether to try again at once."""
        if outcome is Outcome.NO_ROOM:
            return self._spill.make_room(self._books.shortfall + self._crowd_lacks)
        if self._copies.flush():
            return True
        self._offload.held_up()
        return False

    async def get_room(self, attempt: Callable[[], Outcome], what: str) -> None:
        """Repeat `attempt` until it is done. It waits for copies, never for another request."""
        while (outcome := attempt()) is not DONE:
            slabs = self._books.shortfall if outcome is Outcome.NO_ROOM else 0
            again = self._make_room(outcome)
            self._gate.check_open()  # A copy that it started may have ended every request.
            if again:
                continue
            if outcome is Outcome.NO_ROOM and not self._spill.leaving:
                missing = slabs * self._room.capacity.geometry.slab_bytes
                raise OutOfPagesError(
                    f"{what} needs {format_size(missing)} more than is promised or spare; "
                    "ask for less, or release or suspend another request"
                )
            await self._await_change(slabs)
            self._gate.check_open()
        self._copies.flush()

    async def _await_change(self, slabs: int) -> None:
        """Every change wakes all who wait for room, so a crowd lets several pass between tries."""
        self._crowd += 1
        self._crowd_lacks += slabs
        try:
            await self._progress.changed.wait()
            if self._crowd > _FEW:
                await asyncio.sleep(self._crowd * _SECONDS_PER_TRY)
        finally:
            self._crowd -= 1
            self._crowd_lacks -= slabs

    def why_waiting(self, request: Request) -> WaitReason | None:
        if request.place in (LOADING, LOOKING_UP):
            return WaitReason("copies" if request.place is LOADING else "lookup")
        if request.ended or request.place in RESIDENT:
            return None
        needed, free = self._room.by_group(request.promise()), self._room.free_pages()
        if not self.tenants.may_run(request):
            return WaitReason("quota", "device", needed, free)
        if (head := self.line.head) is not None and head is not request:
            return WaitReason("queue", "device", needed, free, head.id, self.line.ahead_of(request))
        return WaitReason("memory" if request in self._short else "copies", "device", needed, free)
