"""Tasks that use the manager directly, as a well-written engine would."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import anyio
import attrs

from kvflow.batch import Batch, PendingTokens
from kvflow.cache import Cache
from kvflow.errors import (
    AuditError,
    InvalidStateError,
    OutOfPagesError,
    PageLostError,
    RequestTooLargeError,
    StoreError,
)
from kvflow.testing.engine import WrongBytesError
from kvflow.testing.simulator.actions import clear, set_revision
from kvflow.testing.simulator.calls import meddle
from kvflow.testing.simulator.instance import Instance
from kvflow.testing.simulator.provenance import Provenance
from kvflow.testing.simulator.streams import Row, Stream
from kvflow.testing.simulator.world import TICK, Job

_MAX_STEPS = 7  # After these, each step is as large as it may be.


class _GaveUp(Exception):
    """A client leaves by an error of its own."""


@attrs.define(eq=False)
class Served:
    job: Job
    cache: Cache
    provenance: Provenance


@attrs.define(eq=False)
class _Ticket:
    text: str
    job: Job
    provenance: Provenance
    claims: int
    taken: bool = False


class Client:
    """One stream, and one request or a batch of a few."""

    def __init__(self, instance: Instance, stream: Stream | None = None) -> None:
        self._instance, self._world, self._manager = instance, instance.world, instance.manager
        self._random = instance.world.random
        self._stream = stream or self._random.choice(instance.streams)
        self._decode_limit: int | None = None
        self._rows: list[Served] = []
        self._interrupted = self._impatient = False
        self._unsupplied: list[tuple[PendingTokens, list[int]]] = []

    def start(self, work: Callable[[], Coroutine[Any, Any, None]] | None = None) -> None:
        """Run in a task, which may be cancelled in any way at any time."""
        world = self._world
        way = self._random.choice(("never",) * 8 + ("task", "task_twice", "scope", "cache"))
        scope: anyio.CancelScope
        mid_read = self._impatient = bool(self._instance.stores) and world.chance(0.3)
        if mid_read and way == "never":
            way = "task"

        async def main() -> None:
            nonlocal scope
            scope = anyio.CancelScope()
            await asyncio.sleep(0 if work else TICK * self._random.randint(0, 12))
            if mid_read:
                world.at_next["read"].append(partial(world.later, 3, cancel))
            elif way != "never":
                world.later(10, cancel)
            try:
                with scope if way == "scope" else contextlib.nullcontext():
                    await (work or self.serve)()
            except _GaveUp:
                pass
            except InvalidStateError:
                if not self._interrupted:
                    raise

        def cancel() -> None:
            if task.done():
                return
            world.note(f"cancel by {way}")
            if mid_read:
                self._start_successor()
            if way == "scope":
                scope.cancel()
            elif way != "cache":
                task.cancel()
                if way == "task_twice":
                    asyncio.get_running_loop().call_soon(task.cancel)
            elif self._rows:
                self._interrupted = True
                self._random.choice(self._rows).cache.cancel()

        task = self._instance.spawn(main())

    def _start_successor(self) -> None:
        """It comes at once, and may be given the pages that a read or a pass was meant for."""
        successor = Client(self._instance)
        successor.start(successor.serve)

    async def serve(self) -> None:
        await self._serve(self._world.job(self._manager))

    async def _snoop(self, job: Job) -> None:
        """Ask for just what another request has kept to itself."""
        await asyncio.sleep(TICK * self._random.choice((0, 1, 10)))
        if len(job.tokens) <= self._manager.max_sequence_length:
            await self._serve(attrs.evolve(job, prompt_length=len(job.tokens)))

    async def _serve(self, job: Job) -> None:
        world = self._world
        if world.chance(0.3):
            self._decode_limit = self._random.randint(1, 3) + world.config.draft_tokens
        limit = self._random.randrange(job.prompt_length) if world.chance(0.1) else None
        if world.chance(0.1):
            async with (row := self._create(job, prefilled=True)).cache as cache:
                await cache.resume()
                world.note("prefilled", cache.request_id)
                self._instance.engine.fill(cache, row.provenance.content())
                await self._run(batched=False)
            return
        async with contextlib.AsyncExitStack() as stack:
            row = await self._acquire(stack, job, max_reused_tokens=limit)
            self._admitted(row, limit)
            if row.cache.reused_tokens and world.chance(0.15):
                limit = self._random.randrange(row.cache.reused_tokens)
                world.note("limit_reuse", (row.cache.request_id, limit))
                self._instance.stats()
                await row.cache.limit_reuse(limit)
                self._instance.stats()
                self._admitted(row, limit)
            batched = world.chance(0.3)
            for _ in range(self._random.randint(0, 2) if batched else 0):
                await self._join(stack)
            await self._run(batched)

    def _options(self, job: Job) -> dict[str, Any]:
        self._world.note("create", (name := self._instance.request_id(), job))
        return job.scope | {
            "tenant": self._random.choice(self._world.tenants),
            "max_new_tokens": job.new_tokens,
            "max_decode_tokens": self._decode_limit,
            "stream": self._stream,
            "request_id": name,
        }

    def _adopt(self, job: Job, cache: Cache, provenance: Provenance) -> Served:
        self._instance.caches.append(cache)
        self._rows.append(Served(job, cache, provenance))
        return self._rows[-1]

    def _create(self, job: Job, **options: Any) -> Served:
        cache = self._manager.create(job.prompt, **self._options(job), **options)
        return self._adopt(job, cache, self._instance.provenance(job))

    async def _acquire(self, stack: contextlib.AsyncExitStack, job: Job, **options: Any) -> Served:
        early = ["look up first"] * (9 if self._impatient else 1)
        way = self._random.choice(("request", "acquire", "resume", *early))
        if way in ("request", "acquire"):
            provenance = self._instance.provenance(job)
            options |= self._options(job)
            if way == "request":
                held: Any = self._manager.request(job.prompt, **options)
            else:
                held = await self._manager.acquire(job.prompt, **options)
            return self._adopt(job, await stack.enter_async_context(held), provenance)
        row = self._create(job, **options)
        stack.push_async_exit(row.cache)
        if way == "look up first":
            if self._world.remote and self._world.chance(0.8):
                self._world.at_next["lookup"].append(partial(self._world.note, "late look-up"))
            row.cache.look_up()
            await asyncio.sleep(self._world.delay() / 4)
        if self._world.chance(0.04):  # The weights change while it waits.
            await set_revision(self._instance)
        row.provenance.floor = self._instance.floor
        row.provenance.since = len(self._instance.revisions) - 1
        await row.cache.resume()
        return row

    def _admitted(self, row: Served, limit: int | None = None) -> None:
        reused, name = row.cache.reused_tokens, row.cache.request_id
        self._world.note("hit" if reused else "miss", (name, reused))
        if reused > (row.job.prompt_length - 1 if limit is None else limit):
            raise AuditError(f"{name} reuses {reused} tokens, more than it may")

    async def _join(self, stack: contextlib.AsyncExitStack) -> None:
        """It holds pages, so it must not wait in line for more."""
        row = self._create(self._world.job(self._manager))
        stack.push_async_exit(row.cache)
        if row.cache.try_resume():
            for _ in range(6):
                if row.cache.state == "prefill":
                    self._admitted(row)
                    return
                await asyncio.sleep(2 * TICK)
        self._rows.remove(row)
        row.cache.cancel()

    async def _take_over(self, ticket: _Ticket) -> None:
        world, sender = self._world, ticket.provenance
        await asyncio.sleep(TICK * self._random.choice((0, 0, 0, 2, 10)))
        if world.chance(0.08):
            await clear(self._instance)
        try:
            row = self._create(ticket.job, prefilled=ticket.text)
        except RequestTooLargeError:  # This device has shrunk.
            return
        async with row.cache as cache:
            try:
                await cache.resume()
            except PageLostError:
                if ticket.claims == 1 and not sender.overtaken and not world.revised:
                    raise
                world.note("ticket refused", cache.request_id)
                return
            world.note("taken over", cache.request_id)
            carried = self._instance.has_pages(cache)
            if carried and ticket.taken:
                raise AuditError(f"{cache.request_id} was let in on a ticket that had been used")
            if carried and sender.epoch is not None and sender.epoch < row.provenance.oldest:
                raise WrongBytesError(f"{cache.request_id} took over KV from before a clear")
            ticket.taken, row.provenance.secret = True, sender.secret
            if carried:  # Otherwise all of its KV is yet to be computed, here.
                row.provenance = sender.taken_over_by(row.provenance)
            await self._run(batched=False)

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
        for row in self._rows:
            if row.provenance.secret and self._world.snoopers:
                self._world.snoopers -= 1
                snooper = Client(self._instance)
                snooper.start(partial(snooper._snoop, row.job))

    @staticmethod
    def _goes_on(row: Served) -> bool:
        cache = row.cache
        return cache.state in ("prefill", "decode") and cache.committed_tokens < len(row.job.tokens)

    def _plan(self, row: Served, hurry: bool) -> tuple[int, int]:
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

    async def _step(self, rows: list[Served], batch: Batch | None, hurry: bool) -> None:
        world, cache = self._world, rows[0].cache
        counts, reserves = zip(*(self._plan(row, hurry) for row in rows), strict=True)
        world.note("step", [(row.cache.request_id, *n) for row, *n in zip(rows, counts, reserves)])  # noqa: B905
        await (cache.reserve(reserves[0]) if batch is None else batch.reserve(reserves))
        alone = len(self._rows) == 1
        if alone and world.chance(0.03):
            await self._suspend(cache)
        passes, tokens, publish = [], [], not world.chance(world.secrecy)
        for row, count, reserve in zip(rows, counts, reserves, strict=True):
            start = row.cache.committed_tokens
            if not publish:
                world.note("unpublished", row.cache.request_id)
                row.provenance.stop_publishing()
            passes.append(Row(row.cache, row.provenance, start + count, start + reserve))
            tokens += row.job.tokens[start : start + count]
        self._instance.engine.launch(self._stream, passes, batch if world.chance(0.5) else None)
        if world.chance(0.5):
            self._stream.run_until(self._stream.launched)
        meddle(self._instance, batch or cache, 0.05)
        if delay := world.delay():
            await asyncio.sleep(delay)
        if alone and world.chance(0.03):
            await self._suspend(cache)
        if world.chance(0.02):
            world.at_next["fence"].append(partial(world.note, "slow pass"))
            self._start_successor()
            raise _GaveUp
        if batch is not None and publish and world.chance(0.6):
            pending = await batch.advance(counts)
            meddle(self._instance, pending, 0.1)
            if world.chance(0.7):
                self._supply()
            self._unsupplied.append((pending, tokens))
            world.note("overlapped step")
            return
        self._supply()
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

    async def _between_steps(self, row: Served) -> None:
        world = self._world
        if len(self._rows) == 1 and world.chance(0.15):
            await self._suspend(row.cache)
        elif len(world.tasks) < 10 and world.chance(0.2 if row.provenance.secret else 0.06):
            self._supply()
            with contextlib.suppress(OutOfPagesError):
                self._start_fork(row, await row.cache.fork(request_id=self._instance.request_id()))
        elif world.remote and row.cache.state == "decode" and world.chance(0.3):
            self._supply()
            if world.chance(0.15):
                await self._random.choice((clear, clear, set_revision))(self._instance)
            if await self._hand_off(row):
                raise _GaveUp

    def _start_fork(self, parent: Served, cache: Cache) -> None:
        world, job = self._world, parent.job
        world.note("fork", (parent.cache.request_id, cache.request_id))
        shared = max(cache.committed_tokens, job.prompt_length)
        job = attrs.evolve(job, tokens=job.tokens[:shared] + world.tokens(len(job.tokens) - shared))
        child = Client(self._instance, self._stream)
        child._decode_limit = self._decode_limit
        plain = self._instance.engine.content(job.tokens, job.scope)
        child._adopt(job, cache, parent.provenance.inherited(plain))

        async def work() -> None:
            async with cache:
                await child._run(batched=False)

        child.start(work)

    async def _hand_off(self, row: Served) -> bool:
        """To any manager, and at times to two at once. Returns whether a ticket was given."""
        world, instance, provenance = self._world, self._instance, row.provenance
        cleared = provenance.epoch is not None and provenance.epoch < instance.floor
        revised = (
            provenance.epoch is not None and len(instance.revisions) > provenance.began_under + 1
        )
        committed = row.cache.committed_tokens
        try:
            text = await row.cache.hand_off()
        except StoreError:
            if not world.faulted and instance.serving and not provenance.overtaken:
                raise
            world.note("hand-off refused", row.cache.request_id)
            return False
        world.note("hand off", row.cache.request_id)
        if cleared:
            raise WrongBytesError(f"{row.cache.request_id} handed off KV from before a clear")
        if revised:
            raise WrongBytesError(f"{row.cache.request_id} handed off KV of an older revision")
        job = attrs.evolve(row.job, prompt_length=committed)
        if all(item.start < committed for item in job.placed) and committed:
            claims = self._random.choice((1, 1, 1, 2))
            ticket = _Ticket(text, job, provenance.inherited(provenance.plain), claims)
            for _ in range(claims):
                heir = Client(self._random.choice(instance.fleet))
                heir.start(partial(heir._take_over, ticket))
        return True
