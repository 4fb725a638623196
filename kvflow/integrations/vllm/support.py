"""Which engines the connector serves, and what makes two engines' pages the same."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

import attrs

from kvflow.errors import ConfigError
from kvflow.integrations.deployment import weight_files
from kvflow.integrations.vllm.prefixes import Group

_HASHES = ("sha256", "sha256_cbor")
_DRAFTERS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")
_MEDIA_SETTINGS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "video_pruning_rate",
    "video_pruning_method",
    "mm_encoder_attn_dtype",
)
_NO_CONNECTOR = "run without the connector"


def refuse_if(condition: object, what: str, remedy: str = _NO_CONNECTOR) -> None:
    if condition:
        raise ConfigError(f"KVFlowConnector cannot serve {what}; {remedy}")


def check_engine(config: Any) -> None:
    """`config` is a VllmConfig."""
    model, parallel = config.model_config, config.parallel_config
    refuse_if(model.is_encoder_decoder, "encoder-decoder models")
    refuse_if(config.diffusion_config, "diffusion models")
    refuse_if(not model.is_prefix_caching_supported, "models that cannot reuse a prefix")
    refuse_if(
        parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1,
        "context parallelism",
        "use tensor or pipeline parallelism",
    )
    refuse_if(
        parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1,
        "several ranks under external_launcher, whose schedulers would disagree",
        "use the mp or ray executor",
    )
    algorithm = config.cache_config.prefix_caching_hash_algo
    refuse_if(
        algorithm not in _HASHES,
        f"prefix_caching_hash_algo={algorithm}, under which two prompts could share a key",
        f"use {' or '.join(_HASHES)}",
    )
    settings = config.kv_transfer_config.kv_connector_extra_config
    refuse_if(
        config.weight_transfer_config and (settings.get("disk_path") or settings.get("remote_url")),
        "weight_transfer_config with tiers that outlive the weights",
        "leave out disk_path and remote_url",
    )


def hashes_media(config: Any) -> bool:
    """With both of these caches off, vLLM only numbers media, from 1 in every process."""
    media = config.model_config.multimodal_config
    return bool(
        not media or media.mm_processor_cache_gb or config.cache_config.enable_prefix_caching
    )


def cache_groups(config: Any, caching: bool) -> list[Group]:
    """The groups that a hit needs, from a KVCacheConfig. vLLM rebuilds the others by itself."""
    groups = []
    for number, group in enumerate(config.kv_cache_groups):
        refuse_if(
            group.host_resident or not group.enable_kv_transfer,
            "a KV cache that vLLM cannot transfer",
        )
        if not group.prefix_cacheable:
            continue
        kind, params = group.manager_cls.__name__, group.manager_config.params
        found = Group(number, group.block_size)
        if kind == "SlidingWindowManager":
            # A drafter that looks further back needs blocks that vLLM does not cache.
            sparse = caching and not params.extra_retained_tokens
            found = attrs.evolve(found, reach=group.sliding_window_reach, sparse=sparse)
        elif kind == "ChunkedLocalAttentionManager":
            found = attrs.evolve(found, chunk=params.attention_chunk_size)
        elif kind == "MambaManager":
            refuse_if(
                not caching,
                "recurrent layers whose state vLLM does not cache",
                "pass --enable-prefix-caching",
            )
            found = attrs.evolve(found, reach=1, sparse=True)
        else:
            refuse_if(kind != "FullAttentionManager", f"layers that vLLM keeps with its {kind}")
        groups.append(found)
    refuse_if(not groups, "a model that has no KV to reuse")
    return groups


def identity(config: Any, **layout: Any) -> str:
    """A digest of all that decides a page's bytes, apart from its tokens and its rank."""
    model, parallel = config.model_config, config.parallel_config
    text = _architecture(model)
    facts = {
        "name": [model.model, model.model_weights],
        "revision": _revision(model),
        "architecture": text,
        # These kinds of RoPE are scaled by the longest sequence.
        "length": model.max_model_len if "longrope" in text or '"dynamic"' in text else None,
        "window": model.disable_sliding_window,
        "random_weights": config.load_config.load_format == "dummy" and [model.seed],
        "dtype": model.dtype,
        "quantization": [model.quantization, model.quantization_config],
        "kv_dtype": [
            config.cache_config.cache_dtype,
            config.cache_config.kv_cache_dtype_skip_layers,
        ],
        "media": [getattr(model.multimodal_config, name, None) for name in _MEDIA_SETTINGS],
        "parallel": [parallel.tensor_parallel_size, parallel.pipeline_parallel_size],
        "layout": layout,
    }
    if (drafter := config.speculative_config) and drafter.method not in _DRAFTERS_WITHOUT_KV:
        facts["drafter"] = [drafter.method, drafter.subfolder, drafter.num_speculative_tokens]
        if draft := drafter.draft_model_config:
            facts["draft"] = [
                draft.model,
                _revision(draft),
                _architecture(draft),
                draft.quantization,
            ]
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()


def _architecture(model: Any) -> str:
    fields = model.hf_config.to_dict()
    for name in ("transformers_version", "_name_or_path"):
        fields.pop(name, None)
    return json.dumps(fields, default=str)


def _revision(model: Any) -> object:
    if model.revision is not None:
        return getattr(model.revision, "resolved", model.revision)
    if commit := getattr(model.hf_config, "_commit_hash", None):
        return commit
    return weight_files(Path(model.model))
