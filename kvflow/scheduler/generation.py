"""A client's side of a request."""

from __future__ import annotations

import asyncio
from typing import Any, Protocol

import anyio
from anyio.abc import ObjectReceiveStream
from anyio.lowlevel import checkpoint_if_cancelled

from kvflow.cache import WaitReason
from kvflow.errors import KVFlowError
from kvflow.scheduler.job import FinishReason, Ints, Job, Status

# A cancel scope passes over a task that is about to wake, as a reader is in every turn if the
# engine never waits. Asking at each token would add nearly half to its cost.
_WAITS_PER_CHECK = 8


class Owner(Protocol):
    """What a generation asks of its scheduler."""

    @property
    def loop(self) -> asyncio.AbstractEventLoop: ...

    def why_waiting(self, job: Job) -> WaitReason | None: ...

    def check_thread(self) -> None: ...

    def finish(self, job: Job, reason: FinishReason) -> None: ...


class Generation(ObjectReceiveStream[int]):
    """An anyio stream of a request's tokens. Closing it, or leaving its block, cancels the request.

    Tokens are kept until they are read, so a slow reader holds up nobody.
    """

    def __init__(self, owner: Owner, job: Job, payload: Any) -> None:
        self._owner, self._job, self._loop = owner, job, owner.loop
        self._read = self._waits = 0
        # For the test harness: whether a client began to read, and then closed it or saw its end.
        self._asked = self._attended = False
        self.payload = payload
        """Whatever was given to `submit`, such as sampling settings."""

    def __repr__(self) -> str:
        return f"<Generation {self.request_id!r} {self.status}, {len(self._job.output)} tokens>"

    @property
    def request_id(self) -> str:
        return self._job.cache.request_id

    @property
    def prompt(self) -> Ints:
        return self._job.prompt

    @property
    def tokens(self) -> list[int]:
        """A copy of all that it has generated so far, read or not. A stop token is included."""
        return self._job.output.tolist()

    @property
    def status(self) -> Status:
        """`waiting`, `loading`, `prefill`, `decode`, `suspended` or `finished`."""
        return self._job.status

    @property
    def finish_reason(self) -> FinishReason | None:
        """`length`, `stop`, `cancelled` or `error`, once it has finished."""
        return self._job.finish_reason

    @property
    def error(self) -> KVFlowError | None:
        """What reading raises after the last token, if it failed."""
        return self._job.error

    @property
    def reused_tokens(self) -> int:
        """The tokens of the prompt that it did not have to compute. 0 until it first runs."""
        return self._job.reused_tokens or 0

    def why_waiting(self) -> WaitReason | None:
        """None while it runs, and once it has finished."""
        return self._owner.why_waiting(self._job)

    async def receive(self) -> int:
        """The next token."""
        self._owner.check_thread()
        job, self._asked = self._job, True
        while self._read == len(job.output):
            self._attended = job.finish_reason is not None
            if job.error is not None:
                raise type(job.error)(*job.error.args) from job.error.__cause__
            if job.finish_reason is not None:
                raise anyio.EndOfStream
            job.output.await_next()
            job.readers.append(reader := self._loop.create_future())
            try:
                await reader
            except asyncio.CancelledError:
                if reader in job.readers:
                    job.readers.remove(reader)
                raise
            self._waits += 1
            if not self._waits % _WAITS_PER_CHECK:
                await checkpoint_if_cancelled()
        self._read += 1
        return job.output[self._read - 1]

    def cancel(self) -> None:
        """End it at once. Its pages go back when no running step has them."""
        self._owner.check_thread()
        self._attended = True
        self._owner.finish(self._job, "cancelled")

    async def aclose(self) -> None:
        self.cancel()
