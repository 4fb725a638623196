"""The connector in a real vLLM engine, which is killed and started again on the same folder."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed"),
    pytest.mark.timeout(1200),
]

WHOLE_BLOCKS = 160
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}


def run(phase, folder, ranks):
    script, log = Path(__file__).with_name("engine_script.py"), folder / f"{phase}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, script, phase, folder, ranks],
            env=os.environ | ENVIRONMENT,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        process.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    result = folder / f"{phase}.json"
    assert result.exists(), log.read_text()[-6000:]
    return json.loads(result.read_text())


@pytest.fixture(scope="module", params=os.environ.get("KVFLOW_VLLM_RANKS", "1x1").split(","))
def seen(request, tmp_path_factory):
    """KVFLOW_VLLM_RANKS lists tensor x pipeline sizes, such as "1x1,2x1,1x2"."""
    folder = tmp_path_factory.mktemp("engine")
    return run("fill", folder, request.param) | run("reuse", folder, request.param)


def test_a_new_engine_restores_what_a_killed_one_computed(seen):
    assert [one["cached"] for one in seen["cold"]] == [0] * 5
    assert len({tuple(one["tokens"]) for one in seen["cold"]}) == 5
    assert seen["restored"] == {"cached": WHOLE_BLOCKS, "tokens": seen["cold"][0]["tokens"]}


def test_another_salt_restores_nothing(seen):
    assert seen["salted"] == seen["cold"][1]


def test_damaged_pages_are_recomputed(seen):
    assert seen["disk_errors"][-1] > 0
    assert seen["damaged"] == seen["cold"][4]


def test_a_request_aborted_in_a_lookup_a_load_or_a_step_holds_nothing(seen):
    assert seen["aborted"] == [True] * 3


def test_a_reset_clears_the_tiers_only_when_asked_to(seen):
    assert seen["from_host"] == seen["restored"]
    assert seen["cleared"] == seen["cold"][0]


def test_a_reset_and_a_sleep_work_just_after_a_request(seen):
    assert seen["reset_at_once"]
    assert seen["kept"] == [WHOLE_BLOCKS, WHOLE_BLOCKS, 0]


def test_preempted_requests_come_back_from_the_host_with_the_same_tokens(seen):
    assert any(seen["loads_after_preemption"])
    assert seen["crowded"] == seen["long"]
