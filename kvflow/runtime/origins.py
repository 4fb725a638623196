"""The ways in which a request begins, and the hand-off by which it begins elsewhere."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from functools import partial
from typing import Any

from kvflow._native import core
from kvflow._native.core import Outcome
from kvflow.errors import InvalidArgumentError, InvalidStateError, OutOfPagesError, StoreError
from kvflow.layout.scope import MediaItems, media_marks, scope_of, split_media
from kvflow.placement import LOADING, Placements
from kvflow.runtime.admission import Admission
from kvflow.runtime.arguments import check_encoder_length, prompt_length
from kvflow.runtime.arrival import Arrivals
from kvflow.runtime.gate import Gate
from kvflow.runtime.generations import Generations
from kvflow.runtime.handlers import Handlers
from kvflow.runtime.offload import Offload, Parcel
from kvflow.runtime.request import (
    FILL,
    FORK,
    HAND_OFF,
    PREFETCH,
    UNCOUNTED,
    WARM_UP,
    Origin,
    Request,
)
from kvflow.runtime.room import DONE, Room
from kvflow.runtime.tasks import Tasks
from kvflow.runtime.totals import Totals

Salt = str | bytes | None

_NONCE_BYTES = 16
_UNSHARED = b"\0"  # After the nonce, in the ticket of a request that may publish nothing.


class Origins:
    def __init__(
        self,
        room: Room,
        placements: Placements[Request],
        handlers: Handlers,
        arrivals: Arrivals,
        admission: Admission,
        offload: Offload,
        generations: Generations,
        totals: Totals,
        gate: Gate,
        tasks: Tasks,
    ) -> None:
        self._room, self._books, self._placements = room, room.books, placements
        self._handlers, self._arrivals, self._admission = handlers, arrivals, admission
        self._offload, self._totals, self._gate, self._tasks = offload, totals, gate, tasks
        self._numbers = itertools.count(1)
        self._probes: set[core.Sequence] = set()
        generations.on_change.append(self._forget_prefixes)

    def _forget_prefixes(self) -> None:
        for request in self._placements:
            sequence = request.sequence
            encoded = request.has_encoder_output()
            request.stale |= sequence.on_device or sequence.committed > 0 or encoded
        self._books.clear()
        identity = self._room.layout.identity
        for sequence in (*(request.sequence for request in self._placements), *self._probes):
            if not sequence.scope.startswith(identity):
                sequence.scope = identity + sequence.scope[len(identity) :]

    def open(
        self, prompt: Any, salt: Salt, adapter: str | None, media: MediaItems, length: int
    ) -> core.Sequence:
        """A sequence that may grow to `length`. The caller must see that it is released."""
        room = self._room
        marks, encoder = [], None
        if not (media is None or (type(media) is tuple and not media)):
            placed, encoder = split_media(media)
            marks = media_marks(placed, prompt_length(prompt))
        if encoder:
            check_encoder_length(room.capacity, encoder.length, length)
        scope = scope_of(room.layout.identity, salt, adapter, encoder)
        sequence = self._books.open(scope, prompt, marks, length, length + room.capacity.overrun)
        if encoder:
            sequence.encoder_length = encoder.length
        return sequence

    def begin(
        self,
        sequence: core.Sequence,
        origin: Origin,
        request_id: str | None = None,
        step: int | None = None,
    ) -> Request:
        room, number, counted = self._room, next(self._numbers), origin not in UNCOUNTED
        request = Request(
            room, sequence, origin, number, request_id, room.config.stream, step, counted
        )
        self._placements.add(request)
        self._totals.created += counted
        return request

    # Hand-offs.

    def _hand_off_store(self) -> int:
        if self._offload.hand_off_store is None:
            raise InvalidArgumentError("a hand-off needs a remote tier; give Config a remote_url")
        return self._offload.hand_off_store

    def checked_ticket(self, text: object) -> bytes:
        pattern = f"[0-9a-f]{{{2 * _NONCE_BYTES}}}({_UNSHARED.hex()})?"
        if not isinstance(text, str) or not re.fullmatch(pattern, text):
            raise InvalidArgumentError(
                "prefilled must be a bool, or the text that hand_off returned"
            )
        self._hand_off_store()
        return bytes.fromhex(text)

    def _parcel(self, sequence: core.Sequence, ticket: bytes) -> Parcel:
        return Parcel(self._hand_off_store(), ticket, sequence.committed)

    def begin_prefilled(
        self,
        sequence: core.Sequence,
        ticket: bytes | None,
        request_id: str | None,
        step: int | None,
    ) -> Request:
        sequence.start_at(sequence.known, sequence.known)
        request = self.begin(sequence, FILL if ticket is None else HAND_OFF, request_id, step)
        if ticket is not None:
            request.parcel = self._parcel(sequence, ticket)
            if len(ticket) > _NONCE_BYTES:
                request.unshare()
        return request

    async def hand_off(self, request: Request) -> str:
        offload, sequence = self._offload, request.sequence
        request.check_between_steps("hand off")
        self._hand_off_store()
        committed, abandoned = sequence.committed, False

        def check_unchanged() -> None:
            if not request.ended and not committed == sequence.committed == sequence.reserved:
                raise InvalidStateError(
                    "the cache moved on during its hand-off; await hand_off first"
                )
            if request.stale:
                raise StoreError(
                    "the cache was cleared after this request began, so its KV may not leave this "
                    "manager; decode here, or compute it again"
                )

        async def save() -> str | None:
            await offload.learn_generation()
            request.check_between_steps("hand off")
            check_unchanged()
            ticket = os.urandom(_NONCE_BYTES) + _UNSHARED * request.unshared
            parcel = self._parcel(sequence, ticket)
            saved = await offload.save_parcel(sequence, parcel)
            try:
                check_unchanged()
            except (InvalidStateError, StoreError):
                offload.discard(parcel)
                raise
            if abandoned:  # Nobody will ever have the ticket.
                offload.discard(parcel)
                return None
            if not saved:
                raise StoreError("the remote tier did not take every page; retry, or decode here")
            offload.disown(parcel)
            return ticket.hex()

        with self._handlers.cancelling(request):
            try:
                ticket: str = await self._tasks.call(save)
            finally:
                abandoned = True
        return ticket

    # Those that never queue.

    async def fork(self, parent: Request, length: int, request_id: str | None) -> Request:
        """An admitted child, which has yet to resume."""
        books, theirs = self._books, parent.sequence
        sequence = books.open(theirs.scope, (), [], length, length + self._room.capacity.overrun)
        children: list[Request] = []  # A fork that is refused never was a request.
        tenants = self._admission.tenants

        def place() -> Outcome:
            parent.check_between_steps("fork")
            if parent.tenant and not tenants.may_run(parent, length):
                raise OutOfPagesError(
                    "a fork would pass its tenant's running quota; release a request, or raise it"
                )
            outcome = books.admit_fork(sequence, theirs, parent.promise(length))
            if outcome is DONE:
                children.append(self._child(parent, sequence, request_id))
                if parent.tenant:
                    tenants.inherit(children[0], parent)
                    tenants.admit(children[0])
            return outcome

        try:
            await self._admission.get_room(place, "a fork")
        finally:
            if not children:
                books.release(sequence)
        return children[0]

    def _child(self, parent: Request, sequence: core.Sequence, request_id: str | None) -> Request:
        origin = WARM_UP if parent.origin is WARM_UP else FORK if parent.sequence.filled else FILL
        child = self.begin(sequence, origin, request_id, parent.step)
        child.stream, child.admitted, child.reused = parent.stream, True, parent.reused
        child.encoder_input = parent.encoder_input
        child.stale, child.unshared = parent.stale, parent.unshared
        self._placements.move(child, LOADING)
        return child

    async def probe(self, sequence: core.Sequence) -> int:
        """Takes `sequence` over. It is no request at all."""
        self._probes.add(sequence)
        try:
            limit = max(0, sequence.known - 1)
            if self._offload.traits:
                await self._offload.look_up(sequence, limit)
            return self._books.probe(sequence, limit)
        finally:
            self._probes.remove(sequence)
            self._books.release(sequence)

    async def prefetch(self, sequence: core.Sequence, limit: int) -> int:
        request, handlers = self.begin(sequence, PREFETCH), self._handlers
        request.reuse_limit, sequence.read_only = limit, True

        def place() -> Outcome:
            self._gate.check_open()
            if (outcome := self._admission.place(request)) is Outcome.NO_ROOM:
                raise OutOfPagesError  # No suspended request is to move for a guess.
            return outcome

        try:
            await self._arrivals.await_look_up(request)
            with contextlib.suppress(OutOfPagesError):
                await self._admission.get_room(place, "a prefetch")
                handlers.fire(request, "resume")
                await handlers.settle(request, "resume")
        except BaseException as error:
            handlers.end_for(request, error)
            raise
        handlers.end(request, "finish")
        await handlers.await_release(request)
        return sum(request.reused)

    async def warm_up(self, count: int, tokens: int, decode: bool) -> list[Request]:
        """Each is at its last step, with that step reserved: all of them, or none."""
        room, books, capacity = self._room, self._books, self._room.capacity
        if decode:
            prompt = committed = tokens - 1
            reserved = committed + capacity.decode_step
        else:
            prompt, committed, reserved = tokens, max(0, tokens - capacity.chunk), tokens
        needed = capacity.pages_needed(
            tokens, prompt_length=prompt, committed=committed, step=capacity.decode_step
        )
        total = [count * pages for pages in needed]
        if not capacity.fits(total) or books.slack(total) < 0:
            raise OutOfPagesError(
                f"{count} warm-up requests of {tokens} tokens need {room.by_group(total)} pages, "
                f"and {room.free_pages()} are free; ask for less"
            )
        requests: list[Request] = []
        try:
            for _ in range(count):
                sequence = books.open(b"", (), [], tokens, tokens + capacity.overrun)
                sequence.make_dummy(prompt)
                sequence.encoder_length = capacity.encoded
                sequence.start_at(committed, reserved)
                requests.append(self.begin(sequence, WARM_UP, step=capacity.decode_step))
                place = partial(self._admission.place, requests[-1])
                await self._admission.get_room(place, "a warm-up request")
                self._handlers.fire(requests[-1], "resume")
            for request in requests:
                await self._handlers.settle(request, "resume")
        except BaseException as error:
            for request in requests:
                self._handlers.end_for(request, error)
            raise
        return requests
