"""The rules of single families, which the table of families names."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kvflow.model.counts import MAX_LAYERS
from kvflow.model.hf import patterns
from kvflow.model.hf.family import Changes
from kvflow.model.hf.fields import Fields
from kvflow.model.hf.patterns import FULL, SLIDING
from kvflow.model.hf.screening import BY_HAND
from kvflow.textfile import quoted

_PER_LAYER = {
    *("head_dim", "num_attention_heads", "num_key_value_heads", "sliding_window", "v_head_dim"),
    *("kv_lora_rank", "q_lora_rank", "qk_head_dim", "qk_nope_head_dim", "qk_rope_head_dim"),
}

# KV heads.


def multi_query_heads(fields: Fields) -> int | None:
    return 1 if fields.flag("multi_query") else None


def falcon_heads(fields: Fields) -> int | None:
    if fields.flag("new_decoder_architecture"):
        return fields.count_or_none("num_kv_heads")
    return multi_query_heads(fields)


def dbrx_heads(fields: Fields) -> int:
    return fields.section("attn_config").count("kv_n_heads")


def mpt_heads(fields: Fields) -> int | None:
    nested = fields.section("attn_config")
    if nested.flag("prefix_lm") or nested.word("attn_type") not in ("", "multihead_attention"):
        raise fields.error("attn_config", f"attn_config is not plain causal attention; {BY_HAND}")
    return None


# Fields that differ by layer.


def stated_by_layer(fields: Fields, layer: int, layer_type: str) -> Changes:
    """`per_layer_config`, whose keys are layer numbers that may have leading zeros."""
    stated = fields.section("per_layer_config")
    spellings = (f"{layer:0{digits}}" for digits in range(1, 5))
    changes = stated.section(next((key for key in spellings if key in stated.values), "")).values
    if unknown := sorted(set(changes) - _PER_LAYER):
        cause = f"per_layer_config sets {quoted(unknown[0])}, which is not understood"
        raise fields.error("per_layer_config", f"{cause}; {BY_HAND}")
    return changes


def gemma4_heads(fields: Fields, layer: int, layer_type: str) -> Changes:
    if "per_layer_config" in fields.values or layer_type != FULL:
        return stated_by_layer(fields, layer, layer_type)
    heads = fields.flag("attention_k_eq_v") and fields.count_or_none("num_global_key_value_heads")
    changes = {"num_key_value_heads": heads} if heads else {}
    return {"head_dim": fields.count("global_head_dim"), **changes}


def dots3_latents(fields: Fields, layer: int, layer_type: str) -> Changes:
    if "per_layer_config" in fields.values or layer_type != SLIDING:
        return stated_by_layer(fields, layer, layer_type)
    fields.consulted.update(f"swa_{key}" for key in _PER_LAYER)
    return {key: fields.count(f"swa_{key}") for key in ("kv_lora_rank", "qk_rope_head_dim")}


def mimo_heads(fields: Fields, layer: int, layer_type: str) -> Changes:
    if layer_type != SLIDING:
        return {}
    changes = {"num_key_value_heads": 2 * fields.count("num_key_value_heads")}
    if size := fields.count_or_none("sliding_window_size"):
        changes["sliding_window"] = size + 1
    for key in ("num_key_value_heads", "num_attention_heads", "head_dim", "v_head_dim"):
        if fields.get(f"swa_{key}") not in (None, changes.get(key, fields.get(key))):
            cause = f"swa_{key} is not what transformers builds for this family"
            raise fields.error(f"swa_{key}", f"{cause}; {BY_HAND}")
    return changes


def inkling_heads(fields: Fields, layer: int, layer_type: str) -> Changes:
    if layer_type != patterns.HYBRID_SLIDING:
        return {}
    keys = ("num_attention_heads", "num_key_value_heads", "head_dim")
    return {key: fields.count(f"swa_{key}") for key in keys}


def rope_only_where_used(fields: Fields, layer: int, layer_type: str) -> Changes:
    return {} if patterns.has_rope(fields, layer) else {"qk_rope_head_dim": 0}


# Layers that read another's KV.


def last_of_its_type(fields: Fields, types: Sequence[str], layer: int) -> int:
    """Gemma's upper layers read the last layer of their own type that has KV."""
    key = "num_kv_shared_layers"
    first = len(types) - (fields.count(key, 0, len(types) - 1) if fields.get(key) else 0)
    if layer < first:
        return layer
    for owner in reversed(range(first)):
        if types[owner] == types[layer]:
            return owner
    raise fields.error(key, f"{key} leaves no {types[layer]} layer with KV of its own")


def listed_source(fields: Fields, types: Sequence[str], layer: int) -> int:
    key = "kv_source_layers"
    source = fields.entry(key, layer)
    if type(source) is not int or not 0 <= source <= layer or types[source] != types[layer]:
        raise fields.error(key, f"{key} must give layer {layer} itself, or an earlier one like it")
    return source


def unshared(fields: Fields, types: Sequence[str], layer: int) -> int:
    """Mistral Large 4's layers that share KV keep index keys of their own."""
    key = "kv_source_layers"
    if fields.get(key) is not None and fields.entry(key, layer) != layer:
        raise fields.error(key, f"{key} shares KV between layers with an index; {BY_HAND}")
    return layer


# Layers that run more than once.


def twice(fields: Fields, layers: range) -> Sequence[int]:
    return [layer for layer in layers for _ in range(2)]


def loops(
    core: Callable[[Fields], tuple[int, int]], passes: str
) -> Callable[[Fields, range], Sequence[int]]:
    """Each further pass through the `core` has slots of its own, after those of all the layers."""

    def slots(fields: Fields, layers: range) -> Sequence[int]:
        again = layers[slice(*core(fields))]
        return [*layers, *list(again) * (fields.count(passes, 1, MAX_LAYERS // len(layers)) - 1)]

    return slots


def dory_layers(fields: Fields) -> Changes:
    """Its files count each layer's attention and its MLP apart."""
    if fields.word("recurrent_kv_cache_mode") not in ("", "per_loop"):
        raise fields.error("recurrent_kv_cache_mode", "recurrent_kv_cache_mode must be per_loop")
    if patterns.MLP not in (listed := fields.items("layer_types")):
        return {}
    counts = ("num_hidden_layers", "n_input_layers", "n_recurrent_layers")
    return {"layer_types": listed[::2], **{key: fields.count(key, 0) // 2 for key in counts}}


def dory_core(fields: Fields) -> tuple[int, int]:
    start = fields.count("n_input_layers", 0)
    return start, start + fields.count("n_recurrent_layers")


def inkling_core(fields: Fields) -> tuple[int, int]:
    return fields.count("loop_layer_index_start"), fields.count("loop_layer_index_end")


# Whole configs.


def gemma4_layers(fields: Fields) -> Changes:
    """transformers makes the last layer full attention, whatever the config says."""
    key = "use_bidirectional_attention"
    if fields.get(key) not in (None, False, "vision"):
        raise fields.error(key, f"{key} makes KV depend on later tokens, so it cannot be reused")
    total = fields.count("num_hidden_layers", 1, MAX_LAYERS)
    listed = fields.items("layer_types") or [
        patterns.full_every(6)(fields, n) for n in range(total)
    ]
    return {"layer_types": [*listed[:-1], FULL]}


def deepseek_v4_vector(fields: Fields) -> Changes:
    """One vector is both the key and the value of its only KV head."""
    fields.count("num_key_value_heads", 1, 1)
    return {"kv_lora_rank": fields.count("head_dim"), "qk_rope_head_dim": 0}


def zamba_sizes(fields: Fields) -> Changes:
    heads = fields.count("num_attention_heads")
    dim = fields.count_or_none("head_dim") or 2 * fields.count("hidden_size", heads) // heads
    return {"head_dim": dim, "mamba_head_dim": "auto"}


def without_mtp_layers(fields: Fields) -> Changes:
    """Step's files list the types of its draft layers too."""
    total, listed = fields.count("num_hidden_layers"), fields.items("layer_types")
    drafts = fields.get("num_nextn_predict_layers")
    return {"layer_types": listed[:total]} if len(listed) - total == drafts else {}


def bailing_sizes(fields: Fields) -> Changes:
    """A config that transformers has saved states these too, and what it states then counts."""
    sources = {
        "linear_head_dim": "head_dim",
        "linear_num_heads": "num_attention_heads",
        "linear_conv_kernel_dim": "short_conv_kernel_size",
    }
    return {key: fields.count_or_none(key) or fields.count(sources[key]) for key in sources}


def dots3_layers(fields: Fields) -> Changes:
    """Its published files call an indexed layer full attention."""
    indexed = fields.get("use_dsa")
    if indexed is None and "per_layer_config" in fields.values:
        return {}
    old, new = (patterns.INDEXED, FULL) if indexed is False else (FULL, patterns.INDEXED)
    return {"layer_types": [new if one == old else one for one in fields.items("layer_types")]}


def half_window(fields: Fields) -> Changes:
    half = fields.count("local_attention", 2) // 2
    return {"sliding_window": fields.count_or_none("sliding_window") or half}


def needs_indexer_types(fields: Fields) -> Changes:
    fields.entry("indexer_types", 0)
    return {}


def rope_pair(fields: Fields) -> int:
    """The cosines and sines that wait with each pending index key."""
    key = "partial_rotary_factor"
    share = fields.section("rope_parameters").get(key) or fields.get(key) or 1
    if type(share) not in (int, float) or not 0 < share <= 1:
        raise fields.error(key, f"{key} must be above 0 and at most 1")
    return 2 * int(fields.count("head_dim") * share)
