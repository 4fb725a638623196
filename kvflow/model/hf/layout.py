"""Works out from a config what each layer keeps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from kvflow.errors import ConfigError
from kvflow.model.counts import MAX_LAYERS, MAX_TOKENS
from kvflow.model.dtypes import DTYPE_BITS, dtype_name
from kvflow.model.hf import patterns
from kvflow.model.hf.families import FAMILIES, FLAT, OTHER_NAMES, REFUSED, WRAPPERS
from kvflow.model.hf.family import COMMON, Family
from kvflow.model.hf.fields import Fields, Source, load
from kvflow.model.hf.patterns import FULL, MLP, RECURRENT, SLIDING
from kvflow.model.hf.quantization import stated_kv_dtype
from kvflow.model.hf.screening import BY_HAND, screen, screen_wrapper
from kvflow.model.hf.seq2seq import COMPOSITES, ENCODER_DECODERS
from kvflow.model.hf.shapes import NOTHING, Cross, Dtypes, Heads, Latent, Shape, Shared, StatePart
from kvflow.textfile import quoted

KNOWN = {**FAMILIES, **ENCODER_DECODERS}

_ACTIVATION_DTYPES = ("float32", "float16", "bfloat16")
_SHORT_DTYPE_NAMES = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "fp4": "float4_e2m1fn",
}
_OTHER_SPELLINGS = {
    "attention": FULL,
    "*": FULL,
    "mamba": RECURRENT,
    "m": RECURRENT,
    "moe": MLP,
    "e": MLP,
    "-": MLP,
    **dict.fromkeys(
        ("deepseek_sparse_attention", "qwen_sparse_attention", "minimax_m3_sparse"),
        patterns.INDEXED,
    ),
}
_WINDOWED = (SLIDING, patterns.HYBRID_SLIDING, patterns.SPARSE_HISTORY, patterns.DENSE_HISTORY)
_TEXT_SECTIONS = ("text_config", "thinker_config", "llm_config", "language_config")
_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads")
_GENERATORS = ("causallm", "conditionalgeneration", "lmheadmodel")


@attrs.frozen
class Layout:
    """A model's cache shapes."""

    top: Fields
    name: str
    layers: tuple[Shape, ...]
    max_length: int | None
    max_encoder_length: int | None
    stated_dtype: str | None

    def dtypes(self, asked: object) -> Dtypes:
        if isinstance(asked, str) and asked.lower() == "auto":
            asked, _ = stated_kv_dtype(self.top) or (None, None)
        if asked is None:
            kv = self._model_dtype("give the KV's dtype, such as bfloat16")
        else:
            kv = kv_dtype_name(asked)
        remedy = f"recurrent state is not {kv}, so set it there"
        return Dtypes(kv, lambda: kv if DTYPE_BITS[kv] >= 16 else self._model_dtype(remedy))

    def _model_dtype(self, remedy: str) -> str:
        """The dtype that the model computes in."""
        if self.stated_dtype is None:
            raise ConfigError(f"{self.top.origin}: the model's dtype is not stated; {remedy}")
        if self.stated_dtype not in _ACTIVATION_DTYPES:
            raise ConfigError(
                f"{self.top.origin}: dtype {quoted(self.stated_dtype)} is none of "
                f"{', '.join(_ACTIVATION_DTYPES)}, so it does not describe the cache; {remedy}"
            )
        return self.stated_dtype


def kv_dtype_name(dtype: object) -> str:
    return dtype_name(_SHORT_DTYPE_NAMES.get(str(dtype).lower(), dtype))


def hf_state_parts(source: Source, *, dtype: object = None) -> dict[int, tuple[StatePart, ...]]:
    """By layer number, the tensors that fill `state_bytes`: convolution, then recurrent state."""
    layout = read_layout(source)
    dtypes = layout.dtypes(dtype)
    parts = (shape.state_parts(dtypes) for shape in layout.layers)
    return {number: found for number, found in enumerate(parts) if found}


def read_layout(source: Source) -> Layout:
    """Read a config, or raise a ConfigError that names what is not understood."""
    top = load(source)
    wrappers, fields, model_type = _text_model(top)
    family = KNOWN.get(model_type, COMMON)
    if new := family is COMMON:
        _check_generates(fields if fields.items("architectures") else top)
    if wrappers and wrappers[-1].word("model_type") not in WRAPPERS:
        # Its own code may fill in what its text model leaves out, with sizes of its own.
        sure = {key: value for key, value in family.defaults.items() if key not in _SIZES}
        family = family.but(defaults=sure)
    fields = fields.completed(family.defaults, family.aliases)
    fields = fields.overridden(family.derived(fields))
    cross = family.cross(fields) or (bool(wrappers) and top.word("model_type") in COMPOSITES)
    if cross:
        for part in (*wrappers, fields):
            part.consulted.update(("is_encoder_decoder", "add_cross_attention"))
    max_length = _max_length(fields, family)
    types = _layer_types(fields, family, max_length)
    numbers = range(len(types))
    layers = [_shape(fields, family, types, number, max_length, cross) for number in numbers]
    if family.passes:
        layers = [layers[number] for number in family.passes(fields, numbers)]
    encoded = None
    if cross and family.encoder_limit:
        encoded = fields.count_or_none(family.encoder_limit, MAX_TOKENS)
    screen(fields, family, new=new)
    for wrapper in wrappers:
        screen_wrapper(wrapper)
    # A wrapper's dtype comes first: transformers loads its text model in that.
    stated = (part.word(key) for part in (*wrappers, fields) for key in ("dtype", "torch_dtype"))
    dtype = next((one for one in stated if one not in ("", "auto")), family.dtype)
    label = top.get("_name_or_path") or top.word("model_type")
    name = f"{label}-{top.digest(repr([one.signature for one in layers]))}"
    return Layout(top, name, tuple(layers), max_length, encoded, dtype)


def _text_model(top: Fields) -> tuple[list[Fields], Fields, str]:
    """The sections around the text model, its own, and its type."""
    wrappers: list[Fields] = []
    fields, model_type = top, top.word("model_type")
    if not model_type:
        raise top.error("model_type", "there is no model_type; give a Hugging Face config.json")
    while model_type not in KNOWN:
        if model_type in REFUSED:
            cause = f"model_type {quoted(model_type)} is not read: {REFUSED[model_type]}"
            raise fields.error("model_type", cause)
        keys = [COMPOSITES[model_type]] if model_type in COMPOSITES else _TEXT_SECTIONS
        key = next((key for key in keys if fields.section(key).values), None)
        if key is None:
            if model_type in OTHER_NAMES:
                return wrappers, fields, OTHER_NAMES[model_type]
            if model_type in FLAT or not (model_type in WRAPPERS or model_type in COMPOSITES):
                return wrappers, fields, WRAPPERS.get(model_type, model_type)
            raise fields.error("model_type", f"a {model_type} config needs its {keys[0]}")
        wrappers.append(fields)
        fields = fields.section(key)
        model_type = fields.word("model_type") or _implied_text_type(model_type)
    return wrappers, fields, model_type


def _implied_text_type(wrapper: str) -> str:
    """What transformers takes a text model for, if it does not say."""
    names = (WRAPPERS.get(wrapper, ""), f"{wrapper}_text", f"{wrapper}_text_model")
    return next((name for name in names if name in KNOWN), "")


def _check_generates(top: Fields) -> None:
    """An encoder has the same fields as a decoder, and no cache."""
    classes = [str(one) for one in top.items("architectures")]
    if classes and not any(one.endswith(_GENERATORS) for one in classes):
        cause = f"architectures names {quoted(classes[0])}, which is not known to generate text"
        raise top.error("architectures", f"{cause}; {BY_HAND}")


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
        key, listed = "hybrid_override_pattern", list(fields.word("hybrid_override_pattern"))
        if not listed:
            raise fields.error("layer_types", "the config needs layer_types, one for each layer")
    if not listed and family.pattern is not None:
        expected = family.windowed and family.pattern is not patterns.all_full
        if not expected and _has_window(fields) and _window(fields, "sliding_window", max_length):
            raise fields.error(
                "sliding_window",
                "sliding_window is set, and neither the config nor its family says in which "
                f"layers; set it to null, list the layer_types, or {BY_HAND}",
            )
        total = fields.count("num_hidden_layers", 1, MAX_LAYERS)
        return [family.pattern(fields, layer) for layer in range(total)]
    if len(listed) > MAX_LAYERS:
        raise fields.error(key, f"{key} has {len(listed):,} layers; the limit is {MAX_LAYERS:,}")
    if total not in (None, len(listed)):
        raise fields.error(key, f"{key} has {len(listed)} layers, but num_hidden_layers is {total}")
    usual = {FULL: True, SLIDING: family.windowed, RECURRENT: family.state, MLP: family.state}
    known = {one: one for one, allowed in usual.items() if allowed} | dict(family.types)
    types = [_OTHER_SPELLINGS.get(word, word) for word in map(str, listed)]
    for layer, layer_type in enumerate(types):
        if layer_type not in known:
            cause = f"layer {layer} is {quoted(layer_type)}, which is not known in this family"
            raise fields.error(key, f"{cause}; {BY_HAND}")
    return [known[one] for one in types]


def _has_window(fields: Fields) -> bool:
    switched_off = "use_sliding_window" in fields.values and not fields.flag("use_sliding_window")
    return fields.get("sliding_window") is not None and not switched_off


def _window(fields: Fields, key: str, max_length: int | None) -> int | None:
    window = fields.count(key, 1, 2**63)
    return window if window < (max_length or MAX_TOKENS) else None


def _shape(
    fields: Fields,
    family: Family,
    types: Sequence[str],
    number: int,
    max_length: int | None,
    cross: bool,
) -> Shape:
    layer_type = types[number]
    if family.by_layer:
        fields = fields.overridden(family.by_layer(fields, number, layer_type))
    if layer_type == MLP:
        return NOTHING
    if layer_type == RECURRENT and family.state:
        return family.state(fields)
    if family.owner and (owner := family.owner(fields, types, number)) != number:
        return Shared(owner)
    if layer_type == patterns.CROSS:
        return Cross(*_heads(fields, family))
    buffers = family.buffers(fields, number, layer_type)
    if layer_type in (patterns.HYBRID, patterns.HYBRID_SLIDING) and family.state:
        buffers["state"] = family.state(fields)
    if cross:
        buffers["cross"] = Cross(*_heads(fields, family))
    options = _reach(fields, layer_type, max_length)
    options["buffers"] = tuple(buffers.items())
    if family.latent or (family.latent is None and fields.get("kv_lora_rank")):
        if fields.get("use_mla") is False:
            raise fields.error("use_mla", f"use_mla is false in a latent model; {BY_HAND}")
        # Heads are made from the latent vector when they are needed.
        fields.consulted.update(("num_attention_heads", "num_key_value_heads", "q_lora_rank"))
        fields.consulted.update(("head_dim", "qk_head_dim", "qk_nope_head_dim", "v_head_dim"))
        return Latent(fields.count("kv_lora_rank") + fields.count("qk_rope_head_dim", 0), **options)
    value_dim = fields.count_or_none("v_head_dim") if family.narrow_values else None
    kv_heads, head_dim = _heads(fields, family)
    return Heads(kv_heads, head_dim, value_dim, **options)


def _reach(fields: Fields, layer_type: str, max_length: int | None) -> dict[str, Any]:
    if layer_type == patterns.CHUNKED:
        size = _window(fields, "attention_chunk_size", max_length)
        return {"window": size, "chunked": size is not None}
    if layer_type not in _WINDOWED:
        return {}
    if not _has_window(fields):
        cause = "there are sliding_attention layers, but the window is null or switched off"
        raise fields.error("sliding_window", cause)
    return {"window": _window(fields, "sliding_window", max_length)}


def _heads(fields: Fields, family: Family) -> tuple[int, int]:
    heads = fields.count("num_attention_heads", 1, 2**16)
    kv_heads = family.kv_heads(fields) or heads
    if heads % kv_heads:
        raise fields.error(
            "num_key_value_heads",
            f"{kv_heads} KV heads do not divide {heads} attention heads; check num_key_value_heads",
        )
    head_dim = fields.count_or_none("head_dim") or fields.count("hidden_size", heads) // heads
    if not family.any_head_dim and head_dim != fields.count("hidden_size") // heads:
        cause = "head_dim is not the hidden size over the heads, as it is in this family"
        raise fields.error("head_dim", f"{cause}; remove it, or {BY_HAND}")
    restated = {"num_kv_heads": kv_heads, "kv_channels": head_dim}  # As Megatron's exports do.
    fields.consulted.update(key for key, size in restated.items() if fields.values.get(key) == size)
    return kv_heads, head_dim
