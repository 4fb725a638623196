"""Prefixes that the user wants kept."""

from __future__ import annotations

import asyncio

import attrs

from kvflow._native import core
from kvflow.errors import OverloadedError

MAX_KEPT = 4096


@attrs.frozen
class _Wish:
    sequence: core.Sequence
    priority: int
    expiry: asyncio.TimerHandle | None


class Retention:
    """Prefixes overlap, so a block has the highest priority of the wishes that cover it."""

    def __init__(self, books: core.Books) -> None:
        self._books = books
        self._wishes: dict[bytes, _Wish] = {}

    def keep(self, sequence: core.Sequence, priority: int, seconds: float | None) -> int:
        """Takes `sequence` over. Returns the tokens of it that are cached."""
        books = self._books
        sequence.start_at(sequence.known, sequence.known)
        key = books.fingerprint(sequence)
        self._withdraw(key)
        if len(self._wishes) >= MAX_KEPT:
            self._forget_evicted()
        if priority and len(self._wishes) >= MAX_KEPT:
            books.release(sequence)
            raise OverloadedError(f"{MAX_KEPT} prefixes are kept already; give some priority=0")
        cached = books.keep(sequence, priority, True)
        if not priority or not cached:
            books.release(sequence)
            return cached
        loop = asyncio.get_running_loop()
        expiry = None if seconds is None else loop.call_later(seconds, self._withdraw, key)
        self._wishes[key] = _Wish(sequence, priority, expiry)
        return cached

    def clear(self) -> None:
        for key in list(self._wishes):
            self._forget(key)

    def _withdraw(self, key: bytes) -> None:
        if key not in self._wishes:
            return
        self._books.keep(self._wishes[key].sequence, 0, False)
        self._forget(key)
        for wish in self._wishes.values():
            self._books.keep(wish.sequence, wish.priority, True)

    def _forget_evicted(self) -> None:
        for key, wish in list(self._wishes.items()):
            if not self._books.probe(wish.sequence, wish.sequence.known):
                self._forget(key)

    def _forget(self, key: bytes) -> None:
        wish = self._wishes.pop(key)
        if wish.expiry is not None:
            wish.expiry.cancel()
        self._books.release(wish.sequence)
