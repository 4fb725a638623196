import ssl

import numpy as np
from numpy.typing import NDArray

from kvflow._native.disk import Permit

_Keys = NDArray[np.uint8]
_Numbers = NDArray[np.uint64]

class Broken(ConnectionError): ...
class Silent(TimeoutError): ...

class Wire:
    @staticmethod
    def plain(socket: int, timeout: float, /) -> Wire: ...
    @staticmethod
    def tls(socket: ssl.SSLSocket, /) -> Wire: ...
    def take_refusal(self) -> bytes: ...

class Keyspace:
    """See csrc/valkey/keyspace.h. The calls block, and give an outcome for each page."""

    def __init__(self, prefix: str, /) -> None: ...
    def contains(self, wire: Wire, keys: _Keys, /) -> bytes: ...
    def refresh(self, wire: Wire, keys: _Keys, sizes: _Numbers, expiry: int, /) -> bytes: ...
    def read(
        self, wire: Wire, keys: _Keys, addresses: _Numbers, sizes: _Numbers, permit: Permit | None
    ) -> bytes: ...
    def write(
        self,
        wire: Wire,
        keys: _Keys,
        addresses: _Numbers,
        sizes: _Numbers,
        permit: Permit | None,
        expiry: int,
    ) -> bytes: ...
    def discard(self, wire: Wire, keys: _Keys, /) -> bytes: ...
    def clear(self, wire: Wire, /) -> bool: ...
