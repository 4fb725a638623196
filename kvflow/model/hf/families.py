"""What each decoder-only family leaves unsaid. Tests compare every entry with transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kvflow.model.hf import buffers, patterns, quirks, states
from kvflow.model.hf.family import PLAIN, UNGROUPED, Family, each, renamed, requires
from kvflow.model.hf.fields import Fields
from kvflow.model.hf.patterns import (
    CHUNKED,
    CROSS,
    DENSE_HISTORY,
    FULL,
    HYBRID,
    HYBRID_SLIDING,
    INDEXED,
    RECURRENT,
    SLIDING,
    SPARSE_HISTORY,
    Pattern,
    always,
    full_every,
    if_switched_on,
    listed_in,
    looked_up,
)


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
    return family.sliding(4096, if_switched_on(pattern)).given(
        use_sliding_window=False, max_window_layers=28
    )


def _gated_delta(family: Family) -> Family:
    return family.but(
        pattern=full_every("full_attention_interval", RECURRENT), state=states.gated_delta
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


def _if_added(fields: Fields) -> bool:
    return fields.flag("add_cross_attention")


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
_MISTRAL = _sized(32, 4096, 32, 8, 131072).but(harmless=("interleaved_sliding_window",))
_GEMMA2 = _sized(26, 2304, 8, 4, 8192).given(head_dim=256).but(harmless=("sliding_window_size",))
_GLM = _sized(40, 4096, 32, 2, 131072).given(head_dim=128)
_COHERE = _sized(40, 8192, 64, None, 8192)
_GPT2 = _sized(12, 768, 12, None, 1024).but(aliases=_GPT2_NAMES, any_head_dim=False)
_MAMBA = Family(
    defaults={"num_hidden_layers": 32, "hidden_size": 768},
    pattern=always(RECURRENT),
    state=states.mamba,
).given(conv_kernel=4, expand=2, state_size=16)

# These have all their defaults, since nested and older configs leave sizes out.
SIZED = {
    "bamba": _mamba_hybrid(
        _sized(32, 4096, 32, 8, 262144), listed_in("attn_layer_indices", FULL, RECURRENT)
    ),
    "cohere": _COHERE,
    "cohere2": _COHERE.sliding(4096, full_every("sliding_window_pattern")).given(
        sliding_window_pattern=4
    ),
    "deepseek_v2": _deepseek(_LLAMA),
    "deepseek_v3": _deepseek(_sized(61, 7168, 128, 128, 4096)),
    "falcon": _sized(32, 4544, 71, None, 2048)
    .but(
        aliases={"n_embed": "hidden_size"},
        kv_heads=quirks.falcon_heads,
        harmless=("num_kv_heads", "n_head_kv"),
    )
    .given(multi_query=True),
    "falcon_mamba": _MAMBA,
    "gemma": _sized(28, 3072, 16, 16, 8192).given(head_dim=256),
    "gemma2": _GEMMA2.sliding(4096, full_every(2)),
    "gemma3_text": _GEMMA2.sliding(4096, full_every("sliding_window_pattern"))
    .given(max_position_embeddings=131072, sliding_window_pattern=6)
    .but(limit_is_scaled=True),
    "glm": _GLM,
    "glm4": _GLM,
    "glm4_moe": _sized(46, 4096, 96, 8, 131072),
    "gpt2": _GPT2.but(dtype="float32", kv_heads=lambda fields: None, cross=_if_added),
    "gpt_bigcode": _GPT2.but(kv_heads=quirks.multi_query_heads).given(multi_query=True),
    "gpt_neox": _sized(44, 6144, 64, None, 2048).but(kv_heads=lambda fields: None),
    "gpt_oss": _sized(36, 2880, 64, 8, 131072)
    .sliding(128, full_every(2))
    .given(head_dim=64, rope_parameters=_yarn(32, 4096))
    .but(dtype="bfloat16"),
    "granite": _LLAMA,
    "granitemoe": _LLAMA,
    "granitemoehybrid": _mamba_hybrid(_LLAMA, always(RECURRENT)),
    "jamba": _mamba_hybrid(_sized(32, 4096, 32, 8, 262144), patterns.periodic_attention)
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
    "olmo3": _LLAMA.sliding(4096, full_every(4)),
    "olmoe": _sized(16, 2048, 16, None, 4096),
    "opt": _sized(12, 768, 12, None, 2048).but(kv_heads=lambda fields: None, any_head_dim=False),
    "phi": _sized(24, 2048, 32, None, 2048),
    "phi3": _sized(32, 3072, 32, None, 4096).sliding(None),
    "phimoe": _MISTRAL.sliding(None),
    "qwen2": _qwen(_sized(32, 4096, 32, 32, 32768), patterns.upper_layers),
    "qwen2_moe": _qwen(_sized(24, 2048, 16, 16, 32768), patterns.lower_even_layers),
    "qwen3": _qwen(_sized(32, 4096, 32, 32, 32768), patterns.upper_layers).given(head_dim=128),
    "qwen3_5_moe_text": _gated_delta(_sized(40, 2048, 16, 2, 32768)),
    "qwen3_5_text": _gated_delta(_sized(32, 4096, 16, 4, 32768)),
    "qwen3_moe": _qwen(_sized(24, 2048, 32, 4, 32768), always(SLIDING)),
    "qwen3_next": _gated_delta(_sized(48, 2048, 16, 2, 32768)),
    "smollm3": _sized(36, 2048, 16, 4, 32768)
    .sliding(None, if_switched_on(patterns.windows_without_rope))
    .given(no_rope_layer_interval=4),
    "starcoder2": _sized(30, 3072, 24, 2, 4096).sliding(None),
}


_OLD_NAMES = _GPT2_NAMES | {
    **each("num_hidden_layers", "layers n_layers num_layers"),
    **each("num_attention_heads", "attention_heads n_heads num_heads"),
    **each("hidden_size", "d_model embed_dim n_embed"),
    **each("max_position_embeddings", "max_seq_len model_max_length"),
}
_OLD = UNGROUPED.but(aliases=_OLD_NAMES)
_WIDE = PLAIN.given(head_dim=128)
_LISTED = PLAIN.but(windowed=True, pattern=None)
_LISTED_WIDE = _LISTED.given(head_dim=128)
_LATENT = PLAIN.but(latent=True)
_INDEXED = _LATENT.but(pattern=always(INDEXED), buffers=buffers.index_keys()).listing(INDEXED)
_KIMI_DELTA = _LATENT.but(aliases=_OLD_NAMES, state=states.kimi_delta)
_LFM = _LISTED.but(state=states.short_convolution, harmless=("conv_l_cache",)).listing(
    conv=RECURRENT
)
_QWEN_VL = _qwen(PLAIN, patterns.upper_layers).given(max_window_layers=80)
_HYBRID = PLAIN.but(aliases=_MAMBA_NAMES, pattern=None).listing(HYBRID)
_ZAMBA_NAMES = {
    "attention_head_dim": "head_dim",
    "mamba_ngroups": "n_groups",
    "n_mamba_heads": "mamba_num_heads",
}
_GEMMA3N = (
    _sized(35, 2048, 8, 2, 32768)
    .sliding(512, full_every(5))
    .given(head_dim=256)
    .but(owner=quirks.last_of_its_type)
)
_GEMMA4 = (
    _sized(30, 2304, 8, 4, 131072)
    .sliding(512, None)
    .given(head_dim=256, global_head_dim=512)
    .but(derived=quirks.gemma4_layers, by_layer=quirks.gemma4_heads, owner=quirks.last_of_its_type)
)
_INKLING = _LISTED_WIDE.listing(HYBRID, HYBRID_SLIDING).but(
    aliases={"sliding_window_size": "sliding_window", "sconv_kernel_size": "conv_kernel_size"},
    by_layer=quirks.inkling_heads,
    state=states.inkling,
)
_QWEN4 = (
    _gated_delta(PLAIN)
    .listing(INDEXED, full_attention=INDEXED)
    .but(
        pattern=full_every("full_attention_interval", RECURRENT, INDEXED),
        derived=requires("ple_layer_ids", None, "layers keep n-gram states, which are not read"),
        buffers=buffers.pooled_index(
            "indexer_head_dim", "indexer_compress_ratio", quirks.rope_pair
        ),
        harmless=("indexer_kv_heads",),
    )
)

FAMILIES: Mapping[str, Family] = {
    **SIZED,
    # Full attention in every layer.
    **each(PLAIN, "apertus apertus1p5_text arcee aria_text bitnet chameleon deepseek_ocr2_text"),
    **each(PLAIN, "diffllama emu3_text_model ernie4_5_moe ernie4_5_vl_moe_text flex_olmo"),
    **each(PLAIN, "glm4v_moe_text glm4v_text glm_ocr_text granite4_vision_text hyperclovax"),
    **each(PLAIN, "granite_docling_text granitemoeshared jais2 nanochat nemotron"),
    **each(PLAIN, "qwen3_vl_moe_text stablelm"),
    **each(_WIDE, "cosmos3_edge_text ernie4_5 helium hy_v3 internlm3 iquestcoder minicpm5_moe"),
    **each(_WIDE, "molmo2_text molmo3_text paddleocr_vl_text qwen3_vl_text seed_oss solar_open"),
    **each(PLAIN.given(head_dim=64), "param2moe sarvam_moe"),
    **each(
        PLAIN.but(aliases={"attention_head_dim": "head_dim"}, harmless=("cla_share_factor",)),
        "hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text",
    ),
    **each(UNGROUPED, "biogpt gpt_neox_japanese persimmon"),
    **each(_OLD, "bloom codegen ctrl gptj kosmos_2_5_text_model kosmos_2_text_model"),
    **each(_OLD.but(cross=_if_added), "gpt-sw3 xglm"),
    "dbrx": _OLD.but(kv_heads=quirks.dbrx_heads),
    "exaone": PLAIN.but(aliases=_OLD_NAMES),
    "jetmoe": PLAIN.but(
        derived=renamed(head_dim="kv_channels", num_attention_heads="num_key_value_heads")
    ),
    "minimax_m2": _WIDE.but(dtype="bfloat16"),
    "mpt": _OLD.but(kv_heads=quirks.mpt_heads),
    # Windows and chunks.
    **each(_LISTED, "ergo granite_swa granitemoe_swa cohere_compass_text"),
    **each(_LISTED_WIDE, "afmoe beam cwm flint kolibri1 laguna mellum muse_glimmer_text"),
    "cohere2_moe": _LISTED_WIDE.but(harmless=("prefix_dense_sliding_window_pattern",)),
    **each(PLAIN.sliding(4096, full_every("sliding_window_pattern")), "exaone4 exaone_moe"),
    **each(PLAIN.sliding(None), "phi4_multimodal qwen3_omni_moe_text"),
    **each(_QWEN_VL, "qwen2_5_vl_text qwen2_vl_text"),
    "doge": PLAIN.sliding(None).but(harmless=("keep_window_size",)),
    "dots1": PLAIN.sliding(4096, patterns.upper_layers),
    "gpt_neo": _OLD.sliding(None, patterns.gpt_neo_layers).but(
        derived=renamed(sliding_window="window_size")
    ),
    "llama4_text": _sized(48, 5120, 40, 8, 131072)
    .given(head_dim=128, attention_chunk_size=8192, no_rope_layer_interval=4)
    .but(pattern=patterns.chunks_with_rope, harmless=("attention_chunk_size",))
    .listing(CHUNKED),
    "mimo_v2_flash": _LISTED.given(head_dim=192, v_head_dim=128).but(
        pattern=looked_up("hybrid_layer_pattern", {0: FULL, 1: SLIDING}),
        by_layer=quirks.mimo_heads,
        narrow_values=True,
        harmless=("add_swa_attention_sink_bias", "swa_rope_theta", "attention_chunk_size"),
    ),
    "modernbert-decoder": _LISTED.but(kv_heads=UNGROUPED.kv_heads, derived=quirks.half_window),
    "muse_spark_text": _LISTED.given(head_dim=64),
    "qwen2_5_omni_text": _QWEN_VL.given(max_window_layers=28, sliding_window=32768),
    "step3p5": _LISTED_WIDE.but(
        aliases={"num_attention_groups": "num_key_value_heads"},
        derived=quirks.without_mtp_layers,
        by_layer=quirks.stated_by_layer,
        harmless=("num_sliding_attention_heads",),
    ),
    "vaultgemma": _GEMMA2.sliding(4096, full_every(2)),
    # Layers that share KV, or run more than once.
    "dory": _LISTED.given(head_dim=256).but(
        derived=quirks.dory_layers, passes=quirks.loops(quirks.dory_core, "n_recurrent_loops")
    ),
    "gemma3n_text": _GEMMA3N.given(num_kv_shared_layers=15),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4.given(max_position_embeddings=262144, sliding_window=1024),
    "kolibri1_1": _LISTED_WIDE.listing(INDEXED).but(
        owner=quirks.listed_source,
        harmless=(
            "index_layers",
            "index_pool_size",
            "index_compression",
            "index_num_heads",
            "index_num_local_tokens",
            "index_num_sink_tokens",
        ),
    ),
    "longcat_flash": _LATENT.but(
        derived=renamed(num_hidden_layers="num_layers"),
        passes=quirks.twice,
        harmless=("mla_scale_kv_lora", "mla_scale_q_lora"),
    ),
    "mllama_text_model": _sized(40, 4096, 32, 8, 131072)
    .given(cross_attention_layers=list(range(3, 40, 5)))
    .but(pattern=listed_in("cross_attention_layers", CROSS, FULL)),
    # Latent attention, and sparse attention's index keys.
    **each(_LATENT, "axk1 glm4_moe_lite minicpm3 mistral4 sarvam_mla youtu"),
    **each(_INDEXED, "axk2 deepseek_v32 glm_moe_dsa"),
    **each(_INDEXED.but(derived=quirks.needs_indexer_types), "hy_v4 hy_v4_vl_text"),
    "deepseek_v4": _INDEXED.sliding(
        128, looked_up("compress_ratios", {0: SLIDING, 4: SPARSE_HISTORY, 128: DENSE_HISTORY})
    )
    .listing(SPARSE_HISTORY, DENSE_HISTORY)
    .but(derived=quirks.deepseek_v4_vector, buffers=buffers.compressed_history),
    "dots3_note_text": _INDEXED.sliding(512, None).but(
        derived=quirks.dots3_layers,
        by_layer=quirks.dots3_latents,
        buffers=buffers.index_keys("float32"),
    ),
    "minimax_m3_vl_text": _WIDE.listing(INDEXED).but(
        pattern=patterns.minimax_m3_layers,
        buffers=buffers.index_keys(),
        harmless=(
            "index_head_dim",
            "index_block_size",
            "index_local_blocks",
            "index_topk_blocks",
            "sparse_attention_config",
        ),
    ),
    "mistral_large4_text": _INDEXED.given(no_rope_layer_interval=4).but(
        by_layer=quirks.rope_only_where_used, owner=quirks.unshared
    ),
    # Recurrent state.
    **each(_QWEN4, "qwen4_exp_text qwen4_moe_text qwen4_text"),
    **each(_INKLING, "inkling2_text inkling_text"),
    "bailing_hybrid": _KIMI_DELTA.but(
        pattern=full_every("layer_group_size", RECURRENT), derived=quirks.bailing_sizes
    ),
    "falcon_h1": _HYBRID.but(pattern=always(HYBRID), state=states.mamba2).given(
        mamba_d_ssm=1024, mamba_head_dim="auto"
    ),
    "glm5_next_text": _KIMI_DELTA.listing(INDEXED, full_attention=INDEXED).but(
        pattern=None,
        buffers=buffers.pooled_index(
            "index_head_dim", "index_kpool", lambda fields: fields.count("index_head_dim")
        ),
        harmless=("index_kpool_always_select_tail",),
    ),
    "inkling2_loop_text": _INKLING.but(
        passes=quirks.loops(quirks.inkling_core, "loop_num_passes"), harmless=("loop_gate_rank",)
    ),
    "kimi_linear": _KIMI_DELTA.but(
        pattern=patterns.kimi_layers, harmless=("mla_use_nope", "mla_use_output_gate")
    ),
    "lara_mini": _LISTED_WIDE.but(state=states.gated_delta),
    "lfm2": _LFM.but(pattern=patterns.lfm2_layers),
    "lfm2_moe": _LFM,
    "lfm3": _LFM.given(head_dim=128),
    "minimax": PLAIN.sliding(None, looked_up("attn_type_list", {0: RECURRENT, 1: FULL})).but(
        state=states.lightning
    ),
    "olmo_hybrid": PLAIN.but(pattern=None, state=states.gated_delta),
    "recurrent_gemma": _LISTED.but(
        derived=renamed(sliding_window="attention_window_size"),
        pattern=looked_up(
            "block_types", {"recurrent": RECURRENT, "attention": SLIDING}, repeats=True
        ),
        state=states.griffin,
    ),
    "rwkv": PLAIN.but(pattern=always(RECURRENT), state=states.rwkv),
    "xlstm": PLAIN.but(pattern=always(RECURRENT), state=states.xlstm),
    "zamba": _HYBRID.but(
        aliases=_MAMBA_NAMES | _ZAMBA_NAMES, state=states.mamba, derived=quirks.zamba_sizes
    ),
    "zamba2": _HYBRID.but(
        aliases=_MAMBA_NAMES | _ZAMBA_NAMES,
        derived=quirks.zamba_sizes,
        state=states.mamba2,
        harmless=("kv_channels", "use_shared_attention_adapter"),
    ),
    "zaya": _LISTED_WIDE.listing(HYBRID, HYBRID_SLIDING).but(state=states.zaya),
}

# What some checkpoints call a family.
OTHER_NAMES = {"deepseek_ref": "deepseek_v4", "minimax_m3": "minimax_m3_vl_text"}
# Older files of these have the text model's fields at the top.
FLAT = ("glm4v", "qwen2_5_vl", "qwen2_vl")
# Any model with a `text_config` is read as that. In these it may omit its type and sizes.
WRAPPERS: Mapping[str, str] = {
    **each("llama", "idefics3 llava llava_next smolvlm"),
    **{name: f"{name}_text" for name in ("gemma3", "gemma3n", "gemma4", "llama4", *FLAT)},
    **{name: f"{name}_text" for name in ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")},
    **each("llama", "llava_next_video video_llava vipllava"),
    **each("qwen2", "llava_onevision qwen2_audio"),
    **each("mistral", "idefics2 mistral3"),
    **each("cohere2", "aya_vision cohere2_vision"),
    "mllama": "mllama_text_model",
}


REFUSED: Mapping[str, str] = {
    **each(
        "a prompt's tokens attend to later ones, so the KV of a prefix cannot be reused",
        "cpmant diffusion_gemma diffusion_gemma_text hrm_text paligemma pi0 pi05 xlm xlnet",
    ),
    **each(
        "a position has more input than its token, so the tokens do not identify its KV",
        "blt dia kyutai_speech_to_text moshi musicgen musicgen_melody voxtral_realtime",
    ),
    **each(
        "transformers keeps no KV for its other input, or none apart from the text's",
        "blip evolla git idefics",
    ),
    **each("transformers keeps no KV for it", "openai-gpt reformer"),
    **each("it reads the KV of another model", "gemma4_assistant gemma4_unified_assistant"),
    **each(
        "it keeps the whole prompt and a window of the reply, which no kind of layer does",
        "unlimited_ocr unlimited_ocr_text",
    ),
}
