import numpy as np
from numpy.typing import NDArray

_Keys = NDArray[np.uint8]
_Mask = NDArray[np.bool_]
_Numbers = NDArray[np.uint64]

FILE_NAMES: tuple[str, str]
SMALLEST_QUOTA: int
SEAL_BYTES: int

def checksum(key: bytes, address: int, size: int, portable: bool = False) -> int:
    """The CRC-32C of `key` followed by the host memory. Releases the GIL."""

def find_intact(records: NDArray[np.uint8], intact: _Mask) -> None: ...
def seal(keys: _Keys, addresses: _Numbers, sizes: _Numbers, memory: NDArray[np.uint8]) -> None:
    """Copy pages to `memory`, back to back, each followed by its seal."""

def unseal(
    keys: _Keys, addresses: _Numbers, sizes: _Numbers, memory: NDArray[np.uint8], verified: _Mask
) -> None: ...
def fill(values: list[object], sizes: _Numbers, memory: NDArray[np.uint8]) -> None:
    """Copy sealed pages to their places in `memory`, but for those of the wrong length."""

class Error(Exception): ...
class Revoked(Exception): ...

class Permit:
    """Leave for a store to touch pages where they lie."""

    def revoke(self) -> None:
        """Once this returns, the pages are their owner's again. It never waits for I/O."""

class Usage:
    capacity_bytes: int
    used_bytes: int
    pages: int
    evictions: int
    eviction_age_seconds: float
    errors: int
    last_error: int

class Store:
    """See csrc/disk/store.h. The calls that do I/O block, and release the GIL."""

    def __init__(self, folder: bytes, quota: int, owner: int, direct: bool) -> None: ...
    def contains(self, keys: _Keys, found: _Mask) -> None: ...
    def touch(self, keys: _Keys, ranks: _Numbers) -> bool: ...
    def apply_touches(self) -> None: ...
    def discard(self, keys: _Keys) -> None: ...
    def read(
        self,
        keys: _Keys,
        addresses: _Numbers,
        sizes: _Numbers,
        permit: Permit | None,
        verified: _Mask,
    ) -> None: ...
    def write(
        self,
        keys: _Keys,
        addresses: _Numbers,
        sizes: _Numbers,
        permit: Permit | None,
        ranks: _Numbers,
        pinned: bool,
        epoch: int,
        stored: _Mask,
    ) -> None: ...
    def set_owner(self, owner: int) -> None: ...
    def begin_clear(self) -> None: ...
    def finish_clear(self) -> None: ...
    def resize(self, quota: int) -> None: ...
    def close(self) -> None: ...
    def usage(self) -> Usage: ...
    @property
    def epoch(self) -> int: ...
    @property
    def direct(self) -> bool: ...
