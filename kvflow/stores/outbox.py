"""Pages on their way to a store. Memory may evict them meanwhile, so staging serves them."""

from __future__ import annotations

import itertools

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.stores.staging import Lease
from kvflow.stores.store import Keys


@attrs.frozen
class Found:
    """Some of the keys asked for: their `rows` there, and their `staged_rows` in the lease."""

    lease: Lease
    store: int
    rows: NDArray[np.intp]
    staged_rows: NDArray[np.intp]


def _rows_by_key(keys: Keys) -> dict[bytes, int]:
    return dict(zip(np.frombuffer(keys.tobytes(), "V32").tolist(), itertools.count()))


class Outbox:
    def __init__(self) -> None:
        self._pieces: list[tuple[Lease, int, dict[bytes, int]]] = []

    def add(self, lease: Lease, store: int) -> None:
        """Offer a filled lease for as long as anything holds it."""
        self._forget_released()
        self._pieces.append((lease, store, _rows_by_key(lease.pages.keys)))

    def find(self, keys: Keys) -> list[Found]:
        """Hold each lease before the next await, or it may be given to other pages."""
        self._forget_released()
        wanted = _rows_by_key(keys) if self._pieces else {}
        found = []
        for lease, store, staged in self._pieces:
            if common := list(staged.keys() & wanted.keys()):
                rows = np.fromiter(map(wanted.pop, common), np.intp)
                staged_rows = np.fromiter(map(staged.__getitem__, common), np.intp)
                found.append(Found(lease, store, rows, staged_rows))
        return found

    def clear(self) -> None:
        self._pieces = []

    def _forget_released(self) -> None:
        self._pieces = [piece for piece in self._pieces if piece[0].held]
