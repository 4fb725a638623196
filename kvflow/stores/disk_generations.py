"""The generations in a disk store's two headers. docs/formats.md describes them.

These calls block, and are for the holder of the folder's lock.
"""

from __future__ import annotations

import os
import struct
from pathlib import Path

from kvflow._native import disk as native

_ENTRY = struct.Struct("<16sQI4x")  # namespace, generation, checksum
_FIRST, _END = 32, 4096


def restore(folder: Path) -> dict[bytes, int]:
    """Generations, by a namespace's first 16 bytes. What one file has lost is written again."""
    copies = [dict(_table(folder / name)) for name in native.FILE_NAMES]
    generations = {}
    for owner in set().union(*copies) - {b""}:
        recorded = [copy.get(owner, 0) for copy in copies]
        generations[owner] = max(recorded)
        if min(recorded) < max(recorded):
            record(folder, owner, max(recorded))
    return generations


def record(folder: Path, owner: bytes, generation: int) -> None:
    """One file after the other, so that a torn write spoils at most one."""
    entry = _ENTRY.pack(owner, generation, _checksum(owner, generation))
    for name in native.FILE_NAMES:
        table = _table(folder / name)
        place = min(range(len(table)), key=lambda at: (table[at][0] != owner, table[at][1]))
        file = os.open(folder / name, os.O_WRONLY | os.O_DSYNC | os.O_NOFOLLOW)
        try:
            os.pwrite(file, entry, _FIRST + place * _ENTRY.size)
        finally:
            os.close(file)


def _table(path: Path) -> list[tuple[bytes, int]]:
    with path.open("rb") as file:
        header = file.read(_END).ljust(_END, b"\0")
    return [
        (owner, generation) if checksum == _checksum(owner, generation) else (b"", 0)
        for owner, generation, checksum in _ENTRY.iter_unpack(header[_FIRST:])
    ]


def _checksum(owner: bytes, generation: int) -> int:
    return native.checksum(owner + generation.to_bytes(8, "little"), 0, 0)
