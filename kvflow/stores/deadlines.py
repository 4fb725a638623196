"""Deadlines that measure the other side's silence, and not our own delay.

Time passes here in ticks, and a tick counts the same however late it comes. So a loop that was
blocked for a minute has used up one tick, and has the others in which to take the answer.
"""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

import attrs

T = TypeVar("T")

_TICKS_PER_TIMEOUT = 24


@attrs.define
class _Wait:
    patience: int
    on_expiry: Callable[[], object]
    silent_ticks: int = 0


class Deadlines:
    """The waits of one queue. A wait starts anew whenever one that is ahead of it is answered."""

    def __init__(self, timeout: float) -> None:
        self._tick = timeout / _TICKS_PER_TIMEOUT
        self._numbers = itertools.count()
        self._waits: dict[int, _Wait] = {}
        self._first_answered = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def start(self, seconds: float, on_expiry: Callable[[], object]) -> int:
        """Returns the wait's number."""
        number = next(self._numbers)
        # The tick in progress is partly over, unless this wait starts it.
        ticks = math.ceil(seconds / self._tick - 1e-9) + (self._timer is not None)
        self._waits[number] = _Wait(ticks, on_expiry)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._tick, self._on_tick)
        return number

    def end(self, number: int) -> None:
        self._waits.pop(number, None)
        if not self._waits and self._timer is not None:
            self._timer.cancel()
            self._timer, self._first_answered = None, math.inf

    def progress(self, number: int = -1) -> None:
        """The wait of this number was answered; without one, something ahead of them all."""
        self._first_answered = min(self._first_answered, number)

    async def limit(self, seconds: float, call: Callable[[], Awaitable[T]]) -> T:
        """Await `call` in the caller's own task. Cancels it, and raises TimeoutError, if late."""
        async with asyncio.timeout(None) as timeout:
            number = self.start(seconds, lambda: timeout.reschedule(0))
            try:
                result = await call()
                self.progress(number)
                return result
            finally:
                self.end(number)

    def _on_tick(self) -> None:
        answered, self._first_answered = self._first_answered, math.inf
        self._timer = asyncio.get_running_loop().call_later(self._tick, self._on_tick)
        for number, wait in list(self._waits.items()):
            wait.silent_ticks = 0 if answered < number else wait.silent_ticks + 1
            if wait.silent_ticks >= wait.patience and number in self._waits:
                self.end(number)
                wait.on_expiry()


async def within(seconds: float, call: Callable[[], Awaitable[T]]) -> T:
    """One wait, which is in no queue."""
    return await Deadlines(seconds).limit(seconds, call)
