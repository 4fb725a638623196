import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import kvflow
from kvflow.cli.main import main
from kvflow.cli.replay import workload as replay_workload
from kvflow.cli.replay.run import CostModel, Observer, Options, replay
from kvflow.cli.replay.traces import read_trace

DATA = Path(__file__).parents[3] / "shared/data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="needs the public traces")


@pytest.fixture
def run(capsys):
    def run(*argv):
        assert main(["replay", "--json", *map(str, argv)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def trace(tmp_path):
    rows = [(0, 1024, 5, [1, 2]), (10_000, 1100, 3, [1, 2, 3]), (10_000, 600, 0, [1, 4])]
    keys = "timestamp", "input_length", "output_length", "hash_ids"
    path = tmp_path / "trace.jsonl"
    path.write_text("".join(json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in rows))
    return path


def test_with_no_arguments_real_bytes_move_through_the_tiers_and_are_checked(run):
    result = run()
    assert result["finished"] == result["requests"] > 0
    assert result["leaked_pages"] == 0
    assert result["verified_bytes"] > result["tiers"]["host"]["bytes_read"] > 0


def test_a_trace_gives_its_own_figures(run, trace):
    result = run(trace, "--step-ms", 100, "--token-ms", 0)
    names = "requests", "finished", "prompt_tokens", "reused_tokens", "generated_tokens", "steps"
    assert [result[name] for name in names] == [3, 3, 2724, 1024 + 512, 8, 8]
    assert result["simulated"]["seconds"] == pytest.approx(10.3)
    assert result["simulated"]["time_to_first_token_seconds"]["p99"] == pytest.approx(0.1)


def test_declared_lengths_and_a_full_queue_change_no_output(run, trace):
    result = run(trace, "--all-at-once", "--max-new-tokens", 4096, "--max-waiting", 1)
    assert (result["finished"], result["generated_tokens"]) == (3, 8)
    assert result["simulated"]["seconds"] < 1


def test_a_config_that_states_no_dtype_can_be_given_one(run, trace, tmp_path):
    config = tmp_path / "config.json"
    config.write_text('{"model_type": "llama", "num_hidden_layers": 1}')
    wide, narrow = (
        run(trace, "--model", config, "--dtype", dtype)["tiers"]["device"]["capacity_bytes"]
        for dtype in ("bfloat16", "fp8")
    )
    assert wide == 2 * narrow


def test_prompts_only_and_limit(run, trace):
    result = run(trace, "--prompts-only", "--limit", 2)
    assert (result["requests"], result["generated_tokens"], result["mean_batch_size"]) == (2, 0, 1)


def test_the_disk_tier_serves_a_second_run(run, trace, tmp_path):
    flags = trace, "--disk-path", tmp_path / "disk", "--disk-size", "16MiB"
    assert run(*flags)["tiers"]["disk"]["reused_tokens"] == 0
    assert run(*flags)["tiers"]["disk"]["reused_tokens"] >= 1023


def test_the_summary_labels_simulated_time_and_tells_of_refusals(trace, capsys):
    assert main(["replay", str(trace), "--device-size", "1000 tokens"]) == 0
    out, err = capsys.readouterr()
    assert "1 of 3 finished" in out
    assert "Simulated first token" in out
    assert "2 of 3 requests were refused" in err


async def test_a_request_that_cannot_fit_is_refused_before_its_prompt_is_made():
    config = kvflow.Config(replay_workload.MODEL, device="meta", device_size="1k tokens")
    huge = SimpleNamespace(arrival=0.0, input_length=2**26, output_length=1)
    result = await replay(config, [huge])
    assert (result.requests, result.refused) == (1, 1)


@pytest.mark.parametrize(
    "argv",
    [
        ["missing.jsonl"],
        ["--limit", "0"],
        ["--step-ms", "nan"],
        ["--device", "tpu"],
        ["--device-size", "lots"],
        ["--disk-path", "folder"],
        ["--model", "missing.json"],
        ["--dtype", "fp8"],
    ],
)
def test_bad_input_gets_a_message(argv, capsys):
    assert main(["replay", *argv]) == 2
    assert "error: " in capsys.readouterr().err


def test_a_bad_row_in_the_middle_of_a_trace_is_named(trace, capsys):
    trace.write_text(trace.read_text() + '{"timestamp": 20000, "input_length": -1}\n')
    assert main(["replay", str(trace)]) == 2
    assert "line 4" in capsys.readouterr().err


async def test_an_observer_hears_of_steps_and_statuses_in_simulated_time(trace):
    heard, ends = [], []

    class Recorder(Observer):
        def changed(self, now, request):
            if request.payload.number == 1:
                heard.append((now, request.status))

        def stepped(self, now, step):
            ends.append(now)

    config = kvflow.Config(replay_workload.MODEL, device="meta")
    await replay(config, read_trace(trace), Options(cost=CostModel(1000, 0)), [Recorder()])
    assert heard == [(0, "waiting"), (0, "prefill"), (1, "decode"), (5, "finished")]
    assert ends == [1, 2, 3, 4, 5, 11, 12, 13]


@needs_data
@pytest.mark.parametrize(("size", "percent"), [("1M tokens", 4.94), ("3M tokens", 14.9)])
def test_lru_reuses_what_other_managers_do_on_mooncake(run, size, percent):
    flags = "--prompts-only", "--limit", 2000, "--eviction", "lru", "--device-size", size
    result = run(DATA / "traces/mooncake-conversation.jsonl", *flags)
    assert 100 * result["reused_tokens"] / result["prompt_tokens"] == pytest.approx(
        percent, abs=0.2
    )


@needs_data
def test_optimistic_admission_saves_steps_when_clients_ask_for_too_much(run):
    flags = [DATA / "traces/azure-code-2023.csv", "--model", DATA / "configs/Llama-3.1-8B.json"]
    flags += ["--device-size", "16GiB", "--all-at-once", "--max-new-tokens", 4096, "--limit", 1000]
    safe, eager = run(*flags), run(*flags, "--admission", "max_utilization")
    assert eager["steps"] < 0.7 * safe["steps"]
    assert eager["recomputed_tokens"] < 0.01 * eager["prompt_tokens"]
