"""Carries the end of native work to its `done`, on the event loop, without polling."""

from __future__ import annotations

import asyncio
import itertools
import os
import weakref
from collections.abc import Callable

import anyio

from kvflow._native import copy as native
from kvflow.devices.device import Device, Done
from kvflow.errors import DeviceError

CLOSE_SECONDS = 10.0
"""How long closing a device waits for work in flight."""

# The devices that must not be collected, not even as the interpreter exits: that would unmap
# memory under a running copy, or wait for threads that hang or that a fork has left behind.
_in_use: set[Completions] = set()
native.keep_forever(_in_use)
_open: weakref.WeakSet[Completions] = weakref.WeakSet()
os.register_at_fork(after_in_child=lambda: _in_use.update(_open))


class Completions:
    """The work in flight on `device`. `judge` gives the error, if any, of a worker's status.

    The loop must be running when it is made, but not when work starts.
    """

    def __init__(
        self, device: Device, judge: Callable[[int], DeviceError | None] = lambda _: None
    ) -> None:
        try:
            self.queue = native.Completions()
        except RuntimeError as error:
            raise DeviceError(f"cannot open the device ({error}); raise `ulimit -n`") from None
        self._device = device
        self._judge = judge
        self._tickets = itertools.count()
        self.waiting: dict[int, Done] = {}
        self._idle: anyio.Event | None = None
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self.queue.descriptor, self._deliver)
        _open.add(self)

    def new_ticket(self) -> int:
        return next(self._tickets)

    def expect(self, ticket: int, done: Done) -> None:
        self.waiting[ticket] = done
        _in_use.add(self)

    def withdraw(self, ticket: int) -> None:
        """It was expected, and its work never began."""
        self._finish(ticket, native.ABANDONED)

    async def wait_until_idle(self) -> None:
        """Returns after CLOSE_SECONDS at the latest."""
        with anyio.move_on_after(CLOSE_SECONDS):
            while self.waiting:
                self._idle = self._idle or anyio.Event()
                await self._idle.wait()

    def close(self) -> None:
        """Call every `done` that is left. The workers must have stopped."""
        self._loop.remove_reader(self.queue.descriptor)
        self._deliver()
        for ticket in list(self.waiting):
            self._finish(ticket, native.ABANDONED)
        _open.discard(self)

    def _deliver(self) -> None:
        for ticket, status in self.queue.take():
            self._finish(ticket, status)

    def _finish(self, ticket: int, status: int) -> None:
        done = self.waiting.pop(ticket, None)
        if done is None:  # KeyboardInterrupt came between starting the work and expecting it.
            return
        try:
            done(self._error(status))
        except Exception as error:  # One broken callback must not strand the others.
            self._loop.call_exception_handler(
                {"message": "a kvflow completion callback failed", "exception": error}
            )
        if not self.waiting:
            _in_use.discard(self)
            if self._idle is not None:
                self._idle.set()
                self._idle = None

    def _error(self, status: int) -> DeviceError | None:
        if status == native.ABANDONED:
            return DeviceError("the device was closed before this work had ended")
        return self._judge(status)
