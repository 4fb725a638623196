"""Keeps callers away from something that fails, for longer each time."""

from __future__ import annotations

from collections.abc import Iterator

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 2.0
_TOLERATED_FAILURES = 2


def pauses() -> Iterator[float]:
    """The seconds to wait before each new try, without end."""
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(2 * pause, _LONGEST_PAUSE)


class Backoff:
    """Pauses after several failures in a row. Times are in seconds, on any one clock."""

    def __init__(self) -> None:
        self._failures = 0
        self._pauses = pauses()
        self._until = 0.0

    @property
    def tripped(self) -> bool:
        return self._failures > _TOLERATED_FAILURES

    def paused(self, now: float) -> bool:
        return self.tripped and now < self._until

    def fail(self, now: float) -> None:
        if not self.paused(now):
            self._failures += 1
            self._until = now + (next(self._pauses) if self.tripped else 0.0)

    def succeed(self) -> None:
        self._failures = 0
        self._pauses = pauses()
