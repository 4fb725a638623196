"""What the bookkeeping benchmarks share. The peers' interpreters import it, so it needs no kvflow.

A driver has two coroutines. `serve(prompt)` admits, commits and releases one request, and returns
its reused tokens. `decoding(prompts, steps)` prefills a batch, and returns a coroutine function
that gives each row one more token.
"""

import asyncio
import ctypes
import gc
import json
import statistics
import time
from pathlib import Path

import numpy as np

BLOCK = 16
VOCABULARY = 128_000
MAX_LENGTH = 2**17


def tokens(count, *name):
    """A list of tokens. Equal names, made of whole numbers, give equal lists."""
    return np.random.default_rng(name).integers(VOCABULARY, size=count).tolist()


def prompts(count, length, series=0):
    """Made one at a time, so that each is as warm in the processor's cache as a new request's."""
    return (tokens(length, series, number) for number in range(count))


async def time_requests(driver, requests):
    """The process's CPU seconds for each request, and the share of their tokens that was reused."""
    seconds, reused, total = [], 0, 0
    for prompt in requests:
        began = time.process_time()
        reused += await driver.serve(prompt)
        await asyncio.sleep(0)  # Whatever was left for the loop's next turn is charged too.
        seconds.append(time.process_time() - began)
        total += len(prompt)
    return seconds, reused / max(total, 1)


async def cold_and_hit(driver, count, length, series=0):
    """Median microseconds for `count` new prompts, and for the same ones again."""
    cold, shared = await time_requests(driver, prompts(count, length, series))
    hit, repeated = await time_requests(driver, prompts(count, length, series))
    if shared * length >= 1 or repeated * length < length - BLOCK:
        raise RuntimeError(f"reused {shared:.1%} of new prompts and {repeated:.1%} of repeats")
    return statistics.median(cold) * 1e6, statistics.median(hit) * 1e6


async def start_decoding(driver, rows, length, steps):
    """Rows differ in length, so some fill a block in every step."""
    batch = [tokens(length + row % BLOCK, 101, row) for row in range(rows)]
    return await driver.decoding(batch, steps)


async def time_steps(step, rows, steps):
    """Mean microseconds a step."""
    samples = list(prompts(steps, rows, 102))
    began = time.process_time()
    for sample in samples:
        await step(sample)
    return (time.process_time() - began) / steps * 1e6


async def decode_step(driver, rows, length, steps):
    return await time_steps(await start_decoding(driver, rows, length, steps), rows, steps)


def freeze_heap():
    """Keeps the collector from walking imported modules inside a measurement."""
    gc.collect()
    gc.freeze()


def resident_memory():
    """In bytes, without what Python and glibc could give back."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) * 1024


def add_common_options(parser):
    parser.add_argument("--runs", type=int, default=1, help="report the median of this many runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")


def medians(runs):
    """Each run is {row: {column: figure}}, and so is the result."""
    return {
        row: {column: statistics.median(run[row][column] for run in runs) for column in cells}
        for row, cells in runs[0].items()
    }


def print_table(corner, table):
    def cell(value):
        return "" if value is None else f"{value:,.{0 if value >= 100 else 2 - (value >= 20)}f}"

    columns = list(dict.fromkeys(column for cells in table.values() for column in cells))
    print(f"| {corner} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for row, cells in table.items():
        print(f"| {row} | {' | '.join(cell(cells.get(column)) for column in columns)} |")
    print(flush=True)


def save(path, figures):
    if path:
        path.write_text(json.dumps(figures, indent=2) + "\n")
