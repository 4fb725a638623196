import re

import numpy as np
import pytest
from rigs import FULL, config_of, prompt, rig

import kvflow

TOKENS = prompt(1, 40)
MODEL = kvflow.ModelSpec("m", [FULL])
BAD_TOKENS = [None, 5, "text", [1, "2"], [1.0], [True], [-1], [2**31], [2**70], [[1]], {1}, {0: 1}]
BAD_TOKENS += [
    np.ones(2),
    np.ones(2, bool),
    np.ones((1, 2), int),
    np.array([2**32 + 1]),
    np.array(3),
]


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (4096, 4096),
        (np.int64(4096), 4096),
        (8e9, 8 * 10**9),
        ("4096", 4096),
        ("8GiB", 8 << 30),
        (" 8  gib ", 8 << 30),
        ("1.5 KiB", 1536),
        ("500MB", 500 * 10**6),
        ("1M tokens", 16 * 10**6),
        ("2k Tokens", 32_000),
        ("1,000 tokens", 16_000),
        ("1_000 bytes", 1000),
    ],
)
def test_sizes_read_as_people_write_them(size, expected):
    assert kvflow.Config(MODEL, device_size=size).device_size == expected


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"device_size": size}
            for size in ("8G", "1,5GB", "lots", "", -1, True, 0.5, 10, "9" * 999, 2**60)
        ),
        {"host_size": 1},
        {"host_size": np.array(0.5)},
        {"draft_tokens": np.ones(2, int)},
        {"device": "tpu"},
        {"device": 0},
        {"tokens_per_block": 0},
        {"max_chunk_tokens": "many"},
        {"eviction": "fifo"},
        {"layout": "nhd "},
        {"io_timeout": float("nan")},
        {"draft_model": "small"},
        {"disk_size": "1GB"},
        {"disk_path": "cache"},
        {"disk_path": "~no such user/cache", "disk_size": "1GB"},
        {"device": "meta", "disk_path": "cache", "disk_size": "1GB"},
    ],
    ids=lambda options: str(options)[:40],
)
def test_a_bad_setting_is_refused(options):
    with pytest.raises(kvflow.ConfigError):
        kvflow.KVCacheManager(kvflow.Config(MODEL, **{"device": "cpu"} | options))


def test_a_password_stays_out_of_the_configs_text():
    assert "secret" not in repr(config_of(remote_url="valkey://:secret@127.0.0.1"))


@pytest.mark.parametrize(
    "options",
    [
        *({"prompt": tokens} for tokens in (*BAD_TOKENS, [], iter([1]))),
        *({"max_new_tokens": count} for count in (-1, 1.5, None, "3", True, np.ones(2, int))),
        {"media": np.ones(2)},
        {"salt": 5},
        {"adapter": b"v1"},
        {"request_id": 5},
        {"max_reused_tokens": -1},
        {"max_decode_tokens": 0},
        {"prefilled": "ticket"},
        {"media": ["image"]},
        {"media": [kvflow.Media(b"a", 30, 11)]},
        {"media": [kvflow.Media(b"a", 3, 1), kvflow.Media(b"b", 3, 1)]},
    ],
    ids=lambda options: str(options).split(" at 0x")[0],
)
async def test_a_bad_request_is_refused_and_leaves_no_trace(options):
    async with rig() as (manager, _):
        before = manager.stats()
        with pytest.raises(kvflow.InvalidArgumentError):
            await manager.acquire(**{"prompt": TOKENS} | options)
        assert manager.stats() == before


async def test_a_huge_request_is_refused_before_it_is_read():
    async with rig() as (manager, _):
        for tokens, more in ((range(10**15), 0), ([1], 10**30)):
            with pytest.raises(kvflow.RequestTooLargeError, match="limit of 1024"):
                await manager.acquire(tokens, max_new_tokens=more)


async def test_a_bad_step_leaves_the_cache_as_it_was():
    async with rig(FULL, kvflow.NoCache()) as (manager, engine), manager.request(TOKENS) as cache:
        await cache.reserve(20)
        for count in (-1, 1.5, None, "3", [1, 2]):
            with pytest.raises(kvflow.InvalidArgumentError):
                await cache.reserve(count)
        for count in (41, 2**40, 2**80):
            with pytest.raises(kvflow.RequestTooLargeError):
                await cache.reserve(count)
        for tokens in (*BAD_TOKENS, TOKENS[:21], TOKENS[1:5]):
            with pytest.raises(kvflow.InvalidArgumentError):
                await cache.commit(tokens)
        for layer in (-1, 1, 2, "0", np.array(0.0)):
            with pytest.raises(kvflow.InvalidArgumentError):
                cache.page_table(layer)
        for caches in ([cache, cache], [None], cache):
            with pytest.raises(kvflow.InvalidArgumentError):
                manager.batch(caches)
        with pytest.raises(ValueError, match="read-only"):
            cache.page_table(0)[0] = 0
        assert (cache.state, cache.committed_tokens) == ("prefill", 0)
        await engine.feed(cache, TOKENS)


async def test_a_watcher_that_raises_or_leaves_harms_no_request_and_no_other_watcher():
    async with rig() as (manager, engine):
        with pytest.raises(kvflow.InvalidArgumentError):
            manager.watch(None)
        calls = []
        leave = manager.watch(lambda: leave())
        manager.watch(lambda: calls.append(None))
        manager.watch(lambda: 1 / 0)
        async with manager.request(TOKENS) as cache:
            assert len(calls) == 1
            await engine.feed(cache, TOKENS)
        assert cache.state == "released"


def test_the_size_that_the_error_advises_is_enough():
    head = {"kv_heads": 16, "head_dim": 128, "dtype": "bfloat16"}
    layers = [kvflow.Attention(**head)] * 10 + [kvflow.Attention(**head, window=1024)] * 52
    with pytest.raises(kvflow.ConfigError, match="at least") as refusal:
        kvflow.KVCacheManager(config_of(*layers, device="meta", device_size=1))
    advised = re.search(r"at least ([\d,]+)", str(refusal.value))[1]
    assert kvflow.KVCacheManager(config_of(*layers, device_size=advised)).max_sequence_length
