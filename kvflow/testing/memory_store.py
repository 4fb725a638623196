"""A store in a dict, with no thread and no clock."""

from __future__ import annotations

import copy
import ctypes
from collections.abc import Callable

import attrs
import numpy as np

from kvflow.stores.store import Keys, Mask, Numbers, Pages, StoreUsage, built_in_traits


def listed(keys: Keys) -> list[bytes]:
    return [key.tobytes() for key in keys]


@attrs.define
class _Entry:
    content: bytes
    rank: int
    pinned: bool


class MemoryStore:
    """It outlives its managers. All share one namespace, so `clear` empties it for all."""

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.traits = built_in_traits(name)
        self._generation = 0
        self._size, self._used, self._evictions = size, 0, 0
        self._entries: dict[bytes, _Entry] = {}

    async def open(self, namespace: bytes) -> None:
        pass

    def switch(self, namespace: bytes) -> None:
        pass

    async def contains(self, keys: Keys) -> Mask:
        return np.array([key in self._entries for key in listed(keys)], np.bool_)

    async def refresh(self, keys: Keys, sizes: Numbers) -> Mask:
        return await self.contains(keys)

    async def read(self, pages: Pages) -> Mask:
        found = await self.contains(pages.keys)
        for key, address in zip(listed(pages.keys), pages.addresses.tolist(), strict=True):
            if entry := self._entries.get(key):
                ctypes.memmove(address, entry.content, len(entry.content))
        return found

    async def write(self, pages: Pages, ranks: Numbers, *, pinned: bool = False) -> Mask:
        columns = pages.addresses.tolist(), pages.sizes.tolist(), ranks.tolist()
        for key, address, size, rank in zip(listed(pages.keys), *columns, strict=True):
            if key in self._entries:
                self._entries[key].pinned |= pinned
            elif self._make_room(size):
                self._entries[key] = _Entry(ctypes.string_at(address, size), rank, pinned)
                self._used += size
        return await self.contains(pages.keys)

    def touch(self, keys: Keys, ranks: Numbers) -> None:
        for key, rank in zip(listed(keys), ranks.tolist(), strict=True):
            if entry := self._entries.get(key):
                entry.rank = max(entry.rank, rank)

    async def discard(self, keys: Keys) -> None:
        for key in listed(keys):
            self._forget(key)

    async def claim(self, key: Keys) -> bool:
        found = key.tobytes() in self._entries
        self._forget(key.tobytes())
        return found

    async def agree(self, generation: int) -> int | None:
        self._generation = max(self._generation, generation)
        return self._generation

    def snapshot(self) -> Callable[[], None]:
        """Returns the call that brings back what is held now."""
        entries, state = copy.deepcopy(self._entries), (self._used, self._generation)

        def roll_back() -> None:
            self._entries = copy.deepcopy(entries)
            self._used, self._generation = state

        return roll_back

    async def clear(self) -> None:
        for key in self._unpinned():
            self._forget(key)

    async def resize(self, size: int) -> None:
        self._size = size
        self._make_room(0)

    def usage(self) -> StoreUsage:
        return StoreUsage(self._size, self._used, len(self._entries), self._evictions)

    async def aclose(self) -> None:
        pass

    def _unpinned(self) -> list[bytes]:
        return [key for key, entry in self._entries.items() if not entry.pinned]

    def _forget(self, key: bytes) -> None:
        if entry := self._entries.pop(key, None):
            self._used -= len(entry.content)

    def _make_room(self, size: int) -> bool:
        while self._used + size > self._size:
            if not (candidates := self._unpinned()):
                return False
            self._forget(min(candidates, key=lambda key: self._entries[key].rank))
            self._evictions += 1
        return True
