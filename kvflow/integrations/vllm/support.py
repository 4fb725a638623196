"""Which engines the connector serves, and what makes two engines' pages the same."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

from kvflow.errors import ConfigError

_HASHES = ("sha256", "sha256_cbor")
_DRAFTERS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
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
    refuse_if(model.is_hybrid or model.is_attention_free, "models with recurrent (Mamba) layers")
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
    drafter = config.speculative_config and config.speculative_config.method
    refuse_if(
        drafter and drafter not in _DRAFTERS_WITHOUT_KV,
        f"speculative decoding with {drafter}",
        f"use one of {', '.join(_DRAFTERS_WITHOUT_KV)}",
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


def check_cache(config: Any) -> None:
    """`config` is a KVCacheConfig."""
    groups = config.kv_cache_groups
    refuse_if(len(groups) != 1, f"a model with {len(groups)} KV cache groups")
    [group] = groups
    kind = group.manager_cls.__name__
    refuse_if(
        kind == "SlidingWindowManager",
        "a model whose every layer has a sliding window",
        f"pass --disable-sliding-window, or {_NO_CONNECTOR}",
    )
    refuse_if(kind != "FullAttentionManager", f"layers that vLLM keeps with its {kind}")
    refuse_if(
        group.host_resident or not group.enable_kv_transfer, "a KV cache that vLLM cannot transfer"
    )
    refuse_if(
        config.hash_block_size not in (None, group.block_size),
        "a prefix_match_unit below the block size",
        "leave it unset",
    )


def identity(config: Any, **layout: Any) -> str:
    """A digest of all that decides a page's bytes, apart from its tokens and its rank."""
    model, parallel = config.model_config, config.parallel_config
    architecture = model.hf_config.to_dict()
    for name in ("transformers_version", "_name_or_path"):
        architecture.pop(name, None)
    text = json.dumps(architecture, default=str)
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
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()


def _revision(model: Any) -> object:
    """A hub model's commit. Local weights have none, so their files' sizes and times stand in."""
    if model.revision is not None:
        return getattr(model.revision, "resolved", model.revision)
    if commit := getattr(model.hf_config, "_commit_hash", None):
        return commit
    path = Path(model.model)
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    weights = [one for one in files if one.suffix in _WEIGHT_SUFFIXES and one.is_file()]
    return [(one.name, one.stat().st_size, one.stat().st_mtime_ns) for one in weights]
