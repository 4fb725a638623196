"""Host memory for pools: faulted in ahead of use, and resized without moving."""

from __future__ import annotations

import contextlib
import itertools
import os
import resource
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvflow._native import copy as native
from kvflow.devices.device import ArrayView, Stream
from kvflow.devices.memory import beyond_reach, check_size
from kvflow.devices.views import Region, dense_strides
from kvflow.errors import DeviceError, InvalidArgumentError

_CGROUPS = Path("/sys/fs/cgroup")
_UNCHECKED_BYTES = 1 << 16  # Asking reads several files, which a growing table should not wait for.
_ADDRESS_LIMITS = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
_EMPTY_ADDRESSES = range(16 << 40, 80 << 40, 1 << 40)  # Far from the heap and the libraries.
_places = itertools.cycle(_EMPTY_ADDRESSES)


def _counters(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows}


def _physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _cgroup_room(folder: Path, limit: str, usage: str, cache_prefix: str) -> int:
    counters = _counters(folder / "memory.stat")
    cache = counters[f"{cache_prefix}active_file"] + counters[f"{cache_prefix}inactive_file"]
    return int((folder / limit).read_text()) - int((folder / usage).read_text()) + cache


def available_bytes() -> int:
    """What the process can take before the machine, or its container, runs out of memory."""
    limits = [_physical_bytes()]
    absent = contextlib.suppress(OSError, ValueError, LookupError)  # No limit reads as "max".
    with absent:
        limits.append(1024 * _counters(Path("/proc/meminfo"))["MemAvailable:"])
    with absent:
        version_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
        limits.append(_cgroup_room(_CGROUPS / "memory", *version_1))
    with absent:
        own = Path(Path("/proc/self/cgroup").read_text().split("0::/")[1].strip())
        for group in (own, *own.parents):
            with absent:
                limits.append(_cgroup_room(_CGROUPS / group, "memory.max", "memory.current", ""))
    return max(0, min(limits))


def check_available(size: int) -> None:
    if size > _UNCHECKED_BYTES and size > (available := available_bytes()):
        raise DeviceError(
            f"cannot take {size:,} bytes of host memory, as only {available:,} are available; "
            'ask for a smaller size, or use device="meta" to keep the books without the bytes'
        )


def _out_of_addresses(size: int, cause: Exception) -> DeviceError:
    return DeviceError(
        f"cannot reserve {size:,} bytes of addresses ({cause}); ask for a smaller size, or raise "
        "`ulimit -v`, `ulimit -d` or the kernel's overcommit limit"
    )


def _reserve(size: int) -> native.Mapping:
    """Addresses for all of the machine's memory.

    Where addresses are rationed, only for `size`, at a place with room to extend them later.
    """
    if all(resource.getrlimit(limit)[0] == resource.RLIM_INFINITY for limit in _ADDRESS_LIMITS):
        with contextlib.suppress(RuntimeError):
            return native.Mapping(_physical_bytes(), 0)
    try:
        for _ in _EMPTY_ADDRESSES:
            mapping = native.Mapping(size, place := next(_places))
            if mapping.address == place:
                return mapping
            del mapping
        return native.Mapping(size, 0)
    except RuntimeError as error:
        raise _out_of_addresses(size, error) from None


class HostBacking:
    def __init__(self, size: int, *, pinned: bool = False) -> None:
        check_size(size)
        check_available(size)
        self._mapping = _reserve(size)
        if pinned:
            self._mapping.hide_from_forks()
        self.address = self._mapping.address
        self.reserved = self._mapping.reserved

    def reserve(self, size: int) -> None:
        if size > _physical_bytes():
            raise beyond_reach(size, _physical_bytes())
        try:
            self._mapping.extend(size)
        except RuntimeError as error:
            raise _out_of_addresses(size, error) from None
        self.reserved = self._mapping.reserved

    def grow(self, size: int, new_size: int) -> None:
        check_available(new_size - size)
        try:
            self._mapping.populate(size, new_size)
        except RuntimeError as error:
            raise DeviceError(f"cannot take {new_size:,} bytes of host memory ({error})") from None

    def shrink(self, size: int, new_size: int) -> None:
        self._mapping.discard(new_size, size)

    def free(self) -> None:
        del self._mapping


def zeroed_table(size: int) -> NDArray[np.uint8]:
    check_size(size)
    check_available(size)
    try:
        return np.zeros(size, np.uint8)
    except MemoryError as error:
        raise _out_of_addresses(size, error) from None


def range_error(size: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"ranges must be an [n, 2] int64 array of (offset, bytes) within the {size:,} table bytes"
    )


class HostMirror:
    """Two host buffers, so that kernels see only what was uploaded, as they do on a GPU."""

    def __init__(self, size: int) -> None:
        self.host = zeroed_table(size)
        self._host_address = self.host.ctypes.data
        uploaded = zeroed_table(size)
        self._region = Region(uploaded, uploaded.ctypes.data, size)

    def upload(self, ranges: NDArray[np.int64], stream: Stream) -> None:
        try:
            native.copy_ranges(ranges, self._host_address, self._region.address, self._region.size)
        except (IndexError, TypeError):
            raise range_error(self._region.size) from None

    def view(self, offset: int, shape: tuple[int, ...], dtype: str) -> ArrayView:
        return self._region.view(offset, shape, dense_strides(shape, dtype), dtype)

    def close(self) -> None:
        self._region = Region(None, 0, 0)
