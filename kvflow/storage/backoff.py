"""Keeps callers away from something that fails, for longer each time."""

from __future__ import annotations

import attrs

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 2.0


@attrs.define
class Backoff:
    """Times are in seconds, on any one clock."""

    tolerated: int = 0
    """How many failures in a row bring no pause."""

    _failures: int = attrs.field(default=0, init=False)
    _pause: float = attrs.field(default=0.0, init=False)
    _until: float = attrs.field(default=0.0, init=False)

    @property
    def tripped(self) -> bool:
        return self._failures > self.tolerated

    def paused(self, now: float) -> bool:
        return self.tripped and now < self._until

    def fail(self, now: float) -> None:
        if self.paused(now):
            return
        self._failures += 1
        if self.tripped:
            self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            self._until = now + self._pause

    def succeed(self) -> None:
        self._failures = 0
        self._pause = 0.0
