"""The connector under vLLM's real scheduler and KV cache manager, with no model."""

import contextlib
import itertools
import json
import random

import pytest
import servers

pytest.importorskip("vllm")

import prometheus_client
from scheduler_kit import BLOCK, continued, running, vllm_config
from vllm.config import KVTransferConfig, MultiModalConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging, KVConnectorProm
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope
from vllm.v1.request import Request, RequestStatus

MODELS = {
    "full": (["full"], {}),
    "window and full": (["window", "full"], {}),
    "window alone": (["window"], {}),
    "chunked": (["chunked", "full"], {}),
    "recurrent": (["state", "full"], {}),
    "recurrent alone": (["state"], {}),
    "overlapped": (["window", "state", "full"], {"overlapped": True}),
    "eagle": (["window", "full", "draft"], {"drafter": "eagle"}),
    "mtp": (["state", "full", "draft"], {"drafter": "mtp"}),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    fields = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 256}
    (folder / "config.json").write_text(json.dumps(fields | {"max_position_embeddings": 512}))
    return folder


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def start(request, model):
    kinds, options = request.param
    return lambda **more: running(model, kinds, **options | more)


@pytest.fixture
def disk(tmp_path):
    return {"disk_path": str(tmp_path / "pages"), "disk_size": "8MiB"}


def prompt(seed, tokens=200):
    return random.Random(seed).choices(range(3, 200), k=tokens)


def forget(engine):
    engine.settle()
    assert engine.scheduler.reset_prefix_cache()


@pytest.mark.parametrize("tokens", [192, 193, 200])
def test_a_restore_is_as_long_as_vllms_own_hit_also_after_a_restart(start, disk, tokens):
    with start(**disk) as engine:
        assert engine.run(prompt(0, tokens)) == 0
        own = engine.run(prompt(0, tokens))
        forget(engine)
        assert engine.run(prompt(0, tokens)) == own >= 176
    with start(**disk) as engine:
        assert engine.run(prompt(0, tokens)) == own
        assert engine.run(prompt(0, tokens), cache_salt="another tenant") == 0


def test_a_second_turn_resumes_where_vllms_own_cache_would(start):
    turn = continued(prompt(0), 60) + prompt(1, 30)
    with start() as engine:
        engine.run(prompt(0), 60)
        engine.settle()
        own = engine.run(turn)
    with start() as engine:
        engine.run(prompt(0), 60)
        forget(engine)
        assert engine.run(turn) >= own >= 192


def test_a_shared_system_prompt_is_restored_from_its_third_use(model):
    with running(model, ["window", "state", "full"]) as engine:
        restored = []
        for seed in (1, 2, 3):
            restored.append(engine.run(prompt(0, 100) + prompt(seed, 100)))
            forget(engine)
        assert restored == [0, 0, 96]


def test_a_drafters_block_is_not_restored_before_another_next_token(model):
    with running(model, ["full", "draft"], drafter="eagle") as engine:
        engine.run(prompt(0, 6 * BLOCK) + [5] * 20)
        forget(engine)
        assert engine.run(prompt(0, 6 * BLOCK) + [6] * 20) == 5 * BLOCK


@pytest.mark.parametrize("kinds", [["full"], ["window", "full"]])
def test_it_works_without_vllms_prefix_cache(model, kinds):
    with running(model, kinds, caching=False) as engine:
        engine.run(prompt(0), 60)
        assert engine.run(continued(prompt(0), 70)) == 256


@pytest.mark.parametrize(
    ("caching", "processor_cache", "restored"), [(False, 0, 0), (False, 4, 192), (True, 0, 192)]
)
def test_media_that_vllm_only_numbers_is_not_restored(
    model, disk, monkeypatch, caching, processor_cache, restored
):
    """Every process would then give its first image this name, whatever it shows."""

    def adjust(config):
        media = MultiModalConfig(mm_processor_cache_gb=processor_cache)
        config.model_config.multimodal_config = media

    monkeypatch.setattr(Request, "has_encoder_inputs", False)  # The toy model has no encoder.
    image = MultiModalFeatureSpec(None, "image", "renderer0-mm-1-image-0", PlaceholderRange(8, 20))
    for expected in ([0, 0], [restored, 192]):
        with running(model, ["full"], caching=caching, adjust=adjust, **disk) as engine:
            assert [engine.run(prompt(0), mm_features=[image]), engine.run(prompt(1))] == expected


def test_a_cold_prompt_starts_in_the_first_step(start, disk):
    with start(**disk) as engine:
        for seed in range(3):
            before = engine.steps
            engine.run(prompt(seed))
            assert engine.starts[engine.last.request_id][0] == (before + 1, 0)


def test_a_reset_works_at_once_after_a_request_and_in_the_middle_of_one(model):
    with running(model, ["window", "state", "full"]) as engine:
        engine.run(prompt(0, 90), 1)
        assert engine.scheduler.reset_prefix_cache()
        assert engine.run(prompt(0, 90), 1) == 80
        request = engine.add(prompt(1))
        engine.step()
        assert engine.scheduler.reset_prefix_cache(True, reset_connector=True)
        engine.settle()
        assert [start for _, start in engine.starts[request.request_id][:2]] == [0, 0]
        assert engine.run(prompt(0, 90), 1) == 0


def test_damaged_pages_are_computed_again(start, disk, tmp_path):
    with start(**disk) as engine:
        engine.run(prompt(0))
    [path] = tmp_path.glob("pages/*/kvflow.pages")
    path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\1"))
    with start(**disk) as engine:
        assert engine.run(prompt(0)) == 0
        forget(engine)
        assert engine.run(prompt(0)) == 192


def test_a_preempted_request_resumes_from_the_host(model):
    with running(model, ["full"], blocks=24) as engine:
        first, second = engine.add(prompt(0, 130), 200), engine.add(prompt(1, 130), 100)
        engine.settle()
        assert (first.num_preemptions, second.num_preemptions) == (0, 1)
        starts = [start for _, start in engine.starts[second.request_id]]
        assert [now for before, now in itertools.pairwise(starts) if now < before] == [128]


def test_preemptions_and_aborts_in_small_tiers_leave_the_kv_right(start, disk):
    rng, requests = random.Random(0), []
    with start(blocks=48, host_size="6KiB", **disk) as engine:
        for _ in range(40):
            text = prompt(rng.randrange(3), 64) + prompt(rng.randrange(4), rng.choice([17, 60]))
            requests.append(engine.add(text, rng.choice([1, 30, 90])))
            for _ in range(rng.randrange(8)):
                engine.step()
            if rng.random() < 0.2:
                aborted = rng.choice(requests[-4:]).request_id
                engine.scheduler.finish_requests(aborted, RequestStatus.FINISHED_ABORTED)
            with contextlib.suppress(RuntimeError):  # vLLM refuses during a load.
                rng.random() < 0.3 and engine.scheduler.reset_prefix_cache(True)
        engine.settle()
        assert sum(one.connector_prefix_cache_stats.hits for one in engine.stats) > 0


def test_a_decoder_gets_a_prefill_instances_whole_prompt(start):
    with servers.server() as server, start(remote_url=server.url) as first:
        first.run(prompt(0), 1, params={"do_remote_decode": True})
        params = first.outputs[first.last.request_id].kv_transfer_params
        with start(remote_url=server.url) as second:
            assert second.run(prompt(0), params=params) == params["kvflow_tokens"] == 192


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_beside_another_connector_it_restores_and_leaves_hand_offs_to_that(
    model, tmp_path, caplog, policy
):
    def adjust(config):
        names = ["kv_connector", "kv_connector_module_path", "kv_role", "kv_connector_extra_config"]
        ours = {name: getattr(config.kv_transfer_config, name) for name in names}
        other = {
            "kv_connector": "ExampleConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)},
        }
        config.scheduler_config.disable_hybrid_kv_cache_manager = True
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="MultiConnector",
            kv_role="kv_both",
            kv_load_failure_policy=policy,
            kv_connector_extra_config={"connectors": [other, ours]},
        )

    answer = {"do_remote_prefill": True, "do_remote_decode": False, "remote_engine_id": "prefill"}
    with running(model, ["full"], adjust=adjust) as engine:
        engine.connector.sub_connectors[0].request_finished = lambda *_: (False, dict(answer))
        assert engine.run(prompt(0), 1, params={"do_remote_decode": True}) == 0
        given = engine.outputs[engine.last.request_id].kv_transfer_params
        assert given == answer | {"remote_prefill_cached_tokens": 0}
        forget(engine)
        assert engine.run(prompt(0)) == 192
    assert ("kv_load_failure_policy" in caplog.text) == (policy == "fail")


def test_hits_reach_vllms_sources_metrics_and_log(model, disk):
    with running(model, ["full"], **disk) as engine:
        engine.run(prompt(0))
    with running(model, ["full"], **disk) as engine:
        for _ in range(2):
            engine.run(prompt(0))
            forget(engine)
    sources = [one.connector_prefix_cache_stats.hits_by_source for one in engine.stats]
    assert list(filter(None, sources)) == [{"disk": 192}, {"host": 192}]
    config, lines = engine.scheduler.vllm_config, []
    series = KVConnectorProm(config, ["engine"], {0: ["0"]})
    logged = KVConnectorLogging(config.kv_transfer_config)
    for figures in filter(None, (one.kv_connector_stats for one in engine.stats)):
        series.observe(figures)
        logged.observe(figures)
    logged.log(lambda _, line: lines.append(line))
    assert "kvflow_disk_hit_tokens=192" in lines[0]

    def value(name, tier, **more):
        labels = {"engine": "0", "tier": tier} | more
        return prometheus_client.REGISTRY.get_sample_value(f"vllm:kvflow_{name}", labels)

    for tier in ("host", "disk"):
        assert value("hit_tokens_total", tier) == 192
        assert value("read_bytes_total", tier) == 192 * 8
        assert value("seconds_count", tier, operation="load") == 1
        assert value("errors_total", tier) == value("evictions_total", tier) == 0
        assert 0 < value("used_bytes", tier) < value("capacity_bytes", tier)


def test_events_describe_our_tiers_as_vllm_does_its_own(model, disk):
    with running(
        model, ["full"], host_size="512 tokens", **disk | {"disk_size": "256KiB"}
    ) as engine:
        for seed in range(8):
            engine.run(prompt(seed), cache_salt="tenant")
            engine.settle()
        held, described = {"CPU": set(), "STORAGE": set(), "GPU": set()}, {}
        for event in engine.events:
            if type(event).__name__ == "BlockRemoved":
                assert held[event.medium] >= set(event.block_hashes)
                held[event.medium] -= set(event.block_hashes)
                continue
            parents = [event.parent_block_hash, *event.block_hashes]
            for n, name in enumerate(event.block_hashes):
                block = parents[n], event.token_ids[n * BLOCK :][:BLOCK], event.extra_keys[n]
                assert described.setdefault(name, block) == block
                assert name not in held[event.medium]
                held[event.medium].add(name)
        figures = [one.kv_connector_stats for one in engine.stats if one.kv_connector_stats]
        assert len(held["CPU"]) == 32
        assert len(held["STORAGE"]) == 96 - sum(
            one.get("evictions", {}).get("disk", 0) for one in figures
        )
        assert 0 < len(held["STORAGE"]) < 96
        engine.events.clear()
        engine.scheduler.reset_connector_cache()
        engine.settle()
        assert {one.medium: set(one.block_hashes) for one in engine.events} == {
            medium: held[medium] for medium in ("CPU", "STORAGE")
        }


def test_a_retention_hint_keeps_a_prefix_until_it_is_released(model):
    def hints(action):
        return KvHintsEnvelope("0.1", action, [KvHintAction("1", action, "1.0", {"lease_id": "a"})])

    with running(model, ["full"], host_size="512 tokens") as engine:
        engine.run(prompt(0), kv_hints=hints("cpu.retain"))
        restored = []
        for action in ("cpu.other", "cpu.release"):
            for seed in range(6):
                engine.run(prompt(f"{action} {seed}"), kv_hints=hints(action))
            forget(engine)
            restored.append(engine.run(prompt(0)))
        assert restored == [192, 0]


def test_a_mistyped_setting_is_refused_as_the_engines_config_is_made(model):
    with pytest.raises(ValueError, match="did you mean 'host_size'"):
        vllm_config(model, {"hostsize": "1GiB"})
