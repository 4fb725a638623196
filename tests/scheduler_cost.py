"""Times a whole step of 256 decoding requests. `python tests/scheduler_cost.py`."""

import asyncio
import statistics
import time

import numpy as np
from serving import config

import kvflow

ROWS, PROMPT, STEPS, ROUNDS = 256, 1024, 640, 7


async def microseconds_per_step(waiting, *, pages, max_batch_size):
    """CPU time of next_step, the kernel tables and report. Nobody reads the tokens."""
    async with (
        kvflow.KVCacheManager(config(pages, device="meta")) as manager,
        kvflow.Scheduler(manager, max_batch_size=max_batch_size) as scheduler,
    ):
        for number in range(ROWS + waiting):
            scheduler.submit(np.full(PROMPT, number), max_new_tokens=1024)

        async def run(steps):
            for _ in range(steps):
                step = await scheduler.next_step()
                step.batch.tables(0)
                await step.report(step.counts[step.samples])

        await run(64)
        started = time.thread_time()
        await run(STEPS)
        elapsed = time.thread_time() - started
        assert (scheduler.stats().running, scheduler.stats().waiting) == (ROWS, waiting)
    return elapsed / STEPS * 1e6


async def main():
    cases = {
        "none waiting": (0, ROWS),
        "10,000 waiting for a row": (10_000, ROWS),
        "10,000 waiting for memory": (10_000, 2 * ROWS),
    }
    times = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, (waiting, rows) in cases.items():
            cost = await microseconds_per_step(waiting, pages=ROWS * 128, max_batch_size=rows)
            times[name].append(cost)
    for name, costs in times.items():
        print(f"{name}: {statistics.median(costs):.0f} us a step (best {min(costs):.0f})")


if __name__ == "__main__":
    asyncio.run(main())
