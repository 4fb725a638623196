"""GB/s through the store chain, checksums included: python shared_stores.py URL [URL ...]

One process stores 64 MiB, and another instance of the store finds and loads it. Best of three.
"""

import asyncio
import secrets
import sys
import time

import numpy as np

from kvflow.devices.selection import select_device
from kvflow.stores.chain import StoreChain
from kvflow.stores.selection import for_the_chain, store_at
from kvflow.stores.store import Pages

TOTAL = 64 << 20


async def measure(url, page):
    device, namespace, count = select_device("cpu"), secrets.token_bytes(32), TOTAL // page
    writer, reader = (
        StoreChain(
            device,
            [for_the_chain(store_at(url, 20))],
            namespace=namespace,
            largest_page=page,
            timeout=20,
        )
        for _ in range(2)
    )
    random, rounds = np.random.default_rng(), []
    memory = np.frombuffer(bytearray(random.bytes(TOTAL)), np.uint8)
    addresses = np.arange(0, TOTAL, page, np.uint64) + np.uint64(memory.ctypes.data)
    device.open()
    await asyncio.gather(writer.open(), reader.open())
    for _ in range(3):
        keys = random.integers(0, 256, (count, 32), np.uint8)
        pages = Pages(keys, addresses, np.full(count, page, np.uint64))
        marks = [time.perf_counter()]
        assert (await writer.save(pages, np.ones(count, np.uint64), on_host=True)).all()
        marks.append(time.perf_counter())
        assert (await reader.lookup(keys)).all()
        marks.append(time.perf_counter())
        assert (await reader.load(pages)).all()
        marks.append(time.perf_counter())
        assert not (await reader.lookup(~keys[:512])).any()
        marks.append(time.perf_counter())
        rounds.append(np.diff(marks))
        await writer.clear()
    await asyncio.gather(writer.aclose(), reader.aclose())
    await device.aclose()
    store, hit, load, miss = np.min(rounds, axis=0)
    print(
        f"{url.partition(':')[0]:8} {page >> 10:5} KiB: store {TOTAL / store / 1e9:.2f} GB/s, "
        f"load {TOTAL / load / 1e9:.2f} GB/s, find {hit * 1e3:.1f} ms, miss {miss * 1e3:.1f} ms"
    )


if __name__ == "__main__":
    for url in sys.argv[1:]:
        for page in (32 << 10, 2 << 20):
            asyncio.run(measure(url, page))
