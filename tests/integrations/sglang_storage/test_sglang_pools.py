"""KVFlowStorage, made by SGLang's factory, over SGLang's own host pools."""

import contextlib
import hashlib

import pytest

pytest.importorskip("sglang", reason="SGLang is not installed")

import torch
from sglang.srt.mem_cache import device_pool_info as info
from sglang.srt.mem_cache import memory_pool_host
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheFile,
    HiCacheStorageConfig,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
)
from sglang.srt.mem_cache.pool_host import common, dsa, mamba, mha, mla
from sglang.srt.mem_cache.storage import StorageBackendFactory

from kvflow.integrations.sglang.engine import revision_of

PAGE, LAYERS, TOKENS = 64, 3, 512
CPU = torch.device("cpu")
DYNAMIC = {
    "backend_name": "kvflow",
    "module_path": "kvflow.integrations.sglang",
    "class_name": "KVFlowStorage",
}
PLACE = {"device_capacity_tokens": TOKENS, "start_layer": 0, "end_layer": LAYERS}
KEYS = [hashlib.sha256(b"%d" % number).hexdigest() for number in range(8)]


@pytest.fixture(autouse=True)
def _random_unpinned_memory(monkeypatch):
    def allocate(dims, dtype, *_, **__):
        memory = torch.empty(dims, dtype=dtype)
        memory.view(torch.uint8).random_(0, 256)
        return memory

    for device in ("cpu", CPU):
        monkeypatch.setitem(common.ALLOC_MEMORY_FUNCS, device, allocate)


def layers(*shape, dtype=torch.bfloat16):
    return tuple(torch.zeros(shape, dtype=dtype) for _ in range(LAYERS))


def pointers(tensors):
    return torch.tensor([one.data_ptr() for one in tensors], dtype=torch.uint64)


def attention(layout="page_first", heads=2, width=16):
    k, v = layers(TOKENS, heads, width), layers(TOKENS, heads, width)
    buffers = info.KVBuffers(
        k=k, v=v, k_data_ptrs=pointers(k), v_data_ptrs=pointers(v), layout=info.KVBufferLayout.NHD
    )
    described = info.MHABufferInfo(
        buffers=buffers,
        page_size=PAGE,
        head_num=heads,
        head_dim=width,
        v_head_dim=width,
        dtype=torch.bfloat16,
        device=CPU,
    )
    return mha.MHATokenToKVPoolHost(described, 2, 0, PAGE, layout, pin_memory=False, **PLACE)


def latent(layout="page_first"):
    buffers = layers(TOKENS, 1, 40)
    described = info.MLABufferInfo(
        buffers=buffers,
        data_ptrs=pointers(buffers),
        layer_indices=tuple(range(LAYERS)),
        device_layer_num=LAYERS,
        page_size=PAGE,
        kv_lora_rank=32,
        qk_rope_head_dim=8,
        kv_cache_dim=40,
        dtype=torch.bfloat16,
        device=CPU,
    )
    return mla.MLATokenToKVPoolHost(
        described, 2, 0, PAGE, layout, pin_memory=False, target_layer_num=LAYERS, **PLACE
    )


def recurrent(layout="page_first", side_states=0):
    described = info.MambaStateBufferInfo(
        temporal=torch.zeros(LAYERS, 8, 2, 4, 4),
        conv=(torch.zeros(LAYERS, 8, 6, 3, dtype=torch.bfloat16),),
        extra_checkpoint_buffers=(torch.zeros(8, 5),) * side_states,
    )
    return mamba.MambaPoolHost(described, 2, 0, device_capacity=8, pin_memory=False, layout=layout)


def indexer(layout):
    kind = info.IndexKeyLayout.PAGED_FP8_KEYS_WITH_SCALES
    buffers = layers(8, kind.page_bytes(PAGE), dtype=torch.uint8)
    return dsa.DSAIndexerPoolHost(
        info.IndexKeyBufferInfo(page_size=PAGE, buffers=buffers, compress_ratio=1, key_layout=kind),
        layer_mapping={layer: layer for layer in range(LAYERS)},
        target_device_layer_num=LAYERS,
        num_host_pages=17,
        transfer_page_size=PAGE,
        layout=layout,
        buffer_device="cpu",
        dtype=torch.uint8,
        pin_memory=False,
    )


def compressed(layout):
    buffers = list(layers(8, 200, dtype=torch.uint8))
    return memory_pool_host.DeepSeekV4PagedHostPool(
        "c4", buffers, 200, 17, PAGE, layout, pin_memory=False
    )


def slots(pool, pages):
    return (torch.tensor(pages)[:, None] * pool.page_size + torch.arange(pool.page_size)).ravel()


def contents(pool):
    """Each page's bytes, as SGLang itself reads them."""
    pages = (pool.get_data_page(first) for first in range(0, pool.size, pool.page_size))
    return [page.contiguous().view(torch.uint8).numpy().tobytes() for page in pages]


def configured(settings, **changes):
    ranks = {"tp_rank": 0, "tp_size": 1, "pp_rank": 0, "pp_size": 1}
    ranks |= {"attn_cp_rank": 0, "attn_cp_size": 1}
    flags = {"is_mla_model": False, "enable_storage_metrics": True, "is_page_first_layout": True}
    fields = (
        ranks
        | flags
        | {"model_name": "model", "extra_config": DYNAMIC | {"io_timeout": 20} | settings}
    )
    return HiCacheStorageConfig(**fields | changes)


@contextlib.contextmanager
def attached(config, pools, storage=None):
    storage = storage or StorageBackendFactory.create_backend("dynamic", config, pools["kv"])
    with contextlib.closing(storage):
        storage.register_mem_pool_host(pools["kv"])
        for name, pool in pools.items():
            storage.register_mem_host_pool_v2(pool, name)
        storage.on_host_pools_registered()
        yield storage


def transfer(pools, name, pages, places=None):
    return PoolTransfer(name, slots(pools[name], places or pages), keys=[KEYS[n] for n in pages])


@pytest.fixture
def disk(tmp_path):
    return {"disk_path": str(tmp_path / "disk"), "disk_size": "64MiB"}


@pytest.fixture
def shared(tmp_path):
    pytest.importorskip("obstore")
    return {"remote_url": (tmp_path / "shared").as_uri()}


LAYOUTS = ("layer_first", "page_first", "page_first_direct")


@pytest.mark.parametrize(
    ("make", "arguments"),
    [(make, [layout]) for make in (attention, latent, indexer, compressed) for layout in LAYOUTS]
    + [(attention, ["page_head"])]
    + [(recurrent, [layout, sides]) for layout in LAYOUTS[1:] for sides in (0, 1)],
)
def test_every_pool_gets_its_pages_back(disk, make, arguments):
    source, target = ({"kv": attention(), "side": make(*arguments)} for _ in range(2))
    expected, written = contents(target["side"]), contents(source["side"])
    with attached(configured(disk), source) as storage:
        moved = storage.batch_set_v2([transfer(source, "side", [0, 1, 2], [5, 16, 0])])
        assert moved == {"side": [True] * 3}
    with attached(configured(disk), target) as storage:
        moved = storage.batch_get_v2([transfer(target, "side", [0, 1, 2, 3], [16, 2, 7, 9])])
        assert moved == {"side": [True, True, True, False]}
    expected[16], expected[2], expected[7] = written[5], written[16], written[0]
    assert contents(target["side"]) == expected


def test_the_v1_calls_are_chosen_and_counted(disk):
    config, pool = configured(disk), attention()
    with attached(config, {"kv": pool}) as storage:
        assert config.extra_config["interface_v1"]
        assert storage.batch_set_v1(KEYS[:3], slots(pool, [0, 1, 2])) == [True] * 3
        assert (storage.batch_exists(KEYS), storage.exists(KEYS[2])) == (3, True)
        assert storage.batch_get_v1(KEYS[:2], slots(pool, [9, 8])) == [True] * 2
        assert contents(pool)[8:10] == contents(pool)[1::-1]
        stats = storage.get_stats()
        assert (stats.backup_pgs, stats.prefetch_pgs) == ([3], [2])
        assert stats.backup_bandwidth[0] > 0
        assert storage.get_stats().backup_pgs == []
        assert storage.stats()["disk"].reused_tokens == 2 * PAGE
        storage.clear()
        assert storage.batch_exists(KEYS) == 0


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (lambda: attention("page_first_direct"), {}),
        (lambda: attention(heads=1, width=32), {}),
        (attention, {"model_name": "another"}),
        (attention, {"tp_rank": 1}),
        (attention, {"tp_size": 4}),
        (attention, {"pp_rank": 1}),
        (attention, {"attn_cp_rank": 1}),
    ],
)
def test_keys_hold_the_model_the_layout_and_the_rank(shared, make, changes):
    sizes, pool = {"tp_size": 2, "pp_size": 2, "attn_cp_size": 2}, attention()
    with attached(configured(shared, **sizes), {"kv": pool}) as storage:
        storage.batch_set_v1(KEYS[:1], slots(pool, [0]))
    with attached(configured(shared, **sizes | changes), {"kv": make()}) as storage:
        assert storage.batch_exists(KEYS) == 0
    with attached(configured(shared, **sizes, dp_rank=1), {"kv": attention()}) as storage:
        assert storage.batch_exists(KEYS) == 1


def test_ranks_share_latent_pages_and_not_recurrent_states(shared, disk):
    pools = {"kv": latent(), PoolName.MAMBA: recurrent()}
    state = PoolTransfer(PoolName.MAMBA, keys=[""], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    model = {"is_mla_model": True, "tp_size": 2}
    with attached(configured(shared, **model), pools) as first:
        first.batch_set_v2([transfer(pools, "kv", [0, 1]), transfer(pools, "mamba", [1])])
        assert first.batch_exists_v2(KEYS, [state]).kv_hit_pages == 2
    with attached(configured(shared, **model, tp_rank=1), pools) as second:
        assert not second.requires_rank_local_backup
        assert second.batch_exists(KEYS) == 2
        assert second.batch_exists_v2(KEYS, [state]).kv_hit_pages == 0
    with attached(configured(disk, **model, tp_rank=1), pools) as with_its_own_disk:
        assert with_its_own_disk.requires_rank_local_backup is True


@pytest.mark.parametrize("seed", range(12))
def test_hits_are_those_of_sglangs_own_file_back_end(disk, tmp_path, seed):
    torch.manual_seed(seed)
    pools = {"kv": attention(), "swa": attention(), "mamba": recurrent()}
    pools["indexer"] = indexer("page_first")
    shares = {"kv": 0.95, "swa": 0.8, "mamba": 0.6, "indexer": 0.95}
    held = {name: (torch.rand(8) < shares[name]).nonzero().ravel().tolist() for name in pools}
    asked = [
        PoolTransfer(PoolName.SWA, keys=[""] * 2, hit_policy=PoolHitPolicy.TRAILING_PAGES),
        PoolTransfer(PoolName.MAMBA, keys=[""], hit_policy=PoolHitPolicy.TRAILING_PAGES),
        PoolTransfer(PoolName.INDEXER),
    ]
    answers, config = [], configured(disk | {"file_storage_path": str(tmp_path / "files")})
    for storage in (None, HiCacheFile(config)):
        with attached(config, pools, storage) as one:
            one.batch_set_v2([transfer(pools, name, pages) for name, pages in held.items()])
            answers.append(one.batch_exists_v2(KEYS, asked))
    ours, theirs = answers
    assert ours.kv_hit_pages == theirs.kv_hit_pages
    assert ours.restorable_prefix_pages == theirs.restorable_prefix_pages
    assert ours.extra_pool_hit_pages.items() >= theirs.extra_pool_hit_pages.items()


def test_an_anchor_without_bytes_leaves_the_hit_to_its_side_pools(disk):
    pools = {"kv": memory_pool_host.LogicalHostPool(TOKENS, PAGE), "c4": compressed("page_first")}
    with attached(configured(disk), pools) as storage:
        assert storage.batch_set_v1(KEYS, torch.arange(TOKENS)) == [True] * 8
        storage.batch_set_v2([transfer(pools, "c4", [0, 1, 2, 4])])
        assert storage.batch_exists_v2(KEYS, [PoolTransfer("c4")]).kv_hit_pages == 3


def test_a_pool_in_two_transfers_fails_with_either(disk):
    pools = {"kv": attention(), "swa": attention()}
    with attached(configured(disk), pools) as storage:
        storage.batch_set_v2([transfer(pools, "swa", [1])])
        both = [transfer(pools, "swa", [0]), transfer(pools, "swa", [1])]
        assert storage.batch_get_v2(both) == {"swa": [False]}


def test_weights_are_known_by_their_commit_or_their_files(tmp_path):
    commit, repository = "ab" * 20, tmp_path / "models--maker--model"
    for file in (f"snapshots/{commit}/config.json", "refs/main"):
        (repository / file).parent.mkdir(parents=True)
        (repository / file).write_text(commit)
    assert revision_of("maker/model", None, str(tmp_path)) == commit
    assert revision_of("maker/model", "main", str(tmp_path)) == commit
    assert revision_of(str(repository / "snapshots" / commit), None) == commit
    assert revision_of("s3://bucket/model", "v2") == "v2"
    (tmp_path / "model.safetensors").write_text("weights")
    before = revision_of(str(tmp_path), None)
    (tmp_path / "model.safetensors").write_text("new weights")
    assert before != revision_of(str(tmp_path), None)
    assert revision_of(str(tmp_path), "v2") == "v2"
