"""What every store has to do, checked on a store of your own."""

from __future__ import annotations

import asyncio
import contextlib
import mmap
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import numpy as np

from kvflow.config import checked_stores
from kvflow.errors import ConfigError
from kvflow.stores import custom
from kvflow.stores.deadlines import within
from kvflow.stores.selection import for_the_chain, store_at
from kvflow.stores.staging import keeping, padded
from kvflow.stores.store import GENERATIONS, Pages, Store, adapted

_SECONDS_PER_CHECK = 60.0

_Opener = Callable[[bytes], contextlib.AbstractAsyncContextManager[Store]]


async def check_store(store: str | Callable[[], Any]) -> None:
    """Raises AssertionError, naming the rule, unless a store behaves as kvflow expects.

    Give a `remote_url`, or a function that makes a `kvflow.Store`; if that is `shared`, all that
    it makes must reach the same values. Up to 32 MiB are written, under namespaces of their own.
    """
    if not (isinstance(store, str) or callable(store)):
        raise ConfigError("check_store makes several stores; give it a function, or a remote_url")

    @contextlib.asynccontextmanager
    async def opened(namespace: bytes) -> AsyncIterator[Store]:
        made = store_at(store, 20.0) if isinstance(store, str) else store()
        if isinstance(made, custom.Store) and not isinstance(store, str):
            checked_stores([made])
        one = adapted(for_the_chain(made))
        try:
            await one.open(namespace)
            yield one
        finally:
            await one.aclose()

    async def run(check: Callable[[_Opener, bytes], Awaitable[None]]) -> None:
        namespace = secrets.token_bytes(32)
        await check(opened, namespace)
        async with opened(namespace) as one:
            await one.clear()

    for check in _CHECKS:
        try:
            await within(_SECONDS_PER_CHECK, lambda: run(check))  # noqa: B023 (awaited at once)
        except ConfigError:
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, AssertionError) else repr(error)
            raise AssertionError(f'the store breaks "{check.__doc__}": {cause}') from error


class _Sample:
    """Random pages under random keys."""

    def __init__(self, sizes: list[int]) -> None:
        random = np.random.default_rng()
        self.sizes = np.array(sizes, np.uint64)
        self.keys = random.integers(0, 256, (len(sizes), 32), np.uint8)
        room = padded(self.sizes)
        self._offsets, self._room = np.cumsum(room) - room, int(room.sum())
        self._content = self._memory()
        self._content[:] = np.frombuffer(random.bytes(self._room), np.uint8)

    async def write(self, store: Store, rows: slice = slice(None), *, pinned: bool = False) -> None:
        pages = self._pages(self._content)[rows]
        ranks = np.ones(len(pages), np.uint64)
        written = await keeping(self._content, store.write(pages, ranks, pinned=pinned))
        _expect(written.all(), "a write is refused")

    async def expect(self, store: Store, wanted: Any, rows: slice = slice(None)) -> None:
        """`wanted` says which of `rows` should be there."""
        memory = self._memory()
        pages = self._pages(memory)[rows]
        for call, found in [
            ("contains", await store.contains(pages.keys)),
            ("read", await keeping(memory, store.read(pages))),
        ]:
            _expect(not (~found & wanted).any(), f"{call} misses a value, or gives a damaged one")
            _expect((found == wanted).all(), f"{call} finds a value that should be absent")
        for start, size in zip(self._offsets[rows][found], pages.sizes[found], strict=True):
            place = slice(start, start + size)
            _expect(np.array_equal(memory[place], self._content[place]), "read gives wrong bytes")

    def _memory(self) -> Any:
        return np.frombuffer(mmap.mmap(-1, self._room), np.uint8)

    def _pages(self, memory: Any) -> Pages:
        return Pages(self.keys, self._offsets + np.uint64(memory.ctypes.data), self.sizes)


def _expect(holds: object, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


async def _sizes(opened: _Opener, namespace: bytes) -> None:
    """values of any size come back as they were written"""
    sample = _Sample([1, 4095, 4096, 65_473, 2 << 20, (9 << 20) + 5])
    async with opened(namespace) as store:
        await sample.expect(store, False)
        await sample.write(store)
        await sample.expect(store, True)


async def _batches(opened: _Opener, namespace: bytes) -> None:
    """each name is answered for itself, whichever batch it was written in"""
    sample = _Sample([100, 3000] * 600)
    async with opened(namespace) as store:
        await sample.write(store, slice(0, None, 3))
        await sample.write(store, slice(1, None, 3))
        await sample.expect(store, np.arange(1200) % 3 < 2)
        await sample.expect(store, [False, True, True], slice(701, 698, -1))


async def _rewrites(opened: _Opener, namespace: bytes) -> None:
    """a value can be written twice, touched, deleted twice and written again"""
    sample = _Sample([5000] * 4)
    async with opened(namespace) as store:
        for _ in range(2):
            await sample.write(store)
        store.touch(sample.keys, np.full(4, 2, np.uint64))
        for _ in range(2):
            await store.discard(sample.keys[1:3])
        await sample.expect(store, [True, False, False, True])
        await sample.write(store, slice(1, 2))
        await sample.expect(store, [True, True, False, True])


async def _threads(opened: _Opener, namespace: bytes) -> None:
    """calls may overlap, on the same names too"""

    async def use(store: Store, sample: _Sample) -> None:
        # One of two writes of a name may return first, and leave the work to the other.
        await asyncio.gather(sample.write(store), sample.write(store))
        await asyncio.gather(sample.expect(store, True), sample.expect(store, True))

    samples = [_Sample([40_000] * 16) for _ in range(8)]
    async with opened(namespace) as store:
        uses = [use(store, sample) for sample in samples]
        for outcome in await asyncio.gather(*uses, return_exceptions=True):
            if outcome is not None:
                raise outcome


async def _claims(opened: _Opener, namespace: bytes) -> None:
    """one claim of a value succeeds"""
    sample = _Sample([100] * 2)
    async with opened(namespace) as store:
        await sample.write(store, pinned=True)
        claims = await asyncio.gather(*(store.claim(sample.keys[:1]) for _ in range(8)))
        _expect(sum(claims) == 1, f"{sum(claims)} of 8 succeed")
        await sample.expect(store, [False, True])
        await store.discard(sample.keys)


async def _generations(opened: _Opener, namespace: bytes) -> None:
    """a namespace's generation only rises, and outlives a clear"""
    async with opened(namespace) as store:
        answers = [await store.agree(each) for each in (0, 5, 3, GENERATIONS - 1, 0)]
        await store.clear()
        answers.append(await store.agree(1))
        _expect(answers == [0, 5, 5] + 3 * [GENERATIONS - 1], f"it answers {answers}")


async def _namespaces(opened: _Opener, namespace: bytes) -> None:
    """a clear empties its own namespace, and no other"""
    kept, cleared = _Sample([100] * 3), _Sample([100] * 1100)
    async with opened(namespace) as store:
        await kept.write(store)
    async with opened(secrets.token_bytes(32)) as store:
        await cleared.write(store)
        await store.clear()
        if _can_clear(store):
            await cleared.expect(store, False)
        await store.discard(cleared.keys)
    async with opened(namespace) as store:
        if store.traits.shared:
            await kept.expect(store, True)


async def _sharing(opened: _Opener, namespace: bytes) -> None:
    """what one user of a shared store has done, another sees at once"""
    sample = _Sample([5000] * 3)
    async with opened(namespace) as first:
        if not first.traits.shared:
            return
        async with opened(namespace) as second:
            await sample.expect(second, False)
            await sample.write(first, pinned=True)
            await sample.expect(second, True)
            await first.agree(7)
            _expect(await second.agree(0) == 7, "a generation is not seen")
            _expect(await first.claim(sample.keys[:1]), "a claim fails")
            _expect(not await second.claim(sample.keys[:1]), "a value is claimed twice")


def _can_clear(store: Any) -> bool:
    """A store may leave cleared values to its own eviction."""
    kind = type(getattr(store, "store", None))
    return not issubclass(kind, custom.Store) or (kind.scan, kind.clear) != (
        custom.Store.scan,
        custom.Store.clear,
    )


_CHECKS = [_sizes, _batches, _rewrites, _threads, _claims, _generations, _namespaces, _sharing]
