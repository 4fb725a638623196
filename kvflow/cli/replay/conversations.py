"""Reads agent conversations, and plays them as a number of users would."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from kvflow.cli.replay.prompts import MAX_TOKENS_PER_ID, Runs, TraceRequest, length_of, listed_ids
from kvflow.cli.replay.trace_rows import squeezed
from kvflow.cli.replay.trace_values import number
from kvflow.textfile import quoted

LONGEST_GAP = 300.0
"""In seconds. A user who is away for longer would leave the replay with fewer users than asked."""

_USUAL_TOKENS_PER_ID = 64
_MAX_NESTING = 32


def _fields(pairs: object) -> dict[str, Any]:
    if not isinstance(pairs, tuple):
        raise ValueError(f"each of requests must be an object, not {quoted(pairs)}")
    fields: dict[str, Any] = {}
    for name, value in pairs:
        first = fields.setdefault(squeezed(name), value)
        if first is not value and first != value:
            raise ValueError(f"{quoted(name)} is given twice, with different values; keep one")
    return fields


def _required(fields: dict[str, Any], name: str, other_name: str) -> Any:
    if (value := fields.get(name, fields.get(other_name))) is None:
        raise ValueError(f"{name!r} is missing from one of requests")
    return value


def _calls(listed: object, start: float, depth: int) -> Iterator[tuple[float, dict[str, Any]]]:
    """Each call to the model and its time, those of sub-agents too."""
    if not isinstance(listed, list):
        raise ValueError(f"requests must be a list, not {quoted(listed)}")
    if depth > _MAX_NESTING:
        raise ValueError(f"sub-agents are nested more than {_MAX_NESTING} deep")
    entries = list(map(_fields, listed))
    times = [number(_required(one, "t", "timestamp"), "t", "", whole=False) for one in entries]
    # Some files count a sub-agent's time from its own start, and some from the conversation's.
    origin = start if min(times, default=start) < start else 0.0
    for time, entry in zip(times, entries, strict=True):
        if "requests" in entry or entry.get("type") == "subagent":
            yield from _calls(entry.get("requests") or [], origin + time, depth + 1)
        else:
            yield origin + time, entry


def read_conversation(pairs: object, runs: Runs) -> list[TraceRequest]:
    """Its requests in order of time, from 0. A bad value raises ValueError."""
    fields = _fields(pairs)
    size = length_of(fields.get("blocksize", _USUAL_TOKENS_PER_ID), "block_size", "", 1)
    if size > MAX_TOKENS_PER_ID:
        raise ValueError(f"block_size must be at most {MAX_TOKENS_PER_ID:,}, not {size:,}")
    shared = str(fields.get("hashidscope")).strip().lower() == "global"
    local: dict[object, int] | None = None if shared else {}
    calls = sorted(_calls(fields["requests"], 0.0, 0), key=lambda call: call[0])
    requests = []
    for time, call in calls:
        length = length_of(_required(call, "in", "inputlength"), "in", "", 0)
        output = length_of(_required(call, "out", "outputlength"), "out", "", 0)
        ids = runs.of(listed_ids(call.get("hashids")), -(-length // size), local)
        if length:
            requests.append(TraceRequest(time - calls[0][0], length, output, ids, size))
    return requests


def interleave(conversations: Iterable[list[TraceRequest]], users: int) -> Iterator[TraceRequest]:
    """Each user starts the next conversation when its last one ends. Only theirs are in memory."""
    remaining, order = filter(None, conversations), itertools.count()
    due: list[tuple[float, int, list[TraceRequest], int]] = []
    for conversation in itertools.islice(remaining, users):
        due.append((0.0, next(order), conversation, 0))
    while due:
        now, _, conversation, turn = heapq.heappop(due)
        yield attrs.evolve(conversation[turn], arrival=now)
        if turn + 1 < len(conversation):
            gap = min(conversation[turn + 1].arrival - conversation[turn].arrival, LONGEST_GAP)
            heapq.heappush(due, (now + gap, next(order), conversation, turn + 1))
        elif following := next(remaining, None):
            heapq.heappush(due, (now, next(order), following, 0))
