"""The arrays that an engine writes, and what a token reads of each. The test engines share this."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from kvflow.config import Config
from kvflow.layout.groups import Layout
from kvflow.model import Buffer
from kvflow.model.kinds import Chunks, Encoded, Kind
from kvflow.model.layers import Vectors


@attrs.frozen(eq=False)
class Array:
    """The values or the scales of a layer, or of one of its buffers."""

    layer: int
    draft: bool
    buffer: str | None
    scales: bool
    kind: Kind
    token_axis: int
    """In a pool, whose first axis counts pages."""
    tokens_per_entry: int
    """An entry is written with its last token. One for each page counts as a block's worth."""

    @property
    def where(self) -> dict[str, Any]:
        """The options that name it to `pool`, `page_table` and `tables`."""
        return {"draft": self.draft, "buffer": self.buffer}

    @property
    def encoded(self) -> bool:
        return isinstance(self.kind, Encoded)

    def __str__(self) -> str:
        buffer = "" if self.buffer is None else f"'s {self.buffer!r}"
        return f"{'draft ' * self.draft}layer {self.layer}{buffer}"

    def visible(self, position: int) -> list[tuple[int, int]]:
        """The stretches of earlier tokens that the token at `position` attends to.

        The manager's own sums have no part in this, so that it checks them.
        """
        window, oldest = self.kind.window, 0
        if window and isinstance(self.kind, Chunks):
            oldest = position // window * window
        elif window:
            oldest = max(0, position + 1 - window)
        stretches = (0, min(self.kind.sinks, oldest)), (oldest, position)
        return [(first, last) for first, last in stretches if first < last]


def arrays_of(config: Config) -> Iterator[Array]:
    layout = Layout(config)
    for (draft, layer, buffer), location in layout.locations.items():
        content, kind = location.content, layout.groups[location.group].kind
        axis = 1 + content._token_axis(config.layout) if isinstance(content, Vectors) else 1
        each = content.tokens_per_entry if isinstance(content, Buffer) else 1
        each = config.tokens_per_block if each == "page" else each
        for scales in (False, True)[: 2 if location.scales else 1]:
            yield Array(layer, draft, buffer, scales, kind, axis, each)
