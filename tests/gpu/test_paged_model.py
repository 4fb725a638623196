"""A tiny random model on the device's pages, against `generate` on the same device."""

import pytest

import kvflow

FAMILIES = {
    "llama": {"num_hidden_layers": 2},
    "gemma3_text": {"num_hidden_layers": 2, "head_dim": 8, "sliding_window_pattern": 2},
    "qwen3_5_text": {
        "num_hidden_layers": 2,
        "head_dim": 16,
        "full_attention_interval": 2,
        "linear_num_value_heads": 4,
    },
}
NEW_TOKENS = 6


# Torch cannot put a model on the stand-in.
@pytest.mark.parametrize(
    "device_name", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("family", FAMILIES)
async def test_cold_and_restored_prompts_give_generates_tokens(monkeypatch, card, family):
    pytest.importorskip("transformers", minversion="5.27")
    from tiny_models import tiny_model, torch

    from kvflow.integrations.transformers import PagedModel, model_spec

    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # Its convolutions round to TF32.
    model = tiny_model(family, **FAMILIES[family]).to(card.torch_device)
    sizes = {"device_size": "64KiB", "host_size": "2MiB", "tokens_per_block": 4}
    config = kvflow.Config(model_spec(model), device=card.name, max_chunk_tokens=9, **sizes)
    prompt = [3 + 7 * place % 29 for place in range(26)]
    ids = torch.tensor([prompt], device=card.torch_device)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False}
    expected = model.generate(ids, max_new_tokens=NEW_TOKENS, **options)[0].tolist()

    async with kvflow.KVCacheManager(config) as manager:
        paged = PagedModel(model, manager)

        async def answer():
            tokens = list(prompt)
            async with manager.request(prompt, max_new_tokens=NEW_TOKENS) as cache:
                for _ in range(NEW_TOKENS):
                    logits = await paged.extend(cache, tokens[cache.committed_tokens :])
                    tokens.append(int(logits.argmax()))
            return tokens, cache.reused_tokens

        assert await answer() == (expected, 0)
        for number in range(40):  # These push the prompt's pages to the host.
            async with manager.request([number + 100] * 24) as cache:
                for _ in range(3):
                    await cache.reserve(8)
                    await cache.commit([number + 100] * 8)
        tokens, reused = await answer()
        assert tokens == expected
        assert reused > 0
        assert manager.stats().tiers["host"].bytes_read > 0
