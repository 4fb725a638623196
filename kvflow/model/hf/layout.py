"""Works out from a config what each layer keeps."""

from __future__ import annotations

import attrs

from kvflow.errors import ConfigError
from kvflow.model.counts import MAX_LAYERS, MAX_TOKENS
from kvflow.model.hf.families import FAMILIES, FULL, RECURRENT, SLIDING, WRAPPERS, Family
from kvflow.model.hf.fields import Fields, Source, load
from kvflow.model.hf.states import State
from kvflow.textfile import quoted

_BY_HAND = "describe its layers with ModelSpec(name, layers)"
_ACTIVATION_DTYPES = ("float32", "float16", "bfloat16")
_NOTHING = "mlp"
_OTHER_SPELLINGS = {
    "attention": FULL,
    "*": FULL,
    "mamba": RECURRENT,
    "m": RECURRENT,
    "moe": _NOTHING,
    "e": _NOTHING,
    "-": _NOTHING,
}
_UNSUPPORTED = {
    "add_cross_attention": "cross attention",
    "attention_chunk_size": "chunked attention",
    "cross_attention_layers": "cross attention",
    "index_topk": "sparse attention with an index",
    "is_encoder_decoder": "cross attention",
    "kv_sharing_modes": "KV shared between layers",
    "num_kv_shared_layers": "KV shared between layers",
    "per_layer_config": "settings that differ by layer",
    "use_bidirectional_attention": "bidirectional attention",
}


@attrs.frozen
class Heads:
    kv_heads: int
    head_dim: int
    window: int | None


@attrs.frozen
class Latent:
    dim: int


@attrs.frozen
class Layout:
    """A model's cache shapes. A layer that keeps nothing is None."""

    origin: str
    name: str
    layers: tuple[Heads | Latent | State | None, ...]
    max_length: int | None
    stated_dtype: str | None

    def model_dtype(self, remedy: str) -> str:
        """The dtype that the model computes in."""
        if self.stated_dtype is None:
            raise ConfigError(f"{self.origin}: the model's dtype is not stated; {remedy}")
        if self.stated_dtype not in _ACTIVATION_DTYPES:
            raise ConfigError(
                f"{self.origin}: dtype {quoted(self.stated_dtype)} is none of "
                f"{', '.join(_ACTIVATION_DTYPES)}, so it does not describe the cache; {remedy}"
            )
        return self.stated_dtype


def read_layout(source: Source) -> Layout:
    """Read a config, or raise a ConfigError that names what is not understood."""
    top = load(source)
    fields, family = _text_model(top)
    max_length = _max_length(fields, family)
    types = _layer_types(fields, family, max_length)
    shapes = {one: _shape(one, fields, family, max_length) for one in dict.fromkeys(types)}
    layers = tuple(shapes[one] for one in types)
    # A wrapper's dtype comes first: transformers loads its text model in that.
    stated = (part.word(key) for part in (top, fields) for key in ("dtype", "torch_dtype"))
    dtype = next((one for one in stated if one not in ("", "auto")), family.dtype)
    label = top.get("_name_or_path") or top.word("model_type")
    name = f"{label}-{top.digest(repr([one and attrs.astuple(one) for one in layers]))}"
    return Layout(top.origin, name, layers, max_length, dtype)


def _text_model(top: Fields) -> tuple[Fields, Family]:
    fields, model_type = top, top.word("model_type")
    if not model_type:
        raise top.error("model_type", "there is no model_type; give a Hugging Face config.json")
    if model_type in WRAPPERS:
        fields = top.section("text_config")
        if not fields.values:
            raise top.error("model_type", f"a {model_type} config needs its text_config")
        model_type = fields.word("model_type") or WRAPPERS[model_type]
    if model_type not in FAMILIES:
        raise fields.error(
            "model_type", f"the layout of model_type {quoted(model_type)} is not known; {_BY_HAND}"
        )
    for key, feature in _UNSUPPORTED.items():
        for part in (fields, top):
            if part.get(key):
                raise part.error(key, f"{key} asks for {feature}, which is not supported")
    family = FAMILIES[model_type]
    return fields.completed(family.defaults, family.aliases), family


def _max_length(fields: Fields, family: Family) -> int | None:
    limit = fields.count_or_none("max_position_embeddings", MAX_TOKENS)
    if limit is None or family.limit_is_scaled:
        return limit
    rope = fields.section("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")
    if FULL in rope.values:
        rope = rope.section(FULL)
    # The other kinds, such as llama3 and longrope, come with a limit that is already scaled.
    stretches = (rope.word("rope_type") or rope.word("type")) in ("linear", "dynamic", "yarn")
    factor = rope.get("factor")
    if not stretches or factor is None:
        return limit
    if type(factor) not in (int, float) or not 0 < factor <= MAX_TOKENS:
        raise rope.error("factor", f"the rope factor must be above 0, not {quoted(factor)}")
    original = rope.count_or_none("original_max_position_embeddings", MAX_TOKENS) or limit
    return min(max(limit, int(original * factor)), MAX_TOKENS)


def _layer_types(fields: Fields, family: Family, max_length: int | None) -> list[str]:
    total = fields.count_or_none("num_hidden_layers", MAX_LAYERS)
    key, listed = "layer_types", fields.items("layer_types")
    if not listed and family.pattern is None:
        key = "hybrid_override_pattern"
        listed = list(fields.word(key))
        if not listed:
            raise fields.error(key, f"the config needs {key} or layers_block_type")
    if not listed and family.pattern is not None:
        if not family.windowed and _has_window(fields) and _window(fields, max_length):
            raise fields.error(
                "sliding_window",
                "sliding_window is set in a family that has no windows, and engines differ on "
                f"what that means; set it to null, or {_BY_HAND}",
            )
        total = fields.count("num_hidden_layers", 1, MAX_LAYERS)
        return [family.pattern(fields, layer) for layer in range(total)]
    if len(listed) > MAX_LAYERS:
        raise fields.error(key, f"{key} has {len(listed):,} layers; the limit is {MAX_LAYERS:,}")
    if total not in (None, len(listed)):
        raise fields.error(key, f"{key} has {len(listed)} layers, but num_hidden_layers is {total}")
    known = {FULL: True, SLIDING: family.windowed, RECURRENT: family.state, _NOTHING: family.state}
    types = [_OTHER_SPELLINGS.get(word, word) for word in map(str, listed)]
    for layer, layer_type in enumerate(types):
        if not known.get(layer_type):
            cause = f"layer {layer} is {quoted(layer_type)}, which is not known in this family"
            raise fields.error(key, f"{cause}; {_BY_HAND}")
    return types


def _has_window(fields: Fields) -> bool:
    switched_off = "use_sliding_window" in fields.values and not fields.flag("use_sliding_window")
    return fields.get("sliding_window") is not None and not switched_off


def _window(fields: Fields, max_length: int | None) -> int | None:
    window = fields.count("sliding_window", 1, 2**63)
    return window if window < (max_length or MAX_TOKENS) else None


def _shape(
    layer_type: str, fields: Fields, family: Family, max_length: int | None
) -> Heads | Latent | State | None:
    if layer_type == _NOTHING:
        return None
    if layer_type == RECURRENT and family.state:
        return family.state(fields)
    if family.latent:
        return Latent(fields.count("kv_lora_rank") + fields.count("qk_rope_head_dim", 0))
    heads = fields.count("num_attention_heads", 1, 2**16)
    kv_heads = family.kv_heads(fields) or heads
    if heads % kv_heads:
        raise fields.error(
            "num_key_value_heads",
            f"{kv_heads} KV heads do not divide {heads} attention heads; check num_key_value_heads",
        )
    head_dim = fields.count_or_none("head_dim") or fields.count("hidden_size", heads) // heads
    if layer_type == FULL:
        return Heads(kv_heads, head_dim, None)
    if not _has_window(fields):
        cause = "there are sliding_attention layers, but the window is null or switched off"
        raise fields.error("sliding_window", cause)
    return Heads(kv_heads, head_dim, _window(fields, max_length))
