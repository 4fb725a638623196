"""The plugin and the example, run as in a user's project."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import kvflow
import kvflow.testing.plugin

EXAMPLE = Path(__file__).parents[2] / "examples" / "test_handler.py"

USERS_TESTS = """
import attrs, pytest

@pytest.fixture
def kvflow_config(kvflow_config):
    return attrs.evolve(kvflow_config, tokens_per_block=8)

@pytest.mark.asyncio
async def test_forgets(kvflow_manager):
    assert kvflow_manager.config.tokens_per_block == 8
    await kvflow_manager.acquire([1, 2, 3])
"""


def python(*arguments, folder):
    path = os.pathsep.join([str(Path(kvflow.__file__).parents[1]), *sys.path])
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )


def test_the_example_passes_and_a_forgotten_cache_fails_its_test(tmp_path):
    shutil.copy(EXAMPLE, tmp_path)
    (tmp_path / "test_users.py").write_text(USERS_TESTS)
    result = python("-m", "pytest", "-p", "kvflow.testing.plugin", "-rE", folder=tmp_path)
    assert re.search(r" 5 passed, (\d+ warnings?, )?1 error ", result.stdout), result.stdout
    assert "ERROR test_users.py::test_forgets" in result.stdout
    assert "test_users.py:11 in test_forgets" in result.stdout


def test_the_harness_needs_no_pytest(tmp_path):
    code = "import sys; sys.modules['pytest'] = None; import kvflow.testing.simulator"
    result = python("-c", code, folder=tmp_path)
    assert result.returncode == 0, result.stderr


def test_the_plugin_as_installed_does_not_import_kvflow(tmp_path):
    shutil.copy(kvflow.testing.plugin.__file__, tmp_path / "pytest_kvflow.py")
    code = "import sys, pytest_kvflow; assert not {'kvflow', 'numpy'} & set(sys.modules)"
    result = python("-c", code, folder=tmp_path)
    assert result.returncode == 0, result.stderr
