"""Prefixes that the user wants kept."""

from __future__ import annotations

import asyncio
import bisect
import operator

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow._native import core
from kvflow.errors import OverloadedError
from kvflow.runtime.tasks import Tasks

MAX_KEPT = 4096


@attrs.frozen(eq=False)
class _Wish:
    path: bytes
    sequence: core.Sequence
    priority: int
    expiry: asyncio.TimerHandle | None


_PATH = operator.attrgetter("path")


class Retention:
    """Prefixes overlap, so a block has the highest priority of the wishes that cover it."""

    def __init__(self, books: core.Books, block: int, tasks: Tasks) -> None:
        self._books, self._block, self._tasks = books, block, tasks
        self._wishes: dict[bytes, _Wish] = {}
        self._by_priority: dict[int, list[_Wish]] = {}  # Each in the order of its paths.

    def keep(
        self,
        sequence: core.Sequence,
        tokens: NDArray[np.int32],
        priority: int,
        seconds: float | None,
    ) -> int:
        """Takes `sequence` over. Returns the tokens of it that are cached."""
        books = self._books
        path = self._path(sequence, tokens)
        self._withdraw(path)
        if priority and len(self._wishes) >= MAX_KEPT:
            self._forget_evicted()
        if priority and len(self._wishes) >= MAX_KEPT:
            books.release(sequence)
            raise OverloadedError(f"{MAX_KEPT} prefixes are kept already; give some priority=0")
        cached = books.keep(sequence, priority, True)
        if not priority or not cached:
            books.release(sequence)
            return cached
        expiry = (
            None if seconds is None else self._tasks.later(seconds, lambda: self._withdraw(path))
        )
        wish = self._wishes[path] = _Wish(path, sequence, priority, expiry)
        bisect.insort(self._by_priority.setdefault(priority, []), wish, key=_PATH)
        return cached

    def clear(self) -> None:
        for wish in list(self._wishes.values()):
            self._forget(wish)

    def _path(self, sequence: core.Sequence, tokens: NDArray[np.int32]) -> bytes:
        """Names a prefix, so that those which share the most with it sort next to it."""
        sequence.start_at(sequence.known, sequence.known)
        parts = [len(sequence.scope).to_bytes(4), sequence.scope]
        if blocks := len(tokens) // self._block:
            whole = tokens[: blocks * self._block].view(np.uint8).reshape(blocks, -1)
            keys = self._books.block_keys(sequence, blocks).reshape(blocks, -1)
            parts.append(np.hstack([whole, keys[:, :8]]).tobytes())  # Keys tell media apart.
        tail = tokens[blocks * self._block :].tobytes()
        return b"".join([*parts, tail, self._books.fingerprint(sequence)])

    def _withdraw(self, path: bytes) -> None:
        if (wish := self._wishes.get(path)) is None:
            return
        self._books.keep(wish.sequence, 0, False)
        self._forget(wish)
        for priority, wishes in self._by_priority.items():
            place = bisect.bisect(wishes, path, key=_PATH)
            for neighbour in wishes[max(0, place - 1) : place + 1]:
                self._books.keep(neighbour.sequence, priority, True)

    def _forget_evicted(self) -> None:
        for wish in list(self._wishes.values()):
            if not self._books.probe(wish.sequence, wish.sequence.known):
                self._forget(wish)

    def _forget(self, wish: _Wish) -> None:
        del self._wishes[wish.path]
        wishes = self._by_priority[wish.priority]
        del wishes[bisect.bisect_left(wishes, wish.path, key=_PATH)]
        if wish.expiry is not None:
            wish.expiry.cancel()
        self._books.release(wish.sequence)
