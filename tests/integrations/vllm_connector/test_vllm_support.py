"""The engines that the vLLM connector refuses, and those whose pages it keeps apart."""

import operator
from types import SimpleNamespace as Fields

import pytest

from kvflow.errors import ConfigError
from kvflow.integrations.vllm.settings import Settings
from kvflow.integrations.vllm.support import cache_groups, check_engine, identity


def changed(config, changes):
    for path, value in changes.items():
        owner, _, name = path.rpartition(".")
        setattr(operator.attrgetter(owner)(config) if owner else config, name, value)
    return config


def architecture(**fields):
    return Fields(to_dict=fields.copy)


def engine(changes=None):
    config = Fields(
        model_config=Fields(
            model="org/model",
            model_weights="",
            revision="v1",
            hf_config=architecture(rope_theta=1e4),
            max_model_len=4096,
            disable_sliding_window=False,
            dtype="bfloat16",
            quantization=None,
            quantization_config=None,
            multimodal_config=None,
            seed=0,
            is_encoder_decoder=False,
            is_prefix_caching_supported=True,
        ),
        parallel_config=Fields(
            tensor_parallel_size=2,
            pipeline_parallel_size=1,
            world_size=2,
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
            distributed_executor_backend="mp",
        ),
        cache_config=Fields(
            prefix_caching_hash_algo="sha256", cache_dtype="auto", kv_cache_dtype_skip_layers=[]
        ),
        load_config=Fields(load_format="auto"),
        kv_transfer_config=Fields(kv_connector_extra_config={"disk_path": "pages"}),
        speculative_config=Fields(method="ngram"),
        diffusion_config=None,
        weight_transfer_config=None,
    )
    return changed(config, changes or {})


def drafter(name):
    draft = engine({"model_config.model": name}).model_config
    return Fields(
        method="eagle", subfolder=None, num_speculative_tokens=3, draft_model_config=draft
    )


def group(manager="FullAttentionManager"):
    return Fields(
        manager_cls=type(manager, (), {}),
        block_size=16,
        manager_config=Fields(params=None),
        prefix_cacheable=True,
        host_resident=False,
        enable_kv_transfer=True,
    )


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"model_config.is_encoder_decoder": True}, "encoder-decoder"),
        ({"model_config.is_prefix_caching_supported": False}, "cannot reuse a prefix"),
        ({"parallel_config.decode_context_parallel_size": 2}, "context parallelism"),
        (
            {"parallel_config.distributed_executor_backend": "external_launcher"},
            "external_launcher",
        ),
        ({"cache_config.prefix_caching_hash_algo": "xxhash"}, "xxhash"),
        ({"weight_transfer_config": Fields()}, "weight_transfer_config"),
    ],
)
def test_an_engine_that_cannot_be_served_is_refused_by_name(changes, name):
    check_engine(engine())
    with pytest.raises(ConfigError, match=f"cannot serve .*{name}.*; "):
        check_engine(engine(changes))


@pytest.mark.parametrize(
    ("refused", "name"),
    [
        (group("RSWAManager"), "RSWAManager"),
        (group("MambaManager"), "enable-prefix-caching"),
        (changed(group(), {"host_resident": True}), "cannot transfer"),
    ],
)
def test_a_cache_that_cannot_be_served_is_refused_by_name(refused, name):
    assert len(cache_groups(Fields(kv_cache_groups=[group(), group()]), False)) == 2
    with pytest.raises(ConfigError, match=name):
        cache_groups(Fields(kv_cache_groups=[group(), refused]), False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"Host-Size": "1GiB"}, "no setting 'Host-Size'; did you mean 'host_size'"),
        ({"tier": "x"}, "no setting 'tier'; use .*disk_path"),
        ({"host_size": "8G"}, "host_size='8G' is ambiguous"),
        ({"host_size": 0}, "host_size cannot be 0"),
        ({"disk_size": "1GiB"}, "needs both disk_path and disk_size"),
        ({"remote_url": "localhost:6379"}, "must start with one of valkey://"),
        ({"eviction": "mru"}, "eviction must be one of"),
        ({"handoff_timeout": "5"}, "handoff_timeout must be above 0"),
    ],
)
def test_a_bad_setting_is_refused_by_name(settings, message):
    with pytest.raises(ConfigError, match=message):
        Settings.of(settings)


def test_whatever_changes_the_bytes_changes_the_identity():
    longrope = {"model_config.hf_config": architecture(rope_type="longrope")}
    variants = [
        {},
        {"model_config.model": "org/fine-tune"},
        {"model_config.revision": "v2"},
        {"model_config.revision": Fields(resolved="0123abc")},
        {"model_config.hf_config": architecture(rope_theta=1e6)},
        {"model_config.dtype": "float16"},
        {"model_config.quantization": "fp8"},
        {"model_config.multimodal_config": Fields(mm_processor_kwargs={"crop": False})},
        {"cache_config.cache_dtype": "fp8"},
        {"load_config.load_format": "dummy"},
        {"parallel_config.tensor_parallel_size": 1, "parallel_config.pipeline_parallel_size": 2},
        {"speculative_config": drafter("org/eagle")},
        {"speculative_config": drafter("org/another-eagle")},
        longrope,
        longrope | {"model_config.max_model_len": 8192},
    ]
    names = {identity(engine(changes), block_size=16) for changes in variants}
    assert len(names | {identity(engine(), block_size=32)}) == len(variants) + 1
    assert identity(engine({"model_config.max_model_len": 8192}), block_size=16) in names


def test_the_identity_is_the_first_releases():
    frozen = "4c7ffd2bd53b08ed44c63ffacb31d3f6ac771c999100ea4255d7a46aa8c64e57"
    assert identity(engine(), vllm="0.35.0", block_size=16) == frozen


def test_new_weights_in_the_same_folder_change_the_identity(tmp_path):
    local = engine({"model_config.model": str(tmp_path), "model_config.revision": None})
    (tmp_path / "model.safetensors").write_text("old")
    before = identity(local)
    (tmp_path / "README.md").write_text("notes")
    assert identity(local) == before
    (tmp_path / "model.safetensors").write_text("newer")
    assert identity(local) != before
