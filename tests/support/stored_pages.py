"""Numbered pages with known contents, for tests of the stores."""

import asyncio
import contextlib
import hashlib
import mmap

import numpy as np

from kvflow.stores.store import Pages

NAMESPACE = hashlib.sha256(b"model").digest()
OTHER_NAMESPACE = hashlib.sha256(b"other model").digest()
MARKER = 0xEE


def keys_of(numbers):
    digests = b"".join(hashlib.sha256(b"%d" % number).digest() for number in numbers)
    return np.frombuffer(digests, np.uint8).reshape(-1, 32)


def content(number, size):
    return hashlib.shake_128(b"%d" % number).digest(size)


class Sheet:
    """Aligned host memory that holds the pages' contents, or the marker if `blank`."""

    def __init__(self, numbers, sizes, *, blank=False):
        self.numbers = list(numbers)
        sizes = np.broadcast_to(sizes, len(self.numbers)).astype(np.uint64)
        room = (sizes + 4095) // 4096 * 4096
        self.offsets = np.cumsum(room) - room
        self.memory = np.frombuffer(mmap.mmap(-1, max(int(room.sum()), 1)), np.uint8)
        self.memory[:] = MARKER
        self.pages = Pages(keys_of(self.numbers), self.offsets + self.memory.ctypes.data, sizes)
        self.ranks = np.array(self.numbers, np.uint64)
        for row, number in enumerate([] if blank else self.numbers):
            self[row][:] = np.frombuffer(content(number, len(self[row])), np.uint8)

    def __getitem__(self, row):
        return self.memory[self.offsets[row] :][: self.pages.sizes[row]]

    def is_right(self, row):
        return self[row].tobytes() == content(self.numbers[row], len(self[row]))


@contextlib.asynccontextmanager
async def opened(store, namespace=NAMESPACE):
    await store.open(namespace)
    try:
        yield store
    finally:
        await store.aclose()


async def put(store, numbers, sizes=5000, **options):
    """Write pages, each ranked by its number. Returns the numbers that were stored."""
    sheet = Sheet(numbers, sizes)
    stored = await store.write(sheet.pages, sheet.ranks, **options)
    return sheet.ranks[stored].tolist()


async def get(store, numbers, sizes=5000):
    """Returns the numbers that were read, having checked their bytes."""
    sheet = Sheet(numbers, sizes, blank=True)
    verified = await store.read(sheet.pages)
    assert all(sheet.is_right(row) for row in np.flatnonzero(verified))
    return sheet.ranks[verified].tolist()


async def held(store, numbers):
    return np.array(numbers, int)[await store.contains(keys_of(numbers))].tolist()


async def until(condition):
    async with asyncio.timeout(20):
        while not await condition():
            await asyncio.sleep(0.02)
