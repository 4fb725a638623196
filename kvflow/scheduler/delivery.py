"""Hands sampled tokens to their requests, and finishes those that are done."""

from __future__ import annotations

from collections import defaultdict, deque
from itertools import compress, count

from kvflow.runtime.columns import new_places, resize
from kvflow.scheduler.job import Job, Readers, wake
from kvflow.scheduler.queues import Queues

_HORIZON = 1024  # The steps after which it starts afresh, and so forgets the rows that have left.


class Delivery:
    """It runs Python only for the rows that are new in their place, that end, or that are read."""

    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._rows: list[Job | None] = []
        self._outputs: list[list[int]] = []
        self._readers: list[Readers] = []
        # These two only tell where to look, so they may keep what rows that have left put there.
        self._stop_tokens: set[int] = set()
        self._ending: defaultdict[int, set[int]] = defaultdict(set)  # Places, by step.
        self._step = 0
        self._finished = self._queues.counters.finished

    def _place(self, rows: list[Job]) -> None:
        if self._finished != self._queues.counters.finished or self._step == _HORIZON:
            self._start_afresh()  # Any of the rows may have been cancelled.
        places = new_places(self._rows, rows)
        if len(rows) != len(self._rows):
            resize(len(rows), self._rows, self._outputs, self._readers)
        for place in places:
            job = self._rows[place] = rows[place]
            self._outputs[place] = job.output if job.finish_reason is None else []
            self._readers[place] = job.readers
            self._stop_tokens |= job.stop_tokens
            self._ending[self._step + job.tokens_left].add(place)

    def last_sampled(self, rows: list[Job]) -> list[Job]:
        """Those of the rows to be delivered to next that will then have reached their length."""
        self._place(rows)
        due = [rows[at] for at in sorted(self._ending.get(self._step + 1, ())) if at < len(rows)]
        return [job for job in due if job.tokens_left == 1 and job.finish_reason is None]

    def deliver(self, rows: list[Job], tokens: list[int]) -> None:
        self._place(rows)
        self._step += 1
        deque(map(list.append, self._outputs, tokens), maxlen=0)
        if any(self._readers):
            deque(map(wake, filter(None, self._readers)), maxlen=0)
        ending = self._ending.pop(self._step, None)
        if self._stop_tokens and not self._stop_tokens.isdisjoint(tokens):
            stopping = compress(count(), map(self._stop_tokens.__contains__, tokens))
            ending = {*stopping, *(ending or ())}
        for place in sorted(ending) if ending else ():
            if place < len(rows) and self._finish_if_done(rows[place]):
                self._rows[place] = None  # The step after this may have it too.
                self._finished += 1

    def deliver_drafts(self, rows: list[Job], accepted: list[int]) -> None:
        """They stop short of a request's length, since a sampled token follows them."""
        for job, taken in zip(rows, accepted, strict=True):
            for token in job.drafts[:taken]:
                if job.finish_reason is None:
                    job.output.append(token)
                    self._finish_if_done(job)
        self._start_afresh()

    def _finish_if_done(self, job: Job) -> bool:
        if job.finish_reason is not None:
            return False
        if job.output[-1] in job.stop_tokens:
            self._queues.finish(job, "stop")
        elif not job.tokens_left:
            self._queues.finish(job, "length")
        return job.finish_reason is not None
