"""A deadline for driver calls, which cannot be interrupted and may wait for a GPU that has hung."""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from kvflow.errors import DeviceError

SILENCE_SECONDS = 60.0

_Result = TypeVar("_Result")
_this_thread = threading.local()


class _Errand(Generic[_Result]):
    def __init__(self, work: Callable[[], _Result], undo: Callable[[_Result], None] | None) -> None:
        self._work, self._undo = work, undo
        self.answers = 0
        self.result: _Result
        self.errors: list[BaseException] = []
        self.running = threading.Lock()
        self.running.acquire()
        self.claim = threading.Lock()
        """The caller takes it on giving up, and the worker on ending: the first one wins."""

    def run(self) -> None:
        _this_thread.errand = self
        try:
            self.result = self._work()
        except BaseException as error:
            self.errors.append(error)
        abandoned = not self.claim.acquire(blocking=False)
        self.running.release()
        if abandoned and self._undo and not self.errors:
            self._undo(self.result)


def note_answer() -> None:
    """The driver has answered this thread, so its deadline starts again."""
    if errand := getattr(_this_thread, "errand", None):
        errand.answers += 1


def watched(
    work: Callable[[], _Result], undo: Callable[[_Result], None] | None = None, *, wait: bool = True
) -> _Result:
    """Do `work` on a thread of its own. Raises TimeoutError once the driver has been silent.

    The work then goes on, and `undo` gets the result that nobody waited for.
    """
    if hasattr(_this_thread, "errand"):
        return work()
    errand = _Errand(work, undo)
    try:
        _thread.start_new_thread(errand.run, ())  # Unlike a Thread, it is safe in a finalizer.
    except RuntimeError as error:
        raise DeviceError(f"cannot start a thread ({error}); raise `ulimit -u`") from None
    heard = 0
    try:
        while wait and not errand.running.acquire(timeout=SILENCE_SECONDS):
            wait, heard = errand.answers > heard, errand.answers
    finally:
        abandoned = errand.claim.acquire(blocking=False)
    if abandoned:
        raise TimeoutError
    if errand.errors:
        raise errand.errors.pop()
    return errand.result
