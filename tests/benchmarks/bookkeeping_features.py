"""What hybrids, tiers, a wide fork, a subscriber, the scheduler and a clear cost, in CPU time.

    python tests/benchmarks/bookkeeping_features.py [--only tiers] [--remote-url URL]

The method is bookkeeping.py's. All but the tiers run on the meta device.
"""

import argparse
import asyncio
import contextlib
import functools
import statistics
import tempfile
import time
import uuid

import attrs
import bookkeeping_method as method
import numpy as np
from bookkeeping_kvflow import MODELS, driving, meta_config

import kvflow


@attrs.frozen
class Sizes:
    length: int = 8192
    requests: int = 100
    rows: int = 256
    steps: int = 256
    crowd: int = 10_000
    pages: int = 4 << 20


TINY = Sizes(length=256, requests=20, rows=4, steps=16, crowd=50, pages=1024)
DECODE_PROMPT = 1024


async def hybrids(sizes):
    table = {}
    for model in MODELS:
        config = meta_config(2_000_000, model)
        async with driving(config) as driver:
            cold, hit = await method.cold_and_hit(driver, sizes.requests, sizes.length)
        async with driving(config) as driver:
            step = await method.decode_step(driver, sizes.rows, DECODE_PROMPT, sizes.steps)
        table[model] = {
            f"{sizes.length:,} tokens, cold": cold,
            "hit": hit,
            f"Decode step, batch {sizes.rows}": step,
        }
    return table


async def writes_ended(manager):
    before = None
    while before != (now := [tier.bytes_written for tier in manager.stats().tiers.values()]):
        before = now
        await asyncio.sleep(0.25)


async def tier_cost(driver, requests, source=None):
    """Means, since the writes that a request causes end after it."""
    manager = driver.manager
    before = manager.stats()
    loop, process = time.thread_time(), time.process_time()
    await method.time_requests(driver, requests)
    await writes_ended(manager)
    cells = {
        "Loop's thread": (time.thread_time() - loop) / len(requests) * 1e6,
        "Process": (time.process_time() - process) / len(requests) * 1e6,
    }
    after = manager.stats()
    if after.errors:
        raise RuntimeError("a tier failed; check the remote URL and the room on the disk")
    if source:
        reused = after.tiers[source].reused_tokens - before.tiers[source].reused_tokens
        cells["Tokens from that tier (%)"] = 100 * reused / sum(map(len, requests))
    return cells


async def tiers(sizes, remote_url=None):
    """Pages of 4 KiB on the cpu device. A restart makes sure that a hit comes from a store."""
    layer = kvflow.Attention(kv_heads=1, head_dim=64, dtype="float16")
    model = kvflow.ModelSpec(f"benchmark {uuid.uuid4()}", [layer])
    prompts = list(method.prompts(sizes.requests, sizes.length))
    method.freeze_heap()

    def started(folder):
        return driving(
            kvflow.Config(
                model,
                device="cpu",
                device_size=f"{4 * sizes.length} tokens",
                host_size=f"{sizes.requests // 2 * sizes.length} tokens",
                disk_path=folder,
                disk_size="1GiB",
                remote_url=remote_url,
            )
        )

    table = {}
    with tempfile.TemporaryDirectory() as folder:
        async with started(folder) as driver:
            table["cold"] = await tier_cost(driver, prompts)
            for source, count in (("device", 2), ("host", sizes.requests // 4)):
                await tier_cost(driver, prompts[:count])
                repeats = prompts[:count] * (sizes.requests // count)
                table[f"{source} hit"] = await tier_cost(driver, repeats, source)
        async with started(folder) as driver:
            table["disk hit"] = await tier_cost(driver, prompts, "disk")
    if remote_url:
        with tempfile.TemporaryDirectory() as folder:
            async with started(folder) as driver:
                table["remote hit"] = await tier_cost(driver, prompts, "remote")
                await driver.manager.clear()
    return {f"{sizes.length:,} tokens, {row}": cells for row, cells in table.items()}


async def continuations(sizes):
    """Both trees hold as many blocks. The fork is inside a block, so partial matches are tried."""
    table = {}
    for branches in (10, sizes.crowd):
        costs = {"New continuation": [], "Known one": []}
        async with driving(meta_config(1_000_000 + 200 * sizes.crowd)) as driver:
            await method.time_requests(driver, method.prompts(sizes.crowd - branches, 64, 2))
            # Measuring adds branches, so ten are measured under each of several narrow forks.
            forks = sizes.requests // 10 if branches == 10 else 1
            for fork in range(forks):
                prefix = method.tokens(1000, 1, fork)
                known = (prefix + rest for rest in method.prompts(branches, 56, 3))
                await method.time_requests(driver, known)
                for seconds in costs.values():
                    rests = method.prompts(sizes.requests // forks, 56, 4)
                    seconds += (await method.time_requests(driver, (prefix + r for r in rests)))[0]
        table[f"{branches:,} continuations"] = {
            column: statistics.median(seconds) * 1e6 for column, seconds in costs.items()
        }
    return table


async def subscriber(sizes):
    """Through a full device, so that each request removes as many blocks as it stores."""

    async def read(events):
        async for _ in events:
            pass

    table = {}
    for row in ("no subscriber", "one subscriber"):
        async with (
            driving(meta_config(sizes.requests * sizes.length)) as driver,
            asyncio.TaskGroup() as tasks,
        ):
            with contextlib.ExitStack() as stack:
                if row == "one subscriber":
                    stack.callback(
                        tasks.create_task(read(stack.enter_context(driver.manager.events()))).cancel
                    )
                await method.time_requests(driver, method.prompts(sizes.requests, sizes.length))
                seconds = []
                for prompt in method.prompts(sizes.requests, sizes.length, 1):
                    began = time.process_time()
                    await driver.serve(prompt)
                    for _ in range(8):  # Turns of the loop, for the reader to have them all.
                        await asyncio.sleep(0)
                    seconds.append(time.process_time() - began)
        table[row] = {f"{sizes.length:,} tokens, cold": statistics.median(seconds) * 1e6}
    return table


async def scheduler_step(sizes, waiting, max_batch_size):
    """`next_step`, the kernel tables and `report`. Nobody reads the tokens."""
    async with (
        kvflow.KVCacheManager(meta_config(sizes.rows * 2 * DECODE_PROMPT)) as manager,
        kvflow.Scheduler(manager, max_batch_size=max_batch_size) as scheduler,
    ):
        for number in range(sizes.rows + waiting):
            scheduler.submit(np.full(DECODE_PROMPT, number), max_new_tokens=DECODE_PROMPT)
        for steps in (64, 5 * sizes.steps // 2):  # The prompts are computed in the first 64.
            began = time.process_time()
            for _ in range(steps):
                step = await scheduler.next_step()
                step.batch.tables(0)
                await step.report(step.counts[step.samples])
            seconds = time.process_time() - began
        assert (scheduler.stats().running, scheduler.stats().waiting) == (sizes.rows, waiting)
    return {f"Step of {sizes.rows} rows": seconds / steps * 1e6}


async def scheduling(sizes):
    rows, crowd = sizes.rows, sizes.crowd
    return {
        "none waiting": await scheduler_step(sizes, 0, rows),
        f"{crowd:,} waiting for a row": await scheduler_step(sizes, crowd, rows),
        f"{crowd:,} waiting for memory": await scheduler_step(sizes, crowd, 2 * rows),
    }


async def longest_turn(work):
    """The most CPU time for which `work` keeps the loop from another task."""
    task, longest = asyncio.create_task(work()), 0.0
    while not task.done():
        began = time.thread_time()
        await asyncio.sleep(0)
        longest = max(longest, time.thread_time() - began)
    await task
    return {"Longest turn": longest * 1e6}


async def pauses(sizes):
    """Calls on a full cache of many pages."""
    capacity, table = sizes.pages * method.BLOCK, {}
    async with driving(meta_config(capacity)) as driver:
        manager = driver.manager
        for number in range(capacity // sizes.length):
            await driver.serve(np.full(sizes.length, number))

        async def serve():
            await driver.serve(np.arange(sizes.length))

        async def subscribe():
            with manager.events():
                await serve()

        async def look():
            manager.stats(), manager.free_pages(), manager.available_tokens()

        calls = {
            "a request": serve,
            "stats and capacity": look,
            "events": subscribe,
            "resize, by a quarter": lambda: manager.resize("device", f"{capacity * 3 // 4} tokens"),
            "resize back": lambda: manager.resize("device", f"{capacity} tokens"),
        }
        for name, call in calls.items():
            table[name] = await longest_turn(call)
        for name, call in {"clear": manager.clear, "sleep": manager.sleep}.items():
            for number in range(capacity // sizes.length):
                await driver.serve(np.full(sizes.length, number))
            table[name] = await longest_turn(call)
        table["wake"] = await longest_turn(manager.wake)
        table["resize, by half, when empty"] = await longest_turn(
            lambda: manager.resize("device", f"{capacity // 2} tokens")
        )
    return table


def main():
    cases = {
        "hybrids": hybrids,
        "tiers": tiers,
        "continuations": continuations,
        "events": subscriber,
        "scheduler": scheduling,
        "pauses": pauses,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--remote-url", help="a Valkey server with 300 MB to spare")
    method.add_common_options(parser)
    options = parser.parse_args()
    cases["tiers"] = functools.partial(tiers, remote_url=options.remote_url)
    sizes, figures = TINY if options.tiny else Sizes(), {}
    method.freeze_heap()
    for name in options.only:
        runs = [asyncio.run(cases[name](sizes)) for _ in range(options.runs)]
        figures[name] = method.medians(runs)
        method.print_table(f"{name.capitalize()} (µs)", figures[name])
    method.save(options.json, figures)


if __name__ == "__main__":
    main()
