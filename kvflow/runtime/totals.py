"""What the requests of one manager add up to."""

from __future__ import annotations

from collections import defaultdict

import attrs

from kvflow.lifecycle import MOVES, State
from kvflow.runtime.request import FILL, HAND_OFF, MATCH, Request

_OWN_PROMPTS = (MATCH, FILL, HAND_OFF)  # A fork's or a restart's has been counted already.


@attrs.define
class TenantTotals:
    requests: int = 0
    prompt_tokens: int = 0
    reused: int = 0
    _reported: int = 0

    def reused_tokens(self) -> int:
        self._reported = max(self._reported, self.reused)
        return self._reported


class Totals:
    def __init__(self, tiers: int) -> None:
        self.created = self.requests = self.prompt_tokens = self.waits = 0
        self.wait_seconds = 0.0
        self.moves = [0] * len(MOVES)
        self.tenants: dict[int, TenantTotals] = defaultdict(TenantTotals)
        self._reused = [0] * tiers
        self._reported = [0] * tiers

    def transitions(self) -> dict[tuple[State, str, State], int]:
        return {move: count for move, count in zip(MOVES, self.moves, strict=True) if count}

    def count_admission(self, request: Request) -> None:
        if request.origin in _OWN_PROMPTS:
            tokens = request.sequence.prompt_length
            self.requests += 1
            self.prompt_tokens += tokens
            if request.tenant:
                self.tenants[request.tenant].requests += 1
                self.tenants[request.tenant].prompt_tokens += tokens

    def count_hit(self, request: Request, sign: int = 1) -> None:
        if request.origin is MATCH and any(request.reused):
            for tier, tokens in enumerate(request.reused):
                self._reused[tier] += sign * tokens
            if request.tenant:
                self.tenants[request.tenant].reused += sign * sum(request.reused)

    def reused_tokens(self) -> list[int]:
        """By tier. Tokens that `limit_reuse` takes back after a report come off later hits."""
        self._reported = list(map(max, self._reported, self._reused))
        return self._reported
