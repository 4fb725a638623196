"""Tasks that use the manager directly, in every way that its API allows."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

import anyio
import attrs

from kvflow.batch import Batch, PendingTokens
from kvflow.cache import Cache
from kvflow.errors import (
    AuditError,
    InvalidStateError,
    OutOfPagesError,
    RequestTooLargeError,
    StoreError,
)
from kvflow.testing.simulator.streams import Bytes, Row, Stream
from kvflow.testing.simulator.world import TICK, Job, World

_MAX_STEPS = 7  # After these, each step is as large as it may be.


class _GaveUp(Exception):
    """A client leaves by an error of its own."""


@attrs.define(eq=False)
class _Served:
    job: Job
    cache: Cache
    weights: int
    """Those that its KV so far was computed with."""
    content: Bytes | None = None


class Client:
    """One stream, and one request or a batch of a few."""

    def __init__(self, world: World, stream: Stream | None = None) -> None:
        self._world, self._manager, self._random = world, world.manager, world.random
        self._stream = stream or world.random.choice(world.streams)
        self._decode_limit: int | None = None
        self._rows: list[_Served] = []
        self._interrupted = False
        self._unsupplied: list[tuple[PendingTokens, list[int]]] = []

    def start(self, work: Callable[[], Coroutine[Any, Any, None]] | None = None) -> None:
        """Run in a task, which may be cancelled in any way at any time."""
        world = self._world
        way = self._random.choice(("never",) * 8 + ("task", "task_twice", "scope", "cache"))
        scope = anyio.CancelScope()

        async def main() -> None:
            await asyncio.sleep(0 if work else TICK * self._random.randint(0, 12))
            timer = None if way == "never" else world.later(10, cancel)
            try:
                with scope if way == "scope" else contextlib.nullcontext():
                    await (work or self._serve)()
            except _GaveUp:
                pass
            except InvalidStateError:
                if not self._interrupted:
                    raise
            finally:
                if timer:
                    timer.cancel()

        def cancel() -> None:
            world.note(f"cancel by {way}")
            if way == "scope":
                scope.cancel()
            elif way != "cache":
                task.cancel()
                if way == "task_twice":
                    asyncio.get_running_loop().call_soon(task.cancel)
            elif self._rows:
                self._interrupted = True
                self._random.choice(self._rows).cache.cancel()

        task = world.spawn(main())

    async def _serve(self) -> None:
        world, job = self._world, self._world.job()
        if world.chance(0.3):
            self._decode_limit = self._random.randint(1, 3) + world.config.draft_tokens
        if world.chance(0.1):
            await self._serve_prefilled(job, True, world.weights)
            return
        limit = self._random.randrange(job.prompt_length) if world.chance(0.1) else None
        weights = world.weights
        async with contextlib.AsyncExitStack() as stack:
            row = self._create(stack, job, max_reused_tokens=limit)
            await row.cache.resume()
            self._admitted(row, limit)
            if row.cache.reused_tokens and world.chance(0.15):
                limit = self._random.randrange(row.cache.reused_tokens)
                world.note("limit_reuse", (row.cache.request_id, limit))
                await row.cache.limit_reuse(limit)
                self._admitted(row, limit)
            batched = world.chance(0.3)
            for _ in range(self._random.randint(0, 2) if batched else 0):
                await self._join(stack)
            if world.weights == weights:  # Or it cannot tell which weights its hit came from.
                await self._run(batched)

    def _create(self, stack: contextlib.AsyncExitStack, job: Job, **options: Any) -> _Served:
        cache = self._manager.create(
            job.prompt,
            max_new_tokens=job.new_tokens,
            max_decode_tokens=self._decode_limit,
            stream=self._stream,
            **job.scope,
            **options,
        )
        stack.push_async_exit(cache)
        self._world.note("create", (cache.request_id, job))
        self._rows.append(_Served(job, cache, self._world.weights))
        return self._rows[-1]

    def _admitted(self, row: _Served, limit: int | None = None) -> None:
        reused, name = row.cache.reused_tokens, row.cache.request_id
        self._world.note("hit" if reused else "miss", (name, reused))
        if reused > (row.job.prompt_length - 1 if limit is None else limit):
            raise AuditError(f"{name} reuses {reused} tokens, more than it may")

    async def _join(self, stack: contextlib.AsyncExitStack) -> None:
        """It holds pages, so it must not wait in line for more."""
        row = self._create(stack, self._world.job())
        if row.cache.try_resume():
            for _ in range(6):
                if row.cache.state == "prefill":
                    self._admitted(row)
                    return
                await asyncio.sleep(2 * TICK)
        self._rows.remove(row)
        row.cache.cancel()

    async def _serve_prefilled(self, job: Job, prefilled: bool | str, weights: int) -> None:
        world = self._world
        if world.weights != weights:
            return
        async with contextlib.AsyncExitStack() as stack:
            try:
                row = self._create(stack, job, prefilled=prefilled)
            except RequestTooLargeError:  # The device has shrunk since the hand-off.
                return
            await row.cache.resume()
            world.note("prefilled" if prefilled is True else "taken over", row.cache.request_id)
            if prefilled is True:
                world.engine.fill(row.cache, self._content(row))
            await self._run(batched=False)

    def _content(self, row: _Served) -> Bytes:
        world = self._world
        if not row.cache.committed_tokens and row.weights != world.weights:
            row.weights, row.content = world.weights, None
        if row.content is None:
            row.content = world.engine.content(row.job.tokens, row.weights, row.job.scope)
        return row.content

    async def _run(self, batched: bool) -> None:
        batch = self._manager.batch(stream=self._stream) if batched else None
        steps = 0
        while rows := [one for one in self._rows if self._goes_on(one)]:
            steps += 1
            if batch is not None:
                batch.set_rows(one.cache for one in rows)
            try:
                await self._step(rows, batch, hurry=steps > _MAX_STEPS)
            except OutOfPagesError:
                if self._world.config.admission == "guaranteed":
                    raise
                self._world.note("out of pages", rows[0].cache.request_id)
                return
            await self._between_steps(rows[0])
        if self._world.chance(0.5):
            self._supply()

    @staticmethod
    def _goes_on(row: _Served) -> bool:
        cache = row.cache
        return cache.state in ("prefill", "decode") and cache.committed_tokens < len(row.job.tokens)

    def _plan(self, row: _Served, hurry: bool) -> tuple[int, int]:
        """How many tokens to commit, and how many to reserve."""
        config, random, start = self._world.config, self._random, row.cache.committed_tokens
        most = max(config.max_chunk_tokens, 1 + config.draft_tokens)
        left, prompt_left = len(row.job.tokens) - start, row.job.prompt_length - start
        if prompt_left > 0:
            count = min(most, (row.cache.snapshot_position or row.job.prompt_length) - start)
            if not hurry and random.random() < 0.3:
                count = random.randint(1, min(most, prompt_left))
            if count < prompt_left:
                return count, count
            drafts = random.randint(0, min(config.draft_tokens, most - count))
            return min(left, count + random.randint(0, drafts)), count + drafts
        most = min(most, self._decode_limit or most)
        count = min(left, most if hurry else random.choice((1, 1, random.randint(1, most))))
        return count, count + random.randint(0, min(config.draft_tokens, most - count))

    async def _step(self, rows: list[_Served], batch: Batch | None, hurry: bool) -> None:
        world, cache = self._world, rows[0].cache
        counts, reserves = zip(*(self._plan(row, hurry) for row in rows), strict=True)
        world.note("step", [(row.cache.request_id, *n) for row, *n in zip(rows, counts, reserves)])  # noqa: B905
        await (cache.reserve(reserves[0]) if batch is None else batch.reserve(reserves))
        alone = len(self._rows) == 1
        if alone and world.chance(0.03):
            await self._suspend(cache)
        passes, tokens = [], []
        for row, count, reserve in zip(rows, counts, reserves, strict=True):
            start = row.cache.committed_tokens
            passes.append(Row(row.cache, self._content(row), start + count, start + reserve))
            tokens += row.job.tokens[start : start + count]
        world.engine.launch(self._stream, passes, batch if world.chance(0.5) else None)
        if world.chance(0.5):
            self._stream.run_until(self._stream.launched)
        if delay := world.delay():
            await asyncio.sleep(delay)
        if alone and world.chance(0.03):
            await self._suspend(cache)
        if world.chance(0.01):
            raise _GaveUp
        if batch is not None and world.chance(0.6):
            pending = await batch.advance(counts)
            if world.chance(0.7):
                self._supply()
            self._unsupplied.append((pending, tokens))
            world.note("overlapped step")
            return
        self._supply()
        publish = not world.chance(0.02)
        if batch is None:
            await cache.commit(tokens, publish=publish)
        else:
            await batch.commit(tokens, counts, publish=publish)

    def _supply(self) -> None:
        for pending, tokens in self._unsupplied:
            pending.supply(tokens)
        self._unsupplied.clear()

    async def _suspend(self, cache: Cache) -> None:
        world = self._world
        world.note("suspend", cache.request_id)
        await cache.suspend()
        await asyncio.sleep(TICK * self._random.choice((0, 1, 4, 15)))
        if world.chance(0.5):
            self._supply()
        world.note(f"resume from {cache.tier}", cache.request_id)
        await cache.resume()

    async def _between_steps(self, row: _Served) -> None:
        world = self._world
        if len(self._rows) == 1 and world.chance(0.15):
            await self._suspend(row.cache)
        elif len(world.tasks) < 10 and world.chance(0.08):
            self._supply()
            await self._fork(row)
        elif "remote" in self._manager.stores and row.cache.state == "decode" and world.chance(0.3):
            self._supply()
            await self._hand_off(row)

    async def _fork(self, parent: _Served) -> None:
        world, job = self._world, parent.job
        try:
            cache = await parent.cache.fork()
        except OutOfPagesError:
            return
        world.note("fork", (parent.cache.request_id, cache.request_id))
        shared = max(cache.committed_tokens, job.prompt_length)
        tokens = job.tokens[:shared] + world.tokens(len(job.tokens) - shared)
        child = Client(world, self._stream)
        child._decode_limit = self._decode_limit
        child._rows.append(_Served(attrs.evolve(job, tokens=tokens), cache, parent.weights))

        async def work() -> None:
            async with cache:
                await child._run(batched=False)

        child.start(work)

    async def _hand_off(self, row: _Served) -> None:
        world = self._world
        try:
            ticket = await row.cache.hand_off()
        except StoreError:
            cleared = any(event == "clear" for _, event, _ in world.record)
            if not (world.fault_rate or world.closing or world.device.failure or cleared):
                raise
            return
        job = attrs.evolve(row.job, prompt_length=row.cache.committed_tokens)
        heir = Client(world)
        heir.start(lambda: heir._serve_prefilled(job, ticket, row.weights))
        raise _GaveUp
