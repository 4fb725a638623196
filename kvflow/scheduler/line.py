"""The requests that wait, most important first."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

from kvflow.scheduler.job import Job


class Line:
    """A heap whose entries are removed lazily, so that no call but `ahead_of` walks it."""

    def __init__(self) -> None:
        self._jobs: dict[tuple[int, int], Job] = {}
        self._ranks: list[tuple[int, int]] = []

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs.values())

    def add(self, job: Job) -> None:
        self._jobs[job.rank] = job
        heapq.heappush(self._ranks, job.rank)

    def discard(self, job: Job) -> None:
        self._jobs.pop(job.rank, None)
        if len(self._ranks) > 2 * len(self._jobs):
            self._ranks = sorted(self._jobs)

    @property
    def head(self) -> Job | None:
        ranks = self._ranks
        while ranks and ranks[0] not in self._jobs:
            heapq.heappop(ranks)
        return self._jobs[ranks[0]] if ranks else None

    def near_the_head(self, count: int) -> list[Job]:
        """Up to `count` from the top of the heap, which is roughly the front of the line."""
        return [self._jobs[rank] for rank in self._ranks[:count] if rank in self._jobs]

    def ahead_of(self, job: Job) -> int:
        return sum(rank < job.rank for rank in self._jobs)
