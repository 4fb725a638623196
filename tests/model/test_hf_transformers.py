"""The config reader against transformers itself: its defaults, and the caches that it builds."""

import json

import pytest
from tiny_models import tiny_settings

from kvflow.model import Attention, LatentAttention, ModelSpec, NoCache, Recurrent, hf_state_parts
from kvflow.model.hf.families import FAMILIES, WRAPPERS

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOKENS = 9
CASES = [(family, {}) for family in FAMILIES] + [
    ("falcon", {"multi_query": False}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ("gpt_bigcode", {"multi_query": False}),
    ("qwen2", {"sliding_window": 4, "max_window_layers": 0}),
]


def bytes_of(*tensors):
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


@pytest.mark.parametrize(("family", "changes"), CASES, ids=[family for family, _ in CASES])
def test_spec_matches_the_cache_that_transformers_builds(family, changes):
    written = tiny_settings(family, **changes)
    config = transformers.AutoConfig.for_model(family, **written)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        output = model(torch.ones(1, TOKENS, dtype=torch.long), use_cache=True)
    cache = output.get("past_key_values") or output.get("cache_params")

    spec = ModelSpec.from_hf_config(model.config)
    from_file = ModelSpec.from_hf_config({"model_type": family, **written}, dtype="bfloat16")
    assert from_file.layers == spec.layers
    parts = hf_state_parts(model.config)
    for number, (ours, theirs) in enumerate(zip(spec.layers, cache.layers, strict=True)):
        match ours:
            case Attention():
                assert ours.window == getattr(theirs, "sliding_window", None)
                assert (ours.kv_heads, ours.head_dim) == theirs.keys.shape[1::2]
                held = theirs.keys.shape[2]
                assert ours.bytes_per_token * held == bytes_of(theirs.keys, theirs.values)
            case LatentAttention():
                assert ours.bytes_per_token * TOKENS == bytes_of(theirs.keys, theirs.values)
            case Recurrent():
                tensors = (theirs.conv_states[0], theirs.recurrent_states[0])
                assert ours.state_bytes == bytes_of(*tensors)
                assert [(part.shape, f"torch.{part.dtype}") for part in parts[number]] == [
                    (tensor.shape[1:], str(tensor.dtype)) for tensor in tensors
                ]
            case NoCache():
                assert type(theirs).__name__ == "DummyLayer"


@pytest.mark.parametrize("family", [*FAMILIES, *WRAPPERS])
def test_omitted_fields_get_the_defaults_of_transformers(family):
    given = {"hybrid_override_pattern": "M*"} if family == "nemotron_h" else {}
    if family in WRAPPERS:
        given = {"text_config": {"vocab_size": 32}}
    bare = ModelSpec.from_hf_config({"model_type": family, **given}, dtype="float16", name="m")
    filled = transformers.AutoConfig.for_model(family, **given)
    assert bare == ModelSpec.from_hf_config(filled, dtype="float16", name="m")


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5", "nemotron_h", "mamba2", "gpt2"])
def test_a_config_has_one_name_as_an_object_a_folder_and_a_dict(family, tmp_path):
    config = transformers.AutoConfig.for_model(family, dtype="bfloat16")
    config.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert len({ModelSpec.from_hf_config(source) for source in (config, tmp_path, saved)}) == 1
