"""What the manager knows of one request. Its pages and its promise are in the books alone."""

from __future__ import annotations

import enum
from collections.abc import Awaitable
from typing import NamedTuple

import attrs

from kvflow import lifecycle
from kvflow._native import core
from kvflow.devices.device import Stream
from kvflow.errors import InvalidStateError, KVFlowError
from kvflow.layout.scope import EncoderInput
from kvflow.lifecycle import State
from kvflow.placement import NEW, Place
from kvflow.runtime.offload import Parcel
from kvflow.runtime.room import Room
from kvflow.runtime.tasks import Signal

HISTORY = 32


class Origin(enum.Enum):
    """How a request began."""

    MATCH = enum.auto()  # With a prompt, whose prefix is looked for.
    RESTART = enum.auto()  # The same, in place of one that was preempted and has been counted.
    FILL = enum.auto()  # With blank pages that its caller writes.
    HAND_OFF = enum.auto()  # With another manager's pages, through a shared store.
    FORK = enum.auto()
    WARM_UP = enum.auto()  # With pages and no tokens.
    PREFETCH = enum.auto()  # Only to bring a prefix to the device.


MATCH, RESTART, FILL, HAND_OFF, FORK, WARM_UP, PREFETCH = Origin

UNCOUNTED = (WARM_UP, PREFETCH)
"""The origins of requests that show only as pages."""


class Transition(NamedTuple):
    """One move of a cache, at the event loop's time."""

    time: float
    event: str
    source: State
    destination: State


@attrs.define(eq=False, repr=False, on_setattr=attrs.setters.NO_OP)
class Request:
    room: Room
    sequence: core.Sequence
    origin: Origin
    number: int
    request_id: str | None
    stream: Stream
    step: int | None
    """The largest reserve that it is promised after its prompt."""
    counted: bool

    state: State = lifecycle.INITIAL
    pending: str | None = None
    """The event whose handler is running."""
    ended: bool = False
    error: KVFlowError | None = None
    cause: str = ""
    """The type of the caller's exception that ended it."""
    signal: Signal | None = None
    """Made for the first who waits for it to change."""
    history: list[tuple[float, int]] = attrs.Factory(list)
    """Times, and numbers of `lifecycle.MOVES`."""

    place: Place = NEW
    admitted: bool = False
    """Whether it has ever run."""
    stale: bool = False
    """Whether any of its KV is from before the latest clear."""
    unshared: bool = False
    """Whether its caller has said that nothing more of it may be published."""
    parcel: Parcel | None = None
    tenant: int = 0
    """The number of who is charged for it, if anyone is."""
    has_had_turn: bool = False
    """Whether its tenant gave a turn for it before it was admitted."""
    encoder_input: EncoderInput | None = None

    reuse_limit: int | None = None
    """Set while its position is still to be matched."""
    memory_hit: int = 0
    """The hit in memory on whose account no store was asked."""
    reused: tuple[int, ...] = ()
    """Tokens from the device, the host and each store."""

    @property
    def id(self) -> str:
        return f"request-{self.number}" if self.request_id is None else self.request_id

    def changed(self) -> Awaitable[None]:
        self.signal = self.signal or Signal()
        return self.signal.wait()

    def notify(self) -> None:
        if self.signal:
            self.signal.notify()

    def unshare(self) -> None:
        self.unshared, self.sequence.publishing = True, False

    def prompt_remains(self) -> bool:
        return self.sequence.committed < self.sequence.prompt_length

    def has_encoder_output(self) -> bool:
        """It may have one, reused, before it has any token."""
        return self.sequence.encoder_length > 0 and not self.sequence.needs_encoder

    def refusal(self, call: str) -> KVFlowError:
        """Why `call` cannot be made now."""
        if self.pending and not self.ended:
            return InvalidStateError(
                f"cannot {call} a cache in state {self.state} during its {self.pending}; await that"
            )
        error = lifecycle.illegal(call, self.state)
        if self.error is None:
            return error
        return type(self.error)(f"{error}. It ended because {self.error}")

    def check_event(self, event: str) -> None:
        if self.pending or self.state not in lifecycle.SOURCES[event]:
            raise self.refusal(event)

    def check_running(self, call: str) -> None:
        if not self.sequence.running:
            raise self.refusal(call)

    def check_between_steps(self, call: str) -> None:
        self.check_running(call)
        sequence = self.sequence
        if sequence.reserved != sequence.committed or sequence.known < sequence.committed:
            raise InvalidStateError(
                f"cannot {call} a cache in state {self.state} in the middle of a step; "
                "commit what is reserved, and supply its token ids"
            )

    def pages_needed(self, length: int) -> list[int]:
        sequence = self.sequence
        return self.room.capacity.pages_needed(
            length, sequence.prompt_length, sequence.committed, self.step, sequence.encoder_length
        )

    def promise(self, length: int | None = None) -> list[int]:
        """The pages that admission holds for it, or for a fork that grows to `length`."""
        sequence = self.sequence
        if self.origin is PREFETCH:
            return [0] * len(sequence.held())
        length = sequence.max_committed if length is None else length
        if self.room.config.admission == "max_utilization":
            length = min(length, max(sequence.prompt_length, sequence.reserved) + 1)
        return self.pages_needed(length)

    def slabs_charged(self) -> int:
        if not self.sequence.on_device:
            return 0
        return self.room.capacity.slabs_for(list(map(max, self.promise(), self.sequence.held())))

    def tokens_with_pages(self) -> int:
        """Before its first reserve, the extra tokens have none."""
        sequence, config = self.sequence, self.room.config
        return min(
            sequence.reserved + config.extra_tokens, sequence.blocks * config.tokens_per_block
        )
