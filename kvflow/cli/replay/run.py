"""Drives the real manager and scheduler with a workload, in simulated time.

`await replay(config, requests, options, observers)` is one whole run with a manager of its own, so
a sweep calls it once for each `attrs.evolve(config, device_size=...)`, with the workload read anew.
An `Observer` hears of every step and of every change in a request's status, in simulated seconds.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence

import anyio
import attrs
import numpy as np

from kvflow.cli.replay.workload import Ints, Request, token_after
from kvflow.config import Config
from kvflow.manager import KVCacheManager
from kvflow.scheduler import Generation, Scheduler, SchedulerStats, Step
from kvflow.stats import Stats
from kvflow.testing.engine import FakeEngine


@attrs.frozen
class CostModel:
    """How long a step takes in simulated time. Copies between tiers take none."""

    step_ms: float = 8.0
    token_ms: float = 0.03

    def seconds(self, tokens: int) -> float:
        return (self.step_ms + self.token_ms * tokens) / 1000

    def __str__(self) -> str:
        return f"{self.step_ms:g} ms a step + {self.token_ms:g} ms a token; copies are free"


@attrs.frozen(kw_only=True)
class Options:
    max_batch_size: int = 256
    max_batch_tokens: int = 8192
    max_waiting: int = 1024
    prompts_only: bool = False
    all_at_once: bool = False
    max_new_tokens: int | None = None
    """What each request declares. It still stops at its own output length."""
    cost: CostModel = CostModel()

    def declared(self, request: Request) -> int:
        length = 0 if self.prompts_only else request.output_length
        return length and (self.max_new_tokens or length)


@attrs.define
class Arrival:
    """The `payload` of each request."""

    number: int
    time: float
    """It is submitted later than this while a step runs or the queue is full."""
    fraction_read: float | None
    answered: bool = False


class Observer:
    """Override what you need. Observers look, and change nothing."""

    def opened(self, manager: KVCacheManager, scheduler: Scheduler) -> None:
        """Before the first request."""

    def changed(self, now: float, request: Generation) -> None:
        """`request.status` has been set, starting with `waiting`. Its payload is an Arrival."""

    def stepped(self, now: float, step: Step) -> None:
        """`step` has ended at `now`, and has been reported."""

    def closing(self, now: float) -> None:
        """Every request has finished, and the manager is still open."""


@attrs.define
class Result:
    """Tokens are those of the requests that finished."""

    device: str
    cache: Stats
    scheduler: SchedulerStats
    requests: int = 0
    finished: int = 0
    refused: int = 0
    """Requests longer than `max_sequence_length`."""
    max_sequence_length: int = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0
    generated_tokens: int = 0
    verified_bytes: int = 0
    simulated_seconds: float = 0.0
    first_token_seconds: array[float] = attrs.Factory(lambda: array("d"))

    @property
    def hit_rate(self) -> float:
        return self.reused_tokens / max(1, self.prompt_tokens)


async def replay(
    config: Config,
    requests: Iterable[Request],
    options: Options | None = None,
    observers: Sequence[Observer] = (),
) -> Result:
    """On a device that has bytes, every step writes and checks them."""
    async with KVCacheManager(config) as manager:
        run = _Run(manager, options or Options(), observers)
        async with run.scheduler:
            await run.play(requests)
        await _copies_end(manager)
        manager.audit()
        result = run.result
        result.cache, result.scheduler = manager.stats(), run.scheduler.stats()
        for observer in observers:
            observer.closing(result.simulated_seconds)
    return result


async def _copies_end(manager: KVCacheManager) -> None:
    """A write to a lower tier holds its pages, and that is no leak."""
    with anyio.move_on_after(manager.config.close_timeout):
        while manager.stats().pages_in_use:
            await anyio.sleep(0.005)


class _Run:
    def __init__(
        self, manager: KVCacheManager, options: Options, observers: Sequence[Observer]
    ) -> None:
        self._manager, self._options, self._observers = manager, options, observers
        self._engine = None if manager.device == "meta" else FakeEngine(manager)
        self._now = 0.0
        self._unfinished = 0
        self._queued: set[Generation] = set()
        self.scheduler = Scheduler(
            manager,
            max_batch_size=1 if options.prompts_only else options.max_batch_size,
            max_batch_tokens=options.max_batch_tokens,
            max_waiting=options.max_waiting,
            on_status=self._changed,
        )
        self.result = Result(manager.device, manager.stats(), self.scheduler.stats())
        self.result.max_sequence_length = manager.max_sequence_length

    async def play(self, requests: Iterable[Request]) -> None:
        for observer in self._observers:
            observer.opened(self._manager, self.scheduler)
        for request in requests:
            arrival = 0.0 if self._options.all_at_once else request.arrival
            # With `prompts_only` nobody waits, since a line would tell eviction the future.
            while self._unfinished and (
                self._options.prompts_only
                or self._now < arrival
                or len(self._queued) >= self._options.max_waiting
            ):
                await self._step()
            self._now = max(self._now, arrival)
            self._submit(request, arrival)
        while self._unfinished:
            await self._step()
        self.result.simulated_seconds = self._now
        self.result.verified_bytes = self._engine.bytes_checked if self._engine else 0

    def _submit(self, request: Request, arrival: float) -> None:
        result, options = self.result, self._options
        result.requests += 1
        declared = options.declared(request)
        length = declared and request.output_length
        # Checked here, because making up a prompt of millions of tokens is slow.
        if request.input_length + declared > self._manager.max_sequence_length:
            result.refused += 1
            return
        prompt = request.prompt()
        self.scheduler.submit(
            prompt,
            max_new_tokens=declared,
            stop_tokens=[token_after(int(prompt[-1]), length)],
            payload=Arrival(result.requests, arrival, request.fraction_read),
        )
        self._unfinished += 1

    async def _step(self) -> None:
        step = await anext(self.scheduler)
        tokens = step.tokens
        if self._engine is not None:
            self._engine.forward_batch(step.batch, _rows(step))
        self._now += self._options.cost.seconds(len(tokens))
        if len(tokens) > len(step):
            tokens = tokens[np.cumsum(step.counts) - 1]
        await step.report(token_after(tokens[step.samples]))
        for observer in self._observers:
            observer.stepped(self._now, step)

    def _changed(self, request: Generation) -> None:
        result, arrival, status = self.result, request.payload, request.status
        if status in ("waiting", "suspended"):
            self._queued.add(request)
        else:
            self._queued.discard(request)
        if status == "decode" and not arrival.answered and not self._options.prompts_only:
            arrival.answered = True
            result.first_token_seconds.append(self._now - arrival.time)
        if status == "finished":
            self._unfinished -= 1
        if request.finish_reason in ("length", "stop"):
            result.finished += 1
            result.prompt_tokens += len(request.prompt)
            result.reused_tokens += request.reused_tokens
            result.generated_tokens += len(request.tokens)
        for observer in self._observers:
            observer.changed(self._now, request)


def _rows(step: Step) -> list[Ints]:
    """Each row's tokens, from the first of its prompt to the last of this step."""
    return [
        np.append(request.prompt, np.array(request.tokens, np.int32))[: cache.committed_tokens + n]
        for request, cache, n in zip(step.requests, step.batch.caches, step.counts, strict=True)
    ]
