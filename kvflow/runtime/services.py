"""What the requests of one manager share, and its life from opening to closing."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import anyio
import attrs

from kvflow._native.core import Outcome
from kvflow.config import Config
from kvflow.devices.selection import select_device
from kvflow.errors import DeviceError, KVFlowError, ManagerClosedError, OutOfPagesError
from kvflow.layout.capacity import largest
from kvflow.layout.groups import MAX_PAGES
from kvflow.lifecycle import State
from kvflow.log import log
from kvflow.runtime.admission import Admission
from kvflow.runtime.copies import DEVICE, DONE, HOST, Tiers
from kvflow.runtime.offload import Archive
from kvflow.runtime.tasks import Tasks
from kvflow.sizes import format_size
from kvflow.stores.store import Store

if TYPE_CHECKING:
    from kvflow.runtime.request import Request

_DRAIN_SECONDS = 2.0


@attrs.define
class Totals:
    """Warm-up and prefetch requests count in none of these."""

    created: int = 0
    requests: int = 0  # Those admitted.
    prompt_tokens: int = 0
    reused_tokens: list[int] = attrs.Factory(lambda: [0, 0, 0, 0])  # Device, host, disk, remote.
    waits: int = 0
    wait_seconds: float = 0.0
    transitions: dict[tuple[State, str, State], int] = attrs.Factory(partial(defaultdict, int))


class Services:
    def __init__(self, config: Config, stores: Sequence[Store]) -> None:
        self.config, self._stores = config, stores
        self.store_names = [store.name for store in stores]
        device = select_device(config.device) if isinstance(config.device, str) else config.device
        self.tiers = Tiers(config, device, has_stores=bool(stores))
        self.tiers.on_completion = self.advance
        self.tiers.on_failure = self.fail
        self.tiers.checked_stream(config.stream)
        self.books = self.tiers.books
        self.admission = Admission(self)
        self.archive: Archive | None = None
        self.tasks: Tasks
        self.requests: dict[Request, None] = {}
        self.numbers = itertools.count(1)
        self.totals = Totals()
        self.stream_changes = 0  # Tells a batch that a row may have run on another stream.
        self.watchers: list[Callable[[], None]] = []
        self.on_clear: list[Callable[[], None]] = []
        self.refusal: KVFlowError | None = ManagerClosedError(
            "the manager is not open; use it in `async with`"
        )
        self._failed = False
        self._owner: asyncio.Task[None] | None = None
        self._stop = asyncio.Event()

    def check_open(self) -> None:
        if self.refusal is not None:
            raise fresh_copy(self.refusal)

    def by_group(self, pages: list[int]) -> dict[str, int]:
        return {group.name: n for group, n in zip(self.tiers.layout.groups, pages, strict=True)}

    def free_pages(self) -> list[int]:
        groups = range(len(self.tiers.layout.groups))

        def fits(group: int, pages: int) -> bool:
            return self.books.slack([pages * (one == group) for one in groups]) >= 0

        return [largest(partial(fits, group), MAX_PAGES) for group in groups]

    def advance(self) -> None:
        """Something has ended or been given back: let everyone who waits look again."""
        # First, so that an engine's thread can let go of pages before they are used again.
        for watcher in self.watchers.copy():
            try:
                watcher()
            except Exception:  # It must not cut a transition short.
                log.exception("a watcher failed")
        if self.books.has_work:
            self.tiers.flush()
        self.admission.pump()
        self.tiers.changed.notify()

    async def get_room(self, attempt: Callable[[], Outcome], what: str) -> None:
        """Repeat `attempt` until it is done. It waits for copies, never for another request."""
        while (outcome := attempt()) is not DONE:
            missing = self.books.shortfall * self.tiers.capacity.geometry.slab_bytes
            again = self.admission.make_room(outcome)
            self.check_open()  # A copy that it started may have ended every request.
            if again:
                continue
            if outcome is Outcome.NO_ROOM and not self.admission.room_is_coming:
                raise OutOfPagesError(
                    f"{what} needs {format_size(missing)} more than is promised or spare; "
                    "ask for less, or release or suspend another request"
                )
            await self.tiers.changed.wait()
            self.check_open()
        self.tiers.flush()

    def fail(self, cause: Exception) -> None:
        """The device, or the manager itself, can do no more: every request ends with the cause."""
        if self._failed:
            return
        self._failed = True
        kind = DeviceError if isinstance(cause, DeviceError) else KVFlowError
        error = kind(f"the manager has failed ({cause}); close it and open a new one")
        error.__cause__ = cause
        log.error("manager failed", error=repr(cause), requests=len(self.requests))
        self._end_all("fail", error)

    def _end_all(self, event: str, error: KVFlowError) -> None:
        self.refusal = error
        # The queue empties first, so that none is admitted to room that another gives back.
        for request in list(self.requests):
            self.admission.leave(request)
        for request in list(self.requests):
            request.end(event, error)
        self.advance()

    async def open(self) -> None:
        if self._owner is not None:
            raise ManagerClosedError("a manager opens only once; make a new one")
        opened = asyncio.get_running_loop().create_future()
        # A task of its own holds the task group, so that the caller's scopes and cancellations do
        # not reach it, and any task may close the manager.
        self._owner = asyncio.create_task(self._live(opened), name="kvflow manager")
        try:
            await asyncio.wait([opened, self._owner], return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            self._stop.set()
            raise
        if self._owner.done():
            self._owner.result()

    async def close(self) -> None:
        if self._owner is None or self._owner.done():
            return
        self._refuse_all()
        self._stop.set()
        with anyio.CancelScope(shield=True):
            await asyncio.shield(self._owner)

    def _refuse_all(self) -> None:
        self._end_all("cancel", ManagerClosedError("the manager is closed; open a new one"))

    async def _live(self, opened: asyncio.Future[None]) -> None:
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._sweep)
            group = anyio.create_task_group()
            self.tasks = Tasks(group, self.fail)
            await self._open_tiers(stack)
            async with group:
                try:
                    self.refusal = None
                    opened.set_result(None)
                    await self._stop.wait()
                    await self._wind_down()
                finally:
                    self._refuse_all()
                    self.tasks.stop()

    async def _open_tiers(self, stack: contextlib.AsyncExitStack) -> None:
        tiers, device = self.tiers, self.tiers.device
        tiers.start_clock()
        stack.callback(tiers.close_memories)
        device.open()
        stack.push_async_callback(device.aclose)
        await tiers.allocate(DEVICE, tiers.capacity.geometry.size)
        if tiers.host_geometry.slabs:
            await tiers.allocate(HOST, tiers.host_geometry.size)
        if self._stores:
            archive = Archive(self.config, tiers, self.tasks, self._stores)
            await archive.stores.open()
            stack.push_async_callback(archive.stores.aclose)
            self.archive = archive
        log.info("manager opened", device=device.name, asked_for=str(self.config.device))

    async def _wind_down(self) -> None:
        with anyio.move_on_after(min(_DRAIN_SECONDS, self.config.close_timeout)):
            while self.requests:
                await self.tiers.changed.wait()
        if self.archive is None or self._failed:
            return
        self.books.queue_all_for_stores()
        self.tiers.flush()
        with anyio.move_on_after(self.config.close_timeout):
            while not self.archive.idle:
                await self.tiers.changed.wait()

    def _sweep(self) -> None:
        """The device has stopped, so those still draining have nothing left to wait for."""
        for request in list(self.requests):
            request.abandon_drain()


def fresh_copy(error: KVFlowError) -> KVFlowError:
    """One error may go to many tasks, and a shared instance would collect all their tracebacks."""
    copy = type(error)(*error.args)
    copy.__cause__ = error.__cause__
    return copy
