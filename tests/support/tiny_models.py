"""Tiny random Hugging Face models, and what transformers itself makes of them."""

import pytest

from kvflow.model.hf.layout import KNOWN

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

torch.set_num_threads(1)  # More only wait for each other, at these sizes.

WINDOW = 5
TINY = {
    "vocab_size": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 32,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
SMALLER = {
    "intermediate_size": 16,
    "ffn_dim": 16,
    "moe_intermediate_size": 8,
    "shared_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "moe_shared_expert_intermediate_size": 8,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "chunk_size": 8,
    "mamba_chunk_size": 8,
    "mamba_n_heads": 8,
}
QWEN_WINDOW = {"use_sliding_window": True, "max_window_layers": 3}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 4, "linear_num_key_heads": 2}
CHANGES = {
    "bamba": {"attn_layer_indices": [1, 4], "mamba_n_groups": 2},
    "deepseek_v2": {"num_key_value_heads": 4, "q_lora_rank": 8},
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 8},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 3},
    "mamba2": {"num_heads": 8, "head_dim": 8},
    "ministral": {"head_dim": 16},
    "nemotron_h": {"hybrid_override_pattern": "M-*EM*", "mamba_num_heads": 8},
    "qwen2": QWEN_WINDOW,
    "qwen2_moe": QWEN_WINDOW,
    "qwen3": QWEN_WINDOW,
    "qwen3_moe": {"use_sliding_window": True},
    "qwen3_5_moe_text": DELTA,
    "qwen3_5_text": DELTA,
    "qwen3_next": {**DELTA, "full_attention_interval": 3},
    "smollm3": {"use_sliding_window": True},
}


def tiny_settings(family, **changes):
    defaults = transformers.AutoConfig.for_model(family)
    written = TINY | {key: size for key, size in SMALLER.items() if hasattr(defaults, key)}
    if "mamba" in family:
        written.pop("intermediate_size", None)
    if KNOWN[family].windowed:
        written["sliding_window"] = WINDOW
    return written | CHANGES.get(family, {}) | changes


def tiny_model(family, **changes):
    """Its weights are large enough that every token of the past moves the logits."""
    settings = tiny_settings(family, **{"max_position_embeddings": 1024, **changes})
    config = transformers.AutoConfig.for_model(family, **settings)
    return randomized(
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    )


def randomized(model):
    seeded = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 or "sinks" in name:
                weight.normal_(0, 0.2, generator=seeded)
            if name.endswith("A_log"):
                weight.fill_(-3)  # A state that fades slowly.
    model.generation_config.eos_token_id = None
    return model.eval()


def generated(model, prompt, count):
    """`generate`'s greedy tokens, and the logits that each was chosen from."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits)
