"""Shares a step's token budget among the running requests."""

from __future__ import annotations

import functools

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.runtime.columns import new_places
from kvflow.scheduler.delivery import Delivery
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
    def __init__(self, queues: Queues, delivery: Delivery) -> None:
        self._queues, self._delivery = queues, delivery
        self._speculates = bool(queues.manager.config.draft_tokens)
        self._sampled_rows: list[Job] = []
        self._sampled = np.zeros(0, np.int32)

    def remember(self, rows: list[Job], sampled: Ints) -> None:
        """For the rows that keep their places, one step's samples are the next one's input."""
        self._sampled_rows, self._sampled = rows, sampled

    def plan(self, running: Plan | None) -> Plan | None:
        """The next step, which may be prepared while `running` has not been reported."""
        queues, carried = self._queues, None
        if running is None:
            decoding = queues.decoding.copy()
            tokens = self._last_tokens(decoding)
        else:
            decoding, tokens, carried = self._carry_over(running)
        ones, every = _ones(len(decoding))
        plan = Plan(decoding, tokens, ones, [], decoding, [], carried, every)
        spare = queues.limits.tokens - len(decoding)
        if self._speculates:
            spare -= _add_drafts(plan, spare // 2 if queues.prefilling else spare)
        if queues.prefilling:
            self._add_chunks(plan, spare)
        return plan if plan.rows else None

    def _carry_over(self, running: Plan) -> tuple[list[Job], Ints, Ints]:
        """Rows whose last token is being sampled sit out."""
        sampling = running.sampling
        ending = self._delivery.one_token_short(sampling)
        ending += [job for job, _ in running.chunks if not job.max_new_tokens]
        rows = self._queues.decoding_without(ending)
        tokens, carried = np.zeros(len(rows), np.int32), np.arange(len(rows), dtype=np.int32)
        if places := new_places(sampling, rows):
            moved = {sampling[place]: place for place in new_places(rows, sampling)}
            for place in places:
                carried[place] = source = moved.get(rows[place], -1)
                if source < 0:
                    tokens[place] = rows[place].last_token
        return rows, tokens, carried

    def _last_tokens(self, rows: list[Job]) -> Ints:
        tokens, places = self._sampled, new_places(self._sampled_rows, rows)
        if not places and len(tokens) == len(rows):
            return tokens
        kept, tokens = tokens[: len(rows)], np.empty(len(rows), np.int32)
        tokens[: len(kept)] = kept
        for place in places:
            tokens[place] = rows[place].last_token
        return tokens

    def _add_chunks(self, plan: Plan, spare: int) -> None:
        pieces, plan.sampling, first = [plan.tokens], plan.rows.copy(), len(plan.rows)
        for job in self._queues.prefilling:
            if not spare:
                break
            count = min(spare, self._queues.chunk(job))
            spare -= count
            pieces.append(job.context[job.position : job.position + count])
            plan.rows.append(job)
            plan.chunks.append((job, count))
        ones, every = _ones(len(plan.rows))
        counts, samples = ones.copy(), every.copy()
        if plan.drafts:
            counts[:first] = plan.counts
        for row, (job, count) in enumerate(plan.chunks, first):
            counts[row] = count
            if job.position + count == len(job.context) and job.max_new_tokens:
                plan.sampling.append(job)
            else:
                samples[row] = False
        plan.tokens, plan.counts, plan.samples = np.concatenate(pieces), counts, samples
        if plan.carried is not None:
            plan.carried = np.concatenate([plan.carried, np.full(len(plan.chunks), -1, np.int32)])


@functools.lru_cache(maxsize=64)
def _ones(rows: int) -> tuple[Ints, NDArray[np.bool_]]:
    """The counts and the samples of so many decoding rows."""
    counts, samples = np.ones(rows, np.int32), np.ones(rows, np.bool_)
    counts.flags.writeable = samples.flags.writeable = False
    return counts, samples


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
