"""Blocking calls, run off the event loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def in_own_thread(call: Callable[[], T], *, undo: Callable[[T], object] | None = None) -> T:
    """Run `call` where no hung work can delay it. It runs even if the caller is cancelled.

    `undo` is given a result that the caller is no longer there to receive.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    # Not an executor: those refuse work at exit, which is when some engines close their stores.
    threading.Thread(target=run, name="kvflow-store").start()

    def abandon(ended: Future[T]) -> None:
        if undo is not None and ended.exception() is None:
            undo(ended.result())

    waiter = asyncio.wrap_future(future)
    try:
        return await asyncio.shield(waiter)
    except asyncio.CancelledError:
        waiter.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
        future.add_done_callback(abandon)
        raise
