"""Where each request is: in line, loading or running. Admits, preempts and finishes them."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from kvflow.cache import Cache, WaitReason
from kvflow.errors import EngineError, KVFlowError, RequestTooLargeError
from kvflow.lifecycle import State
from kvflow.log import CALLBACK_ERRORS, log
from kvflow.manager import KVCacheManager
from kvflow.runtime.line import Line
from kvflow.runtime.tasks import Signal
from kvflow.runtime.tenants import Turns
from kvflow.scheduler.fill import start_fill
from kvflow.scheduler.generation import Generation
from kvflow.scheduler.job import FinishReason, Job, Status
from kvflow.scheduler.limits import Counters, Limits
from kvflow.scheduler.passing import CANDIDATES, Gap
from kvflow.scheduler.sharing import find_leader

_RUNNING = (State.PREFILL, State.DECODE)
_LOOK_AHEAD = 31  # Otherwise each admission would wait for a round trip of its own.
_LEADERS_TRIED = 128  # The prompts admitted last that a new one is compared with.
_MOST_LEADERS = 3  # A request steps aside for a prefix this often at most, so it cannot starve.


def has_ended(cache: Cache) -> bool:
    return cache.state in (State.DRAINING, State.RELEASED)


def _latest(jobs: dict[Job, None]) -> list[Job]:
    return list(itertools.islice(reversed(jobs), _LEADERS_TRIED))[::-1]


class Queues:
    """A request that is not finished is in exactly one of its collections, or is the victim that
    a step is being made room with. None in `line` or `following` holds a device page.
    """

    def __init__(
        self,
        manager: KVCacheManager,
        limits: Limits,
        on_status: Callable[[Generation], object] | None,
    ) -> None:
        self.manager, self.limits, self._on_status = manager, limits, on_status
        self._recurrent = any(group.recurrent for group in manager._room.layout.groups)
        self._tenants = manager._admission.tenants
        self.check_thread = manager._gate.check_thread
        self._slow_look_ups = False  # Whether any has had to wait for a store.
        self.counters = Counters()
        self.generations: dict[Job, Generation] = {}  # Of those that are not finished.
        self.line: Line[Job] | Turns[Job] = Line()
        self.following: dict[Job, None] = {}
        self.loading: dict[Job, None] = {}
        self.prefilling: dict[Job, None] = {}
        self.decoding: list[Job] = []
        self._seats: dict[Job, int] = {}  # Where each is in `decoding`.
        self.forking: dict[Job, None] = {}  # Those whose followers are to be forked now.
        self.victim: Job | None = None
        self.pauses: set[object] = set()  # One for each call of `pause` that is in force.
        self._set_aside: dict[Job, None] = {}  # Suspended by a pause.
        self._suspends: set[asyncio.Future[Any]] = set()  # Theirs, until they end.
        self.retiring: dict[Job, None] = {}  # Finished, but a step or a fill still has their pages.
        self.fills: set[asyncio.Task[None]] = set()
        self._in_flight: list[list[Job]] = []  # The rows of each step that is not yet reported.
        self._busy: set[Job] | None = None  # The same as one set, made when first asked for.
        self.changed = Signal()
        self.needs_admission = False  # Whether admission could now decide otherwise.
        # The running rows wait for room, so whoever was admitted would be dropped again at once.
        self.out_of_pages = False

    def wake(self) -> None:
        self.needs_admission = True
        self.changed.notify()

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The manager's. Asking asyncio for it would take a system call."""
        assert self.manager._gate.loop is not None
        return self.manager._gate.loop

    @property
    def residents(self) -> list[Job]:
        return [*self.decoding, *self.prefilling, *self.loading]

    @property
    def unfinished(self) -> list[Job]:
        return list(self.generations)

    @property
    def waiting(self) -> int:
        return len(self.line) + len(self.following) + len(self._set_aside)

    @property
    def _free_rows(self) -> int:
        running = len(self.decoding) + len(self.prefilling)
        return self.limits.rows - running - len(self.loading) - len(self.following)

    def _set_status(self, job: Job, status: Status) -> None:
        job.status = status
        if self._on_status is not None:
            try:
                self._on_status(self.generations[job])
            except CALLBACK_ERRORS:  # This is the middle of a change, which must be completed.
                log.exception("on_status failed", request_id=job.cache.request_id)

    # Onto the device.

    def take_turns(self) -> None:
        """A tenant is being named."""
        if isinstance(self.line, Line):
            self.line = Turns(self.line, self._tenants, lambda one: one.cache._request)

    def enqueue(self, job: Job, status: Status = "waiting") -> None:
        if job.tenant is not None:
            self.take_turns()
        self.line.add(job, job.rank)
        self._set_status(job, status)
        self.wake()

    def admit(self) -> None:
        """Start the first in line, for as long as the next step has a row and a token for it."""
        self.needs_admission = False
        for paused in list(self._set_aside):
            if paused in self._set_aside and paused.cache.state not in _RUNNING:
                self._bring_back(paused)
        if self.loading:
            self._land_all()
        if self.out_of_pages or self.line.head is None:
            return
        self._look_ahead()
        spare = self.limits.tokens - len(self.decoding) - sum(map(self.chunk, self.prefilling))
        while spare > 0 and self._free_rows > 0 and (job := self.line.head) is not None:
            if has_ended(job.cache):
                self.drop(job)
            elif not self._follow(job):
                if not job.cache.try_resume():
                    if not self._slow_look_ups and not job.cache.look_up():
                        self._slow_look_ups = True
                        self._look_ahead()
                    self._let_others_pass(job, spare)
                    return
                spare -= self._start(job)

    def _start(self, job: Job) -> int:
        """For one that has its room. Returns the tokens that it will take of the next step."""
        self.line.discard(job)
        self.loading[job] = None
        self._land(job)
        return self.chunk(job) if job.status == "prefill" else int(job.status == "decode")

    def _let_others_pass(self, head: Job, spare: int) -> None:
        """Under `max_utilization` requests grow, so any that passed could delay the head."""
        config = self.manager.config
        if config.admission != "guaranteed" or len(self.line) < 2 or head not in self.line.ranks:
            return
        gap = Gap(self.manager, head, self.residents, self.limits.tokens)
        for job in self.line.first(CANDIDATES) if gap.is_open else ():
            if spare <= 0 or self._free_rows < 2:  # One is the head's.
                return
            if job is head or job not in self.line.ranks or has_ended(job.cache):
                continue
            if len(job.samples) > 1:  # Its forks would take more room than it passed with.
                continue
            if gap.admit(job, spare):
                spare -= self._start(job)

    def _gather_samples(self, leader: Job) -> None:
        """They wait for all of the prompt but its last token, from which each samples its own."""
        shared = len(leader.prompt) - 1
        if leader.output or leader.cache.committed_tokens >= shared:
            return
        for job in leader.samples:
            if (
                job in self.line.ranks
                and job.rank > leader.rank
                and not (job.has_run or job.output)
            ):
                if self._free_rows <= 0 or not self._tenants.may_run(job.cache._request):
                    return
                self._step_aside(job, leader, shared)
                job.forks = True

    async def fork(self) -> None:
        """A sample that finds no room goes back in line, and will hit the prefix instead.

        So does one whose leader began before a clear or a revision, and then it hits nothing old.
        """
        for leader in list(self.forking):
            for job in list(leader.followers):
                if job.leader is not leader or not job.forks or self.out_of_pages:
                    continue
                if leader.cache._request.stale:
                    break
                self._tenants.unseat(job.cache._request)  # The fork is charged in its place.
                try:
                    cache = await leader.cache.fork(request_id=job.cache.request_id)
                except KVFlowError:
                    break
                # Meanwhile one of the two may have ended, or a clear may have come.
                if job.leader is not leader or cache._request.stale:
                    cache.cancel()
                    continue
                self._take_out(job)
                job.cache.cancel()
                job.cache, job.has_run, job.slabs = cache, True, 0
                self.loading[job] = None
                self._land(job)
            self._dismiss_followers(leader)
            del self.forking[leader]

    def _land_all(self) -> None:
        for job in list(self.loading):
            if job in self.loading:  # An on_status may have ended it.
                self._land(job)

    def _look_ahead(self) -> None:
        if self._slow_look_ups:
            for soon in self.line.first(_LOOK_AHEAD):
                soon.cache.look_up()

    def _seat(self, job: Job) -> None:
        self._seats[job] = len(self.decoding)
        self.decoding.append(job)

    def decoding_without(self, leaving: list[Job]) -> list[Job]:
        """The decoding rows, in the seats that they will have once these have left."""
        rows, moved = self.decoding.copy(), dict[Job, int]()
        for job in leaving:
            if job in self._seats:
                seat, last = moved.get(job, self._seats[job]), rows.pop()
                if last is not job:
                    rows[seat], moved[last] = last, seat
        return rows

    def _follow(self, job: Job) -> bool:
        """Step out of the line until a prefix that is being computed has been published."""
        short = len(job.context) <= self.limits.min_shared_tokens
        if short or job.has_run or job.times_followed == _MOST_LEADERS:
            return False
        if not (self.prefilling or self.loading):
            return False
        computing = _latest(self.prefilling) + [
            one for one in _latest(self.loading) if not one.has_run
        ]
        block_tokens = self.manager.config.tokens_per_block
        found = find_leader(job, computing, self.limits.min_shared_tokens, block_tokens)
        if found is None:
            return False
        self._step_aside(job, *found)
        job.times_followed += 1
        return True

    def _step_aside(self, job: Job, leader: Job, shared_tokens: int) -> None:
        job.leader, job.shared_tokens, job.forks = leader, shared_tokens, False
        leader.followers[job] = self.following[job] = None
        self._tenants.seat(job.cache._request)
        self.line.discard(job)

    def _dismiss_followers(self, leader: Job, up_to: float = float("inf")) -> None:
        for job in [one for one in leader.followers if one.shared_tokens <= up_to]:
            self._take_out(job)
            self.line.add(job, job.rank)
            self.needs_admission = True

    def _land(self, job: Job) -> None:
        """Let it run, if its pages have arrived."""
        cache = job.cache
        if has_ended(cache):
            self.drop(job)
            return
        if job.samples:
            self._gather_samples(job)
        if cache.state is not State.SUSPENDED and job.fill is not None:
            self._start_fill(job)
        if cache.state is State.SUSPENDED or job.filling is not None:
            if job.status != "loading":
                self._set_status(job, "loading")
            return
        del self.loading[job]
        job.position = cache.committed_tokens
        if job.followers:
            self._dismiss_followers(job, job.position)
        prefill = cache.state is State.PREFILL
        if prefill:
            self.prefilling[job] = None
        else:
            self._seat(job)
        self._set_status(job, "prefill" if prefill else "decode")

    def _start_fill(self, job: Job) -> None:
        def ended(task: asyncio.Task[None], error: EngineError | None) -> None:
            self.fills.remove(task)
            if error is not None:
                self.finish(job, "error", error)
            if job in self.retiring:
                self._release(job)
            self.wake()

        self.fills.add(start_fill(job, ended))

    # On the device.

    def chunk(self, job: Job) -> int:
        """The most of its prompt that one step should compute."""
        end = min(len(job.context), job.position + self.manager.config.max_chunk_tokens)
        if self._recurrent:  # A state can be shared only where a chunk has ended.
            end = min(end, job.cache.snapshot_position or end)
        for follower in job.followers:
            if (self._recurrent or follower.forks) and follower.shared_tokens > job.position:
                end = min(end, follower.shared_tokens)
        return end - job.position

    def prefilled(self, job: Job, count: int) -> None:
        """Note that `count` more tokens of its prompt are committed."""
        if job.reused_tokens is None:
            job.reused_tokens = job.position
        self.counters.recomputed_tokens += max(0, min(count, job.furthest - job.position))
        job.position += count
        job.has_run = self.needs_admission = True
        if job.followers:
            if job.position == len(job.context) - 1:
                self.forking[job] = None
            self._dismiss_followers(job, job.position - (job in self.forking))
        if job.position == len(job.context) and job.status == "prefill":
            del self.prefilling[job]
            self._seat(job)
            job.slabs = 0  # Under a window, its promise has shrunk.
            self._set_status(job, "decode")

    # Off the device.

    def _take_out(self, job: Job) -> None:
        if job.followers:
            self._dismiss_followers(job)
        if job is self.victim:
            self.victim = None
        elif job.leader is not None:
            del job.leader.followers[job], self.following[job]
            job.leader = None
            self._tenants.unseat(job.cache._request)
        elif job.status == "decode":
            # The last row takes its place, so that the others keep their kernel tables.
            seat, last = self._seats.pop(job), self.decoding.pop()
            if last is not job:
                self.decoding[seat], self._seats[last] = last, seat
        elif job.status == "prefill":
            del self.prefilling[job]
        elif job in self.loading:
            del self.loading[job]
        elif job in self._set_aside:
            del self._set_aside[job]
        else:
            self.line.discard(job)

    async def make_room(self) -> bool:
        """Take one measure against a step that does not fit. False if there is none to take yet.

        The least important request is suspended. If the step still does not fit and it is still
        on the device, no tier could hold it, and it is dropped.
        """
        if self.victim is not None and self.victim.cache.tier == "device":
            self.drop(self.victim)
            return True
        self.settle_victim()
        running = [*self.prefilling, *self.decoding]
        # One whose load failed may be back in the manager's line, with no room to give.
        arriving = [job for job in self.loading if job.cache.tier == "device"]
        # A load has a deadline and is waited for. A fill has none, and is the last to be dropped.
        droppable = [job for job in arriving if job.filling is None or len(running) < 2]
        job = max(running + droppable, key=lambda one: one.rank, default=None)
        if job is not None and job.filling is not None:
            self.drop(job)
            self.out_of_pages = True  # Until the fill has let go of its pages.
            return False
        # Suspending the only row that can run would leave no step to make room for.
        if job is None or job in self.loading or (arriving and len(running) == 1):
            self.out_of_pages = True
            return False
        if not job.has_run or len(running) == 1:
            self.drop(job)
            return True
        self._take_out(job)
        self.victim = job
        await job.cache.suspend()
        return True

    def settle_victim(self) -> None:
        """Put it in line if it has left the device. If its room was not needed, it goes on."""
        job = self.victim
        if job is None:
            return
        if self._bring_back(job):
            self.counters.suspensions += 1

    def _bring_back(self, job: Job) -> bool:
        """For one that was suspended. Returns whether it has left the device, and so must queue."""
        if has_ended(job.cache):
            self.drop(job)
            return False
        self._take_out(job)
        if job.cache.tier != "device":
            self.enqueue(job, "suspended")
            return True
        job.cache.try_resume()
        job.status = "loading"
        self.loading[job] = None
        return False

    async def set_aside(self, restart: bool) -> bool:
        """Suspend all that run, or drop all. False while copies or fills have yet to end."""
        self._land_all()
        # A fill has no deadline, and one whose load failed may wait for the room of those that run.
        stuck = [job for job in self.loading if job.filling or job.cache.tier != "device"]
        for job in self.unfinished if restart else stuck:
            if job.finish_reason is None:
                self.drop(job)
        if self.loading or self.fills:
            return False
        suspending = []
        for job in self.residents:
            if job.finish_reason is None:
                self._take_out(job)
                self._set_aside[job] = None
                suspending.append(job.cache)
                self._set_status(job, "suspended")
        # They outlive a cancelled pause, since a cancelled suspend would end a client's cache.
        suspends = asyncio.gather(*(one.suspend() for one in suspending), return_exceptions=True)
        self._suspends.add(suspends)
        suspends.add_done_callback(self._suspends.discard)
        await asyncio.wait(self._suspends)  # Those of an earlier call too.
        return True

    def resume(self) -> None:
        self.pauses.clear()
        self.wake()

    def drop(self, job: Job) -> None:
        """Give its pages up, and put it in line to compute what the prefix index loses of them."""
        context = np.concatenate([job.prompt, np.array(job.output.tolist(), np.int32)])
        try:
            cache = self.manager._restart(
                job.cache,
                context,
                max_new_tokens=job.tokens_left,
                max_decode_tokens=1 + self.manager.config.draft_tokens,
                max_reused_tokens=None if job.output else job.max_reused_tokens,
                **job.scope,
            )
        except RequestTooLargeError as error:  # The device has shrunk.
            self.finish(job, "error", error)
            return
        self._take_out(job)
        if job.has_run:
            job.furthest = max(job.furthest, job.cache.committed_tokens)
            self.counters.drops += 1
        if job.filling is None:
            job.cache.cancel()
        else:
            job.filling.cancel()
        job.cache, job.context, job.position, job.slabs = cache, context, 0, 0
        job.has_run, job.fill, job.filling, job.drafts = False, None, None, []
        self.enqueue(job, "suspended" if job.furthest else "waiting")

    def finish(self, job: Job, reason: FinishReason, error: KVFlowError | None = None) -> None:
        if job.finish_reason is not None:
            return
        self._take_out(job)
        job.finish_reason, job.error = reason, error
        job.output.close()
        job.samples.pop(job, None)
        self.counters.finished += 1
        if job.filling is not None:
            job.filling.cancel()
        self._release(job)
        job.wake_readers()
        self._set_status(job, "finished")
        del self.generations[job]
        self.wake()

    def launch(self, rows: list[Job]) -> None:
        self._in_flight.append(rows)
        self._busy = None

    def retire_oldest_step(self) -> None:
        del self._in_flight[0]
        self._busy = None
        if self.pauses:
            self.changed.notify()
        if self.retiring:
            for job in list(self.retiring):
                self._release(job)

    def _release(self, job: Job) -> None:
        """Give a finished request's pages back, or have it wait for its steps and its fill."""
        if self._busy is None and self._in_flight:
            self._busy = set().union(*self._in_flight)
        if job.filling is not None or (self._busy and job in self._busy):
            self.retiring[job] = None
            return
        self.retiring.pop(job, None)
        if job.returns_within is not None:
            job.cache.expect_return(job.returns_within)
        if job.finish_reason == "cancelled":
            job.cache.cancel()
        else:
            job.cache.finish(job.error)

    def why_waiting(self, job: Job) -> WaitReason | None:
        if job.status in ("prefill", "decode", "finished"):
            return None
        if self.pauses:
            return WaitReason("paused")
        if job.status == "loading":
            return WaitReason("copies")
        if job.leader is not None:
            return WaitReason("prefix", behind=job.leader.cache.request_id)
        reason, head = job.cache.why_waiting() or WaitReason("step"), self.line.head
        if reason.cause == "quota":
            return reason
        if head is not None and head is not job:
            ahead = self.line.ahead_of(job)
            return attrs.evolve(reason, cause="queue", behind=head.cache.request_id, position=ahead)
        if self._free_rows <= 0:
            return attrs.evolve(reason, cause="batch")
        short = any(pages > reason.pages_free[name] for name, pages in reason.pages_needed.items())
        if reason.cause == "copies":  # The manager has not refused it, or has not been asked yet.
            return attrs.evolve(reason, cause="memory" if short else "step")
        return reason
