"""The connector's metrics and KV events, in vLLM's own types."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash, to_event_extra_keys

from kvflow.integrations.vllm import metrics
from kvflow.integrations.vllm.messages import FIRST_STORE, HOST
from kvflow.integrations.vllm.prefixes import Group, Prefix, Prefixes
from kvflow.integrations.vllm.tiers import Chosen
from kvflow.stores.store import Keys

_MEDIA = {HOST: MEDIUM_CPU, FIRST_STORE: MEDIUM_STORAGE}


class Stats(KVConnectorStats):
    data: metrics.Figures

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Stats) -> Stats:
        self.data = metrics.merged(self.data, other.data)
        return self

    def reduce(self) -> dict[str, int | float]:
        return metrics.summary(self.data)

    def is_empty(self) -> bool:
        return not self.data


class Series(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        kinds: dict[str, tuple[Any, str, dict[str, Any]]] = {
            metrics.COUNTER: (self._counter_cls, "inc", {}),
            metrics.GAUGE: (self._gauge_cls, "set", {"multiprocess_mode": "mostrecent"}),
            metrics.HISTOGRAM: (self._histogram_cls, "observe", {"buckets": metrics.BUCKETS}),
        }
        self._series = {}
        for name, (kind, labels, help) in metrics.SERIES.items():
            make, method, options = kinds[kind]
            names = [*self._labelnames, *labels.split()]
            made = make(name=f"vllm:kvflow_{name}", documentation=help, labelnames=names, **options)
            self._series[name] = made, method

    def observe(self, transfer_stats_data: metrics.Figures, engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for name, values in transfer_stats_data.items():
            series, method = self._series[name]
            for labels, value in values.items():
                record = getattr(series.labels(*engine, *labels.split()), method)
                for one in value if isinstance(value, list) else [value]:
                    record(one)


def _each(keys: Keys) -> list[bytes]:
    found: list[bytes] = keys.view("V32").ravel().tolist()
    return found


class Events:
    """Describes our pages as vLLM does its own blocks, each once. `cache` is its KVCacheManager."""

    def __init__(self, cache: Any, prefixes: Prefixes) -> None:
        self._cache, self._prefixes = cache, prefixes
        self._events: list[Any] = []
        self._announced: dict[int, dict[bytes, tuple[int, Any]]] = {place: {} for place in _MEDIA}

    def take(self) -> list[Any]:
        events, self._events = self._events, []
        return events

    def stored(self, place: int, request: Any, prefix: Prefix, rows: Chosen) -> None:
        announced = self._announced[place]
        rows = rows[[key not in announced for key in _each(prefix.keys[rows])]]
        for group in self._prefixes.groups:
            own = rows[prefix.groups[rows] == group.number]
            pages = zip(self._prefixes.indexes(prefix, own, group), _each(prefix.keys[own]))  # noqa: B905
            for _, numbered in itertools.groupby(enumerate(pages), lambda one: one[1][0] - one[0]):
                indexes, keys = zip(*(page for _, page in numbered), strict=True)
                event = self._stored(_MEDIA[place], request, group, indexes[0], indexes[-1] + 1)
                hashes = ((group.number, one) for one in event.block_hashes)
                announced.update(zip(keys, hashes, strict=True))
                self._events.append(event)

    def removed(self, place: int, keys: Keys) -> None:
        self._remove(place, _each(keys))

    def cleared(self) -> None:
        for place, announced in self._announced.items():
            self._remove(place, list(announced))

    def _remove(self, place: int, keys: list[bytes]) -> None:
        by_group = defaultdict(list)
        for key in keys:
            if found := self._announced[place].pop(key, None):
                by_group[found[0]].append(found[1])
        self._events += (
            BlockRemoved(block_hashes=hashes, medium=_MEDIA[place], group_idx=group)
            for group, hashes in by_group.items()
        )

    def _stored(self, medium: str, request: Any, group: Group, first: int, end: int) -> Any:
        pool, size, adapter = self._cache.block_pool, group.block_size, request.lora_request
        starts = range(first * size, end * size, size)

        def hash_at(tokens: int) -> Any:
            depth = tokens // self._prefixes.hash_tokens
            return maybe_convert_block_hash(request.block_hashes[depth - 1]) if depth else None

        extra_keys, media = [], 0
        for start in starts:
            keys, media = pool.generate_event_extra_keys(request, start, start + size, media)
            extra_keys.append(keys)
        ahead = [pool.get_lookahead_token_ids(request, start + size) for start in starts]
        kind, window = self._cache.kv_cache_event_metadata[group.number]
        return BlockStored(
            block_hashes=[hash_at(start + size) for start in starts],
            parent_block_hash=hash_at(starts.start),
            token_ids=request.all_token_ids[starts.start : starts.stop],
            block_size=size,
            lora_id=adapter and adapter.adapter_id,
            medium=medium,
            lora_name=adapter and adapter.name,
            extra_keys=to_event_extra_keys(extra_keys),
            group_idx=group.number,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
            lookahead_token_ids=ahead if pool.num_hash_lookahead_tokens else None,
        )
