"""SGLang's `HiCacheStorage` calls, in terms of the Backend's."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolName,
    PoolTransferResult,
    l3_page_span,
)
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.observability.metrics_collector import StorageMetrics

from kvflow.errors import InvalidStateError
from kvflow.integrations.sglang import engine
from kvflow.integrations.sglang.backend import KV, Backend, Moved
from kvflow.stats import TierStats


class KVFlowStorage(HiCacheStorage):
    """The class to name for `--hicache-storage-backend dynamic`. SGLang makes one for each rank."""

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, kwargs: Mapping[str, Any] | None = None) -> None:
        self._config = config = storage_config
        self._backend = Backend(
            config.extra_config or {},
            engine.rank_of(config),
            engine.model_of(config),
            engine.current_weights,
            metrics=config.enable_storage_metrics,
        )
        # Where ranks hold the same KV, SGLang has only one write it. The others cannot read that
        # rank's disk, nor the keys of another context rank.
        self.requires_rank_local_backup = (
            self._backend.settings.has_private_store or config.attn_cp_size > 1
        )
        config.extra_config["interface_v1"] = 1  # SGLang reads this next, to choose its calls.

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        config, name = self._config, str(host_pool_name)
        # These are the pools that SGLang has every rank write, whatever the model.
        is_sharded = name == PoolName.MAMBA or (
            name in (PoolName.DRAFT, PoolName.DRAFT_SWA)
            and isinstance(host_pool, MHATokenToKVPoolHost)
        )
        is_replicated = config.is_rank_replicated and not is_sharded
        tensor_rank = None if is_replicated else [config.tp_rank, config.tp_size]
        shard = [tensor_rank, config.pp_rank, config.attn_cp_rank]
        self._backend.add_pool(name, host_pool, shard, torch.arange(l3_page_span(host_pool)))

    def on_host_pools_registered(self) -> None:
        self._backend.open()

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        return self._backend.look_up(keys, prefix=_prefix(extra_info)).pages

    def batch_exists_v2(
        self, keys: Sequence[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> Any:
        hit = self._backend.look_up(keys, pool_transfers or (), _prefix(extra_info))
        by_pool = {name: pages for name, pages in hit.by_pool.items() if pages}
        return PoolTransferResult(hit.pages, by_pool, hit.resumable)

    def batch_get_v1(
        self, keys: Sequence[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._backend.read(KV, keys, host_indices)

    def batch_set_v1(
        self, keys: Sequence[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._backend.write(KV, keys, host_indices, _prefix(extra_info))

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return _by_pool(transfers, self._backend.read)

    def batch_set_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return _by_pool(transfers, partial(self._backend.write, prefix=_prefix(extra_info)))

    def get(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InvalidStateError("kvflow moves pages in the host pool; use the _v1 or _v2 calls")

    batch_get = set = batch_set = get

    def clear(self) -> None:
        """Forget this model's pages in every store, for every process that shares one."""
        self._backend.clear()

    def close(self) -> None:
        self._backend.close()

    def get_stats(self) -> Any:
        """The reads and writes since the last call. The scheduler asks at every step."""
        reads, writes = _drained(self._backend.reads), _drained(self._backend.writes)
        return StorageMetrics(
            prefetch_pgs=[read.pages for read in reads],
            backup_pgs=[write.pages for write in writes],
            prefetch_bandwidth=[read.gigabytes_per_second for read in reads],
            backup_bandwidth=[write.gigabytes_per_second for write in writes],
        )

    def stats(self) -> dict[str, TierStats]:
        """Each store's totals, as in `manager.stats().tiers`."""
        return self._backend.stats()


def _prefix(extra_info: Any) -> Sequence[str]:
    return getattr(extra_info, "prefix_keys", None) or ()


def _by_pool(transfers: Any, move: Callable[..., list[bool]]) -> dict[str, list[bool]]:
    """A pool has one answer, so a failure in its earlier transfer fails its later one."""
    results: dict[str, list[bool]] = {}
    for transfer in transfers:
        so_far = all(results.get(transfer.name, ()))
        moved = move(str(transfer.name), transfer.keys or (), transfer.host_indices)
        results[transfer.name] = moved if so_far else [False] * len(moved)
    return results


def _drained(record: collections.deque[Moved]) -> list[Moved]:
    return [record.popleft() for _ in range(len(record))]
