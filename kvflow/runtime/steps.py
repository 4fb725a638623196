"""What a cache and a batch have in common: one engine step over a list of requests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvflow._native import core
from kvflow._native.core import Outcome
from kvflow.devices.device import Stream
from kvflow.runtime.admission import Admission
from kvflow.runtime.copies import Copies
from kvflow.runtime.gate import Gate
from kvflow.runtime.handlers import Handlers
from kvflow.runtime.progress import Clock
from kvflow.runtime.request import Request
from kvflow.runtime.room import DONE, Room
from kvflow.runtime.shard import Shard

Requests = Sequence[Request]


def check_running(requests: Requests, rows: core.Rows, call: str) -> None:
    if (row := rows.first_not_running()) >= 0:
        raise requests[row].refusal(call if len(requests) == 1 else f"{call} row {row},")


class Steps:
    def __init__(
        self,
        room: Room,
        shard: Shard,
        handlers: Handlers,
        admission: Admission,
        copies: Copies,
        gate: Gate,
        clock: Clock,
    ) -> None:
        self._books, self._handlers, self._admission = room.books, handlers, admission
        self._copies, self._gate, self._clock = copies, gate, clock
        self._shard, self._has_streams = shard, shard.has_streams
        self.checked_stream = shard.checked_stream
        self.stream_changes = 0
        """Tells a batch that a row may have run on another stream."""

    def use_stream(self, request: Request, stream: Stream) -> None:
        if stream is not None and stream is not request.stream:
            request.stream = self.checked_stream(stream)
            self.stream_changes += 1

    def byte_ranges(self, request: Request) -> NDArray[np.uint64]:
        sequence = request.sequence
        return self._shard.byte_ranges(self._books.own_slots(sequence, b"", sequence.committed)[1])

    def reserve(self, requests: Requests, rows: core.Rows, counts: Any) -> Outcome:
        """One attempt."""
        self._gate.check_thread()
        if rows.first_not_running() >= 0:
            check_running(requests, rows, "reserve for")
        self._clock.tell_books()
        outcome = self._books.reserve(rows, counts)
        if outcome is DONE and self._books.has_work:
            self._copies.flush()
        return outcome

    def reserve_one(self, request: Request, count: Any) -> Outcome:
        self._gate.check_thread()
        if not request.sequence.running:
            raise request.refusal("reserve for")
        self._clock.tell_books()
        outcome = self._books.reserve_one(request.sequence, count)
        if outcome is DONE and self._books.has_work:
            self._copies.flush()
        return outcome

    async def reserve_slowly(self, attempt: Callable[[], Outcome]) -> None:
        await self._admission.get_room(attempt, "this reserve")

    def commit_one(self, request: Request, tokens: Any, stream: Stream, publish: bool) -> None:
        self._gate.check_thread()
        if not request.sequence.running:
            raise request.refusal("commit to")
        used = request.stream if stream is None else self.checked_stream(stream)
        fence = self._copies.fence(used) if self._has_streams else 0
        completes = self._books.commit_one(request.sequence, tokens, fence, publish)
        if stream is not None:
            self.use_stream(request, stream)
        if not publish:
            request.unshare()
        if self._books.has_work:
            self._copies.flush()
        if completes:
            self._handlers.complete_prompt(request)

    def commit(
        self, rows: core.Rows, tokens: Any, counts: Any, stream: Stream, publish: bool
    ) -> list[int]:
        """Returns the rows whose prompt this completed, for `after_commit`."""
        self._gate.check_thread()
        fence = self._copies.fence(stream) if self._has_streams else 0
        return self._books.commit(rows, tokens, counts, fence, publish)

    def advance(self, rows: core.Rows, counts: Any, stream: Stream) -> list[int]:
        """The same, for tokens that `supply` will give."""
        self._gate.check_thread()
        return self._books.advance(rows, counts, self._copies.fence(stream))

    def after_commit(self, requests: Requests, prompts_done: list[int], publish: bool) -> None:
        if not publish:
            for request in requests:
                request.unshare()
        if self._books.has_work:
            self._copies.flush()
        for row in prompts_done:
            self._handlers.complete_prompt(requests[row])

    def supply(self, rows: core.Rows, starts: Any, counts: Any, tokens: Any) -> None:
        self._gate.check_thread()
        self._books.supply(rows, starts, counts, tokens)
        self._copies.flush()
