import json
from pathlib import Path

import pytest

import kvflow
from kvflow.cli.main import main

CONFIGS = Path(__file__).parents[3] / "shared" / "data" / "configs"
HYBRID = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 7,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "sliding_window": 100,
    "max_position_embeddings": 50_000,
    "dtype": "bfloat16",
}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(HYBRID))
    return str(tmp_path)


def plan(capsys, *words):
    assert main(["plan", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.skipif(not CONFIGS.exists(), reason="the published configs are not here")
@pytest.mark.parametrize(
    ("name", "full", "window", "state_megabytes"),
    [
        ("Llama-3.1-8B", 131_072, 0, 0),
        ("Qwen3-8B", 147_456, 0, 0),
        ("gpt-oss-120b", 36_864, 36_864, 0),
        ("Gemma-3-27B", 81_920, 425_984, 0),
        ("DeepSeek-V3", 70_272, 0, 0),
        ("Qwen3.5-9B", 32_768, 0, 52),
        ("Nemotron-H-56B-Base-8K", 40_960, 0, None),
    ],
)
def test_published_models_cost_what_they_should(capsys, name, full, window, state_megabytes):
    figures = plan(capsys, CONFIGS / f"{name}.json")
    assert figures["full_attention_bytes_per_token"] == full
    assert figures["window_bytes_per_token"] == window
    assert state_megabytes in (None, round(figures["state_bytes_per_request"] / 1e6))
    assert figures["max_resident_sequences"] >= 1


async def test_the_plan_is_what_a_manager_admits(capsys, config):
    flags = "--device-size 20MiB --length 900 --dtype fp8 --tensor-parallel 2 --draft-tokens 3"
    flags += " --extra-tokens 2 --tokens-per-block 8 --max-chunk-tokens 64"
    figures = plan(capsys, config, "--draft-model", config, *flags.split())
    model = kvflow.ModelSpec.from_hf_config(HYBRID, dtype="fp8").shard(tensor_parallel=2)
    settings = {"draft_tokens": 3, "extra_tokens": 2, "tokens_per_block": 8, "max_chunk_tokens": 64}
    same = kvflow.Config(model, draft_model=model, device="meta", device_size="20MiB", **settings)
    async with kvflow.KVCacheManager(same) as manager:
        assert figures["max_sequence_length"] == manager.max_sequence_length
        assert figures["max_resident_sequences"] == manager.max_resident_sequences(900) > 1
        for first in range(figures["max_resident_sequences"]):
            await manager.acquire([first] * 900)
        assert manager.available_tokens() < 900
    assert figures["full_attention_bytes_per_token"] == 2 * (2 * 2 * 32)


def test_the_tightest_pipeline_stage_sets_the_limits(capsys, config):
    figures = plan(capsys, config, "--pipeline-parallel", 2, "--device-size", "20MiB")
    model = kvflow.ModelSpec.from_hf_config(HYBRID)
    stages = [model.shard(pipeline_parallel=2, pipeline_rank=rank) for rank in (0, 1)]
    configs = [kvflow.Config(stage, device="meta", device_size="20MiB") for stage in stages]
    first, second = (kvflow.KVCacheManager(one).max_sequence_length for one in configs)
    assert figures["max_sequence_length"] == second < first
    assert (figures["pipeline_rank"], figures["limited_by"]) == (1, "device")


def test_the_table_shows_the_figures(capsys, config):
    figures = plan(capsys, config, "--length", 3000)
    assert main(["plan", config, "--length", "3000"]) == 0
    rows = {row[0]: row for row in map(str.split, capsys.readouterr().out.splitlines()) if row}
    assert rows["window_100"][1:3] == ["6", "3,072"]
    assert rows["3,000"][-1] == f"{figures['max_resident_sequences']:,}"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--device-size 8G", "ambiguous"),
        ("--device-size 1KiB", "give at least"),
        ("--length 0", "--length must be"),
        ("--length 50001", "at most 50000"),
        ("--dtype float7", "unknown dtype"),
        ("--tensor-parallel 3", "4 KV heads"),
        ("--pipeline-parallel 0", "--pipeline-parallel must be"),
        ("--tokens-per-block 0", "tokens_per_block"),
        ("--draft-model missing.json", "missing.json"),
    ],
)
def test_a_bad_option_is_named(capsys, config, flags, cause):
    assert main(["plan", config, *flags.split()]) == 2
    assert cause in capsys.readouterr().err
