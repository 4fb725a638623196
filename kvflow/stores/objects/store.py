"""A `kvflow.Store` in S3 or a folder, which many processes use at once."""

from __future__ import annotations

import itertools
import re
import threading
import time
from collections.abc import Iterator

import numpy as np

from kvflow.stores.custom import Store, StoreBatch
from kvflow.stores.objects.buckets import Bucket, Folder, S3Bucket
from kvflow.stores.objects.catalog import Catalog
from kvflow.stores.objects.index import Match, Rows
from kvflow.stores.objects.pack import Pack
from kvflow.stores.objects.upkeep import CLAIM_SECONDS, Upkeep
from kvflow.stores.store import GENERATIONS, Mask

_MOST_PACKS = 250_000  # Every process keeps a record of each.
_FILL = 0.9  # Eviction lists everything, so it makes room for many writes.
_GENERATIONS_KEPT = 8
_PACKS_PER_SCAN = 32


class PackStore(Store):
    name = "remote"

    def __init__(self, url: str, *, timeout: float) -> None:
        is_folder = url.strip().lower().startswith("file:")
        self._bucket: Bucket = Folder(url) if is_folder else S3Bucket(url, timeout)
        self._catalog = Catalog(self._bucket)
        self._timeout = timeout
        self._evicting = threading.Lock()
        self._being_written: set[Pack] = set()

    @property
    def capacity_bytes(self) -> int:  # type: ignore[override]
        return self._catalog.capacity

    @property
    def used_bytes(self) -> int:  # type: ignore[override]
        return self._catalog.used

    @property
    def damaged_values(self) -> int:
        """Those of the packs that it has removed, which no read ever met."""
        return sum(self._catalog.damaged.copy().values())

    def open(self) -> None:
        self._bucket.open()
        self._upkeep = Upkeep(self._bucket, self._catalog, self._timeout)

    def close(self) -> None:
        self._upkeep.close()
        self._bucket.close()

    def contains(self, batch: StoreBatch) -> Mask:
        self._catch_up(batch.namespace)
        found = np.zeros(len(batch), np.bool_)
        while matches := self._one_copy_each(batch, ~found):
            whole = self._bucket.each(self._catalog.is_whole, [match[0] for match in matches])
            for _, rows, _ in itertools.compress(matches, whole):
                found[rows] = True
            if all(whole):
                break
        return found

    def read(self, batch: StoreBatch) -> None:
        wanted = np.ones(len(batch), np.bool_)
        if sum(len(rows) for _, rows, _ in self._one_copy_each(batch, wanted)) < len(batch):
            self._catch_up(batch.namespace)
        while wanted.any() and (matches := self._one_copy_each(batch, wanted)):
            present = self._bucket.each(lambda match: self._read_from(batch, *match), matches)
            for _, rows, _ in itertools.compress(matches, present):
                wanted[rows] = False

    def write(self, batch: StoreBatch) -> Mask:
        if self._bucket.is_limited and not self._catalog.is_complete:
            self._make_room()
        # Of a batch that is larger than the whole store, the head is of most use.
        limit = self._catalog.capacity * _FILL or np.inf
        fitting = (batch.offsets + batch.sizes) <= limit
        if count := int(fitting.sum()):
            pack, content = Pack.new(batch, count)
            pack.rank = int(batch.ranks[:count].max())
            self._being_written.add(pack)
            try:
                self._make_room()
                self._bucket.put(pack.path, content)
                self._bucket.share_rank(pack.path, pack.rank)
                self._catalog.add(pack, batch.keys[:count], batch.sizes[:count])
            finally:
                self._being_written.remove(pack)
            if self._bucket.is_limited:  # Others may have taken the same room.
                self._catalog.hear_news()
                self._make_room()
        return fitting

    def delete(self, batch: StoreBatch) -> None:
        self._catch_up(batch.namespace)
        self._delete(batch)

    def touch(self, batch: StoreBatch) -> None:
        for pack, rows, _ in self._one_copy_each(batch, np.ones(len(batch), np.bool_)):
            if (rank := int(batch.ranks[rows].max())) > pack.rank:
                pack.rank = rank
                self._bucket.share_rank(pack.path, rank)

    def scan(self, prefix: str) -> Iterator[tuple[str, int]]:
        self._catalog.list_all()
        for namespace in sorted({pack.namespace for pack in self._catalog.packs()}):
            if f"{namespace}/".startswith(prefix) or prefix.startswith(f"{namespace}/"):
                yield from (each for each in self._scan(namespace) if each[0].startswith(prefix))

    def clear(self, namespace: str) -> None:
        self._catalog.list_all()
        self._catalog.remove(
            [each for each in self._catalog.packs() if each.namespace == namespace]
        )

    def claim(self, batch: StoreBatch) -> bool:
        began = time.monotonic()
        if not self.contains(batch)[0] or not self._bucket.create(f"claims/{batch.names[0]}"):
            return False
        in_time = time.monotonic() - began < CLAIM_SECONDS / 2  # Or a winner's marker may be gone.
        self._delete(batch)
        return in_time

    def agree(self, namespace: str, generation: int) -> int:
        """Each generation is an empty object, so no record is ever lowered."""
        self._upkeep.follow(namespace)
        records = sorted(
            path
            for path in self._bucket.paths(f"generations/{namespace}")
            if re.fullmatch(r".*/[0-9]{16}", path) and int(path[-16:]) < GENERATIONS
        )
        if (highest := int(records[-1][-16:]) if records else 0) >= generation:
            return highest
        self._bucket.put(f"generations/{namespace}/{generation:016d}")
        self._bucket.delete(records[:-_GENERATIONS_KEPT])
        return generation

    def _catch_up(self, namespace: str) -> None:
        self._upkeep.wait_for(namespace)
        self._catalog.read_news(namespace)

    def _one_copy_each(self, batch: StoreBatch, wanted: Mask) -> list[Match]:
        wanted, matches = wanted.copy(), []
        for pack, rows, own_rows in self._catalog.find(batch.namespace, batch.keys):
            if (chosen := wanted[rows]).any():
                wanted[rows] = False
                matches.append((pack, rows[chosen], own_rows[chosen]))
        return matches

    def _read_from(self, batch: StoreBatch, pack: Pack, rows: Rows, own_rows: Rows) -> bool:
        """False if the pack is gone."""
        assert pack.bounds is not None
        starts, ends = pack.bounds[own_rows], pack.bounds[own_rows + 1]
        if not (right := ends - starts == batch.sizes[rows]).any():
            return True
        starts, ends, rows = starts[right], ends[right], rows[right]
        # Values that are neighbours both here and there make one range.
        breaks = np.flatnonzero((starts[1:] != ends[:-1]) | (np.diff(rows) != 1))
        firsts, lasts = np.append(0, breaks + 1), np.append(breaks, len(rows) - 1)
        offsets = batch.offsets[rows[firsts]]
        places = map(slice, offsets.tolist(), (offsets + ends[lasts] - starts[firsts]).tolist())
        targets = list(map(batch.memory.data.__getitem__, places))
        try:
            self._bucket.read_into(pack.path, starts[firsts].tolist(), targets)
        except Exception:
            if self._catalog.is_whole(pack):
                raise
            return False
        return True

    def _delete(self, batch: StoreBatch) -> None:
        matches = self._catalog.find(batch.namespace, batch.keys)
        self._bucket.each(lambda match: self._catalog.delete_rows(match[0], match[2]), matches)

    def _scan(self, namespace: str) -> Iterator[tuple[str, int]]:
        while self._catalog.read_backlog(namespace):
            pass
        packs = [pack for pack in self._catalog.packs() if pack.namespace == namespace]
        for start in range(0, len(packs), _PACKS_PER_SCAN):
            some = packs[start : start + _PACKS_PER_SCAN]
            for pack, table in zip(
                some, self._bucket.each(self._catalog.table_of, some), strict=True
            ):
                if table is None:
                    continue
                batch = StoreBatch(namespace, table[0])
                for holder, rows, _ in self._one_copy_each(batch, np.ones(len(batch), np.bool_)):
                    if holder is pack:  # A value that was written twice is listed once.
                        names = StoreBatch(namespace, table[0][rows]).names
                        yield from zip(names, table[1][rows].tolist(), strict=True)

    def _make_room(self) -> None:
        """Evict, if what is stored and what this process is writing would not fit."""
        catalog = self._catalog

        def excess(fill: float) -> tuple[float, float]:
            writing = sum(pack.room for pack in self._being_written.copy() if pack not in catalog)
            room = catalog.used + writing - fill * catalog.capacity if catalog.capacity else 0
            return room, len(catalog) - fill * _MOST_PACKS

        with self._evicting:
            if max(excess(1)) <= 0 and (catalog.is_complete or not self._bucket.is_limited):
                return
            catalog.list_all()
            room, count = excess(_FILL)
            if max(room, count) <= 0:
                return
            victims = []
            for pack in sorted(catalog.packs(), key=self._worth):
                if room <= 0 and count <= 0:
                    break
                victims.append(pack)
                room, count = room - pack.room, count - 1
            catalog.remove(victims)

    def _worth(self, pack: Pack) -> tuple[int, int]:
        """A hand-off goes last, unless nobody came for it."""
        standing = 0 if pack.expired else 1 + pack.temporary
        return standing, self._bucket.shared_rank(pack.path) or pack.rank
