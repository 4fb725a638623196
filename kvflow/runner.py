"""An event loop in the caller's own thread, for an engine whose step loop is synchronous."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import select
import selectors
import signal
import time
from asyncio import _enter_task, _get_running_loop, _leave_task, _set_running_loop
from collections.abc import Awaitable, Callable, Generator
from threading import get_ident, main_thread
from types import FrameType
from typing import Any, Self, TypeVar

from kvflow.errors import InvalidArgumentError, InvalidStateError
from kvflow.runtime.tasks import resumed

Result = TypeVar("Result")

_TURNS_PER_POLL = 64  # A task that never waits must not keep the engine from its next step.
_MEANWHILE_SECONDS = 0.001
_CTRL_C, _RAISE_AT_ONCE = signal.SIGINT, signal.default_int_handler


class Runner:
    """Use it in `with`. `run(awaitable)` gives the result, and `run.poll()` lets the rest go on.

    A call runs at once, as part of one task that lives as long as the runner. Only if it must wait
    does the loop turn. While it waits, `meanwhile` is called about every millisecond.
    """

    def __init__(self, meanwhile: Callable[[], object] | None = None) -> None:
        if meanwhile is not None and not callable(meanwhile):
            raise InvalidArgumentError("meanwhile must be a function of no arguments")
        self._meanwhile = meanwhile
        self._entered = contextlib.AsyncExitStack()
        self._thread: int | None = None
        self._opened = self._waiting = self._interrupted = False

    def __enter__(self) -> Self:
        if self._opened or _get_running_loop() is not None:
            raise InvalidStateError(
                "a Runner opens once, and in synchronous code; in a coroutine, await kvflow's calls"
            )
        self._opened, self._thread = True, get_ident()
        selector, self._readable = selectors.EpollSelector(), select.poll()
        self._readable.register(selector, select.POLLIN)
        self._closer = asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector))
        self._loop: Any = self._closer.get_loop()
        self._context = contextvars.copy_context()
        self._work: Awaitable[Any] | None = None
        self._outcome: asyncio.Future[Any] = self._loop.create_future()
        self._wake: asyncio.Future[None] = self._loop.create_future()
        self._task = self._loop.create_task(self._serve(), context=self._context)
        self._turn()
        if self._thread == main_thread().ident and signal.getsignal(_CTRL_C) is _RAISE_AT_ONCE:
            signal.signal(_CTRL_C, self._on_ctrl_c)
        return self

    def __exit__(self, *error: Any) -> bool | None:
        """Leaves what was entered, last first, and cancels the tasks that remain."""
        interrupted, self._interrupted = self._interrupted, False
        try:
            swallowed = self(self._entered.__aexit__(*error))
        finally:
            self._thread = None
            self._closer.close()
            if signal.getsignal(_CTRL_C) == self._on_ctrl_c:
                signal.signal(_CTRL_C, _RAISE_AT_ONCE)
        if interrupted:
            raise KeyboardInterrupt
        return swallowed

    def _on_ctrl_c(self, number: int, frame: FrameType | None) -> None:
        """The first is put off if it comes in the middle of kvflow's work."""
        while frame is not None and not frame.f_globals.get("__name__", "").startswith("kvflow."):
            frame = frame.f_back
        if frame is None or self._interrupted:
            self._interrupted = False
            raise KeyboardInterrupt
        self._interrupted = True
        if self._waiting:
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _raise_if_interrupted(self) -> None:
        if self._interrupted:
            self._interrupted = False
            raise KeyboardInterrupt

    def enter(self, manager: contextlib.AbstractAsyncContextManager[Result]) -> Result:
        """`async with`, until the runner closes."""
        if not isinstance(manager, contextlib.AbstractAsyncContextManager):
            raise InvalidArgumentError("enter takes what `async with` does, such as a manager")
        return self(self._entered.enter_async_context(manager))

    def __call__(self, awaitable: Awaitable[Result]) -> Result:
        if get_ident() != self._thread or self._waiting or self._interrupted or _get_running_loop():
            getattr(awaitable, "close", int)()  # Or Python warns that it was never awaited.
            raise self._refusal()
        try:
            steps: Generator[Any, Any, Result] = awaitable.__await__()
        except AttributeError:
            raise InvalidArgumentError(
                f"a {type(awaitable).__name__} cannot be awaited; a plain method needs no run()"
            ) from None
        loop, task = self._loop, self._task
        _set_running_loop(loop)
        _enter_task(loop, task)
        loop._thread_id = self._thread
        try:
            awaited = self._context.run(steps.send, None)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            loop._thread_id = None
            _leave_task(loop, task)
            _set_running_loop(None)
        return self._finish(resumed(steps, awaited))

    def poll(self) -> None:
        """Take what has completed, and start what follows from it. It never blocks."""
        if get_ident() != self._thread or self._interrupted or _get_running_loop():
            raise self._refusal()
        # The loop has no public way to say whether a turn, which costs ten times this, is needed.
        ready, timers = self._loop._ready, self._loop._scheduled
        if ready or self._readable.poll(0) or (timers and timers[0].when() <= time.monotonic()):
            for _ in range(_TURNS_PER_POLL):
                self._turn()
                if not ready:
                    break

    def _refusal(self) -> BaseException:
        if self._thread is None:
            return InvalidStateError("the Runner is not open; use it in `with`")
        if get_ident() != self._thread or _get_running_loop():
            return InvalidStateError(
                "a Runner serves the synchronous code of the thread that opened it; in a "
                "coroutine, await the call"
            )
        if self._interrupted:
            self._interrupted = False
            return KeyboardInterrupt()
        return InvalidStateError(
            "a call is waiting; in `meanwhile`, use only plain methods and poll"
        )

    def _turn(self) -> None:
        self._loop.stop()
        self._loop.run_forever()

    def _finish(self, work: Awaitable[Result]) -> Result:
        loop = self._loop
        self._work, self._outcome = work, loop.create_future()
        outcome = self._outcome
        if not self._wake.done():
            self._wake.set_result(None)
        self._waiting = True
        try:
            self._wait(self._meanwhile)
        except BaseException:  # Such as Ctrl-C. The call is cancelled, and so gives back its pages.
            if not outcome.done():
                self._task.cancel()
                self._wait(None)
                self._task.uncancel()
            outcome.exception()
            raise
        finally:
            self._waiting = False
        return outcome.result()  # type: ignore[no-any-return]

    def _wait(self, meanwhile: Callable[[], object] | None) -> None:
        loop, outcome = self._loop, self._outcome
        if meanwhile is None:
            while not outcome.done():
                self._raise_if_interrupted()
                loop.run_forever()
            return
        self.poll()
        while not outcome.done():
            meanwhile()
            self.poll()
            if not outcome.done():
                timer = loop.call_later(_MEANWHILE_SECONDS, loop.stop)
                loop.run_forever()
                timer.cancel()

    async def _serve(self) -> None:
        """The task in whose name every call runs."""
        while self._thread is not None:
            try:
                await self._wake
            except asyncio.CancelledError:
                if self._work is not None:  # It is meant for the call, so is raised again there.
                    self._task.uncancel()
                    self._task.cancel()
            self._wake = self._loop.create_future()
            if (work := self._work) is not None:
                self._work = None
                try:
                    self._outcome.set_result(await work)
                except BaseException as error:
                    self._outcome.set_exception(error)
                self._loop.stop()
