"""The scheduler's half: it decides what to look up, load and save, and does no I/O."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from kvflow.integrations.vllm.jobs import Answer, Job, Plan

# A save names its whole prefix, so generated tokens go in runs, and at the request's end.
_GENERATED_TOKENS_PER_SAVE = 256


@attrs.define
class _Tally:
    """The answers to one job so far."""

    job: Job
    ranks_left: int
    blocks: int


@attrs.define
class _Tracked:
    request: Any
    lookup: _Tally | None = None
    local_blocks: int = 0
    loaded_at: int = -1  # Its count of preemptions when it last loaded.
    saved_blocks: int = 0
    computing: bool = False  # Its computed tokens are really in its blocks.
    outdated: bool = False  # It holds KV from before a clear.


class Planner:
    """`pool` is vLLM's block pool. A save holds its blocks there until every rank has answered."""

    def __init__(self, pool: Any, *, block_size: int, ranks: int, loads: bool, saves: bool) -> None:
        self._pool, self._block_size, self._ranks = pool, block_size, ranks
        self._may_load, self._may_save = loads, saves
        self._numbers = itertools.count()
        self._requests: dict[str, _Tracked] = {}
        self._lookups: dict[int, _Tally] = {}
        self._saves: dict[int, _Tally] = {}
        self._plan = Plan()

    @property
    def saving(self) -> bool:
        return bool(self._saves)

    @property
    def clearing(self) -> bool:
        """Whether the ranks have yet to be told of a clear."""
        return self._plan.clear

    def may_load(self, request: Any) -> bool:
        return self._may_load and not request.skip_reading_external_kv

    def match(self, request: Any, local_tokens: int) -> int | None:
        """The tokens that every rank has past vLLM's own hit, or None until they have all said."""
        tracked = self._requests.setdefault(request.request_id, _Tracked(request))
        tracked.computing = tracked.outdated = False
        tracked.local_blocks = local = local_tokens // self._block_size
        # Back here with no preemption, its load has failed: trying again might never end.
        if not self.may_load(request) or tracked.loaded_at == request.num_preemptions:
            return 0
        limit = min(len(request.block_hashes), (request.num_tokens - 1) // self._block_size)
        if limit <= local:
            return 0
        if tracked.lookup is None:
            job = self._job(request, limit)
            tracked.lookup = self._lookups[job.number] = _Tally(job, self._ranks, limit)
            self._plan.lookups.append(job)
        if tracked.lookup.ranks_left:
            return None
        return max(0, min(tracked.lookup.blocks, limit) - local) * self._block_size

    def allocated(self, request: Any, block_ids: Sequence[int], tokens_to_load: int) -> None:
        tracked = self._requests.setdefault(request.request_id, _Tracked(request))
        self._drop_lookup(tracked)
        if tokens_to_load:
            end = tracked.local_blocks + tokens_to_load // self._block_size
            job = self._job(request, end, block_ids[tracked.local_blocks : end])
            self._plan.loads[request.request_id] = job
            tracked.loaded_at = request.num_preemptions

    def plan(self, scheduled: dict[str, int], block_ids_of: Callable[[str], Sequence[int]]) -> Plan:
        """This step's jobs. Its saves follow its forward pass, and cover what that writes."""
        for request_id, new_tokens in scheduled.items():
            if (tracked := self._requests.get(request_id)) is None:
                continue
            request = tracked.request
            tracked.computing = True
            blocks = self._whole_blocks(request, request.num_computed_tokens + new_tokens)
            unsaved = (blocks - tracked.saved_blocks) * self._block_size
            in_prompt = request.num_computed_tokens < request.num_prompt_tokens
            if unsaved > 0 and (in_prompt or unsaved >= _GENERATED_TOKENS_PER_SAVE):
                self._save(tracked, block_ids_of(request_id)[:blocks])
        plan, self._plan = self._plan, Plan()
        return plan

    def finished(self, request: Any, block_ids: Sequence[int], *, failed: bool) -> None:
        """Called before vLLM frees the request's blocks."""
        if (tracked := self._requests.pop(request.request_id, None)) is None:
            return
        self._drop_lookup(tracked)
        settled = request.num_computed_tokens - request.num_in_flight_tokens
        blocks = self._whole_blocks(request, settled)
        if tracked.computing and not failed and blocks > tracked.saved_blocks:
            self._save(tracked, block_ids[:blocks])

    def hear(self, answers: Iterable[Answer]) -> None:
        for answer in answers:
            tally = self._lookups.get(answer.number) or self._saves.get(answer.number)
            if tally is None:
                continue
            tally.ranks_left -= 1
            tally.blocks = min(tally.blocks, answer.blocks)
            if not tally.ranks_left and answer.number in self._saves:
                self._let_go(tally.job)

    def clear(self) -> None:
        for save in self._plan.saves:
            self._let_go(save)
        self._plan = Plan(clear=True, loads=self._plan.loads)
        for tracked in self._requests.values():
            self._drop_lookup(tracked)
            tracked.outdated, tracked.saved_blocks = True, 0

    def _whole_blocks(self, request: Any, tokens: int) -> int:
        """Draft tokens have no hash, so they never count."""
        return min(len(request.block_hashes), tokens // self._block_size)

    def _job(self, request: Any, blocks: int, block_ids: Sequence[int] = ()) -> Job:
        return Job(next(self._numbers), b"".join(request.block_hashes[:blocks]), tuple(block_ids))

    def _drop_lookup(self, tracked: _Tracked) -> None:
        if tracked.lookup is not None:
            del self._lookups[tracked.lookup.job.number]
            tracked.lookup = None

    def _save(self, tracked: _Tracked, block_ids: Sequence[int]) -> None:
        tracked.saved_blocks = len(block_ids)
        # A streaming session rewrites its last tokens in place.
        if not self._may_save or tracked.outdated or tracked.request.resumable:
            return
        job = self._job(tracked.request, len(block_ids), block_ids)
        self._pool.touch([self._pool.blocks[one] for one in block_ids])
        self._saves[job.number] = _Tally(job, self._ranks, job.blocks)
        self._plan.saves.append(job)

    def _let_go(self, save: Job) -> None:
        del self._saves[save.number]
        self._pool.free_blocks([self._pool.blocks[one] for one in reversed(save.block_ids)])
