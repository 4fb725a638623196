import os
import subprocess
import sys
from collections import Counter

import pytest

from kvflow.testing.simulator import SimulationError, simulate
from kvflow.testing.simulator.__main__ import main
from kvflow.testing.simulator.streams import StreamEngine

SEEDS = int(os.environ.get("KVFLOW_SEEDS", "300"))


@pytest.mark.timeout(300 + SEEDS)
def test_seeds_pass_and_reach_the_hard_cases():
    counts = Counter()
    for seed in range(SEEDS):
        counts.update(simulate(seed).counts)
    expected = {
        *("hit", "fork", "limit_reuse", "overlapped step", "prefilled", "taken over"),
        *("reuse from host", "resume from host", "generated"),
        *("keep", "prefetch", "clear", "resized", "warm up"),
        *("cancel by task", "cancel by task_twice", "cancel by scope", "cancel by cache"),
        *("failed device_to_host", "failed write", "hung write"),
    }
    if SEEDS >= 2000:
        expected |= {"reuse from disk", "reuse from remote", "resume from disk"}
        expected |= {"dropped", "preempted to a lower tier"}
    missed = expected - counts.keys()
    assert not missed or SEEDS < 300


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(17059, id="the device breaks during a load from a store"),
        pytest.param(21928, id="the only row that can run lacks room while another loads"),
        pytest.param(40697, id="a request could be admitted while the running ones lack room"),
        pytest.param(26809, id="a pool is viewed during a shrink"),
    ],
)
def test_seeds_that_reach_rare_orders(seed):
    assert simulate(seed).counts


def test_another_process_replays_the_same_events():
    command = [sys.executable, "-m", "kvflow.testing.simulator", "--seeds", "0:40", "--trace"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.startswith("".join(f"{simulate(seed)}\n" for seed in range(40)))
    assert "40 seeds, 0 failed" in printed


def test_a_failure_is_printed_with_its_seed_and_sets_the_exit_status(monkeypatch, capsys):
    monkeypatch.setattr(StreamEngine, "_write", lambda *_: None)
    assert main(["--seeds", "0:5"]) == 1
    seed = int(capsys.readouterr().out.split(":")[0].removeprefix("seed "))
    with pytest.raises(SimulationError, match="WrongBytesError"):
        simulate(seed)


@pytest.mark.parametrize("seeds", ["many", "5:5", "9:2", "1:2:3", "1.5"])
def test_bad_seeds_are_refused(seeds, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--seeds", seeds])
    assert "range" in capsys.readouterr().err
