import hashlib
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from standin import HERE, ROOT, compile_cached


@pytest.fixture
def run_sanitized(tmp_path):
    """Builds a program with ThreadSanitizer and runs it on `tmp_path`."""
    # Older sanitizers cannot start under the wide address randomisation of newer kernels.
    launcher = ["setarch", platform.machine(), "-R"] if shutil.which("setarch") else []
    if launcher and subprocess.run([*launcher, "true"], capture_output=True).returncode:
        launcher = []
    probe = tmp_path / "probe.cpp"
    probe.write_text("int main() {}")
    try:
        empty = compile_cached("probe", [probe], "-fsanitize=thread")
        subprocess.run([*launcher, empty], check=True)
    except subprocess.CalledProcessError:
        pytest.skip("ThreadSanitizer does not run on this machine")

    def run(sources, *flags):
        program = compile_cached(sources[0].stem, sources, *flags, "-fsanitize=thread", "-g1")
        command = [*launcher, program, tmp_path]
        result = subprocess.run(command, capture_output=True, text=True, timeout=200)
        return result.returncode, result.stdout, result.stderr

    return run


def test_the_copy_threads_have_no_data_race(run_sanitized):
    sources = [Path(__file__).with_name("copy_stress.cpp"), HERE / "driver.cpp"]
    sources += [
        ROOT / f"csrc/copy/{name}.cpp" for name in ("host_copier", "cuda_copier", "event_waiter")
    ]
    status, output, errors = run_sanitized(sources)
    assert (status, output) == (0, "ok\n"), errors


def test_the_disk_store_has_no_data_race_and_works_while_a_read_hangs(run_sanitized):
    # As one translation unit it compiles sooner. The digest is for the compile cache.
    files = sorted((ROOT / "csrc/disk").iterdir())
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    flags = [f"-include{path}" for path in files if path.suffix == ".cpp"]
    sources = [Path(__file__).with_name("disk_stress.cpp")]
    status, output, errors = run_sanitized(sources, *flags, f"-DSOURCES=x{digest}", "-O1")
    assert (status, output) == (0, "ok\n"), errors
