"""The engine's side: one forward pass, and what came of it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvflow.batch import Batch, Counts
from kvflow.cache import Tokens
from kvflow.scheduler.generation import Generation
from kvflow.scheduler.job import Ints
from kvflow.scheduler.plan import Plan


class Reports(Protocol):
    """Where a step's outcome goes."""

    async def report(
        self, plan: Plan, sampled: Tokens, accepted: Counts, drafts: Iterable[Tokens] | None
    ) -> None: ...

    async def fail(self, plan: Plan, cause: BaseException) -> None: ...

    async def prepare_after(self, plan: Plan) -> Step | None: ...


class Step:
    """A batch whose pages are reserved. Run it, then call `report` or `fail`, once.

    Until then its rows keep their pages, whatever their clients do.
    """

    __slots__ = ("_plan", "_stepper", "batch", "requests")

    def __init__(
        self, stepper: Reports, plan: Plan, batch: Batch, requests: tuple[Generation, ...]
    ) -> None:
        self._stepper, self._plan = stepper, plan
        self.batch = batch
        """For `tables` and `caches`. The scheduler sets its rows, reserves and commits."""
        self.requests = requests
        """One for each row. Decoding rows come first."""

    def __len__(self) -> int:
        return len(self.requests)

    def __repr__(self) -> str:
        return f"<Step of {len(self)} rows, {len(self.tokens)} tokens>"

    @property
    def tokens(self) -> Ints:
        """The input, row after row: a chunk of a prompt, or the last token and then its drafts."""
        return self._plan.tokens

    @property
    def counts(self) -> Ints:
        """For each row, how many of `tokens` are its own."""
        return self._plan.counts

    @property
    def samples(self) -> NDArray[np.bool_]:
        """For each row, whether it wants a token. One in the middle of its prompt does not."""
        return self._plan.samples

    @property
    def draft_counts(self) -> Ints:
        """For each row, how many of its tokens, at the end, are drafts to verify."""
        counts = np.zeros(len(self), np.int32)
        counts[: len(self._plan.drafts)] = self._plan.drafts
        return counts

    @property
    def carried(self) -> Ints:
        """For each row, which of the running step's samples is its input, or -1.

        Only a step from `prepare_next` has any. Row r's is `tokens[r]`, which is 0 until the
        running step is reported.
        """
        carried = self._plan.carried
        return np.full(len(self), -1, np.int32) if carried is None else carried

    async def report(
        self,
        sampled: Tokens = (),
        *,
        accepted: Counts = 0,
        drafts: Iterable[Tokens] | None = None,
    ) -> None:
        """Say that the pass has run. Each argument has one entry for each row that samples.

        `accepted` is how many of the row's drafts were right, and `sampled` is the token after
        those. `drafts` are the guesses at what follows it, for the next step.
        """
        await self._stepper.report(self._plan, sampled, accepted, drafts)

    async def fail(self, cause: BaseException) -> None:
        """Say that the pass has failed. Its requests end with an EngineError; the others go on."""
        await self._stepper.fail(self._plan, cause)

    async def prepare_next(self) -> Step | None:
        """Say that the pass is enqueued on the stream, and get the step after it.

        None if that depends on this one's report. From here on `batch` describes the new step.
        """
        return await self._stepper.prepare_after(self._plan)
