"""What a cache and a batch have in common: one engine step over a list of requests."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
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
        self._shard = shard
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

    def try_reserve(self, requests: Requests, rows: core.Rows, counts: Any) -> Outcome:
        self._gate.check_thread()
        check_running(requests, rows, "reserve for")
        self._clock.tell_books()
        outcome = self._books.reserve(rows, counts)
        if outcome is DONE:
            self._copies.flush()
        return outcome

    async def reserve_slowly(self, requests: Requests, rows: core.Rows, counts: Any) -> None:
        attempt = partial(self.try_reserve, requests, rows, counts)
        await self._admission.get_room(attempt, "this reserve")

    def commit(
        self, rows: core.Rows, tokens: Any, counts: Any, stream: Stream, publish: bool
    ) -> list[int]:
        """Returns the rows whose prompt this completed, for `after_commit`."""
        self._gate.check_thread()
        return self._books.commit(rows, tokens, counts, self._copies.fence(stream), publish)

    def advance(self, rows: core.Rows, counts: Any, stream: Stream) -> list[int]:
        """The same, for tokens that `supply` will give."""
        self._gate.check_thread()
        return self._books.advance(rows, counts, self._copies.fence(stream))

    def after_commit(self, requests: Requests, prompts_done: list[int], publish: bool) -> None:
        if not publish:
            for request in requests:
                request.unshare()
        self._copies.flush()
        for row in prompts_done:
            if not requests[row].ended:
                self._handlers.fire(requests[row], "prompt_committed")

    def supply(self, rows: core.Rows, starts: Any, counts: Any, tokens: Any) -> None:
        self._gate.check_thread()
        self._books.supply(rows, starts, counts, tokens)
        self._copies.flush()
