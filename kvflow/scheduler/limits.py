"""What a scheduler may put in a step, and what it has counted."""

from __future__ import annotations

import attrs


@attrs.frozen
class Limits:
    rows: int
    tokens: int
    min_shared_tokens: int


@attrs.define
class Counters:
    submitted: int = 0
    finished: int = 0
    steps: int = 0
    rows: int = 0
    tokens: int = 0
    suspensions: int = 0
    drops: int = 0
    recomputed_tokens: int = 0
