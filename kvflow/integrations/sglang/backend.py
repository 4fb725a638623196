"""What the back end does, with nothing imported from SGLang."""

from __future__ import annotations

import collections
import functools
import hashlib
import json
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kvflow.errors import InvalidStateError
from kvflow.integrations.deployment import Rank
from kvflow.integrations.sglang import hits
from kvflow.integrations.sglang.client import StoreClient
from kvflow.integrations.sglang.pools import HostPool
from kvflow.integrations.sglang.settings import Settings
from kvflow.log import log
from kvflow.sizes import format_size
from kvflow.stats import TierStats, store_tier
from kvflow.stores.store import Keys, Mask, MemoryPages

KV = "kv"
_KEY_VERSION = 1
_REMEMBERED_CALLS = 4096


@attrs.frozen
class Hit:
    resumable: list[int]
    """Each number of pages after which every pool can go on. Windows and states leave gaps."""
    by_pool: dict[str, int]
    """The most pages after which this pool could, within those that KV has."""

    @property
    def pages(self) -> int:
        return self.resumable[-1] if self.resumable else 0


@attrs.frozen
class Moved:
    """One read or write."""

    pages: int
    gigabytes_per_second: float


class Backend:
    """One rank's pools and stores. Any thread may call it; a store's fault is a miss.

    `model` is all that the ranks' pages have in common, and `weights` names the weights of the
    moment. A `prefix` is the hashes that come before a call's own, where SGLang passes them.
    """

    def __init__(
        self,
        extra_config: Mapping[str, Any],
        rank: Rank,
        model: object,
        weights: Callable[[], str],
        *,
        metrics: bool = False,
    ) -> None:
        self.settings = Settings(extra_config, rank)
        self.reads = collections.deque[Moved](maxlen=_REMEMBERED_CALLS)
        self.writes = collections.deque[Moved](maxlen=_REMEMBERED_CALLS)
        self._rank, self._weights, self._has_metrics = rank, weights, metrics
        identity = json.dumps(["sglang", _KEY_VERSION, model], default=str)
        self._namespace = hashlib.sha256(identity.encode()).digest()
        self._pools: dict[str, HostPool] = {}
        self._client: StoreClient | None = None
        self._is_closed = False
        self._show: Callable[[Mapping[str, TierStats]], None] | None = None
        self._reused_tokens = collections.Counter[str]()
        self._lock = threading.RLock()

    def add_pool(self, name: str, pool: Any, shard: object, first_page: Any) -> None:
        """Ranks that give the same `shard` share this pool's pages."""
        added = HostPool(pool, [self._namespace.hex(), name, shard], first_page)
        with self._lock:
            self._pools[name] = added
            if self._client is not None and added.page_bytes > self._client.largest_page:
                self._close_client()  # Its staging is too small.
                self.open()

    def open(self) -> StoreClient:
        """Once the pools are known, since they size the staging."""
        with self._lock:
            if self._is_closed or KV not in self._pools:
                raise InvalidStateError("the back end is closed, or has no pool; attach a new one")
            if self._client is None:
                self._client = self._opened()
                self._publish()
            return self._client

    def look_up(
        self, hashes: Sequence[str], transfers: Sequence[Any] = (), prefix: Sequence[str] = ()
    ) -> Hit:
        """Asks about all pools at once."""
        names = list(dict.fromkeys([KV, *(str(transfer.name) for transfer in transfers)]))
        found = {name: np.ones(len(hashes), np.bool_) for name in names}
        if hashes and (stored := [name for name in names if self._pool(name).page_bytes]):
            chain, weights = [*prefix, *hashes], self._weights()
            keys = np.concatenate([self._pools[name].keys(weights, chain) for name in stored])
            depths = np.tile(np.arange(len(chain), dtype=np.uint64), len(stored))
            answers = self.open().look_up(keys, depths, depths >= len(prefix))
            found.update(zip(stored, answers.reshape(len(stored), -1), strict=True))
            self._publish()
        with_kv = hits.whole_prefixes(found[KV])
        by_pool, with_all = {KV: hits.longest(with_kv)}, with_kv
        for transfer in transfers:
            name = str(transfer.name)
            own = with_kv & hits.resumable(found[name], transfer)
            by_pool[name] = min(hits.longest(own), by_pool.get(name, len(hashes)))
            with_all = with_all & own
        return Hit((np.flatnonzero(with_all) + 1).tolist(), by_pool)

    def read(self, name: str, hashes: Sequence[str], indices: Any) -> list[bool]:
        """True where the page at `indices` now holds verified bytes."""
        pool, client = self._pool(name), self.open()

        def load(pages: MemoryPages) -> Mask:
            sources = client.load(pages)
            if name == self._pool_of_tokens():
                counts = np.bincount(sources, minlength=1 + len(client.tiers))[1:]
                tokens = (counts * pool.slots_per_page).tolist()
                with self._lock:
                    self._reused_tokens.update(dict(zip(client.tiers, tokens, strict=True)))
            return sources > 0

        return self._move(pool, hashes, self.reads, lambda keys: pool.read(keys, indices, load))

    def write(
        self, name: str, hashes: Sequence[str], indices: Any, prefix: Sequence[str] = ()
    ) -> list[bool]:
        """True where some store has the page."""
        pool, client = self._pool(name), self.open()
        depths = np.arange(len(prefix), len(prefix) + len(hashes), dtype=np.uint64)
        save = functools.partial(client.save, depths=depths)
        return self._move(pool, hashes, self.writes, lambda keys: pool.write(keys, indices, save))

    def clear(self) -> None:
        self.open().clear()
        self._publish()

    def stats(self) -> dict[str, TierStats]:
        with self._lock:
            return {
                tier: store_tier(counted, 0, self._reused_tokens[tier], 0)
                for tier, counted in self.open().counters().items()
            }

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._close_client()

    def _opened(self) -> StoreClient:
        # A recurrent state belongs to no token.
        of_tokens = [pool for name, pool in self._pools.items() if name != "mamba"]
        config = self.settings.config(sum(p.page_bytes // p.slots_per_page for p in of_tokens))
        sizes = {name: pool.page_bytes for name, pool in self._pools.items()}
        client = StoreClient(config, self._namespace, max(sizes.values()))
        if self._has_metrics:
            from kvflow.integrations.sglang.metrics import TierMetrics

            self._show = TierMetrics(self._rank).show
        log.info(
            "kvflow storage is open",
            model_id=self._namespace[:8].hex(),
            tiers=",".join(client.tiers),
            disk_size=format_size(config.disk_size),
            pages=", ".join(f"{name} {format_size(size)}" for name, size in sizes.items()),
        )
        return client

    def _close_client(self) -> None:
        client, self._client = self._client, None
        self._reused_tokens.clear()
        if client is not None:
            client.close()

    def _pool(self, name: str) -> HostPool:
        if name not in self._pools:
            raise InvalidStateError(f"there is no pool {name!r}; register it before it is used")
        return self._pools[name]

    def _pool_of_tokens(self) -> str | None:
        """The one whose reads count as reused tokens: KV, unless that holds no bytes."""
        return next((name for name, pool in self._pools.items() if pool.page_bytes), None)

    def _move(
        self,
        pool: HostPool,
        hashes: Sequence[str],
        record: collections.deque[Moved],
        work: Callable[[Keys], Mask],
    ) -> list[bool]:
        if not (hashes and pool.page_bytes):
            return [True] * len(hashes)
        began = time.perf_counter()
        moved = work(pool.keys(self._weights(), hashes))
        if count := int(np.count_nonzero(moved)):
            record.append(
                Moved(count, count * pool.page_bytes / (time.perf_counter() - began) / 1e9)
            )
        self._publish()
        return [*moved.tolist()]

    def _publish(self) -> None:
        if self._show is not None:
            with self._lock:
                self._show(self.stats())
