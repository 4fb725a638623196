"""Turns plans into reserved steps, and reports into tokens."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable

import numpy as np

from kvflow._native.core import read_counts, read_tokens
from kvflow.batch import Batch, Counts
from kvflow.cache import Cache, Tokens
from kvflow.errors import (
    EngineError,
    InvalidArgumentError,
    InvalidStateError,
    KVFlowError,
    OutOfPagesError,
)
from kvflow.runtime.columns import new_places, resize
from kvflow.runtime.tasks import resumed
from kvflow.scheduler.delivery import Delivery
from kvflow.scheduler.generation import Generation
from kvflow.scheduler.job import Ints, Job
from kvflow.scheduler.plan import Plan, Planner
from kvflow.scheduler.queues import Queues, has_ended
from kvflow.scheduler.step import Step


class Stepper:
    def __init__(self, queues: Queues, batch: Batch) -> None:
        self._queues, self._batch = queues, batch
        self._delivery = Delivery(queues)
        self._planner = Planner(queues, self._delivery)
        self._rows: list[Job] = []  # Those of the batch.
        self._caches: list[Cache] = []
        self._generations: list[Generation] = []
        self._requests: tuple[Generation, ...] = ()
        self._running: list[Plan] = []  # At most two, oldest first.
        self._committed: Plan | None = None
        self._preparing = False
        self._next: asyncio.Task[Step | None] | None = None  # Begun by a call that did not wait.
        self._engine: asyncio.Task[object] | None = None  # The task that took the last step.
        self._abandoned = False
        self.closed = False
        self.failure: KVFlowError | None = None

    # Preparing.

    def _check_reported(self) -> None:
        if not self.closed and self._next is None and (self._running or self._preparing):
            raise InvalidStateError(
                "the last step is not reported yet; call its report, fail or prepare_next"
            )
        self._engine = asyncio.current_task(self._queues.loop)

    async def next_step(self) -> Step | None:
        self._check_reported()
        await asyncio.sleep(0)  # Clients get their turn even if the engine never waits.
        queues = self._queues
        while not self.closed:
            if self._next is not None:
                await asyncio.wait([self._next])
                step = self.step_if_ready()
            else:
                step = await self._prepare(None)
            if step is not None:
                return step
            if queues.needs_admission and not queues.pauses:
                await asyncio.sleep(0)
            elif not self.closed:
                await queues.changed.wait()
        if self.failure is not None:
            raise self.failure
        return None

    def step_if_ready(self) -> Step | None:
        self._check_reported()
        if self.closed:
            if self.failure is not None:
                raise self.failure
            return None
        if (begun := self._next) is not None:
            if not begun.done():
                return None
            self._next = None
            if (step := begun.result()) is not None:
                self._count(self._running[0])
                return step
        steps = self._prepare(None).__await__()
        try:
            awaited = steps.send(None)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]

        async def finish() -> Step | None:
            with contextlib.suppress(KVFlowError):  # It is kept in `failure`.
                return await resumed(steps, awaited)
            return None

        self._next = asyncio.create_task(finish(), name="kvflow step")
        return None

    async def pause(self, restart: bool) -> None:
        queues = self._queues
        if self._running and self._next is None and self._engine is asyncio.current_task():
            raise InvalidStateError("this task's step is not reported yet; report it, then pause")
        queues.pauses.add(pause := object())
        try:
            await self.forget_next()
            while pause in queues.pauses and not self.closed:
                if not (self._running or self._preparing) and await queues.set_aside(restart):
                    return
                await queues.changed.wait()
        except BaseException:
            queues.pauses.discard(pause)
            queues.wake()
            raise
        if not self.closed:
            raise InvalidStateError("the scheduler was resumed before it had paused; pause again")

    async def forget_next(self) -> None:
        """A step that nobody has taken is never run. Its rows lose nothing."""
        if (begun := self._next) is not None:
            await asyncio.wait([begun])
            if self._next is begun:
                self._next = None
                if begun.result() is not None and self._running:
                    self._retire_oldest()

    async def prepare_after(self, plan: Plan) -> Step | None:
        if self.closed:
            return None
        self._check_oldest(plan)
        if len(self._running) > 1:
            raise InvalidStateError("the next step is prepared already; report this one")
        if self._queues.manager.config.draft_tokens:  # Positions depend on what is accepted.
            return None
        await self._commit(plan, plan.tokens, plan.counts)
        return await self._prepare(plan)

    async def _prepare(self, running: Plan | None) -> Step | None:
        if self._preparing:
            raise InvalidStateError("a step is being prepared; use one engine loop")
        queues = self._queues
        if queues.pauses:
            return None
        self._preparing = True
        try:
            try:
                if queues.forking:
                    await queues.fork()
                if queues.needs_admission:
                    queues.admit()
                was_out_of_pages, queues.out_of_pages = queues.out_of_pages, False
                plan = await self._reserve(running)
                queues.needs_admission |= was_out_of_pages and not queues.out_of_pages
            finally:
                self._preparing = False
                queues.settle_victim()
                if queues.pauses:
                    queues.changed.notify()
        except KVFlowError as error:  # The manager has failed or closed.
            self.close(error, failed=True)
            raise
        if plan is None:
            return None
        self._running.append(plan)
        queues.launch(plan.rows)
        if self._next is None:  # Otherwise it counts once it is taken, which it may never be.
            self._count(plan)
        return Step(self, plan, self._batch, self._requests)

    def _count(self, plan: Plan) -> None:
        counters = self._queues.counters
        counters.steps += 1
        counters.rows += len(plan.rows)
        counters.tokens += len(plan.tokens)

    async def _reserve(self, running: Plan | None) -> Plan | None:
        queues = self._queues
        while (plan := self._planner.plan(running)) is not None:
            try:
                self._seat(plan)
                await self._batch.reserve(plan.counts)
            except OutOfPagesError:
                # Rows of a running step cannot be preempted.
                if running is not None or not await self._make_room():
                    return None
            except KVFlowError:
                if not any(map(has_ended, self._batch.caches)):
                    raise
                lost = [job for job in queues.residents if has_ended(job.cache)]
                if lost and running is not None:
                    return None
                for job in lost:
                    queues.drop(job)
            else:
                return plan
        return None

    async def _make_room(self) -> bool:
        try:
            return await self._queues.make_room()
        except InvalidStateError:
            if self._queues.victim is not None:
                raise
            return True  # Its client cancelled it while it was being suspended.

    def _seat(self, plan: Plan) -> None:
        rows = plan.rows
        # A request that was dropped has a new cache, and begins again with a chunk.
        places = new_places(self._rows, rows)
        places += range(len(rows) - len(plan.chunks), len(rows))
        if places or len(rows) != len(self._rows):
            caches, generations = self._caches, self._generations
            resize(len(rows), caches, generations)
            for place in places:
                job = rows[place]
                caches[place], generations[place] = job.cache, self._queues.generations[job]
            self._rows, self._requests = rows, tuple(generations)
            self._batch.set_rows(caches)

    # Reporting.

    def _check_oldest(self, plan: Plan) -> None:
        self._queues.check_thread()
        if plan not in self._running:
            raise InvalidStateError("this step was reported already; await the next one")
        if plan is not self._running[0] or self._preparing:
            raise InvalidStateError(
                "steps are reported in order; report the earlier one, or await prepare_next, first"
            )

    async def report(
        self, plan: Plan, sampled: Tokens, accepted: Counts, drafts: Iterable[Tokens] | None
    ) -> None:
        if self._abandoned:
            return
        self._check_oldest(plan)
        tokens = read_tokens(sampled)
        if len(tokens) != len(plan.sampling):
            raise InvalidArgumentError(
                f"got {len(tokens)} tokens where {len(plan.sampling)} rows sample; "
                "give one for each row that step.samples marks"
            )
        guesses = None if drafts is None else _checked_drafts(drafts, len(tokens))
        if plan.drafts or type(accepted) is not int or accepted:
            await self._accept(plan, _checked_accepted(plan, accepted))
        else:
            await self._commit(plan, plan.tokens, plan.counts)
        self._retire_oldest()
        self._deliver(plan, tokens)
        if (limit := self._queues.manager.config.draft_tokens) > 0:
            for row, job in enumerate(plan.sampling):
                job.drafts = [] if guesses is None else guesses[row][:limit]
        if self._running and (carried := self._running[0].carried) is not None:
            rows = np.flatnonzero(carried >= 0)
            self._running[0].tokens[rows] = tokens[carried[rows]]

    async def _commit(self, plan: Plan, tokens: Ints, counts: Ints) -> None:
        if self._committed is plan:
            return
        try:
            await self._batch.commit(tokens, counts)
        except KVFlowError as error:
            self.close(error, failed=True)
            self.abandon()
            raise
        self._committed = plan
        for job, count in plan.chunks:
            self._queues.prefilled(job, count)

    async def _accept(self, plan: Plan, accepted: list[int]) -> None:
        """Commit all but the rejected drafts, and hand out the accepted ones."""
        decoding = len(plan.drafts)
        counts = plan.counts.copy()
        counts[:decoding] = np.array(accepted[:decoding], np.int32) + 1
        ends_kept = np.cumsum(plan.counts) - plan.counts + counts
        kept = np.arange(len(plan.tokens)) < np.repeat(ends_kept, plan.counts)
        await self._commit(plan, plan.tokens[kept], counts)
        self._delivery.deliver_drafts(plan.sampling, accepted)

    def _deliver(self, plan: Plan, sampled: Ints) -> None:
        self._delivery.deliver(plan.sampling, sampled)
        for job, _ in plan.chunks:
            if not job.max_new_tokens and job.position == len(job.context):
                self._queues.finish(job, "length")
        self._planner.remember(plan.sampling, sampled)

    def _retire_oldest(self) -> None:
        del self._running[0]
        self._queues.retire_oldest_step()

    async def fail(self, plan: Plan, cause: BaseException) -> None:
        if self._abandoned:
            return
        self._check_oldest(plan)
        if not isinstance(cause, BaseException):
            raise InvalidArgumentError("fail takes the exception that the forward pass raised")
        queues, published = self._queues, self._committed is plan
        # Only the type is named: the cause's message could hold a prompt.
        error = EngineError(f"its forward pass failed with {type(cause).__name__}; submit it again")
        error.__cause__ = cause
        # After prepare_next its pages were published, and any request may have matched them.
        for job in queues.residents if published else plan.rows:
            queues.finish(job, "error", error)
        self._retire_oldest()
        if published and self.failure is None:
            await queues.manager.clear()

    # Closing.

    def close(self, error: KVFlowError, *, failed: bool = False) -> None:
        if failed:
            self.failure = error
        self.closed = True
        for job in self._queues.unfinished:
            self._queues.finish(job, "error" if failed else "cancelled", error)
        self._queues.wake()

    def abandon(self) -> None:
        """The engine has stopped, so no report is coming."""
        self._abandoned = True
        while self._running:
            self._retire_oldest()


def _checked_accepted(plan: Plan, accepted: Counts) -> list[int]:
    counts: list[int] = read_counts(accepted, len(plan.sampling)).tolist()
    offered = plan.drafts + [0] * (len(counts) - len(plan.drafts))
    for row, (count, most) in enumerate(zip(counts, offered, strict=True)):
        if count > most:
            raise InvalidArgumentError(
                f"sampling row {row} accepted {count} drafts of {most}; see step.draft_counts"
            )
    return counts


def _checked_drafts(drafts: Iterable[Tokens], rows: int) -> list[list[int]]:
    if isinstance(drafts, Iterable):
        guesses = [read_tokens(one).tolist() for one in drafts]
        if len(guesses) == rows:
            return guesses
    raise InvalidArgumentError(f"drafts must hold a list of tokens for each of the {rows} samples")
