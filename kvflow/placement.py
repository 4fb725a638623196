"""Where a request is: the second state machine, and the only writer of `request.place`.

The life cycle (kvflow.lifecycle) is what a caller sees, and calls most of these `suspended`. This
table says what the manager is doing about the request's pages. A place where requests wait keeps
them in the order of their arrival, so it is also their queue.
"""

from __future__ import annotations

import enum
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar

from kvflow.errors import AuditError


class Place(enum.StrEnum):
    NEW = "new"
    LOOKING_UP = "looking up"
    READY = "ready"
    IN_LINE = "in line"
    LOADING = "loading"
    ON_DEVICE = "on the device"
    PARKED = "parked"
    STRANDED = "stranded"
    TO_HOST = "moving to the host"
    ON_HOST = "on the host"
    TO_STORE = "moving to a store"
    IN_STORE = "in a store"
    DRAINING = "draining"
    GONE = "gone"

    __hash__ = str.__hash__  # Enum's own is slow.


# In Python 3.11, looking a member up in its class costs as much as a call.
NEW, LOOKING_UP, READY, IN_LINE, LOADING, ON_DEVICE = list(Place)[:6]
PARKED, STRANDED, TO_HOST, ON_HOST, TO_STORE, IN_STORE, DRAINING, GONE = list(Place)[6:]

_ADMISSION = (IN_LINE, LOADING)
_SPILLS = (TO_HOST, TO_STORE, STRANDED)

# A move back to READY gives the request's pages up, so that it can be matched again.
TABLE: dict[Place, frozenset[Place]] = {
    place: frozenset((*onward, DRAINING))
    for place, onward in {
        NEW: (LOOKING_UP, *_ADMISSION),  # Holds nothing.
        LOOKING_UP: (READY,),  # The stores are being asked for its prefix.
        READY: _ADMISSION,  # Holds nothing, and has nothing more to ask.
        IN_LINE: (LOADING,),  # Waits for admission.
        LOADING: (ON_DEVICE, READY, PARKED),  # Admitted: its pages are on their way.
        ON_DEVICE: (PARKED,),  # Runs.
        PARKED: (ON_DEVICE, READY, *_SPILLS),  # Suspended, and nobody has wanted its room.
        STRANDED: (ON_DEVICE, READY, *_SPILLS),  # The same, but no lower tier would take it.
        TO_HOST: (ON_DEVICE, READY, ON_HOST, STRANDED),
        TO_STORE: (ON_DEVICE, READY, IN_STORE, STRANDED),
        ON_HOST: (READY, *_ADMISSION),
        IN_STORE: (READY, *_ADMISSION),
    }.items()
} | {DRAINING: frozenset((GONE,)), GONE: frozenset()}

RESTING = frozenset((PARKED, *_SPILLS))
"""Suspended with all its pages and its promise, so that it can resume at once."""

RESIDENT = frozenset((LOADING, ON_DEVICE, *RESTING))
"""Holds room on the device. One that is draining may too."""

_QUEUES = frozenset((IN_LINE, ON_HOST, *RESTING))


class Placed(Protocol):
    place: Place


Request = TypeVar("Request", bound=Placed)


class Placements(Generic[Request]):
    """Every live request of one manager, by place."""

    def __init__(self) -> None:
        self._live: dict[Request, None] = {}
        # A plain dict is slow to find its first member after many have left.
        self.at: dict[Place, dict[Request, None]] = {place: OrderedDict() for place in _QUEUES}
        """For reading: who is in each queue, longest first."""
        self.on_move: Callable[[Request], None] | None = None

    def __len__(self) -> int:
        return len(self._live)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._live)

    def add(self, request: Request) -> None:
        self._live[request] = None

    def move(self, request: Request, place: Place) -> None:
        if place not in TABLE[before := request.place]:
            raise AuditError(f"a request that is {before} cannot next be {place}")
        request.place = place
        if before in _QUEUES:
            del self.at[before][request]
        if place is GONE:
            del self._live[request]
        elif place in _QUEUES:
            self.at[place][request] = None
        if self.on_move is not None:
            self.on_move(request)
