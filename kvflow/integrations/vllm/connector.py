"""vLLM's hooks, passed on to the planner in its scheduler and to a worker on each rank."""

from __future__ import annotations

import logging
import platform
from typing import Any

import attrs
import torch
import vllm
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
)
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.v1.request import RequestStatus

from kvflow.integrations.vllm.blocks import BlockMap, LayerTensor
from kvflow.integrations.vllm.jobs import Answer, Plan
from kvflow.integrations.vllm.planner import Planner
from kvflow.integrations.vllm.settings import Rank, rank_config
from kvflow.integrations.vllm.support import check_cache, check_engine, identity, refuse_if
from kvflow.integrations.vllm.worker import Worker
from kvflow.log import log


@attrs.frozen
class _Orders(KVConnectorMetadata):
    plan: Plan


@attrs.frozen
class _Answers(KVConnectorWorkerMetadata):
    answers: list[Answer]

    def aggregate(self, other: _Answers) -> _Answers:
        return _Answers(self.answers + other.answers)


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


class KVFlowConnector(KVConnectorBase_V1):
    """Gives vLLM kvflow's host, disk and remote tiers. vLLM makes and calls it: docs/vllm.md."""

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_engine(vllm_config)
        check_cache(kv_cache_config)
        _join_vllm_log()
        # Its default would fail a request over a bad page. The scheduler reads it after this.
        vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"
        [self._group] = kv_cache_config.kv_cache_groups
        self._planner: Planner
        self._worker: Worker | None = None
        self._tensors: list[Any] = []
        self._missing_block_ids: set[int] = set()

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> None:
        """Any will do. No other hook runs before vLLM fails on a hybrid model in its own words."""
        check_engine(vllm_config)

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    # In the scheduler.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._planner = Planner(
            gpu_block_pool,
            block_size=self._group.block_size,
            ranks=self._vllm_config.parallel_config.world_size,
            loads=self._kv_transfer_config.is_kv_consumer,
            saves=self._kv_transfer_config.is_kv_producer,
        )

    def may_load_async(self, request: Any) -> bool:
        return self._planner.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._planner.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        block_ids = blocks.get_block_ids()[0] if num_external_tokens else []
        self._planner.allocated(request, block_ids, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> KVConnectorMetadata:
        tables = scheduler_output.kv_connector_block_state
        scheduled = scheduler_output.num_scheduled_tokens
        return _Orders(self._planner.plan(scheduled, lambda one: tables.get_block_ids(one)[0]))

    def update_connector_output(self, connector_output: Any) -> None:
        if (heard := connector_output.kv_connector_worker_meta) is not None:
            self._planner.hear(heard.answers)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        failed = request.status == RequestStatus.FINISHED_ERROR
        self._planner.finished(request, block_ids, failed=failed)
        return False, None

    def has_pending_block_frees(self) -> bool:
        return self._planner.saving

    def has_pending_push_work(self) -> bool:
        """Keeps an idle engine stepping, unless it may be asleep: then a clear waits for a step."""
        may_sleep = self._vllm_config.model_config.enable_sleep_mode
        return self._planner.saving or (self._planner.clearing and not may_sleep)

    def reset_cache(self) -> bool:
        self._planner.clear()
        return True

    # On each rank.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.shutdown()
        config, blocks = self._vllm_config, self._kv_cache_config.num_blocks
        owners = {name for one in self._kv_cache_config.kv_cache_tensors for name in one.layers}
        specs = {name: spec for name, spec in self._group.kv_cache_specs.items() if name in owners}
        self._tensors = [kv_caches[name] for name in specs]  # Copies know only their addresses.
        layers = [_layer_tensor(tensor) for tensor in self._tensors]
        for (name, spec), layer in zip(specs.items(), layers, strict=True):
            refuse_if(
                layer.block_bytes(blocks) != spec.unpadded_page_size_bytes,
                f"layer {name}, which keeps KV outside its tensor",
                "choose another kv_cache_dtype or attention backend",
            )
        device = self._tensors[0].device
        refuse_if(device.type not in ("cpu", "cuda"), f"KV on a {device.type} device")
        refuse_if(device.type == "cuda" and torch.version.hip, "KV on a ROCm device")

        block_map, block_size = BlockMap(layers, blocks), self._group.block_size
        name = identity(
            config,
            vllm=vllm.__version__,
            block_size=block_size,
            layers=[[name, spec.dtype, *self._backend(name)] for name, spec in specs.items()],
            order=block_map.layout,
        )
        tensor_ranks, parallel = get_tp_group(), config.parallel_config
        index = get_pp_group().rank_in_group * tensor_ranks.world_size + tensor_ranks.rank_in_group
        settings = rank_config(
            self._kv_transfer_config.kv_connector_extra_config,
            name,
            Rank(index, parallel.world_size, parallel.data_parallel_index),
            page_bytes=block_map.page_bytes,
            block_size=block_size,
        )
        self._worker = Worker(settings, str(device), block_map)
        if (
            tokens := self._worker.longest_prefix * block_size
        ) < config.model_config.max_model_len - block_size:
            log.warning("host_size limits the prefixes that are kept", longest_tokens=tokens)

    def _backend(self, layer_name: str) -> list[object]:
        """Backends, and on a CPU instruction sets, order the bytes of one shape differently."""
        layer = self._vllm_config.compilation_config.static_forward_context[layer_name]
        return [
            layer.get_attn_backend().get_name(),
            getattr(layer, "isa", None),
            platform.machine(),
        ]

    def _stream(self) -> int | None:
        device = self._tensors[0].device
        return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None

    def bind_connector_metadata(self, connector_metadata: _Orders) -> None:
        """Lookups start here, so that they overlap the forward pass."""
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.look_up(connector_metadata.plan)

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

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        loaded = self._worker.take_loaded() if self._worker else []
        for one in loaded:
            self._missing_block_ids.update(one.missing_block_ids)
        return KVConnectorTransferResults(finished_recving={one.request_id for one in loaded})

    def get_block_ids_with_load_errors(self) -> set[int]:
        missing, self._missing_block_ids = self._missing_block_ids, set()
        return missing

    def build_connector_worker_meta(self) -> KVConnectorWorkerMetadata | None:
        answers = self._worker.take_answers() if self._worker else []
        return _Answers(answers) if answers else None

    def shutdown(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()
        self._tensors = []
