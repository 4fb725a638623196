"""The one interface behind `cuda`, `cpu` and `meta`.

Calls are made on the loop's thread. Only `open` and `aclose` need the loop to be running.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kvflow.errors import DeviceError

Spans = NDArray[np.uint64]
"""Shape [n, 3], C order: source address, destination address, bytes."""

Done = Callable[[DeviceError | None], None]
"""Called once, on the loop's thread, when the work has really ended and touches no memory."""

Stream = Any
"""A stream handle, an object with `__cuda_stream__`, or None for the default stream."""


class Route(enum.IntEnum):
    DEVICE_TO_DEVICE = 0
    DEVICE_TO_HOST = 1
    HOST_TO_DEVICE = 2
    HOST_TO_HOST = 3


class ArrayView(Protocol):
    """A zero-copy view for `torch.from_dlpack` and its like. It keeps its memory mapped."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def address(self) -> int:
        """Where the first element lies."""

    def __dlpack__(self, **options: Any) -> Any: ...

    def __dlpack_device__(self) -> tuple[int, int]: ...


class Memory(Protocol):
    """One range of addresses that never moves. It starts on a 4 KiB boundary, zeroed."""

    @property
    def address(self) -> int: ...

    @property
    def size(self) -> int: ...

    def resize(self, size: int) -> None:
        """Map or unmap at the end, all or nothing. May be called from a worker thread.

        Size 0 gives all of the memory back. No copy or kernel may be using what is unmapped.
        """

    def view(
        self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str
    ) -> ArrayView:
        """`offset` and `strides` are in bytes; `dtype` has 8 bits or more.

        A view may reach past `size`, over addresses that a later `resize` can map.
        """

    def close(self) -> None:
        """Give the memory back, once no exported view is left. No copy may be using it."""


class Mirror(Protocol):
    """Kernel tables: written on the host, read on the device at a fixed address."""

    @property
    def host(self) -> NDArray[np.uint8]:
        """Zeroed at first. May be rewritten as soon as `upload` returns."""

    def upload(self, ranges: NDArray[np.int64], stream: Stream) -> None:
        """Send the [n, 2] (offset, bytes) ranges of `host`, in order on `stream`."""

    def view(self, offset: int, shape: tuple[int, ...], dtype: str) -> ArrayView:
        """A C-ordered int32 or int64 view of the device's side."""

    def close(self) -> None: ...


class Device(Protocol):
    @property
    def name(self) -> str:
        """`cpu`, `meta` or `cuda:N`."""

    @property
    def failure(self) -> DeviceError | None:
        """Set, before any `done` hears of it, once the device can never work again."""

    def open(self) -> None:
        """Start the workers and attach to the running loop."""

    def allocate(self, size: int) -> Memory:
        """Device memory. May be called from a worker thread."""

    def allocate_host(self, size: int) -> Memory:
        """Host memory, pinned where that matters. May be called from a worker thread."""

    def mirror(self, size: int) -> Mirror: ...

    def copy(self, route: Route, spans: Spans, done: Done) -> bool:
        """Start a batch of unordered copies; one that reads the device follows every fence so far.

        Returns False, and never calls `done`, if the batch is complete already. Raises DeviceError,
        and never calls `done`, if nothing was started. `done` is never called from inside `copy`.
        """

    def fence(self, stream: Stream, done: Done) -> bool:
        """Call `done` once the work now on `stream` has ended. Returns as `copy` does."""

    async def aclose(self) -> None:
        """Wait, within a bound, for work in flight; call every `done` left; free every handle."""
