import pytest

pytest.importorskip("transformers")

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import kvflow
from kvflow.integrations.transformers import PagedModel, model_spec


async def test_a_model_follows_a_device_that_grows():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes))
    config = kvflow.Config(model_spec(model), device="cpu", device_size="32 tokens")
    prompt = list(range(90))
    async with kvflow.KVCacheManager(config) as manager:
        paged = PagedModel(model, manager)
        await manager.resize("device", "128 tokens")
        async with manager.request(prompt) as cache:
            logits = await paged.extend(cache, prompt)
    torch.testing.assert_close(logits, model(torch.tensor([prompt])).logits[0, -1])
