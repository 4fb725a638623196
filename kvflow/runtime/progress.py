"""Time, and the news that something has changed."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from kvflow._native import core
from kvflow.log import CALLBACK_ERRORS, log
from kvflow.runtime.tasks import Signal


class Clock:
    """The event loop's time. The books know only what they were last told of it."""

    def __init__(self, books: core.Books) -> None:
        self._books = books
        self.now: Callable[[], float] = time.monotonic
        self.tell_books: Callable[[], float] = books.read_clock
        """Returns the time too."""

    def start(self) -> None:
        loop = asyncio.get_running_loop()
        # The stock loop's clock can be read with no Python call.
        if getattr(loop.time, "__func__", None) is not asyncio.BaseEventLoop.time:
            self.now, self.tell_books = loop.time, self._tell_books
        self._books.epoch = self.now()
        self.wall_epoch = time.time()
        """The Unix time at which the books' time began."""

    def _tell_books(self) -> float:
        now = self.now()
        self._books.now = now - self._books.epoch
        return now


class Progress:
    def __init__(self) -> None:
        self.watchers: list[Callable[[], None]] = []
        """The users' functions."""
        self.followers: list[Callable[[], object]] = []
        """The manager's own parts that may now be able to go on."""
        self.changed = Signal()
        """It wakes every waiter, so a request waits on its own signal or its own transfer."""

    def call_watchers(self) -> None:
        for watcher in self.watchers.copy():
            try:
                watcher()
            except CALLBACK_ERRORS:
                log.exception("a watcher failed")

    def advance(self) -> None:
        """Something has ended or been given back: let everyone who waits look again."""
        if self.watchers:  # First, so that an engine's thread can let go of pages before reuse.
            self.call_watchers()
        for follower in self.followers:
            follower()
        if self.changed.awaited:
            self.changed.notify()
