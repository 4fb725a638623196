"""Finds the small requests that can start ahead of a large one without delaying it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from kvflow.manager import KVCacheManager
from kvflow.scheduler.job import Job

CANDIDATES = 32


class Gap:
    """The room that the head of the line cannot use, in slabs, in steps and in the tokens of those.

    The head starts once the requests that were running before have freed what it is `short` of.
    Whichever of them end first, they free at least `spare` more than that, and they cannot do so
    in fewer than `steps`.
    """

    def __init__(
        self, manager: KVCacheManager, head: Job, residents: Sequence[Job], step_tokens: int
    ) -> None:
        self._manager, self._head = manager, head
        passed = [job for job in residents if job.passed == head.rank]
        earlier = [job for job in residents if job.passed != head.rank]
        short = manager._admission.shortfall(head.cache._request) - sum(map(self.slabs, passed))
        self._free = manager._room.free_slabs()
        self._spare = self._steps = self._tokens = 0
        if short <= 0 or sum(map(self.slabs, earlier)) < short:
            return
        earlier.sort(key=self._fewest_steps)
        freed = itertools.accumulate(map(self.slabs, earlier))
        last = next(job for job, slabs in zip(earlier, freed, strict=True) if slabs >= short)
        self._steps = self._fewest_steps(last)
        lasting = [job for job in passed if self._most_steps(job) > self._steps]
        surplus = _least_surplus(list(map(self.slabs, earlier)), short)
        self._spare = surplus - sum(map(self.slabs, lasting))
        # Drafts, and the rows of those that pass, may take half of what a step has for prompts.
        per_step = min(manager.config.max_chunk_tokens, (step_tokens - len(residents)) // 2)
        prompts = [job for job in residents if job.status != "decode"]
        ahead = sum(len(job.context) - job.cache.committed_tokens for job in prompts)
        self._tokens = (self._steps - 1) * per_step - ahead

    @property
    def is_open(self) -> bool:
        return self._free > 0 and (self._spare > 0 or self._steps > 1)

    def slabs(self, job: Job) -> int:
        if not job.slabs:
            job.slabs = self._manager._room.capacity.slabs_for(job.cache._request.promise())
        return job.slabs

    def _fewest_steps(self, job: Job) -> int:
        if job.output.can_stop:
            return 1
        return job.tokens_left // (1 + self._manager.config.draft_tokens)

    def _most_steps(self, job: Job) -> int:
        """Its prompt fits in one step, but for a stop to take a snapshot."""
        return job.tokens_left + (0 if job.status == "decode" else 2)

    def admit(self, job: Job, spare_tokens: int) -> bool:
        """Start to resume it, if it may pass. The next step has `spare_tokens` left."""
        slabs, tenants = self.slabs(job), self._manager._admission.tenants
        tokens, at_once = len(job.context), min(spare_tokens, self._manager.config.max_chunk_tokens)
        brief = not job.has_run and tokens <= at_once and self._most_steps(job) <= self._steps
        if slabs > self._free or not (brief or slabs <= self._spare):
            return False
        if tokens > at_once:  # Prompts are computed in order of admission: it must be done in time.
            tokens -= job.cache.committed_tokens if job.has_run else job.cache.probe()
            if tokens > max(at_once, self._tokens):
                return False
        tenant = tenants.all[job.cache._request.tenant]
        if tenant.running_quota is not None and tenant.number == self._head.cache._request.tenant:
            return False
        tenants.out_of_turn = True
        try:
            if not job.cache.try_resume():
                return False
        finally:
            tenants.out_of_turn = False
        job.passed = self._head.rank
        self._free -= slabs
        self._tokens -= tokens
        self._spare -= 0 if brief else slabs
        return True


def _least_surplus(sizes: list[int], wanted: int) -> int:
    """The least by which a sum of some of `sizes` that reaches `wanted` exceeds it."""
    mask = (1 << (wanted + max(sizes))) - 1
    sums = 1  # Bit n is set if some add up to n.
    for size in sizes:
        sums |= (sums << size) & mask
    enough = sums >> wanted
    return (enough & -enough).bit_length() - 1
