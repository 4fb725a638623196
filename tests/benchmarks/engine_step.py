"""A 256-row decode step: inside a loop, through a Runner, and as the scheduler's side of ranks.

    python tests/benchmarks/engine_step.py

A step is reserve, tables and commit. The ways take turns, and each figure is the median of its
rounds, in the thread's CPU time.
"""

import asyncio
import pickle
import statistics
import time

import kvflow

ROWS, PROMPT, STEPS, ROUNDS = 256, 1024, 160, 15
TOKENS = [7] * ROWS
MODEL = kvflow.ModelSpec("bench", [kvflow.Attention(kv_heads=8, head_dim=128, dtype="float16")])
CONFIG = kvflow.Config(MODEL, device="meta", device_size="1M tokens")


async def decoding(manager):
    caches = [await manager.acquire([row] * PROMPT, max_new_tokens=STEPS) for row in range(ROWS)]
    batch = manager.batch(caches)
    await batch.reserve(PROMPT)
    await batch.commit([row for row in range(ROWS) for _ in range(PROMPT)], PROMPT)
    return batch


async def in_a_loop():
    async with kvflow.KVCacheManager(CONFIG) as manager:
        batch, start = await decoding(manager), time.thread_time()
        for _ in range(STEPS):
            await batch.reserve(1)
            batch.tables(0)
            await batch.commit(TOKENS)
        return time.thread_time() - start


def through_a_runner():
    with kvflow.Runner() as run:
        batch = run(decoding(run.enter(kvflow.KVCacheManager(CONFIG))))
        start = time.thread_time()
        for _ in range(STEPS):
            run(batch.reserve(1))
            batch.tables(0)
            run(batch.commit(TOKENS))
            run.poll()
        return time.thread_time() - start


def with_ranks(count, sizes):
    """The workers run in this thread, off the clock."""
    ranks, spent = kvflow.Ranks(count), 0.0

    def reports_on(orders):
        for worker in workers:
            worker.execute(orders)
        return [worker.report() for worker in workers]

    with kvflow.Runner(lambda: ranks.busy and ranks.accept(reports_on(ranks.orders()))) as run:
        workers = [run.enter(kvflow.Worker(CONFIG, rank)) for rank in range(count)]
        batch = run(decoding(run.enter(kvflow.KVCacheManager(CONFIG, ranks=ranks))))
        for _ in range(STEPS):
            spent -= time.thread_time()
            run(batch.reserve(1))
            orders = ranks.orders(batch)
            spent += time.thread_time()
            reports = reports_on(orders)
            sizes.append(len(pickle.dumps(orders)))
            spent -= time.thread_time()
            ranks.accept(reports)
            run(batch.commit(TOKENS))
            run.poll()
            spent += time.thread_time()
    return spent


def main():
    sizes = []
    ways = {
        "inside a loop": lambda: asyncio.run(in_a_loop()),
        "through a Runner": through_a_runner,
        "with one rank": lambda: with_ranks(1, sizes),
        "with eight ranks": lambda: with_ranks(8, sizes),
    }
    rounds = [[way() for way in ways.values()] for _ in range(ROUNDS)]
    for name, seconds in zip(ways, zip(*rounds, strict=True), strict=True):
        print(f"{name:17} {statistics.median(seconds) / STEPS * 1e6:6.1f} us")
    print(f"a step's orders   {statistics.mean(sizes) / 1000:6.1f} kB, pickled")


if __name__ == "__main__":
    main()
