"""Reruns a coroutine, cancelling it at each of its awaits in turn."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

import anyio
import attrs

from kvflow.config import Config
from kvflow.errors import InvalidArgumentError, KVFlowError
from kvflow.testing.checked import CheckedManager, checked_manager
from kvflow.testing.device import ControlledDevice, Operation, checked_kinds
from kvflow.testing.generations import Submission, by_handler
from kvflow.testing.virtual_time import StallError

WAYS = ("task", "task_twice", "timeout", "scope")
_MAX_AWAITS = 1000

Handler = Callable[[Any], Awaitable[object]]
SetUp = Callable[[], AbstractAsyncContextManager[Any]]


class SwallowedCancellationError(KVFlowError, AssertionError):
    """The code was cancelled, and returned as if it had not been."""


class _Run:
    """One run, cancelled as its wait number `target` begins or, if `late`, just as it ends.

    A `target` of 0 is never reached, so that run is not cancelled.
    """

    def __init__(self, way: str, target: int, late: bool) -> None:
        self.way, self.target, self.late = way, target, late
        self.waits = 0
        self.place = ""
        self.delivered = False
        self.propagated = False

    async def main(self, handler: Handler, argument: object) -> None:
        submitted: list[Submission] = []
        by_handler.set(submitted)
        try:
            await self._cancellable(handler, argument)
        finally:
            for one in submitted if self.delivered else ():
                one.outlived_handler = one.generation.status != "finished"

    async def _cancellable(self, handler: Handler, argument: object) -> None:
        task = asyncio.current_task()
        assert task is not None
        if self.way == "scope":
            with anyio.CancelScope() as scope:
                await self._drive(handler(argument), scope.cancel)
        elif self.way == "timeout":
            try:
                async with asyncio.timeout(None) as timeout:
                    await self._drive(handler(argument), lambda: timeout.reschedule(0))
            except TimeoutError:
                if not self.propagated:
                    raise
        else:
            await self._drive(handler(argument), task.cancel)

    @types.coroutine
    def _drive(
        self, work: Awaitable[object], cancel: Callable[[], object]
    ) -> Generator[Any, Any, None]:
        steps = work.__await__()
        resume: Callable[[], Any] = steps.__next__
        while True:
            try:
                awaited = resume()
            except StopIteration:
                return
            except asyncio.CancelledError:
                self.propagated = bool(self.place)
                raise
            self.waits += 1
            if self.waits == self.target:
                self.place = _innermost_user_line(work)
                if self.late and awaited is not None:
                    awaited.add_done_callback(lambda _: cancel())  # It runs before the task wakes.
                else:
                    cancel()
            elif self.way == "task_twice" and self.place and self.waits == self.target + 1:
                cancel()
            try:
                resume = partial(steps.send, (yield awaited))
            except BaseException as error:
                self.delivered |= bool(self.place) and isinstance(error, asyncio.CancelledError)
                resume = partial(steps.throw, error)

    def __str__(self) -> str:
        if not self.place:
            return "in a run that was not cancelled"
        moment = "ended" if self.late else "began"
        if not self.delivered:
            return (
                f"in a run that no cancellation reached; one by {self.way} was tried as wait "
                f"{self.target} {moment}, at {self.place}"
            )
        return f"cancelled by {self.way} as wait {self.target} {moment}, at {self.place}"


def _innermost_user_line(work: Any) -> str:
    line = "an await"
    while (frame := getattr(work, "cr_frame", None)) is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("kvflow", "anyio", "asyncio", "contextlib"):
            line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        work = work.cr_await
    return line


@contextlib.asynccontextmanager
async def _waiting_manager(config: Config) -> AsyncIterator[CheckedManager]:
    """As on a GPU, every copy and forward pass ends later than the call that began it."""
    if config.device in ("cpu", "auto"):
        config = attrs.evolve(config, device=ControlledDevice())
        config.device.on_start = Operation.complete
    async with checked_manager(config) as manager:
        yield manager


async def _run_once(run: _Run, handler: Handler, set_up: SetUp, timeout: float) -> None:
    async with set_up() as argument:
        task = asyncio.create_task(run.main(handler, argument))
        try:
            if not (await asyncio.wait([task], timeout=timeout))[0]:
                raise StallError(f"the handler did not end within {timeout:g} s")
        finally:
            task.cancel()
        if not (task.cancelled() and run.propagated):
            task.result()
        if run.delivered and not run.propagated:
            raise SwallowedCancellationError(
                "the handler returned although it was cancelled; raise CancelledError again"
            )


async def cancel_at_each_await(
    handler: Handler,
    set_up: Config | SetUp,
    *,
    ways: Sequence[str] = WAYS,
    timeout: float = 10.0,
) -> int:
    """Run `handler(manager)` again and again, cancelled at each wait in turn. Returns the waits.

    Each run has a fresh `checked_manager`: of a `Config`, or from `set_up()`, an async context
    manager whose value goes to the handler. Each wait is cancelled as it begins and as it ends, in
    each of the `ways`, after one run that is not cancelled. An error's note says which run it was.
    """
    if isinstance(set_up, Config):
        set_up = partial(_waiting_manager, set_up)
    ways = checked_kinds((ways,) if isinstance(ways, str) else tuple(ways), WAYS)

    async def attempt(run: _Run) -> _Run:
        try:
            await _run_once(run, handler, set_up, timeout)
        except Exception as error:
            error.add_note(str(run))
            raise
        return run

    # First with no cancellation, so that none is blamed for what goes wrong anyway.
    undisturbed = await attempt(_Run(ways[0], 0, late=False))
    for target in range(1, _MAX_AWAITS + 2) if undisturbed.waits <= _MAX_AWAITS else ():
        reached = False
        for way, late in itertools.product(ways, (False, True)):
            if not (await attempt(_Run(way, target, late))).place:
                break
            reached = True
        if not reached:
            return target - 1
    raise InvalidArgumentError(f"the handler waits over {_MAX_AWAITS} times; give it less to do")
