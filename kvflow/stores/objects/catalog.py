"""What one process knows of the packs that all have written.

Packs never change, and nobody takes a lock. A process lists them all now and then. In between it
reads the *news*: for each object that is written, an empty one whose name starts with the time.
So keeping up costs one short listing, however many packs there are. A pack may go at any moment
and without news, so what is known here is only a guess, which a caller checks before relying on it.
"""

from __future__ import annotations

import contextlib
import itertools
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from kvflow.log import log
from kvflow.stores.objects.buckets import Bucket
from kvflow.stores.objects.index import Index, Match, Rows
from kvflow.stores.objects.pack import Pack, stamp
from kvflow.stores.store import Keys, Numbers

NEWS_SECONDS = 30.0
"""How long news is kept."""
_LATE_SECONDS = 2.0  # News may appear this long after its time: half in transit, half by clocks.
_MOST_NEWS = 256
_MOST_FAILURES = 3
_TABLES_AT_ONCE = 16  # Half of a bucket's threads, so that look-ups do not queue behind them.


class Catalog:
    """Its lock is never held during I/O."""

    def __init__(self, bucket: Bucket) -> None:
        self.used = 0
        self.capacity = bucket.size
        self.damaged: dict[str, int] = {}
        """The damaged packs that were removed, and how many values each had."""
        self._bucket = bucket
        self._lock = threading.Lock()
        self._packs: dict[str, Pack] = {}
        self._unread: defaultdict[str, dict[Pack, None]] = defaultdict(dict)  # Oldest first.
        self._news_of: defaultdict[str, dict[Pack, None]] = defaultdict(dict)  # Among those.
        self._indexes: defaultdict[str, Index] = defaultdict(Index)
        self._heard: set[str] = set()
        self._announced: list[str] = []
        self._heard_until = time.time()
        self._complete = False

    def __len__(self) -> int:
        return len(self._packs)

    def __contains__(self, pack: Pack) -> bool:
        return pack.path in self._packs

    @property
    def is_complete(self) -> bool:
        """False until everything has been listed, and again once news may have been missed."""
        return self._complete and abs(time.time() - self._heard_until) < NEWS_SECONDS / 2

    def packs(self) -> list[Pack]:
        with self._lock:
            return list(self._packs.values())

    def find(self, namespace: str, keys: Keys) -> list[Match]:
        with self._lock:
            return self._indexes[namespace].find(keys)

    def list_all(self) -> list[str]:
        """Returns the deletions whose packs have long been gone."""
        began, known = time.time(), self.packs()
        paths = sorted(self._bucket.paths("packs"))
        present, orphans = set(paths), []
        self._forget([pack for pack in known if pack.path not in present])
        for path in paths:
            if path.partition(".")[0] in present:
                self._learn(path)
            elif (pack := Pack.at(path)) and pack.written < began - NEWS_SECONDS:
                orphans.append(path)
        self.capacity = self._bucket.capacity(self.used)
        if not self.is_complete:
            self._heard_until, self._complete = began, True
        return orphans

    def hear_news(self) -> None:
        began, complete = time.time(), self.is_complete
        news = self._bucket.paths("news", f"news/{stamp(self._heard_until - _LATE_SECONDS)}")
        for notice in sorted(news):
            # Once is enough, or a pack that has just been evicted would be counted again.
            if notice not in self._heard:
                self._learn(notice.partition("_")[2].replace("_", "/"), is_news=True)
                self._heard.add(notice)
        self._heard_until, self._complete = began, complete and self._complete

    def drop_old_news(self, *, everyones: bool) -> None:
        oldest = f"news/{stamp(time.time() - NEWS_SECONDS)}"
        self._heard -= {notice for notice in self._heard.copy() if notice < oldest}
        with self._lock:
            own = self._announced
            self._announced = [notice for notice in own if notice >= oldest]
        news = self._bucket.paths("news") if everyones else own
        self._bucket.delete([notice for notice in news if notice < oldest])

    def read_news(self, namespace: str) -> None:
        """Hear the news, and index what it tells of. A flood is left to `read_backlog`."""
        self.hear_news()
        with self._lock:
            newest = list(itertools.islice(reversed(self._news_of[namespace]), _MOST_NEWS))
        self._bucket.each(self._try_to_read, newest)

    def read_backlog(self, namespace: str) -> bool:
        """Index a few of the packs that are not yet, newest first. False if there was none."""
        with self._lock:
            newest = list(itertools.islice(reversed(self._unread[namespace]), _TABLES_AT_ONCE))
        self._bucket.each(self._try_to_read, newest)
        return bool(newest)

    def table_of(self, pack: Pack) -> tuple[Keys, Numbers] | None:
        """Its keys and sizes. None if it is gone, or damaged and therefore removed."""
        tail = bytearray(pack.size - pack.table_start)
        try:
            self._bucket.read_into(pack.path, [pack.table_start], [memoryview(tail)])
        except Exception:
            if self.is_whole(pack):
                raise
            return None
        if (table := pack.decode(bytes(tail))) is None:
            self._report_damage(pack)
            self.remove([pack])
        return table

    def is_whole(self, pack: Pack) -> bool:
        """Ask the bucket. If it is not, what is left of it is removed."""
        try:
            size = self._bucket.size_of(pack.path)
        except FileNotFoundError:
            self._forget([pack])
            return False
        if size == pack.size and not pack.expired:
            return True
        if size != pack.size:
            self._report_damage(pack)
        self.remove([pack])
        return False

    def add(self, pack: Pack, keys: Keys, sizes: Numbers) -> None:
        """Tell everyone of a pack that has been written."""
        known = self._learn(pack.path)
        assert known is not None
        known.rank = pack.rank
        self._install(known, (keys, sizes), [], 0)
        self._announce(pack.path)

    def delete_rows(self, pack: Pack, rows: Rows) -> None:
        with self._lock:
            pack.live[rows] = False
        if pack.live.any():
            path = f"{pack.path}.{secrets.token_hex(6)}"
            self._bucket.put(path, rows.astype("<u4").tobytes())
            self._learn(path)
            self._announce(path)
        else:
            self.remove([pack])

    def remove(self, packs: Sequence[Pack]) -> None:
        # In this order, as a pack without its deletions would have those rows again.
        self._bucket.delete([pack.path for pack in packs])
        self._forget(packs)
        self._bucket.delete([path for pack in packs for path in pack.deletions])

    def _announce(self, path: str) -> None:
        for _ in range(3):
            began = time.time()
            notice = f"news/{stamp(began)}_{path.replace('/', '_')}"
            self._heard.add(notice)
            self._bucket.put(notice)
            with self._lock:
                self._announced.append(notice)
            if time.time() - began < _LATE_SECONDS / 2:
                return

    def _learn(self, path: str, *, is_news: bool = False) -> Pack | None:
        if (pack := self._packs.get(path) or Pack.at(path)) is None:
            return None
        with self._lock:
            if pack.path not in self._packs:
                self._packs[pack.path] = pack
                self.used += pack.room
            pack = self._packs[pack.path]
            if path != pack.path and path not in pack.deletions:
                pack.deletions += (path,)
            if not pack.is_read:
                self._unread[pack.namespace][pack] = None
                if is_news:
                    self._news_of[pack.namespace][pack] = None
        return pack

    def _forget(self, packs: Iterable[Pack]) -> None:
        for pack in packs:
            with self._lock:
                if self._packs.get(pack.path) is pack:
                    del self._packs[pack.path]
                    self.used -= pack.room
                    self._settle(pack)
                    self._indexes[pack.namespace].remove(pack)

    def _try_to_read(self, pack: Pack) -> None:
        try:
            self._read(pack)
        except Exception:
            pack.failed_reads += 1
            if pack.failed_reads >= _MOST_FAILURES:  # One that is unreadable must not stop all.
                with self._lock:
                    self._settle(pack)
            raise

    def _read(self, pack: Pack) -> None:
        table, deletions, deleted = None, pack.deletions, []
        if pack.bounds is None and (table := self.table_of(pack)) is None:
            return
        for path in deletions[pack.deletions_applied :]:
            with contextlib.suppress(FileNotFoundError):
                rows = self._bucket.get(path)
                deleted.append(np.frombuffer(rows, "<u4", len(rows) // 4))
        self._install(pack, table, deleted, len(deletions))

    def _install(
        self,
        pack: Pack,
        table: tuple[Keys, Numbers] | None,
        deleted: list[np.ndarray],
        deletions: int,
    ) -> None:
        with self._lock:
            if self._packs.get(pack.path) is not pack:
                return
            if pack.bounds is None and table is not None:
                pack.live = np.ones(pack.count, np.bool_)
                pack.bounds = np.concatenate([np.zeros(1, np.uint64), np.cumsum(table[1])])
                self._indexes[pack.namespace].add(pack, table[0])
            for rows in deleted:
                pack.live[rows[rows < pack.count]] = False
            pack.deletions_applied = max(pack.deletions_applied, deletions)
            if pack.is_read:
                self._settle(pack)

    def _settle(self, pack: Pack) -> None:
        self._unread[pack.namespace].pop(pack, None)
        self._news_of[pack.namespace].pop(pack, None)

    def _report_damage(self, pack: Pack) -> None:
        self.damaged[pack.path] = pack.count
        log.warning("a damaged pack is removed from the remote store")
