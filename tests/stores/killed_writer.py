"""Usage: killed_writer.py FOLDER ROUNDS. Kills writers at seeded moments; checks what is left."""

import asyncio
import itertools
import os
import random
import signal
import sys
import time

from stored_pages import get, held, opened, put

from kvflow.stores.disk import DiskStore

QUOTA = 2 << 20
BATCH = 3
PAGES_PER_ROUND = 100_000


def sizes_of(numbers):
    return [random.Random(number).choice([50, 4096, 9000, 60_000]) for number in numbers]


async def write_for_ever(folder, seed, report):
    """Reports each page as it is begun (b) and complete (c), and each clear (x, then y)."""
    rng = random.Random(seed)
    counter = itertools.count(seed * PAGES_PER_ROUND, BATCH)

    async def write():
        numbers = range(first := next(counter), first + BATCH)
        os.write(report, b"".join(b"b %d\n" % number for number in numbers))
        stored = await put(store, numbers, sizes_of(numbers))
        os.write(report, b"".join(b"c %d\n" % number for number in stored))

    async with opened(DiskStore(folder, QUOTA, direct=seed % 2 == 0)) as store:
        while True:
            await asyncio.gather(write(), write(), write())
            if seed % 5 == 3 and rng.random() < 0.3:
                await store.resize(rng.randrange(QUOTA // 2, QUOTA))
            if seed % 5 == 4 and rng.random() < 0.2:
                os.write(report, b"x 0\n")
                await store.clear()
                os.write(report, b"y 0\n")


def kill_a_writer(folder, seed):
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            asyncio.run(write_for_ever(folder, seed, writing))
        finally:
            os._exit(1)
    os.close(writing)
    with os.fdopen(reading) as reports:
        # One round in four may die while the store is still being opened.
        lines = [reports.readline()] if seed % 4 else []
        time.sleep(random.Random(seed).uniform(0, 0.04 if lines else 0.008))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        return [(line[0], int(line[2:])) for line in lines + reports.readlines()]


async def check(folder, seed, events, known):
    """Returns the pages that the store holds."""
    complete, cleared = [], set()
    for kind, number in events:
        if kind == "b":
            known.append(number)
        elif kind == "c":
            complete.append(number)
        elif kind == "x":
            complete = []
        else:
            cleared = set(known)
    async with opened(DiskStore(folder, QUOTA)) as store:
        listed = await held(store, known)
        assert await get(store, listed, sizes_of(listed)) == listed, seed
        assert store.usage().pages == len(listed), seed
    assert not cleared & set(listed), seed
    # The newest pages are the last to be evicted. One that a resize was moving may be lost.
    assert seed % 5 == 3 or set(sorted(complete)[-9:]) <= set(listed), seed
    return listed


if __name__ == "__main__":
    folder, pages, served = sys.argv[1], [], 0
    for seed in range(int(sys.argv[2])):
        pages = asyncio.run(check(folder, seed, kill_a_writer(folder, seed), pages))
        served += len(pages)
    print(served)
