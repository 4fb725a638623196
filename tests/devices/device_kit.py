"""What the tests of the devices share."""

import asyncio
import contextlib

import numpy as np
from view_bytes import read_bytes, write_bytes

from kvflow.devices.selection import select_device

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


@contextlib.asynccontextmanager
async def opened(name):
    device = select_device(name)
    device.open()
    try:
        yield device
    finally:
        await device.aclose()


def _started(begin):
    ended = asyncio.get_running_loop().create_future()
    if not begin(ended.set_result):
        ended.set_result(None)
    return ended


def copy(device, route, rows):
    """A future of the batch's error, or of None."""
    spans = np.array(rows, np.uint64).reshape(-1, 3)
    return _started(lambda done: device.copy(route, spans, done))


def fence(device, stream):
    return _started(lambda done: device.fence(stream, done))


async def still_running(*futures):
    ended, _ = await asyncio.wait(futures, timeout=0.05)
    return not ended


def pages(source, destination, count, size):
    return [(source.address + i * size, destination.address + i * size, size) for i in range(count)]


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def read(memory, offset, size):
    return read_bytes(memory.view(offset, (size,), (1,), "uint8"), 0, size).tobytes()


def write(memory, offset, data):
    write_bytes(memory.view(offset, (len(data),), (1,), "uint8"), 0, data)
