"""What passes between the scheduler's process and its workers. Messages hold only tuples, dicts,
numbers, text and bytes, so that pickle and msgpack both carry them.
"""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import numpy as np

from kvflow import errors
from kvflow.devices.device import Done
from kvflow.errors import DeviceError, InvalidArgumentError, KVFlowError

Orders = tuple[int, bool, tuple[Any, ...], tuple[Any, ...]]
"""Its serial number, whether it begins with a fence, its orders, and the changes to the tables.
An order is a number, a name and arguments.
"""

Report = tuple[int, int, tuple[Any, ...]]
"""The rank, the last serial number whose fence has passed, and each finished order's number and
result. News that no order asked for has one of the two numbers below.
"""

FAILURE, COUNTERS = -1, -2
_TICKS_PER_TIMEOUT = 10


def packed(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.str, "shape": value.shape, "bytes": value.tobytes()}
    if isinstance(value, KVFlowError):
        return {"error": type(value).__name__, "text": str(value)}
    return value


def unpacked(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "error" in value:
        return getattr(errors, value["error"], KVFlowError)(value["text"])
    return np.frombuffer(bytearray(value["bytes"]), value["dtype"]).reshape(value["shape"])


@attrs.define
class _Awaited:
    then: Callable[[list[Any]], None]
    results: dict[int, Any] = attrs.Factory(dict)


class Dispatcher:
    """The scheduler's end. An order ends when every rank has answered it, or any has failed."""

    def __init__(self, count: int, timeout: float) -> None:
        self.count, self._timeout = count, timeout
        self.failure: DeviceError | None = None
        self.loss: DeviceError | None = None
        """The same, unless it is only that the manager has closed."""
        self.on_failure: Callable[[DeviceError], None] = lambda _: None
        self.on_busy: Callable[[], None] = lambda: None
        self.counters: list[Any] = [None] * count
        self._numbers = itertools.count()
        self._serial = 0
        self._unsent: list[Any] = []
        self._awaited: dict[int, _Awaited] = {}
        self._unsent_fence: list[Done] = []
        self._fences: deque[tuple[int, list[Done]]] = deque()
        self._fenced = [0] * count
        self._silent_ticks = [0] * count
        self._timer: asyncio.TimerHandle | None = None

    def open(self) -> None:
        self._loop = asyncio.get_running_loop()

    @property
    def busy(self) -> bool:
        return bool(self._unsent or self._unsent_fence or self._awaited or self._fences)

    def expect(self, then: Callable[[list[Any]], None]) -> int:
        """A number for the ranks to answer under. `then` gets their results, or only an error."""
        number = next(self._numbers)
        self._awaited[number] = _Awaited(then)
        if self.failure is not None:
            self._loop.call_soon(self._abandon, self.failure)
        return number

    def send(self, number: int | None, name: str, *arguments: Any) -> None:
        if self.failure is None:
            self._unsent.append((number, name, *map(packed, arguments)))
            self._watch(len(self._unsent))

    def call(self, name: str, *arguments: Any) -> asyncio.Future[list[Any]]:
        answer: asyncio.Future[list[Any]] = self._loop.create_future()

        def answered(results: list[Any]) -> None:
            if not answer.done():
                answer.set_result(results)

        self.send(self.expect(answered), name, *arguments)
        return answer

    def fence(self, done: Done) -> None:
        """A worker enqueues no forward pass within a message, so one fence serves all of it."""
        self.check_alive()
        self._unsent_fence.append(done)
        self._watch(len(self._unsent_fence))

    def check_alive(self) -> None:
        if self.failure is not None:
            raise DeviceError(*self.failure.args)

    def take(self, tables: tuple[Any, ...]) -> Orders:
        self._serial += 1
        if fenced := bool(self._unsent_fence):
            self._fences.append((self._serial, self._unsent_fence))
            self._unsent_fence = []
        orders, self._unsent = tuple(self._unsent), []
        return self._serial, fenced, orders, tables

    def accept(self, reports: Iterable[Report]) -> None:
        news = []
        try:
            for rank, fenced, results in reports:
                if rank < 0 or fenced > self._serial:
                    raise IndexError
                if fenced > self._fenced[rank]:
                    self._fenced[rank] = fenced
                self._silent_ticks[rank] = 0
                if results:
                    news.append((rank, results))
        except (TypeError, ValueError, IndexError):
            raise InvalidArgumentError(
                f"accept takes a list of Worker.report's results, from ranks 0 to {self.count - 1}"
            ) from None
        finally:
            for rank, results in news:
                for number, result in results:
                    self._take_result(rank, number, unpacked(result))
        passed = min(self._fenced)
        while self._fences and self._fences[0][0] <= passed:
            for done in self._fences.popleft()[1]:
                done(None)

    def _take_result(self, rank: int, number: int, result: Any) -> None:
        if number == FAILURE:
            self.fail(rank, result)
        elif number == COUNTERS:
            self.counters[rank] = result
        elif (awaited := self._awaited.get(number)) is not None:
            awaited.results[rank] = result
            if len(awaited.results) == self.count:
                del self._awaited[number]
                awaited.then([awaited.results[one] for one in range(self.count)])

    def fail(self, rank: int, cause: object) -> None:
        if self.failure is None:
            self.failure = self.loss = DeviceError(f"rank {rank} is lost: {cause}")
            self.on_failure(self.failure)
            self._abandon(self.failure)

    def close(self) -> None:
        """The manager has ended, and will use no page again."""
        closed = DeviceError("the manager is closed, and has no more orders")
        self.failure = self.failure or closed
        self._abandon(closed, fences_fail=False)

    def _abandon(self, error: DeviceError, fences_fail: bool = True) -> None:
        fences = [*(done for _, dones in self._fences for done in dones), *self._unsent_fence]
        awaited, self._awaited = self._awaited, {}
        self._unsent, self._unsent_fence, self._fences = [], [], deque()
        if self._timer is not None:
            self._timer.cancel()
        for done in fences:
            done(error if fences_fail else None)
        for one in awaited.values():
            one.then([error])

    def _watch(self, queued: int) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(self._timeout / _TICKS_PER_TIMEOUT, self._tick)
        if queued == 1:
            self.on_busy()

    def _tick(self) -> None:
        """A tick counts the same however late it comes, so our own delay blames no rank."""
        self._timer = None
        self._silent_ticks = [(ticks + 1) * self.busy for ticks in self._silent_ticks]
        if (longest := max(self._silent_ticks)) > _TICKS_PER_TIMEOUT:
            self.fail(
                self._silent_ticks.index(longest),
                f"no report of its was accepted in {self._timeout:g} s. If it lives, exchange "
                "orders and reports for as long as Ranks.busy is true",
            )
        elif longest:
            self._timer = self._loop.call_later(self._timeout / _TICKS_PER_TIMEOUT, self._tick)
