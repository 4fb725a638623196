import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

from kvflow.cli.main import main
from kvflow.cli.replay import workload as replay_workload
from kvflow.cli.replay.run import replay
from kvflow.cli.report import record as report_record
from kvflow.config import Config

ODD = "<img src=x onerror=alert(1)> & $x^$ \u4e2d"
CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-sync "
    "--disable-background-networking --disable-component-update --enable-logging=stderr --dump-dom"
) + " --no-sandbox" * (os.geteuid() == 0)  # Chromium does not start as root with its sandbox.


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


def write_trace(path, requests=40):
    """Ten prompts of 1,024 tokens, over and over."""
    rows = (
        {"timestamp": 20 * n, "input_length": 1024, "output_length": 3, "hash_ids": [n % 10, 99]}
        for n in range(requests)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(capsys, *words):
    assert main(["replay", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8, "dtype": "float16"}
    model = folder / "config.json"
    model.write_text(json.dumps({"model_type": "llama", "_name_or_path": ODD, **shape}))
    words = ["replay", write_trace(folder / f"{ODD}.jsonl"), "--model", model, "--sweep"]
    words += ["--device-size", "4k tokens", "--host-size", "20k tokens"]
    assert main([*map(str, words), "--report", str(folder / "out.html")]) == 0
    return folder / "out.html"


def test_the_page_has_the_figures_and_fetches_nothing(report):
    page = Page(report.read_text(encoding="utf-8"))
    assert {"40 of 40", "40,960", "drained (40)", "Simulated seconds"} <= set(page.texts)
    sources = re.search(r"\|device\|([\d,]+)\|\S+%\|host\|([\d,]+)\|", "|".join(page.texts))
    assert sum(int(tokens.replace(",", "")) for tokens in sources.groups()) == 30 * 1023
    assert "|computed|10,270|" in "|".join(page.texts)
    assert page.tags.count("svg") == page.tags.count("section") == 8
    assert all(link.startswith("#") for link in page.links)


def test_the_timeline_shows_requests_that_are_thinner_than_a_pixel(report):
    timeline = report.read_text(encoding="utf-8").split("Timeline")[1].split("</svg>")[0]
    assert timeline.count("stroke-linecap: round") >= 40


def test_file_and_model_names_stay_text(report):
    page = Page(report.read_text(encoding="utf-8"))
    assert sum(ODD in text for text in page.texts) == 3  # The title, the heading and the model.
    assert not {"img", "script"} & set(page.tags)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_chromium_opens_it_with_a_silent_console(report, tmp_path):
    command = ["chromium", *CHROMIUM_FLAGS.split(), f"--user-data-dir={tmp_path}", report.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert Page(done.stdout).tags.count("svg") == 8
    assert not re.findall(".*:CONSOLE.*", done.stderr)


def test_each_point_of_a_sweep_is_a_replay_at_that_size(capsys, tmp_path):
    trace, sizes = write_trace(tmp_path / "trace.jsonl"), ["1k tokens", "4k tokens", "20k tokens"]
    disk = ["--disk-path", tmp_path / "disk", "--disk-size", "8MiB", "--device-size", "4k tokens"]
    points = run(capsys, trace, *disk, "--sweep", *reversed(sizes))["sweep"]
    for point, size in zip(points, sizes, strict=True):
        alone = run(capsys, trace, "--device-size", size)
        assert point["hit_rate"] == alone["reused_tokens"] / max(1, alone["prompt_tokens"])
    assert [point["refused"] for point in points] == [40, 0, 0]
    assert points[1]["hit_rate"] < points[2]["hit_rate"] == 30 * 1023 / (40 * 1024)


def test_a_sweep_gives_lru_and_the_optimum(capsys, tmp_path):
    # Ten prompts come round four times. LRU keeps none in time; the optimum keeps all that fit.
    trace = write_trace(tmp_path / "trace.jsonl")
    small, ample = run(capsys, trace, "--prompts-only", "--sweep", "4112 tokens", "20k tokens")[
        "sweep"
    ]
    assert small["lru_hit_rate"] < 0.01
    assert small["optimal_hit_rate"] == pytest.approx(12 / 40, abs=0.002)
    assert ample["optimal_hit_rate"] == ample["lru_hit_rate"] == ample["hit_rate"]


def test_a_report_without_a_sweep_still_draws_lru_and_the_optimum(capsys, tmp_path):
    figures = run(capsys, write_trace(tmp_path / "trace.jsonl"), "--report", tmp_path / "out.html")
    assert "sweep" not in figures
    assert {"adaptive", "LRU", "optimum"} <= set(Page((tmp_path / "out.html").read_text()).texts)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "flags",
    [["--device-size", "100 tokens"], ["--prompts-only", "--step-ms", 0, "--token-ms", 0]],
    ids=["all refused", "no time passes"],
)
def test_a_replay_with_nothing_to_draw_still_has_a_page(capsys, tmp_path, flags):
    trace = write_trace(tmp_path / "trace.jsonl", 1)
    run(capsys, trace, *flags, "--report", tmp_path / "out.html")
    page = Page((tmp_path / "out.html").read_text(encoding="utf-8"))
    assert "Life cycle" in page.texts
    assert not any("nan" in text.split() for text in page.texts)


async def test_the_recording_is_bounded_and_adds_up(monkeypatch):
    monkeypatch.setattr(report_record, "_MAX_SAMPLES", 20)
    recording = report_record.Recording()
    config = Config(replay_workload.MODEL, device="meta", device_size="2k tokens")
    result = await replay(config, replay_workload.conversations(), observers=[recording])
    times = [time for time, _ in recording.samples]
    assert len(times) <= 20 < result.scheduler.steps
    assert max(np.diff(times)) < result.simulated_seconds / 4
    spans, edges = recording.spans(), np.linspace(0, result.simulated_seconds, 8)
    queued = sum(spans.mean_counts(status, edges) for status in ("waiting", "loading"))
    assert queued @ np.diff(edges) == pytest.approx(sum(recording.admission_waits))
    assert len(recording.admission_waits) == result.finished


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--report trace.jsonl", "would overwrite"),
        ("--report .", "is a folder"),
        ("--report missing/out.html", "cannot be written"),
        ("--sweep 8G", "ambiguous"),
        ("--sweep 1KiB", "give at least"),
        ("pipe --sweep", "once for each size"),
    ],
)
def test_bad_flags_are_refused_before_the_replay(capsys, tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    before = write_trace(tmp_path / "trace.jsonl").read_text()
    assert main(["replay", *words.split()]) == 2
    output = capsys.readouterr()
    assert cause in output.err
    assert not output.out
    assert (tmp_path / "trace.jsonl").read_text() == before


def test_a_missing_plotting_library_names_the_extra(capsys, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["replay", "--report", str(tmp_path / "out.html")]) == 2
    assert "kvflow[report]" in capsys.readouterr().err
