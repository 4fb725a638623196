"""One link of the chain: a store with its deadlines, back-off and counters."""

from __future__ import annotations

import asyncio
import functools
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

import attrs
import numpy as np

from kvflow._native.disk import Permit
from kvflow.log import log
from kvflow.stores.agreement import Agreement
from kvflow.stores.backoff import Backoff
from kvflow.stores.deadlines import Deadlines, within
from kvflow.stores.staging import Lease
from kvflow.stores.store import GENERATIONS, Keys, Mask, Numbers, Pages, Store, StoreUsage, adapted

T = TypeVar("T")

# Bytes a second. A deadline is stretched by the time that the bytes ahead would take at this rate.
SLOWEST_RATE = 50e6

_KEYS_PER_LOOKUP = 4096
_IN_PLACE_PATIENCE = 0.1  # Seconds of silence, after which pages are taken back and staged.
_FIRST_STAGING_SECONDS, _LONGEST_STAGING_SECONDS = 2.0, 300.0


def _now() -> float:
    return asyncio.get_running_loop().time()


@attrs.frozen
class StoreCounters:
    """One store's totals. Seconds count the time in which any read, or any write, was running."""

    usage: StoreUsage = attrs.Factory(StoreUsage)
    bytes_read: int = 0
    bytes_written: int = 0
    read_seconds: float = 0.0
    write_seconds: float = 0.0
    errors: int = 0
    skipped_writes: int = 0
    """Pages that the store was not given, because it lagged or was being left alone."""


@attrs.define
class Channel:
    """One direction of a store. Writes that hang must not stop reads."""

    deadlines: Deadlines
    backoff: Backoff = attrs.Factory(Backoff)
    bytes: int = 0
    seconds: float = 0.0
    running_bytes: int = 0
    abandoned_bytes: int = 0
    late_in_place: int = 0
    """Operations whose pages were taken back, and that have yet to end."""
    staging_until: float = -math.inf
    _staging_seconds: float = 0.0
    _since: float = 0.0

    def stage_for_a_while(self) -> None:
        """For longer each time, if the store is late again as soon as it is tried."""
        if (now := _now()) >= self.staging_until:
            again = now < self.staging_until + self._staging_seconds
            seconds = 2 * self._staging_seconds if again else _FIRST_STAGING_SECONDS
            self._staging_seconds = min(seconds, _LONGEST_STAGING_SECONDS)
            self.staging_until = now + self._staging_seconds

    def add_running(self, change: int) -> None:
        now = _now()
        if self.running_bytes:
            self.seconds += now - self._since
        self._since = now
        self.running_bytes += change


@attrs.define(eq=False)
class Operation:
    """A store's read or write. It holds its staging, if it has any, until it really ends."""

    pages: Pages
    size: int
    channel: Channel
    grace: float
    lease: Lease | None
    ended: bool = False
    abandoned: bool = False
    _succeeded: Mask | None = None
    _woken: asyncio.Event = attrs.Factory(asyncio.Event)

    def end(self, succeeded: Mask | None) -> None:
        """None if it is given up."""
        self.ended, self.abandoned, self._succeeded = True, succeeded is None, succeeded
        self._woken.set()

    async def result(self) -> Mask:
        while not self.ended:
            self._woken.clear()
            await self._woken.wait()
        return np.zeros(len(self.pages), np.bool_) if self._succeeded is None else self._succeeded

    async def is_late(self, seconds: float) -> bool:
        """Wait for its end, or for this much silence."""
        number = self.channel.deadlines.start(seconds + self.grace, self._woken.set)
        try:
            await self._woken.wait()
        finally:
            self.channel.deadlines.end(number)
        return not self.ended


class Link:
    """A store that can neither raise nor keep a caller waiting."""

    def __init__(self, store: Store, timeout: float) -> None:
        self.store = adapted(store)
        self.traits = self.store.traits
        self.reads = Channel(Deadlines(timeout))
        self.writes = Channel(Deadlines(timeout))
        self.tasks: set[asyncio.Task[None]] = set()
        self.skipped_writes = 0
        self._operations: set[Operation] = set()
        self._timeout = timeout
        self._errors = 0
        self._closed = False
        self._usage = StoreUsage()
        self._stuck_keys: set[bytes] = set()
        self._questions = Deadlines(timeout)
        self._lookups = Backoff()
        self.agreement = Agreement(self._ask_generation, self.traits.shared, timeout)
        self._agreements = Backoff()
        # What never waits needs no deadline. A wrapper, which has no `in_place`, might wait.
        self._is_instant = self.traits.instant and self.traits.in_place > 0
        self._recorded = 0

    def accepts(self, channel: Channel, staging_size: int) -> bool:
        """False while backed off, or while hung I/O holds half of the staging."""
        hung = 2 * channel.abandoned_bytes >= staging_size
        return not hung and not channel.backoff.paused(_now())

    def works_in_place(self, channel: Channel) -> bool:
        is_prompt = not channel.late_in_place and _now() >= channel.staging_until
        return is_prompt and self.traits.in_place > 0

    def without_stuck(self, keys: Keys, wanted: Mask) -> Mask:
        """Leaves out each key whose read is hanging, so that nobody else waits for it."""
        if not self._stuck_keys:
            return wanted
        stuck = np.frombuffer(b"".join(self._stuck_keys), "V32")
        return wanted & ~np.isin(np.frombuffer(keys.tobytes(), "V32"), stuck)

    async def contains(self, keys: Keys, sizes: Numbers | None = None) -> Mask | None:
        """None if the store does not answer. With `sizes`, the pages are refreshed."""

        async def ask(rows: slice) -> Mask:
            store, some = self.store, keys[rows]
            held = store.contains(some) if sizes is None else store.refresh(some, sizes[rows])
            return _checked_mask(await held, len(some))

        found = np.zeros(len(keys), np.bool_)
        for start in range(0, len(keys), _KEYS_PER_LOOKUP):
            if self._lookups.paused(_now()):
                return None
            rows = slice(start, start + _KEYS_PER_LOOKUP)
            call = functools.partial(ask, rows)
            if (held := await self._ask(call, self._lookups, self._is_instant)) is None:
                return None
            found[rows] = held
        return found

    async def discard(self, keys: Keys) -> None:
        await self._ask(lambda: self.store.discard(keys), self._lookups)

    async def claim(self, key: Keys) -> bool:
        async def ask() -> bool:
            return bool(await self.store.claim(key))

        return bool(await self._ask(ask, self._lookups))

    def switch(self, namespace: bytes) -> None:
        self.agreement.begin_anew()
        self._recorded = 0
        try:
            self.store.switch(namespace)
        except Exception:
            self._errors += 1

    def touch(self, keys: Keys, ranks: Numbers) -> None:
        try:
            self.store.touch(keys, ranks)
        except Exception:
            self._errors += 1

    def start(
        self,
        channel: Channel,
        lease: Lease,
        pages: Pages,
        call: Callable[[Pages], Awaitable[Mask]],
        patience: float | None = None,
    ) -> Operation:
        """Run `call`, which reads or writes `pages` within `lease`.

        With `patience`, it is given up after that long, and that is not held against the store.
        """

        def expire() -> None:
            self.abandon(operation)
            if patience is None:
                self._fail(channel.backoff, "no answer within the deadline")

        lease.hold()
        grace = (channel.running_bytes + lease.size) / SLOWEST_RATE
        operation = Operation(pages, lease.size, channel, grace, lease)
        self._begin(operation, call, (patience or self._timeout) + grace, expire)
        return operation

    def start_in_place(
        self, channel: Channel, pages: Pages, call: Callable[[Pages], Awaitable[Mask]]
    ) -> Operation:
        """Run `call` on pages where they lie. If it is slow, it is abandoned: stage them then."""

        def expire() -> None:
            self.abandon(operation)
            channel.stage_for_a_while()

        permitted = Pages(pages.keys, pages.addresses, pages.sizes, Permit())
        operation = Operation(permitted, int(pages.sizes.sum()), channel, 0.0, None)
        self._begin(operation, call, min(_IN_PLACE_PATIENCE, self._timeout / 6), expire)
        return operation

    def abandon(self, operation: Operation) -> None:
        """Wait for it no longer. Pages that it had in place are their owner's again."""
        if operation.ended:
            return
        pages, channel = operation.pages, operation.channel
        channel.add_running(-operation.size)
        if pages.permit is not None:
            pages.permit.revoke()
            channel.late_in_place += 1
        else:
            channel.abandoned_bytes += operation.size
            if channel is self.reads and len(pages) == 1:
                self._stuck_keys.add(pages.keys.tobytes())
        operation.end(None)

    def cancel(self) -> None:
        """Give up whatever is running. A thread may go on using its staging, so that is kept."""
        for operation in list(self._operations):
            self.abandon(operation)
        for task in self.tasks:
            task.cancel()
        self.agreement.close()

    async def aclose(self, patience: float) -> None:
        self.counters()
        self._closed = True  # A closed store reports zeros, and no counter may go down.
        try:
            await within(patience, self.store.aclose)
        except Exception as error:
            cause = type(error).__name__
            log.warning("store did not close cleanly", store=self.traits.name, cause=cause)

    def count_error(self) -> None:
        self._errors += 1

    def counters(self) -> StoreCounters:
        try:
            if not self._closed:
                self._usage = _checked_usage(self.store.usage())
        except Exception:
            self._errors += 1
        return StoreCounters(
            usage=self._usage,
            bytes_read=self.reads.bytes,
            bytes_written=self.writes.bytes,
            read_seconds=self.reads.seconds,
            write_seconds=self.writes.seconds,
            errors=self._errors + self._usage.errors,
            skipped_writes=self.skipped_writes,
        )

    async def _ask_generation(self, generation: int) -> int | None:
        async def ask() -> int | None:
            recorded = await self.store.agree(generation)
            if recorded is not None and not 0 <= (recorded := int(recorded)) < GENERATIONS:
                raise ValueError("no generation")
            self._recorded = recorded or 0
            return recorded

        if self._agreements.paused(_now()):
            return None
        instant = self._is_instant and generation <= self._recorded
        return await self._ask(ask, self._agreements, instant)

    async def _ask(
        self, call: Callable[[], Awaitable[T]], backoff: Backoff, instant: bool = False
    ) -> T | None:
        try:
            if instant or asyncio.current_task() is None:  # Only such a store is asked outside one.
                answer = await call()
            else:
                answer = await self._questions.limit(self._timeout, call)
        except (Exception, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            self._fail(backoff, type(error).__name__)
            return None
        backoff.succeed()
        return answer

    def _begin(
        self,
        operation: Operation,
        call: Callable[[Pages], Awaitable[Mask]],
        seconds: float,
        expire: Callable[[], None],
    ) -> None:
        pages, channel = operation.pages, operation.channel

        async def run() -> None:
            try:
                succeeded = _checked_mask(await call(pages), len(pages))
            except Exception as error:
                succeeded = np.zeros(len(pages), np.bool_)
                if not (operation.abandoned and pages.permit):
                    self._fail(channel.backoff, type(error).__name__)
            channel.deadlines.end(number)
            channel.deadlines.progress(number)
            self._end(operation, succeeded)

        def ended(task: asyncio.Task[None]) -> None:
            self.tasks.discard(task)
            self._operations.discard(operation)
            channel.deadlines.end(number)
            self.abandon(operation)

        channel.add_running(operation.size)
        number = channel.deadlines.start(seconds, expire)
        self._operations.add(operation)
        self.tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(ended)

    def _end(self, operation: Operation, succeeded: Mask) -> None:
        pages, channel = operation.pages, operation.channel
        if operation.abandoned and pages.permit is not None:
            channel.late_in_place -= 1
            return
        # A prompt refusal keeps nobody waiting, and a pause would lose pages once there is room.
        if moved := int(np.dot(pages.sizes, succeeded)):
            channel.bytes += moved
            channel.backoff.succeed()
        if operation.abandoned:
            channel.abandoned_bytes -= operation.size
            if channel is self.reads and len(pages) == 1:
                self._stuck_keys.discard(pages.keys.tobytes())
        else:
            channel.add_running(-operation.size)
            operation.end(succeeded)
        if operation.lease is not None:
            operation.lease.release()

    def _fail(self, backoff: Backoff, cause: str) -> None:
        self._errors += 1
        tripped = backoff.tripped
        backoff.fail(_now())
        if not tripped:
            log.warning("store call failed", store=self.traits.name, cause=cause)


def _checked_usage(answer: object) -> StoreUsage:
    zeros = attrs.asdict(StoreUsage())
    return StoreUsage(**{name: type(zero)(getattr(answer, name)) for name, zero in zeros.items()})


def _checked_mask(answer: object, rows: int) -> Mask:
    mask = np.asarray(answer)
    if mask.shape != (rows,) or (rows and mask.dtype != np.bool_):
        raise TypeError("a store must answer with one bool for each page")
    return mask.astype(np.bool_)
