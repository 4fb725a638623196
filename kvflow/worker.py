"""One set of books for many ranks: a rank's side."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
from collections.abc import Awaitable
from typing import Any, Self

import attrs
import numpy as np

from kvflow.config import Config
from kvflow.devices.device import ArrayView, Route
from kvflow.errors import (
    ConfigError,
    DeviceError,
    InvalidArgumentError,
    InvalidStateError,
    KVFlowError,
    ManagerClosedError,
)
from kvflow.layout.page_map import Slots
from kvflow.runtime.arguments import checked_count
from kvflow.runtime.gate import Gate
from kvflow.runtime.orders import COUNTERS, FAILURE, Orders, Report, packed, unpacked
from kvflow.runtime.ranked_shard import terms
from kvflow.runtime.room import Room
from kvflow.runtime.shard import LocalShard
from kvflow.stores.selection import configured_stores
from kvflow.stores.store import Keys, Numbers, Store
from kvflow.tables import IndptrTables, PaddedTables, ReceivedTables


class Worker:
    """Owns one rank's shard in every tier, and does what the scheduler's `Ranks` order.

    `config` is the manager's, but for the model's shard, the device and the disk's folder.
    `tensors` is as for a KVCacheManager. Use it in `async with`, or enter it in a Runner.
    """

    def __init__(self, config: Config, rank: int, *, tensors: Any = None) -> None:
        if not isinstance(config, Config):
            raise ConfigError("a worker takes a Config; pass kvflow.Config(model, ...)")
        self._rank = checked_count("rank", rank)
        self._shard = LocalShard.of(config, self._make_stores(config), tensors)
        self._room: Room = self._shard.room
        self._stores = self._shard.stores
        self._tables = ReceivedTables(self._shard.mirror)
        self._gate, self._stack = Gate(), contextlib.AsyncExitStack()
        self._tasks: set[asyncio.Task[None]] = set()
        self._results: list[tuple[int, Any]] = []
        self._serial = self._fenced = 0
        self._mask = np.zeros(32, np.uint8)
        self._counters_changed = True
        self._opened = False

    def _make_stores(self, config: Config) -> list[Store]:
        """The simulator puts its own in their place."""
        return configured_stores(config)

    async def __aenter__(self) -> Self:
        if self._opened:
            raise ManagerClosedError("a worker opens only once; make a new one")
        self._opened = True
        async with contextlib.AsyncExitStack() as stack:
            await self._shard.open(stack)
            self._stack = stack.pop_all()
        self._loop = asyncio.get_running_loop()
        self._gate.open()
        return self

    async def __aexit__(self, *error: object) -> None:
        """Close the manager first, so that its last writes are made."""
        self._gate.close()
        async with self._stack:
            for task in self._tasks:
                task.cancel()
            if self._tasks:
                await asyncio.wait(self._tasks)

    @property
    def config(self) -> Config:
        return self._room.config

    def execute(self, orders: Orders) -> None:
        """Start what a message orders. Give it every message, in order, and enqueue a message's
        forward pass after this call and before the next.
        """
        self._gate.check()
        try:
            serial, fenced, listed, tables = orders
            in_turn = serial == self._serial + 1
        except (TypeError, ValueError):
            raise InvalidArgumentError("execute takes what Ranks.orders returned") from None
        if not in_turn:
            raise InvalidStateError(
                f"this is message {serial!r}, and the next is {self._serial + 1}; give a worker "
                "each message of one Ranks once, in order"
            )
        self._serial = serial
        try:
            if fenced:
                passed = functools.partial(self._fence_passed, serial)
                if not self._shard.fence(self.config.stream, passed):
                    passed(None)
            for number, name, *arguments in listed:
                work = getattr(self, f"_on_{name}")(number, *map(unpacked, arguments))
                if work is not None:
                    task = self._loop.create_task(self._answer_with(number, work))
                    self._tasks.add(task)
                    task.add_done_callback(self._tasks.discard)
            self._tables.apply(tables)
        except KVFlowError as error:
            self._fail(error)
            raise

    def report(self) -> Report:
        """What has ended since the last report, for `Ranks.accept`. Send every one."""
        self._gate.check_thread()
        if self._counters_changed and self._stores.traits:
            self._counters_changed = False
            counters = tuple(map(attrs.astuple, self._stores.counters().values()))
            self._results.insert(0, (COUNTERS, counters))
        results, self._results = tuple(self._results), []
        return self._rank, self._fenced, results

    def tables(
        self, layer: int, *, draft: bool = False, buffer: str | None = None, on_device: bool = False
    ) -> PaddedTables | IndptrTables:
        """As `Batch.tables`, for the batch and in the form of the last message that had one."""
        self._gate.check()
        group = self._room.layout.placement(layer, draft, buffer).group
        return self._tables.get(group, on_device, self.config.stream)

    def pool(
        self, layer: int, *, draft: bool = False, scales: bool = False, buffer: str | None = None
    ) -> ArrayView:
        """As `KVCacheManager.pool`."""
        self._gate.check_open()
        return self._shard.pool(layer, draft, scales, buffer)

    def _fail(self, error: Exception) -> None:
        if not self._gate.failed:
            self._results.insert(0, (FAILURE, str(error)))
            self._gate.fail(error)

    def _answer(self, number: int | None, result: Any) -> None:
        if self._shard.failure is not None:
            self._fail(self._shard.failure)
        if number is not None:
            self._results.append((number, packed(result)))

    async def _answer_with(self, number: int | None, work: Awaitable[Any]) -> None:
        try:
            self._answer(number, await work)
        except KVFlowError as error:
            self._answer(number, error)
        except Exception as error:
            self._fail(error)
        self._counters_changed = True

    def _fence_passed(self, serial: int, error: DeviceError | None) -> None:
        if error is None:
            self._fenced = max(self._fenced, serial)
        elif self._gate.refusal is None:
            self._fail(error)

    # The orders. One that returns an awaitable is answered with its result. They start in order.

    def _on_begin(self, _: None, identity: bytes, agreed: Any) -> None:
        own = terms(self._room, self._stores.traits)
        for name, value in agreed:
            if own[name] != value:
                raise ConfigError(
                    f"rank {self._rank} has {own[name]} as its {name}, and the manager {value}; "
                    "give them the same settings, sizes in tokens, and Ranks the tensors' pages"
                )
        # The manager's keys name its own shard, and this turns them into this rank's.
        shard = self._room.shard_identity()
        if self._rank and (shard == identity or not self.config.model.shard_id):
            # Its config does not tell its heads from another rank's, so its number must.
            shard = hashlib.sha256(shard + self._rank.to_bytes(8, "little")).digest()
        self._mask = np.frombuffer(identity, np.uint8) ^ np.frombuffer(shard, np.uint8)

    def _on_revise(self, _: None, revision: str) -> Awaitable[None]:
        self._room.set_revision(revision)
        return self._shard.change_revision()

    def _on_copy(self, number: int, route: int, moves: bytes) -> None:
        done = functools.partial(self._answer, number)
        try:
            if not self._shard.copy(Route(route), moves, done):
                done(None)
        except DeviceError as error:
            done(error)

    def _on_allocate(self, _: int, tier: int, slabs: int) -> Awaitable[None]:
        return self._shard.allocate(tier, slabs)

    def _on_lookup(self, _: int, keys: Keys) -> Awaitable[Any]:
        return self._stores.lookup(keys ^ self._mask)

    def _on_load(self, _: int, keys: Keys, slots: Slots, tier: int) -> Awaitable[Any]:
        return self._stores.load(self._shard.pages(keys ^ self._mask, slots, tier))

    def _on_save(
        self,
        _: int,
        keys: Keys,
        slots: Slots,
        tier: int,
        ranks: Numbers,
        when_staged: int,
        pinned: bool,
        only: int | None,
    ) -> Awaitable[Any]:
        pages = self._shard.pages(keys ^ self._mask, slots, tier)
        staged = functools.partial(self._answer, when_staged, None)
        return self._stores.save(
            pages, ranks, on_host=bool(tier), staged=staged, pinned=pinned, only=only
        )

    def _on_touch(self, _: None, keys: Keys, ranks: Numbers) -> None:
        self._stores.touch(keys ^ self._mask, ranks)

    def _on_discard(self, _: int, keys: Keys) -> Awaitable[None]:
        return self._stores.discard(keys ^ self._mask)

    async def _on_claim(self, _: int, key: Keys, index: int) -> bool:
        """Rank 0 decides, or two claims could each win on some ranks."""
        return self._rank > 0 or await self._stores.claim(key ^ self._mask, index)

    def _on_agree(self, _: int, generation: int) -> Awaitable[Any]:
        return self._stores.agree(generation)

    def _on_clear(self, _: int) -> Awaitable[None]:
        return self._stores.clear()

    def _on_resize(self, _: int, index: int, size: int) -> Awaitable[None]:
        return self._stores.resize(index, size)
