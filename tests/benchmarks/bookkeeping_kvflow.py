"""Drives kvflow through its public calls, with its default settings."""

import contextlib

from bookkeeping_method import BLOCK

import kvflow


def _attention(kv_heads, head_dim, **options):
    return kvflow.Attention(kv_heads=kv_heads, head_dim=head_dim, dtype="float16", **options)


# The hybrids have about the proportions of Gemma 3 and of Qwen3.5.
MODELS = {
    "full attention": [_attention(8, 128)],
    "windowed hybrid": ([_attention(16, 128, window=1024)] * 5 + [_attention(16, 128)]) * 10,
    "recurrent hybrid": ([kvflow.Recurrent(2 << 20)] * 3 + [_attention(4, 256)]) * 8,
}


def meta_config(capacity, model="full attention"):
    spec = kvflow.ModelSpec(model, MODELS[model])
    with_null_page = f"{capacity + BLOCK} tokens"
    return kvflow.Config(spec, device="meta", device_size=with_null_page, tokens_per_block=BLOCK)


class Driver:
    def __init__(self, manager):
        self.manager = manager
        self.chunk = manager.config.max_chunk_tokens
        layers = manager.config.model.layers
        self.plain = all(getattr(layer, "window", 0) is None for layer in layers)

    async def prefill(self, prompt, new_tokens=1):
        """Like the peers, full attention takes a prompt whole. Hybrids are promised only chunks."""
        cache = await self.manager.acquire(prompt, max_new_tokens=new_tokens)
        start = cache.reused_tokens
        while start < len(prompt):
            end = len(prompt)
            if not self.plain:
                end = min(end, start + self.chunk, cache.snapshot_position or end)
            await cache.reserve(end - start)
            await cache.commit(prompt[start:end])
            start = end
        return cache

    async def serve(self, prompt):
        cache = await self.prefill(prompt)
        await cache.release_resources()
        return cache.reused_tokens

    async def decoding(self, prompts, steps):
        batch = self.manager.batch([await self.prefill(prompt, steps + 1) for prompt in prompts])

        async def step(sample):
            await batch.reserve(1)
            await batch.commit(sample)

        return step


@contextlib.asynccontextmanager
async def driving(config):
    async with kvflow.KVCacheManager(config) as manager:
        yield Driver(manager)


def opened(capacity, rows=1, longest=None):
    """It has no table to size, so it needs neither `rows` nor `longest`."""
    return driving(meta_config(capacity))
