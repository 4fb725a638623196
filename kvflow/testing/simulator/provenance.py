"""Whose KV a request may read.

Each token's bytes are a function of its prefix, XORed with a tag that says where they came from:
the revision and the number of clears when they were computed, or a request that does not publish.
"""

from __future__ import annotations

import itertools

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.testing.engine import WrongBytesError

Bytes = NDArray[np.uint8]
_FIRST_SECRET = 128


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
        self.weights: list[tuple[int, str]] = []
        """By tag, the epoch and the revision."""

    def tag(self, epoch: int, revision: str) -> int:
        if (epoch, revision) not in self.weights:
            self.weights.append((epoch, revision))
        return self.weights.index((epoch, revision))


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
    revisions: list[str]
    """Those that its manager has had so far. The list is the manager's, and grows."""
    since: int
    """The first of them that it may read."""
    epoch: int | None = None
    """That of its first pass."""
    began_under: int = 0
    """The revision of its first pass."""
    secret: int | None = None
    _content: Bytes | None = None

    @property
    def oldest(self) -> int:
        return max(self.floor, self.shared_floor if self.clears.in_touch else 0)

    @property
    def overtaken(self) -> bool:
        """Whether a clear or a revision may have reached its manager since it began."""
        return self.clears.epoch > self.settled or len(self.revisions) > self.since + 1

    def content(self) -> Bytes:
        """What its next pass writes."""
        if self.epoch is None:
            self.epoch, self.floor, self.shared_floor = self.clears.epoch, self.oldest, 0
            self.began_under = len(self.revisions) - 1
        elif len(self.revisions) > self.began_under + 1:  # New weights on old KV suit nobody else.
            self.stop_publishing()
        if self._content is None:
            tag = self.secret or self.clears.tag(self.epoch, self.revisions[-1])
            self._content = self.plain ^ np.uint8(tag)
        return self._content

    def stop_publishing(self) -> None:
        if self.secret is None:
            self.secret, self._content = next(self.clears.secrets), None

    def inherited(self, plain: Bytes) -> Provenance:
        """That of a fork, or of a ticket."""
        return attrs.evolve(self, plain=plain, content=None)

    def taken_over_by(self, heir: Provenance) -> Provenance:
        """That of the request that takes over after a hand-off, on its own manager."""
        revisions = heir.revisions
        return attrs.evolve(
            self,
            content=None,
            revisions=revisions,
            since=heir.since,
            began_under=len(revisions) - 1,
        )

    def check(self, found: Bytes, first: int, columns: slice) -> None:
        """`found` has a row for each token from position `first` on."""
        tags = found ^ self.plain[first : first + len(found), columns]
        if (mixed := (tags != tags[:, :1]).any(axis=1)).any():
            raise WrongBytesError(f"read wrong bytes at position {first + mixed.argmax()}")
        for position, tag in enumerate(tags[:, 0].tolist(), first):
            if tag == self.secret:
                continue
            if tag >= len(self.clears.weights):
                raise WrongBytesError(f"read wrong or unpublished bytes at position {position}")
            epoch, revision = self.clears.weights[tag]
            if epoch < self.floor:
                raise WrongBytesError(f"read position {position} from before clear {self.floor}")
            if revision not in self.revisions[self.since :]:
                raise WrongBytesError(f"read position {position} from the revision {revision!r}")
