"""A queue in the order of its members' ranks."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import Generic, TypeVar

Member = TypeVar("Member")
Rank = tuple[float, ...]


class Line(Generic[Member]):
    """The lowest rank is first, and no two are equal. No call but iteration walks it."""

    def __init__(self) -> None:
        self.ranks: dict[Member, Rank] = {}
        self._members: dict[Rank, Member] = {}
        self._sorted: list[Rank] = []
        self._start = 0  # Those before it have left, and are cut off many at a time.

    def __len__(self) -> int:
        return len(self.ranks)

    def __iter__(self) -> Iterator[Member]:
        return iter(self.ranks)

    def add(self, member: Member, rank: Rank) -> None:
        self.ranks[member], self._members[rank] = rank, member
        bisect.insort(self._sorted, rank, self._start)

    def discard(self, member: Member) -> None:
        if (rank := self.ranks.pop(member, None)) is None:
            return
        del self._members[rank]
        if rank != self._sorted[self._start]:
            del self._sorted[bisect.bisect_left(self._sorted, rank, self._start)]
            return
        self._start += 1
        if self._start > len(self.ranks):
            del self._sorted[: self._start]
            self._start = 0

    @property
    def head(self) -> Member | None:
        return self._members[self._sorted[self._start]] if self.ranks else None

    def first(self, count: int) -> list[Member]:
        return [self._members[rank] for rank in self._sorted[self._start : self._start + count]]

    def ahead_of(self, member: Member) -> int:
        """One that is not in line has all the others ahead of it."""
        if member not in self.ranks:
            return len(self)
        return bisect.bisect_left(self._sorted, self.ranks[member], self._start) - self._start
