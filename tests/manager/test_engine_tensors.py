"""A manager on an engine's own tensors."""

import contextlib

import attrs
import numpy as np
import pytest
from rigs import config_of, prompt

import kvflow
from kvflow.testing import FakeEngine, checked_manager

LAYER = kvflow.Attention(kv_heads=2, head_dim=4, dtype="float16")
TOKENS, PAGES = prompt(1, 70), 7


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


def halves(tensor, shape=(PAGES, 16, 2, 4)):
    return [half.reshape(shape) for half in tensor]


FORMS = {  # Each gives the entry, and from that its K and V as [pages, tokens, heads, width].
    "together": (lambda: zeros(PAGES, 2, 16, 2, 4), lambda one: one.swapaxes(0, 1)),
    "K and V first": (lambda: zeros(2, PAGES, 16, 2, 4), list),
    "apart": (lambda: (zeros(PAGES, 16, 2, 4), zeros(PAGES + 3, 16, 2, 4)), list),
    "a row for each token": (lambda: tuple(zeros(2, PAGES * 16, 2, 4)), halves),
    "heads first in memory": (lambda: zeros(2, PAGES, 2, 16, 4).swapaxes(2, 3), list),
    "padded": (lambda: zeros(PAGES, 3, 2, 16, 2, 8)[:, 1, ..., :4], lambda one: one.swapaxes(0, 1)),
}


@pytest.mark.parametrize("form", FORMS)
async def test_every_tier_works_on_each_form_and_stores_the_usual_pages(form, tmp_path):
    config = config_of(LAYER, LAYER, host_pages=40, disk_path=tmp_path, disk_size="4MiB")
    make, split = FORMS[form]
    tensors = [make(), make()]
    kv = [half for entry in tensors for half in split(entry)]

    def content(tokens):
        return np.random.default_rng(tokens[0]).random((4, 99, 2, 4)).astype(np.float16)

    async def serve(manager, tokens, kv):
        async with manager.request(tokens) as cache:
            hit = cache.reused_tokens
            await cache.reserve(len(tokens) - hit)
            blocks, offsets = np.divmod(np.arange(len(tokens)), 16)
            pages = cache.page_table(0)[blocks]
            for half, values in zip(kv, content(tokens), strict=True):
                assert np.array_equal(half[pages[:hit], offsets[:hit]], values[:hit])
                half[pages[hit:], offsets[hit:]] = values[hit : len(tokens)]
            await cache.commit(tokens[hit:])
        return hit

    async with checked_manager(config, tensors=tensors) as manager:
        assert manager.total_pages() == {"full": PAGES - 1}
        await serve(manager, TOKENS, kv)
        assert await serve(manager, [*TOKENS[:40], 1], kv) == 40
        await serve(manager, prompt(2, 96), kv)
        assert await serve(manager, TOKENS, kv) == 69
        assert manager.stats().tiers["host"].reused_tokens
    async with checked_manager(config, tensors=tensors) as manager:
        assert await serve(manager, prompt(2, 96), kv) == 95
    async with checked_manager(config) as manager:
        own = [half for n in (0, 1) for half in np.asarray(manager.pool(n)).swapaxes(0, 1)]
        assert await serve(manager, TOKENS, own) == 64


async def test_each_group_has_the_pages_of_its_own_tensors(device_name, tmp_path):
    scaled = attrs.evolve(LAYER, window=20, values_per_scale=4, scale_dtype="float16")
    layers = LAYER, kvflow.NoCache(), scaled, kvflow.Recurrent(48)
    options = {
        "host_pages": 200,
        "disk_path": tmp_path,
        "disk_size": "4MiB",
        "max_chunk_tokens": 32,
    }
    config = config_of(*layers, device=device_name, **options)
    # Another manager's pool is memory on the same device.
    shapes = [(16, LAYER), (8, scaled), (4, layers[3])]
    async with contextlib.AsyncExitStack() as stack:
        pools = []
        for pages, layer in shapes:
            size = pages * (48 if layer is layers[3] else 16 * layer.bytes_per_token)
            one = attrs.evolve(config_of(layer, device=device_name), device_size=size)
            pools.append(await stack.enter_async_context(kvflow.KVCacheManager(one)))
        window = {"values": pools[1].pool(0), "scales": pools[1].pool(0, scales=True)}
        tensors = [pools[0].pool(0), None, window, pools[2].pool(0)]
        manager = await stack.enter_async_context(checked_manager(config, tensors=tensors))
        assert manager.total_pages() == {"full": 15, "window_20": 7, "state": 3}
        assert manager.max_sequence_length == 15 * 16
        engine = FakeEngine(manager)
        for number in (1, 2, 3):
            await engine.serve(prompt(number, 200))
        await manager.sleep()
        await manager.wake()
        assert await engine.serve([*prompt(1, 200), 5]) == 200
        with pytest.raises(kvflow.InvalidArgumentError, match="your own tensors"):
            await manager.resize("device", "1MiB")


async def test_a_state_may_be_several_tensors_of_different_types():
    state = zeros(4, 3, 4), zeros(4, 6, dtype=np.float32)
    async with checked_manager(config_of(kvflow.Recurrent(48)), tensors=[state]) as manager:
        async with manager.request([1]) as cache:
            await cache.reserve(1)
            for part in state:
                part[cache.page_table(0)] = 3
            await cache.commit([1])
            async with await cache.fork() as child:
                assert child.page_table(0) != cache.page_table(0)
                assert all((part[child.page_table(0)] == 3).all() for part in state)


def read_only():
    tensor = zeros(PAGES, 2, 16, 2, 4)
    tensor.flags.writeable = False
    return tensor


GOOD = zeros(PAGES, 2, 16, 2, 4)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (
            zeros(PAGES, 2, 2, 16, 4),
            r"layer 1 has the shape \[7, 2, 2, 16, 4\]; give \[pages, 2, 16",
        ),
        ((zeros(PAGES, 16, 2, 4), zeros(PAGES, 16, 2, 5)), "layer 1 has the shape"),
        (zeros(PAGES, 2, 16, 2, 4, dtype=np.float32), "layer 1 is float32; the model's is float16"),
        (None, "no tensor for layer 1"),
        ("text", "layer 1: a str is not a tensor"),
        (read_only(), "layer 1 is read-only"),
        (GOOD, "layer 1 overlaps layer 0"),
        ((GOOD[:, 0].copy(),) * 2, "the V of layer 1 overlaps the K of layer 1"),
        ({"values": GOOD.copy(), "index": GOOD.copy()}, "no place for 'index' of layer 1"),
        (zeros(1, 2, 16, 2, 4), "no room for the null page"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(second, message):
    with pytest.raises(kvflow.ConfigError, match=message):
        kvflow.KVCacheManager(config_of(LAYER, LAYER), tensors=[GOOD, second])


def test_a_wrong_count_or_device_is_refused(driver):
    with pytest.raises(kvflow.ConfigError, match="each of the 2 layers"):
        kvflow.KVCacheManager(config_of(LAYER, LAYER), tensors=[GOOD])
    with pytest.raises(kvflow.ConfigError, match="layer 0 is on cpu, and the cache on cuda:0"):
        kvflow.KVCacheManager(config_of(LAYER, device="cuda:0"), tensors=[GOOD])
