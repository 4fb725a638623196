"""The scheduler as its clients and its engine see it."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Iterable
from typing import Any, Self, overload

import anyio
import attrs

from kvflow._native.core import Output, read_tokens
from kvflow.cache import Tokens
from kvflow.errors import InvalidArgumentError, InvalidStateError, OverloadedError
from kvflow.layout.scope import MediaItems
from kvflow.manager import MAX_PRIORITY, KVCacheManager
from kvflow.model import as_int, whole_number
from kvflow.runtime.arguments import checked_count, checked_id, checked_seconds
from kvflow.runtime.origins import Salt
from kvflow.runtime.tenants import Turns
from kvflow.scheduler.generation import Generation
from kvflow.scheduler.job import Fill, Job
from kvflow.scheduler.limits import Limits
from kvflow.scheduler.queues import Queues
from kvflow.scheduler.step import Step
from kvflow.scheduler.stepper import Stepper

MAX_SAMPLES = 1024

_CLOSED = "the scheduler is closed; open a new one"


@attrs.frozen
class SchedulerStats:
    """`waiting` and `running` are as of now. The rest count from the scheduler's opening."""

    waiting: int
    running: int
    submitted: int
    finished: int
    steps: int
    rows: int
    tokens: int
    """Those that steps have computed, drafts included."""
    suspensions: int
    """Requests preempted to a lower tier."""
    drops: int
    """Requests whose pages were given up or lost."""
    recomputed_tokens: int

    @property
    def mean_batch_size(self) -> float:
        return self.rows / self.steps if self.steps else 0.0


class Scheduler:
    """Continuous batching under the manager's `Config.admission`. Use it in `async with`.

    Clients call `submit`. One engine loop iterates over it, runs each step and reports it.
    """

    def __init__(
        self,
        manager: KVCacheManager,
        *,
        max_batch_size: int = 256,
        max_batch_tokens: int = 8192,
        max_waiting: int | None = None,
        ageing_steps: int = 256,
        min_shared_tokens: int = 64,
        fixed_tables: bool = False,
        on_status: Callable[[Generation], object] | None = None,
    ) -> None:
        if not isinstance(manager, KVCacheManager):
            raise InvalidArgumentError("a scheduler takes an open KVCacheManager")
        tokens = whole_number("max_batch_tokens", max_batch_tokens, 1)
        # Every running request must be able to have a token in every step.
        rows = min(whole_number("max_batch_size", max_batch_size, 1), tokens)
        limits = Limits(rows, tokens, whole_number("min_shared_tokens", min_shared_tokens, 1))
        waiting = manager.config.max_waiting if max_waiting is None else max_waiting
        self._max_waiting = whole_number("max_waiting", waiting, 1)
        self._ageing_steps = whole_number("ageing_steps", ageing_steps, 1)
        self._manager = manager
        self._harness = getattr(manager, "_submissions", None)  # A checked manager has them.
        self._queues = Queues(manager, limits, on_status)
        batch = manager.batch(max_rows=rows, max_tokens=tokens) if fixed_tables else manager.batch()
        self._stepper = Stepper(self._queues, batch)
        self._unwatch: Callable[[], None] | None = None

    async def __aenter__(self) -> Self:
        if self._unwatch is not None:
            raise InvalidStateError("a scheduler opens only once; make a new one")
        self._unwatch = self._manager.watch(self._queues.wake)
        return self

    async def __aexit__(self, *error: object) -> None:
        """Closes it, and takes back the pages of steps that were never reported."""
        jobs = self._queues.unfinished + list(self._queues.retiring)
        self.close()
        self._stepper.abandon()
        assert self._unwatch is not None
        self._unwatch()
        with anyio.move_on_after(self._manager.config.close_timeout):
            await self._stepper.forget_next()
            if fills := list(self._queues.fills):
                await asyncio.wait(fills)
            for job in jobs:
                await job.cache.release_resources()

    def close(self) -> None:
        """End every request with an error, refuse new ones and end the engine's loop."""
        self._queues.check_thread()
        if self._harness is not None:
            self._harness.closing()
        self._stepper.close(InvalidStateError(_CLOSED))

    @overload
    def submit(
        self, prompt: Tokens, *, max_new_tokens: int, n: None = None, **options: Any
    ) -> Generation: ...

    @overload
    def submit(
        self, prompt: Tokens, *, max_new_tokens: int, n: int, **options: Any
    ) -> list[Generation]: ...

    def submit(  # type: ignore[misc]
        self,
        prompt: Tokens,
        *,
        max_new_tokens: int,
        priority: int = 0,
        stop_tokens: Iterable[int] = (),
        payload: Any = None,
        salt: Salt = None,
        adapter: str | None = None,
        media: MediaItems = (),
        prefilled: str | Fill | None = None,
        request_id: str | None = None,
        n: int | None = None,
        max_reused_tokens: int | None = None,
        publish: bool = True,
        returns_within: float | None = None,
        tenant: str | None = None,
    ) -> Generation | list[Generation]:
        """Put a request in line. Each point of `priority` is worth `ageing_steps` of waiting.

        With `prefilled`, the KV of all but the prompt's last token comes from elsewhere. It is what
        `hand_off` returned, or an async function that is given the admitted cache to write into.

        With `n`, it returns a list of that many samples, which share one prefill. `returns_within`
        is the seconds within which the conversation will go on, or 0 if it will not.
        """
        self._check_open()
        if self._stepper.closed:
            raise InvalidStateError(_CLOSED)
        queues, counters = self._queues, self._queues.counters
        samples = 1 if n is None else _checked_samples(n, prefilled)
        if queues.waiting + samples > self._max_waiting:
            self._refuse_unless_owed(tenant, samples)
        if returns_within is not None:
            returns_within = checked_seconds("returns_within", returns_within)
        context = tokens = read_tokens(prompt)
        tokens.flags.writeable = False
        new = checked_count("max_new_tokens", max_new_tokens, 0 if prefilled is None else 1)
        stops = _listed(stop_tokens)
        due = counters.steps - _checked_priority(priority) * self._ageing_steps
        fill = prefilled if callable(prefilled) else None
        if prefilled is not None:
            if not (fill or isinstance(prefilled, str)) or not prefilled or len(tokens) < 2:
                raise InvalidArgumentError(
                    "prefilled takes the text from hand_off or an async function, and a prompt "
                    "that ends with the token that the prefill sampled"
                )
            context = tokens[:-1]
        scope: dict[str, Any] = {"salt": salt, "adapter": adapter, "media": _listed(media)}
        ids = [request_id] if n is None else _sample_ids(checked_id(request_id), samples)
        jobs: list[Job] = []
        for one_id in ids:  # They differ in nothing that could be refused.
            output = Output(min(new, sys.maxsize), stops)  # `create` refuses too many.
            cache = self._manager.create(
                context,
                max_new_tokens=new + len(tokens) - len(context),
                max_decode_tokens=1 + self._manager.config.draft_tokens,
                max_reused_tokens=max_reused_tokens,
                prefilled=prefilled if isinstance(prefilled, str) else fill is not None,
                request_id=one_id,
                publish=publish,
                tenant=tenant,
                **scope,
            )
            job = Job(cache, tokens, new, output, (due, counters.submitted), scope, context, fill)
            job.tenant, job.publish, job.returns_within = tenant, bool(publish), returns_within
            if max_reused_tokens is not None:
                job.max_reused_tokens = as_int(max_reused_tokens)
            if prefilled is not None:
                job.has_run, job.reused_tokens = True, 0
            counters.submitted += 1
            jobs.append(job)
        if samples > 1:
            together = dict.fromkeys(jobs)
            for job in jobs:
                job.samples = together
        generations = [self._enqueue(job, payload) for job in jobs]
        return generations[0] if n is None else generations

    def _enqueue(self, job: Job, payload: Any) -> Generation:
        generation = self._queues.generations[job] = Generation(self._queues, job, payload)
        if self._harness is not None:
            self._harness.add(generation)
        self._queues.enqueue(job)
        if self._stepper.closed:  # By an on_status, between two samples.
            self._queues.finish(job, "cancelled", InvalidStateError(_CLOSED))
        return generation

    def _refuse_unless_owed(self, tenant: str | None, samples: int) -> None:
        waiting, limit = self._queues.waiting, self._max_waiting
        if samples > limit:
            raise InvalidArgumentError(f"n is over max_waiting, {limit:,}; ask for fewer samples")
        if number := self._manager._admission.tenants.number_of(tenant):
            self._queues.take_turns()
        line = self._queues.line
        if not (isinstance(line, Turns) and line.has_share(number, waiting + samples - 1, limit)):
            raise OverloadedError(
                f"{waiting:,} requests are waiting already; retry later, or raise max_waiting"
            )

    async def next_step(self, *, wait: bool = True) -> Step | None:
        """Wait until there is something to run. None once the scheduler is closed.

        With `wait=False` it returns at once, and None if no step is ready. One that needs a copy
        first goes on being prepared, for a later call.
        """
        self._check_open()
        return await self._stepper.next_step() if wait else self._stepper.step_if_ready()

    async def pause(self, *, restart: bool = False) -> None:
        """Make no step until `resume`, and suspend the running requests, as `manager.sleep` needs.

        It waits for steps to be reported. With `restart`, requests give up their KV instead, and
        compute it again from their prompts and tokens so far: on new weights, if there are any.
        If this call is cancelled, the scheduler goes on.
        """
        self._check_open()
        await self._stepper.pause(bool(restart))

    def resume(self) -> None:
        """End a pause."""
        self._check_open()
        self._queues.resume()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Step:
        if (step := await self.next_step()) is None:
            raise StopAsyncIteration
        return step

    def stats(self) -> SchedulerStats:
        counters, waiting = self._queues.counters, self._queues.waiting
        running = counters.submitted - counters.finished - waiting
        return SchedulerStats(waiting, running, **attrs.asdict(counters))

    def _check_open(self) -> None:
        self._queues.check_thread()
        if self._unwatch is None:
            raise InvalidStateError("the scheduler is not open; use it in `async with`")


def _listed(items: Any) -> Any:
    """What is not iterable is left for the check that knows what it should be."""
    return tuple(items) if type(items) in (tuple, list) or isinstance(items, Iterable) else items


def _checked_priority(priority: Any) -> int:
    if (number := as_int(priority)) is None or abs(number) > MAX_PRIORITY:
        raise InvalidArgumentError(
            f"priority must be a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}, "
            f"not {priority!r}"
        )
    return number


def _checked_samples(n: Any, prefilled: object) -> int:
    if (samples := checked_count("n", n, 1)) > MAX_SAMPLES:
        raise InvalidArgumentError(f"n must be from 1 to {MAX_SAMPLES:,}, not {samples}")
    if samples > 1 and prefilled is not None:
        raise InvalidArgumentError("a prefilled request has one sample; leave out n or prefilled")
    return samples


def _sample_ids(request_id: str | None, samples: int) -> list[str | None]:
    if request_id is None:
        return [None] * samples
    return [checked_id(f"{request_id}-{index}") for index in range(samples)]
