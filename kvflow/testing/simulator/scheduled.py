"""Clients of the real scheduler, and the engine loop that runs its steps."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

import attrs

from kvflow.cache import Cache
from kvflow.errors import AuditError, EngineError, InvalidStateError, RequestTooLargeError
from kvflow.scheduler import Generation, Scheduler, Step
from kvflow.testing.engine import WrongBytesError
from kvflow.testing.simulator.actions import clear, set_revision, sleep
from kvflow.testing.simulator.calls import meddle
from kvflow.testing.simulator.counters import check_none_fell
from kvflow.testing.simulator.faults import Mischief, misbehave
from kvflow.testing.simulator.instance import Instance
from kvflow.testing.simulator.provenance import Provenance
from kvflow.testing.simulator.streams import Row
from kvflow.testing.simulator.world import TICK, Job


@attrs.frozen(eq=False)
class _Payload:
    job: Job
    submitted: Provenance
    by_cache: dict[tuple[Cache, tuple[int, int]], Provenance] = attrs.Factory(dict)

    def provenance(self, cache: Cache, floor: tuple[int, int]) -> Provenance:
        """A request that is dropped goes on in a new cache, which may come after a clear."""
        if (cache, floor) not in self.by_cache:
            epoch, since = map(max, floor, (self.submitted.floor, self.submitted.since))
            self.by_cache[cache, floor] = attrs.evolve(self.submitted, floor=epoch, since=since)
        return self.by_cache[cache, floor]


class ScheduledLoad:
    def __init__(self, instance: Instance) -> None:
        world = self._world = instance.world
        self._instance, self._random, self._stream = instance, world.random, instance.streams[0]
        self._budget = self._random.randint(max(2, world.length // 2), 2 * world.length)
        self._scheduler = Scheduler(
            instance.manager,
            max_batch_size=self._random.choice((1, 2, 3, 8, 8, 8)),
            max_batch_tokens=self._budget,
            ageing_steps=self._random.choice((1, 256)),
            min_shared_tokens=self._random.choice((1, world.config.tokens_per_block, 64)),
            fixed_tables=world.chance(0.1) and instance.manager.max_sequence_length < 1000,
            on_status=misbehave if world.chance(0.1) else None,
        )
        self._clients = self._random.randint(2, 6)
        self._overlaps = world.chance(0.5)
        self._failed_a_step = self._stopped = False
        self._stats = self._scheduler.stats()
        self._floor = 0, 0  # The epoch and the revision on which every request was last restarted.

    def start(self) -> None:
        self._instance.spawn(self._run())

    async def _run(self) -> None:
        world = self._world
        async with self._scheduler as scheduler:
            for _ in range(self._clients):
                self._instance.spawn(self._client()).add_done_callback(self._client_left)
            if world.chance(0.25):
                self._instance.spawn(self._pause())
            try:
                if world.chance(0.5):
                    await self._run_from(await scheduler.next_step())
                async for step in scheduler:
                    await self._run_from(step)
                    check_none_fell(self._stats, stats := scheduler.stats())
                    self._stats = stats
            finally:
                self._stopped = True
        stats = scheduler.stats()
        for event in ["preempted to a lower tier"] * stats.suspensions + ["dropped"] * stats.drops:
            world.note(event)

    async def _pause(self) -> None:
        """As for reinforcement learning: new weights, on which the requests may start again."""
        world, restart = self._world, self._world.chance(0.5)
        await asyncio.sleep(TICK * self._random.randint(0, 15))
        world.note("pause", restart)
        try:
            await self._scheduler.pause(restart=restart)
            if world.chance(0.8):
                await self._random.choice((clear, set_revision, sleep, sleep))(self._instance)
                if restart:
                    self._floor = self._instance.floor, len(self._instance.revisions) - 1
            await asyncio.sleep(world.delay())
        finally:
            self._scheduler.resume()

    def _client_left(self, _: object) -> None:
        self._clients -= 1
        if not self._clients:
            self._scheduler.close()

    async def _client(self) -> None:
        world = self._world
        await asyncio.sleep(TICK * self._random.choice((0, 0, 1, 3, 8)))
        if world.chance(0.15) and (task := asyncio.current_task()):
            world.later(10, task.cancel)
        try:
            await self._generate(world.job(self._instance.manager))
        except EngineError as error:
            cause = error.__cause__ or error
            if not (
                self._failed_a_step or isinstance(cause, Mischief) or self._instance.excuses(cause)
            ):
                raise
        except RequestTooLargeError:
            if not (self._instance.resized or self._instance.has_quota):
                raise
        except InvalidStateError:
            if not self._stopped:  # The engine's task answers for why it stopped.
                raise

    async def _generate(self, job: Job) -> None:
        world = self._world
        if world.config.admission != "guaranteed":  # Requests that grow are what gets preempted.
            shortest = max([item.start + 1 for item in job.placed], default=1)
            job = attrs.evolve(job, prompt_length=max(shortest, len(job.tokens) - 16))
        payload = _Payload(job, self._instance.provenance(job))

        async def fill(cache: Cache) -> None:
            await asyncio.sleep(world.delay())
            if world.chance(0.1):
                raise Mischief
            self._instance.engine.fill(cache, payload.provenance(cache, self._floor).content())

        may_fill = job.prompt_length > 1 and job.new_tokens and not job.placed
        stop = [0] if world.chance(0.1) else []
        fills = may_fill and world.chance(0.1)
        generations = self._scheduler.submit(
            job.prompt,
            max_new_tokens=job.new_tokens,
            priority=self._random.choice((0, 0, 1, -1)),
            stop_tokens=stop,
            payload=payload,
            request_id=self._instance.request_id(),
            prefilled=fill if fills else None,
            n=1 if fills else self._random.choice((1, 1, 1, 1, 2, 3)),
            max_reused_tokens=self._random.choice((None,) * 7 + (job.prompt_length // 2,)),
            publish=not world.chance(0.05),
            returns_within=self._random.choice((None, None, None, 0, 5 * TICK)),
            tenant=self._random.choice(world.tenants),
            **job.scope,
        )
        world.note("submit", (generations[0].request_id, job))
        async with contextlib.AsyncExitStack() as stack:
            for generation in generations:
                await stack.enter_async_context(generation)
            for generation in generations:
                self._check(generation, job, stop, await self._read(generation))

    def _check(
        self, generation: Generation, job: Job, stop: list[int], received: list[int]
    ) -> None:
        expected = job.tokens[job.prompt_length :]
        if stop and stop[0] in expected:
            expected = expected[: expected.index(stop[0]) + 1]
        if generation.finish_reason == "cancelled":
            expected = expected[: len(received)]
        if received != expected:
            raise WrongBytesError(f"{generation.request_id} got {received}, not {expected}")
        self._world.note("generated", generation.request_id)

    async def _read(self, generation: Generation) -> list[int]:
        world, received = self._world, []

        def cancel() -> None:
            world.note("cancel generation", generation.request_id)
            generation.cancel()

        if world.chance(0.08):
            world.later(10, cancel)
        meddle(self._instance, generation, 0.1)
        async for token in generation:
            received.append(token)
            meddle(self._instance, self._random.choice((generation, self._scheduler)), 0.03)
        if world.chance(0.1):
            await generation.aclose()
        return received

    async def _run_from(self, step: Step | None) -> None:
        world = self._world
        if step and world.chance(0.01):
            world.note("failed step")
            self._failed_a_step = True
            await step.fail(ArithmeticError())
            return
        report = self._launch(step)
        while step is not None:
            following = await step.prepare_next() if self._overlaps and world.chance(0.8) else None
            next_report = self._launch(following)
            if delay := world.delay():
                await asyncio.sleep(delay)
            meddle(self._instance, step, 0.03)
            await step.report(**report)
            step, report = following, next_report

    def _launch(self, step: Step | None) -> dict[str, Any]:
        """Queue the step's pass. Returns the arguments of its report."""
        if step is None:
            return {}
        world, tokens = self._world, step.tokens.tolist()
        if not 0 < len(tokens) <= self._budget:
            raise AuditError(f"a step has {len(tokens)} tokens; the budget is {self._budget}")
        rows, report = [], {"sampled": [], "accepted": [], "drafts": []}  # type: ignore[var-annotated]
        columns = step.counts, step.draft_counts, step.samples, step.carried
        for generation, cache, count, drafts, samples, carried in zip(
            step.requests, step.batch.caches, *(one.tolist() for one in columns), strict=True
        ):
            truth, start = generation.payload.job.tokens, cache.committed_tokens
            given, tokens = tokens[:count], tokens[count:]
            right = 0
            while right < count and (carried >= 0 or given[right] == truth[start + right]):
                right += 1
            if right < count - drafts:
                raise WrongBytesError(f"{cache!r} was given a token that is not its own")
            end = start + right
            rows.append(
                Row(cache, generation.payload.provenance(cache, self._floor), end, start + count)
            )
            if samples:
                guesses = truth[end + 1 : end + 1 + world.config.draft_tokens]
                if guesses and world.chance(0.4):
                    guesses[self._random.randrange(len(guesses))] += 1
                report["sampled"].append(truth[end])
                report["accepted"].append(right - (count - drafts))
                report["drafts"].append(guesses)
        world.note("scheduled step", [(row.cache.request_id, row.end) for row in rows])
        self._instance.engine.launch(self._stream, rows, step.batch if world.chance(0.3) else None)
        if world.chance(0.5):
            self._stream.run_until(self._stream.launched)
        return report
