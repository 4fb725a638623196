"""A cpu device whose copies and forward passes end when, and how, a test says."""

from __future__ import annotations

import asyncio
import ctypes
from collections.abc import Callable

import attrs

from kvflow.devices.device import Done, Memory, Mirror, Route, Spans, Stream
from kvflow.devices.host_memory import HostBacking, HostMirror
from kvflow.devices.memory import BackedMemory
from kvflow.errors import DeviceError, InvalidArgumentError

KINDS = (*(route.name.lower() for route in Route), "fence")
GARBAGE = 0xFF  # A NaN in every floating-point type.


@attrs.define(eq=False)
class Operation:
    """A batch of copies, or a fence: the end of the forward passes so far."""

    kind: str
    """`device_to_device`, `device_to_host`, `host_to_device`, `host_to_host` or `fence`."""
    spans: list[list[int]] = attrs.field(repr=False)
    _done: Done = attrs.field(repr=False)
    _after: list[Operation] = attrs.field(repr=False)
    _device: ControlledDevice = attrs.field(repr=False)
    _due: bool = False
    _good_copies: int | None = None

    def complete(self) -> None:
        """Let it end, after the fences that it follows."""
        self._due = True
        self._device._settle()

    def fail(self, after: int = 0) -> None:
        """Let it end with an error, once `after` of its copies are made."""
        self._good_copies = after
        self.complete()


class ControlledDevice:
    """Give it as `Config.device`.

    A copy spoils its destination when it starts and reads its source when it ends, so touching
    either too early gives wrong bytes.
    """

    name = "cpu"

    def __init__(self) -> None:
        self.failure: DeviceError | None = None
        self.pending: list[Operation] = []
        """Started and not ended, oldest first."""
        self.on_start: Callable[[Operation], None] | None = None
        """If set, it decides the fate of each operation that is not held."""
        self._held: set[str] = set()
        self._closed = False
        self._failures: dict[str, tuple[int, int]] = {}

    def hold(self, *kinds: str) -> None:
        """Leave new operations of these kinds, or of all, pending."""
        self._held.update(checked_kinds(kinds, KINDS))

    def release(self, *kinds: str) -> None:
        """Stop holding these kinds, or all, and complete those pending."""
        self._held.difference_update(released := checked_kinds(kinds, KINDS))
        for operation in self.pending:
            operation._due |= operation.kind in released
        self._settle()

    def fail_next(self, kind: str, *, times: int = 1, after: int = 0) -> None:
        """Fail the next batches of this kind, each once `after` of its copies are made."""
        self._failures[checked_kinds((kind,), KINDS)[0]] = times, after

    def break_down(self) -> None:
        """A sticky error: everything pending fails, and so does every later call."""
        self.failure = DeviceError("the device broke down, as the test asked")
        self.release()

    def open(self) -> None:
        self._loop, self._closed = asyncio.get_running_loop(), False

    def allocate(self, size: int) -> Memory:
        return BackedMemory(HostBacking(size), size)

    def allocate_host(self, size: int) -> Memory:
        return BackedMemory(HostBacking(size), size)

    def mirror(self, size: int) -> Mirror:
        return HostMirror(size)

    def copy(self, route: Route, spans: Spans, done: Done) -> bool:
        if self._closed:  # As a real one does. Its memory is about to go, or has gone.
            raise DeviceError("the device is closed; open a new manager")
        reads_device = route in (Route.DEVICE_TO_DEVICE, Route.DEVICE_TO_HOST)
        listed = spans.tolist()
        self._start(route.name.lower(), listed, done, reads_device)
        for _, destination, size in listed:
            ctypes.memset(destination, GARBAGE, size)
        return True

    def fence(self, stream: Stream, done: Done) -> bool:
        if self.failure is None and "fence" not in self._held and self.on_start is None:
            return False
        self._start("fence", [], done, True)
        return True

    async def aclose(self) -> None:
        self._closed = True
        self.release()

    def _start(self, kind: str, spans: list[list[int]], done: Done, follows_fences: bool) -> None:
        if self.failure is not None:
            raise self.failure
        fences = [one for one in self.pending if one.kind == "fence" and follows_fences]
        operation = Operation(kind, spans, done, fences[-1:], self)
        self.pending.append(operation)
        times, after = self._failures.get(kind, (0, 0))
        if times:
            self._failures[kind], operation._good_copies = (times - 1, after), after
        if kind not in self._held:
            self._loop.call_soon(self.on_start or Operation.complete, operation)

    def _settle(self) -> None:
        while operation := next(filter(self._may_end, self.pending), None):
            self.pending.remove(operation)
            operation._after = []
            error = self.failure
            if error is None:
                for source, destination, size in operation.spans[: operation._good_copies]:
                    ctypes.memmove(destination, source, size)
                if operation._good_copies is not None:
                    error = DeviceError(f"a {operation.kind} failed, as the test asked")
            operation._done(error)

    def _may_end(self, operation: Operation) -> bool:
        return operation._due and not any(fence in self.pending for fence in operation._after)


def checked_kinds(kinds: tuple[str, ...], known: tuple[str, ...]) -> tuple[str, ...]:
    """`kinds`, or all that are known if there are none."""
    if unknown := [kind for kind in kinds if kind not in known]:
        raise InvalidArgumentError(f"unknown kind {unknown[0]!r}; use {', '.join(known)}")
    return kinds or known
