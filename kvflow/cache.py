"""One request's cache."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kvflow.devices.device import Stream
from kvflow.errors import InvalidStateError
from kvflow.layout.scope import EncoderInput
from kvflow.lifecycle import MOVES, State
from kvflow.runtime.admission import Admission, WaitReason
from kvflow.runtime.arguments import checked_count, checked_id, checked_length, checked_seconds
from kvflow.runtime.arrival import Arrivals
from kvflow.runtime.gate import Gate
from kvflow.runtime.handlers import Handlers
from kvflow.runtime.origins import Origins
from kvflow.runtime.request import HISTORY, Request, Transition
from kvflow.runtime.room import DONE
from kvflow.runtime.steps import Steps

__all__ = ["Cache", "Tokens", "Transition", "WaitReason"]

Tokens = Sequence[int] | NDArray[np.integer[Any]] | Any
"""A list, a NumPy array or any buffer of integers from 0 to 2**31 - 1."""


class Cache:
    """A request's pages and its state. A manager makes these; see docs/lifecycle.md.

    A call that is cancelled while it waits ends the cache. One that is refused changes nothing.
    """

    def __init__(
        self,
        gate: Gate,
        handlers: Handlers,
        steps: Steps,
        arrivals: Arrivals,
        admission: Admission,
        origins: Origins,
        request: Request,
    ) -> None:
        self._gate, self._handlers, self._steps = gate, handlers, steps
        self._arrivals, self._admission, self._origins = arrivals, admission, origins
        self._request = request

    def __repr__(self) -> str:
        return f"<Cache {self.request_id!r} {self.state}, {self.committed_tokens} tokens>"

    @property
    def request_id(self) -> str:
        return self._request.id

    @property
    def state(self) -> State:
        return self._request.state

    @property
    def error(self) -> Exception | None:
        """What ended it, if the manager did."""
        return self._request.error

    @property
    def history(self) -> tuple[Transition, ...]:
        """Its latest transitions, oldest first."""
        moves = [(time, *MOVES[move]) for time, move in self._request.history[-HISTORY:]]
        return tuple(Transition(time, event, source, end) for time, source, event, end in moves)

    @property
    def prompt_tokens(self) -> int:
        return self._request.sequence.prompt_length

    @property
    def reused_tokens(self) -> int:
        """The tokens of the prompt that it did not have to compute."""
        request = self._request
        return sum(request.reused) if request.reuse_limit is None else 0

    @property
    def committed_tokens(self) -> int:
        """The tokens whose KV it has, which is the position of the next one."""
        return self._request.sequence.committed

    @property
    def encoder_input(self) -> EncoderInput | None:
        """The one that it was given among its `media`."""
        return self._request.encoder_input

    @property
    def needs_encoder(self) -> bool:
        """Whether its next forward pass must write all its cross-attention pages."""
        return self._request.sequence.needs_encoder

    @property
    def tier(self) -> str | None:
        """Where its pages are kept: `device`, `host` or `disk`. None if it holds none."""
        sequence = self._request.sequence
        if sequence.on_device or sequence.on_host:
            return "device" if sequence.on_device else "host"
        return self._arrivals.store_of(self._request)

    @property
    def snapshot_position(self) -> int | None:
        """Where the next chunk of the prompt should end, for a snapshot of its state to pay."""
        return self._request.room.books.snapshot_position(self._request.sequence) or None

    def pages_to_finish(self) -> dict[str, int]:
        """By group, the most pages that it may yet need beyond those that it holds."""
        request = self._request
        needed = request.pages_needed(request.sequence.max_committed)
        more = (
            max(0, pages - held)
            for pages, held in zip(needed, request.sequence.held(), strict=True)
        )
        return request.room.by_group([0 if request.ended else pages for pages in more])

    def page_table(
        self, layer: int, *, draft: bool = False, buffer: str | None = None
    ) -> NDArray[np.int32]:
        """One page per block, or the state's pages. Valid until its next reserve or commit."""
        request = self._request
        request.check_running("get the page table of")
        group = request.room.layout.placement(layer, draft, buffer).group
        return request.room.books.page_table(request.sequence, group)

    async def reserve(self, tokens: int, *, stream: Stream = None) -> None:
        """Have pages for this many tokens past the committed ones."""
        request, steps = self._request, self._steps
        if stream is not None:
            steps.checked_stream(stream)
        if steps.reserve_one(request, tokens) is not DONE:
            with self._handlers.cancelling(request):
                await steps.reserve_slowly(partial(steps.reserve_one, request, tokens))
        if stream is not None:
            steps.use_stream(request, stream)

    async def commit(self, tokens: Tokens, *, publish: bool = True, stream: Stream = None) -> None:
        """Say that these tokens' KV is written, or enqueued on the stream.

        Whatever else was reserved past the prompt is given back. After `publish=False`, nothing
        more of this request is ever shared.
        """
        self._steps.commit_one(self._request, tokens, stream, bool(publish))

    async def suspend(self, *, stream: Stream = None) -> None:
        """Offer its room to others. Its pages move down, whole, when the room is wanted."""
        self._gate.check_thread()
        request = self._request
        request.check_event("suspend")
        self._steps.use_stream(request, stream)
        self._handlers.fire(request, "suspend")
        await self._handlers.settle(request, "suspend")

    async def resume(self) -> None:
        """Wait for admission, and for its pages to reach the device."""
        self._gate.check_thread()
        request = self._request
        if request.pending != "resume":
            if not request.admitted and not request.ended:
                self._admission.check_not_full(request.tenant)
            self._handlers.fire(request, "resume")
        if request.pending or request.ended:
            await self._handlers.settle(request, "resume")

    def try_resume(self) -> bool:
        """Start to resume, if it can be admitted right now. `state` changes once its pages are in.

        If it cannot, this starts what would make room; `manager.watch` tells when to try again.
        """
        self._gate.check_thread()
        request = self._request
        request.check_event("resume")
        admitted = self._arrivals.try_admit(request)
        if admitted and not request.ended:
            self._handlers.fire(request, "resume")
        return admitted

    def look_up(self) -> bool:
        """Ask the stores for its prefix, once. Returns whether they have answered.

        Resuming does this too. Doing it earlier lets the round trips of several requests overlap.
        """
        self._gate.check_thread()
        return self._arrivals.look_up(self._request)

    def why_waiting(self) -> WaitReason | None:
        """None once it runs or has ended, and while it could resume at once."""
        return self._admission.why_waiting(self._request)

    def probe(self) -> int:
        """The tokens that it would reuse if it were admitted now. Nothing is pinned."""
        request = self._request
        if request.reuse_limit is None or request.ended:
            return self.reused_tokens
        return request.room.books.probe(request.sequence, request.reuse_limit)

    async def limit_reuse(self, tokens: int) -> int:
        """Cut the hit back to at most `tokens`, before the first commit. Returns `reused_tokens`.

        Windows and recurrent state cannot resume everywhere, so it may be less than asked for.
        """
        self._request.check_running("limit the reuse of")
        tokens = checked_count("tokens", tokens)
        if tokens >= self.reused_tokens:
            return self.reused_tokens
        if self.committed_tokens != self.reused_tokens or self.state is not State.PREFILL:
            raise InvalidStateError(
                f"cannot limit the reuse of a cache in state {self.state} that has committed "
                "tokens; call limit_reuse before the first commit"
            )
        await self.suspend()
        self._request.check_event("resume")  # Another task may have been quicker.
        self._arrivals.match_again(self._request, tokens)
        await self.resume()
        return self.reused_tokens

    async def fork(
        self, *, max_new_tokens: int | None = None, request_id: str | None = None
    ) -> Cache:
        """A cache that shares this one's whole blocks, with a copy of its last block and state.

        By default it may grow as long as this one. Forks do not queue, since their parents hold
        pages: where there is no room this raises OutOfPagesError.
        """
        self._gate.check_thread()
        parent, sequence = self._request, self._request.sequence
        parent.check_between_steps("fork")
        length = sequence.max_committed
        if max_new_tokens is not None:
            known = max(sequence.committed, sequence.prompt_length)
            length = checked_length(parent.room.capacity, known, max_new_tokens)
        child = copy.copy(self)
        child._request = await self._origins.fork(parent, length, checked_id(request_id))
        await child.resume()
        return child

    def byte_ranges(self) -> NDArray[np.uint64]:
        """The device address and size of each page that decoding needs, for your own transport.

        The order and sizes are the same for the same model and length in any process.
        """
        self._request.check_running("get the byte ranges of")
        return self._steps.byte_ranges(self._request)

    async def hand_off(self) -> str:
        """Write what decoding needs to the remote tier. The result is for `prefilled=`."""
        self._gate.check_thread()
        return await self._origins.hand_off(self._request)

    def expect_return(self, seconds: float) -> None:
        """Say that its conversation will go on within `seconds` of its end, or with 0 will not.

        Until then its pages are evicted after ordinary ones; with 0, before them.
        """
        self._gate.check_thread()
        request = self._request
        request.room.books.expect_return(request.sequence, checked_seconds("seconds", seconds))

    async def release_resources(self, *, stream: Stream = None) -> None:
        """Give everything back, once its forward passes and loads end. Harmless the second time."""
        self._gate.check_thread()
        request = self._request
        if stream is not None:
            self._steps.use_stream(request, stream)
        self._handlers.end(request, "finish")
        if request.pending:
            await self._handlers.await_release(request)

    def finish(self, error: Exception | None = None) -> None:
        """End it without waiting: as finished, or as failed if there is an `error`."""
        if not self._request.ended:
            self._gate.check_thread()
            self._handlers.end_for(self._request, error)

    def cancel(self) -> None:
        """End it without waiting. The manager finishes the drain."""
        if not self._request.ended:
            self._gate.check_thread()
            self._handlers.end(self._request, "cancel")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._gate.check_thread()
        self._handlers.end_for(self._request, error)
        if error is None or isinstance(error, Exception):
            await self._handlers.await_release(self._request)
