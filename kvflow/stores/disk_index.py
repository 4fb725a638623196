"""A disk store's files, read from outside it. docs/formats.md describes them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvflow._native import disk as native
from kvflow.stores.store import Listed

_BLOCK = 4096
_BLOCKS_PER_CALL = 2048
_RECORD = np.dtype(
    [
        ("key", "u1", 32),
        *((name, "<u8") for name in ("owner", "rank", "serial", "size", "start")),
        *((name, "<u4") for name in ("blocks", "blocks_before", "page_checksum", "checksum")),
    ]
)
_INDEX, _PAGES = native.FILE_NAMES


def is_store(folder: Path) -> bool:
    return (folder / _INDEX).is_file()


def listing(folder: Path) -> Iterator[Listed]:
    """It takes no lock, so a manager may be using the folder."""
    for records in _records(folder):
        pages = records[records["blocks_before"] == 0]
        for owner in np.unique(pages["owner"]).tolist():
            own = pages[pages["owner"] == owner]
            yield Listed(owner.to_bytes(8, "little").hex(), own["key"].copy(), own["size"].copy())


def erase_unused(folder: Path) -> Iterator[tuple[int, int]]:
    """Overwrite every block that is no page's, for the holder of the folder's lock.

    Yields how many bytes are done, and of how many.
    """
    runs = [np.stack([one["start"], one["start"] + one["blocks"]], 1) for one in _records(folder)]
    file = os.open(folder / _PAGES, os.O_WRONLY | os.O_NOFOLLOW)
    try:
        last = -(-os.fstat(file).st_size // _BLOCK) - 1
        used = np.concatenate([np.array([[0, 0], [last, last]], np.uint64), *runs])
        used = used[np.argsort(used[:, 0], kind="stable")].astype(np.int64)
        starts, ends = np.maximum.accumulate(used[:-1, 1]), np.minimum(used[1:, 0], last)
        gaps = np.stack([starts, ends], 1)[starts < ends]
        zeros, done = memoryview(bytes(_BLOCKS_PER_CALL * _BLOCK)), 0
        total = int(np.diff(gaps).sum()) * _BLOCK
        for start, end in gaps.tolist():
            at, stop = (1 + start) * _BLOCK, (1 + end) * _BLOCK
            while at < stop:
                written = os.pwrite(file, zeros[: stop - at], at)
                at, done = at + written, done + written
                yield done, total
        os.fdatasync(file)
    finally:
        os.close(file)


def count_damaged_records(folder: Path) -> int:
    """A slot that is not in use is all zeros."""
    return sum(
        int(raw.reshape(len(intact), -1)[~intact].any(axis=1).sum())
        for raw, intact in _slots(folder)
    )


def _records(folder: Path) -> Iterator[NDArray[Any]]:
    return (raw.view(_RECORD)[intact] for raw, intact in _slots(folder))


def _slots(folder: Path) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.bool_]]]:
    with (folder / _INDEX).open("rb") as file:
        file.seek(_BLOCK)
        while chunk := file.read(_BLOCKS_PER_CALL * _BLOCK):
            blocks = np.frombuffer(chunk + bytes(-len(chunk) % _BLOCK), np.uint8).reshape(
                -1, _BLOCK
            )
            raw = blocks[:, : _BLOCK - _BLOCK % _RECORD.itemsize].flatten()
            intact = np.zeros(len(raw) // _RECORD.itemsize, np.bool_)
            native.find_intact(raw, intact)
            yield raw, intact
