"""No wait for the CUDA driver is endless, and what was given up on is freed once it ends."""

import _thread
import time

import pytest
from device_kit import MIB, opened

from kvflow.devices.cuda import memory as cuda_memory
from kvflow.devices.cuda import watchdog
from kvflow.devices.selection import select_device
from kvflow.errors import DeviceError


@pytest.fixture
def hang(monkeypatch, driver):
    """Makes a call hang. Afterwards it lets the call end, and waits for the late clean-up."""

    def hang(call):
        monkeypatch.setattr(watchdog, "SILENCE_SECONDS", 0.1)
        driver.hold_call(call)

    threads = _thread._count()
    yield hang
    driver.release_everything()
    for _ in range(1000):
        time.sleep(0.02)
        if _thread._count() <= threads:
            break


def test_selecting(hang):
    hang("cuInit")
    with pytest.raises(DeviceError, match="has not answered"):
        select_device("cuda:0")


@pytest.mark.parametrize("call", ["cuDevicePrimaryCtxRetain", "cuMemHostRegister"])
async def test_opening(hang, call):
    device = select_device("cuda:0")
    hang(call)
    with pytest.raises(DeviceError, match="has not answered"):
        device.open()
    await device.aclose()


@pytest.mark.parametrize(
    ("call", "action"),
    [
        ("cuStreamSynchronize", lambda device, pool: pool.resize(8 * MIB)),
        ("cuMemUnmap", lambda device, pool: pool.resize(0)),
        ("cuMemAddressReserve", lambda device, pool: device.mirror(8)),
        ("cuMemHostRegister", lambda device, pool: device.allocate_host(MIB)),
    ],
)
async def test_taking_and_giving_back_memory(hang, call, action):
    async with opened("cuda:0") as device:
        pool = device.allocate(MIB)
        hang(call)
        with pytest.raises(DeviceError, match="has not answered"):
            action(device, pool)
        assert device.failure is not None


@pytest.mark.parametrize("call", ["cuMemUnmap", "cuMemHostUnregister", "cuDevicePrimaryCtxRelease"])
async def test_closing(hang, driver, call):
    async with opened("cuda:0") as device:
        device.allocate(MIB)
        hang(call)
    assert "has not answered" in str(device.failure)


async def test_long_work_that_makes_progress_is_not_cut_short(monkeypatch, driver):
    attach = cuda_memory.DeviceBacking._attach
    async with opened("cuda:0") as device:
        monkeypatch.setattr(watchdog, "SILENCE_SECONDS", 0.5)
        monkeypatch.setattr(
            cuda_memory.DeviceBacking, "_attach", lambda *given: (time.sleep(0.02), attach(*given))
        )
        assert device.allocate(60 * cuda_memory.DEVICE_PIECE_BYTES).size
        assert device.failure is None
