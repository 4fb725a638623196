"""Which `clear` the cache's pages come after, agreed with every process that shares a store.

Memory holds only the current generation: a new one empties it. In the stores each generation has
keys of its own, so older pages are out of reach whether or not anyone managed to delete them. Every
store records the highest generation that it has been told, and the highest of all is in force.
"""

from __future__ import annotations

import asyncio
import hashlib
import secrets
import time
from collections.abc import Callable

import numpy as np

from kvflow.errors import StoreError
from kvflow.log import log
from kvflow.runtime.ranked_shard import RankedStores
from kvflow.runtime.tasks import Tasks, detach
from kvflow.stores.backoff import pauses
from kvflow.stores.chain import StoreChain
from kvflow.stores.store import Keys


def generation_after(generation: int) -> int:
    """The time in microseconds, which keeps a number from being used twice.

    Past one from a faster clock, it is a random step instead. With a fixed step two processes
    would pick the same number, and one would not see the other's clear.
    """
    now = time.time_ns() // 1000
    return now if now > generation else generation + 1 + secrets.randbelow(2**16)


class Generations:
    def __init__(self, stores: StoreChain | RankedStores, tasks: Tasks) -> None:
        self._stores, self._tasks = stores, tasks
        self.current = 0
        self.changes = 0
        """How often all pages so far have been put out of reach."""
        self.own_changes = 0
        """Those of them that this manager was told to make."""
        self.known = True
        """False while a store has not answered, and so may know better."""
        self.recorded = True
        """False from a clear of this manager's until every store has it."""
        self.on_change: list[Callable[[], None]] = []
        """Each part that must forget what it knows of older pages."""
        self._mask = np.zeros(32, np.uint8)
        self._insisting = False

    def keys(self, keys: Keys) -> Keys:
        """The names that these pages have in the stores now."""
        return keys ^ self._mask if self.current else keys

    def start(self, generation: int, answered: bool) -> None:
        self.known = answered
        if generation:
            self._adopt(generation)

    def revise(self) -> None:
        """A new revision has keys of its own, so only memory is emptied."""
        self.own_changes += 1
        self.known = False  # It has a namespace of its own too.
        self._forget()

    def _forget(self) -> None:
        self.changes += 1
        for listener in self.on_change:
            listener()

    def advance(self) -> None:
        """Begin a new generation."""
        self.own_changes += 1
        self.recorded = not self._stores.traits
        self._adopt(generation_after(self.current))

    async def agree(self) -> None:
        """Tell the stores this generation, and learn of any later one."""
        while True:
            told, recorded = self.current, self.recorded
            highest, answered = await self._stores.agree(told)
            if highest <= self.current:
                self.known = answered
                self.recorded |= answered and told == self.current
                return
            log.info("another process has cleared the cache")
            # One with a faster clock may have cleared first, which must not hide our own clear.
            self._adopt(highest if recorded and self.recorded else generation_after(highest))

    async def clear_stores(self) -> None:
        """After `advance`: record the new generation, and free the room that older ones take."""
        await self.agree()
        self.insist()
        await self._stores.clear()
        # Later clears may overtake every answer, and keep `recorded` False. Two answers still do
        # for this one: the first tells of any higher generation, and the second is to one past it.
        for _ in range(2):
            if not self.recorded:
                await self.agree()
            if not (self.recorded or self.known):
                raise StoreError(
                    "a store did not answer, so other processes do not know of this clear yet. It "
                    "holds here, and reaches them once the store is back; clear again to wait for "
                    "that"
                )

    def insist(self) -> None:
        """Go on telling the stores that were down, in the background."""
        if not self.recorded and not self._insisting:
            self._insisting = True
            self._tasks.run(self._insist())

    async def _insist(self) -> None:
        await detach()
        for pause in pauses():
            await asyncio.sleep(pause)
            await self.agree()
            if self.recorded:
                break
        self._insisting = False

    def _adopt(self, generation: int) -> None:
        self.current = generation
        digest = hashlib.sha256(b"generation" + generation.to_bytes(8, "little")).digest()
        self._mask = np.frombuffer(digest, np.uint8)
        self._forget()
