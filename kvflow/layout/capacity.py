"""The one formula for the pages that a request needs, and every figure that follows from it."""

from __future__ import annotations

import bisect
from collections.abc import Callable

from kvflow.config import Config
from kvflow.layout.groups import Geometry, Layout
from kvflow.model import MAX_TOKENS


class Capacity:
    """What fits on a device of this geometry, with nothing shared."""

    def __init__(self, config: Config, layout: Layout, geometry: Geometry) -> None:
        self.geometry = geometry
        self._kinds = [group.kind for group in layout.groups]
        self._has_window = layout.has_window
        self._block = config.tokens_per_block
        self._extra = config.extra_tokens
        self.overrun = config.draft_tokens + config.extra_tokens
        self.decode_step = 1 + config.draft_tokens
        self.chunk = max(config.max_chunk_tokens, self.decode_step)
        models = (config.model, config.draft_model)
        self.model_limit = min(model.max_length or MAX_TOKENS for model in models if model)
        self.encoder_limit = config.model.max_encoder_length
        self.encoded = (self.encoder_limit or 1) if layout.has_encoder else 0
        self.max_sequence_length = self.longest_sequence(1)

    def pages_needed(
        self,
        length: int,
        prompt_length: int = 0,
        committed: int = 0,
        step: int | None = None,
        encoded: int | None = None,
    ) -> list[int]:
        """By group, the most pages that a request holds on its way from `committed` to `length`.

        It reserves up to a chunk at a time in its prompt, and up to `step` tokens after it.
        Its encoder's output has `encoded` positions, by default the most that the model takes.
        """
        end = length + self.overrun
        stretches = []
        if self._has_window:
            step = self.chunk if step is None else max(self.decode_step, min(step, self.chunk))
            reach = step + self._extra
            stretches.append((max(committed, prompt_length), length, reach, end))
            if committed < prompt_length:
                prefill_end = min(end, prompt_length + reach)
                reach = self.chunk + self._extra
                stretches.append((committed, prompt_length - 1, reach, prefill_end))
        encoded = self.encoded if encoded is None else encoded
        pages = []
        for kind in self._kinds:
            pages.append(kind.pages_needed(self._block, end, stretches, encoded))
        return pages

    def slabs_for(self, pages: list[int]) -> int:
        return self.geometry.slabs_for(pages)

    def fits(self, pages: list[int]) -> bool:
        """Whether an idle device has room for these pages beside the null page."""
        return self.geometry.holds(pages)

    def _fit_together(self, count: int, length: int) -> bool:
        return self.fits([count * pages for pages in self.pages_needed(length)])

    def longest_sequence(self, batch_size: int) -> int:
        return largest(lambda length: self._fit_together(batch_size, length), self.model_limit)

    def max_resident_sequences(self, length: int) -> int:
        if length > self.max_sequence_length:
            return 0
        return largest(lambda count: self._fit_together(count, length), 2**31)

    def max_decoding_sequences(self, length: int) -> int:
        """How many run at once if all but the newest have finished their prompts, and decode.

        Replies may be of any length, so under chunked attention each may hold a whole chunk.
        """
        if length > self.max_sequence_length:
            return 0
        decoding = self.pages_needed(length, step=self.decode_step)
        pages = list(zip(self.pages_needed(length), decoding, strict=True))
        return largest(lambda n: self.fits([new + (n - 1) * old for new, old in pages]), 2**31)


def largest(fits: Callable[[int], bool], limit: int) -> int:
    """The largest number from 1 to `limit` that fits, or 0."""
    return bisect.bisect_left(range(1, limit + 1), True, key=lambda number: not fits(number))
