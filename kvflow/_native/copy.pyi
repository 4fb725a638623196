from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

ABANDONED: int
CAPTURING: int
RING_FULL: int
KERNEL_SOURCE: str

def export_array(
    owner: object,
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: tuple[int, int, int],
    device: tuple[int, int],
    /,
) -> Any: ...
def import_array(array: object, /) -> Imported: ...
def keep_forever(kept: object, /) -> None: ...
def copy_ranges(ranges: NDArray[np.int64], source: int, destination: int, size: int, /) -> None: ...

class Imported:
    address: int
    shape: list[int]
    strides: list[int]
    dtype: tuple[int, int, int]
    device: tuple[int, int]
    writable: bool

class Completions:
    @property
    def descriptor(self) -> int: ...
    def take(self) -> list[tuple[int, int]]: ...

class Mapping:
    def __init__(self, reserved: int, hint: int, /) -> None: ...
    def extend(self, reserved: int, /) -> None: ...
    @property
    def address(self) -> int: ...
    @property
    def reserved(self) -> int: ...
    def hide_from_forks(self) -> None: ...
    def populate(self, begin: int, end: int, /) -> None: ...
    def discard(self, begin: int, end: int, /) -> None: ...

class HostCopier:
    def __init__(self, completions: Completions, threads: int, /) -> None: ...
    def submit(self, ticket: int, spans: NDArray[np.uint64], /) -> bool: ...
    def stop(self) -> None: ...

class Pieces:
    def add(self, address: int, size: int, /) -> None: ...
    def remove(self, address: int, size: int, /) -> None: ...

class CudaCopier:
    def __init__(
        self,
        lookup: Callable[[str, int], int],
        context: int,
        completions: Completions,
        pieces: Pieces,
        side_streams: Sequence[int],
        ring_address: int,
        ring_size: int,
        max_batch: int,
        kernel_blocks: int,
        /,
    ) -> None: ...
    def copy(self, ticket: int, route: int, spans: NDArray[np.uint64], /) -> int: ...
    def fence(self, ticket: int, stream: int, /) -> int: ...
    def upload(
        self,
        ticket: int,
        stream: int,
        ranges: NDArray[np.int64],
        source: int,
        destination: int,
        size: int,
        patience_milliseconds: int,
        /,
    ) -> int: ...
    def copy_now(self, route: int, spans: NDArray[np.uint64], /) -> int: ...
    def use_kernel(self, route: int, kernel: int, max_bytes: int, /) -> None: ...
    @property
    def failure(self) -> int: ...
    @property
    def idle(self) -> bool: ...
    def stop(self) -> None: ...
