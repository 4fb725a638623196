import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from standin import HERE, ROOT, compile_cached


def test_the_copy_threads_have_no_data_race(tmp_path):
    # Older sanitizers cannot start under the wide address randomisation of newer kernels.
    launcher = ["setarch", platform.machine(), "-R"] if shutil.which("setarch") else []
    if launcher and subprocess.run([*launcher, "true"], capture_output=True).returncode:
        launcher = []
    probe = tmp_path / "probe.cpp"
    probe.write_text("int main() {}")
    try:
        subprocess.run(
            [*launcher, compile_cached("probe", [probe], "-fsanitize=thread")], check=True
        )
    except subprocess.CalledProcessError:
        pytest.skip("ThreadSanitizer does not run on this machine")

    sources = [Path(__file__).with_name("copy_stress.cpp"), HERE / "driver.cpp"]
    sources += [
        ROOT / f"csrc/copy/{name}.cpp" for name in ("host_copier", "cuda_copier", "event_waiter")
    ]
    program = compile_cached("copy_stress", sources, "-fsanitize=thread", "-g1")
    result = subprocess.run([*launcher, program], capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stdout) == (0, "ok\n"), result.stderr
