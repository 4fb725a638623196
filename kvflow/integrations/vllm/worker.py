"""One rank's half: it moves bytes as the scheduler orders, on a loop in a thread of its own."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeVar

import anyio
import attrs
import numpy as np
from anyio.from_thread import start_blocking_portal
from numpy.typing import NDArray

from kvflow._native import keyed
from kvflow.devices.device import Done, Route, Stream
from kvflow.devices.selection import select_device
from kvflow.errors import ConfigError, DeviceError, StoreError
from kvflow.integrations.deployment import Rank
from kvflow.integrations.vllm.blocks import BlockMap
from kvflow.integrations.vllm.inventory import Inventory
from kvflow.integrations.vllm.messages import (
    FIRST_STORE,
    HOST,
    NO_BLOCK,
    NOWHERE,
    Greeting,
    Job,
    Plan,
    Report,
    Rows,
    Save,
)
from kvflow.integrations.vllm.prefixes import Prefixes
from kvflow.integrations.vllm.settings import Settings
from kvflow.layout.page_map import MappedPages
from kvflow.layout.scope import scope_of
from kvflow.log import log
from kvflow.runtime.generations import Generations
from kvflow.runtime.offload import ranks_of
from kvflow.runtime.tasks import Tasks
from kvflow.sizes import format_size
from kvflow.stores import disk_index
from kvflow.stores.chain import StoreChain
from kvflow.stores.store import Keys, Mask, Numbers, Pages

_Item = TypeVar("_Item")
_Places = NDArray[np.uint8]

_WRITERS = 3
_IDLE_SECONDS = 0.001
_TIMEOUTS_IN_LINE = 5  # A write that waits longer for its turn is skipped.


@attrs.frozen
class Loaded:
    request_id: str
    missing_blocks: list[int]


async def _ended(start: Callable[[Done], bool]) -> None:
    outcome: asyncio.Future[DeviceError | None] = asyncio.get_running_loop().create_future()
    if start(outcome.set_result) and (error := await asyncio.shield(outcome)):
        raise error


def _drain(queue: deque[_Item]) -> list[_Item]:
    return [queue.popleft() for _ in range(len(queue))]


def _ranks(rows: Rows) -> Numbers:
    return ranks_of(time.time(), rows.depths.astype(np.uint64))


class Worker:
    """Its methods are for the engine's thread. Only opening, `settle` and `close` wait long.

    A job that fails is answered all the same, as a miss.
    """

    def __init__(
        self,
        settings: Settings,
        identity: str,
        rank: Rank,
        prefixes: Prefixes,
        block_map: BlockMap,
        device: str,
    ) -> None:
        self._settings, self._rank, self._map = settings, rank, block_map
        growing = [group for group in prefixes.groups if group.full] or prefixes.groups
        per_token = sum(-(-block_map.slot_bytes // group.block_size) for group in growing)
        self._slots = settings.share("host_size", per_token, rank.count) // block_map.slot_bytes
        if self._slots < prefixes.pages_per_unit:
            least = prefixes.pages_per_unit * block_map.slot_bytes * rank.count
            raise ConfigError(
                "host_size is too small, and every page passes through it; "
                f"give at least {least:,} bytes ({format_size(least)})"
            )
        self._device = select_device(device)
        self._namespace = block_map.namespace(identity, rank)
        self._root = hashlib.sha256(scope_of(self._namespace, None, None)).digest()
        stores, self._folder = settings.stores(rank, per_token)
        self._disk = stores[0] if self._folder and not rank.index else None
        self._inventory = self._disk and Inventory(self._disk)
        self._stores = StoreChain(
            self._device,
            stores,
            namespace=self._namespace,
            largest_page=block_map.slot_bytes,
            timeout=settings.io_timeout,
        )
        self._reports: deque[Report] = deque()
        self._loaded: deque[Loaded] = deque()
        self._reported = threading.Event()
        self._running: set[asyncio.Task[None]] = set()
        self._on_device: set[asyncio.Task[None]] = set()
        self._clearing: asyncio.Task[None] | None = None
        self._skipped = 0  # Pages that never had their turn.
        self._generation = 0  # The scheduler's.
        with contextlib.ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            self.greeting = stack.enter_context(portal.wrap_async_context_manager(self._opened()))
            self._portal, self._closing = portal, stack.pop_all()

    def begin(self, plan: Plan) -> None:
        """Give it every step's plan. Look-ups start here, so that they overlap the forward pass."""
        if plan.clear or plan.lookups or plan.touches or plan.generation != self._generation:
            self._generation = plan.generation
            self._loop.call_soon_threadsafe(self._begin, plan)

    def load(self, plan: Plan, stream: Stream) -> None:
        for request_id, job in plan.loads.items():
            work = partial(self._load, request_id, job, plan.generation, stream)
            self._loop.call_soon_threadsafe(self._start_on_device, work)

    def save(self, plan: Plan, stream: Stream) -> None:
        """Call it once the forward pass that writes the blocks is enqueued on `stream`."""
        for save in plan.saves:
            work = partial(self._save, save, plan.generation, stream)
            self._loop.call_soon_threadsafe(self._start_on_device, work)

    def pause(self) -> None:
        """For a step that computes nothing. Spinning would keep the loop from the interpreter."""
        self._reported.wait(_IDLE_SECONDS)

    def take_reports(self) -> list[Report]:
        self._reported.clear()
        return _drain(self._reports)

    def take_loaded(self) -> list[Loaded]:
        return _drain(self._loaded)

    def settle(self) -> None:
        """Wait until nothing touches vLLM's memory."""
        self._portal.call(self._wait_for, self._on_device)

    def close(self) -> None:
        """Gives the jobs `close_timeout` to end."""
        self._closing.close()

    # The rest runs on the loop.

    @contextlib.asynccontextmanager
    async def _opened(self) -> AsyncIterator[Greeting]:
        self._loop = asyncio.get_running_loop()
        self._writers = asyncio.Semaphore(_WRITERS)
        async with contextlib.AsyncExitStack() as stack:
            self._device.open()
            stack.push_async_callback(self._device.aclose)  # It frees the host tier too.
            self._memory = host = self._device.allocate_host(self._slots * self._map.slot_bytes)
            self._host = self._map.host_map(host.address)
            tasks = Tasks(lambda error: log.warning("connector job failed", error=repr(error)))
            self._generations = Generations(self._stores, tasks)
            if self._stores.traits:
                await self._stores.open()
                stack.push_async_callback(self._stores.aclose)
                self._generations.start(*await self._stores.agree(0))
            greeting = self._greeting()
            tasks.start(await stack.enter_async_context(anyio.create_task_group()))
            stack.callback(tasks.stop)
            yield greeting
            with anyio.move_on_after(self._settings.close_timeout):
                await self._wait_for(self._running)
            for task in self._running:
                task.cancel()
            await self._wait_for(self._running)

    def _greeting(self) -> Greeting:
        on_disk = []
        if self._inventory and self._folder:
            self._generations.on_change.append(self._inventory.clear)
            for listed in disk_index.listing(self._folder):
                if self._namespace.hex().startswith(listed.namespace):
                    self._inventory.add(listed.keys)
                    on_disk.append(self._generations.keys(listed.keys).tobytes())
        return Greeting(
            self._rank.index,
            self._root,
            self._slots,
            self._map.slot_bytes,
            self._map.page_bytes,
            self._map.copies_per_page,
            self._stores.traits,
            self._stores.counters(),
            self._generations.current,
            b"".join(on_disk),
        )

    async def _wait_for(self, tasks: set[asyncio.Task[None]]) -> None:
        while tasks:
            await asyncio.wait(tasks)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._running.add(task := self._loop.create_task(work))
        task.add_done_callback(self._running.discard)
        return task

    def _start_on_device(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._on_device.add(task := self._start(work()))
        task.add_done_callback(self._on_device.discard)

    def _begin(self, plan: Plan) -> None:
        generations = self._generations
        if plan.generation > generations.current:
            generations.start(plan.generation, generations.known)
        if plan.clear and self._stores.traits:
            generations.recorded = False
            self._clearing = self._start(self._clear(self._clearing))
        for job in plan.lookups:
            self._start(self._look_up(job, plan.generation))
        for job in plan.touches:
            rows = self._own(job)[1]
            self._stores.touch(self._keys(job, rows), _ranks(rows))

    async def _clear(self, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await earlier
        try:
            await self._generations.clear_stores()
        except StoreError as error:
            log.warning("a store was not emptied; its old pages are out of reach", error=str(error))

    def _own(self, job: Job) -> tuple[Mask, Rows]:
        """The pages of which this rank has a part."""
        own = self._map.has(job.rows.groups)
        return own, Rows(*(column[own] for column in job.rows))

    def _keys(self, job: Job, rows: Rows) -> Keys:
        keys = keyed.page_keys(self._root, job.hashes, rows.groups, rows.depths)
        return self._generations.keys(keys)

    async def _attempt(
        self, job: Job, work: Callable[[Rows], Awaitable[Any]]
    ) -> tuple[_Places, float]:
        """Each page's place, and the seconds taken."""
        (own, rows), began = self._own(job), time.monotonic()
        places = np.where(own, NOWHERE, HOST).astype(np.uint8)
        try:
            if own.any():
                places[own] = await work(rows)
        except Exception as error:
            log.warning("connector job failed", error=repr(error))
        return places, time.monotonic() - began

    async def _report(
        self, number: int, places: _Places, seconds: float, on_disk: Sequence[Keys] = ()
    ) -> None:
        generations = self._generations
        gone = generations.keys(await self._inventory.take_gone()) if self._inventory else None
        report = Report(
            self._rank.index,
            number,
            places.tobytes(),
            seconds,
            generations.current,
            generations.known,
            {
                name: attrs.evolve(counted, skipped_writes=counted.skipped_writes + self._skipped)
                for name, counted in self._stores.counters().items()
            },
            b"".join(keys.tobytes() for keys in on_disk),
            b"" if gone is None else gone.tobytes(),
        )
        self._reports.append(report)
        self._reported.set()

    async def _look_up(self, job: Job, generation: int) -> None:
        async def work(rows: Rows) -> Any:
            # News of a clear costs no round trip of its own.
            found, _ = await asyncio.gather(
                self._stores.lookup(self._keys(job, rows)), self._generations.agree()
            )
            return found * FIRST_STORE if generation == self._generations.current else NOWHERE

        await self._report(job.number, *await self._attempt(job, work))

    async def _copy(self, route: Route, rows: Rows, chosen: Mask) -> None:
        if chosen.any():
            groups = rows.groups[chosen]
            in_host = self._host.addresses(self._map.slots(groups, rows.slots[chosen]))
            spans = self._map.page_map.spans(self._map.slots(groups, rows.blocks[chosen]), in_host)
            spans = spans if route is Route.DEVICE_TO_HOST else spans[:, (1, 0, 2)]
            await _ended(partial(self._device.copy, route, np.ascontiguousarray(spans)))

    async def _load(self, request_id: str, job: Job, generation: int, stream: Stream) -> None:
        async def work(rows: Rows) -> _Places:
            # An earlier forward pass may still be using these blocks for another request.
            await _ended(partial(self._device.fence, stream))
            stored = rows.slots < 0
            await self._copy(Route.HOST_TO_DEVICE, rows, ~stored)
            places = np.where(stored, NOWHERE, HOST).astype(np.uint8)
            if stored.any() and generation == self._generations.current:
                keys, page_map = self._keys(job, rows)[stored], self._map.page_map
                blocks = self._map.slots(rows.groups[stored], rows.blocks[stored])
                sources = await self._stores.load(
                    Pages(keys, page_map.addresses(blocks), page_map.sizes(blocks))
                    if page_map.whole
                    else MappedPages(keys, blocks, page_map)
                )
                places[stored] = (sources + HOST) * (sources > 0)
            return places

        places, seconds = await self._attempt(job, work)
        await self._report(job.number, places, seconds)
        self._loaded.append(Loaded(request_id, job.rows.blocks[places == NOWHERE].tolist()))

    async def _save(self, save: Save, generation: int, stream: Stream) -> None:
        async def work(rows: Rows) -> int:
            await _ended(partial(self._device.fence, stream))
            await self._copy(Route.DEVICE_TO_HOST, rows, rows.blocks != NO_BLOCK)
            return HOST

        places, seconds = await self._attempt(save.job, work)
        await self._report(save.job.number, places, seconds)
        if save.write_number is not None:
            self._start(self._write(save, save.write_number, generation, bool(places.all())))

    async def _write(self, save: Save, number: int, generation: int, copied: bool) -> None:
        on_disk: list[Keys] = []

        async def work(rows: Rows) -> Any:
            if not copied:
                return NOWHERE
            async with contextlib.AsyncExitStack() as stack:
                with anyio.move_on_after(_TIMEOUTS_IN_LINE * self._settings.io_timeout) as patience:
                    if self._clearing:
                        await asyncio.wait([self._clearing])
                    if not save.urgent:
                        await stack.enter_async_context(self._writers)
                if patience.cancelled_caught:
                    self._skipped += len(rows.slots)
                    return NOWHERE
                await self._generations.agree()
                if generation != self._generations.current:
                    return NOWHERE
                keys = self._keys(save.job, rows)
                had = await self._disk.contains(keys) if self._disk else np.False_
                stored = await self._write_from_host(keys, rows)
            if self._disk and self._inventory and generation == self._generations.current:
                has = await self._disk.contains(keys)
                self._inventory.add(keys[has & ~had])
                on_disk.append(self._generations.keys(keys[has]))
            return stored * FIRST_STORE

        places, seconds = await self._attempt(save.job, work)
        await self._report(number, places, seconds, on_disk)

    async def _write_from_host(self, keys: Keys, rows: Rows) -> Mask:
        """It ends only when the slots are no longer read."""
        slots, read = self._map.slots(rows.groups, rows.slots), asyncio.Event()
        pages = Pages(keys, self._host.addresses(slots), self._host.sizes(slots))
        try:
            return await self._stores.save(pages, _ranks(rows), on_host=True, staged=read.set)
        finally:
            await read.wait()
