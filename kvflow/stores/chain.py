"""The stores as the manager sees them."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

import anyio
import numpy as np
from numpy.typing import NDArray

from kvflow.devices.device import Device
from kvflow.errors import InvalidArgumentError, KVFlowError, StoreError
from kvflow.stores.deadlines import within
from kvflow.stores.link import SLOWEST_RATE, Link, StoreCounters
from kvflow.stores.loads import Loads
from kvflow.stores.passage import Passage
from kvflow.stores.saves import Save, Saves
from kvflow.stores.store import Keys, Mask, MemoryPages, Numbers, Store

__all__ = ["StoreChain", "StoreCounters"]


class StoreChain:
    """Stores, nearest first. Only `open`, `clear` and `resize` raise: elsewhere a fault is a miss.

    `timeout` bounds, in seconds, how long a store may make no progress.
    """

    def __init__(
        self,
        device: Device,
        stores: Sequence[Store],
        *,
        namespace: bytes,
        largest_page: int,
        timeout: float,
    ) -> None:
        self._links = [Link(store, timeout) for store in stores]
        self.traits = [link.traits for link in self._links]
        self._namespace = namespace
        self._timeout = timeout
        self._upkeep_seconds = max(4 * timeout, 5.0)  # To open, clear or resize: a disk must sync.
        self._passage = Passage(device, largest_page, timeout)
        self._loads = Loads(self._passage, self._links, timeout)
        self._saves = Saves(self._passage, self._links)

    async def open(self) -> None:
        """Open every store, or none."""
        try:
            for link in self._links:
                work = functools.partial(link.store.open, self._namespace)
                seconds = self._upkeep_seconds + link.traits.seconds_to_open
                await _bounded(work, f"opening the {link.traits.name} tier", seconds)
            seconds = self._upkeep_seconds + self._passage.size / SLOWEST_RATE
            await _bounded(self._passage.open, "allocating the stores' staging", seconds)
        except asyncio.CancelledError:
            await _to_the_end(self._close(self._upkeep_seconds))  # An open may still be running.
            raise
        except Exception:
            await self.aclose()
            raise

    async def switch(self, namespace: bytes) -> None:
        """Later calls go to this namespace, and running ones to either. It does not yield."""
        self._namespace = namespace
        for link in self._links:
            link.switch(namespace)

    async def lookup(self, keys: Keys) -> Mask:
        """Which keys some store has, or is being given. Instant stores do not yield."""
        found = np.zeros(len(keys), np.bool_)
        for outgoing in self._passage.outbox.find(keys):
            found[outgoing.rows] = True
        for link in self._links:
            if not (
                link.agreement.holds or (self._passage.is_open and await link.agreement.renew())
            ):
                continue
            wanted = link.without_stuck(keys, ~found)
            if (count := np.count_nonzero(wanted)) and self._loads.is_readable(link):
                rows = wanted if count < len(keys) else slice(None)
                if (held := await link.contains(keys[rows])) is not None:
                    found[rows] = held
        return found

    async def load(self, pages: MemoryPages) -> NDArray[np.uint8]:
        """Bring verified pages to the device. Gives for each 1 + its store's index, or 0."""
        return await self._loads.load(pages)

    def save(
        self,
        pages: MemoryPages,
        ranks: Numbers,
        *,
        on_host: bool,
        staged: Callable[[], None] | None = None,
        pinned: bool = False,
        only: int | None = None,
    ) -> Coroutine[Any, Any, Mask]:
        """Write pages to every store that lacks them, or to the one whose index is `only`.

        True where one has the page. `staged` is called once, when the source is no longer read.
        This is no `async def`, so that a `clear` also voids a save whose task has not begun.
        """
        save = Save(pages, ranks, on_host, pinned, self._saves.clears, staged)
        return self._saves.run(save, self._links if only is None else self._links[only : only + 1])

    def touch(self, keys: Keys, ranks: Numbers) -> None:
        """Raise ranks, also of pages that a running save has yet to write."""
        self._saves.touch(keys, ranks)

    async def discard(self, keys: Keys) -> None:
        for link in self._links:
            await link.discard(keys)

    async def claim(self, key: Keys, index: int) -> bool:
        """Remove one page from one store. True for exactly one caller among all processes."""
        return self._passage.is_open and await self._links[index].claim(key.reshape(1, -1))

    async def agree(self, generation: int) -> tuple[int, bool]:
        """Have every store record `generation`, unless it has a higher one.

        Returns the highest generation, and whether every store answered. Each answer was asked
        for after this call began. Only a shared store, or a record to write, makes it yield.
        A store that does not answer serves and takes no prefix until it does.
        """
        if not self._passage.is_open:
            return generation, False
        asked = [link.agreement.tell_soon(generation) for link in self._links if link.traits.shared]
        answers = [
            await link.agreement.tell(generation) for link in self._links if not link.traits.shared
        ]
        answers += [await answer for answer in asked]
        return max([generation, *filter(None, answers)]), None not in answers

    async def clear(self) -> None:
        """Clear every store, and void the running saves.

        Raises StoreError if a store cannot, once the others have.
        """
        self._saves.clears += 1
        self._passage.outbox.clear()
        clearing = [
            _bounded(
                link.store.clear,
                f"clearing the {link.traits.name} tier",
                self._upkeep_seconds + link.traits.seconds_to_clear,
            )
            for link in self._links
        ]
        for outcome in await asyncio.gather(*clearing, return_exceptions=True):
            if outcome is not None:
                raise outcome

    async def resize(self, index: int, size: int) -> None:
        store: Any = self._links[index].store
        if not store.traits.resizable:
            raise InvalidArgumentError(f"the {store.name} tier cannot be resized from here")
        seconds = self._upkeep_seconds + store.traits.seconds_to_clear
        await _bounded(lambda: store.resize(size), f"resizing the {store.name} tier", seconds)

    def counters(self) -> dict[str, StoreCounters]:
        return {link.traits.name: link.counters() for link in self._links}

    async def aclose(self) -> None:
        """Give running writes one timeout to end, and the stores another to close.

        A cancellation takes effect only after that.
        """
        await _to_the_end(self._close(max(self._timeout, 1.0)))

    async def _close(self, patience: float) -> None:
        self._passage.stop()
        if running := [task for link in self._links for task in link.tasks]:
            with contextlib.suppress(TimeoutError):
                await within(self._timeout, lambda: asyncio.wait(running))
        for link in self._links:
            link.cancel()
        try:
            self._passage.close()
        finally:
            await asyncio.gather(*(link.aclose(patience) for link in self._links))


async def _bounded(work: Callable[[], Awaitable[None]], action: str, seconds: float) -> None:
    try:
        await within(seconds, work)
    except TimeoutError:
        raise StoreError(
            f"{action} did not end in {seconds:.0f} s. Check its health, or raise io_timeout"
        ) from None
    except KVFlowError:
        raise
    except Exception as error:
        raise StoreError(f"{action} failed with {type(error).__name__}; try again") from error


async def _to_the_end(work: Coroutine[Any, Any, None]) -> None:
    """Await `work`, which has its own deadline, and only then pass on a cancellation."""
    task, cancelled = asyncio.create_task(work), None
    with anyio.CancelScope(shield=True):
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancelled = error
    if cancelled is not None:
        raise cancelled
    task.result()
