"""A manager from its opening to its closing."""

from __future__ import annotations

import asyncio
import contextlib

import anyio

from kvflow.errors import ManagerClosedError
from kvflow.log import log
from kvflow.placement import Placements
from kvflow.runtime.gate import Gate
from kvflow.runtime.generations import Generations
from kvflow.runtime.handlers import Handlers
from kvflow.runtime.offload import Offload
from kvflow.runtime.progress import Clock, Progress
from kvflow.runtime.request import Request
from kvflow.runtime.room import Room
from kvflow.runtime.shard import Shard
from kvflow.runtime.tasks import Tasks

_DRAIN_SECONDS = 2.0


class Lifetime:
    """A task of its own holds the manager's task group, so that a caller's scopes and cancellations
    do not reach it, and any task may close the manager.

    However `open` fails and however `close` ends, everything has been given back by then.
    """

    def __init__(
        self,
        room: Room,
        shard: Shard,
        placements: Placements[Request],
        handlers: Handlers,
        offload: Offload,
        generations: Generations,
        gate: Gate,
        tasks: Tasks,
        clock: Clock,
        progress: Progress,
    ) -> None:
        self._room, self._shard, self._placements = room, shard, placements
        self._handlers, self._offload, self._generations = handlers, offload, generations
        self._gate, self._tasks, self._clock, self._progress = gate, tasks, clock, progress
        self._owner: asyncio.Task[None] | None = None
        self._stop = asyncio.Event()

    async def open(self) -> None:
        if self._owner is not None:
            raise ManagerClosedError("a manager opens only once; make a new one")
        opened = asyncio.get_running_loop().create_future()
        self._unhurried = anyio.CancelScope()
        self._owner = asyncio.create_task(self._live(opened), name="kvflow manager")
        try:
            await asyncio.wait([opened, self._owner], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await self._hurry(self._owner)
            raise
        if self._owner.done():
            self._owner.result()
        if self._stop.is_set():
            raise ManagerClosedError("the manager was closed while it opened; open a new one")

    async def close(self) -> None:
        self._gate.check_thread()
        if self._owner is None or self._owner.done():
            return
        self._gate.close()
        self._stop.set()
        try:
            with anyio.CancelScope(shield=True):
                await asyncio.shield(self._owner)
        except asyncio.CancelledError:
            await self._hurry(self._owner)
            raise

    async def _hurry(self, owner: asyncio.Task[None]) -> None:
        """Skip all but giving things back, each of which has a deadline, and wait for that."""
        self._unhurried.cancel()
        while not owner.done():
            with anyio.CancelScope(shield=True), contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([owner])
        if not owner.cancelled() and (error := owner.exception()):
            log.warning("the manager did not close cleanly", error=repr(error))

    async def _live(self, opened: asyncio.Future[None]) -> None:
        stack = contextlib.AsyncExitStack()
        stack.callback(self._handlers.release_all)
        try:
            with self._unhurried:
                await self._open(stack)
                await self._serve(opened)
        except GeneratorExit:  # A forgotten manager is being collected, and nothing can be awaited.
            raise
        except BaseException:
            await stack.aclose()
            raise
        await stack.aclose()

    async def _open(self, stack: contextlib.AsyncExitStack) -> None:
        room, shard = self._room, self._shard
        self._clock.start()
        self._generations.start(*await shard.open(stack))
        log.info("manager opened", device=shard.name, asked_for=str(room.config.device))

    async def _serve(self, opened: asyncio.Future[None]) -> None:
        async with anyio.create_task_group() as group:
            self._tasks.start(group)
            if not self._stop.is_set():
                self._gate.open()
            opened.set_result(None)
            try:
                await self._stop.wait()
                await self._wind_down()
            except GeneratorExit:
                raise
            except BaseException:
                self._end()
                raise
            self._end()

    def _end(self) -> None:
        self._gate.close()
        self._offload.stop()
        self._tasks.stop()

    async def _wind_down(self) -> None:
        timeout, changed = self._room.config.close_timeout, self._progress.changed
        with anyio.move_on_after(min(_DRAIN_SECONDS, timeout)):
            while self._placements:
                await changed.wait()
        if not self._offload.traits or self._gate.failed:
            return
        with anyio.move_on_after(timeout):
            if not self._generations.recorded:
                await self._generations.agree()
            self._room.books.queue_all_for_stores()
            self._progress.advance()
            while not self._offload.idle:
                await changed.wait()
