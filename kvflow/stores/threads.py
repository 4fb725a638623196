"""Blocking calls, run off the event loop.

The threads are daemons, and nothing joins them: I/O that hangs must not keep the program alive.
"""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_Job = tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]]


class Workers:
    """Up to `most` threads, which start as they are needed and take calls in order."""

    def __init__(self, name: str, most: int) -> None:
        self.unfinished = 0
        self._name, self._most = name, most
        self._started = 0
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()

    def run(self, call: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """A call whose future is cancelled before its turn is not made."""
        future = asyncio.get_running_loop().create_future()
        if self.unfinished >= self._started < self._most:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
            self._started += 1
        self.unfinished += 1
        self._jobs.put((future, call, arguments))
        return future

    def close(self) -> None:
        """The threads end after the calls made so far."""
        for _ in range(self._started):
            self._jobs.put(None)
        self._started = 0

    def _work(self) -> None:
        while self._take(self._jobs.get()):
            pass

    def _take(self, job: _Job | None) -> bool:
        if job is None:
            return False
        future, call, arguments = job
        result: Any = None
        error: Exception | None = None
        try:
            result = None if future.cancelled() else call(*arguments)
        except BaseException as raised:
            error = _harmless(raised)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            future.get_loop().call_soon_threadsafe(self._deliver, future, result, error)
        return True

    def _deliver(self, future: asyncio.Future[Any], result: Any, error: Exception | None) -> None:
        self.unfinished -= 1
        if not future.done():
            future.set_result(result) if error is None else future.set_exception(error)


def _harmless(error: BaseException) -> Exception:
    """As they are, some would cancel the caller, never reach it, or end the event loop."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration | CancelledError):
        return error
    return RuntimeError(f"{type(error).__name__} was raised")


def _start_thread(call: Callable[[], T]) -> Future[T]:
    """Run `call` where no hung work can delay it. It cannot be cancelled."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(_harmless(error))

    threading.Thread(target=run, name="kvflow-store", daemon=True).start()
    return future


async def in_own_thread(call: Callable[[], T], *, undo: Callable[[T], object] | None = None) -> T:
    """`undo` is given a result that the caller is no longer there to receive."""

    def abandon(ended: Future[T]) -> None:
        if undo is not None and ended.exception() is None:
            undo(ended.result())

    future = _start_thread(call)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        future.add_done_callback(abandon)
        raise


class Opening(Generic[T]):
    """Something that is being opened on a thread, and is closed again if nobody waits for it."""

    def __init__(self, open: Callable[[], T], close: Callable[[T], object]) -> None:
        self._opened = _start_thread(open)
        self._close = close
        self._closed: Future[object] | None = None

    async def result(self) -> T:
        try:
            return await asyncio.wrap_future(self._opened)
        except asyncio.CancelledError:
            self._start_closing()
            raise

    async def aclose(self) -> None:
        """Returns when it is closed, or has failed to open."""
        await asyncio.wrap_future(self._start_closing())

    def _start_closing(self) -> Future[object]:
        if self._closed is None:
            opened = self._opened
            self._closed = _start_thread(lambda: opened.exception() or self._close(opened.result()))
        return self._closed
