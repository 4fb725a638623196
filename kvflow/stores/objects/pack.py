"""A pack: the values of one write, and then their table. Its name says where that starts."""

from __future__ import annotations

import re
import secrets
import time
import zlib

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.stores.custom import StoreBatch
from kvflow.stores.store import Keys, Mask, Numbers

ROW = np.dtype([("key", np.uint8, 32), ("size", "<u8")])
_CHECKSUM_BYTES = 4
_BLOCK_BYTES = 4096
_HAND_OFF_SECONDS = 3600
_PATH = re.compile(
    r"(packs/([0-9a-z]+)/([0-9a-f]{14})-[0-9a-f]{12}-([0-9]{1,7})-([0-9]{1,13})(-t)?)(\.[0-9a-f]+)?"
)


def stamp(seconds: float) -> str:
    """Unix time as text that sorts."""
    return f"{max(0, int(seconds * 1e6)):014x}"


@attrs.define(eq=False)
class Pack:
    path: str
    namespace: str
    written: float
    count: int
    table_start: int
    temporary: bool
    rank: int
    deletions: tuple[str, ...] = ()
    """The paths of small objects, each of which lists rows that are deleted."""
    deletions_applied: int = 0
    failed_reads: int = 0
    bounds: Numbers | None = None
    """Once its table is read: where each value starts, and where the last ends."""
    live: Mask = attrs.field(default=np.zeros(0, np.bool_))

    @classmethod
    def at(cls, path: str) -> Pack | None:
        """The pack at `path`, or the one that a deletion there belongs to."""
        if not (found := _PATH.fullmatch(path)):
            return None
        written = int(found[3], 16) / 1e6
        sizes = int(found[4]), int(found[5])
        return cls(found[1], found[2], written, *sizes, bool(found[6]), int(written * 1e3) << 20)

    @classmethod
    def new(cls, batch: StoreBatch, count: int) -> tuple[Pack, NDArray[np.uint8]]:
        """A pack of the batch's first values, and its content."""
        table = np.empty(count, ROW)
        table["key"], table["size"] = batch.keys[:count], batch.sizes[:count]
        tail = np.frombuffer(table.tobytes() + _checksum(table.tobytes()), np.uint8)
        start = int(table["size"].sum())
        if start + len(tail) <= len(batch.memory):
            content = batch.memory[: start + len(tail)]
            content[start:] = tail
        else:
            content = np.concatenate([batch.memory[:start], tail])
        name = f"{stamp(time.time())}-{secrets.token_hex(6)}-{count}-{start}"
        pack = cls.at(f"packs/{batch.namespace}/{name}{'-t' if batch.temporary else ''}")
        assert pack is not None
        return pack, content

    @property
    def size(self) -> int:
        return self.table_start + self.count * ROW.itemsize + _CHECKSUM_BYTES

    @property
    def room(self) -> int:
        """What it takes of a file system."""
        return -(-self.size // _BLOCK_BYTES) * _BLOCK_BYTES

    @property
    def expired(self) -> bool:
        return self.temporary and time.time() > self.written + _HAND_OFF_SECONDS

    @property
    def is_read(self) -> bool:
        return self.bounds is not None and self.deletions_applied == len(self.deletions)

    def decode(self, tail: bytes) -> tuple[Keys, Numbers] | None:
        """The table's keys and sizes, unless it is damaged."""
        rows, checksum = tail[:-_CHECKSUM_BYTES], tail[-_CHECKSUM_BYTES:]
        if len(rows) != self.count * ROW.itemsize or checksum != _checksum(rows):
            return None
        table = np.frombuffer(rows, ROW)
        return (table["key"], table["size"]) if table["size"].sum() == self.table_start else None


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")
