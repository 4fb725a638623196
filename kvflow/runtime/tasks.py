"""Work that belongs to the manager, so that no caller's cancellation can cut it short."""

from __future__ import annotations

import asyncio
import math
import types
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from kvflow.errors import ManagerClosedError

Result = TypeVar("Result")
Work = Coroutine[Any, Any, object]

UNTOLD = types.SimpleNamespace(_thread_id=None)


def thread_teller(loop: asyncio.AbstractEventLoop) -> Any:
    """Its `_thread_id` is the thread that is running the loop, or None if that must be asked.

    Asking asyncio which loop is running costs a system call.
    """
    return loop if isinstance(loop, asyncio.BaseEventLoop) else UNTOLD


class Signal:
    """Wakes whoever is waiting now. Waiters check their own condition, in a loop."""

    __slots__ = ("awaited",)

    def __init__(self) -> None:
        self.awaited: asyncio.Event | None = None

    def notify(self) -> None:
        if self.awaited is not None:
            self.awaited.set()
            self.awaited = None

    async def wait(self) -> None:
        event = self.awaited = self.awaited or asyncio.Event()
        # A cancel scope passes over a task that is about to wake, which may be so in every turn.
        # anyio's own check would spin in work that is begun by hand and goes on in another task.
        if asyncio.current_task() and anyio.current_effective_deadline() == -math.inf:
            await asyncio.sleep(0)
        await event.wait()


@types.coroutine
def detach() -> Generator[None, None, None]:
    """Work given to `Tasks.run` awaits this before anything that may wait."""
    yield


@types.coroutine
def _rest_of(work: Work) -> Generator[Any, Any, None]:
    yield from work.__await__()


@types.coroutine
def resumed(steps: Generator[Any, Any, Result], awaited: Any) -> Generator[Any, Any, Result]:
    """The rest of a coroutine that was begun by hand, and has yielded `awaited`."""
    while True:
        try:
            sent = yield awaited
        except BaseException as error:
            resume = partial(steps.throw, error)
        else:
            resume = partial(steps.send, sent)
        try:
            awaited = resume()
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


class Tasks:
    """Work is cancelled only when the manager closes, so it needs no `finally` for its own sake.

    It should have none: that also runs when a manager that was never closed is collected.
    """

    def __init__(self, crashed: Callable[[Exception], None]) -> None:
        self._crashed = crashed
        self._starters: set[asyncio.Task[None]] = set()
        self._teller: Any = UNTOLD
        self.stopped = True

    def start(self, group: TaskGroup) -> None:
        self._group, self._loop = group, asyncio.get_running_loop()
        self._teller, self.stopped = thread_teller(self._loop), False

    def later(self, seconds: float, call: Callable[[], None]) -> asyncio.TimerHandle:
        return self._loop.call_later(seconds, call)

    def run(self, work: Work) -> bool:
        """Run `work` at once. If it detaches, a task of the manager's goes on with it.

        Returns whether it has ended. Most transitions wait for nothing, and so cost no task.
        """
        if not (self._teller._thread_id or asyncio._get_running_loop() or self.stopped):
            # Between a Runner's calls.
            asyncio._set_running_loop(self._loop)
            try:
                return self.run(work)
            finally:
                asyncio._set_running_loop(None)
        for _ in work.__await__():
            self._start(work)
            return False
        return True

    def _start(self, work: Work) -> None:
        async def start_from_task() -> None:
            self._start(work)

        if self.stopped:
            work.close()
        elif asyncio.current_task(self._loop) is None:  # Only in a task can anyio find the loop.
            starter = self._loop.create_task(start_from_task())
            self._starters.add(starter)
            starter.add_done_callback(self._starters.discard)
        else:
            self._group.start_soon(self._finish, work)

    def stop(self) -> None:
        self.stopped = True
        self._group.cancel_scope.cancel()

    async def _finish(self, work: Work) -> None:
        try:
            await _rest_of(work)
        except Exception as error:
            self._crashed(error)

    async def call(self, function: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """Await `function()` in a task of the manager's. It goes on if the caller is cancelled."""
        if self.stopped:
            raise ManagerClosedError("the manager is closed; open a new one")
        ended = anyio.Event()
        result = None
        failure: Exception | None = None

        async def work() -> None:
            nonlocal result, failure
            try:
                await detach()
                result = await function()
            except Exception as error:
                failure = error
            except BaseException as error:
                failure = ManagerClosedError("the manager closed before this call could end")
                if self.stopped or not isinstance(error, GeneratorExit):
                    ended.set()
                raise
            ended.set()

        self.run(work())
        await ended.wait()
        if failure is not None:
            raise failure
        return result
