"""The manager's side of the stores: what is looked up, loaded and written, and when."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Coroutine
from functools import partial
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow._native import core
from kvflow.layout.page_map import Slots
from kvflow.runtime.copies import Copies
from kvflow.runtime.generations import Generations
from kvflow.runtime.progress import Clock, Progress
from kvflow.runtime.repair import Repair
from kvflow.runtime.room import DEVICE, HOST, Room
from kvflow.runtime.shard import Shard
from kvflow.runtime.tasks import Tasks, detach
from kvflow.stores.store import Keys, Mask, Numbers
from kvflow.stores.threads import Workers

_WRITERS = 3
_BATCH_BYTES = 32 << 20
_PATIENCE = 1.0  # Seconds for which a backlog of writes may hold up requests.
_PATIENCE_TICKS = 20  # Each counts the same however late it comes, so a busy loop blames no store.
_DEPTH_BITS = 20
_PAGES_WORTH_A_THREAD = 512  # Fewer are hashed in the time that handing them over would take.


@attrs.define(eq=False)
class Parcel:
    """One request's own pages in one store, under keys that only `secret` gives.

    In a shared store, the keys also cover the request's tokens, scope and generation.
    """

    store: int
    secret: bytes
    tokens: int
    keys: Keys | None = None
    """Set while it is this manager's to discard."""


def ranks_of(seconds: NDArray[np.float64] | float, depths: Numbers) -> Numbers:
    """Older first, and within one use the tail first."""
    last = (1 << _DEPTH_BITS) - 1
    milliseconds = np.asarray(np.multiply(seconds, 1000), dtype=np.uint64)
    ranks: Numbers = milliseconds << np.uint64(_DEPTH_BITS) | last - np.minimum(depths, last)
    return ranks


class Offload:
    """Every whole block is written through, behind the requests, soon after it is published."""

    def __init__(
        self,
        room: Room,
        shard: Shard,
        copies: Copies,
        generations: Generations,
        tasks: Tasks,
        clock: Clock,
        progress: Progress,
    ) -> None:
        self._books, self._block = room.books, room.config.tokens_per_block
        self._groups = len(room.layout.groups)
        self._shard, self._stores, self._copies = shard, shard.stores, copies
        self._generations, self._tasks = generations, tasks
        self._clock, self._progress = clock, progress
        self.traits = traits = shard.stores.traits
        self.hand_off_store = next((n for n, one in enumerate(traits) if one.shared), None)
        self.spill_store = next((n for n, one in enumerate(traits) if one.pins), None)
        self.pages_held = [0] * len(traits)
        """By store, the pages of this manager's parcels."""
        self.counters = shard.stores.counters
        self._local = all(one.instant and not one.shared for one in traits)
        self.repair = Repair(room.books, tasks, progress, self.hand_off_store is not None)
        self._hasher = Workers("kvflow-keys", 1)
        self._writers = self._errands = 0
        self._has_taker = False
        """Whether a writer is about to take the queue, so that another would find it empty."""
        self._patience: asyncio.TimerHandle | None = None
        if traits:
            copies.on_work.append(self._start_writer)
            self._books.set_disk_size(room.config.disk_size)

    @property
    def idle(self) -> bool:
        return not (self._writers or self._errands or self._books.has_unstored)

    def stop(self) -> None:
        self.repair.stop()
        self._hasher.close()

    async def learn_generation(self) -> bool:
        """Returns False if this manager was cleared or revised meanwhile."""
        before = self._generations.own_changes
        if not (self._local and self._generations.known):
            await detach()
            await self._generations.agree()
        return before == self._generations.own_changes

    # Prefixes.

    async def look_up(self, sequence: core.Sequence, limit: int) -> int:
        """Note on `sequence` which pages of its first `limit` tokens a store has.

        If memory has all that a store could, none is asked, and this returns that many tokens.
        """
        books, generations = self._books, self._generations
        if not self._local:
            await detach()
        else:
            await self.learn_generation()
        while True:
            changes = generations.changes
            storable = min(limit, sequence.known // self._block * self._block)
            if in_memory := books.probe(sequence, limit) >= storable and books.has_encoder(
                sequence
            ):
                if not self._local:
                    await generations.agree()
            else:
                found, own = await self._while_agreeing(self._ask_for(sequence, limit))
            if changes == generations.changes:
                break
        if in_memory:
            return storable
        sequence.set_stored(np.ascontiguousarray(found[:own]))
        sequence.set_encoder_stored(np.ascontiguousarray(found[own:]))
        return 0

    async def _ask_for(self, sequence: core.Sequence, limit: int) -> tuple[Mask, int]:
        """Which of its pages a store has, and how many of those rows are not its encoder's."""
        books, blocks = self._books, -(-limit // self._block)
        if not self._local and blocks * self._groups >= _PAGES_WORTH_A_THREAD:
            hashing = books.begin_hashing(sequence, blocks)
            await self._hasher.run(hashing.run)
            books.end_hashing(sequence, hashing)
        keys = books.block_keys(sequence, blocks)
        own = len(keys)
        if sequence.encoder_length:
            keys = np.concatenate([keys, books.encoder_keys(sequence)])
        return await self._stores.lookup(self._generations.keys(keys)), own

    async def _while_agreeing(self, work: Coroutine[Any, Any, Any]) -> Any:
        """News of a clear costs no round trip of its own."""
        if self._local:
            return await work
        agreeing = asyncio.create_task(self._generations.agree())  # A task group costs far more.
        try:
            result = await work
            await agreeing
        except (Exception, asyncio.CancelledError):
            agreeing.cancel()
            raise
        return result

    async def load_hit(self, sequence: core.Sequence) -> NDArray[np.uint8]:
        """For each page that only a store has: 1 + the store that it came from, or 0."""
        keys, slots = self._books.slots_to_load(sequence)
        return await self._load(sequence, self._generations.keys(keys), slots)

    async def _load(self, sequence: core.Sequence, keys: Keys, slots: Slots) -> NDArray[np.uint8]:
        ticket = self._books.hold_pages(sequence, True)
        try:
            await detach()
            sources = await self._stores.load(self._shard.pages(keys, slots, DEVICE))
        except (Exception, asyncio.CancelledError):
            self._copies.finish(ticket)
            raise
        self._copies.finish(ticket)
        return sources

    def touch(self, sequence: core.Sequence) -> None:
        keys = self._books.block_keys(sequence, sequence.committed // self._block)
        if len(keys):
            groups, now = self._groups, self._clock.wall_epoch + self._books.now
            depths = np.arange(len(keys), dtype=np.uint64) // np.uint64(groups) + np.uint64(1)
            lags = self._books.disk_lags(sequence, len(keys) // groups).repeat(groups)
            self._stores.touch(self._generations.keys(keys), ranks_of(now - lags, depths))
        if sequence.encoder_length and not sequence.needs_encoder:
            keys = self._generations.keys(self._books.encoder_keys(sequence))
            now = self._clock.wall_epoch + self._books.now
            self._stores.touch(keys, ranks_of(now, np.zeros(len(keys), np.uint64)))

    # Parcels.

    def _parcel_slots(self, sequence: core.Sequence, parcel: Parcel) -> tuple[Keys, Slots]:
        if not self.traits[parcel.store].shared:  # A suspended request outlives a clear.
            return self._books.own_slots(sequence, parcel.secret, parcel.tokens)
        secret = parcel.secret + self._books.fingerprint(sequence)
        keys, slots = self._books.own_slots(sequence, secret, parcel.tokens)
        return self._generations.keys(keys), slots

    def _own(self, parcel: Parcel, keys: Keys) -> None:
        if parcel.keys is None:
            parcel.keys = keys
            self.pages_held[parcel.store] += len(keys)

    def disown(self, parcel: Parcel) -> Keys | None:
        keys, parcel.keys = parcel.keys, None
        self.pages_held[parcel.store] -= 0 if keys is None else len(keys)
        return keys

    async def save_parcel(self, sequence: core.Sequence, parcel: Parcel) -> bool:
        """All of it, or none."""
        keys, slots = self._parcel_slots(sequence, parcel)
        ticket = self._books.hold_pages(sequence, False)
        self._errands += 1  # It outlasts its ticket, and may leave pinned pages to discard.
        await detach()
        saved = await self._stores.save(
            self._shard.pages(keys, slots, DEVICE),
            ranks_of(time.time(), np.zeros(len(keys), np.uint64)),
            on_host=False,
            staged=partial(self._staged, ticket),
            pinned=True,
            only=parcel.store,
        )
        if saved.all():
            self._own(parcel, keys)
        else:
            await self._stores.discard(keys)
        self._errands -= 1
        self._progress.changed.notify()
        return parcel.keys is not None

    async def load_parcel(self, sequence: core.Sequence, parcel: Parcel) -> bool:
        """Whether every page came, and to this request alone."""
        keys, slots = self._parcel_slots(sequence, parcel)
        self._own(parcel, keys)
        loaded = bool((await self._load(sequence, keys, slots)).all())
        # At the very start of a chunk, a model with no other attention has no page to claim.
        if loaded and len(keys) and self.traits[parcel.store].shared:
            return await self._stores.claim(keys[:1], parcel.store)
        return loaded

    def discard(self, parcel: Parcel) -> None:
        async def work(keys: Keys) -> None:
            await detach()
            await self._stores.discard(keys)
            self._errands -= 1
            self._progress.changed.notify()

        if (keys := self.disown(parcel)) is not None and not self._tasks.stopped:
            self._errands += 1
            self._tasks.run(work(keys))

    # Writing through.

    def held_up(self) -> None:
        """A request waits for room. If a slow store is why, its pages will soon go unwritten."""
        if self._patience is None and self._writers:
            self._shed_after(_PATIENCE_TICKS)

    def _shed_after(self, ticks: int) -> None:
        if ticks:
            again = partial(self._shed_after, ticks - 1)
            self._patience = self._tasks.later(_PATIENCE / _PATIENCE_TICKS, again)
            return
        self._books.set_shedding(True)
        self._progress.advance()

    def _start_writer(self) -> None:
        if self._has_taker or self._writers == _WRITERS or self._tasks.stopped:
            return
        if self._books.has_unstored:
            self._writers += 1
            self._has_taker = True
            self._tasks.run(self._write())

    async def _write(self) -> None:
        await detach()
        while True:
            await self.learn_generation()
            self._has_taker = False
            if (batch := self._books.take_writes(_BATCH_BYTES)) is None:
                break
            ticket, tier, (keys, slots), used_at, depths = batch
            self._start_writer()
            await self._stores.save(
                self._shard.pages(self._generations.keys(keys), slots, tier),
                ranks_of(self._clock.wall_epoch + used_at, depths),
                on_host=tier == HOST,
                staged=partial(self._staged, ticket),
            )
            if self._has_taker or not self._books.has_unstored:
                break
            self._has_taker = True
            await detach()  # A store that is backing off answers without ever waiting.
        self._writers -= 1
        if not self._writers and self._patience is not None:
            self._patience.cancel()
            self._patience = None
            self._books.set_shedding(False)
        self._progress.advance()

    def _staged(self, ticket: int) -> None:
        self._copies.finish(ticket)
        self._progress.advance()
