"""Which packs hold a key: sorted arrays, at 16 bytes a page."""

from __future__ import annotations

import itertools

import numpy as np
from numpy.typing import NDArray

from kvflow.stores.objects.pack import Pack
from kvflow.stores.store import Keys, Numbers

Rows = NDArray[np.intp]
Match = tuple[Pack, Rows, Rows]
"""A pack, the rows of the keys that it has, and its own rows for them."""

_ROW_BITS = 24


class Index:
    """A key is known by 64 of its bits. A page's checksum covers them all."""

    def __init__(self) -> None:
        # Each run is (hashes, places), and at least twice as long as the next.
        self._runs: list[tuple[Numbers, Numbers]] = []
        self._packs: dict[int, Pack] = {}
        self._numbers: dict[Pack, int] = {}
        self._counter = itertools.count()
        self._entries = self._dead_entries = 0

    def add(self, pack: Pack, keys: Keys) -> None:
        number = self._numbers[pack] = next(self._counter)
        self._packs[number] = pack
        self._entries += pack.count
        runs = [(_hashes(keys), np.arange(len(keys), dtype=np.uint64) + (number << _ROW_BITS))]
        purging = 2 * self._dead_entries > self._entries
        length = len(keys)
        while self._runs and (purging or len(self._runs[-1][0]) < 2 * length):
            runs.append(self._runs.pop())
            length += len(runs[-1][0])
        hashes, places = map(np.concatenate, zip(*runs, strict=True))
        if purging:
            kept = np.isin(places >> _ROW_BITS, np.fromiter(self._packs, np.uint64))
            hashes, places = hashes[kept], places[kept]
            self._entries, self._dead_entries = len(hashes), 0
        order = np.argsort(hashes, kind="stable")  # It merges what is sorted in linear time.
        self._runs.append((hashes[order], places[order]))

    def remove(self, pack: Pack) -> None:
        if (number := self._numbers.pop(pack, None)) is not None:
            del self._packs[number]
            self._dead_entries += pack.count

    def find(self, keys: Keys) -> list[Match]:
        """Every copy that is not deleted, by pack, the last learned first."""
        wanted = _hashes(keys)
        found = []
        for hashes, places in self._runs:
            first = hashes.searchsorted(wanted)
            copies = hashes.searchsorted(wanted, "right") - first
            if len(rows := np.repeat(np.arange(len(wanted)), copies)):
                nth = np.arange(len(rows)) - (np.cumsum(copies) - copies)[rows]
                found.append((rows, places[first[rows] + nth].astype(np.intp)))
        if not found:
            return []
        rows, where = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(where)
        rows, numbers, own_rows = rows[order], *np.divmod(where[order], 1 << _ROW_BITS)
        matches = []
        for start, end in itertools.pairwise([0, *np.flatnonzero(np.diff(numbers)) + 1, len(rows)]):
            pack = self._packs.get(int(numbers[start]))
            if pack is not None and (live := pack.live[own_rows[start:end]]).any():
                matches.append((pack, rows[start:end][live], own_rows[start:end][live]))
        return matches[::-1]


def _hashes(keys: Keys) -> Numbers:
    hashes: Numbers = np.bitwise_xor.reduce(np.ascontiguousarray(keys).view(np.uint64) * _MIX, 1)
    return hashes


# Every byte counts, as a caller's keys need not be random in all of them.
_MIX = np.array([1, 0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)
