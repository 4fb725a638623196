"""vLLM's `cpu.retain` and `cpu.release` hints. Leased pages leave the host tier last."""

from __future__ import annotations

import math

import numpy as np

from kvflow._native import keyed
from kvflow.stores.store import Keys

MAX_LEASES = 1 << 16
MAX_LEASED_PAGES = 1 << 22  # A page counts once for each lease.


class Leases:
    def __init__(self, host: keyed.KeyedPool) -> None:
        self._host = host
        self._leases: dict[str, tuple[Keys, float]] = {}
        self._pages = 0
        self._next_expiry = math.inf

    def grant(self, name: str, keys: Keys, until: float) -> None:
        """Renewing a lease adds to its pages, and never shortens it."""
        earlier, expiry = self._leases.get(name, (keys[:0], until))
        both = np.unique(np.concatenate([earlier, keys]).view("V32")).view(np.uint8).reshape(-1, 32)
        keys = both[self._host.find(both) != keyed.ABSENT]
        too_many = name not in self._leases and len(self._leases) >= MAX_LEASES
        if too_many or not len(keys) or self._pages - len(earlier) + len(keys) > MAX_LEASED_PAGES:
            return
        self.release(name)
        self._host.keep(keys, 1)
        self._leases[name] = keys, max(expiry, until)
        self._pages += len(keys)
        self._next_expiry = min(self._next_expiry, until)

    def release(self, name: str) -> None:
        if lease := self._leases.pop(name, None):
            self._host.keep(lease[0], -1)
            self._pages -= len(lease[0])

    def expire(self, now: float) -> None:
        if now >= self._next_expiry:
            for name in [name for name, (_, expiry) in self._leases.items() if expiry <= now]:
                self.release(name)
            soonest = min((expiry for _, expiry in self._leases.values()), default=math.inf)
            self._next_expiry = max(soonest, now + 1)  # This looks at every lease.

    def clear(self) -> None:
        for name in list(self._leases):
            self.release(name)
