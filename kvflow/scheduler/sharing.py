"""Finds the request that is about to compute another's prefix."""

from __future__ import annotations

from collections.abc import Iterable

from kvflow.scheduler.job import Job


def find_leader(
    job: Job, others: Iterable[Job], least: int, block_tokens: int
) -> tuple[Job, int] | None:
    """The one of `others` that would add most to `job`'s hit, if that is `least` tokens or more.

    With it comes the length that they share, in whole blocks: only those are published in prefill.
    """
    tokens, best, cached = job.context, None, None
    most = len(tokens) - 1
    if job.max_reused_tokens is not None:
        most = min(most, job.max_reused_tokens)
    for other in others:
        length = min(most, len(other.context))
        if length < least or not other.publish or other.context[least - 1] != tokens[least - 1]:
            continue
        if cached is None:
            cached = job.cache.probe()
        wanted = best[1] + 1 if best else cached + least
        if length < wanted or other.context[wanted - 1] != tokens[wanted - 1]:
            continue
        differs = other.context[:length] != tokens[:length]
        shared = int(differs.argmax()) if differs.any() else length
        shared -= shared % block_tokens
        if shared >= wanted and shared > other.position and other.scope == job.scope:
            best = other, shared
    return best
