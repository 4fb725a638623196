"""An event loop whose clock jumps to the next timer, so that waiting costs nothing."""

from __future__ import annotations

import asyncio
import selectors
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from kvflow.errors import KVFlowError

Result = TypeVar("Result")

_TURNS_PER_INSTANT = 20_000
_THREAD_SECONDS = 2.0


class StallError(KVFlowError, AssertionError):
    """There is work left, and it makes no progress."""


class _Clock(selectors.SelectSelector):
    """Stands where the loop would sleep."""

    def __init__(self, after_turn: Callable[[], None] | None) -> None:
        super().__init__()
        self.now = 0.0
        self.after_turn = after_turn
        self.woken = False
        self._turns = 0
        self._threads = set(threading.enumerate())

    def select(self, timeout: float | None = None) -> list[Any]:
        if self.after_turn is not None:
            self.after_turn()
        if timeout == 0:
            self._turns += 1
            if self._turns > _TURNS_PER_INSTANT:
                self._turns = 0
                raise StallError(f"the loop spins: {_TURNS_PER_INSTANT:,} turns, and no task waits")
            return []
        self._turns = 0
        self._join_threads()
        if self.woken:
            self.woken = False
            return super().select(0)
        if timeout is None:
            raise StallError("every task waits, and nothing is left that could wake one")
        self.now += timeout
        return []

    def _join_threads(self) -> None:
        """A thread's work takes no virtual time. One that lives on is left to itself."""
        for thread in threading.enumerate():
            if thread not in self._threads:
                thread.join(_THREAD_SECONDS)
                self._threads.add(thread)


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, clock: _Clock) -> None:
        self._virtual_clock = clock
        super().__init__(clock)

    def time(self) -> float:
        return self._virtual_clock.now

    def call_soon_threadsafe(self, *arguments: Any, **options: Any) -> asyncio.Handle:  # type: ignore[override]
        self._virtual_clock.woken = True
        return super().call_soon_threadsafe(*arguments, **options)


def run_in_virtual_time(
    main: Coroutine[Any, Any, Result], *, after_turn: Callable[[], None] | None = None
) -> Result:
    """`asyncio.run`, with no real waiting. Raises StallError if the tasks deadlock or spin.

    It suits a ControlledDevice and stores in memory: real I/O would outlast every deadline.
    `after_turn` is called after each turn of the loop.
    """
    clock = _Clock(after_turn)
    with asyncio.Runner(loop_factory=lambda: _VirtualLoop(clock)) as runner:
        try:
            return runner.run(main)
        finally:
            clock.after_turn = None
