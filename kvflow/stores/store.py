"""The interface of the tiers that are addressed by key: disk and remote."""

from __future__ import annotations

from typing import Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint8]
"""Shape [n, 32], C order: one SHA-256 key per page."""

Mask = NDArray[np.bool_]
Numbers = NDArray[np.uint64]

ALIGNMENT = 4096


@attrs.frozen
class Pages:
    """Pages in memory, and their keys."""

    keys: Keys
    addresses: Numbers
    sizes: Numbers

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, rows: slice | Mask | NDArray[np.intp]) -> Pages:
        return Pages(self.keys[rows], self.addresses[rows], self.sizes[rows])


@attrs.frozen
class StoreUsage:
    """What a store holds. A store that cannot tell reports zeros."""

    capacity_bytes: int = 0
    used_bytes: int = 0
    pages: int = 0
    evictions: int = 0
    eviction_age_seconds: float = 0.0
    errors: int = 0
    """Failed I/O and bad pages since `open`. A miss, or a write that finds no room, is no error."""


class Store(Protocol):
    """Pages by key. A fault is a False in the result: only `open` and `clear` raise StoreError.

    `read` and `write` take host addresses, each on a 4 KiB boundary with room to the next one past
    its size, and return only when that memory is no longer touched. If one is cancelled, its I/O
    may go on: the memory must then be kept.
    """

    @property
    def name(self) -> str:
        """`disk` or `remote`."""

    async def open(self, namespace: bytes) -> None:
        """`namespace` is the 32-byte identity of the model and layout, which `clear` empties."""

    async def contains(self, keys: Keys) -> Mask: ...

    async def read(self, pages: Pages) -> Mask:
        """True where the bytes are verified against the key. A bad entry is forgotten."""

    async def write(self, pages: Pages, ranks: Numbers, *, pinned: bool = False) -> Mask:
        """The lowest rank is evicted first. A pinned page is kept for a later `discard`."""

    def touch(self, keys: Keys, ranks: Numbers) -> None:
        """Raise the ranks of those keys that are stored or being written."""

    async def discard(self, keys: Keys) -> None: ...

    async def clear(self) -> None:
        """Forget the namespace's pages for good, those being written too.

        The disk keeps pinned pages, which are live requests' own. The remote store does not: an
        arriving hand-off is published, and would bring back what was computed before the clear.
        """

    def usage(self) -> StoreUsage: ...

    async def aclose(self) -> None: ...
