"""A shard whose bytes are on several ranks, in other processes. Every call becomes an order."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple, NoReturn

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.devices.device import Done, Mirror, Route, Stream
from kvflow.devices.host_memory import HostMirror
from kvflow.errors import DeviceError, InvalidStateError, KVFlowError
from kvflow.layout.page_map import Slots
from kvflow.runtime.orders import Dispatcher
from kvflow.runtime.room import DEVICE, HOST, Room
from kvflow.stores.chain import StoreCounters
from kvflow.stores.store import Keys, Mask, Numbers, StoreUsage, Traits


def terms(room: Room, traits: Sequence[Traits]) -> dict[str, str]:
    """What the scheduler and every worker must see alike."""
    config, device, host = room.config, room.geometry(DEVICE), room.geometry(HOST)
    models = [(one.name, one.revision) for one in (config.model, config.draft_model) if one]
    found = {
        "model": models,
        "tokens_per_block": config.tokens_per_block,
        "groups of layers": [group.name for group in room.layout.groups],
        "device pages": (list(device.pages), list(device.pages_per_slab)),
        "host pages": (list(host.pages), list(host.pages_per_slab)),
        "stores": [one.name for one in traits],
    }
    return {name: repr(value) for name, value in found.items()}


class SlotPages(NamedTuple):
    keys: Keys
    slots: Slots
    tier: int


def _first_error(results: list[Any]) -> Any:
    return next((one for one in results if isinstance(one, KVFlowError)), None)


class RankedStores:
    """A StoreChain's calls. A page is there only if every rank has it."""

    def __init__(self, dispatcher: Dispatcher, traits: Sequence[Traits]) -> None:
        self._dispatcher = dispatcher
        self.traits = [attrs.evolve(one, instant=False) for one in traits]

    async def _each(self, miss: Any, name: str, *arguments: Any) -> list[Any]:
        results = await self._dispatcher.call(name, *arguments)
        return [miss] if _first_error(results) else results

    async def _all(self, name: str, *arguments: Any) -> None:
        if error := _first_error(await self._dispatcher.call(name, *arguments)):
            raise error

    async def lookup(self, keys: Keys) -> Mask:
        found: Mask = np.all(await self._each(np.zeros(len(keys)), "lookup", keys), axis=0)
        return found

    async def load(self, pages: SlotPages) -> NDArray[np.uint8]:
        sources = np.array(await self._each(np.zeros(len(pages.keys), np.uint8), "load", *pages))
        farthest: NDArray[np.uint8] = sources.max(axis=0) * sources.all(axis=0)
        return farthest

    def save(
        self,
        pages: SlotPages,
        ranks: Numbers,
        *,
        on_host: bool,
        staged: Callable[[], None],
        pinned: bool = False,
        only: int | None = None,
    ) -> Coroutine[Any, Any, Mask]:
        when_staged = self._dispatcher.expect(lambda _: staged())
        answer = self._dispatcher.call("save", *pages, ranks, when_staged, pinned, only)

        async def saved() -> Mask:
            results = await answer
            stored: Mask = np.all([np.zeros(len(ranks))] if _first_error(results) else results, 0)
            return stored

        return saved()

    def touch(self, keys: Keys, ranks: Numbers) -> None:
        self._dispatcher.send(None, "touch", keys, ranks)

    async def discard(self, keys: Keys) -> None:
        await self._dispatcher.call("discard", keys)

    async def claim(self, key: Keys, index: int) -> bool:
        return all(await self._each(False, "claim", key, index))

    async def agree(self, generation: int) -> tuple[int, bool]:
        highest, answered = zip(*await self._each((generation, False), "agree", generation))  # noqa: B905
        return max(highest), all(answered)

    async def clear(self) -> None:
        await self._all("clear")

    async def resize(self, index: int, size: int) -> None:
        await self._all("resize", index, size)

    def counters(self) -> dict[str, StoreCounters]:
        """Rank 0's, with the faults of all."""
        by_rank = [
            [StoreCounters(StoreUsage(*usage), *rest) for usage, *rest in stores]
            if stores
            else [StoreCounters()] * len(self.traits)
            for stores in self._dispatcher.counters
        ]
        return {
            traits.name: attrs.evolve(
                each[0],
                errors=sum(one.errors for one in each),
                skipped_writes=sum(one.skipped_writes for one in each),
            )
            for traits, *each in zip(self.traits, *by_rank, strict=True)
        }


class RankedShard:
    name = "ranks"
    has_streams = True

    def __init__(self, room: Room, dispatcher: Dispatcher, traits: Sequence[Traits]) -> None:
        self.room, self._dispatcher = room, dispatcher
        self.stores = RankedStores(dispatcher, traits)

    @property
    def failure(self) -> DeviceError | None:
        return self._dispatcher.loss

    async def open(self, stack: contextlib.AsyncExitStack) -> tuple[int, bool]:
        """It waits for nobody: the first look-up learns the generation."""
        self._dispatcher.open()
        stack.callback(self._dispatcher.close)
        agreed = tuple(terms(self.room, self.stores.traits).items())
        self._dispatcher.send(None, "begin", self.room.shard_identity(), agreed)
        return 0, False

    async def allocate(self, tier: int, slabs: int) -> None:
        if error := _first_error(await self._dispatcher.call("allocate", tier, slabs)):
            raise error

    async def change_revision(self) -> None:
        self._dispatcher.send(None, "revise", self.room.config.model.revision)

    def copy(self, route: Route, moves: bytes, done: Done) -> bool:
        number = self._dispatcher.expect(lambda results: done(_first_error(results)))
        self._dispatcher.send(number, "copy", int(route), moves)
        return True

    def fence(self, stream: Stream, done: Done) -> bool:
        self._dispatcher.fence(done)
        return True

    def pages(self, keys: Keys, slots: Slots, tier: int) -> Any:
        return SlotPages(keys, slots, tier)

    def checked_stream(self, stream: Stream) -> Stream:
        """Each worker uses the stream of its own Config."""
        return stream

    def mirror(self, size: int) -> Mirror:
        return HostMirror(size)

    def pool(self, *_: object) -> NoReturn:
        raise InvalidStateError("the workers have this manager's bytes; use Worker.pool there")

    def byte_ranges(self, slots: Slots) -> NoReturn:
        raise InvalidStateError("the workers have this manager's bytes; use hand_off")
