"""One GPU's primary context, and the driver's errors in kvflow's terms."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from cuda.bindings import driver

from kvflow._native import copy as native
from kvflow.devices.cuda import watchdog
from kvflow.devices.device import Stream
from kvflow.errors import DeviceError, InvalidArgumentError

MIN_DRIVER_VERSION = 12000
NO_GPU_REMEDY = 'check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use device="cpu" or "auto"'

_OUT_OF_MEMORY = 2
_BAD_STREAM = (201, 400)  # An invalid context or handle.
# The statuses after which the driver's manual says that the context cannot be used again.
_STICKY = frozenset((4, 214, 220, 226, 700, 702, 709, 710, *range(714, 720), 721, 810, 911, 999))
# The legacy stream answers 906 while any blocking stream captures.
_CAPTURING = (native.CAPTURING, 900, 901, 904, 905, 906)
_FIRST_POINTER = 4096

_Result = TypeVar("_Result")


def status_name(status: int) -> str:
    try:
        return str(driver.CUresult(status).name)
    except ValueError:
        return f"CUDA error {status}"


def stream_handle(stream: Stream) -> int:
    """The driver's handle of a caller's stream.

    Every default stream becomes the legacy one. The per-thread handle, 2, would name the stream of
    our thread and not the engine's, whereas the legacy stream is ordered with that of every thread.
    """
    if stream is None:
        return 0
    handle = stream
    with contextlib.suppress(TypeError, ValueError):
        if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
            _version, handle = protocol() if callable(protocol) else protocol
        elif isinstance(stream, driver.CUstream):
            handle = int(stream)
        else:
            handle = getattr(stream, "cuda_stream", stream)  # Older torch.
        number = operator.index(handle)
        # 0, 1 and 2 name default streams. Any other handle is a pointer that the driver follows.
        if not isinstance(handle, bool) and (0 <= number <= 2 or _FIRST_POINTER <= number < 2**64):
            return number if number > 2 else 0
    raise InvalidArgumentError(
        f"{stream!r} is not a CUDA stream; give a stream's handle, an object with "
        "__cuda_stream__, or None for the default stream"
    )


class Gpu:
    """A GPU that kvflow can use. Making one takes no handle."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.name = f"cuda:{ordinal}"
        self.failure: DeviceError | None = None
        self.pieces = native.Pieces()
        self._silent = False
        self.watched(self._inspect)

    def _inspect(self) -> None:
        ordinal = self.ordinal
        try:
            status = driver.cuInit(0)[0]
        except RuntimeError as error:
            raise DeviceError(f"cannot load the CUDA driver ({error}); {NO_GPU_REMEDY}") from None
        if status:
            raise DeviceError(f"CUDA found no usable GPU ({status_name(status)}); {NO_GPU_REMEDY}")
        self.driver_version: int = self.call(driver.cuDriverGetVersion)
        if self.driver_version < MIN_DRIVER_VERSION:
            raise DeviceError("kvflow needs a driver for CUDA 12.0 or newer; upgrade the driver")
        if ordinal >= (count := self.call(driver.cuDeviceGetCount)):
            raise DeviceError(f"there is no {self.name}: CUDA sees {count} GPU(s); {NO_GPU_REMEDY}")
        self._device = self.call(driver.cuDeviceGet, ordinal)
        model: bytes = self.call(driver.cuDeviceGetName, 256, self._device)
        self.model = model.partition(b"\0")[0].decode(errors="replace")
        self.total_bytes: int = self.call(driver.cuDeviceTotalMem, self._device)
        if not self.attribute("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED"):
            raise DeviceError(f'{self.name} cannot map virtual memory; use another GPU, or "cpu"')
        # Where this is false, batches and kernels fault on a pinned buffer's host address.
        self.reads_host_addresses = bool(self.attribute("CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM"))

    def attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call(driver.cuDeviceGetAttribute, attribute, self._device))

    def entry_point(self, name: str, version: int) -> int:
        """The address of a driver call as of `version`, or 0 where it must not be used."""
        if name == "cuMemcpyBatchAsync" and not self.reads_host_addresses:
            return 0
        if version > self.driver_version:
            return 0
        legacy = driver.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
        address = int(self.call(driver.cuGetProcAddress, name.encode(), version, int(legacy)) or 0)
        if not address and version == MIN_DRIVER_VERSION:
            raise DeviceError(f"the CUDA driver has no {name}; upgrade the driver")
        return address

    def call(self, function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
        """The first result of a driver call that must succeed."""
        status, *results = function(*arguments)
        watchdog.note_answer()
        if status:
            raise self.error(int(status), function.__name__)
        return results[0] if results else None

    def watched(
        self, work: Callable[[], _Result], undo: Callable[[_Result], None] | None = None
    ) -> _Result:
        """Do `work`, which calls the driver. If that falls silent, the GPU counts as lost."""
        try:
            return watchdog.watched(work, undo, wait=not self._silent)
        except TimeoutError:
            self._silent = True
            self.failure = self.failure or DeviceError(
                f"the driver of {self.name} has not answered in {watchdog.SILENCE_SECONDS:g} "
                "seconds; look for a kernel or a collective that never ends, and restart"
            )
            raise DeviceError(*self.failure.args) from None

    def check(self) -> None:
        if self.failure is not None:
            raise DeviceError(*self.failure.args)

    def error(self, status: int, action: str) -> DeviceError:
        if status in _STICKY:
            return self.fail(status)
        remedy = ""
        if status == _OUT_OF_MEMORY:
            remedy = "; ask for a smaller size, free memory, or raise `ulimit -v`"
        return DeviceError(f"{action} failed on {self.name} with {status_name(status)}{remedy}")

    def stream_error(self, status: int, action: str) -> DeviceError | InvalidArgumentError:
        """As `error`, for a call that was given one of the caller's streams."""
        if status in _BAD_STREAM:
            return InvalidArgumentError(
                f"the stream is not a live stream of {self.name} ({status_name(status)}); "
                "give one that was made on that GPU"
            )
        if status in _CAPTURING:
            return InvalidArgumentError(
                "the stream is capturing a CUDA graph, or is the default stream while another "
                "captures; call kvflow before or after the capture"
            )
        return self.error(status, action)

    def fail(self, status: int) -> DeviceError:
        """Mark the GPU as lost. Each caller gets an error of its own, to raise."""
        if self.failure is None:
            self.failure = DeviceError(
                f"{self.name} has failed with {status_name(status)}, which any kernel in this "
                "process may have caused; restart the process to use it again"
            )
        return DeviceError(*self.failure.args)

    def retain(self) -> int:
        """Keep the primary context, the one that torch uses, until a matching `release`."""
        return int(self.call(driver.cuDevicePrimaryCtxRetain, self._device))

    def release(self) -> None:
        driver.cuDevicePrimaryCtxRelease(self._device)

    @contextlib.contextmanager
    def current(self, context: int) -> Iterator[None]:
        """Also relaxes this thread's capture mode, or a call could break any thread's graph."""
        self.call(driver.cuCtxPushCurrent, context)
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        refused, found = driver.cuThreadExchangeStreamCaptureMode(relaxed)
        try:
            yield
        finally:
            if not refused:
                driver.cuThreadExchangeStreamCaptureMode(found)
            driver.cuCtxPopCurrent()

    def create_stream(self) -> int:
        """A stream that does not wait for the default one. The context must be current."""
        flags = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return int(self.call(driver.cuStreamCreate, flags))
