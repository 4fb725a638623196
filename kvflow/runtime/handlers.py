"""Drives the life cycle: fires its events, and is the handlers that kvflow.lifecycle names.

A transition runs at once, in its caller's own call. Only if its handler must wait does it move to a
task of the manager's. A handler holds nothing itself, so ending a request never interrupts one.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator

from kvflow.errors import DeviceError, InvalidArgumentError, KVFlowError
from kvflow.lifecycle import MOVES, TRIGGERS, State
from kvflow.log import log, tracing
from kvflow.placement import DRAINING, GONE, ON_DEVICE, PARKED, Placements
from kvflow.runtime.admission import Admission
from kvflow.runtime.arrival import Arrivals, Superseded, check_live
from kvflow.runtime.copies import Copies
from kvflow.runtime.gate import Gate, fresh_copy
from kvflow.runtime.offload import Offload
from kvflow.runtime.progress import Clock, Progress
from kvflow.runtime.request import HISTORY, Request
from kvflow.runtime.room import Room
from kvflow.runtime.spill import Spill
from kvflow.runtime.tasks import Tasks, detach
from kvflow.runtime.totals import Totals

_SUSPENDED, _PREFILL = State.SUSPENDED, State.PREFILL  # Looked up once, as DONE is.


class Handlers:
    def __init__(
        self,
        room: Room,
        placements: Placements[Request],
        arrivals: Arrivals,
        admission: Admission,
        spill: Spill,
        copies: Copies,
        offload: Offload,
        totals: Totals,
        gate: Gate,
        tasks: Tasks,
        clock: Clock,
        progress: Progress,
    ) -> None:
        self._books, self._has_window = room.books, room.layout.has_window
        self._placements, self._arrivals, self._admission = placements, arrivals, admission
        self._spill, self._copies, self._offload, self._totals = spill, copies, offload, totals
        self._tasks, self._clock, self._progress = tasks, clock, progress
        self._device_stopped = False
        self.bring_in, arrivals.on_loss = arrivals.bring_in, self.end
        gate.on_shut.append(self._end_all)

    # Firing.

    def fire(self, request: Request, event: str) -> None:
        """Make a transition, or start it if its handler must wait."""
        request.check_event(event)
        request.sequence.running = False
        self._tasks.run(self._transit(request, event))

    def resume_new(self, request: Request) -> None:
        """The same, for one that has only just been made."""
        self._tasks.run(self._transit(request, "resume"))

    def complete_prompt(self, request: Request) -> None:
        """Its handler never waits. One in line may fit now, by sharing this prompt's pages."""
        if request.state is _PREFILL and not request.pending:
            self._tasks.run(TRIGGERS["prompt_committed"](request, self))
            progress = self._progress
            if self._admission.line.ranks or progress.watchers or progress.changed.awaited:
                progress.advance()

    def end(self, request: Request, event: str, error: KVFlowError | None = None) -> None:
        """Finish, fail or cancel. The state is draining or released when this returns."""
        if not request.ended:
            request.ended, request.error, request.pending = True, error, event
            request.sequence.running = False
            self._tasks.run(self._drain(request, event))

    def end_for(self, request: Request, error: BaseException | None) -> None:
        """End it by the edge that fits how its caller's code has ended."""
        if not isinstance(error, Exception):
            self.end(request, "finish" if error is None else "cancel")
        elif not request.ended:
            request.cause = type(error).__name__  # Its message could hold a prompt.
            self.end(request, "fail")

    def _end_all(self, event: str, error: KVFlowError) -> None:
        for request in sorted(self._placements, key=operator.attrgetter("number")):
            self.end(request, event, error)
        self._progress.advance()

    def release_all(self) -> None:
        """The device has stopped, so those still draining have nothing left to wait for."""
        self._device_stopped = True
        for request in list(self._placements):
            self._tasks.run(self._drain(request, None))

    async def _transit(self, request: Request, event: str) -> None:
        request.pending = event
        try:
            await TRIGGERS[event](request, self)
        except Superseded:
            return
        except KVFlowError as error:
            self.end(request, "fail", error)
            return
        request.pending = None
        request.sequence.running = request.state is not _SUSPENDED
        if request.signal:
            request.signal.notify()
        self._progress.advance()

    async def _drain(self, request: Request, event: str | None) -> None:
        """Without an `event`, it is draining already."""
        if event:
            await TRIGGERS[event](request, self)
        request.pending = "drained"
        await TRIGGERS["drained"](request, self)
        request.pending = None
        if request.signal:
            request.signal.notify()
        self._progress.advance()

    def moved(self, request: Request, move: int) -> None:
        request.history.append((self._clock.now(), move))
        self._totals.moves[move] += request.counted
        if tracing():
            source, event, destination = map(str, MOVES[move])
            log.debug(
                "transition",
                request_id=request.id,
                trigger=event,
                source=source,
                destination=destination,
            )

    # Waiting, in a caller's task.

    @contextlib.contextmanager
    def cancelling(self, request: Request) -> Iterator[None]:
        """Takes the cancel edge if the caller is cancelled while it waits."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Exception):
                self.end(request, "cancel")
            raise

    async def settle(self, request: Request, event: str) -> None:
        """Wait for the transition that `fire(event)` started."""
        if request.pending:
            with self.cancelling(request):
                while request.pending and not request.ended:
                    await request.changed()
        if request.ended:
            raise fresh_copy(request.error) if request.error else request.refusal(event)

    async def await_release(self, request: Request) -> None:
        while request.pending:
            await request.changed()

    # The handlers. `bring_in` has a module of its own.

    async def end_prefill(self, request: Request) -> None:
        """Under a window, decoding needs fewer pages than the prompt's chunks did."""
        if self._has_window:
            self._books.promise(request.sequence, request.promise())

    async def park(self, request: Request) -> None:
        """Await the caller's last forward pass. Its bytes move once the room is wanted."""
        del request.history[:-HISTORY]  # Only suspending lets it grow.
        self._fence(request)
        await self._await_transfers(request)
        check_live(request)
        self._placements.move(request, PARKED)

    async def withdraw(self, request: Request) -> None:
        """Leave every queue, and mark the end of the caller's work on its stream."""
        ran = request.place is ON_DEVICE and self._copies.has_streams
        self._admission.withdraw(request, DRAINING)
        if ran:
            try:
                self._fence(request)
            except (DeviceError, InvalidArgumentError):
                # The manager is ending, or the stream is capturing or foreign and runs nothing.
                return

    async def release_resources(self, request: Request) -> None:
        """Await its own transfers and forward passes, then give everything back."""
        sequence = request.sequence
        if self._books.busy(sequence) and not self._device_stopped:
            self._spill.expect(request)
            request.notify()
            self._progress.advance()
            await self._await_transfers(request)
        source, event, _ = MOVES[request.history[-1][1]]
        pages = sum(sequence.held()) if event == "fail" else 0
        now = self._clock.tell_books()
        if self._offload.traits:
            self._offload.touch(sequence)
            self._offload.repair.note(sequence, now - request.history[0][0])
            self._arrivals.drop_parcel(request)
        self._books.release(sequence)
        self._spill.settle(request, GONE)
        if event == "fail":
            log.warning(
                "request failed",
                request_id=request.id,
                error=request.cause or repr(request.error),
                failed_in=source.value,
                released_pages=pages,
            )

    def _fence(self, request: Request) -> None:
        if ticket := self._copies.fence(request.stream):
            self._books.await_fence(request.sequence, ticket)

    async def _await_transfers(self, request: Request) -> None:
        if self._books.busy(request.sequence):
            await detach()
            while ticket := self._books.busy(request.sequence):
                await self._copies.end_of(ticket).wait()
