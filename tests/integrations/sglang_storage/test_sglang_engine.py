"""The back end in a real SGLang engine on the CPU, which is started again on the same folder."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

# It sends one prompt twice, and empties the engine's memory in between.
SMOKE = Path(__file__).parents[4] / "shared/peers/sglang_smoke.py"
WHOLE_PAGES = 272
DYNAMIC = {
    "backend_name": "kvflow",
    "module_path": "kvflow.integrations.sglang",
    "class_name": "KVFlowStorage",
}
LOOPBACK = {"SGLANG_HOST_IP": "127.0.0.1", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}

pytestmark = [
    pytest.mark.skipif(
        not (SMOKE.exists() and importlib.util.find_spec("cpu_stand_ins")),
        reason="there is no SGLang engine for the CPU",
    ),
    pytest.mark.timeout(1800),
]


def run(folder, phase):
    """The cached tokens of each of the two requests, and their texts."""
    settings = DYNAMIC | {"disk_path": str(folder / "disk"), "disk_size": "1GiB"}
    command, log = [sys.executable, SMOKE, "dynamic", json.dumps(settings)], folder / f"{phase}.log"
    with log.open("w") as output:
        engine = subprocess.Popen(
            command, env=os.environ | LOOPBACK, stdout=output, stderr=output, start_new_session=True
        )
    try:
        engine.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(engine.pid, signal.SIGKILL)
    lines = log.read_text().splitlines()
    results = [json.loads(line[7:]) for line in lines if line.startswith("RESULT ")]
    assert len(results) == 2, "\n".join(lines[-40:])
    return [result["cached_tokens"] for result in results], {result["text"] for result in results}


def test_a_prompt_is_restored_also_after_a_restart_and_damage_is_computed_again(tmp_path):
    cached, texts = run(tmp_path, "cold")
    assert (cached, len(texts)) == ([0, WHOLE_PAGES], 1)
    assert run(tmp_path, "restarted") == ([WHOLE_PAGES] * 2, texts)
    [file] = tmp_path.rglob("kvflow.pages")
    with file.open("r+b") as pages:
        pages.seek(4096 + 8 * 16 * 46_080 + 1000)  # In the ninth page.
        pages.write(b"damage")
    (damaged, mended), again = run(tmp_path, "damaged")
    assert (damaged < WHOLE_PAGES, mended, again) == (True, WHOLE_PAGES, texts)
