"""How long a layer's bytes are needed. Layers of one kind share pages and a page table."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from kvflow._native import core

Stretch = tuple[int, int, int, int]
"""Reserves made at any position from `first` to `last`: (first, last, tokens of each, end)."""


class Kind:
    """What the books and the capacity formula ask. The defaults are full attention's answers."""

    __slots__ = ()
    recurrent = False
    grows = True
    """Whether the page table has an entry for each block of the request's tokens."""
    window: int | None = None
    sinks = 0

    @property
    def name(self) -> str:
        raise NotImplementedError

    def pages_needed(self, block: int, end: int, stretches: Sequence[Stretch], encoded: int) -> int:
        """The most pages that a request holds on its way to `end` tokens.

        `encoded` is the length of its encoder's output.
        """
        return -(-end // block)

    def oldest(self, position: Any) -> Any:
        """The first position, sinks aside, that a token reads. It takes arrays too."""
        return position * 0

    def table_length(self, blocks: int, encoded_blocks: int) -> int:
        return blocks

    def native(self) -> core.LayerKind:
        """The same kind for the books, where it says where to resume and what to drop."""
        return core.FullAttention()

    def with_drafts(self, drafts: int) -> Kind:
        """The same, able to give back up to `drafts` rejected tokens."""
        return self


@attrs.frozen
class Full(Kind):
    """Every token is read until the request ends."""

    @property
    def name(self) -> str:
        return "full"


@attrs.frozen
class Window(Kind):
    """A token reads the last `window` tokens, itself included, and the first `sinks`."""

    window: int = attrs.field()
    sinks: int = 0

    @property
    def name(self) -> str:
        return f"window_{self.window}" + (f"_sinks_{self.sinks}" if self.sinks else "")

    def pages_needed(self, block: int, end: int, stretches: Sequence[Stretch], encoded: int) -> int:
        return max(self._peak(block, *stretch) for stretch in stretches)

    def native(self) -> core.LayerKind:
        return core.SlidingWindow(self.window, self.sinks)

    def _peak(self, block: int, first: int, last: int, reach: int, end: int) -> int:
        def held(position: int) -> int:
            sinks = -(-min(position, self.sinks) // block)
            stale = max(0, self.oldest(position) // block - sinks)
            return -(-min(position + reach, end) // block) - stale

        # The count falls only when a block goes stale, and stops rising once `end` is in reach. So
        # it peaks just before such a fall, on either side of that point, or at an end of the range.
        turn = max(first, min(last, end - reach))
        positions = (first, last, *self._before_falls(turn, block))
        return max(held(position) for position in positions if first <= position <= last)

    def oldest(self, position: Any) -> Any:
        return position + 1 - self.window

    def _before_falls(self, turn: int, block: int) -> Iterable[int]:
        before = turn - (turn + 2 - self.window) % block
        return before, before + block


@attrs.frozen
class Chunks(Window):
    """A token reads back to the last multiple of `window`."""

    @property
    def name(self) -> str:
        return f"chunk_{self.window}"

    def native(self) -> core.LayerKind:
        return core.ChunkedAttention(self.window)

    def oldest(self, position: Any) -> Any:
        return position - position % self.window

    def _before_falls(self, turn: int, block: int) -> Iterable[int]:
        period = math.lcm(self.window, block)  # After it, chunks meet blocks in the same way.
        before = self.oldest(turn + 1) - 1
        return range(before + self.window, before - period, -self.window)


@attrs.frozen
class State(Kind):
    """One page that each token rewrites, and one more for each draft that may be rejected."""

    drafts: int = 0
    recurrent = True
    grows = False

    @property
    def name(self) -> str:
        return "state"

    def pages_needed(self, block: int, end: int, stretches: Sequence[Stretch], encoded: int) -> int:
        return 1 + self.drafts

    def table_length(self, blocks: int, encoded_blocks: int) -> int:
        return 1 + self.drafts

    def native(self) -> core.LayerKind:
        return core.RecurrentState(self.drafts)

    def with_drafts(self, drafts: int) -> Kind:
        return State(drafts)


@attrs.frozen
class Encoded(Kind):
    """An encoder's output: written once, and read whole by every token."""

    grows = False

    @property
    def name(self) -> str:
        return "cross"

    def pages_needed(self, block: int, end: int, stretches: Sequence[Stretch], encoded: int) -> int:
        return -(-encoded // block)

    def table_length(self, blocks: int, encoded_blocks: int) -> int:
        return encoded_blocks

    def native(self) -> core.LayerKind:
        return core.CrossAttention()
