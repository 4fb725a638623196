"""One request as the state machine sees it: the handlers that kvflow.lifecycle names."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import attrs

from kvflow import lifecycle
from kvflow._native import core
from kvflow._native.core import Outcome
from kvflow.devices.device import Stream
from kvflow.errors import (
    DeviceError,
    InvalidArgumentError,
    InvalidStateError,
    KVFlowError,
    PageLostError,
)
from kvflow.lifecycle import State
from kvflow.log import log, tracing
from kvflow.runtime.copies import DONE
from kvflow.runtime.offload import REMOTE
from kvflow.runtime.services import Services, fresh_copy
from kvflow.runtime.tasks import Signal, detach
from kvflow.stores.store import Keys

_SUSPENDED = State.SUSPENDED  # Looked up once, as DONE is.
_HISTORY = 32
_NOTHING_REUSED = (0, 0, 0, 0)  # Tokens from the device, the host, the disk and the remote tier.
_REMATCHES = 3  # After this many failed loads a request goes on with no hit.


class Transition(NamedTuple):
    """One move of a cache, at the event loop's time."""

    time: float
    event: str
    source: State
    destination: State


Move = tuple[float, tuple[State, str, State]]


class _Superseded(Exception):
    """The request ended while a handler waited. The handler holds nothing, so it just stops."""


@attrs.define(eq=False, repr=False, on_setattr=attrs.setters.NO_OP)
class Request:
    """Its pages and its promise are in the books alone, so one call gives everything back."""

    services: Services
    sequence: core.Sequence
    request_id: str | None
    step: int | None = None
    """The largest reserve that it is promised after its prompt."""
    counted: bool = True
    caller_fills: bool = False
    prefetching: bool = False

    state: State = lifecycle.INITIAL
    pending: str | None = None
    """The event whose handler is running."""
    ended: bool = False
    error: KVFlowError | None = None
    signal: Signal = attrs.Factory(Signal)
    history: deque[Move] = attrs.Factory(partial(deque, (), _HISTORY))

    reuse_limit: int | None = None
    """Set while its position is still to be matched."""
    looked_up: bool = False
    shortfall: int = 0
    placed: bool = False
    """It has its room, and its pages are on their way."""
    loading: bool = False
    admitted_before: bool = False
    reused: tuple[int, ...] = _NOTHING_REUSED

    secret: bytes | None = None
    """Names its pages in a store, while they are only there."""
    stored_tokens: int = 0
    stored_keys: Keys | None = None

    _counted_on: int = 0
    """The hit in memory on whose account no store was asked."""
    _remote_share: float = 0.0
    _fences: tuple[int, ...] = ()
    _cause: str = ""
    _swept: bool = False

    books: core.Books = attrs.field(init=False)
    rows: core.Rows = attrs.field(init=False)
    number: int = attrs.field(init=False)
    stream: Stream = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        services = self.services
        self.books, self.rows = services.books, core.Rows([self.sequence])
        self.number, self.stream = next(services.numbers), services.config.stream
        services.requests[self] = None
        services.totals.created += self.counted

    @property
    def id(self) -> str:
        return f"request-{self.number}" if self.request_id is None else self.request_id

    # What callers use.

    @property
    def capacity_tokens(self) -> int:
        """The tokens that it has pages for. Before its first reserve, the extra ones have none."""
        sequence, config = self.sequence, self.services.config
        blocks = max(len(sequence.page_table(group)) for group in range(len(sequence.held())))
        return min(sequence.reserved + config.extra_tokens, blocks * config.tokens_per_block)

    def refusal(self, call: str) -> KVFlowError:
        """Why `call` cannot be made now."""
        if self.pending and not self.ended:
            return InvalidStateError(
                f"cannot {call} a cache in state {self.state} during its {self.pending}; await that"
            )
        error = lifecycle.illegal(call, self.state)
        if self.error is None:
            return error
        return type(self.error)(f"{error}. It ended because {self.error}")

    def check(self, event: str) -> None:
        if self.pending or self.state not in lifecycle.SOURCES[event]:
            raise self.refusal(event)

    def fire(self, event: str) -> None:
        """Make a transition, or start it if its handler must wait."""
        self.check(event)
        self.pending = event
        self.sequence.running = False
        self.services.tasks.run(self._transit(event))

    def end(self, event: str, error: KVFlowError | None = None, cause: str = "") -> None:
        """Finish, fail or cancel. The state is draining or released when this returns."""
        if self.ended:
            return
        self.ended, self.error = True, error
        self._cause = cause
        self.pending = event
        self.sequence.running = False
        self.services.tasks.run(self._drain(event))

    def end_for(self, error: BaseException | None) -> None:
        """End it by the edge that fits how its caller's code has ended."""
        if isinstance(error, Exception):
            self.end("fail", cause=type(error).__name__)  # Its message could hold a prompt.
        else:
            self.end("finish" if error is None else "cancel")

    def use_stream(self, stream: Stream) -> None:
        if stream is not None and stream is not self.stream:
            self.stream = self.services.tiers.checked_stream(stream)
            self.services.stream_changes += 1

    def abandon_drain(self) -> None:
        self._swept = True
        self.services.tasks.run(self._release())

    @contextlib.contextmanager
    def cancelling(self) -> Iterator[None]:
        """Takes the cancel edge if the caller is cancelled while it waits."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Exception):
                self.end("cancel")
            raise

    async def settle(self, event: str) -> None:
        """Wait for the transition that `fire(event)` started."""
        if self.pending:
            with self.cancelling():
                while self.pending and not self.ended:
                    await self.signal.wait()
        if self.ended:
            raise fresh_copy(self.error) if self.error else self.refusal(event)

    async def wait_until_released(self) -> None:
        while self.state is not State.RELEASED:
            await self.signal.wait()

    def pages_needed(self, length: int) -> list[int]:
        sequence = self.sequence
        return self.services.tiers.capacity.pages_needed(
            length,
            prompt_length=sequence.prompt_length,
            committed=sequence.committed,
            step=self.step,
        )

    def promise(self, length: int | None = None) -> list[int]:
        """The pages that admission holds for it, or for a fork that grows to `length`."""
        sequence = self.sequence
        if self.prefetching:
            return [0] * len(sequence.held())
        length = sequence.max_committed if length is None else length
        if self.services.config.admission == "max_utilization":
            length = min(length, max(sequence.prompt_length, sequence.reserved) + 1)
        return self.pages_needed(length)

    def slabs_charged(self) -> int:
        if not self.sequence.on_device:
            return 0
        pages = list(map(max, self.promise(), self.sequence.held()))
        return self.services.tiers.capacity.slabs_for(pages)

    def place(self) -> Outcome:
        """One attempt to take its promise and its pages."""
        books, sequence = self.books, self.sequence
        self.services.tiers.tell_time()
        if self.reuse_limit is not None:
            outcome = books.admit(sequence, self.promise(), self.reuse_limit)
        elif sequence.on_host:
            outcome = books.admit_from_host(sequence, self.promise())
        else:
            outcome = books.admit_blank(sequence, self.promise())
        self.placed = outcome is DONE
        return outcome

    def left_for_disk(self, secret: bytes, keys: Keys) -> None:
        self.secret, self.stored_keys, self.stored_tokens = secret, keys, self.capacity_tokens
        self.books.vacate(self.sequence)

    def match_again(self, limit: int) -> None:
        """Give the hit back and take its place at the front of the line, in one step."""
        self._count_reuse(_NOTHING_REUSED)
        self._discard_stored()
        self.services.admission.leave(self)
        self.books.restart(self.sequence)
        self.reuse_limit, self.placed = limit, False
        self.services.admission.enter(self, first=True)
        self.services.advance()  # Another may be ahead of it, and want that room.

    async def look_up(self) -> None:
        archive = self.services.archive
        if archive and self.reuse_limit and not self.looked_up:
            self.loading = True
            try:
                self._counted_on = await archive.look_up(self.sequence, self.reuse_limit)
            finally:
                self.loading, self.looked_up = False, True
                self.services.advance()  # Whoever called try_resume is watching for this.
        self.looked_up = True

    # Driving the machine.

    async def _transit(self, event: str) -> None:
        try:
            await lifecycle.TRIGGERS[event](self)
        except _Superseded:
            return
        except KVFlowError as error:
            self.end("fail", error)
            return
        self.pending = None
        self.sequence.running = self.state is not _SUSPENDED
        self.signal.notify()
        self.services.advance()

    async def _drain(self, event: str) -> None:
        await lifecycle.TRIGGERS[event](self)
        if not self._quiet():
            self.signal.notify()
            self.services.admission.draining.add(self)
            self.services.advance()
        await self._release()

    async def _release(self) -> None:
        self.pending = "drained"
        await lifecycle.TRIGGERS["drained"](self)
        self.pending = None
        self.signal.notify()
        self.services.advance()

    def moved(self, event: str, source: State) -> None:
        services, edge = self.services, (source, event, self.state)
        self.history.append((services.tiers.clock(), edge))
        if self.counted:
            services.totals.transitions[edge] += 1
        if tracing():
            log.debug(
                "transition",
                request_id=self.id,
                trigger=event,
                source=source.value,
                destination=self.state.value,
            )

    async def _until(self, condition: Callable[[], bool], signal: Signal) -> None:
        if not self.ended and not condition():
            await detach()
            while not self.ended and not condition():
                await signal.wait()
        if self.ended:
            raise _Superseded

    def _quiet(self) -> bool:
        """Whether its own forward passes and copies have ended."""
        books = self.books
        busy = self.loading or books.waiting(self.sequence) or any(map(books.running, self._fences))
        return self._swept or not busy

    def _fence(self) -> None:
        self._fences = (self.sequence.fence,)  # The last commit's holds even if this one fails.
        if ticket := self.services.tiers.fence(self.stream):
            self._fences += (ticket,)

    # The handlers.

    def prompt_remains(self) -> bool:
        return self.sequence.committed < self.sequence.prompt_length

    async def bring_in(self) -> None:
        """Await admission, and then the copies that bring its pages to the device."""
        services, books, sequence = self.services, self.books, self.sequence
        admission = services.admission
        if not self.placed and sequence.on_device:
            admission.leave(self)  # It was only parked.
            return
        if not self.placed and self not in admission:
            if services.archive:
                await self.look_up()
                if self.ended:
                    raise _Superseded
            admission.enter(self)
        failures = 0
        while True:
            if not self.placed:
                await self._await_admission()
            if self.ended or books.waiting(sequence):
                await self._until(lambda: not books.waiting(sequence), services.tiers.changed)
            if sequence.committed < self._counted_on and await self._find_evicted_hit():
                continue
            if (not services.archive or await self._load()) and not books.damaged(sequence):
                break
            if self.reuse_limit is None:
                raise PageLostError(
                    f"a page of {self.id} could not be brought to the device; compute it again"
                )
            failures += 1
            self.match_again(self.reuse_limit if failures < _REMATCHES else 0)
        books.arrive(sequence, not self.caller_fills)
        if self.counted and not self.admitted_before:
            services.totals.requests += 1
            services.totals.prompt_tokens += sequence.prompt_length
        if self.reuse_limit is not None:
            device, host, stored = sequence.reused
            remote = round(stored * self._remote_share)
            self._count_reuse((device, host, stored - remote, remote))
        self.reuse_limit, self.placed, self.admitted_before = None, False, True

    async def _find_evicted_hit(self) -> bool:
        """Memory lost part of the hit while it queued. Returns whether the stores have more."""
        self.looked_up = False
        await self.look_up()
        if self.ended:
            raise _Superseded
        self._counted_on, limit = 0, self.reuse_limit or 0
        if more := self.books.probe(self.sequence, limit) > self.sequence.committed:
            self.match_again(limit)
        return more

    async def _await_admission(self) -> None:
        totals, clock = self.services.totals, self.services.tiers.clock
        started = clock()
        totals.waits += self.counted
        try:
            await self._until(lambda: self.placed, self.signal)
        finally:
            totals.wait_seconds += (clock() - started) * self.counted

    async def _load(self) -> bool:
        """Fill the pages that only a store has. Draining waits for this, as for any own copy."""
        archive, sequence = self.services.archive, self.sequence
        if archive is None or not (self.secret or sequence.needs_loads):
            return True
        self.loading = True
        try:
            await detach()
            if self.secret:
                self.stored_keys, loaded = await archive.load_own(
                    sequence, self.secret, self.stored_tokens
                )
            else:
                sources = await archive.load_hit(sequence)
                self._remote_share = float((sources == REMOTE).mean())
                if not (loaded := bool(sources.all())):
                    self.books.salvage(sequence, sources != 0)
        finally:
            self.loading = False
            self.services.tiers.changed.notify()
        self.services.tiers.check_device()
        if self.ended:
            raise _Superseded
        self._discard_stored()
        return loaded

    def _discard_stored(self) -> None:
        if self.services.archive and self.stored_keys is not None:
            self.services.archive.discard(self.stored_keys)
        self.secret = self.stored_keys = None

    def _count_reuse(self, reused: tuple[int, ...]) -> None:
        if self.counted and reused != self.reused:
            totals = self.services.totals.reused_tokens
            for tier, tokens in enumerate(reused):
                totals[tier] += tokens - self.reused[tier]
        self.reused = reused

    async def end_prefill(self) -> None:
        """Under a window, decoding needs fewer pages than the prompt's chunks did."""
        if self.services.tiers.layout.has_window:
            self.books.promise(self.sequence, self.promise())

    async def park(self) -> None:
        """Await the caller's last forward pass. Its bytes move once the room is wanted."""
        self._fence()
        await self._until(self._quiet, self.services.tiers.changed)
        self.services.admission.park(self)

    async def withdraw(self) -> None:
        """Leave every queue, or mark the end of the caller's work on its stream."""
        if self.state is _SUSPENDED:
            self.services.admission.leave(self)
            return
        try:
            self._fence()
        except (DeviceError, InvalidArgumentError):
            # The manager is ending, or the stream is capturing or foreign and runs nothing.
            return

    async def release_resources(self) -> None:
        """Await its own loads and forward passes, then give everything back."""
        services, sequence = self.services, self.sequence
        if self in services.admission.draining and not self._quiet():
            await detach()
            while not self._quiet():
                await services.tiers.changed.wait()
        _, (source, event, _) = self.history[-1]
        if event == "fail":
            log.warning(
                "request failed",
                request_id=self.id,
                error=self._cause or repr(self.error),
                failed_in=source.value,
                released_pages=sum(sequence.held()),
            )
        services.tiers.tell_time()
        if services.archive:
            services.archive.touch(sequence)
            self._discard_stored()
        self.books.release(sequence)
        services.admission.draining.discard(self)
        del services.requests[self]
