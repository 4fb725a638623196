"""Each model family's defaults and order of layers. Tests compare them with transformers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from kvflow.model.hf import states
from kvflow.model.hf.fields import Fields

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"

# The type of a layer, for a config that does not list them.
Pattern = Callable[[Fields, int], str]


def _always(layer_type: str) -> Pattern:
    return lambda fields, layer: layer_type


def _window_if_set(fields: Fields, layer: int) -> str:
    return FULL if fields.get("sliding_window") is None else SLIDING


def _alternating(fields: Fields, layer: int) -> str:
    return FULL if layer % 2 else SLIDING


def _every_fourth_full(fields: Fields, layer: int) -> str:
    return SLIDING if (layer + 1) % 4 else FULL


def _full_every(key: str, otherwise: str) -> Pattern:
    return lambda fields, layer: otherwise if (layer + 1) % fields.count(key) else FULL


def _if_switched_on(pattern: Pattern) -> Pattern:
    def switched(fields: Fields, layer: int) -> str:
        on = fields.flag("use_sliding_window") and fields.get("sliding_window") is not None
        return pattern(fields, layer) if on else FULL

    return switched


def _upper_layers(fields: Fields, layer: int) -> str:
    return SLIDING if layer >= fields.count("max_window_layers", 0) else FULL


def _lower_even_layers(fields: Fields, layer: int) -> str:
    return _alternating(fields, layer) if layer < fields.count("max_window_layers", 0) else FULL


def _layers_without_rope(fields: Fields, layer: int) -> str:
    listed = fields.items("no_rope_layers")
    rope = (
        listed[layer]
        if layer < len(listed)
        else (layer + 1) % fields.count("no_rope_layer_interval")
    )
    return FULL if rope else SLIDING


def _listed_attention(fields: Fields, layer: int) -> str:
    listed = fields.items("attn_layer_indices")
    total = fields.count("num_hidden_layers")
    if layer == 0 and not (
        len(listed) <= total and all(type(one) is int and 0 <= one < total for one in listed)
    ):
        cause = f"attn_layer_indices must list layers from 0 to {total - 1}"
        raise fields.error("attn_layer_indices", cause)
    return FULL if layer in listed else RECURRENT


def _periodic_attention(fields: Fields, layer: int) -> str:
    phase = layer % fields.count("attn_layer_period")
    return FULL if phase == fields.count("attn_layer_offset", 0) else RECURRENT


def _grouped_heads(fields: Fields) -> int | None:
    return fields.count_or_none("num_key_value_heads")


def _multi_query_heads(fields: Fields) -> int | None:
    return 1 if fields.flag("multi_query") else None


def _falcon_heads(fields: Fields) -> int | None:
    if fields.flag("new_decoder_architecture"):
        return fields.count_or_none("num_kv_heads")
    return _multi_query_heads(fields)


@attrs.frozen(kw_only=True)
class Family:
    """How to read one `model_type`."""

    defaults: Mapping[str, Any]
    aliases: Mapping[str, str] = attrs.field(factory=dict)
    # None: the config must list its layers.
    pattern: Pattern | None = attrs.field(default=_always(FULL))
    windowed: bool = False
    latent: bool = False
    # Returns None where every query head has its own keys and values.
    kv_heads: Callable[[Fields], int | None] = _grouped_heads
    state: Callable[[Fields], states.State] | None = None
    # The dtype of a family whose published configs name none.
    dtype: str | None = None
    # Whether max_position_embeddings already counts the rope scaling.
    limit_is_scaled: bool = False

    def given(self, **defaults: Any) -> Family:
        return attrs.evolve(self, defaults={**self.defaults, **defaults})

    def sliding(self, window: int | None, pattern: Pattern = _window_if_set) -> Family:
        return attrs.evolve(self.given(sliding_window=window), pattern=pattern, windowed=True)

    def but(self, **changes: Any) -> Family:
        return attrs.evolve(self, **changes)


def _sized(layers: int, hidden: int, heads: int, kv_heads: int | None, limit: int) -> Family:
    return Family(
        defaults={
            "num_hidden_layers": layers,
            "hidden_size": hidden,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "max_position_embeddings": limit,
        }
    )


def _yarn(factor: int, original: int) -> dict[str, Any]:
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}


def _qwen(family: Family, pattern: Pattern) -> Family:
    return family.sliding(4096, _if_switched_on(pattern)).given(
        use_sliding_window=False, max_window_layers=28
    )


def _gated_delta(family: Family) -> Family:
    return family.but(
        pattern=_full_every("full_attention_interval", RECURRENT), state=states.gated_delta
    ).given(
        head_dim=256,
        full_attention_interval=4,
        linear_conv_kernel_dim=4,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_num_key_heads=16,
        linear_num_value_heads=32,
    )


def _deepseek(family: Family) -> Family:
    return family.but(latent=True).given(kv_lora_rank=512, qk_rope_head_dim=64)


_GPT2_NAMES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}
_MAMBA_NAMES = {
    "layers_block_type": "layer_types",
    "mamba_d_conv": "conv_kernel",
    "mamba_d_head": "mamba_head_dim",
    "mamba_d_state": "state_size",
    "mamba_expand": "expand",
    "mamba_n_groups": "n_groups",
    "mamba_n_heads": "mamba_num_heads",
    "ssm_state_size": "state_size",
}


def _mamba_hybrid(family: Family, pattern: Pattern | None) -> Family:
    return family.but(aliases=_MAMBA_NAMES, pattern=pattern, state=states.mamba2).given(
        conv_kernel=4,
        expand=2,
        mamba_head_dim="auto",
        mamba_num_heads=128,
        n_groups=1,
        state_size=256,
    )


_LLAMA = _sized(32, 4096, 32, None, 2048)
_MISTRAL = _sized(32, 4096, 32, 8, 131072)
_GEMMA2 = _sized(26, 2304, 8, 4, 8192).given(head_dim=256)
_GLM = _sized(40, 4096, 32, 2, 131072).given(head_dim=128)
_COHERE = _sized(40, 8192, 64, None, 8192)
_GPT2 = _sized(12, 768, 12, None, 1024).but(aliases=_GPT2_NAMES)
_MAMBA = Family(
    defaults={"num_hidden_layers": 32, "hidden_size": 768},
    pattern=_always(RECURRENT),
    state=states.mamba,
).given(conv_kernel=4, expand=2, state_size=16)

FAMILIES: Mapping[str, Family] = {
    "bamba": _mamba_hybrid(_sized(32, 4096, 32, 8, 262144), _listed_attention),
    "cohere": _COHERE,
    "cohere2": _COHERE.sliding(4096, _full_every("sliding_window_pattern", SLIDING)).given(
        sliding_window_pattern=4
    ),
    "deepseek_v2": _deepseek(_LLAMA),
    "deepseek_v3": _deepseek(_sized(61, 7168, 128, 128, 4096)),
    "falcon": _sized(32, 4544, 71, None, 2048)
    .but(aliases={"n_embed": "hidden_size"}, kv_heads=_falcon_heads)
    .given(multi_query=True),
    "falcon_mamba": _MAMBA,
    "gemma": _sized(28, 3072, 16, 16, 8192).given(head_dim=256),
    "gemma2": _GEMMA2.sliding(4096, _alternating),
    "gemma3_text": _GEMMA2.sliding(4096, _full_every("sliding_window_pattern", SLIDING))
    .given(max_position_embeddings=131072, sliding_window_pattern=6)
    .but(limit_is_scaled=True),
    "glm": _GLM,
    "glm4": _GLM,
    "glm4_moe": _sized(46, 4096, 96, 8, 131072),
    "gpt2": _GPT2.but(dtype="float32", kv_heads=lambda fields: None),
    "gpt_bigcode": _GPT2.but(kv_heads=_multi_query_heads).given(multi_query=True),
    "gpt_neox": _sized(44, 6144, 64, None, 2048).but(kv_heads=lambda fields: None),
    "gpt_oss": _sized(36, 2880, 64, 8, 131072)
    .sliding(128, _alternating)
    .given(head_dim=64, rope_parameters=_yarn(32, 4096))
    .but(dtype="bfloat16"),
    "granite": _LLAMA,
    "granitemoe": _LLAMA,
    "granitemoehybrid": _mamba_hybrid(_LLAMA, _always(RECURRENT)),
    "jamba": _mamba_hybrid(_sized(32, 4096, 32, 8, 262144), _periodic_attention)
    .but(state=states.mamba)
    .given(state_size=16, attn_layer_period=8, attn_layer_offset=4),
    "llama": _LLAMA,
    "mamba": _MAMBA,
    "mamba2": _MAMBA.but(
        aliases={"num_heads": "mamba_num_heads", "head_dim": "mamba_head_dim"}, state=states.mamba2
    ).given(
        num_hidden_layers=64,
        hidden_size=4096,
        mamba_num_heads=128,
        mamba_head_dim=64,
        n_groups=8,
        state_size=128,
    ),
    "ministral": _MISTRAL.sliding(4096),
    "ministral3": _sized(34, 4096, 32, 8, 262144)
    .sliding(None)
    .given(head_dim=128, rope_parameters=_yarn(16, 16384)),
    "mistral": _MISTRAL.sliding(4096),
    "mixtral": _MISTRAL.sliding(None),
    "nemotron_h": _mamba_hybrid(_sized(4, 4096, 32, 8, 4096), None)
    .but(aliases={**_MAMBA_NAMES, "attention_head_dim": "head_dim"})
    .given(num_hidden_layers=None, head_dim=128, mamba_head_dim=64, n_groups=8, state_size=128),
    "olmo": _LLAMA,
    "olmo2": _LLAMA,
    "olmo3": _LLAMA.sliding(4096, _every_fourth_full),
    "olmoe": _sized(16, 2048, 16, None, 4096),
    "opt": _sized(12, 768, 12, None, 2048).but(kv_heads=lambda fields: None),
    "phi": _sized(24, 2048, 32, None, 2048),
    "phi3": _sized(32, 3072, 32, None, 4096).sliding(None),
    "phimoe": _MISTRAL.sliding(None),
    "qwen2": _qwen(_sized(32, 4096, 32, 32, 32768), _upper_layers),
    "qwen2_moe": _qwen(_sized(24, 2048, 16, 16, 32768), _lower_even_layers),
    "qwen3": _qwen(_sized(32, 4096, 32, 32, 32768), _upper_layers).given(head_dim=128),
    "qwen3_5_moe_text": _gated_delta(_sized(40, 2048, 16, 2, 32768)),
    "qwen3_5_text": _gated_delta(_sized(32, 4096, 16, 4, 32768)),
    "qwen3_moe": _qwen(_sized(24, 2048, 32, 4, 32768), _always(SLIDING)),
    "qwen3_next": _gated_delta(_sized(48, 2048, 16, 2, 32768)),
    "smollm3": _sized(36, 2048, 16, 4, 32768)
    .sliding(None, _if_switched_on(_layers_without_rope))
    .given(no_rope_layer_interval=4),
    "starcoder2": _sized(30, 3072, 24, 2, 4096).sliding(None),
}

# Multimodal models whose only cache is their text model's, and that model's default type.
WRAPPERS: Mapping[str, str] = {
    "gemma3": "gemma3_text",
    "llava": "llama",
    "llava_next": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
