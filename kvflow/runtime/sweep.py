"""Frees the pages that a clear has put out of reach, a few milliseconds' worth at a time."""

from __future__ import annotations

import asyncio

from kvflow._native import core
from kvflow.runtime.progress import Progress
from kvflow.runtime.tasks import Signal, Tasks, detach

PAUSE_SECONDS = 0.0005  # Not 0, or one poll of a Runner would take many turns.


class Sweeper:
    """Nobody need wait for it: until a page is swept, it is evicted like any other."""

    pages_per_turn = 8192

    def __init__(self, books: core.Books, tasks: Tasks, progress: Progress) -> None:
        self._books, self._tasks, self._progress = books, tasks, progress
        self._sweeping = False
        self._ended = Signal()

    def start(self) -> None:
        if not self._sweeping and not self._books.sweep(self.pages_per_turn):
            self._sweeping = True
            self._tasks.run(self._sweep())

    async def _sweep(self) -> None:
        await detach()
        while self._sweeping:
            await asyncio.sleep(PAUSE_SECONDS)
            self._sweeping = not self._books.sweep(self.pages_per_turn)
            self._progress.advance()
        self._ended.notify()

    async def finished(self) -> None:
        if self._sweeping:
            await self._tasks.call(self._wait)

    async def _wait(self) -> None:
        while self._sweeping:
            await self._ended.wait()
