"""Shares a step's token budget among the running requests."""

from __future__ import annotations

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.scheduler.job import Ints, Job
from kvflow.scheduler.queues import Queues


@attrs.define(eq=False)
class Plan:
    """The decoding rows come first, then the chunks of prompts."""

    rows: list[Job]
    tokens: Ints
    counts: Ints
    chunks: list[tuple[Job, int]]
    sampling: list[Job]
    drafts: list[int]
    """For each decoding row, or empty if none has any."""
    carried: Ints | None
    samples: NDArray[np.bool_]


class Planner:
    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self._speculates = bool(queues.manager.config.draft_tokens)
        self._ones, self._all = np.ones(0, np.int32), np.ones(0, np.bool_)
        self._sampled_rows: list[Job] = []
        self._sampled = self._ones

    def remember(self, rows: list[Job], sampled: Ints) -> None:
        """While the rows stay the same, one step's samples are the next one's input as they are."""
        self._sampled_rows, self._sampled = rows, sampled

    def plan(self, running: Plan | None) -> Plan | None:
        """The next step, which may be prepared while `running` has not been reported."""
        queues, carried = self._queues, None
        if running is None:
            decoding = queues.decoding.copy()
            tokens = self._sampled if decoding == self._sampled_rows else _last_tokens(decoding)
        else:
            decoding, tokens, carried = self._carry_over(running)
        if len(self._ones) != len(decoding):
            self._ones = np.ones(len(decoding), np.int32)
            self._all = self._ones.astype(np.bool_)
            self._ones.flags.writeable = self._all.flags.writeable = False
        plan = Plan(decoding, tokens, self._ones, [], decoding, [], carried, self._all)
        spare = queues.limits.tokens - len(decoding)
        if self._speculates:
            spare -= _add_drafts(plan, spare // 2 if queues.prefilling else spare)
        if queues.prefilling:
            self._add_chunks(plan, spare)
        return plan if plan.rows else None

    def _carry_over(self, running: Plan) -> tuple[list[Job], Ints, Ints]:
        """Rows whose last token is being sampled sit out."""
        index = {job: number for number, job in enumerate(running.sampling)}
        rows = [job for job in self._queues.decoding if job.tokens_left > (job in index)]
        carried = np.array([index.get(job, -1) for job in rows], np.int32)
        tokens = np.zeros(len(rows), np.int32)
        for row in np.flatnonzero(carried < 0):
            tokens[row] = rows[row].last_token
        return rows, tokens, carried

    def _add_chunks(self, plan: Plan, spare: int) -> None:
        pieces, plan.sampling = [plan.tokens], plan.rows.copy()
        samples = []
        for job in self._queues.prefilling:
            if not spare:
                break
            count = min(spare, self._queues.chunk(job))
            spare -= count
            pieces.append(job.context[job.position : job.position + count])
            plan.rows.append(job)
            plan.chunks.append((job, count))
            samples.append(job.position + count == len(job.context) and job.max_new_tokens > 0)
            if samples[-1]:
                plan.sampling.append(job)
        plan.samples = np.concatenate([plan.samples, np.array(samples, np.bool_)])
        counts = np.array([count for _, count in plan.chunks], np.int32)
        plan.tokens, plan.counts = np.concatenate(pieces), np.concatenate([plan.counts, counts])
        if plan.carried is not None:
            plan.carried = np.concatenate([plan.carried, np.full(len(counts), -1, np.int32)])


def _last_tokens(rows: list[Job]) -> Ints:
    return np.array([job.last_token for job in rows], np.int32)


def _add_drafts(plan: Plan, budget: int) -> int:
    """Returns how many it added."""
    tokens, drafts, spare = [], [], budget
    for job, token in zip(plan.rows, plan.tokens.tolist(), strict=True):
        count = min(len(job.drafts), job.tokens_left - 1, spare)
        spare -= count
        tokens += [token, *job.drafts[:count]]
        drafts.append(count)
    if spare < budget:
        plan.tokens, plan.drafts = np.array(tokens, np.int32), drafts
        plan.counts = np.array(drafts, np.int32) + 1
    return budget - spare
