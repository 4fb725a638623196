"""The config reader against transformers itself: its defaults, and the caches that it builds."""

import importlib
import json
import re
import warnings
from pathlib import Path

import pytest

from kvflow.errors import ConfigError
from kvflow.model import (
    Attention,
    CrossAttention,
    LatentAttention,
    ModelSpec,
    Recurrent,
    SharedKV,
    hf_state_parts,
)
from kvflow.model.hf.families import REFUSED, SIZED, WRAPPERS
from kvflow.model.hf.layout import KNOWN
from kvflow.model.hf.seq2seq import COMPOSITES

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
auto = transformers.models.auto.modeling_auto

TOKENS, ENCODED = 9, 7
TASKS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT")
GENERATORS = sorted(
    {name for task in TASKS for name in getattr(auto, f"MODEL_FOR_{task}_MAPPING_NAMES")}
)
MANUAL = (Path(__file__).parents[2] / "docs/models.md").read_text()
DEEPSEEK_V4 = Path(__file__).parents[3] / "shared/data/configs/DeepSeek-V4-Flash.json"
LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "layers")
LAYER_COUNTS += ("encoder_layers", "decoder_layers", "num_decoder_layers", "num_encoder_layers")
SHAPING = re.compile(r"head|window|_types?$|kv|index_|conv|state$|^(linear|mamba|num_d|is_enc)")
ROPE = {"rope_type": "default", "rope_theta": 1e4}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
HYBRID = {"layers_block_type": ["linear_attention", "hybrid"]}
# What a default config lacks to be built with few layers, or to show all its types of layer.
CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "cohere_asr": {"hidden_size": 1280},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * 2},
    "deepseek_v2": EXPERTS | {"moe_intermediate_size": 16},
    "qwen3_omni_moe_text": {"num_attention_heads": 16},
    "dory": {"num_hidden_layers": 5, "n_input_layers": 2, "n_recurrent_layers": 2}
    | {"n_output_layers": 1},
    "dots1": EXPERTS | {"max_window_layers": 1, "max_position_embeddings": 8192},
    "gemma3n_text": {"num_hidden_layers": 10, "num_kv_shared_layers": 5},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": {"hidden_size": 2048},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "moonshine_streaming": {"num_key_value_heads": 8},
    "qwen4_exp_text": {"indexer_head_dim": 256, "indexer_n_heads": 4, "indexer_kv_heads": 1}
    | {"indexer_budget": 16, "indexer_compress_ratio": 4},
    "pix2struct_text_model": {"is_encoder_decoder": True},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "step3p5": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": HYBRID | {"tie_word_embeddings": False},
    "zamba2": HYBRID,
    **{name: {"sliding_window": 4} for name in ("exaone4", "exaone_moe", "olmo3")},
    **{name: {"head_dim": 64} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "hunyuan_vl_text": {"head_dim": 64, "rope_parameters": ROPE | {"mrope_section": [8] * 4}},
}
ONE_BLOCK = {"index_n_heads": 2}
VARIANTS = [
    ("falcon", {"multi_query": False}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 1}),
    ("gpt_bigcode", {"multi_query": False}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    ("gemma4_text", {"num_hidden_layers": 8, "num_kv_shared_layers": 2}),
    ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ("glm_moe_dsa", {"index_topk_pattern": "FS"}),
    ("minimax_m3_vl_text", {"layer_types": ["full_attention", "indexed_attention"]} | ONE_BLOCK),
    ("lfm2", {"full_attn_idxs": [1]}),
    ("zamba2", {"attention_head_dim": 80}),
    ("bailing_hybrid", {"linear_num_heads": 16, "linear_conv_kernel_dim": 2}),
]
# Their forward passes look at values, which the meta device does not have.
SMALL = {"hidden_size": 96, "num_attention_heads": 6, "intermediate_size": 16, "vocab_size": 400}
ON_CPU = dict.fromkeys(
    ("big_bird", "jetmoe", "megatron-bert", "rembert", "roformer", "xmod"), SMALL
)
ON_CPU["dbrx"] = {"d_model": 64, "vocab_size": 32, "ffn_config": {"ffn_hidden_size": 64}}
# Transformers names these classes apart from their configs.
MODELS = {
    "bert-generation": "BertGenerationEncoder",
    "granite4_vision_text": "Granite4VisionTextModel",
    "seamless_m4t": "SeamlessM4TForTextToText",
    "seamless_m4t_v2": "SeamlessM4Tv2ForTextToText",
    "kosmos_2_5_text_model": "Kosmos2_5TextModel",
    "kosmos_2_text_model": "Kosmos2TextModel",
    "pop2piano": "Pop2PianoForConditionalGeneration",
    "qwen2_5_omni_text": "Qwen2_5OmniThinkerTextModel",
    "qwen3_omni_moe_text": "Qwen3OmniMoeThinkerTextModel",
    "trocr": "TrOCRDecoder",
}
# These keep their state outside the usual cache.
OWN_STATES = {
    "minimax": lambda output, _: [[one] for one in output.past_key_values.linear_cache],
    "recurrent_gemma": lambda _, model: [
        [block.conv1d_state, block.rg_lru.recurrent_states] if hasattr(block, "rg_lru") else []
        for block in (layer.temporal_block for layer in model.layers)
    ],
    "rwkv": lambda output, _: [[one[..., n] for one in output.state] for n in range(2)],
    "xlstm": lambda output, _: list(output.cache_params.rnn_state.values()),
}


def read(config):
    return ModelSpec.from_hf_config(config, dtype="bfloat16", name="model")


def config_class(family):
    return transformers.CONFIG_MAPPING[family]


def settings(family):
    """Few layers, and sizes that differ from each other."""
    defaults = config_class(family)().to_dict()
    types = defaults.get("layer_types") or []
    enough = max([2, *(types.index(one) + 1 for one in set(types))])
    written = {key: enough for key in LAYER_COUNTS if key in defaults}
    if "num_key_value_heads" in defaults and not {"kv_lora_rank", "compress_rates"} & set(defaults):
        written["num_key_value_heads"] = 2 - defaults.get("num_attention_heads", 0) % 2
    if KNOWN[family].derived.__name__ == "check" and "is_decoder" in defaults:
        written["is_decoder"] = True
    return written | ON_CPU.get(family, {}) | CHANGES.get(family, {})


def run(config):
    """What the model returns after a prompt, and the model."""
    stem = type(config).__name__.removesuffix("Config")
    name = MODELS.get(config.model_type) or auto.MODEL_MAPPING_NAMES.get(config.model_type)
    if not isinstance(name, str):
        name = next(
            one for one in (f"{stem}Model", f"{stem[:-4]}Model") if hasattr(transformers, one)
        )
    if hasattr(transformers, name):
        kind = getattr(transformers, name)
    else:
        module = type(config).__module__.replace("configuration", "modeling")
        kind = getattr(importlib.import_module(module), name)
    with torch.device("cpu" if config.model_type in ON_CPU else "meta"):
        model = kind._from_config(config, dtype=torch.bfloat16, attn_implementation="eager").eval()
    inputs = {"input_ids": torch.ones(1, TOKENS, dtype=torch.long, device=model.device)}
    if config.is_encoder_decoder:
        hidden = torch.ones(1, ENCODED, config.hidden_size).to(model.device, model.dtype)
        inputs["encoder_hidden_states"], model = hidden, model.get_decoder()
    if config.model_type == "granite4_vision_text":
        inputs["cache"] = transformers.DynamicCache(config=config)
    if config.model_type == "speecht5":
        inputs["hidden_states"] = hidden[:, :1].expand(1, TOKENS, -1)
        del inputs["input_ids"]
        model = model.wrapped_decoder
    if config.model_type == "fsmt":
        inputs |= dict.fromkeys(f"{one}_padding_mask" for one in ("encoder", "decoder"))
        inputs["decoder_causal_mask"] = None
        inputs["cache"] = transformers.EncoderDecoderCache(
            *[transformers.DynamicCache() for _ in "ab"]
        )
    with torch.no_grad():
        return model(**inputs, use_cache=True), model


def size(*tensors):
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def states_of(layer):
    names = ("conv_states", "recurrent_states", "compression_tails")
    found = (one for name in names for one in getattr(layer, name, {}).values())
    return [one for one in found if one is not None]


def check_heads(ours, theirs):
    assert (ours.kv_heads, ours.head_dim) == theirs.keys.shape[1::2]
    assert (getattr(ours, "value_dim", None) or ours.head_dim) == theirs.values.shape[-1]


def check_layer(ours, theirs, cross, parts):
    buffers = dict(getattr(ours, "buffers", ()))
    if isinstance(ours, Attention | LatentAttention):
        assert ours.window == getattr(theirs, "sliding_window", ours.window and "none")
        if isinstance(ours, Attention):
            check_heads(ours, theirs)
        elif theirs.keys.shape == theirs.values.shape and ours.dim == theirs.keys.shape[-1]:
            assert theirs.keys.shape[1] == 1  # The key is the value.
        else:
            assert ours.dim == theirs.keys.shape[-1] + theirs.values.shape[-1]
    else:
        assert getattr(theirs, "keys", None) is None
    assert ("cross" in buffers) == (cross is not None)
    if cross is not None:
        check_heads(buffers.pop("cross"), cross)
    states = [one for one in (ours, *buffers.values()) if isinstance(one, Recurrent)]
    assert sum(one.state_bytes for one in states) == size(*states_of(theirs))
    assert [part.nbytes for part in parts] == [size(one) for one in states_of(theirs)]
    histories = [
        ((1, -(-TOKENS // one.tokens_per_entry), one.width), f"torch.{one.dtype}")
        for one in buffers.values()
        if one not in states
    ]
    compressed = getattr(theirs, "compressed_states", {}).values()
    assert histories == [(one.shape, str(one.dtype)) for one in compressed]


@pytest.fixture(autouse=True)
def without_values(monkeypatch):
    """Models look at their input to warn of padding, and a meta tensor has no value to give."""
    truth = torch.Tensor.__bool__
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda one: not one.is_meta and truth(one))
    with warnings.catch_warnings(action="ignore"):
        yield


@pytest.mark.parametrize("family", GENERATORS)
def test_each_generating_family_is_read_or_refused_in_the_manual(family):
    if family in REFUSED:
        with pytest.raises(ConfigError, match="is not read"):
            read({"model_type": family})
        assert f"`{family}`" in MANUAL
        return
    config = config_class(family)(**(settings(family) if family in KNOWN else {}))
    if family == "qwen4_exp":
        config = config_class(family)(text_config=settings("qwen4_exp_text"))
    text = config.get_text_config(decoder=True)
    if family in KNOWN or family in COMPOSITES:
        assert f"`{family}`" in MANUAL
        assert read(config).layers
    else:
        assert text.model_type in KNOWN
        assert read(config).layers == read(text).layers
        if text.model_type.startswith(f"{family}_text") and "text_config" in config.sub_configs:
            nameless = config.to_dict()
            del nameless["text_config"]["model_type"]
            assert read(nameless).layers == read(text).layers


@pytest.mark.parametrize(
    ("family", "changes"),
    [(one, {}) for one in KNOWN] + VARIANTS,
    ids=lambda one: one if isinstance(one, str) else "",
)
def test_spec_matches_the_cache_that_transformers_builds(family, changes):
    config = config_class(family)(**settings(family) | changes)
    spec, parts = read(config), hf_state_parts(config, dtype="bfloat16")
    output, model = run(config)
    if family in OWN_STATES:
        states = OWN_STATES[family](output, model)
        sizes = {
            n: [size(one) for one in own] for n, own in enumerate(states) if any(map(len, own))
        }
        assert sizes == {n: [part.nbytes for part in own] for n, own in parts.items()}
        return
    cache = output.get("past_key_values") or output.get("cache_params")
    crosses = cache.cross_attention_cache.layers if config.is_encoder_decoder else None
    layers = getattr(cache, "self_attention_cache", cache).layers
    for number, (ours, theirs) in enumerate(zip(spec.layers, layers, strict=True)):
        if family == "gpt_neo":  # It keeps all the tokens, and masks those outside the window.
            theirs.sliding_window = {"local": config.window_size}.get(
                config.attention_layers[number]
            )
        if isinstance(ours, CrossAttention):
            attention = model.layers[number].cross_attn
            assert (ours.kv_heads, ours.head_dim) == (
                attention.num_key_value_heads,
                attention.head_dim,
            )
        check_layer(ours, theirs, crosses and crosses[number], parts.get(number, ()))
    for number, mode in enumerate(getattr(config, "kv_sharing_modes", None) or ()):
        assert isinstance(spec.layers[number], SharedKV) == (mode == "reuse")
        if mode == "reuse":
            assert config.kv_sharing_modes[owner := spec.layers[number].layer] == "store"
            assert config.layer_types[owner] == config.layer_types[number]


@pytest.mark.skipif(not DEEPSEEK_V4.exists(), reason="the published configs are not here")
def test_deepseek_v4_flash_matches_the_cache_that_transformers_builds():
    given = json.loads(DEEPSEEK_V4.read_text()) | {"quantization_config": None}
    ratios, spec = given["compress_ratios"], read(DEEPSEEK_V4)
    parts = hf_state_parts(DEEPSEEK_V4)
    first = given | {"num_hidden_layers": 4, "compress_ratios": ratios[:4]}  # Each type of layer.
    output, _ = run(config_class("deepseek_v4").from_dict(first))
    theirs = dict(zip(ratios, output.past_key_values.layers, strict=False))
    assert len(spec.layers) == 43
    for number, ours in enumerate(spec.layers):
        check_layer(ours, theirs[ratios[number]], None, parts.get(number, ()))
    assert read(given | {"model_type": "deepseek_ref"}).layers == spec.layers


@pytest.mark.parametrize("family", KNOWN)
def test_an_omitted_field_gets_the_default_of_transformers_or_is_asked_for(family):
    kind, written = config_class(family), settings(family)
    if "hidden_size" in kind().to_dict():
        written["hidden_size"] = 2 * kind().hidden_size  # So no default is right by chance.
    try:
        whole = kind(**written).to_dict()
    except Exception:
        whole = kind(**settings(family)).to_dict()
    for key in filter(SHAPING.search, whole):
        given = {name: value for name, value in whole.items() if name != key}
        try:
            filled = read(kind.from_dict(json.loads(json.dumps(given))))
            ours = read(given)
        except Exception:  # One of the two asks for it.
            continue
        assert ours.layers == filled.layers, key
    assert read(whole).layers


@pytest.mark.parametrize(
    "family", [*SIZED, *(name for name, text in WRAPPERS.items() if text in SIZED)]
)
def test_a_config_of_the_commonest_families_may_omit_every_size(family):
    given = {"hybrid_override_pattern": "M*"} if family == "nemotron_h" else {}
    if family in WRAPPERS:
        given = {"text_config": {"vocab_size": 32}}
    filled = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(given)))
    assert read({"model_type": family, **given}) == read(filled)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5", "nemotron_h", "mamba2", "gpt2"])
def test_a_config_has_one_name_as_an_object_a_folder_and_a_dict(family, tmp_path):
    config = transformers.AutoConfig.for_model(family, dtype="bfloat16")
    config.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert len({ModelSpec.from_hf_config(source) for source in (config, tmp_path, saved)}) == 1
