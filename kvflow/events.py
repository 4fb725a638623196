"""The whole blocks that enter and leave the device and the host, for cache-aware routers."""

from __future__ import annotations

import array
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import anyio
import attrs
from anyio.abc import ObjectReceiveStream
from anyio.lowlevel import checkpoint

from kvflow.layout.scope import adapter_of, media_of
from kvflow.runtime.copies import Copies
from kvflow.runtime.gate import Gate
from kvflow.runtime.generations import Generations
from kvflow.runtime.room import Room
from kvflow.runtime.tasks import Signal

if TYPE_CHECKING:
    from kvflow._native.core import _BlockRun

__all__ = ["Cleared", "Event", "EventStream", "Gap", "Removed", "Stored"]

MAX_BLOCKS = 2**17
_TIERS = ("device", "host")


@attrs.frozen
class Stored:
    """Consecutive blocks of a prefix. A hash is the same in every tier, group and process."""

    tier: str
    group: str
    hashes: tuple[int, ...]
    parent_hash: int | None
    tokens: Sequence[int] = attrs.field(repr=False, hash=False)  # Prompts stay out of logs.
    adapter: str | None
    media: tuple[tuple[bytes | str, int, int], ...] = attrs.field(default=(), repr=False)
    """The digest, start and length of each item in these blocks. Starts count from `tokens`."""


@attrs.frozen
class Removed:
    tier: str
    group: str
    hashes: tuple[int, ...]


@attrs.frozen
class Cleared:
    """Every block is gone."""


@attrs.frozen
class Gap:
    """The reader fell behind, and events were dropped. Start again from a `snapshot`."""


Event = Stored | Removed | Cleared | Gap


def count_blocks(event: Event) -> int:
    return len(event.hashes) if isinstance(event, Stored | Removed) else 1


class EventStream(ObjectReceiveStream[Event]):
    """From `manager.events()`. It ends when the manager closes. Close it with `with`."""

    def __init__(self, source: EventSource, max_blocks: int) -> None:
        self._source, self._max_blocks = source, max_blocks
        self._unread: deque[Event] = deque()
        self._blocks = 0
        self._arrived = Signal()
        self._closed = False

    def snapshot(self) -> list[Stored]:
        """Every block held, parents first. It replaces the unread events: the next follows it."""
        self._check_not_closed()
        held = self._source.all_blocks()
        self._drop_unread()
        return held

    def receive_nowait(self) -> Event:
        """As in anyio's memory streams: raises `WouldBlock` or `EndOfStream` if there is none."""
        self._check_not_closed()
        if not self._unread:
            raise anyio.EndOfStream if self._source.ended else anyio.WouldBlock
        self._blocks -= count_blocks(self._unread[0])
        return self._unread.popleft()

    async def receive(self) -> Event:
        self._source.gate.check_thread()
        if self._unread or self._closed or self._source.ended:
            await checkpoint()
        while not (self._unread or self._closed or self._source.ended):
            await self._arrived.wait()
        return self.receive_nowait()

    def close(self) -> None:
        if not self._closed:
            self._source.gate.check_thread()
            self._closed = True
            self._drop_unread()
            self._source.unsubscribe(self)
            self._arrived.notify()

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _check_not_closed(self) -> None:
        self._source.gate.check_thread()
        if self._closed:
            raise anyio.ClosedResourceError

    def _drop_unread(self) -> None:
        self._unread.clear()
        self._blocks = 0

    def _deliver(self, events: list[Event]) -> None:
        if self._unread and isinstance(self._unread[0], Gap):
            return
        self._unread.extend(events)
        self._blocks += sum(map(count_blocks, events))
        if self._blocks > self._max_blocks:
            self._unread, self._blocks = deque([Gap()]), 1
        self._arrived.notify()


class EventSource:
    """Passes the books' events to the open streams. With none open, the books record nothing."""

    def __init__(self, room: Room, copies: Copies, generations: Generations, gate: Gate) -> None:
        self._books, self._groups, self.gate = room.books, room.layout.groups, gate
        self._streams: list[EventStream] = []
        copies.on_work.append(self._pass_on)
        generations.on_change.append(lambda: self._deliver([Cleared()]))
        gate.on_shut.append(lambda *_: self._deliver([]))

    @property
    def ended(self) -> bool:
        return self.gate.refusal is not None

    def subscribe(self, max_blocks: int) -> EventStream:
        self.gate.check()
        if not self._streams:
            self._books.start_events()
        self._pass_on()
        self._streams.append(EventStream(self, max_blocks))
        return self._streams[-1]

    def unsubscribe(self, stream: EventStream) -> None:
        self._streams.remove(stream)
        if not self._streams:
            self._books.stop_events()

    def all_blocks(self) -> list[Stored]:
        if self.ended:
            return []
        self._pass_on()
        return list(map(self._stored, self._books.all_blocks()))

    def _stored(self, run: _BlockRun) -> Stored:
        _, tier, group, hashes, parent, tokens, scope, marks = run
        name, listed = self._groups[group].name, array.array("i", tokens)
        media = tuple(media_of(*mark) for mark in marks) if marks else ()
        return Stored(_TIERS[tier], name, hashes, parent or None, listed, adapter_of(scope), media)

    def _event(self, run: _BlockRun) -> Event:
        stored, tier, group, hashes = run[:4]
        return (
            self._stored(run) if stored else Removed(_TIERS[tier], self._groups[group].name, hashes)
        )

    def _pass_on(self) -> None:
        if self._streams and (runs := self._books.take_events()) and not self.ended:
            self._deliver(list(map(self._event, runs)))

    def _deliver(self, events: list[Event]) -> None:
        for stream in self._streams:
            stream._deliver(events)
