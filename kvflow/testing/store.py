"""A disk or remote tier whose calls end when, and how, a test says."""

from __future__ import annotations

import asyncio
import ctypes
from collections.abc import Callable, Iterable

import attrs
import numpy as np

from kvflow.errors import InvalidArgumentError, StoreError
from kvflow.sizes import parse_size
from kvflow.stores.store import Keys, Mask, Numbers, Pages, Store, StoreUsage, adapted
from kvflow.testing.device import GARBAGE, checked_kinds
from kvflow.testing.memory_store import MemoryStore, listed


@attrs.define(eq=False)
class StoreOperation:
    """One call of a store."""

    kind: str
    """`read`, `write` or, in a remote store, `lookup`."""
    keys: list[bytes] = attrs.field(repr=False)
    _good_pages: int | None = None
    _due: asyncio.Event = attrs.field(factory=asyncio.Event, repr=False)

    def complete(self) -> None:
        self._due.set()

    def fail(self, after: int = 0) -> None:
        """Let it end, with all but its first `after` pages failed."""
        self._good_pages = after
        self.complete()


class ControlledStore:
    """Wraps a real store or, given the name `disk` or `remote`, keeps up to `size` in memory.

    A read spoils its destination when it starts, and a write reads its source when it ends.
    """

    def __init__(self, store: Store | str = "disk", *, size: int | str = "1GiB") -> None:
        if isinstance(store, str):
            if store not in ("disk", "remote"):
                raise InvalidArgumentError(f'a store is "disk" or "remote", not {store!r}')
            store = MemoryStore(store, parse_size("size", size, 0))
        self.name = store.name
        self.pending: list[StoreOperation] = []
        """Started and not ended, oldest first."""
        self.on_start: Callable[[StoreOperation], None] | None = None
        """If set, it decides the fate of each operation that is not held."""
        self.down = False
        """While it is set, every call fails as it does when a server is gone. Nothing is lost."""
        self._memory = store if isinstance(store, MemoryStore) else None
        self._store = adapted(store)
        self.traits = attrs.evolve(self._store.traits, in_place=0)
        # A disk's index is in memory, and the manager counts on its answering at once.
        self._kinds = ("read", "write") if self.traits.instant else ("read", "write", "lookup")
        self._held: set[str] = set()
        self._failures: dict[str, tuple[int, int]] = {}
        self._written: dict[bytes, bool] = {}  # Whether each is pinned.
        self._vanished: set[bytes] = set()
        self._corrupt: set[bytes] = set()
        self._clears = self._errors = 0

    @property
    def keys(self) -> list[bytes]:
        """The pages written through it, oldest first, but for those discarded, cleared or lost."""
        return list(self._written)

    @property
    def pinned_keys(self) -> list[bytes]:
        """Those of `keys` that belong to a suspended request or a hand-off."""
        return [key for key, pinned in self._written.items() if pinned]

    def hold(self, *kinds: str) -> None:
        """Leave new operations of these kinds, or of all, pending."""
        self._held.update(checked_kinds(kinds, self._kinds))

    def release(self, *kinds: str) -> None:
        """Stop holding these kinds, or all, and complete those pending."""
        self._held.difference_update(released := checked_kinds(kinds, self._kinds))
        for operation in self.pending:
            if operation.kind in released:
                operation.complete()

    def fail_next(self, kind: str, *, times: int = 1, after: int = 0) -> None:
        """Fail the next calls of this kind, each but for its first `after` pages."""
        self._failures[checked_kinds((kind,), self._kinds)[0]] = times, after

    def vanish(self, keys: Iterable[bytes] | None = None) -> None:
        """Lose these pages, or all, until they are written again."""
        for key in self.keys if keys is None else list(keys):
            self._vanished.add(key)
            self._written.pop(key, None)

    def corrupt(self, keys: Iterable[bytes] | None = None) -> None:
        """Let these pages, or all, be found but fail their check when read, and then vanish."""
        self._corrupt.update(self.keys if keys is None else keys)

    def snapshot(self) -> Callable[[], None]:
        """Returns a call that rolls the pages and the generation back to what they are now."""
        if self._memory is None:
            raise InvalidArgumentError("only a store that is kept in memory has snapshots")
        restore = self._memory.snapshot()
        written, vanished = dict(self._written), set(self._vanished)

        def roll_back() -> None:
            restore()
            self._written, self._vanished = dict(written), set(vanished)

        return roll_back

    async def open(self, namespace: bytes) -> None:
        await self._store.open(namespace)

    def switch(self, namespace: bytes) -> None:
        self._store.switch(namespace)

    async def contains(self, keys: Keys) -> Mask:
        if "lookup" not in self._kinds:
            return await self._store.contains(keys) & self._present(keys)
        good = await self._turn("lookup", keys)
        return await self._store.contains(keys) & self._present(keys) & good

    async def refresh(self, keys: Keys, sizes: Numbers) -> Mask:
        return await self.contains(keys)

    async def read(self, pages: Pages) -> Mask:
        for address, size in zip(pages.addresses.tolist(), pages.sizes.tolist(), strict=True):
            ctypes.memset(address, GARBAGE, size)
        good = await self._turn("read", pages.keys)
        if bad := self._corrupt.intersection(listed(pages.keys)):
            self._corrupt -= bad
            self._errors += len(bad)
            self.vanish(bad)
        good &= self._present(pages.keys)
        if good.any():
            good[good.copy()] = await self._store.read(pages[good])
        return good

    async def write(self, pages: Pages, ranks: Numbers, *, pinned: bool = False) -> Mask:
        clears = self._clears
        good = await self._turn("write", pages.keys)
        good &= pinned or clears == self._clears
        if good.any():
            good[good.copy()] = await self._store.write(pages[good], ranks[good], pinned=pinned)
        for key in listed(pages.keys[good]):
            self._written[key] = pinned
            self._vanished.discard(key)
        return good

    def touch(self, keys: Keys, ranks: Numbers) -> None:
        self._store.touch(keys, ranks)

    async def claim(self, key: Keys) -> bool:
        if self.down:
            return False
        self._written.pop(key.tobytes(), None)
        return await self._store.claim(key) and key.tobytes() not in self._vanished

    async def agree(self, generation: int) -> int | None:
        return None if self.down else await self._store.agree(generation)

    async def discard(self, keys: Keys) -> None:
        if self.down:
            return
        for key in listed(keys):
            self._written.pop(key, None)
        await self._store.discard(keys)

    async def clear(self) -> None:
        if self.down:
            raise StoreError(f"the {self.name} tier is not cleared: it is down")
        self._clears += 1
        self._written = dict.fromkeys(self.pinned_keys, True)
        await self._store.clear()

    async def resize(self, size: int) -> None:
        await self._store.resize(size)  # type: ignore[attr-defined]  # Asked of a disk alone.

    def usage(self) -> StoreUsage:
        usage = self._store.usage()
        return attrs.evolve(usage, errors=usage.errors + self._errors) if self._errors else usage

    async def aclose(self) -> None:
        await self._store.aclose()

    def _present(self, keys: Keys) -> Mask:
        return np.array([key not in self._vanished for key in listed(keys)], np.bool_) & (
            not self.down
        )

    async def _turn(self, kind: str, keys: Keys) -> Mask:
        """Wait for the test's word. Returns the pages that are not to fail."""
        operation = StoreOperation(kind, listed(keys))
        times, after = self._failures.get(kind, (0, 0))
        if times:
            self._failures[kind], operation._good_pages = (times - 1, after), after
        self.pending.append(operation)
        try:
            if kind not in self._held:
                (self.on_start or StoreOperation.complete)(operation)
            await operation._due.wait()
        finally:
            self.pending.remove(operation)
        if self.down:
            operation._good_pages = 0
        if operation._good_pages is None:
            return np.ones(len(keys), np.bool_)
        self._errors += 1
        return np.arange(len(keys)) < operation._good_pages
