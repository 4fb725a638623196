"""Whether a block costs more in a larger job, and whether memory grows as traffic goes by.

    python tests/benchmarks/scaling.py                  CPU time at ten times the size
    python tests/benchmarks/scaling.py --trace FILE     resident memory over ten replays

The method is bookkeeping.py's. The device is full, so each new block evicts one.
"""

import argparse
import asyncio
import contextlib
import itertools
import sys
from pathlib import Path

import attrs
import bookkeeping_method as method
import numpy as np
from bookkeeping_kvflow import MODELS, driving, meta_config

import kvflow
from kvflow.cli.replay.traces import read_trace

LIVE_PROMPT, STEPS, ROUNDS, REPLAYS = 256, 64, 9, 10


@attrs.frozen
class Job:
    capacity: int = 1_000_000
    length: int = 8192
    live: int = 0
    requests: int = 9


@contextlib.asynccontextmanager
async def measuring(model, job):
    """Gives a function that measures once: nanoseconds a block, and a row of a decode step."""
    async with driving(meta_config(job.capacity, model)) as driver:
        overfull = job.capacity * 5 // 4 // job.length
        await method.time_requests(driver, method.prompts(overfull, job.length))
        if job.live:
            step = await method.start_decoding(driver, job.live, LIVE_PROMPT, ROUNDS * STEPS)

        async def measure(series):
            cold, hit = await method.cold_and_hit(driver, job.requests, job.length, series)
            blocks = job.length / method.BLOCK
            costs = {"cold": cold * 1e3 / blocks, "hit": hit * 1e3 / blocks}
            if job.live:
                costs["decode"] = await method.time_steps(step, job.live, STEPS) * 1e3 / job.live
            return costs

        yield measure


async def compare(model, job, field):
    """The two sizes take turns, so that each ratio is of figures that met the same load."""
    larger = attrs.evolve(job, **{field: 10 * getattr(job, field)})
    rounds = []
    async with measuring(model, job) as small, measuring(model, larger) as large:
        for series in range(1, ROUNDS + 1):
            before, after = await small(series), await large(series)
            rounds.append(
                {
                    work: {"As given": cost, "Ten times": after[work], "Ratio": after[work] / cost}
                    for work, cost in before.items()
                }
            )
    return method.medians(rounds)


async def tenfold(model, tiny):
    base = Job(capacity=10_000, length=256, requests=1) if tiny else Job()
    roomy = attrs.evolve(base, capacity=10 * base.capacity)
    # The state promised to 2,560 recurrent requests would leave `roomy` no space for a hit.
    busy = attrs.evolve(base, capacity=20 * base.capacity, live=1 if tiny else 256)
    jobs = {
        "tokens of cache": (base, "capacity"),
        "live requests": (busy, "live"),
        "tokens of prompt": (roomy, "length"),
    }
    return {
        f"{model}, {getattr(job, field):,} {what}, {work}": cells
        for what, (job, field) in jobs.items()
        for work, cells in (await compare(model, job, field)).items()
    }


async def replays(model, trace, tiny):
    """One manager serves the trace again and again, outputs too, with other tokens each time."""
    table = {}
    async with driving(meta_config(300_000 if tiny else 3_000_000, model)) as driver:
        for replay in range(REPLAYS):
            reused = total = 0
            for request in itertools.islice(read_trace(trace), 5 if tiny else None):
                prompt = request.prompt() ^ (replay << 26)
                cache = await driver.prefill(prompt, request.output_length)
                for start in range(0, request.output_length, driver.chunk):
                    output = np.full(min(driver.chunk, request.output_length - start), replay)
                    await cache.reserve(len(output))
                    await cache.commit(output)
                await cache.release_resources()
                await asyncio.sleep(0)
                reused, total = reused + cache.reused_tokens, total + len(prompt)
            table[f"{model}, {replay + 1}"] = {
                "Resident memory (KiB)": method.resident_memory() / 1024,
                "Prompt tokens reused (%)": 100 * reused / total,
            }
    return table


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--trace", type=Path, help="replay this instead")
    parser.add_argument("--model", choices=MODELS, default="full attention")
    method.add_common_options(parser)
    options = parser.parse_args()
    method.freeze_heap()
    if options.trace:
        try:
            table = asyncio.run(replays(options.model, options.trace, options.tiny))
        except kvflow.KVFlowError as error:
            sys.exit(str(error))
        method.print_table("After replay", table)
    else:
        runs = [asyncio.run(tenfold(options.model, options.tiny)) for _ in range(options.runs)]
        table = method.medians(runs)
        method.print_table("CPU time a block, or a decoding row (ns)", table)
    method.save(options.json, table)


if __name__ == "__main__":
    main()
