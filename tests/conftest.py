import gc
import threading

import pytest
import standin

from kvflow.devices.selection import select_device
from kvflow.errors import DeviceError


def uses_standin(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return "driver" in getattr(item, "fixturenames", ()) or any(
        isinstance(value, str) and value == "standin" for value in parameters.values()
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A run that was asked for a GPU and had none must not look like a pass."""
    if item.get_closest_marker("gpu") and (problem := gpu_problem()):
        pytest.fail(f"this test needs a GPU: {problem}", pytrace=False)


def gpu_problem():
    if standin.is_active():
        return "the stand-in driver is loaded; run `pytest -m gpu` by itself"
    try:
        select_device("cuda:0")
    except DeviceError as error:
        return str(error)
    return None


@pytest.fixture(scope="session", autouse=True)
def _load_standin_first(request):
    """A process has one libcuda.so.1, so this cannot wait until a test has tried "auto"."""
    if any(map(uses_standin, request.session.items)):
        standin.load()


@pytest.fixture
def driver():
    """The stand-in GPU. The test fails if it breaks a rule of CUDA's or leaks a handle."""
    standin.load()
    if not standin.is_active():
        pytest.skip("the real CUDA driver was loaded first; run this file by itself")
    driver = standin.Driver()
    yield driver
    driver.release_everything()
    for thread in threading.enumerate():
        if thread.name == "kvflow-close":
            thread.join(10)
    if driver.live_handles():
        gc.collect()  # A view in a reference cycle still keeps its memory.
    leaked, violations = driver.live_handles(), driver.take_violations()
    driver.reset()
    assert not violations, f"CUDA's rules were broken: {violations}"
    assert not leaked, f"handles were leaked: {leaked}"


@pytest.fixture(params=["cpu", "standin", pytest.param("gpu", marks=pytest.mark.gpu)])
def device_name(request):
    """Each device that holds bytes: the cpu, the stand-in and, with `-m gpu`, a real GPU."""
    if request.param == "cpu":
        return "cpu"
    if request.param == "standin":
        request.getfixturevalue("driver")
    return "cuda:0"
