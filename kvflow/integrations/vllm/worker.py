"""One rank's half: a manager over host memory, on an event loop in a thread of its own."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import TypeVar

import anyio
import attrs
import numpy as np
from anyio.from_thread import start_blocking_portal

from kvflow.cache import Cache
from kvflow.config import Config
from kvflow.devices.device import Device, Done, Memory, Mirror, Route, Spans, Stream
from kvflow.devices.selection import select_device
from kvflow.errors import DeviceError, KVFlowError
from kvflow.integrations.vllm.blocks import BlockMap
from kvflow.integrations.vllm.jobs import HASH_BYTES, Answer, Job, Plan
from kvflow.integrations.vllm.settings import IDS_PER_BLOCK, Ids, ids_of
from kvflow.log import log
from kvflow.manager import KVCacheManager
from kvflow.stats import Stats

_Item = TypeVar("_Item")


@attrs.frozen
class Loaded:
    request_id: str
    missing_block_ids: tuple[int, ...]


class _HostSide:
    """A device's host memory as a device: a pool on it is pinned wherever that matters."""

    name = "cpu"

    def __init__(self, device: Device) -> None:
        self._device = device

    @property
    def failure(self) -> DeviceError | None:
        return self._device.failure

    def open(self) -> None:
        self._device.open()

    def allocate_host(self, size: int) -> Memory:
        return self._device.allocate_host(size)

    allocate = allocate_host

    def mirror(self, size: int) -> Mirror:
        return self._device.mirror(size)

    def copy(self, route: Route, spans: Spans, done: Done) -> bool:
        return self._device.copy(Route.HOST_TO_HOST, spans, done)

    def fence(self, stream: Stream, done: Done) -> bool:
        return False

    async def aclose(self) -> None:
        await self._device.aclose()


async def _ended(start: Callable[[Done], bool]) -> None:
    outcome: asyncio.Future[DeviceError | None] = asyncio.get_running_loop().create_future()
    if start(outcome.set_result) and (error := await asyncio.shield(outcome)):
        raise error


def _drain(queue: deque[_Item]) -> list[_Item]:
    return [queue.popleft() for _ in range(len(queue))]


class Worker:
    """Its methods are for the engine's thread. Only opening, `stats` and `close` wait.

    A job that fails is answered all the same, as a miss. None is ever cancelled during a copy.
    """

    def __init__(self, config: Config, device: str, block_map: BlockMap) -> None:
        self._device = select_device(device)
        self._config = attrs.evolve(config, device=_HostSide(self._device))
        self._block_map = block_map
        self._answers: deque[Answer] = deque()
        self._loaded: deque[Loaded] = deque()
        self._running: set[asyncio.Task[None]] = set()
        self._clearing: asyncio.Task[None] | None = None
        self._salt: bytes | None = None
        with contextlib.ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            stack.enter_context(portal.wrap_async_context_manager(self._opened()))
            self._portal, self._closing = portal, stack.pop_all()

    def look_up(self, plan: Plan) -> None:
        if plan.clear:
            self._loop.call_soon_threadsafe(self._start_clear)
        for job in plan.lookups:
            self._submit(partial(self._look_up, job), partial(self._answer, job))

    def load(self, plan: Plan, stream: Stream) -> None:
        for request_id, job in plan.loads.items():
            self._submit(partial(self._load, job, stream), partial(self._report, request_id, job))

    def save(self, plan: Plan, stream: Stream) -> None:
        """Call it once the forward pass that writes the blocks is enqueued on `stream`."""
        for job in plan.saves:
            self._submit(partial(self._save, job, stream), partial(self._answer, job))

    def take_answers(self) -> list[Answer]:
        return _drain(self._answers)

    def take_loaded(self) -> list[Loaded]:
        return _drain(self._loaded)

    def stats(self) -> Stats:
        return self._portal.call(self._manager.stats)

    def close(self) -> None:
        """Ends the jobs, and writes pages down, within `close_timeout` each."""
        self._closing.close()

    # The rest runs on the loop.

    @contextlib.asynccontextmanager
    async def _opened(self) -> AsyncIterator[None]:
        self._loop = asyncio.get_running_loop()
        self._one_save = anyio.Lock()
        async with KVCacheManager(self._config) as self._manager:
            self.longest_prefix = (self._manager.max_sequence_length - 1) // IDS_PER_BLOCK
            """In blocks: as much as the host tier holds at once."""
            pool = self._manager.pool(0)
            self._pool_address = np.uint64(pool.address)
            self._page_stride = np.uint64(np.from_dlpack(pool).strides[0])
            del pool
            yield
            if self._running:
                await asyncio.wait(self._running, timeout=self._config.close_timeout)

    def _submit(self, work: Callable[[], Awaitable[int]], answer: Callable[[int], None]) -> None:
        async def run(clearing: asyncio.Task[None] | None) -> None:
            blocks = 0
            try:
                if clearing is None or await self._cleared_in_time(clearing):
                    blocks = await work()
            except Exception as error:
                log.warning("connector job failed", error=repr(error))
            finally:
                answer(blocks)

        self._loop.call_soon_threadsafe(lambda: self._spawn(run(self._clearing)))

    def _spawn(self, work: Awaitable[None]) -> asyncio.Task[None]:
        task = asyncio.ensure_future(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def _answer(self, job: Job, blocks: int) -> None:
        self._answers.append(Answer(job.number, blocks))

    def _report(self, request_id: str, job: Job, blocks: int) -> None:
        arrived = max(0, blocks - (job.blocks - len(job.block_ids)))
        self._loaded.append(Loaded(request_id, job.block_ids[arrived:]))

    def _start_clear(self) -> None:
        self._clearing = self._spawn(self._clear(set(self._running)))

    async def _clear(self, earlier: set[asyncio.Task[None]]) -> None:
        if earlier:
            await asyncio.wait(earlier)
        try:
            await self._manager.clear()
        except KVFlowError as error:
            self._salt = os.urandom(16)  # What could not be cleared must never be found.
            log.error("clear failed; this rank now shares no pages", error=str(error))

    async def _cleared_in_time(self, clearing: asyncio.Task[None]) -> bool:
        if not clearing.done():
            await asyncio.wait([clearing], timeout=self._config.io_timeout)
        return clearing.done()

    def _ids(self, job: Job) -> Ids:
        return ids_of(job.hashes[: self.longest_prefix * HASH_BYTES])

    async def _look_up(self, job: Job) -> int:
        return await self._manager.probe(self._ids(job), salt=self._salt) // IDS_PER_BLOCK

    async def _load(self, job: Job, stream: Stream) -> int:
        first = job.blocks - len(job.block_ids)
        async with await self._manager.acquire(self._ids(job), salt=self._salt) as cache:
            end = cache.reused_tokens // IDS_PER_BLOCK
            if end > first:
                # An earlier forward pass may still be using these blocks for another request.
                await _ended(partial(self._device.fence, stream))
                await self._copy(Route.HOST_TO_DEVICE, cache, first, job.block_ids[: end - first])
        return end

    async def _save(self, job: Job, stream: Stream) -> int:
        """Saves go one at a time, so that a prefix that several of them share is copied once."""
        await _ended(partial(self._device.fence, stream))
        ids = self._ids(job)
        async with contextlib.AsyncExitStack() as stack:
            # vLLM's blocks are held meanwhile, so a save that cannot start soon is dropped.
            with anyio.move_on_after(self._config.io_timeout) as patience:
                await stack.enter_async_context(self._one_save)
                cache = await self._acquire_from_memory(ids)
                await stack.enter_async_context(cache)
            if patience.cancelled_caught:
                log.info("save dropped", blocks=job.blocks)
                return 0
            blocks, new_ids = len(ids) // IDS_PER_BLOCK, ids[cache.reused_tokens : -1]
            if len(new_ids):
                first = cache.reused_tokens // IDS_PER_BLOCK
                await cache.reserve(len(new_ids))
                await self._copy(Route.DEVICE_TO_HOST, cache, first, job.block_ids[first:blocks])
                await cache.commit(new_ids)
        return blocks

    async def _acquire_from_memory(self, ids: Ids) -> Cache:
        """Copying a block from the engine again is quicker than reading it from a store."""
        async with self._manager.create(ids, salt=self._salt) as unadmitted:
            in_memory = unadmitted.probe()
        return await self._manager.acquire(ids, salt=self._salt, max_reused_tokens=in_memory)

    async def _copy(
        self, route: Route, cache: Cache, first: int, block_ids: tuple[int, ...]
    ) -> None:
        pages = cache.page_table(0)[first : first + len(block_ids)].astype(np.uint64)
        addresses = self._pool_address + pages * self._page_stride
        await _ended(
            partial(self._device.copy, route, self._block_map.spans(route, block_ids, addresses))
        )
