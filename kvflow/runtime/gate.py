"""Whether a manager takes calls: from its opening to its end, and on its loop's thread alone."""

from __future__ import annotations

import asyncio
from asyncio import _get_running_loop
from collections.abc import Callable
from threading import get_ident

from kvflow.errors import DeviceError, InvalidStateError, KVFlowError, ManagerClosedError
from kvflow.log import log
from kvflow.runtime.tasks import UNTOLD, thread_teller


def fresh_copy(error: KVFlowError) -> KVFlowError:
    """One error may go to many tasks, and a shared instance would collect all their tracebacks."""
    copy = type(error)(*error.args)
    copy.__cause__ = error.__cause__
    return copy


class Gate:
    def __init__(self) -> None:
        self.refusal: KVFlowError | None = ManagerClosedError(
            "the manager is not open; use it in `async with`"
        )
        self.failed = False
        self.on_shut: list[Callable[[str, KVFlowError], None]] = []
        """Given the event that ends every request, and its error."""
        self.loop: asyncio.AbstractEventLoop | None = None
        self._thread, self._teller = 0, UNTOLD

    def open(self) -> None:
        self.refusal, self.loop, self._thread = None, asyncio.get_running_loop(), get_ident()
        self._teller = thread_teller(self.loop)

    @property
    def on_its_thread(self) -> bool:
        return get_ident() == self._thread

    def check_thread(self) -> None:
        """Comes first in every call that changes anything."""
        if self._teller._thread_id == self._thread == get_ident():
            return
        if _get_running_loop() is self.loop:
            self._thread = get_ident()  # The loop itself may have moved.
        # With no loop running, it may be between a Runner's calls. Once shut, nothing can change.
        elif self.refusal is None and (_get_running_loop() or get_ident() != self._thread):
            raise InvalidStateError(
                "this call came from another thread or event loop than the manager's; make it "
                "there, such as with portal.call or loop.call_soon_threadsafe"
            )

    def check_open(self) -> None:
        if self.refusal is not None:
            raise fresh_copy(self.refusal)

    def check(self) -> None:
        self.check_thread()
        if self.refusal is not None:
            raise fresh_copy(self.refusal)

    def close(self) -> None:
        self._shut("cancel", ManagerClosedError("the manager is closed; open a new one"))

    def fail(self, cause: Exception) -> None:
        """The device, or the manager itself, can do no more: every request ends with the cause."""
        if self.failed:
            return
        self.failed = True
        kind = DeviceError if isinstance(cause, DeviceError) else KVFlowError
        error = kind(f"the manager has failed ({cause}); close it and open a new one")
        error.__cause__ = cause
        log.error("manager failed", error=repr(cause))
        self._shut("fail", error)

    def _shut(self, event: str, error: KVFlowError) -> None:
        self.refusal = error
        for listener in self.on_shut:
            listener(event, error)
