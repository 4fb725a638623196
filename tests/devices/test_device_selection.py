"""Choosing a device, and the meta device."""

import ctypes.util
import subprocess
import sys

import numpy as np
import pytest
from device_kit import GIB, opened

from kvflow.devices import host_memory
from kvflow.devices.device import Route
from kvflow.devices.selection import select_device
from kvflow.errors import ConfigError, DeviceError


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:0 ", "", None])
def test_an_unknown_name_is_told_the_choices(name):
    with pytest.raises(ConfigError, match="cuda:N"):
        select_device(name)


def test_auto_takes_a_gpu_only_where_there_is_one(driver):
    assert select_device("auto").name == "cuda:0"
    driver.configure(gpus=0)
    assert select_device("auto").name == "cpu"
    assert driver.live_handles() == {}


@pytest.mark.parametrize(
    ("settings", "name", "message"),
    [
        ({"gpus": 0}, "cuda", "no usable GPU.*nvidia-smi"),
        ({"gpus": 2}, "cuda:2", "sees 2 GPU"),
        ({"version": 11080}, "cuda", "upgrade"),
    ],
)
def test_a_missing_gpu_is_a_clear_error(driver, settings, name, message):
    driver.configure(**settings)
    with pytest.raises(DeviceError, match=message):
        select_device(name)


def test_without_a_driver_cuda_is_refused_and_never_imported():
    if ctypes.util.find_library("cuda"):
        pytest.skip("needs a machine without the NVIDIA driver")
    script = (
        "import sys; from kvflow.devices.selection import select_device\n"
        "print(select_device('auto').name, 'cuda.bindings' in sys.modules)\n"
        "select_device('cuda')"
    )
    result = subprocess.run([sys.executable, "-Pc", script], capture_output=True, text=True)
    assert result.stdout == "cpu False\n"
    assert "DeviceError: a cuda device needs the NVIDIA driver" in result.stderr


async def test_meta_keeps_sizes_and_tables_but_no_pages():
    async with opened("meta") as device:
        pool = device.allocate(1000 * GIB)
        pool.resize(2000 * GIB)
        assert pool.size == 2000 * GIB
        assert not device.copy(
            Route.DEVICE_TO_HOST, np.array([[0, 0, GIB]], np.uint64), pytest.fail
        )
        assert not device.fence(None, pytest.fail)
        with pytest.raises(DeviceError, match="no bytes"):
            pool.view(0, (1,), (1,), "uint8")
        mirror = device.mirror(8)
        mirror.host[4] = 3
        mirror.upload(np.array([[4, 4]]), None)
        assert np.from_dlpack(mirror.view(0, (2,), "int32")).tolist() == [0, 3]


async def test_a_containers_memory_limit_is_respected(monkeypatch, tmp_path):
    (tmp_path / "memory").mkdir()
    files = {
        "memory.max": "300000",
        "memory.current": "250000",
        "memory.stat": "active_file 10000\ninactive_file 40000",
        "memory/memory.limit_in_bytes": "300000",
        "memory/memory.usage_in_bytes": "250000",
        "memory/memory.stat": "total_active_file 10000\ntotal_inactive_file 40000",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    async with opened("cpu") as device:
        with pytest.raises(DeviceError, match="only 100,000 are available"):
            device.allocate(100_001)
