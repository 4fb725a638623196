"""A `Memory` over any backing, which is freed when it is closed and its last view has gone."""

from __future__ import annotations

import threading
import weakref
from typing import Protocol

import attrs

from kvflow.devices.device import ArrayView
from kvflow.devices.views import Region
from kvflow.errors import DeviceError, InvalidArgumentError


def check_size(size: int) -> None:
    if size < 0:
        raise InvalidArgumentError(f"a size in bytes cannot be negative; got {size}")


def beyond_reach(size: int, most: int) -> DeviceError:
    return DeviceError(
        f"cannot take {size:,} bytes: this memory can never hold more than {most:,}; "
        "ask for a smaller size"
    )


class Backing(Protocol):
    """Reserved addresses, and the means to put memory behind them."""

    address: int
    reserved: int

    def reserve(self, size: int) -> None:
        """Make `reserved` at least this, or raise DeviceError."""
        raise beyond_reach(size, self.reserved)

    def grow(self, size: int, new_size: int) -> None:
        """All or nothing. The new bytes are zero."""

    def shrink(self, size: int, new_size: int) -> None: ...

    def free(self) -> None:
        """Called once, on any thread."""


class Lease:
    """Held by a memory and by each of its views."""


class BackedMemory:
    def __init__(self, backing: Backing, size: int, cuda_ordinal: int | None = None) -> None:
        self.address = backing.address
        self.size = 0
        self._backing = backing
        self._resizing = threading.Lock()
        self.region: Region | None = Region(Lease(), self.address, backing.reserved, cuda_ordinal)
        # Not at exit: views may still be in use then.
        weakref.finalize(self.region.owner, backing.free).atexit = False
        try:
            self.resize(size)
        except BaseException:
            self.close()
            raise

    def resize(self, size: int) -> None:
        check_size(size)
        with self._resizing:
            kept_open = self._open_region()
            try:
                if size > self._backing.reserved:
                    self._backing.reserve(size)
                    self.region = self.region and attrs.evolve(
                        self.region, size=self._backing.reserved
                    )
                if size > self.size:
                    self._backing.grow(self.size, size)
                elif size < self.size:
                    self._backing.shrink(self.size, size)
                self.size = size
            finally:
                del kept_open  # Or a traceback would keep the memory.

    def view(
        self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str
    ) -> ArrayView:
        return self._open_region().view(offset, shape, strides, dtype)

    def close(self) -> None:
        self.region = None

    def _open_region(self) -> Region:
        if (region := self.region) is None:
            raise DeviceError("this memory has been closed")
        return region


class Memories:
    """The memories that a device has handed out, on any thread, and must close with itself."""

    def __init__(self) -> None:
        self._live: weakref.WeakSet[BackedMemory] = weakref.WeakSet()
        self._kept: list[BackedMemory] = []
        self._lock = threading.Lock()

    def add(self, memory: BackedMemory) -> BackedMemory:
        with self._lock:
            self._live.add(memory)
        return memory

    def keep(self, memory: BackedMemory) -> BackedMemory:
        """As `add`, for memory that copies name by address alone: only closing frees it."""
        with self._lock:
            self._kept = [memory, *(other for other in self._kept if other.region)]
        return self.add(memory)

    def close(self) -> list[object]:
        """Close them all. They stay mapped for as long as the returned list holds them."""
        with self._lock:
            memories = list(self._live)
        regions: list[object] = [memory.region for memory in memories]
        for memory in memories:
            memory.close()
        return regions
