"""Kernels load 16 bytes at a time. The manual says when every layer starts on such a boundary."""

import random

import pytest

import kvflow


def random_layer(draw):
    if draw.random() < 0.2:
        return kvflow.Recurrent(state_bytes=draw.randrange(1, 9999))
    scaled = {"dtype": "float8_e4m3fn", "values_per_scale": 16, "scale_dtype": "uint8"}
    return kvflow.Attention(
        kv_heads=draw.choice([1, 3]),
        head_dim=draw.choice([16, 48, 80]),
        window=draw.choice([None, 32, 100]),
        **draw.choice([{"dtype": "bfloat16"}, scaled]),
    )


@pytest.mark.parametrize("seed", range(40))
async def test_blocks_of_a_multiple_of_16_tokens_keep_every_layer_aligned(seed):
    draw = random.Random(seed)
    layers = [random_layer(draw) for _ in range(5)]
    config = kvflow.Config(
        kvflow.ModelSpec("test", layers),
        device="cpu",
        device_size=draw.randrange(1 << 20, 4 << 20),
        tokens_per_block=draw.choice([16, 48]),
    )
    async with kvflow.KVCacheManager(config) as manager:
        for pool in map(manager.pool, range(len(layers))):
            assert (pool.address % 16, pool.strides[0] % 16) == (0, 0)
