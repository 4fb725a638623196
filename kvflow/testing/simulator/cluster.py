"""The ranks of one manager, and the slow channels that carry their orders and reports."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import attrs

from kvflow.batch import Batch
from kvflow.cache import Cache
from kvflow.config import Config
from kvflow.errors import DeviceError
from kvflow.ranks import Ranks
from kvflow.runtime.orders import Orders, Report
from kvflow.stores.store import Store
from kvflow.testing.simulator.models import own_tensors
from kvflow.testing.simulator.provenance import Bytes
from kvflow.testing.simulator.streams import Row, Stream, StreamDevice, StreamEngine
from kvflow.testing.simulator.world import TICK, World
from kvflow.worker import Worker

_TIMEOUT = 5.0
_QUICKEST, _SLOWEST = TICK / 2, 0.5  # Between exchanges, which slow down while nothing happens.


class _Channel:
    """It delivers in order, and late."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._queue: deque[Callable[[], None]] = deque()
        self._due = 0.0

    def send(self, arrive: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        self._due = max(self._due, loop.time() + self._world.delay() / 2)
        self._queue.append(arrive)
        loop.call_at(self._due, lambda: self._queue.popleft()())


class Rank(Worker):
    engine: StreamEngine

    def __init__(self, world: World, config: Config, number: int, stores: list[Store]) -> None:
        self.device, self.stream, self._given = StreamDevice(), Stream(), stores
        self.down, self.up = _Channel(world), _Channel(world)
        self.answers = True
        model = attrs.evolve(config.model, shard_id=f"rank-{number}")
        own = attrs.evolve(config, model=model, device=self.device, stream=self.stream)
        super().__init__(own, number, tensors=own_tensors(own, world.pages))

    def _make_stores(self, config: Config) -> list[Store]:
        return self._given


class Cluster:
    """It stands where a StreamEngine does. Each pass goes to every rank, behind a message."""

    def __init__(self, world: World, config: Config, stores: Sequence[list[Store]]) -> None:
        self._world, self.ranks = world, Ranks(len(stores), pages=world.pages, timeout=_TIMEOUT)
        self.members = [Rank(world, config, *numbered) for numbered in enumerate(stores)]
        self.lost = False
        self._pause = _QUICKEST
        self._timer: asyncio.TimerHandle | None = None
        self._stack = contextlib.AsyncExitStack()

    async def open(self) -> None:
        for number, rank in enumerate(self.members):
            await self._stack.enter_async_context(rank)
            rank.engine = StreamEngine(rank, self._world.fail, number, len(self.members))
        self._first = self.members[0].engine
        self.content = self._first.content

    async def close(self) -> None:
        for rank in self.members:
            rank.answers = False
        await self._stack.aclose()

    def lose_a_rank(self) -> None:
        """It falls silent. The engine may notice before the timeout does."""
        world = self._world
        number = world.random.randrange(len(self.members))
        self.lost, self.members[number].answers = True, False

        def notice() -> None:
            with contextlib.suppress(DeviceError):
                self.ranks.fail(number, "its process has ended")

        if world.chance(0.3):
            world.later(10, notice)

    def launch(self, stream: Stream, rows: Sequence[Row], batch: Batch | None = None) -> None:
        """With a `batch`, each rank reads the tables that it has put together from the changes."""
        parts = self._first.plan(rows)

        def run(rank: Rank) -> None:
            rank.engine.enqueue(rank.stream, parts, rank.tables if batch else None)
            if self._world.chance(0.3):
                rank.stream.run_until(rank.stream.launched)

        self._exchange(batch, run)

    def fill(self, cache: Cache, content: Bytes) -> None:
        arguments = self._first.page_tables(cache), cache.committed_tokens, content
        self._exchange(None, lambda rank: rank.engine.write_whole(*arguments))

    def wake(self) -> None:
        """The manager's watcher."""
        self._pause = _QUICKEST
        self._exchange_soon()

    def _exchange_soon(self) -> None:
        loop = asyncio.get_running_loop()
        due = loop.time() + self._pause
        if self.ranks.busy and (self._timer is None or self._timer.when() > due):
            if self._timer is not None:
                self._timer.cancel()
            self._timer = loop.call_at(due, self._exchange_if_busy)

    def _exchange_if_busy(self) -> None:
        self._timer = None
        if self.ranks.busy:
            self._exchange()
            self._pause = min(2 * self._pause, _SLOWEST)
            self._exchange_soon()

    def _exchange(
        self, batch: Batch | None = None, then: Callable[[Rank], None] | None = None
    ) -> None:
        orders = self.ranks.orders(batch)
        for rank in self.members:
            rank.down.send(partial(self._deliver, rank, orders, then))

    def _deliver(self, rank: Rank, orders: Orders, then: Callable[[Rank], None] | None) -> None:
        if not rank.answers:
            return
        try:
            rank.execute(orders)
            if then is not None:
                then(rank)
        except DeviceError:
            if rank.device.failure is None:
                raise
        rank.up.send(partial(self._accept, rank.report()))

    def _accept(self, report: Report) -> None:
        self.ranks.accept([report])
