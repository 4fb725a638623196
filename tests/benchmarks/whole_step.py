"""The CPU time of a whole step of continuous batching, beside vLLM's own scheduler.

    python tests/benchmarks/whole_step.py --vllm VLLM_PYTHON --runs 3

256 requests are always in progress: when one finishes, another arrives. A prompt is a list of
1,024 tokens, whose first quarter all share. The device is full, so each new page evicts one. The
clock runs from arrival to release, and stops only to make prompts and to stand in for the model.

A driver has `submit(prompt, new_tokens)`, and the coroutines `schedule()`, which returns the step's
rows and tokens, and `report()`, which returns how many requests it finished. Between those two,
`sample(tokens)` is the model.
"""

import argparse
import asyncio
import importlib
import itertools
import json
import sys
import time

import bookkeeping
import bookkeeping_method as method
import numpy as np

DRIVERS = {"kvflow": "whole_step_kvflow", "vLLM": "whole_step_vllm"}
PROMPT, SHARED, STEP_TOKENS = 1024, 256, 8192
STOP_TOKEN = method.VOCABULARY  # It is looked for in each sample, and never found.
# The mean tokens of an answer, and whether a task awaits each request's tokens.
CASES = {
    "Answers of 256 tokens": (256, False),
    "Answers of 1,024 tokens": (1024, False),
    "Answers of 256 tokens, each read by a task": (256, True),
}


def requests(answer):
    lengths, shared = np.random.default_rng(0), method.tokens(SHARED, 103)
    for rest in (method.tokens(PROMPT - SHARED, 104, number) for number in itertools.count()):
        yield shared + rest, int(lengths.integers(answer // 2, 3 * answer // 2 + 1))


async def run(driver, arrivals, places, steps):
    """Returns the places left free, and the sums of CPU seconds, rows, tokens and arrivals."""
    sums = np.zeros(4)
    for sample in method.prompts(steps, 256, 105):
        arriving = list(itertools.islice(arrivals, places))
        began = time.process_time()
        for prompt, new_tokens in arriving:
            driver.submit(prompt, new_tokens)
        rows, tokens = await driver.schedule()
        scheduled = time.process_time()
        driver.sample(sample)
        sampled = time.process_time()
        places = await driver.report()
        sums += time.process_time() - sampled + scheduled - began, rows, tokens, len(arriving)
    return places, sums


async def measure(opened, tiny):
    rows, capacity, shrink = (4, 16_000, 32) if tiny else (256, 640_000, 1)
    method.freeze_heap()
    figures = {}
    for case, (answer, read) in CASES.items():
        answer //= shrink
        async with opened(capacity, rows, STEP_TOKENS, STOP_TOKEN, read) as driver:
            # Short answers fill the device. Then the first of the real ones finish.
            filling = ((method.tokens(PROMPT, 106, number), 1) for number in itertools.count())
            await run(driver, filling, 4, capacity // (4 * PROMPT))
            arrivals, steps = requests(answer), 512 // shrink
            places, _ = await run(driver, arrivals, rows, answer)
            _, sums = await run(driver, arrivals, places, steps)
        seconds, *counts = sums / steps
        figures[f"{case} (µs)"] = seconds * 1e6
        if not read:
            for name, count in zip(["rows", "tokens", "arrivals"], counts, strict=True):
                figures[f"{case}: {name} in a step"] = count
    return figures


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--vllm", metavar="PYTHON", help="an interpreter with vLLM 0.35")
    method.add_common_options(parser)
    parser.add_argument("--child", choices=DRIVERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        opened = importlib.import_module(DRIVERS[options.child]).opened
        print(json.dumps(asyncio.run(measure(opened, options.tiny))))
        return
    pythons = {"kvflow": sys.executable} | ({"vLLM": options.vllm} if options.vllm else {})
    arguments = ["--tiny"] if options.tiny else []
    runs = [bookkeeping.one_run(__file__, pythons, arguments) for _ in range(options.runs)]
    method.print_table("A step", table := method.medians(runs))
    method.save(options.json, table)


if __name__ == "__main__":
    main()
