"""Whose KV a request may read.

Each token's bytes are a function of its prefix, XORed with a tag that says where they came from:
the number of clears before they were computed, or a request that does not publish.
"""

from __future__ import annotations

import itertools

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.testing.engine import WrongBytesError

Bytes = NDArray[np.uint8]
_FIRST_SECRET = 64


class Clears:
    """Each clear, on any manager, stands for new weights and begins an epoch."""

    def __init__(self) -> None:
        self.epoch = 0
        self.floor = 0
        """The oldest epoch that a manager in touch with the shared store may serve."""
        self.in_touch = True
        """False from a fault of the shared store until every manager has had time to recover."""
        self.settled = 0
        """The latest epoch that every manager is sure to know of."""
        self.secrets = itertools.cycle(range(_FIRST_SECRET, 255))


@attrs.define(eq=False)
class Provenance:
    """What one request may read, and how it marks what it writes."""

    clears: Clears
    plain: Bytes
    """By token, its bytes in every buffer, with no tag."""
    floor: int
    """The epoch of its own manager's last clear."""
    shared_floor: int
    settled: int
    epoch: int | None = None
    """That of its first pass."""
    secret: int | None = None
    _content: Bytes | None = None

    @property
    def oldest(self) -> int:
        return max(self.floor, self.shared_floor if self.clears.in_touch else 0)

    @property
    def overtaken(self) -> bool:
        """Whether a clear may have reached its manager since it began."""
        return self.clears.epoch > self.settled

    def content(self) -> Bytes:
        """What its next pass writes."""
        if self.epoch is None:
            self.epoch, self.floor, self.shared_floor = self.clears.epoch, self.oldest, 0
        if self._content is None:
            self._content = self.plain ^ np.uint8(self.secret or self.epoch)
        return self._content

    def stop_publishing(self) -> None:
        if self.secret is None:
            self.secret, self._content = next(self.clears.secrets), None

    def inherited(self, plain: Bytes) -> Provenance:
        """That of a fork, or of the request that takes over after a hand-off."""
        return attrs.evolve(self, plain=plain, content=None)

    def check(self, found: Bytes, first: int, columns: slice) -> None:
        """`found` has a row for each token from position `first` on."""
        tags = found ^ self.plain[first : first + len(found), columns]
        if (mixed := (tags != tags[:, :1]).any(axis=1)).any():
            raise WrongBytesError(f"read wrong bytes at position {first + mixed.argmax()}")
        for position, tag in enumerate(tags[:, 0].tolist(), first):
            if tag < self.floor:
                raise WrongBytesError(f"read position {position} from before clear {self.floor}")
            if tag > self.clears.epoch and tag != self.secret:
                raise WrongBytesError(f"read wrong or unpublished bytes at position {position}")
