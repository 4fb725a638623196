"""Starts the transfers that the books order on the device, and tells the books of every end."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import attrs

from kvflow.devices.device import Route, Stream
from kvflow.errors import DeviceError
from kvflow.log import log
from kvflow.runtime.gate import Gate
from kvflow.runtime.progress import Clock, Progress
from kvflow.runtime.room import Room
from kvflow.runtime.shard import Shard
from kvflow.runtime.tasks import Signal

_ROUTES = list(Route)


@attrs.define
class Traffic:
    """The copies of one route."""

    route: str
    bytes: int = 0
    seconds: float = 0.0
    errors: int = 0


_Copy = tuple[int, Traffic, int, float]  # Its ticket, its route, its bytes and when it began.


class Copies:
    def __init__(
        self, room: Room, shard: Shard, gate: Gate, clock: Clock, progress: Progress
    ) -> None:
        self._books, self._shard, self._gate = room.books, shard, gate
        self._clock, self._progress = clock, progress
        self.has_streams = shard.has_streams
        self._ends: dict[int, Signal] = defaultdict(Signal)
        self.traffic = [Traffic(route.name.lower()) for route in Route]
        self._zeroing = Traffic("zeros")
        self.on_work: list[Callable[[], None]] = []
        """The parts that take the books' other work: writes for the stores, and events."""
        progress.followers.append(self.flush)

    def flush(self) -> bool:
        """Start what the books have queued. Returns whether any of it has ended already."""
        books = self._books
        if not books.has_work:
            return False
        ended = False
        while books.has_work and (orders := books.take_orders()):
            for ticket, number, moves, size, zeros in orders:
                route, traffic = _ROUTES[number], self._zeroing if zeros else self.traffic[number]
                copy = ticket, traffic, size, self._clock.now()
                try:
                    if self._shard.copy(route, moves, partial(self._copied, copy)):
                        continue
                    self._account(copy, None)
                except DeviceError as error:
                    self._account(copy, error)
                ended = True
        for listener in self.on_work:
            listener()
        return ended

    def _account(self, copy: _Copy, error: DeviceError | None) -> None:
        ticket, traffic, size, started = copy
        traffic.seconds += self._clock.tell_books() - started
        if error is None:
            traffic.bytes += size
        else:
            traffic.errors += 1
            log.warning("copy failed", route=traffic.route, bytes=size, error=str(error))
        self.finish(ticket, error is None)
        if error and self._books.cannot_zero:
            self._gate.fail(error)

    def _copied(self, copy: _Copy, error: DeviceError | None) -> None:
        self._account(copy, error)
        self._progress.advance()

    def fence(self, stream: Stream) -> int:
        """A ticket that ends with the work now on `stream`, or 0 if there is none.

        Without it no page could safely be used again, so a failure here is the manager's end.
        """

        def passed(error: DeviceError | None) -> None:
            if error is not None:
                self._gate.fail(error)
            self.finish(ticket)
            self._progress.advance()

        try:
            if not self._shard.fence(stream, passed):
                return 0
        except DeviceError as error:
            self._gate.fail(error)
            raise
        ticket = self._books.open_fence()
        return ticket

    def finish(self, ticket: int, succeeded: bool = True) -> None:
        """End a transfer of any kind: let go of its pages, and wake those who wait for it."""
        self._books.finish(ticket, succeeded)
        if ticket in self._ends:
            self._ends.pop(ticket).notify()
        if failure := self._shard.failure:  # A sticky error is no mere miss.
            self._gate.fail(failure)

    def end_of(self, ticket: int) -> Signal:
        return self._ends[ticket]
