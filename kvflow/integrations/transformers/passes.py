"""Cuts a batch's step into calls of the model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.integrations.transformers.encoder import Source
from kvflow.model.kinds import Kind

Ints = NDArray[np.int64]


@attrs.frozen
class Step:
    """Copies of what a batch has reserved, since it rewrites its tables in place."""

    ids: Ints
    positions: Ints
    starts: Ints
    tables: dict[Kind, Ints]
    drafts: list[int]
    """By row, how many of its last tokens the commit may take back out of its recurrent state."""
    encoded: list[int]
    """By row, the length of its encoder's output."""
    sources: dict[int, Source]
    """The rows whose encoder has yet to run."""


@attrs.frozen
class Pass:
    """Rows that each add the same number of tokens."""

    rows: Ints
    tokens: Ints
    """[rows, tokens]: their places in the step."""
    state_from: Ints
    state_to: Ints
    """By row, the entries of its state's table that this pass reads and writes."""
    encodes: bool


def passes_of(step: Step, *, by_position: bool) -> Iterator[Pass]:
    """All rows that decode take one pass, unless the model needs them to be at one position.

    Transformers gives only the state after a pass, so each draft that needs one is a pass.
    """
    for turn in range(max(step.drafts) + 1):
        alike = defaultdict(list)
        for row, drafts in enumerate(step.drafts):
            if turn > drafts:
                continue
            end = step.starts[row + 1] - drafts + turn
            begin = end - 1 if turn else step.starts[row]
            position = step.positions[begin] if by_position else 0
            key = end - begin, position, step.encoded[row], not turn and row in step.sources
            alike[key].append((row, begin, drafts - turn + 1 if turn else 0, drafts - turn))
        for (count, _, _, encodes), members in alike.items():
            rows, begins, state_from, state_to = np.array(members, np.int64).T.copy()
            yield Pass(rows, begins[:, None] + np.arange(count), state_from, state_to, encodes)
