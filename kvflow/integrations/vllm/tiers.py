"""One set of books for every rank's tiers. They order the jobs, and do no I/O themselves."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow._native import keyed
from kvflow.integrations.vllm.leases import Leases
from kvflow.integrations.vllm.messages import (
    FIRST_STORE,
    HOST,
    NO_BLOCK,
    NOWHERE,
    Greeting,
    Integers,
    Job,
    Plan,
    Report,
    Save,
    keys_in,
)
from kvflow.integrations.vllm.metrics import Figures, note
from kvflow.integrations.vllm.prefixes import Prefix, Prefixes
from kvflow.log import log
from kvflow.runtime.generations import generation_after
from kvflow.runtime.offload import ranks_of
from kvflow.stores.chain import StoreCounters
from kvflow.stores.store import Keys, Mask, Numbers

Places = NDArray[np.uint8]
Chosen = NDArray[np.intp]
"""Some rows of a prefix, in order."""


class Listener(Protocol):
    """Told of the pages that enter and leave the host and the disk."""

    def stored(self, place: int, request: Any, prefix: Prefix, rows: Chosen) -> None: ...

    def removed(self, place: int, keys: Keys) -> None: ...

    def cleared(self) -> None: ...


@attrs.define
class _Tally:
    then: Callable[[Places, float], None]
    reports: list[Report] = attrs.Factory(list)


class Tiers:
    """A job ends when every rank has answered it. A page is somewhere only if it is for all."""

    def __init__(
        self,
        greetings: Sequence[Greeting],
        prefixes: Prefixes,
        eviction: str,
        listener: Listener | None = None,
    ) -> None:
        self.greetings = sorted(greetings, key=lambda one: one.rank)
        first = self.greetings[0]
        self.root, self._listener = first.root, listener
        self.identity = first.root.hex()[:16]
        """Equal in instances that can use one another's pages."""
        self.names = ["", "host", *(store.name for store in first.stores)]
        """By place."""
        self.has_stores = bool(first.stores)
        self.has_shared = any(store.shared for store in first.stores)
        self.reachable = True
        """Whether the stores answered at the end of the latest job."""
        self.writable = True
        """Whether the latest write reached them."""
        self.slots = min(one.slots for one in greetings)
        self.slot_bytes = sum(one.slot_bytes for one in greetings)
        self.host = keyed.KeyedPool(
            self.slots, prefixes.unit, prefixes.pages_per_unit, eviction == "adaptive"
        )
        self._disk = keyed.KeySet()
        self.leases = Leases(self.host)
        self.generation = max(one.generation for one in greetings)
        self.on_clear: Callable[[], None] = lambda: None
        if first.generation == self.generation:
            self._disk.add(keys_in(first.on_disk))
        self.greetings[0] = attrs.evolve(first, on_disk=b"")
        self._page_bytes = np.zeros(1 + max(max(one.page_bytes, default=0) for one in greetings))
        for one in greetings:
            self._page_bytes[list(one.page_bytes)] += list(one.page_bytes.values())
        self._numbers = itertools.count()
        self._awaited: dict[int, _Tally] = {}
        self._plan = Plan()
        self._uses = 0
        self._counters = [one.counters for one in self.greetings]
        self.figures: Figures = {}
        for series in ("hit_tokens", "read_bytes", "written_bytes", "evictions", "errors"):
            self.count(series, HOST, 0)  # So that a rate sees the first.
        for place in range(HOST, len(self.names)):
            self.count("hit_tokens", place, 0)
            self.count("skipped_writes", place, 0)
        self._count_stores(0, first.counters)

    @property
    def busy(self) -> bool:
        return bool(self._awaited)

    @property
    def clearing(self) -> bool:
        """Whether the ranks have yet to be told of a clear."""
        return self._plan.clear

    def take_plan(self, computes: bool) -> Plan:
        plan, self._plan = self._plan, Plan()
        plan.generation, plan.idle = self.generation, self.busy and not computes
        return plan

    def take_figures(self) -> Figures:
        if self.figures:
            self.count("used_bytes", HOST, self.host.pages * self.slot_bytes)
            self.count("capacity_bytes", HOST, self.slots * self.slot_bytes)
        figures, self.figures = self.figures, {}
        return figures

    def count(self, series: str, place: int, value: float) -> None:
        note(self.figures, series, self.names[place], int(value))

    def may_be_stored(self, keys: Keys) -> Mask:
        return np.ones(len(keys), np.bool_) if self.has_shared else self._disk.contains(keys)

    def places(self, keys: Keys) -> Places:
        """From where a load would take these pages, all of which have been found."""
        stored = np.where(self._disk.contains(keys), FIRST_STORE, len(self.names) - 1)
        return np.where(self.host.find(keys) >= 0, HOST, stored).astype(np.uint8)

    def look_up(self, prefix: Prefix, rows: Chosen, then: Callable[[Mask], None]) -> None:
        def ended(places: Places, seconds: float) -> None:
            self._time(len(self.names) - 1, "lookup", seconds)
            then(places != NOWHERE)

        self._plan.lookups.append(self._job(self._expect(ended), prefix, rows))

    def load(
        self,
        request_id: str,
        prefix: Prefix,
        rows: Chosen,
        blocks: Integers,
        then: Callable[[Places], None],
    ) -> None:
        slots = self.host.find(prefix.keys[rows])
        self.host.hold(slots[in_host := slots >= 0])

        def ended(places: Places, seconds: float) -> None:
            self.host.release(slots[in_host])
            self.count("read_bytes", HOST, self._bytes(prefix, rows[in_host & (places > 0)]))
            self.count("errors", HOST, not places[in_host].all())
            if places.any():
                self._time(int(places.max()), "load", seconds)
            then(places)

        self._plan.loads[request_id] = self._job(self._expect(ended), prefix, rows, blocks, slots)

    def save(
        self,
        request: Any,
        prefix: Prefix,
        rows: Chosen,
        blocks: Integers,
        copied: Callable[[], None],
        *,
        write: bool,
        urgent: bool,
    ) -> Mask:
        """Copy to the host, and `write` to the stores. Rows with NO_BLOCK are on the host already.

        Returns which rows had room. If any did, `copied` is called once the blocks are not needed.
        """
        self.touch(prefix)
        write &= self.has_stores
        keys, fresh = prefix.keys[rows], blocks != NO_BLOCK
        # Held too soon, pages on the host could for ever leave no room for those before them.
        later = ~fresh & np.logical_or.accumulate(fresh)
        self.host.hold(self.host.find(keys[~fresh & ~later]))
        # With a store to go on to, even a page that the host would not keep must pass through.
        claimed = self.host.claim(keys[fresh], self._ranks(prefix)[rows[fresh]], write)
        slots = self.host.find(keys)
        slots[fresh] = claimed
        slots[later & np.logical_or.accumulate(slots < 0)] = keyed.ABSENT
        self.host.hold(slots[later & (slots >= 0)])
        self._evicted(self.host.take_evicted())
        if not (taken := slots >= 0).any():
            return taken
        rows, slots, fresh, generation = rows[taken], slots[taken], fresh[taken], self.generation

        def filled(places: Places, seconds: float) -> None:
            copied()
            self.host.publish(slots[fresh], whole := bool(places.all()))
            self.host.release(slots)
            self.count("errors", HOST, not whole)
            if whole and fresh.any():
                self.count("written_bytes", HOST, self._bytes(prefix, rows[fresh]))
                self._time(HOST, "save", seconds)
                if self._listener and generation == self.generation:
                    self._listener.stored(HOST, request, prefix, rows[fresh])

        def written(places: Places, seconds: float) -> None:
            self.host.release(slots)
            self._time(len(self.names) - 1, "save", seconds)
            self.writable = self.reachable and (bool(places.all()) or generation != self.generation)
            if self._listener and generation == self.generation:
                on_disk = rows[self._disk.contains(prefix.keys[rows])]
                self._listener.stored(FIRST_STORE, request, prefix, on_disk)

        if write:
            self.host.hold(slots)
        job = self._job(self._expect(filled), prefix, rows, blocks[taken], slots)
        self._plan.saves.append(Save(job, self._expect(written) if write else None, urgent))
        return taken

    def touch(self, prefix: Prefix) -> None:
        """A running request uses it. Its pages leave the host last, until `leave`."""
        self._uses += 1
        self.host.touch(prefix.keys, self._ranks(prefix))

    def leave(self, prefix: Prefix, tokens: Sequence[int], prompt_length: int) -> None:
        self.touch(prefix)
        self.host.leave(prefix.keys, tokens, prompt_length)
        if self.has_stores:
            self._plan.touches.append(self._job(-1, prefix, np.arange(len(prefix))))

    def clear(self) -> None:
        self._forget(generation_after(self.generation))
        self._plan.clear = True

    def hear(self, reports: Iterable[Report]) -> None:
        for report in reports:
            if report.generation > self.generation:
                log.info("another process has cleared the cache")
                self._forget(report.generation)
            if report.generation == self.generation:
                self._disk.add(keys_in(report.on_disk))
                self._disk.remove(keys_in(report.off_disk))
                if self._listener and report.off_disk:
                    self._listener.removed(FIRST_STORE, keys_in(report.off_disk))
            self._count_stores(report.rank, report.counters)
            tally = self._awaited[report.number]
            tally.reports.append(report)
            if len(tally.reports) == len(self.greetings):
                del self._awaited[report.number]
                self.reachable = all(one.reachable for one in tally.reports)
                places = np.array([np.frombuffer(one.places, np.uint8) for one in tally.reports])
                seconds = max(one.seconds for one in tally.reports)
                tally.then(places.max(axis=0) * places.all(axis=0), seconds)

    def _forget(self, generation: int) -> None:
        self.generation = generation
        self.leases.clear()
        self.host.clear()
        self._disk = keyed.KeySet()
        self.count("used_bytes", HOST, 0)
        if self._listener:
            self._listener.cleared()
        self.on_clear()

    def _expect(self, then: Callable[[Places, float], None]) -> int:
        self._awaited[number := next(self._numbers)] = _Tally(then)
        return number

    def _job(self, number: int, prefix: Prefix, rows: Chosen, *columns: Integers) -> Job:
        depths = prefix.depths[rows]
        table = np.array([prefix.groups[rows], depths, *(columns or [0 * depths] * 2)], np.int32)
        return Job(number, prefix.hashes[: 32 * depths.max(initial=0)], table.tobytes())

    def _ranks(self, prefix: Prefix) -> Numbers:
        """Those of the latest use. The host's clock is the count of uses."""
        return ranks_of(self._uses / 100, prefix.depths.astype(np.uint64))

    def _evicted(self, keys: Keys) -> None:
        self.count("evictions", HOST, len(keys))
        if self._listener and len(keys):
            self._listener.removed(HOST, keys)

    def _bytes(self, prefix: Prefix, rows: Chosen) -> float:
        return float(self._page_bytes[prefix.groups[rows]].sum())

    def _time(self, place: int, operation: str, seconds: float) -> None:
        note(self.figures, "seconds", f"{self.names[place]} {operation}", [seconds])

    def _count_stores(self, rank: int, counters: dict[str, StoreCounters]) -> None:
        before, self._counters[rank] = self._counters[rank], counters
        for name, now in counters.items():
            was, usages = before[name], [one[name].usage for one in self._counters]
            for series, value in (
                ("read_bytes", now.bytes_read - was.bytes_read),
                ("written_bytes", now.bytes_written - was.bytes_written),
                ("errors", now.errors - was.errors),
                ("skipped_writes", now.skipped_writes - was.skipped_writes),
                ("evictions", 0 if rank else now.usage.evictions - was.usage.evictions),
                ("used_bytes", sum(usage.used_bytes for usage in usages)),
                ("capacity_bytes", sum(usage.capacity_bytes for usage in usages)),
            ):
                note(self.figures, series, name, value)
