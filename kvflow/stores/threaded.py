"""A `kvflow.Store` as the chain sees it: on threads, and never near kvflow's own memory."""

from __future__ import annotations

import asyncio
import contextlib
import mmap
import re
import threading
from collections.abc import Callable

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow._native.disk import SEAL_BYTES
from kvflow.errors import KVFlowError, StoreError
from kvflow.stores import custom
from kvflow.stores.custom import StoreBatch
from kvflow.stores.store import GENERATIONS, Keys, Listed, Mask, Numbers, Pages, StoreUsage, Traits
from kvflow.stores.threads import Opening, Workers, in_own_thread

_SMALLEST_MEMORY = 32 << 20  # Untouched, it costs nothing, and its address then seldom changes.
_MOST_WAITING_TOUCHES = 64
_MOST_RISES = 4


@attrs.define
class _Use:
    """What the managers of one process know together about a store that they all use."""

    managers: int = 0
    opening: threading.Lock = attrs.Factory(threading.Lock)
    claiming: threading.Lock = attrs.Factory(threading.Lock)
    recording: threading.Lock = attrs.Factory(threading.Lock)

    def __reduce__(self) -> tuple[type[_Use], tuple[()]]:
        """It rides on the store, which may be sent to another process. Nobody uses it there yet."""
        return _Use, ()


class ThreadedStore:
    def __init__(self, store: custom.Store) -> None:
        self.store = store
        self.name = store.name
        self.traits = Traits(
            store.name, bool(store.shared), False, False, False, seconds_to_clear=300.0
        )
        self._use: _Use = vars(store).setdefault("_kvflow_use", _Use())
        self._namespace = ""
        self._opening: Opening[None] | None = None
        self._askers, self._readers, self._writers = (
            Workers(f"kvflow-{store.name}-{lane}", store.threads)
            for lane in ("ask", "read", "write")
        )
        self._toucher = Workers(f"kvflow-{store.name}-touch", 1)
        self._per_thread = threading.local()
        self._writes: set[asyncio.Future[Mask]] = set()
        self._clears = self._errors = 0
        self._generations: dict[str, int] = {}

    async def open(self, namespace: bytes) -> None:
        self.switch(namespace)
        self._opening = Opening(self._open, lambda _: self._close())
        try:
            await self._opening.result()
        except KVFlowError:
            raise
        except Exception as error:
            cause = type(error).__name__
            raise StoreError(f"the store {self.name!r} cannot be opened: {cause}") from error

    def switch(self, namespace: bytes) -> None:
        self._namespace = namespace[:16].hex()

    async def contains(self, keys: Keys) -> Mask:
        return await self._askers.run(self._contains, keys)

    async def refresh(self, keys: Keys, sizes: Numbers) -> Mask:
        return await self.contains(keys)

    async def read(self, pages: Pages) -> Mask:
        return await self._readers.run(self._read, pages)

    async def write(self, pages: Pages, ranks: Numbers, *, pinned: bool = False) -> Mask:
        writing = self._writers.run(self._write, pages, ranks, pinned, self._clears)
        self._writes.add(writing)
        writing.add_done_callback(self._writes.discard)
        return await writing

    def touch(self, keys: Keys, ranks: Numbers) -> None:
        cares = type(self.store).touch is not custom.Store.touch
        if cares and self._opening and self._toucher.unfinished < _MOST_WAITING_TOUCHES:
            self._toucher.run(self._touch, self._batch(keys, ranks=ranks.copy()))

    async def discard(self, keys: Keys) -> None:
        await self._askers.run(self.store.delete, self._batch(keys))

    async def claim(self, key: Keys) -> bool:
        return await self._askers.run(self._claim, key)

    async def agree(self, generation: int) -> int | None:
        namespace = self._namespace
        if self.traits.shared or generation > self._generations.get(namespace, -1):
            self._generations[namespace] = await self._askers.run(
                self._agree, namespace, generation
            )
        return self._generations[namespace]

    async def clear(self) -> None:
        self._clears += 1
        if self._writes:
            await asyncio.wait(self._writes)
        await in_own_thread(lambda: self.store.clear(self._namespace))

    async def survey(self, take: Callable[[Listed], None]) -> None:
        """List every namespace's pages. `take` is called on another thread."""

        def work() -> None:
            for batch in custom.scanned(self.store, ""):
                if re.fullmatch("[0-9a-f]{32}", batch.namespace):
                    sizes = np.maximum(batch.sizes, SEAL_BYTES + 1) - np.uint64(SEAL_BYTES)
                    take(Listed(batch.namespace, batch.keys, sizes))

        await in_own_thread(work)

    def usage(self) -> StoreUsage:
        return StoreUsage(self.store.capacity_bytes, self.store.used_bytes, errors=self._errors)

    async def aclose(self) -> None:
        opening, self._opening = self._opening, None
        for workers in (self._askers, self._readers, self._writers, self._toucher):
            workers.close()
        if opening is not None:
            await opening.aclose()

    def _batch(self, keys: Keys, **facts: object) -> StoreBatch:
        return StoreBatch(self._namespace, keys.copy(), **facts)  # type: ignore[arg-type]

    def _memory(self, pages: Pages) -> NDArray[np.uint8]:
        size = custom.sealed_size(pages)
        memory: NDArray[np.uint8] | None = getattr(self._per_thread, "memory", None)
        if memory is None or len(memory) < size:
            mapped = mmap.mmap(-1, max(2 * size, _SMALLEST_MEMORY), mmap.MAP_PRIVATE)
            memory = self._per_thread.memory = np.frombuffer(mapped, np.uint8)
        return memory

    def _open(self) -> None:
        with self._use.opening:
            if not self._use.managers:
                self.store.open()
            self._use.managers += 1

    def _close(self) -> None:
        with self._use.opening:
            self._use.managers -= 1
            if not self._use.managers:
                self.store.close()

    def _contains(self, keys: Keys) -> Mask:
        return custom.as_mask(self.store.contains(self._batch(keys)), len(keys))

    def _read(self, pages: Pages) -> Mask:
        batch = self._batch(pages.keys)
        verified = custom.read_sealed(self.store, batch, pages, self._memory(pages))
        if not verified.all():
            # A damaged value has to go, or the page would never be written again.
            missing = pages.keys[~verified]
            if len(damaged := missing[self._contains(missing)]):
                self._errors += len(damaged)
                self.store.delete(self._batch(damaged))
        return verified

    def _write(self, pages: Pages, ranks: Numbers, pinned: bool, clears: int) -> Mask:
        if clears != self._clears:
            return np.zeros(len(pages), np.bool_)
        batch = self._batch(pages.keys, ranks=ranks.copy(), temporary=pinned)
        return custom.write_sealed(self.store, batch, pages, self._memory(pages))

    def _touch(self, batch: StoreBatch) -> None:
        try:
            self.store.touch(batch)
        except Exception:
            self._errors += 1

    def _claim(self, key: Keys) -> bool:
        with self._use.claiming:
            return bool(self.store.claim(self._batch(key)))

    def _agree(self, namespace: str, generation: int) -> int:
        """A later generation empties every manager's memory, so it must be given twice."""
        for _ in range(_MOST_RISES):
            is_new = generation > self._generations.get(namespace, 0)
            with self._use.recording if is_new else contextlib.nullcontext():
                recorded = int(self.store.agree(namespace, generation))
            if recorded == generation:
                return recorded
            if not generation < recorded < GENERATIONS:
                break
            generation = recorded
        raise ValueError("the store does not keep the generation that it is told")
