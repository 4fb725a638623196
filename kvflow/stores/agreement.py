"""Whether one store's generation is known, and the requests that find it out."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

_Answer = asyncio.Future[int | None]


class Agreement:
    """`ask` tells the store a generation and returns the store's, or None. It never raises."""

    def __init__(
        self, ask: Callable[[int], Awaitable[int | None]], shared: bool, timeout: float
    ) -> None:
        self.holds = True
        """False while the store may know of a clear that we do not: its pages are then suspect."""
        self._ask, self._shared, self._timeout = ask, shared, timeout
        self._told = 0
        self._namespaces = 0
        self._has_answered = False
        self._waiting: list[_Answer] = []
        self._asking: asyncio.Task[None] | None = None

    async def tell(self, generation: int) -> int | None:
        """Ask now, in the caller's task."""
        self._told, namespace = generation, self._namespaces
        answer = await self._ask(generation)
        if namespace != self._namespaces:
            return None
        if answer is not None:
            self.holds, self._has_answered = answer <= max(generation, self._told), True
        elif self._shared or not self._has_answered:  # Nobody else can raise a private record.
            self.holds = False
        return answer

    def tell_soon(self, generation: int) -> _Answer:
        """By a request that has yet to be sent, and which other callers may share."""
        self._told = max(self._told, generation) if self._waiting else generation
        self._waiting.append(answer := asyncio.get_running_loop().create_future())
        if self._asking is None:
            self._asking = asyncio.create_task(self._ask_for_all())
        return answer

    async def renew(self) -> bool:
        """Ask again, as it does not hold."""
        await (self.tell_soon if self._shared else self.tell)(self._told)
        return self.holds

    def begin_anew(self) -> None:
        """The namespace changes."""
        self.holds = self._has_answered = False
        self._namespaces += 1
        _answer(self._take_waiting(), None)

    def close(self) -> None:
        if self._asking is not None:
            self._asking.cancel()
        _answer(self._take_waiting(), None)

    async def _ask_for_all(self) -> None:
        clock = asyncio.get_running_loop().time
        while waiting := self._take_waiting():
            began = clock()
            try:
                answer = await self.tell(self._told)
            except asyncio.CancelledError:
                _answer(waiting + self._take_waiting(), None)
                self._asking = None
                raise
            if answer is None and clock() - began >= self._timeout:
                waiting += self._take_waiting()  # They have waited through that silence too.
            _answer(waiting, answer)
        self._asking = None

    def _take_waiting(self) -> list[_Answer]:
        waiting, self._waiting = self._waiting, []
        return waiting


def _answer(waiting: list[_Answer], generation: int | None) -> None:
    for answer in waiting:
        if not answer.done():
            answer.set_result(generation)
