"""Keeps the prefixes that are in use whole in the shared stores.

A hit in memory asks no store, so a store would see the hottest prefix as its coldest, and nobody
would notice its loss. Reused pages therefore join the write queue again. Like any write, that
first learns the generation and asks what the store lacks, which also counts as a use there.
"""

from __future__ import annotations

import asyncio

from kvflow._native import core
from kvflow.runtime.progress import Progress
from kvflow.runtime.tasks import Tasks

_ROUND_SECONDS = 0.25
_PAGES_PER_ROUND = 2048  # What is left waits for the next, so a store's extra load is bounded.
_LONG_SECONDS = 1.0


class Repair:
    def __init__(self, books: core.Books, tasks: Tasks, progress: Progress, wanted: bool) -> None:
        self._books, self._tasks, self._progress = books, tasks, progress
        self._wanted = wanted
        self._timer: asyncio.TimerHandle | None = None

    def note(self, sequence: core.Sequence, seconds: float = 0.0) -> None:
        """A request starts, or ends after `seconds`: if long, its own pages may be lost too."""
        if self._wanted and self._books.note_use(sequence, seconds > _LONG_SECONDS):
            self._plan_round()

    def hurry(self) -> None:
        """Queue all that is noted, now."""
        if self._timer is not None:
            self.stop()
            self._round(2**62)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _plan_round(self) -> None:
        if self._timer is None and not self._tasks.stopped:
            self._timer = self._tasks.later(_ROUND_SECONDS, self._round)

    def _round(self, pages: int = _PAGES_PER_ROUND) -> None:
        self._timer = None
        if self._books.queue_used_for_stores(pages):
            self._plan_round()
        self._progress.advance()
