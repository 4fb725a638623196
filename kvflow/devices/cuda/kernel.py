"""The copy kernel for many small pages, used only where it proves correct and faster."""

from __future__ import annotations

import contextlib
import functools
import time

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from kvflow._native import copy as native
from kvflow.devices.cuda.context import Gpu
from kvflow.devices.cuda.memory import DeviceBacking, PinnedBacking
from kvflow.devices.cuda.watchdog import note_answer
from kvflow.devices.device import Route, Spans
from kvflow.devices.memory import BackedMemory
from kvflow.errors import DeviceError

GPU_ROUTES = (Route.DEVICE_TO_DEVICE, Route.DEVICE_TO_HOST, Route.HOST_TO_DEVICE)
PAGE_SIZES = (8 << 10, 32 << 10, 128 << 10)
_PAGES = 64
_TRIAL_BYTES = _PAGES * PAGE_SIZES[-1]
_REPEATS = 3
_WORTHWHILE = 0.9  # A kernel takes cores from the model, so a tie goes to the driver.
_MOST_BLOCKS = 8
_MULTIPROCESSORS_PER_BLOCK = 16


def kernel_blocks(gpu: Gpu) -> int:
    """A block takes one multiprocessor at most, so a running model keeps 15 in 16."""
    share = gpu.attribute("MULTIPROCESSOR_COUNT") // _MULTIPROCESSORS_PER_BLOCK
    return max(1, min(share, _MOST_BLOCKS))


@functools.cache
def compile_kernel(architecture: str) -> bytes | None:
    """Machine code for a GPU such as "sm_90", or None without an NVRTC that can make it."""
    try:
        from cuda.bindings import nvrtc

        status, program = nvrtc.nvrtcCreateProgram(
            native.KERNEL_SOURCE.encode(), b"copy_kernel.cu", 0, [], []
        )
    except Exception:  # Some pairs of cuda-bindings and cuda-pathfinder fail in the import itself.
        return None
    if status:
        return None
    try:
        options = [f"--gpu-architecture={architecture}".encode()]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            return None
        image = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1] or 0)
        return None if not image or nvrtc.nvrtcGetCUBIN(program, image)[0] else bytes(image)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class _Trial:
    """Runs both ways of copying on scratch memory: a source and a destination half on each side."""

    def __init__(
        self, gpu: Gpu, copier: native.CudaCopier, kernel: int, scratch: contextlib.ExitStack
    ) -> None:
        self._gpu, self._copier, self._kernel = gpu, copier, kernel
        size = 2 * _TRIAL_BYTES
        self._host = BackedMemory(PinnedBacking(gpu, size), size)
        scratch.callback(self._host.close)
        self._device = BackedMemory(DeviceBacking(gpu, size), size)
        scratch.callback(self._device.close)

    def largest_winning_page(self, route: Route) -> int:
        """The page size up to which the kernel wins; 0 if it never does, or is ever wrong."""
        largest = 0
        if self._is_correct(route):
            for size in PAGE_SIZES:
                starts = np.arange(_PAGES) * size
                spans = self._spans(route, starts, starts[::-1], np.full(_PAGES, size))
                if self._seconds(route, spans, size) > _WORTHWHILE * self._seconds(route, spans, 0):
                    break
                largest = size
        return largest

    def _is_correct(self, route: Route) -> bool:
        cell = PAGE_SIZES[0]
        index = np.arange(_PAGES)
        # Alike and unlike alignments, ragged ends, and spans shorter than one vector.
        sources, destinations = index * cell + index % 16, index[::-1] * cell + index % 32 // 2 * 3
        destinations[::2] = index[::-2] * cell + index[::2] % 16
        sizes = np.where(index % 5 == 0, index % 16 + 1, cell - 64 - index)
        halves = self._halves()
        halves[0, : _PAGES * cell] = np.random.default_rng(0).integers(1, 256, _PAGES * cell)
        halves[1] = 0
        expected = np.zeros(_TRIAL_BYTES, np.uint8)
        for source, destination, size in zip(sources, destinations, sizes, strict=True):
            expected[destination : destination + size] = halves[0, source : source + size]

        host, device = self._host.address, self._device.address
        self._copy(Route.HOST_TO_DEVICE, np.array([[host, device, 2 * _TRIAL_BYTES]], np.uint64), 0)
        self._copy(route, self._spans(route, sources, destinations, sizes), cell)
        if route != Route.DEVICE_TO_HOST:
            result = [[device + _TRIAL_BYTES, host + _TRIAL_BYTES, _TRIAL_BYTES]]
            self._copy(Route.DEVICE_TO_HOST, np.array(result, np.uint64), 0)
        return np.array_equal(halves[1], expected)

    def _halves(self) -> NDArray[np.uint8]:
        return np.asarray(self._host.view(0, (2, _TRIAL_BYTES), (_TRIAL_BYTES, 1), "uint8"))

    def _spans(self, route: Route, *columns: NDArray[np.int64]) -> Spans:
        source = self._host if route == Route.HOST_TO_DEVICE else self._device
        destination = self._host if route == Route.DEVICE_TO_HOST else self._device
        bases = np.array([source.address, destination.address + _TRIAL_BYTES, 0], np.uint64)
        return np.stack(columns, axis=1).astype(np.uint64) + bases

    def _seconds(self, route: Route, spans: Spans, kernel_bytes: int) -> float:
        return min(self._copy(route, spans, kernel_bytes) for _ in range(_REPEATS))

    def _copy(self, route: Route, spans: Spans, kernel_bytes: int) -> float:
        self._copier.use_kernel(route, self._kernel, kernel_bytes)
        start = time.perf_counter()
        status = self._copier.copy_now(route, spans)
        seconds = time.perf_counter() - start
        note_answer()
        self._copier.use_kernel(route, 0, 0)
        if status:
            raise self._gpu.error(status, "the copy kernel's trial")
        return seconds


def adopt_kernel(
    gpu: Gpu, copier: native.CudaCopier, handles: contextlib.ExitStack
) -> dict[Route, int]:
    """Turn the kernel on where it wins, and return its largest page size on each such route.

    The context must be current, here and when `handles` closes.
    """
    major, minor = (gpu.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    if not gpu.reads_host_addresses or (image := compile_kernel(f"sm_{major}{minor}")) is None:
        return {}
    try:
        module = gpu.call(driver.cuModuleLoadData, image)
        handles.callback(driver.cuModuleUnload, module)
        kernel = int(gpu.call(driver.cuModuleGetFunction, module, b"copy_spans"))
        with contextlib.ExitStack() as scratch:
            trial = _Trial(gpu, copier, kernel, scratch)
            limits = {route: trial.largest_winning_page(route) for route in GPU_ROUTES}
    except DeviceError:
        if gpu.failure is not None:
            raise
        return {}
    for route, limit in limits.items():
        copier.use_kernel(route, kernel, limit)
    return {route: limit for route, limit in limits.items() if limit}
