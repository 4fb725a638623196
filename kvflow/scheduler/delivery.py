"""Hands sampled tokens to their requests, and finishes those that are done."""

from __future__ import annotations

from collections import deque
from operator import attrgetter

from kvflow.scheduler.job import Job
from kvflow.scheduler.queues import Queues

_has_reader = attrgetter("reader")


class Delivery:
    """Most steps have the rows of the last one and finish none. Those run no Python per row."""

    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self._rows: list[Job] = []
        self._finished = 0
        self._outputs: list[list[int]] = []
        self._stop_tokens: set[int] = set()
        self._safe_steps = 0  # Before any of the rows reaches its length.

    def deliver(self, rows: list[Job], tokens: list[int]) -> None:
        counters = self._queues.counters
        same = rows == self._rows and counters.finished == self._finished
        if same and self._safe_steps and self._stop_tokens.isdisjoint(tokens):
            self._safe_steps -= 1
            deque(map(list.append, self._outputs, tokens), maxlen=0)
            for job in filter(_has_reader, rows):
                job.wake_reader()
            return
        self._rows, self._finished, self._safe_steps = rows, counters.finished, 0
        if self._deliver_each(rows, tokens) and same and rows:
            self._outputs = [job.output for job in rows]
            self._stop_tokens = set().union(*[job.stop_tokens for job in rows])
            self._safe_steps = min([job.tokens_left for job in rows]) - 1

    def deliver_drafts(self, rows: list[Job], accepted: list[int]) -> None:
        """They stop short of a request's length, since a sampled token follows them."""
        self._rows = []
        for job, count in zip(rows, accepted, strict=True):
            if count:
                self._deliver_each([job] * count, job.drafts[:count])

    def _deliver_each(self, rows: list[Job], tokens: list[int]) -> bool:
        """Returns whether all of them go on."""
        going_on = 0
        for job, token in zip(rows, tokens, strict=True):
            if job.finish_reason is not None:
                continue
            job.output.append(token)
            if token in job.stop_tokens:
                self._queues.finish(job, "stop")
            elif len(job.output) == job.max_new_tokens:
                self._queues.finish(job, "length")
            else:
                going_on += 1
                if job.reader is not None:
                    job.wake_reader()
        return going_on == len(rows)
