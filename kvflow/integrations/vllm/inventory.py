"""Follows what one rank's disk holds, so that the scheduler can know a miss without asking."""

from __future__ import annotations

from collections import deque

import numpy as np

from kvflow.stores.store import Keys, Store

_CHECKS_PER_LOSS = 64  # So at most about one key in this many is one that has gone.
_KEYS_PER_BATCH = 1024


class Inventory:
    """A disk counts what it loses, but does not name it. So each loss has a few keys checked."""

    def __init__(self, disk: Store) -> None:
        self._disk = disk
        self._batches: deque[Keys] = deque()
        self._losses = 0

    def clear(self) -> None:
        self._batches.clear()

    def add(self, keys: Keys) -> None:
        self._batches += (
            keys[n : n + _KEYS_PER_BATCH] for n in range(0, len(keys), _KEYS_PER_BATCH)
        )

    async def take_gone(self) -> Keys:
        usage = self._disk.usage()
        before, self._losses = self._losses, usage.evictions + usage.errors
        checks, gone = (self._losses - before) * _CHECKS_PER_LOSS, [np.empty((0, 32), np.uint8)]
        for _ in range(len(self._batches)):
            if checks <= 0:
                break
            keys = self._batches.popleft()
            held = await self._disk.contains(keys)  # A disk answers without yielding.
            self.add(keys[held])
            gone.append(keys[~held])
            checks -= len(keys)
        return np.concatenate(gone)
