import gzip
import json
import lzma
import subprocess
import sys
from pathlib import Path

import pytest

from kvflow.errors import ConfigError
from kvflow.model import Attention, LatentAttention, ModelSpec, NoCache, Recurrent, hf_state_parts
from kvflow.model.hf.fields import MAX_CONFIG_CHARACTERS

CONFIGS = Path(__file__).parents[3] / "shared/data/configs"
SMALL = {
    "model_type": "mistral",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "sliding_window": 128,
    "rms_norm_eps": 1e-05,
    "tie_word_embeddings": False,
    "time_step_limit": [0.0, float("inf")],
    "torch_dtype": "bfloat16",
}
TEXT = json.dumps(SMALL, indent=2)
NEW = {"model_type": "new", "sliding_window": None}
HYBRID = {"model_type": "qwen3_5_text", "dtype": "bfloat16"}
read = ModelSpec.from_hf_config


@pytest.mark.skipif(not CONFIGS.is_dir(), reason="the published configs are not here")
@pytest.mark.parametrize(
    ("name", "full", "windowed", "state", "max_length"),
    [
        ("Llama-3.1-8B", 131_072, 0, 0, 131_072),
        ("Qwen3-8B", 147_456, 0, 0, 40_960),
        ("gpt-oss-120b", 36_864, 36_864, 0, 131_072),
        ("Gemma-3-27B", 81_920, 425_984, 0, 131_072),
        ("DeepSeek-V3", 70_272, 0, 0, 163_840),
        ("Qwen3.5-9B", 32_768, 0, 24 * (8192 * 4 * 2 + 32 * 128 * 128 * 4), 262_144),
        ("Nemotron-H-56B-Base-8K", 40_960, 0, 54 * (20480 * 4 * 2 + 256 * 64 * 256 * 4), 8192),
        ("Qwen3-VL-8B", 147_456, 0, 0, 262_144),
        ("Kimi-K2.5", 70_272, 0, 0, 262_144),
        ("MiniMax-M2.5", 253_952, 0, 0, 196_608),
        ("Gemma-4-31B", 81_920, 819_200, 0, 262_144),
        ("Llama-4-Scout", 49_152, 147_456, 0, 10_485_760),
        ("DeepSeek-V3.2", 85_888, 0, 0, 163_840),
        ("GLM-5", 109_824, 0, 0, 202_752),
        ("Qwen3.5-122B-NVFP4", 24_576, 0, 36 * (12288 * 4 * 2 + 64 * 128 * 128 * 4), 262_144),
    ],
)
def test_published_configs(name, full, windowed, state, max_length):
    spec = read(CONFIGS / f"{name}.json")
    assert sum(one.bytes_per_token for one in spec.layers if getattr(one, "window", 0)) == windowed
    assert spec.bytes_per_token == full + windowed
    assert sum(getattr(one, "state_bytes", 0) for one in spec.layers) == state
    assert spec.max_length == max_length


def test_a_family_in_no_table_is_read_from_the_common_fields():
    new = SMALL | NEW | {"attention_bias": True, "n_shared_experts": 2, "use_mla": False}
    assert read(new).layers == (Attention(2, 32, dtype="bfloat16"),) * 2
    assert read({"model_type": "new_vl", "llm_config": new}).layers == read(new).layers
    nameless = {key: value for key, value in new.items() if key != "model_type"}
    assert read({"model_type": "new_vl", "text_config": nameless}).layers == read(new).layers
    latent = new | {"kv_lora_rank": 16, "qk_rope_head_dim": 4, "v_head_dim": 8, "use_mla": None}
    assert read(latent).layers == (LatentAttention(20, dtype="bfloat16"),) * 2
    mixed = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
    assert read(new | mixed | {"v_head_dim": 8}).layers == tuple(
        Attention(2, 32, dtype="bfloat16", value_dim=8, window=window) for window in (9, None)
    )


def test_leftovers_of_training_and_serving_change_nothing():
    leftovers = {"cache_dir": "hub", "fuse_cross_entropy": True, "pad_index": 2, "kv_channels": 32}
    leftovers |= {"num_kv_heads": 2, "context_window": 1024, "max_cache_len": 1024}
    assert read(SMALL | leftovers).layers == read(SMALL).layers


def test_minimax_m3_is_read_under_each_name_unless_its_index_has_values():
    sparse = {"sparse_attention_freq": [0, 1], "sparse_index_dim": 16}
    text = SMALL | {"sliding_window": None, "head_dim": 8, "sparse_attention_config": sparse}
    nested = {"model_type": "minimax_m3_vl", "text_config": text | {"model_type": None}}
    for config in (nested, text | {"model_type": "minimax_m3"}):
        assert [layer.bytes_per_token for layer in read(config).layers] == [64, 96]
    sparse["sparse_disable_index_value"] = [0, 0]
    with pytest.raises(ConfigError, match="sparse_disable_index_value, layer 1"):
        read(nested)


def test_default_names_are_those_that_stored_pages_have():
    assert read(SMALL).name == "mistral-37030a8141ef7264"
    assert read(HYBRID).name == "qwen3_5_text-44daf3cad87ef6f0"


@pytest.mark.parametrize(
    ("stated", "beside", "dtype"),
    [
        ({"quant_method": "fp8"}, None, "bfloat16"),
        ({"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, None, "float8_e4m3fn"),
        ({"kv_cache_scheme": None}, {"kv_cache_quant_algo": "FP8"}, "float8_e4m3fn"),
        (None, {"kv_cache_quant_algo": "NVFP4"}, "float4_e2m1fn"),
        (None, {"quant_algo": "FP8", "kv_cache_quant_algo": None}, "bfloat16"),
        ({"quant_method": "fp8", "kv_cache_scheme": "static"}, None, "float8_e4m3fn"),
        ({"quant_method": "quark", "kv_cache_quant_config": {}}, None, "bfloat16"),
        (
            {"kv_cache_quant_config": {"*k_proj": {"output_tensors": {"dtype": "fp8_e4m3"}}}},
            None,
            "float8_e4m3fn",
        ),
        ({"kv_cache_scheme": {"num_bits": 3, "type": "int"}}, None, None),
    ],
)
def test_only_auto_obeys_a_stated_kv_dtype(stated, beside, dtype, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL | {"quantization_config": stated}))
    if beside:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": beside}))
    assert read(tmp_path).layers[0].dtype == "bfloat16"
    if dtype:
        assert read(tmp_path, dtype="auto") == read(tmp_path, dtype=dtype)
    else:
        with pytest.raises(ConfigError, match="kv_cache_scheme states 'int3'"):
            read(tmp_path, dtype="auto")


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        f"// Mine\n{TEXT}".replace("mistral", "Mistral").encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode(),
        gzip.compress(TEXT.encode("utf-16")),
        lzma.compress(TEXT.encode("utf-32-le")),
        json.dumps({key.upper(): value for key, value in reversed(SMALL.items())}).encode(),
        json.dumps({k: v if isinstance(v, list) else str(v) for k, v in SMALL.items()}).encode(),
        TEXT.replace("256", "256.0").replace("torch_dtype", "dtype").encode(),
    ],
    ids=range(11),
)
def test_a_file_reads_alike_however_it_was_saved(saved, tmp_path):
    (tmp_path / "config.json").write_bytes(saved)
    assert read(tmp_path) == read(str(tmp_path / "config.json")) == read(SMALL)
    assert read(tmp_path).layers == (Attention(2, 32, dtype="bfloat16", window=128),) * 2


def test_names_keep_models_of_one_shape_apart():
    changes = [{}, {"rope_theta": 5e5}, {"_name_or_path": "a/base"}, {"_name_or_path": "a/chat"}]
    assert len({read(SMALL | change).name for change in changes}) == 4
    named = read(SMALL, name="mine", revision="v2")
    assert (named.name, named.revision) == ("mine", "v2")


@pytest.mark.parametrize(
    ("rope", "limit"),
    [
        (None, 1024),
        ({"type": "linear", "factor": 4.0}, 4096),
        ({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512}, 2048),
        ({"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 256}, 1024),
        ({"rope_type": "llama3", "factor": 8}, 1024),
    ],
)
def test_rope_scaling_sets_the_limit_and_a_window_that_long_is_full_attention(rope, limit):
    config = SMALL | {"rope_scaling": rope}
    assert read(config).max_length == limit
    assert read(config | {"sliding_window": limit}).layers[0].window is None
    assert read(config | {"sliding_window": limit - 1}).layers[0].window == limit - 1


def test_a_small_kv_dtype_leaves_recurrent_state_alone():
    plain, fp8, fp4 = (read(HYBRID, dtype=dtype) for dtype in (None, "fp8", "float4_e2m1fn"))
    assert plain.layers[0] == fp8.layers[0] == fp4.layers[0]
    assert fp8.bytes_per_token * 2 == plain.bytes_per_token
    assert fp4.bytes_per_token * 16 == fp8.bytes_per_token * 9
    assert [part.dtype for part in hf_state_parts(HYBRID, dtype="fp8")[0]] == [
        "bfloat16",
        "float32",
    ]
    assert hf_state_parts(HYBRID, dtype="float32")[0][0].dtype == "float32"
    with pytest.raises(ConfigError, match="dtype is not stated"):
        read(HYBRID | {"dtype": None}, dtype="fp8")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "paligemma", "text_config": SMALL}, "line 2: .*'paligemma' is not read"),
        ({"model_type": "new"}, "line 8: sliding_window is set"),
        (NEW | {"num_key_value_heads": ...}, "num_key_value_heads is not stated"),
        (NEW | {"num_hidden_layers": ...}, "num_hidden_layers must be"),
        (NEW | {"num_query_groups": 2}, "line 16: 'num_query_groups' may change"),
        (NEW | {"is_encoder_decoder": True}, "'is_encoder_decoder' may change"),
        ({"is_causal": False}, "is_causal is false"),
        (NEW | {"extras": {"inner": {"sliding_window": 8}}}, "'sliding_window' may change"),
        (NEW | {"rope_head_dim": 8}, "'rope_head_dim' may change"),
        (NEW | {"dense_attention_layers": [0]}, "'dense_attention_layers' may change"),
        (NEW | {"mixer_types": ["a", "b"]}, "'mixer_types' may change"),
        (NEW | {"model_type": "deepseek_v2", "use_mla": False}, "use_mla is false"),
        (NEW | {"model_type": "deepseek_v3", "index_topk": 8}, "'index_topk' may change"),
        (NEW | {"model_type": "opt", "head_dim": 64}, "head_dim is not the hidden size"),
        ({"num_key_value_heads_per_layer": [1, 2]}, "_per_layer' may change"),
        ({"block_configs": [{"attention": {"no_op": True}}]}, "'block_configs' may change"),
        (NEW | {"architectures": ["NewForMaskedLM"]}, "not known to generate"),
        (NEW | {"text_config": {"model_type": "llama"}}, "num_hidden_layers must be"),
        (NEW | {"text_config": SMALL, "cross_attn_every": 4}, "'cross_attn_every' may change"),
        ({"model_type": "bert"}, "is an encoder"),
        ({"kv_lora_rank": 64}, "'kv_lora_rank' may change"),
        ({"kv_channels": 64}, "'kv_channels' may change"),
        ({"cla_share_factor": 2}, "'cla_share_factor' may change"),
        ({"model_type": None}, "no model_type"),
        ({"model_type": "llama"}, "line 8: sliding_window is set"),
        ({"model_type": "llava"}, "needs its text_config"),
        ({"model_type": "gemma2", "sliding_window": None}, "window is null"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "MX"}, "layer 1 is 'x'"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "1 is 'chunked_attention'"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "1 is 'linear_attention'"),
        ({"layer_types": ["full_attention"]}, "1 layers, but num_hidden_layers is 2"),
        ({"attention_chunk_size": 64}, "'attention_chunk_size' may change"),
        ({"num_kv_shared_layers": 1}, "'num_kv_shared_layers' may change"),
        ({"add_cross_attention": True}, "'add_cross_attention' may change"),
        ({"num_hidden_layers": 10**9}, "line 3: num_hidden_layers must be .* 4,096"),
        ({"model_type": "bamba", "sliding_window": None, "mamba_d_conv": 0}, "16: mamba_d_conv"),
        ({"num_hidden_layers": True}, "line 3: num_hidden_layers"),
        ({"sliding_window": "1.000"}, "line 8: sliding_window"),
        ({"hidden_size": float("nan")}, "line 4: hidden_size"),
        ({"num_key_value_heads": 3}, "line 6: 3 KV heads do not divide"),
        ({"rope_scaling": {"type": "yarn", "factor": float("inf")}}, "rope factor"),
        ({"HIDDEN_SIZE": 512}, "'hidden_size' is given twice"),
        ({"torch_dtype": None}, "dtype is not stated"),
        ({"torch_dtype": "float8_e4m3fn"}, "does not describe the cache"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(change, cause, tmp_path):
    given = {key: value for key, value in (SMALL | change).items() if value is not ...}
    (tmp_path / "config.json").write_text(json.dumps(given, indent=2))
    with pytest.raises(ConfigError, match=rf"config\.json.*{cause}"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (TEXT.replace("256,", "256").encode(), "line 5: not valid JSON"),
        (b"", "is empty"),
        (b"[]", "one JSON object"),
        (b"[" * 100_000, "nested"),
        (gzip.compress(TEXT.encode())[:-20], "cut-off gzip"),
        (gzip.compress(b" " * (MAX_CONFIG_CHARACTERS + 1), 1), "more than"),
        (b"GGUF\x03", "not JSON: it begins 'GGUF.*not weights"),
    ],
    ids=range(7),
)
def test_a_broken_file_is_named(saved, cause, tmp_path):
    (tmp_path / "config.json").write_bytes(saved)
    with pytest.raises(ConfigError, match=rf"config\.json.*{cause}"):
        read(tmp_path)


def test_a_missing_or_odd_source_is_a_config_error(tmp_path):
    for source in (tmp_path, "someone/some-model", None, TEXT * 10, "a\0b"):
        with pytest.raises(ConfigError):
            read(source)


def test_reading_imports_neither_torch_nor_transformers():
    code = (
        f"import sys, kvflow.model as m; m.ModelSpec.from_hf_config({HYBRID});"
        "sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-Pc", code], check=False).returncode == 0


MIXED = ModelSpec(
    "mixed",
    [
        Attention(4, 16, dtype="float16", window=8),
        LatentAttention(64, dtype="float16"),
        Recurrent(1024),
        NoCache(),
        Attention(8, 16, dtype="float16"),
    ],
    max_length=99,
)


@pytest.mark.parametrize(("ranks", "heads"), [(2, (2, 4)), (8, (1, 1)), (16, (1, 1))])
def test_tensor_shards_split_heads_and_state_but_not_latents(ranks, heads):
    shard = MIXED.shard(tensor_parallel=ranks, tensor_rank=1)
    assert shard.layers == (
        Attention(heads[0], 16, dtype="float16", window=8),
        MIXED.layers[1],
        Recurrent(1024 // ranks),
        NoCache(),
        Attention(heads[1], 16, dtype="float16"),
    )
    assert (shard.name, shard.max_length) == ("mixed", 99)


def test_state_that_all_heads_share_is_replicated():
    bamba = read({"model_type": "bamba", "dtype": "bfloat16"})
    conv, recurrent = (8192 // 4 + 2 * 256) * 4 * 2, 128 // 4 * 64 * 256 * 4
    assert bamba.shard(tensor_parallel=4).layers[0].state_bytes == conv + recurrent


@pytest.mark.parametrize("stages", range(1, 8))
def test_each_layer_is_in_one_pipeline_stage_under_its_own_number(stages):
    model = ModelSpec("m", [Recurrent(size) for size in range(1, 8)])
    shards = [model.shard(pipeline_parallel=stages, pipeline_rank=rank) for rank in range(stages)]
    held = [pair for one in shards for pair in enumerate(one.layers) if pair[1] != NoCache()]
    assert held == list(enumerate(model.layers))
    assert len({one.shard_id for one in shards}) == stages


def test_ranks_with_equal_shapes_have_their_own_identity():
    assert MIXED.shard() == MIXED
    assert MIXED.shard(tensor_parallel=2) != MIXED.shard(tensor_parallel=2, tensor_rank=1)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (MIXED, {"tensor_parallel": 3}, "4 KV heads"),
        (MIXED, {"tensor_parallel": 2, "tensor_rank": 2}, "tensor_rank"),
        (MIXED, {"tensor_parallel": 2048}, "recurrent state"),
        (MIXED, {"pipeline_parallel": 6}, "pipeline_parallel"),
        (MIXED, {"pipeline_parallel": 5, "pipeline_rank": 3}, "keeps no cache"),
        (MIXED.shard(tensor_parallel=2), {"tensor_parallel": 2}, "already shard"),
    ],
)
def test_impossible_shards_are_refused(model, options, cause):
    with pytest.raises(ConfigError, match=cause):
        model.shard(**options)
