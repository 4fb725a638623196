"""Deadlines, back-off and counters around one store."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

import anyio
import attrs
import numpy as np

from kvflow.log import log
from kvflow.stores.backoff import Backoff
from kvflow.stores.staging import Lease
from kvflow.stores.store import Keys, Mask, Pages, Store, StoreUsage

# Bytes a second. A deadline is stretched by the time that the bytes ahead would take at this rate.
SLOWEST_RATE = 50e6

_KEYS_PER_LOOKUP = 4096


def _now() -> float:
    return asyncio.get_running_loop().time()


@attrs.frozen
class StoreCounters:
    """One store's totals. Seconds count the time in which any transfer was running."""

    usage: StoreUsage = attrs.Factory(StoreUsage)
    bytes_read: int = 0
    bytes_written: int = 0
    read_seconds: float = 0.0
    write_seconds: float = 0.0
    errors: int = 0


@attrs.define
class Channel:
    """One direction of a store. Writes that hang must not stop reads."""

    backoff: Backoff = attrs.Factory(Backoff)
    bytes: int = 0
    seconds: float = 0.0
    running_bytes: int = 0
    abandoned_bytes: int = 0
    _since: float = 0.0

    def add_running(self, change: int) -> None:
        now = _now()
        if self.running_bytes:
            self.seconds += now - self._since
        self._since = now
        self.running_bytes += change


@attrs.define(eq=False)
class Transfer:
    """A store's read or write, which holds its staging until it really ends."""

    pages: Pages
    size: int
    channel: Channel
    task: asyncio.Task[Mask]
    started: float
    grace: float
    abandoned: bool = False

    async def wait(self, timeout: float) -> Mask | None:
        """The result, or None if there is none `timeout` after the start."""
        left = self.started + timeout + self.grace - _now()
        if not self.task.done() and left > 0:
            await asyncio.wait([self.task], timeout=left)
        return self.task.result() if self.task.done() and not self.task.cancelled() else None


class Guard:
    """A store that can neither raise nor keep a caller waiting."""

    def __init__(self, store: Store, timeout: float) -> None:
        self.store = store
        self.reads = Channel()
        self.writes = Channel()
        self.tasks: set[asyncio.Task[Mask]] = set()
        self._timeout = timeout
        self._errors = 0
        self._stuck_keys: set[bytes] = set()
        self._lookups = Backoff()

    def accepts(self, channel: Channel, staging_size: int) -> bool:
        """False while backed off, or while hung I/O holds half of the staging."""
        hung = 2 * channel.abandoned_bytes >= staging_size
        return not hung and not channel.backoff.paused(_now())

    def not_stuck(self, keys: Keys) -> Mask:
        """False for a key whose read is hanging, so that nobody else waits for it."""
        if not self._stuck_keys:
            return np.ones(len(keys), np.bool_)
        return np.array([key.tobytes() not in self._stuck_keys for key in keys], np.bool_)

    async def contains(self, keys: Keys) -> Mask | None:
        """None if the store does not answer."""
        if self._lookups.paused(_now()):
            return None
        found = np.zeros(len(keys), np.bool_)
        try:
            for start in range(0, len(keys), _KEYS_PER_LOOKUP):
                rows = slice(start, start + _KEYS_PER_LOOKUP)
                with anyio.fail_after(self._timeout):
                    found[rows] = await self.store.contains(keys[rows])
        except Exception as error:
            self._fail(self._lookups, type(error).__name__)
            return None
        self._lookups.succeed()
        return found

    async def discard(self, keys: Keys) -> None:
        try:
            with anyio.fail_after(self._timeout):
                await self.store.discard(keys)
        except Exception as error:
            self._fail(self._lookups, type(error).__name__)

    def start(
        self, channel: Channel, lease: Lease, pages: Pages, call: Callable[[], Awaitable[Mask]]
    ) -> Transfer:
        """Run `call`, which reads or writes `pages` within `lease`."""

        def ended(task: asyncio.Task[Mask]) -> None:
            self.tasks.discard(task)
            if task.cancelled():
                return  # a thread may still be using the staging, so that is never given back
            if transfer.abandoned:
                channel.abandoned_bytes -= lease.size
                if len(pages) == 1:
                    self._stuck_keys.discard(pages.keys.tobytes())
            else:
                channel.add_running(-lease.size)
            lease.release()

        lease.hold()
        channel.add_running(lease.size)
        task = asyncio.create_task(self._run(channel, pages, call))
        grace = channel.running_bytes / SLOWEST_RATE
        transfer = Transfer(pages, lease.size, channel, task, _now(), grace)
        task.add_done_callback(ended)
        self.tasks.add(task)
        return transfer

    async def finish(self, transfer: Transfer) -> Mask:
        """The result, or all False at the deadline."""
        result = await transfer.wait(self._timeout)
        if result is not None:
            return result
        self.abandon(transfer)
        self._fail(transfer.channel.backoff, "no answer within the deadline")
        return np.zeros(len(transfer.pages), np.bool_)

    def abandon(self, transfer: Transfer) -> None:
        if transfer.task.done():
            return
        transfer.abandoned = True
        transfer.channel.add_running(-transfer.size)
        transfer.channel.abandoned_bytes += transfer.size
        if transfer.channel is self.reads and len(transfer.pages) == 1:
            self._stuck_keys.add(transfer.pages.keys.tobytes())

    def count_error(self) -> None:
        self._errors += 1

    def counters(self) -> StoreCounters:
        usage = self.store.usage()
        return StoreCounters(
            usage=usage,
            bytes_read=self.reads.bytes,
            bytes_written=self.writes.bytes,
            read_seconds=self.reads.seconds,
            write_seconds=self.writes.seconds,
            errors=self._errors + usage.errors,
        )

    async def _run(
        self, channel: Channel, pages: Pages, call: Callable[[], Awaitable[Mask]]
    ) -> Mask:
        try:
            succeeded = await call()
        except Exception as error:
            self._fail(channel.backoff, type(error).__name__)
            return np.zeros(len(pages), np.bool_)
        channel.bytes += int(pages.sizes[succeeded].sum())
        # A prompt refusal keeps nobody waiting, and a pause would lose pages once there is room.
        if succeeded.any():
            channel.backoff.succeed()
        return succeeded

    def _fail(self, backoff: Backoff, cause: str) -> None:
        self._errors += 1
        if not backoff.tripped:
            log.warning("store call failed", store=self.store.name, cause=cause)
        backoff.fail(_now())
