"""Zeroing device memory, on any device."""

from __future__ import annotations

from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from kvflow.devices.device import Device, Done, Memory, Route, Spans

_SOURCE_BYTES = 1 << 18  # It stays in a processor's cache.


@runtime_checkable
class SetsMemory(Protocol):
    """A device that can zero memory without a source."""

    def zero(self, spans: Spans, done: Done) -> bool:
        """As a device-to-device `copy` of zeros. Each source is its own destination."""


class Zeros:
    """Other devices copy from a little zeroed memory, which is taken when it is first needed."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._setter = device if isinstance(device, SetsMemory) else None
        self._source: Memory | None = None

    def write(self, addresses: NDArray[np.uint64], sizes: NDArray[np.uint64], done: Done) -> bool:
        """Start zeroing these ranges. Returns and raises as `Device.copy` does."""
        if self._setter:
            return self._setter.zero(np.stack([addresses, addresses, sizes], axis=1), done)
        if self._source is None:
            self._source = self._device.allocate(_SOURCE_BYTES)
        starts = np.arange(0, sizes.max(), _SOURCE_BYTES, dtype=np.uint64)
        ranges, pieces = np.nonzero(starts < sizes[:, None])
        spans = np.empty((len(ranges), 3), np.uint64)
        spans[:, 0] = self._source.address
        spans[:, 1] = addresses[ranges] + starts[pieces]
        spans[:, 2] = np.minimum(sizes[ranges] - starts[pieces], _SOURCE_BYTES)
        return self._device.copy(Route.DEVICE_TO_DEVICE, spans, done)

    def close(self) -> None:
        if self._source is not None:
            self._source.close()
