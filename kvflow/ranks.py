"""One set of books for many ranks: the scheduler's side."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

from kvflow.batch import Batch
from kvflow.config import Config
from kvflow.devices.host_memory import HostMirror
from kvflow.errors import ConfigError, DeviceError, InvalidArgumentError, InvalidStateError
from kvflow.layout.groups import MAX_PAGES, Layout
from kvflow.model import whole_number
from kvflow.runtime.arguments import checked_choice, checked_count, checked_seconds
from kvflow.runtime.gate import Gate
from kvflow.runtime.orders import Dispatcher, Orders, Report
from kvflow.runtime.progress import Progress
from kvflow.runtime.ranked_shard import RankedShard
from kvflow.runtime.room import Room
from kvflow.stores.store import Store, traits_of
from kvflow.tables import FORMS, TableSet

MAX_RANKS = 4096


class Ranks:
    """Give it to one KVCacheManager, which then moves no bytes itself, and orders `count` Workers.

    Where workers have their own tensors, `pages` is how many those hold: one number, or one for
    each group by name. A rank that is needed and silent for `timeout` seconds ends the manager.
    """

    def __init__(
        self, count: int, *, pages: int | dict[str, int] | None = None, timeout: float = 60.0
    ) -> None:
        if (count := checked_count("count", count, 1)) > MAX_RANKS:
            raise InvalidArgumentError(f"count must be at most {MAX_RANKS:,}, not {count}")
        if not (timeout := checked_seconds("timeout", timeout)):
            raise InvalidArgumentError("timeout must be above 0")
        self._pages = pages
        self._dispatcher = Dispatcher(count, timeout)
        self._room: Room | None = None
        self._gate = Gate()
        self._tables: dict[tuple[int, ...], TableSet] = {}  # By the size that a batch fixes.

    def _shard_of(self, config: Config, stores: Sequence[Store]) -> RankedShard:
        layout, pages = Layout(config), self._pages
        names = [group.name for group in layout.groups]
        if pages is not None and not isinstance(pages, Mapping):
            pages = dict.fromkeys(names, pages)
        if pages is not None and pages.keys() != set(names):
            raise ConfigError(f"pages must be one number, or have one for each of {names}")
        counts = pages and tuple(whole_number("pages", pages[name], 1, MAX_PAGES) for name in names)
        room = Room(config, layout, bool(stores), counts or None)
        room.has_bytes = True  # The manager's own device plays no part.
        return RankedShard(room, self._dispatcher, [traits_of(store) for store in stores])

    def _attach(self, room: Room, gate: Gate, progress: Progress) -> None:
        if self._room is not None:
            raise ConfigError("these Ranks belong to another manager; make new ones")
        self._room, self._gate = room, gate
        self._dispatcher.on_failure = gate.fail
        self._dispatcher.on_busy = progress.call_watchers

    @property
    def busy(self) -> bool:
        """Whether the manager waits for the workers. While it does, keep exchanging messages."""
        return self._dispatcher.busy

    def orders(self, batch: Batch | None = None, form: str = "padded") -> Orders:
        """The next message for all the workers. With a reserved `batch`, its table changes too."""
        self._gate.check_thread()
        if self._gate.loop is None or self._room is None:
            raise InvalidStateError(
                "these Ranks have no open manager; give them to one, and open it"
            )
        self._dispatcher.check_alive()
        if batch is None:
            return self._dispatcher.take(())
        if not isinstance(batch, Batch) or batch._room is not self._room:
            raise InvalidArgumentError("orders takes a batch of these Ranks' manager")
        packed = checked_choice("form", form, FORMS) == "indptr"
        rows = batch._running_rows()
        if (size := tuple(batch._limit or ())) not in self._tables:
            self._tables[size] = TableSet(self._room, HostMirror, batch._limit)
        return self._dispatcher.take(self._tables[size].changes(rows, packed))

    def accept(self, reports: Iterable[Report]) -> None:
        """Take workers' reports: any number, of any ranks, but each rank's in order."""
        self._gate.check_thread()
        self._dispatcher.accept(reports)

    def fail(self, rank: int, cause: object) -> NoReturn:
        """Say that a rank is dead. Every request ends with a DeviceError, which this raises too."""
        self._gate.check_thread()
        self._dispatcher.fail(rank, cause)
        raise DeviceError(*(self._dispatcher.failure or DeviceError()).args)
