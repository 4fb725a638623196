"""One request's cache."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow._native.core import Outcome
from kvflow.devices.device import Stream
from kvflow.errors import InvalidArgumentError, InvalidStateError, StoreError
from kvflow.lifecycle import State
from kvflow.runtime import steps
from kvflow.runtime.arguments import checked_count, checked_id, checked_length
from kvflow.runtime.copies import DEVICE, DONE
from kvflow.runtime.request import Request, Transition

Tokens = Sequence[int] | NDArray[np.integer[Any]] | Any
"""A list, a NumPy array or any buffer of integers from 0 to 2**31 - 1."""

HANDOFF_BYTES = 16


@attrs.frozen
class WaitReason:
    """Why a request is not running yet."""

    cause: str
    """`queue`, `memory`, `copies` or `lookup`; the scheduler adds causes of its own."""
    pool: str | None = None
    pages_needed: dict[str, int] = attrs.Factory(dict)
    """By group, what admission would promise it."""
    pages_free: dict[str, int] = attrs.Factory(dict)
    behind: str | None = None
    """The id of the request at the head of the line."""
    position: int = 0

    def __str__(self) -> str:
        text = f"waiting for {self.cause}"
        if self.behind is not None:
            text += f", at position {self.position} behind {self.behind!r}"
        for group, pages in self.pages_needed.items():
            text += f"; {self.pool} pages of {group}: {pages} needed, {self.pages_free[group]} free"
        return text


class Cache:
    """A request's pages and its state. A manager makes these; see docs/lifecycle.md.

    A call that is cancelled while it waits ends the cache. One that is refused changes nothing.
    """

    __slots__ = ("__weakref__", "_request")

    def __init__(self, request: Request) -> None:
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
        return tuple(
            Transition(time, event, source, destination)
            for time, (source, event, destination) in self._request.history
        )

    @property
    def prompt_tokens(self) -> int:
        return self._request.sequence.prompt_length

    @property
    def reused_tokens(self) -> int:
        """The tokens of the prompt that it did not have to compute."""
        return sum(self._request.reused)

    @property
    def committed_tokens(self) -> int:
        """The tokens whose KV it has, which is the position of the next one."""
        return self._request.sequence.committed

    @property
    def tier(self) -> str | None:
        """Where its pages are kept: `device`, `host` or `disk`. None if it holds none."""
        sequence = self._request.sequence
        if sequence.on_device or sequence.on_host:
            return "device" if sequence.on_device else "host"
        return "disk" if self._request.stored_keys is not None else None

    @property
    def snapshot_position(self) -> int | None:
        """Where the next chunk of the prompt should end, for a snapshot of its state to pay."""
        return self._request.books.snapshot_position(self._request.sequence) or None

    def pages_to_finish(self) -> dict[str, int]:
        """By group, the most pages that it may yet need beyond those that it holds."""
        request = self._request
        needed = request.pages_needed(request.sequence.max_committed)
        more = (
            max(0, pages - held)
            for pages, held in zip(needed, request.sequence.held(), strict=True)
        )
        return request.services.by_group([0 if request.ended else pages for pages in more])

    def page_table(self, layer: int, *, draft: bool = False) -> NDArray[np.int32]:
        """One page per block, or the one state page. Valid until its next reserve or commit."""
        request = self._running("get the page table of")
        return request.sequence.page_table(
            request.services.tiers.layout.placement(layer, draft).group
        )

    async def reserve(self, tokens: int, *, stream: Stream = None) -> None:
        """Have pages for this many tokens past the committed ones."""
        request = self._request
        if stream is not None:
            request.use_stream(stream)
        if steps.try_reserve(request.services, (request,), request.rows, tokens) is not DONE:
            with request.cancelling():
                await steps.reserve_slowly(request.services, (request,), request.rows, tokens)

    async def commit(self, tokens: Tokens, *, publish: bool = True, stream: Stream = None) -> None:
        """Say that these tokens' KV is written, or enqueued on the stream.

        Whatever else was reserved past the prompt is given back. After `publish=False`, nothing
        more of this request is ever shared.
        """
        request = self._running("commit to")
        if stream is not None:
            request.use_stream(stream)
        services = request.services
        fence = services.tiers.fence(request.stream)
        done = request.books.commit(request.rows, tokens, None, fence, bool(publish))
        steps.after_commit(services, (request,), done)

    async def suspend(self, *, stream: Stream = None) -> None:
        """Offer its room to others. Its pages move down, whole, when the room is wanted."""
        request = self._request
        request.use_stream(stream)
        request.fire("suspend")
        await request.settle("suspend")

    async def resume(self) -> None:
        """Wait for admission, and for its pages to reach the device."""
        request = self._request
        if request.pending != "resume":
            if not request.admitted_before and not request.ended:
                request.services.admission.check_not_full()
            request.fire("resume")
        if request.pending or request.ended:
            await request.settle("resume")

    def try_resume(self) -> bool:
        """Start to resume, if it can be admitted right now. `state` changes once its pages are in.

        If it cannot, this starts what would make room; `manager.watch` tells when to try again.
        """
        request = self._request
        request.check("resume")
        services = request.services
        if not request.sequence.on_device:
            if not self.look_up():
                return False
            if services.admission.head is not None or not services.admission.try_admit(request):
                return False
        if not request.ended:
            request.fire("resume")
        return True

    def look_up(self) -> bool:
        """Ask the disk and remote tiers for its prefix, once. Returns whether they have answered.

        Resuming does this too. Doing it earlier lets the round trips of several requests overlap.
        """
        request = self._request
        if request.looked_up or request.ended:
            return True
        return not request.loading and request.services.tasks.run(request.look_up())

    def why_waiting(self) -> WaitReason | None:
        """None once it runs or has ended, and while it could resume at once."""
        request = self._request
        services, admission = request.services, request.services.admission
        if request.ended or self.state is not State.SUSPENDED:
            return None
        if request.placed or request.loading:
            return WaitReason("copies" if request.placed else "lookup")
        if request.sequence.on_device:
            return None
        needed, free = (
            services.by_group(request.promise()),
            services.by_group(services.free_pages()),
        )
        if (head := admission.head) is not None and head is not request:
            return WaitReason("queue", "device", needed, free, head.id, admission.ahead_of(request))
        return WaitReason("memory" if request.shortfall else "copies", "device", needed, free)

    def probe(self) -> int:
        """The tokens that it would reuse if it were admitted now. Nothing is pinned."""
        request = self._request
        if request.reuse_limit is None or request.ended:
            return self.reused_tokens
        return request.books.probe(request.sequence, request.reuse_limit)

    async def limit_reuse(self, tokens: int) -> int:
        """Cut the hit back to at most `tokens`, before the first commit. Returns `reused_tokens`.

        Windows and recurrent state cannot resume everywhere, so it may be less than asked for.
        """
        request = self._running("limit the reuse of")
        tokens = checked_count("tokens", tokens)
        if tokens >= self.reused_tokens:
            return self.reused_tokens
        if self.committed_tokens != self.reused_tokens or self.state is not State.PREFILL:
            raise InvalidStateError(
                f"cannot limit the reuse of a cache in state {self.state} that has committed "
                "tokens; call limit_reuse before the first commit"
            )
        await self.suspend()
        request.match_again(tokens)
        await self.resume()
        return self.reused_tokens

    async def fork(
        self, *, max_new_tokens: int | None = None, request_id: str | None = None
    ) -> Cache:
        """A cache that shares this one's whole blocks, with a copy of its last block and state.

        By default it may grow as long as this one. Forks do not queue, since their parents hold
        pages: where there is no room this raises OutOfPagesError.
        """
        parent = self._settled("fork")
        services, sequence, capacity = (
            parent.services,
            parent.sequence,
            parent.services.tiers.capacity,
        )
        length = sequence.max_committed
        if max_new_tokens is not None:
            length = checked_length(
                services, max(sequence.committed, sequence.prompt_length), max_new_tokens
            )
        request_id = checked_id(request_id)
        opened = parent.books.open(sequence.scope, (), [], length, length + capacity.overrun)
        child = Request(services, opened, request_id, step=parent.step, counted=parent.counted)
        child.stream, child.admitted_before, child.reused = parent.stream, True, parent.reused

        def place() -> Outcome:
            self._settled("fork")
            return parent.books.admit_fork(opened, sequence, parent.promise(length))

        try:
            await services.get_room(place, "a fork")
        except BaseException as error:
            child.end_for(error)
            raise
        child.placed, child.caller_fills = True, not sequence.filled
        cache = Cache(child)
        await cache.resume()
        return cache

    def byte_ranges(self) -> NDArray[np.uint64]:
        """The device address and size of each page that decoding needs, for your own transport.

        The order and sizes are the same for the same model and length in any process.
        """
        request = self._running("get the byte ranges of")
        _, offsets, sizes = request.books.own_pages(request.sequence, b"", self.committed_tokens)
        return np.stack(
            [offsets + np.uint64(request.services.tiers.address(DEVICE)), sizes], axis=1
        )

    async def hand_off(self) -> str:
        """Write what decoding needs to the remote tier. The result is for `prefilled=`."""
        request = self._settled("hand off")
        archive, sequence = request.services.archive, request.sequence
        if archive is None or "remote" not in archive.names:
            raise InvalidArgumentError("a hand-off needs a remote tier; give Config a remote_url")
        nonce, committed = os.urandom(HANDOFF_BYTES), sequence.committed
        secret = nonce + request.books.fingerprint(sequence)

        async def save() -> bool:
            self._settled("hand off")
            return await archive.save_own(sequence, secret, committed, "remote") is not None

        with request.cancelling():
            saved = await request.services.tasks.call(save)
        if not request.ended and not committed == sequence.committed == sequence.reserved:
            raise InvalidStateError("the cache moved on during its hand-off; await hand_off first")
        if not saved:
            raise StoreError("the remote tier did not take every page; retry, or decode here")
        return nonce.hex()

    async def release_resources(self, *, stream: Stream = None) -> None:
        """Give everything back, once its forward passes and loads end. Harmless the second time."""
        request = self._request
        if stream is not None:
            request.use_stream(stream)
        request.end("finish")
        if request.pending:
            await request.wait_until_released()

    def finish(self, error: Exception | None = None) -> None:
        """End it without waiting: as finished, or as failed if there is an `error`."""
        self._request.end_for(error)

    def cancel(self) -> None:
        """End it without waiting. The manager finishes the drain."""
        self._request.end("cancel")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        request = self._request
        request.end_for(error)
        if error is None or isinstance(error, Exception):
            await request.wait_until_released()

    def _running(self, call: str) -> Request:
        if not self._request.sequence.running:
            raise self._request.refusal(call)
        return self._request

    def _settled(self, call: str) -> Request:
        request = self._running(call)
        sequence = request.sequence
        if sequence.reserved != sequence.committed or sequence.known < sequence.committed:
            raise InvalidStateError(
                f"cannot {call} a cache in state {self.state} in the middle of a step; "
                "commit what is reserved, and supply its token ids"
            )
        return request
