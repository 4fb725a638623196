"""The copy kernel: NVRTC compiles it, and the stand-in driver runs its source on the CPU."""

import numpy as np
import pytest
from device_kit import KIB, MIB, copy, noise, opened, pages, read, write

from kvflow.devices.cuda import kernel as cuda_kernel
from kvflow.devices.cuda.kernel import GPU_ROUTES, compile_kernel
from kvflow.devices.device import Route

CORRECT, WRONG = 1, 2
SLOW = 20_000


@pytest.fixture(autouse=True)
def _needs_nvrtc(monkeypatch):
    from cuda.bindings import nvrtc

    try:
        nvrtc.nvrtcVersion()
    except RuntimeError:
        pytest.skip("NVRTC is not installed; run `pip install nvidia-cuda-nvrtc`")
    monkeypatch.setattr(cuda_kernel, "PAGE_SIZES", (8 * KIB,))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_nvrtc_compiles_it(architecture):
    image = compile_kernel(architecture)
    assert image.startswith(b"\x7fELF")
    assert b"copy_spans" in image


def test_an_unknown_gpu_gets_no_kernel():
    assert compile_kernel("sm_11") is None


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel": WRONG, "copy_microseconds": SLOW},
        {"kernel": CORRECT, "kernel_microseconds": SLOW},
        {"kernel": CORRECT, "copy_microseconds": SLOW, "host_pointers": 0},
    ],
    ids=["wrong", "slower", "host memory out of reach"],
)
async def test_it_is_left_unused_unless_correct_and_faster(driver, settings):
    driver.configure(**settings)
    async with opened("cuda:0") as device:
        assert device.kernel_page_bytes == {}
        driver.configure(copy_microseconds=0)
        launches = driver.calls("cuLaunchKernel")
        pool, host = device.allocate(MIB), device.allocate_host(MIB)
        assert await copy(device, Route.DEVICE_TO_HOST, pages(pool, host, 64, KIB)) is None
        assert driver.calls("cuLaunchKernel") == launches


async def test_a_launch_that_fails_in_the_trial_leaves_the_drivers_copies(driver):
    driver.configure(kernel=CORRECT)
    driver.fail("cuLaunchKernel", nth=2)
    async with opened("cuda:0") as device:
        assert device.kernel_page_bytes == {}
        assert "mappings" not in driver.live_handles()


async def test_it_copies_many_small_pages_exactly_and_leaves_the_rest(driver):
    driver.configure(kernel=CORRECT, copy_microseconds=SLOW)
    async with opened("cuda:0") as device:
        assert device.kernel_page_bytes == dict.fromkeys(GPU_ROUTES, 8 * KIB)
        driver.configure(copy_microseconds=0)
        pool, host = device.allocate(4 * MIB), device.allocate_host(4 * MIB)
        data, expected, rows, to = noise(4 * MIB), bytearray(4 * MIB), [], 0
        write(host, 0, data)
        random = np.random.default_rng(2)
        for index in range(3000):
            length = int(random.integers(1, 8 * KIB if index % 16 == 0 else 200))
            to += int(random.integers(20))
            start = 16 * int(random.integers(MIB // 16)) + (to if index % 4 else index // 4) % 16
            rows.append((host.address + start, pool.address + to, length))
            expected[to : to + length] = data[start : start + length]
            to += length
        launches = driver.calls("cuLaunchKernel")
        assert await copy(device, Route.HOST_TO_DEVICE, rows) is None
        assert read(pool, 0, 4 * MIB) == expected
        assert driver.calls("cuLaunchKernel") == launches + 2

        for few_or_large in (pages(pool, host, 4, KIB), pages(pool, host, 64, 16 * KIB)):
            assert await copy(device, Route.DEVICE_TO_HOST, few_or_large) is None
        assert driver.calls("cuLaunchKernel") == launches + 2


@pytest.mark.parametrize(("multiprocessors", "blocks"), [(148, 8), (58, 3), (8, 1)])
async def test_it_leaves_the_model_most_multiprocessors(driver, multiprocessors, blocks):
    driver.configure(kernel=CORRECT, multiprocessors=multiprocessors)
    async with opened("cuda:0"):
        assert driver.largest("launch") == blocks
