"""GPU memory and pinned host memory, in pieces, so that either can grow and shrink in place."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import mmap
import threading
from collections.abc import Callable, Iterator

from cuda.bindings import driver

from kvflow.devices.cuda.context import Gpu
from kvflow.devices.cuda.watchdog import note_answer
from kvflow.devices.host_memory import HostBacking, check_available
from kvflow.devices.memory import Backing
from kvflow.errors import DeviceError

DEVICE_PIECE_BYTES = 64 << 20
HOST_PIECE_BYTES = 256 << 20  # Linux 6.11 to 6.13 cannot pin more than 2 GiB at once.


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class _PieceBacking(Backing):
    """A piece comes and goes whole, so after a shrink the last may reach past the size."""

    def __init__(self, gpu: Gpu, granule: int, piece_bytes: int) -> None:
        self._gpu = gpu
        self._granule = granule
        self._piece_bytes = _round_up(piece_bytes, granule)
        self._edges = [0]
        self._changing = threading.Lock()  # A change that was given up on may still be running.
        self._context = gpu.retain()  # A view may outlive the device.

    def grow(self, size: int, new_size: int) -> None:
        self._gpu.check()
        self._change(lambda: self._add_pieces(size, new_size))

    def shrink(self, size: int, new_size: int) -> None:
        self._change(lambda: self._drop_pieces(new_size))

    def free(self) -> None:
        def work() -> None:
            with contextlib.suppress(DeviceError), self._changing, self._gpu.current(self._context):
                self._drop_pieces(0)
                self._unreserve()
            self._gpu.release()

        with contextlib.suppress(DeviceError):
            self._gpu.watched(work)

    def _change(self, change: Callable[[], None]) -> None:
        def work() -> None:
            with self._changing, self._gpu.current(self._context):
                change()

        self._gpu.watched(work)

    def _add_pieces(self, size: int, new_size: int) -> None:
        kept, end = self._edges[-1], _round_up(new_size, self._granule)
        self._check_room(end - kept)
        try:
            for start in range(kept, end, self._piece_bytes):
                length = min(self._piece_bytes, end - start)
                self._attach(self.address + start, length)
                self._gpu.pieces.add(self.address + start, length)
                self._edges.append(start + length)
            self._zero(size, new_size, kept)
        except BaseException:
            self._drop_pieces(kept)
            raise

    def _drop_pieces(self, size: int) -> None:
        while len(self._edges) > 1 and (start := self._edges[-2]) >= size:
            piece = self.address + start, self._edges[-1] - start
            # A piece that will not go stays as slack, and is tried again by the next drop.
            if (status := self._detach(*piece)) != 0:
                self._gpu.error(status, "giving memory back")
                if self._gpu.failure is None:
                    break
            note_answer()
            self._gpu.pieces.remove(*piece)
            self._edges.pop()

    def _within_pieces(self, begin: int, end: int) -> Iterator[tuple[int, int]]:
        for start, stop in zip(self._edges, self._edges[1:], strict=False):
            if (length := min(stop, end) - max(start, begin)) > 0:
                yield self.address + max(start, begin), length

    @abc.abstractmethod
    def _check_room(self, size: int) -> None: ...

    @abc.abstractmethod
    def _attach(self, address: int, length: int) -> None: ...

    @abc.abstractmethod
    def _detach(self, address: int, length: int) -> int:
        """Returns the driver's status."""

    @abc.abstractmethod
    def _zero(self, begin: int, end: int, first_new: int) -> None: ...

    @abc.abstractmethod
    def _unreserve(self) -> None: ...


class DeviceBacking(_PieceBacking):
    def __init__(self, gpu: Gpu, reserved: int) -> None:
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        # So that a transport of the user's own can register the pool with a network card.
        self._properties.allocFlags.gpuDirectRDMACapable = gpu.attribute(
            "GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED"
        )
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = gpu.ordinal
        smallest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        granule = gpu.call(driver.cuMemGetAllocationGranularity, self._properties, smallest)
        self.reserved = _round_up(max(reserved, 1), granule)
        super().__init__(gpu, granule, DEVICE_PIECE_BYTES)
        self.address = gpu.watched(self._reserve_addresses, undo=self._free_at)

    def _reserve_addresses(self) -> int:
        try:
            with self._gpu.current(self._context):
                return int(self._gpu.call(driver.cuMemAddressReserve, self.reserved, 0, 0, 0))
        except BaseException:
            self._gpu.release()
            raise

    def _free_at(self, address: int) -> None:
        self.address = address
        self.free()

    def _check_room(self, size: int) -> None:
        # Mapping until the GPU is full would make the engine's own allocations fail meanwhile.
        if size > (free := self._gpu.call(driver.cuMemGetInfo)):
            raise DeviceError(
                f"cannot take {size:,} bytes on {self._gpu.name}, as only {free:,} are free; "
                "ask for a smaller size, or free memory"
            )

    def _attach(self, address: int, length: int) -> None:
        handle = self._gpu.call(driver.cuMemCreate, length, self._properties, 0)
        try:
            self._gpu.call(driver.cuMemMap, address, length, 0, handle, 0)
        finally:
            driver.cuMemRelease(handle)  # The mapping keeps the memory.
        try:
            self._gpu.call(driver.cuMemSetAccess, address, length, [self._access], 1)
        except BaseException:
            self._detach(address, length)
            raise

    def _detach(self, address: int, length: int) -> int:
        return int(driver.cuMemUnmap(address, length)[0])

    def _zero(self, begin: int, end: int, first_new: int) -> None:
        stream = self._gpu.create_stream()
        try:
            for address, length in self._within_pieces(begin, end):
                self._gpu.call(driver.cuMemsetD8Async, address, 0, length, stream)
            self._gpu.call(driver.cuStreamSynchronize, stream)
        except BaseException:
            driver.cuStreamSynchronize(stream)  # The pieces are about to be unmapped.
            raise
        finally:
            driver.cuStreamDestroy(stream)

    def _unreserve(self) -> None:
        driver.cuMemAddressFree(self.address, self.reserved)


class PinnedBacking(_PieceBacking):
    def __init__(self, gpu: Gpu, size: int) -> None:
        self._host = HostBacking(size, pinned=True)
        self.address, self.reserved = self._host.address, self._host.reserved
        super().__init__(gpu, mmap.PAGESIZE, HOST_PIECE_BYTES)

    def reserve(self, size: int) -> None:
        self._host.reserve(size)
        self.reserved = self._host.reserved

    def _check_room(self, size: int) -> None:
        check_available(size)

    def _attach(self, address: int, length: int) -> None:
        start = address - self.address
        flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
        self._host.grow(start, start + length)
        try:
            self._gpu.call(driver.cuMemHostRegister, address, length, flags)
        except BaseException:
            self._host.shrink(start + length, start)
            raise

    def _detach(self, address: int, length: int) -> int:
        start = address - self.address
        if not (status := int(driver.cuMemHostUnregister(address)[0])):
            self._host.shrink(start + length, start)
        return status

    def _zero(self, begin: int, end: int, first_new: int) -> None:
        ctypes.memset(self.address + begin, 0, min(end, first_new) - begin)

    def _unreserve(self) -> None:
        self._host.free()
