"""Hands sampled tokens to their requests, and finishes those that are done."""

from __future__ import annotations

from kvflow._native.core import Output, append_each, one_short
from kvflow.cache import Tokens
from kvflow.runtime.columns import new_places, resize
from kvflow.scheduler.job import Job
from kvflow.scheduler.queues import Queues


class Delivery:
    """It runs Python only for the rows that are new in their place, that end, or that are read."""

    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self._rows: list[Job] = []
        self._outputs: list[Output] = []

    def _outputs_of(self, rows: list[Job]) -> list[Output]:
        outputs = self._outputs
        if len(rows) != len(outputs):
            resize(len(rows), outputs)
        for place in new_places(self._rows, rows):
            outputs[place] = rows[place].output
        self._rows = rows
        return outputs

    def one_token_short(self, rows: list[Job]) -> list[Job]:
        return [rows[place] for place in one_short(self._outputs_of(rows))]

    def deliver(self, rows: list[Job], tokens: Tokens) -> None:
        awaited, complete = append_each(self._outputs_of(rows), tokens)
        for place in awaited:
            rows[place].wake_readers()
        for place in complete:
            self._queues.finish(job := rows[place], "stop" if job.output.stopped else "length")

    def deliver_drafts(self, rows: list[Job], accepted: list[int]) -> None:
        """They stop short of a request's length, since a sampled token follows them."""
        for turn in range(max(accepted, default=0)):
            taking = [job for job, count in zip(rows, accepted, strict=True) if count > turn]
            self.deliver(taking, [job.drafts[turn] for job in taking])
