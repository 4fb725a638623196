"""What the scheduler's half asks of every rank, and what each rank answers."""

from __future__ import annotations

import attrs

HASH_BYTES = 32


@attrs.frozen
class Job:
    """Work on one prefix. Every rank answers it once, with the prefix's blocks that it has."""

    number: int
    hashes: bytes = attrs.field(repr=False)
    """vLLM's SHA-256 hash of each block from the first, joined."""
    block_ids: tuple[int, ...] = ()
    """Where the last blocks of the prefix lie in vLLM's memory."""

    @property
    def blocks(self) -> int:
        return len(self.hashes) // HASH_BYTES


@attrs.define
class Plan:
    """One step's jobs. A clear comes before them all."""

    clear: bool = False
    lookups: list[Job] = attrs.Factory(list)
    loads: dict[str, Job] = attrs.Factory(dict)
    """By request id."""
    saves: list[Job] = attrs.Factory(list)


@attrs.frozen
class Answer:
    number: int
    blocks: int
