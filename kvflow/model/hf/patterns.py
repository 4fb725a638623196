"""The type of each layer, for a config that does not list them."""

from __future__ import annotations

from collections.abc import Callable

from kvflow.model.hf.fields import Fields

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
RECURRENT, HYBRID, HYBRID_SLIDING = "linear_attention", "hybrid", "hybrid_sliding"
INDEXED, CROSS, MLP = "indexed_attention", "cross_attention", "mlp"
SPARSE_HISTORY, DENSE_HISTORY = "compressed_sparse_attention", "heavily_compressed_attention"

Pattern = Callable[[Fields, int], str]


def always(layer_type: str) -> Pattern:
    return lambda fields, layer: layer_type


all_full = always(FULL)


def window_if_set(fields: Fields, layer: int) -> str:
    return FULL if fields.get("sliding_window") is None else SLIDING


def full_every(period: int | str, otherwise: str = SLIDING, full: str = FULL) -> Pattern:
    """The last layer of each `period`, which is a number or the field that gives it."""

    def pattern(fields: Fields, layer: int) -> str:
        every = fields.count(period) if isinstance(period, str) else period
        return otherwise if (layer + 1) % every else full

    return pattern


def if_switched_on(pattern: Pattern) -> Pattern:
    def switched(fields: Fields, layer: int) -> str:
        on = fields.flag("use_sliding_window") and fields.get("sliding_window") is not None
        return pattern(fields, layer) if on else FULL

    return switched


def upper_layers(fields: Fields, layer: int) -> str:
    return window_if_set(fields, layer) if layer >= fields.count("max_window_layers", 0) else FULL


def lower_even_layers(fields: Fields, layer: int) -> str:
    return FULL if layer % 2 or layer >= fields.count("max_window_layers", 0) else SLIDING


def has_rope(fields: Fields, layer: int) -> bool:
    if layer < len(listed := fields.items("no_rope_layers")):
        return bool(listed[layer])
    return bool((layer + 1) % fields.count("no_rope_layer_interval"))


def windows_without_rope(fields: Fields, layer: int) -> str:
    return FULL if has_rope(fields, layer) else SLIDING


def chunks_with_rope(fields: Fields, layer: int) -> str:
    chunked = has_rope(fields, layer) and fields.get("attention_chunk_size") is not None
    return CHUNKED if chunked else FULL


def listed_in(key: str, listed_type: str, otherwise: str, first: int = 0) -> Pattern:
    """`key` lists the layers of one type, counted from `first`."""

    def pattern(fields: Fields, layer: int) -> str:
        listed, total = fields.items(key), fields.count("num_hidden_layers")
        if layer == 0 and not (
            len(listed) <= total
            and all(type(one) is int and 0 <= one - first < total for one in listed)
        ):
            raise fields.error(key, f"{key} must list layers from {first} to {first + total - 1}")
        return listed_type if layer + first in listed else otherwise

    return pattern


def looked_up(key: str, types: dict[object, str], *, repeats: bool = False) -> Pattern:
    """`key` has an entry for each layer, in words of the family's own."""

    def pattern(fields: Fields, layer: int) -> str:
        entry = fields.entry(key, layer % max(1, len(fields.items(key))) if repeats else layer)
        if not isinstance(entry, str | int) or entry not in types:
            raise fields.error(key, f"layer {layer} of {key} must be one of {list(types)}")
        return types[entry]

    return pattern


def periodic_attention(fields: Fields, layer: int) -> str:
    phase = layer % fields.count("attn_layer_period")
    return FULL if phase == fields.count("attn_layer_offset", 0) else RECURRENT


def kimi_layers(fields: Fields, layer: int) -> str:
    nested = fields.section("linear_attn_config")
    if not (nested.get("full_attn_layers") and nested.get("kda_layers")):
        raise fields.error("linear_attn_config", "the config needs linear_attn_config's layers")
    nested = nested.overridden({"num_hidden_layers": fields.get("num_hidden_layers")})
    return listed_in("full_attn_layers", FULL, RECURRENT, first=1)(nested, layer)


def lfm2_layers(fields: Fields, layer: int) -> str:
    if fields.get("full_attn_idxs") is None:
        return FULL
    return listed_in("full_attn_idxs", FULL, RECURRENT)(fields, layer)


def gpt_neo_layers(fields: Fields, layer: int) -> str:
    return looked_up("attention_layers", {"global": FULL, "local": SLIDING})(fields, layer)


def minimax_m3_layers(fields: Fields, layer: int) -> str:
    nested = fields.section("sparse_attention_config")
    if nested.get("sparse_attention_freq") is None:
        return FULL
    if not nested.entry("sparse_attention_freq", layer):
        return FULL
    if nested.get(key := "sparse_disable_index_value") and not nested.entry(key, layer):
        raise nested.error(key, f"with this {key}, layer {layer} keeps values that are not read")
    return INDEXED
