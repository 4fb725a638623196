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
        ("Llama-4-Scout", 49_152, 147_456, 0),
        ("DeepSeek-V3.2", 85_888, 0, 0),
        ("DeepSeek-V4-Flash", 21 * (512 + 128) * 2 // 4 + 20 * 512 * 2 // 128, 43 * 512 * 2, 6),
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
        ("--layers NoCache()", "or else --layers"),
        ("--encoder-length 9", "no cross-attention"),
        ("--draft-model missing.json", "missing.json"),
    ],
)
def test_a_bad_option_is_named(capsys, config, flags, cause):
    assert main(["plan", config, *flags.split()]) == 2
    assert cause in capsys.readouterr().err


async def test_the_scheduler_decodes_as_many_together_as_the_plan_says(capsys, config):
    figures = plan(capsys, config, "--device-size", "40MiB", "--length", 1500)
    model = kvflow.ModelSpec.from_hf_config(HYBRID)
    same, most = kvflow.Config(model, device="meta", device_size="40MiB"), 0
    async with kvflow.KVCacheManager(same) as manager, kvflow.Scheduler(manager) as scheduler:
        waiting = [scheduler.submit([n] * 1400, max_new_tokens=100) for n in range(60)]
        async for step in scheduler:
            most = max(most, len(step.batch))
            await step.report([0] * int(step.samples.sum()))
            if scheduler.stats().steps > 150:
                break
        del waiting
    assert figures["max_resident_sequences"] * 2 < most == figures["max_decoding_sequences"]


def test_longer_requests_never_decode_more_together_under_chunks(capsys):
    flags = ["--layers", "Attention(8, 128, window=8192, chunked=True)", "--device-size", "1GiB"]
    counts = [plan(capsys, *flags, "--length", n)["max_decoding_sequences"] for n in (8192, 8300)]
    assert counts == [31, 31]


def test_layers_by_hand_plan_as_their_config_does(capsys, config):
    layers = ["--layers", "6 * Attention(4, 32, window=100)", "--layers", " Attention(4, 32)*1"]
    by_hand, read = (plan(capsys, *one, "--length", 900) for one in (layers, [config]))
    for key in ("groups", "max_resident_sequences", "dtype"):
        assert by_hand[key] == read[key]
    hybrid = "Attention(1, 8, dtype='fp8', buffers={'a': CrossAttention(1, 8), 'b': Recurrent(64)})"
    flags = ["--layers", hybrid, "--length", 15, "--draft-tokens", 1, "--encoder-length", 32]
    figures = plan(capsys, *flags, "--draft-states")
    assert figures["cross_attention_bytes_per_position"] == 32
    assert figures["lengths"][0]["bytes_per_request"] == 16 * 16 + 32 * 32 + 2 * 64


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("print(1)", "not understood"),
        ("Attention(8", "not understood"),
        ("Attention(heads=8)", "takes no 'heads'"),
        ("Attention(8)", "not understood"),
        ("Attention(0, 8)", "kv_heads must be"),
        ("9999 * NoCache()", "a count must be"),
        ("8", "layers must be"),
    ],
)
def test_bad_layers_are_named(capsys, text, cause):
    assert main(["plan", "--layers", text]) == 2
    assert cause in capsys.readouterr().err


def test_the_notes_say_what_the_figures_do_not(capsys):
    layers = ["--layers", "Attention(1, 8, window=4, buffers={'a': Buffer(4, dtype='fp8')})"]
    assert main(["plan", *layers, "--dtype", "AUTO", "--draft-states"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    for note in ("states no limit", "mix bfloat16 and float8_e4m3fn", "changes nothing"):
        assert note in shown


def test_a_name_is_fetched_from_the_hub_and_its_fp8_cache_pointed_out(
    capsys, tmp_path, monkeypatch
):
    hub = pytest.importorskip("huggingface_hub")
    files = {"config.json": HYBRID, "hf_quant_config.json": {"kv_cache_quant_algo": "FP8"}}

    def download(name, file):
        if name != "someone/model-1.5":
            raise OSError("404")
        (tmp_path / file).write_text(json.dumps(files[file]))
        return str(tmp_path / file)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    plain, auto = (plan(capsys, "someone/model-1.5", *more) for more in ((), ("--dtype", "auto")))
    assert "hf_quant_config.json states a KV cache in float8_e4m3fn" in plain["notes"][0]
    assert plain["window_bytes_per_token"] == 2 * auto["window_bytes_per_token"]
    assert main(["plan", "someone/other"]) == 2
    assert "hub did not give its config.json (OSError: 404)" in capsys.readouterr().err
