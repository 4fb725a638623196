"""A stand-in CUDA driver that the real cuda-python bindings load, and the controls over it."""

import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import numpy as np

from kvflow.devices.device import Route

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
CUDA_INCLUDE = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include"

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
ILLEGAL_ADDRESS = 700
HANDLE_KINDS = (
    "contexts",
    "streams",
    "events",
    "allocations",
    "reservations",
    "mappings",
    "registrations",
    "modules",
)


def compile_cached(name, sources, *flags):
    """Compile into build/tests, unless the same text was compiled there before."""
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-pthread", "-Wall", "-Wextra", *flags]
    inputs = {*sources, *(ROOT / "csrc/copy").iterdir(), *HERE.glob("*.h"), *HERE.glob("*.inc")}
    digest = hashlib.sha256(" ".join(command).encode())
    for path in sorted(inputs):
        digest.update(path.read_bytes())
    output = ROOT / "build/tests" / digest.hexdigest()[:16] / name
    output.parent.mkdir(parents=True, exist_ok=True)
    with (output.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            partial = output.with_name("partial")
            subprocess.run([*command, f"-I{ROOT}/csrc", *sources, "-o", partial], check=True)
            partial.rename(output)
    return output


@functools.cache
def load():
    """Load the stand-in for good. Outside a test that asks for it, it reports no GPU."""
    flags = ["-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    flags.append("-Wl,-Bsymbolic")
    if (CUDA_INCLUDE / "cuda.h").exists():
        flags += ["-isystem", str(CUDA_INCLUDE)]
    return ctypes.CDLL(str(compile_cached("libcuda.so.1", [HERE / "driver.cpp"], *flags)))


def is_active():
    """Whether the process's libcuda.so.1 is the stand-in."""
    try:
        return hasattr(ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD), "standin_reset")
    except OSError:
        return False


def _control(name, *arguments):
    function = getattr(load(), f"standin_{name}")
    function.restype = ctypes.c_int64
    return function(*map(_c_value, arguments))


def _c_value(value):
    if isinstance(value, str):
        return value.encode()
    return value if isinstance(value, ctypes.Array) else ctypes.c_int64(int(value))


class Stream:
    """One of the engine's streams. Pass it, or its `handle`, wherever kvflow takes a stream."""

    def __init__(self, handle, buffers):
        self.handle = handle
        self._buffers = buffers

    def __cuda_stream__(self):
        return (0, self.handle)

    def hold(self):
        """Start a kernel that runs until `release`: all later work on the stream waits."""
        _control("stream_hold", self.handle, True)

    def release(self):
        _control("stream_hold", self.handle, False)

    def capture(self, capturing=True):
        """Begin or end capturing a CUDA graph."""
        _control("stream_capture", self.handle, capturing)

    def write(self, address, data):
        """Enqueue a forward pass that writes `data` to device memory."""
        source = np.frombuffer(bytes(data), np.uint8)
        self._copy(address, source.ctypes.data, source, address)

    def read(self, address, size):
        """Enqueue a forward pass that reads device memory. The array is filled when it runs."""
        result = np.zeros(size, np.uint8)
        self._copy(result.ctypes.data, address, result, address)
        return result

    def call(self, function):
        """Enqueue a forward pass written in Python. Device memory is host memory to it."""
        self._buffers.append(callback := ctypes.CFUNCTYPE(None)(function))
        _control("stream_call", self.handle, ctypes.cast(callback, ctypes.c_void_p).value)

    def synchronize(self):
        _control("stream_synchronize", self.handle)

    def _copy(self, destination, source, buffer, device_address):
        self._buffers.append(buffer)
        _control("stream_copy", self.handle, destination, source, buffer.size, device_address)


class Driver:
    """One test's GPU. Calls are named without their version, as in "cuMemSetAccess"."""

    def __init__(self):
        self._buffers = []
        self.reset()
        self.configure(gpus=1)
        self.default_stream = Stream(0, self._buffers)
        self.per_thread_stream = Stream(2, self._buffers)
        """Another stream in each thread that uses it."""

    def configure(self, **settings):
        """Set any of these, before a device is selected.

        gpus; version (12040, 12080, 13000); total_bytes (96 GiB); host_pointers (1);
        multiprocessors (132);
        kernel (0: cannot be loaded, 1: correct, 2: wrong); copy_microseconds and
        kernel_microseconds (added to each call's running time).
        """
        for name, value in settings.items():
            _control("set", name, value)

    def stream(self, blocking=False):
        """A blocking stream is ordered with the default one. Torch's own are not blocking."""
        return Stream(_control("stream_create", blocking), self._buffers)

    def fail(self, call, nth=1, times=1, code=INVALID_VALUE):
        """Make the `nth` call from now fail, and the next `times - 1`. A batch fails half done."""
        _control("fail", call, nth - 1, times, code)

    def fail_copies(self, times=1):
        """Fail the next single copies and the next batches, `times` of each."""
        self.fail("cuMemcpyAsync", times=times)
        self.fail("cuMemcpyBatchAsync", times=times)

    def poison(self, code=ILLEGAL_ADDRESS):
        """A sticky error: queued work is dropped, and every wait and later call fails."""
        _control("poison", code)

    def hold_copies(self, *routes):
        """Hold back copies on kvflow's own streams: on these routes, or on all."""
        self.configure(**{f"hold_route_{int(route)}": 1 for route in routes or Route})

    def release_copies(self, *routes):
        self.configure(**{f"hold_route_{int(route)}": 0 for route in routes or Route})

    def hold_call(self, call):
        """Block every thread that makes this call, until `release_call`."""
        _control("hold_call", call, True)

    def release_call(self, call):
        _control("hold_call", call, False)

    def release_everything(self):
        """End every hold, and forget the faults that are still to come."""
        _control("release_everything")

    def calls(self, call):
        return _control("calls", call)

    def largest(self, what):
        """The most copies in any "batch", or the most thread blocks in any "launch"."""
        return _control("largest", what)

    def live_handles(self):
        """The count of each kind of live handle. Events are pooled until a device closes."""
        return {kind: count for kind in HANDLE_KINDS if (count := _control("live", kind))}

    def take_violations(self):
        """The rules broken since the last call."""
        text = ctypes.create_string_buffer(4096)
        _control("take_violations", text, len(text) - 1)
        return text.value.decode().splitlines()

    def reset(self):
        _control("reset")
