"""Which pages a prefix has in vLLM's KV cache groups, and from where a request can resume."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow._native import keyed
from kvflow.integrations.vllm.messages import Integers
from kvflow.stores.store import Keys, Mask


@attrs.frozen
class Group:
    """One of vLLM's groups. With neither `reach` nor `chunk`, it needs every earlier token."""

    number: int
    block_size: int
    reach: int | None = None
    """How many tokens before a position it needs. For a recurrent state, 1."""
    chunk: int | None = None
    sparse: bool = False
    """vLLM caches only the blocks that it expects to resume from, and only those are saved."""

    @property
    def full(self) -> bool:
        return self.reach is None and self.chunk is None

    def first_blocks(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The first block that it needs in order to resume at each position."""
        if self.chunk is not None:
            return positions // self.chunk * self.chunk // self.block_size
        if self.reach is not None:
            return np.maximum(positions - self.reach, 0) // self.block_size
        return np.zeros_like(positions)


@attrs.frozen
class Prefix:
    """A row for each page, in order of their ends."""

    hashes: bytes = attrs.field(repr=False)
    groups: Integers
    depths: Integers
    keys: Keys
    """Rank 0's, which also name the pages in the scheduler."""

    def __len__(self) -> int:
        return len(self.keys)


class Prefixes:
    """Lengths are in *units*: the fewest tokens that are whole blocks of every group."""

    def __init__(self, groups: Sequence[Group], hash_tokens: int, alignment: int = 1) -> None:
        self.groups, self.hash_tokens = groups, hash_tokens
        self.unit = math.lcm(alignment, *(group.block_size for group in groups))
        self._hashes_per_unit = self.unit // hash_tokens
        pages = sorted(
            (end // hash_tokens, group.number)
            for group in groups
            for end in range(group.block_size, self.unit + 1, group.block_size)
        )
        self._depths, self._groups = np.array(pages, np.int32).T
        self.pages_per_unit = len(pages)

    def units(self, hashes: Sequence[bytes], tokens: int) -> int:
        """The whole units in so many tokens. Draft tokens have no hash, so they never count."""
        return min(len(hashes) // self._hashes_per_unit, tokens // self.unit)

    def of(self, root: bytes, hashes: Sequence[bytes], units: int) -> Prefix:
        joined = b"".join(hashes[: units * self._hashes_per_unit])
        starts = np.arange(units, dtype=np.int32) * self._hashes_per_unit
        groups, depths = np.tile(self._groups, units), (starts[:, None] + self._depths).ravel()
        return Prefix(joined, groups, depths, keyed.page_keys(root, joined, groups, depths))

    def longest(self, prefix: Prefix, have: Mask, local: int, *, full_only: bool = False) -> int:
        """The most units that these pages, and vLLM's own hit of `local`, let it resume from."""
        positions = np.arange(local + 1, len(prefix) // self.pages_per_unit + 1) * self.unit
        possible = np.ones(len(positions), np.bool_)
        for group in self.groups:
            if group.full or not full_only:
                missing = np.concatenate([[0], np.cumsum(~have[prefix.groups == group.number])])
                own = local * self.unit // group.block_size
                firsts = np.maximum(group.first_blocks(positions), own)
                possible &= missing[positions // group.block_size] == missing[firsts]
        return local + 1 + int(np.flatnonzero(possible)[-1]) if possible.any() else local

    def needed(self, prefix: Prefix, local: int, units: int) -> NDArray[np.intp]:
        """The rows that take a request from `local` units to `units`."""
        rows = []
        for group in self.groups:
            [first] = group.first_blocks(np.array([units * self.unit]))
            own, end = (count * self.unit // group.block_size for count in (local, units))
            rows.append(np.flatnonzero(prefix.groups == group.number)[max(first, own) : end])
        return np.sort(np.concatenate(rows))

    def indexes(self, prefix: Prefix, rows: NDArray[np.intp], group: Group) -> list[int]:
        """Where these rows of one group stand in its block table."""
        found: list[int] = (prefix.depths[rows] * self.hash_tokens // group.block_size - 1).tolist()
        return found
