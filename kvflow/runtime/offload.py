"""The manager's side of the disk and remote tiers: what is looked up, loaded and written when."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kvflow._native import core
from kvflow.config import Config
from kvflow.runtime.copies import DEVICE, HOST, Tiers
from kvflow.runtime.tasks import Tasks, detach
from kvflow.stores.chain import Stores
from kvflow.stores.store import Keys, Numbers, Pages, Store

REMOTE = 3  # In the result of Stores.load.
_WRITERS = 3
_BATCH_BYTES = 32 << 20
_PATIENCE = 1.0  # Seconds for which a backlog of writes may hold up requests.
_DEPTH_BITS = 20


def configured_stores(config: Config) -> list[Store]:
    stores: list[Store] = []
    if config.disk_path is not None:
        from kvflow.stores.disk import DiskStore

        stores.append(DiskStore(config.disk_path, config.disk_size))
    if config.remote_url is not None:
        from kvflow.stores.valkey.store import RemoteStore

        stores.append(RemoteStore(config.remote_url, timeout=config.io_timeout / 2))
    return stores


def _ranks(seconds: NDArray[np.float64] | float, depths: Numbers) -> Numbers:
    """Older first, and within one use the tail first."""
    last = (1 << _DEPTH_BITS) - 1
    milliseconds = np.asarray(np.multiply(seconds, 1000), dtype=np.uint64)
    ranks: Numbers = milliseconds << np.uint64(_DEPTH_BITS) | last - np.minimum(depths, last)
    return ranks


class Archive:
    """Every whole block is written through, behind the requests, soon after it is published."""

    def __init__(self, config: Config, tiers: Tiers, tasks: Tasks, stores: Sequence[Store]) -> None:
        self.names = [store.name for store in stores]
        self.stores = Stores(
            tiers.device,
            stores,
            namespace=tiers.layout.identity,
            largest_page=tiers.layout.largest_page,
            timeout=config.io_timeout,
        )
        self._tiers, self._books, self._tasks = tiers, tiers.books, tasks
        self._block = config.tokens_per_block
        tiers.tell_time()  # The books' clock began before the pools were mapped.
        self._wall_epoch = time.time() - self._books.now
        self._writers = 0
        self._patience: asyncio.TimerHandle | None = None
        self._clears_begun = self._clears_ended = 0
        tiers.on_work.append(self._start_writer)
        self._books.set_disk_size(config.disk_size)

    @property
    def idle(self) -> bool:
        return not self._writers and not self._books.has_unstored

    def _pages(self, ranges: tuple[Keys, Numbers, Numbers], tier: int = DEVICE) -> Pages:
        keys, offsets, sizes = ranges
        return Pages(keys, offsets + np.uint64(self._tiers.address(tier)), sizes)

    async def look_up(self, sequence: core.Sequence, limit: int) -> int:
        """Note on `sequence` which pages of its first `limit` tokens a store has.

        If memory has all that a store could, none is asked, and this returns that many tokens.
        """
        storable = min(limit, sequence.known // self._block * self._block)
        if self._books.probe(sequence, limit) >= storable:
            return storable
        keys = self._books.block_keys(sequence, -(-limit // self._block))
        clears = self._clears_ended
        if "remote" in self.names:
            await detach()
        found = await self.stores.lookup(keys)
        if self._clears_begun == clears:
            sequence.set_stored(np.ascontiguousarray(found))
        return 0

    async def load_hit(self, sequence: core.Sequence) -> NDArray[np.uint8]:
        """The tier that each missing page came from, or 0."""
        return await self.stores.load(self._pages(self._books.pages_to_load(sequence)))

    async def load_own(
        self, sequence: core.Sequence, secret: bytes, tokens: int
    ) -> tuple[Keys, bool]:
        """Load what `save_own` wrote. Returns its keys, and whether every page came."""
        pages = self._pages(self._books.own_pages(sequence, secret, tokens))
        return pages.keys, bool((await self.stores.load(pages)).all())

    async def save_own(
        self, sequence: core.Sequence, secret: bytes, tokens: int, store: str
    ) -> Keys | None:
        """Write one request's pages under private keys. Returns those, or None after a failure."""
        pages = self._pages(self._books.own_pages(sequence, secret, tokens))
        ticket = self._books.lend(sequence)
        await detach()
        ranks = _ranks(time.time(), np.zeros(len(pages), np.uint64))
        saved = await self.stores.save(
            pages,
            ranks,
            on_host=False,
            staged=partial(self._staged, ticket),
            pinned=True,
            only=store,
        )
        if saved.all():
            return pages.keys
        await self.stores.discard(pages.keys)
        return None

    def discard(self, keys: Keys) -> None:
        async def work() -> None:
            try:
                await detach()
                await self.stores.discard(keys)
            finally:
                self._writer_ended()

        if not self._tasks.stopped:
            self._writers += 1
            self._tasks.run(work())

    def touch(self, sequence: core.Sequence) -> None:
        keys = self._books.block_keys(sequence, sequence.committed // self._block)
        if len(keys):
            groups = len(self._tiers.layout.groups)
            depths = np.arange(len(keys), dtype=np.uint64) // np.uint64(groups) + np.uint64(1)
            lags = self._books.disk_lags(sequence, len(keys) // groups).repeat(groups)
            self.stores.touch(keys, _ranks(self._wall_epoch + self._books.now - lags, depths))

    async def clear(self) -> None:
        """Lookups that overlap this find nothing."""

        async def work() -> None:
            try:
                await self.stores.clear()
            finally:
                self._clears_ended += 1

        self._clears_begun += 1
        await self._tasks.call(work)

    def held_up(self) -> None:
        """A request waits for room. If a slow store is why, its pages will soon go unwritten."""
        if self._patience is None and not self.idle:
            self._patience = asyncio.get_running_loop().call_later(_PATIENCE, self._shed)

    def _shed(self) -> None:
        self._books.set_shedding(True)
        self._tiers.on_completion()

    def _start_writer(self) -> None:
        if self._writers < _WRITERS and self._books.has_unstored and not self._tasks.stopped:
            self._writers += 1
            self._tasks.run(self._write())

    async def _write(self) -> None:
        try:
            await detach()
            while self._books.has_unstored:
                if (batch := self._books.take_unstored(_BATCH_BYTES)) is None:
                    break
                ticket, on_host, ranges, used_at, depths = batch
                self._start_writer()
                await self.stores.save(
                    self._pages(ranges, HOST if on_host else DEVICE),
                    _ranks(self._wall_epoch + used_at, depths),
                    on_host=on_host,
                    staged=partial(self._staged, ticket),
                )
                await detach()  # A store that is backing off answers without ever waiting.
        finally:
            self._writer_ended()

    def _writer_ended(self) -> None:
        self._writers -= 1
        if not self._writers and self._patience is not None:
            self._patience.cancel()
            self._patience = None
            self._books.set_shedding(False)
        self._tiers.on_completion()

    def _staged(self, ticket: int) -> None:
        self._books.finish(ticket, True)
        self._tiers.check_device()
        self._tiers.on_completion()
