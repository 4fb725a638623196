"""The hit rate of a cache that knows the future, with one request at a time."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from kvflow.cli.replay.workload import Request

_ODD = np.uint64(0x9E3779B97F4A7C15)


def _prefix_names(request: Request) -> tuple[list[int], int]:
    """A 64-bit name for the prefix that ends with each run, and the tokens in a run."""
    runs, size = request.runs()
    mixed = (runs.astype(np.uint64) << np.uint64(32) | np.arange(len(runs), dtype=np.uint64)) + _ODD
    for _ in range(2):
        mixed *= _ODD
        mixed ^= mixed >> np.uint64(29)
    return mixed.cumsum().tolist(), size


def optimal_hit_rate(requests: Iterable[Request], cache_tokens: int) -> float:
    """Belady's rule: the tokens that are next wanted latest go first, and of those the last."""
    lengths: list[int] = []
    held: list[int] = []  # What each leaves behind: its prompt, and a reply that is sent back.
    last_user: dict[int, int] = {}
    returns = defaultdict(list)  # By request: who next wants which of its tokens.
    for now, request in enumerate(requests):
        names, size = _prefix_names(request)
        users = np.fromiter(map(last_user.get, names, itertools.repeat(-1)), np.int64, len(names))
        last_user.update(zip(names, itertools.repeat(now)))
        lengths.append(request.input_length)
        spare = len(names) * size - request.input_length
        held.append(request.input_length + spare * (spare >= size))
        edges = [0, *(np.flatnonzero(np.diff(users)) + 1).tolist(), len(names)]
        for begin, end in itertools.pairwise(edges):
            if (user := int(users[begin])) >= 0:
                tokens = min(end * size, held[user], lengths[now]) - begin * size
                returns[user].append([-now, -begin, max(0, tokens)])

    latest_first: list[list[int]] = []
    waiting: dict[int, int] = defaultdict(int)  # By request: its tokens that are cached.
    cached = reused = 0
    for now, length in enumerate(lengths):
        hit = waiting.pop(now, 0)
        reused, cached = reused + min(hit, length - 1), cached - hit
        while cached and (excess := cached + length - cache_tokens) > 0:
            run = latest_first[0]
            lost = min(run[2], excess)
            run[2] -= lost
            waiting[-run[0]] -= lost
            cached -= lost
            if not run[2]:
                heapq.heappop(latest_first)
        for run in returns.pop(now, ()):
            heapq.heappush(latest_first, run)
            waiting[-run[0]] += run[2]
            cached += run[2]
    return reused / max(1, sum(lengths))
