"""vLLM's hooks, passed on to the planner in its scheduler and to a worker on each rank."""

from __future__ import annotations

import logging
import math
import platform
from collections import Counter
from typing import Any

import attrs
import torch
import vllm
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.v1.kv_offload.cpu.hints import parse_cpu_actions
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from kvflow.integrations.deployment import Rank
from kvflow.integrations.vllm.blocks import BlockMap, LayerTensor
from kvflow.integrations.vllm.messages import Greeting, Plan, Report
from kvflow.integrations.vllm.observing import Events, Series, Stats
from kvflow.integrations.vllm.planner import Planner
from kvflow.integrations.vllm.prefixes import Prefixes
from kvflow.integrations.vllm.settings import Settings
from kvflow.integrations.vllm.support import (
    cache_groups,
    check_engine,
    hashes_media,
    identity,
    refuse_if,
)
from kvflow.integrations.vllm.tiers import Tiers
from kvflow.integrations.vllm.worker import Worker
from kvflow.log import log
from kvflow.sizes import format_size

_SOURCES = {"host": CacheHitSource.HOST, "disk": CacheHitSource.DISK}


@attrs.frozen
class _Hello(KVConnectorHandshakeMetadata):
    greeting: Greeting
    alone: bool
    """False inside a MultiConnector, which only a rank can tell."""


@attrs.frozen
class _Orders(KVConnectorMetadata):
    plan: Plan


@attrs.frozen
class _Reports(KVConnectorWorkerMetadata):
    reports: list[Report]

    def aggregate(self, other: _Reports) -> _Reports:
        return _Reports(self.reports + other.reports)


def _layer_tensor(tensor: Any) -> LayerTensor:
    item_bytes = tensor.element_size()
    strides = tuple(stride * item_bytes for stride in tensor.stride())
    return LayerTensor(tensor.data_ptr(), tuple(tensor.shape), strides, item_bytes)


def _join_vllm_log() -> None:
    """vLLM configures only its own logger, and a fault in a tier should be seen."""
    ours = logging.getLogger("kvflow")
    handlers = [*ours.handlers, *logging.getLogger().handlers]
    if all(isinstance(handler, logging.NullHandler) for handler in handlers):
        for handler in logging.getLogger("vllm").handlers:
            ours.addHandler(handler)


class KVFlowConnector(KVConnectorBase_V1, SupportsHMA):
    """Gives vLLM kvflow's host, disk and remote tiers. vLLM makes and calls it: docs/vllm.md."""

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_engine(vllm_config)
        self._settings = Settings.of(self._kv_transfer_config.kv_connector_extra_config)
        groups = cache_groups(kv_cache_config, vllm_config.cache_config.enable_prefix_caching)
        self._prefixes = Prefixes(
            groups,
            kv_cache_config.hash_block_size or math.gcd(*(one.block_size for one in groups)),
            math.lcm(*(one.block_size for one in kv_cache_config.kv_cache_groups)),
        )
        # vLLM can keep the start of a failed load only if that is all that the rest needs.
        self._keeps_starts = len(kv_cache_config.kv_cache_groups) == 1 and groups[0].full
        _join_vllm_log()
        # Its default would fail a request over a bad page. The scheduler reads it after this.
        vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"
        self._planner: Planner
        self._events: Events | None = None
        self._worker: Worker | None = None
        self._tensors: list[Any] = []
        self._missing_blocks: set[int] = set()

    # Before the engine starts.

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """The only hook that runs before the model loads."""
        Settings.of(kv_transfer_config.kv_connector_extra_config)
        return super().kv_cache_access(kv_transfer_config)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> None:
        """Any will do, and to ask for another would put stored pages out of reach."""
        check_engine(vllm_config)

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> Series:
        return Series(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, _Hello]) -> None:
        if hasattr(self, "_planner"):  # vLLM asks again after each sleep.
            return
        cache, roles = self._kv_cache_manager, self._kv_transfer_config
        self._events = Events(cache, self._prefixes) if cache.enable_kv_cache_events else None
        greetings = [one.greeting for one in metadata.values()]
        tiers = Tiers(greetings, self._prefixes, self._settings.eviction, self._events)
        self._planner = planner = Planner(
            cache,
            self._prefixes,
            tiers,
            self._settings,
            loads=roles.is_kv_consumer,
            saves=roles.is_kv_producer,
            media=hashes_media(self._vllm_config),
            # vLLM stops if two connectors answer a proxy, and the other is there for that.
            hands_off=all(one.alone for one in metadata.values()),
        )
        reset = cache.reset_prefix_cache

        def reset_under_saves() -> Any:
            with planner.holding_nothing():
                return reset()

        # vLLM refuses while any block is held, and tells a connector only afterwards.
        cache.reset_prefix_cache = reset_under_saves
        init_logger("vllm.kvflow").info("%s", self._described(tiers))

    def _described(self, tiers: Tiers) -> str:
        parts = [f"host {format_size(tiers.slots * tiers.slot_bytes)} ({tiers.slots:,} pages)"]
        for name in tiers.names[2:]:
            usages = [one.counters[name].usage for one in tiers.greetings]
            size = sum(usage.capacity_bytes for usage in usages)
            parts.append(f"{name} {format_size(size)} ({usages[0].pages:,} held)" if size else name)
        copies = max(one.copies_per_page for one in tiers.greetings)
        return (
            f"kvflow is ready: {', '.join(parts)}; ranks={len(tiers.greetings)} "
            f"groups={len(self._prefixes.groups)} hit_tokens={self._prefixes.unit} "
            f"layout={self._kv_cache_config.kv_cache_layout} copies_per_block={copies} "
            f"identity={tiers.identity}"
        )

    def on_new_request(self, request: Any) -> None:
        if (hints := request.kv_hints) is not None:
            self._planner.hinted(request, hints.message_id, *parse_cpu_actions(hints))

    def may_load_async(self, request: Any) -> bool:
        return self._planner.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._planner.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._planner.allocated(request, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[Any, int]:
        sources: Counter[Any] = Counter()
        for tier, tokens in self._planner.sources(request).items():
            sources[_SOURCES.get(tier, CacheHitSource.EXTERNAL_UNSPECIFIED)] += tokens
        return dict(sources) if num_external_tokens else {}

    def build_connector_meta(self, scheduler_output: Any) -> KVConnectorMetadata:
        return _Orders(self._planner.plan(scheduler_output.num_scheduled_tokens))

    def update_connector_output(self, connector_output: Any) -> None:
        if (heard := connector_output.kv_connector_worker_meta) is not None:
            self._planner.tiers.hear(heard.reports)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        failed = request.status == RequestStatus.FINISHED_ERROR
        return False, self._planner.finished(request, failed=failed)

    request_finished_all_groups = request_finished

    def has_pending_block_frees(self) -> bool:
        return self._planner.will_free_blocks

    def has_pending_push_work(self) -> bool:
        """Keeps an idle engine stepping, unless it may be asleep: then a clear waits for a step."""
        may_sleep = self._vllm_config.model_config.enable_sleep_mode
        return self._planner.busy or (self._planner.tiers.clearing and not may_sleep)

    def reset_cache(self) -> bool:
        self._planner.tiers.clear()
        return True

    def take_events(self) -> list[Any]:
        return self._events.take() if self._events else []

    def get_kv_connector_stats(self) -> Stats | None:
        if self.role is KVConnectorRole.SCHEDULER and (found := self._planner.tiers.take_figures()):
            return Stats(found)
        return None

    # On each rank.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.shutdown()
        config, cache = self._vllm_config, self._kv_cache_config
        owners = {name for one in cache.kv_cache_tensors for name in one.layers}
        self._tensors = [kv_caches[name] for name in owners]  # Copies know only their addresses.
        device = self._tensors[0].device
        refuse_if(device.type not in ("cpu", "cuda"), f"KV on a {device.type} device")
        refuse_if(device.type == "cuda" and torch.version.hip, "KV on a ROCm device")

        layers, facts = {}, []
        for group in self._prefixes.groups:
            specs = cache.kv_cache_groups[group.number].kv_cache_specs
            specs = {name: spec for name, spec in specs.items() if name in owners}
            layers[group.number] = own = [_layer_tensor(kv_caches[name]) for name in specs]
            for (name, spec), layer in zip(specs.items(), own, strict=True):
                refuse_if(
                    layer.block_bytes(cache.num_blocks) != spec.real_page_size_bytes,
                    f"layer {name}, which keeps KV outside its tensor",
                    "choose another kv_cache_dtype or attention backend",
                )
            facts.append(
                {
                    "block_size": group.block_size,
                    "layers": [self._layer_facts(name, spec) for name, spec in specs.items()],
                    "order": [layer.order(cache.num_blocks) for layer in own],
                }
            )
        several = {"groups": facts, "hash_tokens": self._prefixes.hash_tokens}
        layout = facts[0] if self._keeps_starts else several
        tensor_ranks, parallel = get_tp_group(), config.parallel_config
        index = get_pp_group().rank_in_group * tensor_ranks.world_size + tensor_ranks.rank_in_group
        self._worker = Worker(
            self._settings,
            identity(config, vllm=vllm.__version__, **layout),
            Rank(index, parallel.world_size, parallel.data_parallel_index),
            self._prefixes,
            BlockMap(layers, cache.num_blocks),
            str(device),
        )

    def _layer_facts(self, name: str, spec: Any) -> list[object]:
        """Backends, and on a CPU instruction sets, order the bytes of one shape differently."""
        layer = self._vllm_config.compilation_config.static_forward_context[name]
        return [
            name,
            (spec.dtypes, spec.shapes, spec.state_alignment)
            if hasattr(spec, "shapes")
            else spec.dtype,
            layer.get_attn_backend().get_name(),
            getattr(layer, "isa", None),
            platform.machine(),
        ]

    def get_handshake_metadata(self) -> _Hello | None:
        outermost = get_kv_transfer_group() if has_kv_transfer_group() else self
        if outermost._kv_transfer_config.kv_load_failure_policy != "recompute":
            log.warning(
                "a page that cannot be loaded will fail its request; set kv_load_failure_policy "
                'to "recompute" beside "kv_connector": "MultiConnector"'
            )
        return _Hello(self._worker.greeting, outermost is self) if self._worker else None

    def _stream(self) -> int | None:
        device = self._tensors[0].device
        return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None

    def bind_connector_metadata(self, connector_metadata: _Orders) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.begin(connector_metadata.plan)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._worker and (plan := self._get_connector_metadata().plan).loads:
            self._worker.load(plan, self._stream())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its whole load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """All layers are saved together, after the forward pass."""

    def wait_for_save(self) -> None:
        if self._worker and (plan := self._get_connector_metadata().plan).saves:
            self._worker.save(plan, self._stream())
        if self._worker and plan.idle:
            self._worker.pause()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        results = KVConnectorTransferResults()
        for one in self._worker.take_loaded() if self._worker else []:
            results.finished_recving.add(one.request_id)
            if self._keeps_starts:
                self._missing_blocks.update(one.missing_blocks)
            elif one.missing_blocks:
                results.failed_recving.add(one.request_id)
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        missing, self._missing_blocks = self._missing_blocks, set()
        return missing

    def build_connector_worker_meta(self) -> KVConnectorWorkerMetadata | None:
        reports = self._worker.take_reports() if self._worker else []
        return _Reports(reports) if reports else None

    def unregister_kv_caches(self) -> None:
        """vLLM is about to unmap its memory."""
        if self._worker:
            self._worker.settle()

    def shutdown(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()
        self._tensors = []
