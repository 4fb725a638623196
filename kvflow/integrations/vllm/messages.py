"""What the scheduler's half orders, and what each rank reports. vLLM pickles them."""

from __future__ import annotations

from typing import NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.stores.chain import StoreCounters
from kvflow.stores.store import Keys, Traits

Integers = NDArray[np.int32]

NO_BLOCK = 0
"""vLLM's null block, which holds no request's KV."""
NOWHERE, HOST, FIRST_STORE = range(3)
"""Where a page is, or came from. Further stores count up from there."""


class Rows(NamedTuple):
    """A job's pages."""

    groups: Integers
    depths: Integers
    """How many block hashes each covers."""
    blocks: Integers
    """In vLLM's memory, or NO_BLOCK."""
    slots: Integers
    """In the host tier, or negative."""


@attrs.frozen
class Job:
    """Work on some pages of one prefix. It holds bytes, as vLLM's queue may only lend an array."""

    number: int
    hashes: bytes = attrs.field(repr=False)
    """vLLM's hash of each block from the first, joined."""
    table: bytes = attrs.field(repr=False)

    @property
    def rows(self) -> Rows:
        return Rows(*np.frombuffer(self.table, np.int32).reshape(len(Rows._fields), -1))


@attrs.frozen
class Save:
    """Copy `job`'s blocks to its slots, answer, write all its slots to the stores, answer again."""

    job: Job
    write_number: int | None
    """For the second answer. None if nothing goes to the stores."""
    urgent: bool
    """A decoder waits for it."""


@attrs.define
class Plan:
    """One step's work."""

    generation: int = 0
    clear: bool = False
    idle: bool = False
    """The step computes nothing, and jobs have yet to be answered."""
    lookups: list[Job] = attrs.Factory(list)
    loads: dict[str, Job] = attrs.Factory(dict)
    """By request id."""
    saves: list[Save] = attrs.Factory(list)
    touches: list[Job] = attrs.Factory(list)
    """These have no answer."""


@attrs.frozen
class Greeting:
    """What one rank has, once it is open."""

    rank: int
    root: bytes
    """Of its keys."""
    slots: int
    slot_bytes: int
    page_bytes: dict[int, int]
    """By group."""
    copies_per_page: int
    stores: list[Traits]
    counters: dict[str, StoreCounters]
    generation: int
    on_disk: bytes = attrs.field(repr=False)
    """The keys. Only rank 0 follows its disk, as no page is of use unless every rank has it."""


@attrs.frozen
class Report:
    """One rank's answer to one job, and its news."""

    rank: int
    number: int
    places: bytes
    """For each page: NOWHERE, or the place that the job found it in or took it to."""
    seconds: float
    generation: int
    reachable: bool
    """Whether every store answered when it was last asked."""
    counters: dict[str, StoreCounters]
    on_disk: bytes = attrs.field(default=b"", repr=False)
    off_disk: bytes = attrs.field(default=b"", repr=False)


def keys_in(joined: bytes) -> Keys:
    return np.frombuffer(joined, np.uint8).reshape(-1, 32)
