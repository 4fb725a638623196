import hashlib
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from standin import ROOT, compile_cached


def test_the_disk_store_has_no_data_race_and_works_while_a_read_hangs(tmp_path):
    # setarch turns off the address randomisation under which older sanitizers cannot start.
    launchers = [[]] + [["setarch", platform.machine(), "-R"]] * bool(shutil.which("setarch"))
    launcher = next(
        each
        for each in reversed(launchers)
        if subprocess.run([*each, "true"], capture_output=True).returncode == 0
    )
    (tmp_path / "empty.cpp").write_text("int main() {}")
    try:
        empty = compile_cached("probe", [tmp_path / "empty.cpp"], "-fsanitize=thread")
        subprocess.run([*launcher, empty], check=True)
    except subprocess.CalledProcessError:
        pytest.skip("ThreadSanitizer does not run on this machine")

    # As one translation unit it compiles sooner. The digest is for the compile cache.
    files = sorted(path for path in (ROOT / "csrc/disk").iterdir() if path.stem != "bindings")
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    flags = [f"-include{path}" for path in files if path.suffix == ".cpp"]
    flags += [f"-DSOURCES=x{digest}", "-fsanitize=thread", "-O1", "-g1"]
    program = compile_cached("disk_stress", [Path(__file__).with_name("disk_stress.cpp")], *flags)
    result = subprocess.run([*launcher, program, tmp_path], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "ok\n"), result.stderr
