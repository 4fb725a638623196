"""The CPU time and memory that kvflow's bookkeeping takes, beside SGLang's and vLLM's.

    python tests/benchmarks/bookkeeping.py --trace mooncake-conversation.jsonl --runs 3 \\
        --sglang SGLANG_PYTHON --vllm VLLM_PYTHON --json figures.json

No KV bytes move. Times are the whole process's CPU time, tokens come as Python lists, and a block
has 16. Each manager runs in a new process, in turn. Lead is the better peer's cost over kvflow's.
"""

import argparse
import asyncio
import importlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import bookkeeping_method as method
import numpy as np

DRIVERS = {"kvflow": "bookkeeping_kvflow", "SGLang": "peer_sglang", "vLLM": "peer_vllm"}
HIT_RATE = "Trace, prompt tokens reused (%)"
COST_UNITS = ("(µs)", "(ms)", "(B)")
LONG, SHORT, DECODE_PROMPT = 8192, 256, 1024
# No usage reports, no search for the machine's address, and no idle threads that spin.
ENVIRONMENT = {
    **dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"], "1"),
    **dict.fromkeys(["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"], "1"),
    **dict.fromkeys(["VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "SGLANG_HOST_IP"], "127.0.0.1"),
    **dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"),
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def write_prompts(trace, count, path):
    """The peers' interpreters have no trace reader, so all get their prompts from this file."""
    import kvflow
    from kvflow.cli.replay.traces import read_trace

    try:
        with path.open("wb") as file:
            for request in itertools.islice(read_trace(trace), count):
                np.save(file, request.prompt()[: method.MAX_LENGTH - 1] % method.VOCABULARY)
    except kvflow.KVFlowError as error:
        sys.exit(str(error))


def read_prompts(path):
    with path.open("rb") as file:
        while file.peek(1):
            yield np.load(file).tolist()


async def bytes_per_block(opened, count):
    """Opening counts, since a manager may build its tables then."""
    empty = method.resident_memory()
    async with opened(count * LONG, longest=LONG) as driver:
        await method.time_requests(driver, method.prompts(count, LONG))
        return (method.resident_memory() - empty) / (count * LONG // method.BLOCK)


async def measure(opened, trace_prompts, tiny):
    requests, rows, steps, batches = (3, 4, 16, 1) if tiny else (100, 256, 256, 5)
    capacity = 50_000 if tiny else 1_000_000
    async with opened(4 * LONG) as driver:
        await method.cold_and_hit(driver, 1, LONG)
    method.freeze_heap()
    memory = await bytes_per_block(opened, 3 * capacity // LONG)  # First, while the heap is new.

    figures = {}
    for length in (LONG, SHORT):
        async with opened(capacity) as driver:
            cold, hit = await method.cold_and_hit(driver, requests, length)
        figures[f"{length:,}-token request, cold (µs)"] = cold
        figures[f"{length:,}-token request, hit (µs)"] = hit
    costs = []
    for _ in range(batches):
        async with opened(capacity, rows=rows, longest=2 * DECODE_PROMPT) as driver:
            costs.append(await method.decode_step(driver, rows, DECODE_PROMPT, steps))
    figures[f"Decode step, batch {rows} (µs)"] = statistics.median(costs)
    if trace_prompts:
        async with opened(3 * capacity) as driver:
            seconds, reused = await method.time_requests(driver, read_prompts(trace_prompts))
        figures[f"Trace, {len(seconds):,} requests (ms)"] = sum(seconds) * 1e3
        figures[HIT_RATE] = reused * 100
    return figures | {"Memory per cached block (B)": memory}


def in_new_process(script, name, python, arguments):
    command = [python, script, "--child", name, *arguments]
    try:
        child = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True)
    except OSError as error:
        sys.exit(f"cannot start {name}'s interpreter: {error}")
    if child.returncode:
        sys.exit(f"{name} did not finish:\n{child.stderr.decode(errors='replace')}")
    return json.loads(child.stdout.splitlines()[-1])


def one_run(script, pythons, arguments):
    """Leads are taken within a run, whose figures met the same load."""
    table = {}
    for name, python in pythons.items():
        for row, figure in in_new_process(script, name, python, arguments).items():
            table.setdefault(row, {})[name] = figure
    for row, cells in table.items():
        ours, *peers = cells.values()
        if peers and row.endswith(COST_UNITS):
            cells["Lead"] = min(peers) / ours
    return table


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--trace", type=Path, help="adds its first 2,000 prompts")
    parser.add_argument("--sglang", metavar="PYTHON", help="an interpreter with SGLang 1.0.1")
    parser.add_argument("--vllm", metavar="PYTHON", help="an interpreter with vLLM 0.35")
    method.add_common_options(parser)
    parser.add_argument("--child", choices=DRIVERS, help=argparse.SUPPRESS)
    parser.add_argument("--child-prompts", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        opened = importlib.import_module(DRIVERS[options.child]).opened
        print(json.dumps(asyncio.run(measure(opened, options.child_prompts, options.tiny))))
        return

    pythons = {"kvflow": sys.executable, "SGLang": options.sglang, "vLLM": options.vllm}
    pythons = {name: python for name, python in pythons.items() if python}
    arguments = ["--tiny"] if options.tiny else []
    with tempfile.TemporaryDirectory() as folder:
        if options.trace:
            path = Path(folder, "prompts")
            write_prompts(options.trace, 20 if options.tiny else 2000, path)
            arguments += ["--child-prompts", path]
        runs = [one_run(__file__, pythons, arguments) for _ in range(options.runs)]
    method.print_table("Cost", table := method.medians(runs))
    method.save(options.json, table)


if __name__ == "__main__":
    main()
