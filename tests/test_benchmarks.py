"""The benchmarks still run. Their figures at these sizes mean nothing."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "benchmarks"


def run(script, *arguments):
    command = [sys.executable, SCRIPTS / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def figures(tmp_path):
    def measure(script, *arguments):
        assert "|---|" in run(script, "--tiny", "--json", tmp_path / "figures.json", *arguments)
        return json.loads((tmp_path / "figures.json").read_text())

    return measure


@pytest.fixture
def trace(tmp_path):
    """The second request repeats half of the first, so a quarter of all tokens can be reused."""
    rows = [
        {"timestamp": 0, "input_length": 1024, "output_length": 9, "hash_ids": [0, last]}
        for last in (1, 2)
    ]
    path = tmp_path / "trace.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_the_table_is_measured_and_drawn(figures, trace, tmp_path):
    table = figures("bookkeeping.py", "--trace", trace)
    assert table["Trace, prompt tokens reused (%)"] == {"kvflow": 25}
    assert len(table) == 8
    pytest.importorskip("matplotlib")
    run("chart.py", tmp_path / "figures.json", tmp_path / "chart.svg")
    assert "Memory per cached block" in (tmp_path / "chart.svg").read_text()


def test_requests_arrive_and_finish_in_whole_steps(figures):
    table = figures("whole_step.py")
    assert table["Answers of 256 tokens: rows in a step"] == {"kvflow": 4}
    assert table["Answers of 256 tokens: arrivals in a step"]["kvflow"] > 0.25


def test_each_tier_serves_the_hits_that_are_charged_to_it(figures):
    tiers = figures("bookkeeping_features.py")["tiers"]
    for tier in ("device", "host", "disk"):
        assert tiers[f"256 tokens, {tier} hit"]["Tokens from that tier (%)"] > 30


def test_every_size_is_scaled(figures):
    assert len(figures("scaling.py")) == 7


def test_no_replay_reuses_the_tokens_of_another(figures, trace):
    table = figures("scaling.py", "--trace", trace)
    assert [cells["Prompt tokens reused (%)"] for cells in table.values()] == [25] * 10


def test_a_store_opens_with_every_page(tmp_path):
    assert "1,000 pages, opened" in run("open_store.py", "--pages", "1000", "--folder", tmp_path)
