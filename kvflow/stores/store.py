"""The interface of the tiers that are addressed by key: disk and remote."""

from __future__ import annotations

import inspect
from typing import Any, Protocol, Self, cast

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow._native.disk import Permit

Keys = NDArray[np.uint8]
"""Shape [n, 32], C order: one SHA-256 key per page."""

Mask = NDArray[np.bool_]
Numbers = NDArray[np.uint64]

Rows = slice | Mask | NDArray[np.intp]

ALIGNMENT = 4096
GENERATIONS = 1 << 53
"""Every generation is below this, so that a double holds it."""


class MemoryPages(Protocol):
    """Pages to load or save, wherever their bytes lie."""

    @property
    def keys(self) -> Keys: ...

    @property
    def sizes(self) -> Numbers: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Rows) -> Self: ...

    def spans(self, staged_addresses: Numbers) -> NDArray[np.uint64]:
        """Rows of (address in a page, address in staging, bytes), given each page's start there."""


@attrs.frozen
class Pages:
    """Pages that each lie in one piece, and their keys."""

    keys: Keys
    addresses: Numbers
    sizes: Numbers
    permit: Permit | None = None
    """Set where they are not in staging. A store then touches them only under it."""

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, rows: Rows) -> Pages:
        return Pages(self.keys[rows], self.addresses[rows], self.sizes[rows], self.permit)

    def spans(self, staged_addresses: Numbers) -> NDArray[np.uint64]:
        return np.stack([self.addresses, staged_addresses, self.sizes], axis=1)


@attrs.frozen
class Listed:
    """Some of the pages that a store holds, of one namespace."""

    namespace: str
    """As much of its start as the store keeps, in hexadecimal."""
    keys: Keys
    sizes: Numbers


@attrs.frozen
class Traits:
    """All that the rest of kvflow knows about a store."""

    name: str
    """Only a label, in statistics and for `resize`."""
    shared: bool
    """Other processes see it, so hand-offs go here."""
    pins: bool
    """It can keep a suspended request's pages safe from eviction."""
    instant: bool
    """`contains` answers without yielding."""
    resizable: bool
    in_place: int = 0
    """If it honours a `Pages.permit`: the alignment that the pages of such a write need."""
    seconds_to_open: float = 0.0
    """Beyond what any store gets."""
    seconds_to_clear: float = 0.0
    """Beyond what any store gets. It goes for a resize too."""


def built_in_traits(name: str) -> Traits:
    """Those of the disk tier, or else those of the remote tier."""
    local = name == "disk"
    return Traits(name, shared=not local, pins=local, instant=local, resizable=local)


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
        """The same as in `traits`."""

    @property
    def traits(self) -> Traits: ...

    async def open(self, namespace: bytes) -> None:
        """`namespace` is the 32-byte identity of the model and layout, which `clear` empties."""

    def switch(self, namespace: bytes) -> None:
        """Go on as if opened with this namespace. Pinned pages stay in a store that `pins`."""

    async def contains(self, keys: Keys) -> Mask: ...

    async def refresh(self, keys: Keys, sizes: Numbers) -> Mask:
        """`contains`, for pages that are in use: it counts as a use, and finds only whole pages."""

    async def read(self, pages: Pages) -> Mask:
        """True where the bytes are verified against the key. A bad entry is forgotten."""

    async def write(self, pages: Pages, ranks: Numbers, *, pinned: bool = False) -> Mask:
        """The lowest rank is evicted first. A pinned page is kept for a later `discard`."""

    def touch(self, keys: Keys, ranks: Numbers) -> None:
        """Raise the ranks of those keys that are stored or being written."""

    async def discard(self, keys: Keys) -> None: ...

    async def claim(self, key: Keys) -> bool:
        """Discard one page. True for exactly one of all who try, in any process."""

    async def agree(self, generation: int) -> int | None:
        """Record a generation that is higher than the namespace's, and return the namespace's.

        None if the store is down. The record outlives `clear`. A store that is not shared yields
        only when it has something to record.
        """

    async def clear(self) -> None:
        """Forget the namespace's pages for good, those being written too.

        The disk keeps pinned pages, which are live requests' own. The remote store does not: an
        arriving hand-off is published, and would bring back what was computed before the clear.
        """

    def usage(self) -> StoreUsage: ...

    async def aclose(self) -> None: ...


class _Adapted:
    """Any store, with the calls that it lacks filled in."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._claiming: set[bytes] = set()
        if isinstance(traits := getattr(store, "traits", None), Traits):
            # A wrapper that only passes its store's traits on knows nothing of permits.
            is_own = inspect.getattr_static(store, "traits", None) is traits
            self.traits = attrs.evolve(traits, name=store.name, in_place=traits.in_place * is_own)
        else:
            self.traits = attrs.evolve(
                built_in_traits(store.name), resizable=hasattr(store, "resize")
            )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    async def refresh(self, keys: Keys, sizes: Numbers) -> Any:
        if hasattr(type(self._store), "refresh"):
            return await self._store.refresh(keys, sizes)
        return await self._store.contains(keys)

    def switch(self, namespace: bytes) -> None:
        if hasattr(self._store, "switch"):
            self._store.switch(namespace)

    async def claim(self, key: Keys) -> bool:
        if hasattr(self._store, "claim"):
            return bool(await self._store.claim(key))
        if (name := key.tobytes()) in self._claiming:
            return False
        self._claiming.add(name)
        try:
            found = bool((await self._store.contains(key))[0])
            await self._store.discard(key)
        finally:
            self._claiming.remove(name)
        return found

    async def agree(self, generation: int) -> Any:
        return await self._store.agree(generation) if hasattr(self._store, "agree") else generation


def adapted(store: Store) -> Store:
    """A wrapper that was written before stores had traits, claims and generations still works."""
    return cast(Store, _Adapted(store))


def traits_of(store: Store) -> Traits:
    return adapted(store).traits
