"""What sparse and compressed attention keep beside a layer's keys and values."""

from __future__ import annotations

from collections.abc import Callable

from kvflow.model.hf.fields import Fields
from kvflow.model.hf.patterns import DENSE_HISTORY, INDEXED, SPARSE_HISTORY
from kvflow.model.hf.shapes import History, Shape, State

Buffers = Callable[[Fields, int, str], dict[str, Shape]]
"""A layer's buffers, from its number and type."""


def none(fields: Fields, layer: int, layer_type: str) -> dict[str, Shape]:
    return {}


def _has_indexer(fields: Fields, layer: int, layer_type: str) -> bool:
    """Some layers borrow an earlier one's choice of tokens, and keep no index."""
    every = fields.count_or_none("index_topk_freq") or 1
    offset = fields.get("index_skip_topk_offset")
    offset = 2 if offset is None else fields.count("index_skip_topk_offset", 0)
    pattern = fields.get("index_topk_pattern")
    if layer_type != INDEXED:
        return False
    if isinstance(pattern, str):
        fields = fields.overridden({"index_topk_pattern": list(pattern[: layer + 1])})
    for key in ("indexer_types", "index_topk_pattern"):
        if fields.get(key) is not None:
            if (entry := fields.entry(key, layer)) not in ("full", "shared", "f", "s"):
                raise fields.error(key, f"each entry of {key} must be full or shared")
            return entry in ("full", "f")
    return max(layer - offset + 1, 0) % every == 0


def index_keys(dtype: str | None = None) -> Buffers:
    def buffers(fields: Fields, layer: int, layer_type: str) -> dict[str, Shape]:
        if not _has_indexer(fields, layer, layer_type):
            return {}
        nested = fields.section("sparse_attention_config").count_or_none("sparse_index_dim")
        return {"index": History(nested or fields.count("index_head_dim"), dtype=dtype)}

    return buffers


def pooled_index(width_key: str, ratio_key: str, pending: Callable[[Fields], int]) -> Buffers:
    """One index key for a group of tokens. Those of an unfinished group wait in a state."""

    def buffers(fields: Fields, layer: int, layer_type: str) -> dict[str, Shape]:
        if not _has_indexer(fields, layer, layer_type):
            return {}
        width, ratio = fields.count(width_key), fields.count(ratio_key)
        tail = State(((ratio, width + pending(fields)),), replicated=True)
        return {"index": History(width, ratio), "compressor": tail}

    return buffers


def compressed_history(fields: Fields, layer: int, layer_type: str) -> dict[str, Shape]:
    """DeepSeek V4's. A pending token has a vector and a gate, and sparse entries overlap."""
    if layer_type not in (SPARSE_HISTORY, DENSE_HISTORY):
        return {}
    sparse = layer_type == SPARSE_HISTORY
    ratio = fields.count_or_none("compress_rate_csa" if sparse else "compress_rate_hca")
    rates = fields.section("compress_rates")
    ratio = ratio or (rates.count(layer_type) if rates.values else 4 if sparse else 128)
    widths = {"compressed": fields.count("head_dim")}
    if sparse:
        widths["index"] = fields.count("index_head_dim")
    spans = 2 if sparse else 1
    tails = tuple((spans * ratio, 2 * spans * width) for width in widths.values())
    kept: dict[str, Shape] = {name: History(width, ratio) for name, width in widths.items()}
    return kept | {"compressor": State(tails, replicated=True)}
