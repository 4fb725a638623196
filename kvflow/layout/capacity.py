"""The one formula for the pages that a request needs, and every figure that follows from it."""

from __future__ import annotations

import bisect
from collections.abc import Callable

from kvflow.config import Config
from kvflow.layout.groups import Geometry, Group, Layout
from kvflow.model import MAX_TOKENS


class Capacity:
    """What fits on a device of this geometry, with nothing shared."""

    def __init__(self, config: Config, layout: Layout, geometry: Geometry) -> None:
        self.geometry = geometry
        self._groups = layout.groups
        self._block = config.tokens_per_block
        self._extra = config.extra_tokens
        self.overrun = config.draft_tokens + config.extra_tokens
        self.decode_step = 1 + config.draft_tokens
        self.chunk = max(config.max_chunk_tokens, self.decode_step)
        models = (config.model, config.draft_model)
        self.model_limit = min(model.max_length or MAX_TOKENS for model in models if model)
        self.max_sequence_length = self.longest_sequence(1)

    def pages_needed(
        self, length: int, *, prompt_length: int = 0, committed: int = 0, step: int | None = None
    ) -> list[int]:
        """By group, the most pages that a request holds on its way from `committed` to `length`.

        It reserves up to a chunk at a time in its prompt, and up to `step` tokens after it.
        """
        end = length + self.overrun
        step = self.chunk if step is None else max(self.decode_step, min(step, self.chunk))
        needed = []
        for group in self._groups:
            if group.window is None:
                needed.append(1 if group.recurrent else -(-end // self._block))
                continue
            peak = self._peak(group, max(committed, prompt_length), length, step, end)
            if committed < prompt_length:
                prefill_end = min(end, prompt_length + step + self._extra)
                peak = max(
                    peak, self._peak(group, committed, prompt_length - 1, self.chunk, prefill_end)
                )
            needed.append(peak)
        return needed

    def _peak(self, group: Group, first: int, last: int, step: int, end: int) -> int:
        """The most window pages held by a reserve of `step` at any position from first to last."""
        assert group.window is not None
        block, reach = self._block, step + self._extra

        def held(position: int) -> int:
            sinks = -(-min(position, group.sinks) // block)
            stale = max(0, (position + 1 - (group.window or 0)) // block - sinks)
            return -(-min(position + reach, end) // block) - stale

        # The count falls only when a block goes stale, and stops rising once `end` is in reach. So
        # it peaks just before such a fall, on either side of that point, or at an end of the range.
        turn = max(first, min(last, end - reach))
        before_fall = turn - (turn + 2 - group.window) % block
        positions = (first, last, before_fall, before_fall + block)
        return max(held(position) for position in positions if first <= position <= last)

    def slabs_for(self, pages: list[int]) -> int:
        per_slab = self.geometry.pages_per_slab
        return sum(-(-count // each) for count, each in zip(pages, per_slab, strict=True))

    def fits(self, pages: list[int]) -> bool:
        """Whether an idle device has room for these pages beside the null page."""
        return self.slabs_for(pages) < self.geometry.slabs

    def _fit_together(self, count: int, length: int) -> bool:
        return self.fits([count * pages for pages in self.pages_needed(length)])

    def longest_sequence(self, batch_size: int) -> int:
        return largest(lambda length: self._fit_together(batch_size, length), self.model_limit)

    def max_resident_sequences(self, length: int) -> int:
        if length > self.max_sequence_length:
            return 0
        return largest(lambda count: self._fit_together(count, length), 2**31)


def largest(fits: Callable[[int], bool], limit: int) -> int:
    """The largest number from 1 to `limit` that fits, or 0."""
    return bisect.bisect_left(range(1, limit + 1), True, key=lambda number: not fits(number))
