"""Prompt tokens reused under LRU, under adaptive eviction and knowing the future.

docs/eviction.md quotes its output.

python tests/benchmarks/eviction.py                          the generated workloads
python tests/benchmarks/eviction.py --trace FILE             a trace, prompts only
python tests/benchmarks/eviction.py --trace FILE --after F   its first 1,000 requests, after another
"""

import argparse
import asyncio
import collections
import itertools
import tempfile

import attrs
import numpy as np
from eviction_workloads import NOTHING, WORKLOADS, first_tokens

import kvflow
from kvflow.cli.replay.traces import read_trace
from kvflow.cli.report.optimum import optimal_hit_rate

AFTER_A_CHANGE = 1000
SMALL_MODEL = kvflow.ModelSpec(
    "small", [kvflow.Attention(kv_heads=1, head_dim=64, dtype="float16")]
)


async def feed(cache, tokens, chunk):
    while len(tokens):
        snapshot = cache.snapshot_position
        count = min(chunk, snapshot - cache.committed_tokens) if snapshot else chunk
        piece, tokens = tokens[:count], tokens[count:]
        await cache.reserve(len(piece))
        await cache.commit(piece)


async def serve(manager, requests, overlap=1):
    """Returns each request's reused tokens. Up to `overlap` requests hold their pages at once."""
    chunk, running, reused = manager.config.max_chunk_tokens, collections.deque(), []

    async def finish():
        cache, output = running.popleft()
        await feed(cache, output, chunk)
        await cache.release_resources()

    for prompt, output in requests:
        while running and manager.available_tokens() < len(prompt) + len(output):
            await finish()
        cache = await manager.acquire(prompt, max_new_tokens=len(output))
        reused.append(cache.reused_tokens)
        await feed(cache, prompt[cache.reused_tokens :], chunk)
        running.append((cache, output))
        if len(running) == overlap:
            await finish()
    while running:
        await finish()
    return reused


async def reused_share(requests, size, eviction, options):
    """With `--after`, of the last trace alone."""
    with tempfile.TemporaryDirectory() as folder:
        tiers = {"device": "meta", "device_size": f"{size} tokens"}
        if options.tier == "host":
            tiers |= {"device_size": f"{size // 4} tokens", "host_size": f"{size} tokens"}
        if options.tier == "disk":
            tiers = {"device": "cpu", "device_size": f"{size // 4} tokens"}
            tiers |= {"disk_path": folder, "disk_size": f"{size} tokens"}
        model = kvflow.ModelSpec.from_hf_config(options.model) if options.model else SMALL_MODEL
        config = kvflow.Config(model, eviction=eviction, tokens_per_block=options.block, **tiers)
        lengths = []
        async with kvflow.KVCacheManager(config) as manager:
            longest = manager.max_sequence_length

            def those_that_fit():
                for prompt, output in requests():
                    if len(prompt) + len(output) <= longest:
                        lengths.append(len(prompt))
                        yield prompt, output

            reused = await serve(manager, those_that_fit(), options.overlap)
            first = -AFTER_A_CHANGE if options.after else 0
            return sum(reused[first:]) / sum(lengths[first:])


@attrs.frozen
class Generated:
    """A generated request, as the optimum reads one."""

    prompt: np.ndarray
    output: np.ndarray

    @property
    def input_length(self):
        return len(self.prompt)

    def runs(self):
        tokens = np.concatenate([self.prompt, self.output])
        tokens = np.append(tokens, np.zeros(-len(tokens) % 16, np.int32)).reshape(-1, 16)
        return (tokens @ np.arange(1, 2**16, 4099) % 2**31).astype(np.int32), 16


def optimum(requests, size, options):
    if options.after or options.model:
        return "-"
    rows = read_trace(options.trace) if options.trace else itertools.starmap(Generated, requests())
    return f"{optimal_hit_rate((row for row in rows if row.input_length <= size), size):.2%}"


def traces(options):
    if options.after:
        for row in read_trace(options.after):
            yield row.prompt() ^ 0x2AAAAAAA, NOTHING  # The two share nothing.
    rows = itertools.islice(read_trace(options.trace), AFTER_A_CHANGE if options.after else None)
    yield from ((row.prompt(), NOTHING) for row in rows)


def streams(options):
    if options.trace:
        yield "trace", lambda: traces(options)
        return
    for name in options.workloads:
        yield name, lambda name=name: first_tokens(WORKLOADS[name](options.seed), options.tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trace", help="a trace, in place of the generated workloads")
    parser.add_argument("--after", help="a trace to play first")
    parser.add_argument("--block", type=int, default=16, help="tokens")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--tokens", type=int, default=25_000_000, help="of each workload")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sizes", nargs="+", type=int, help="of the cache, in tokens")
    parser.add_argument("--model", help="a Hugging Face config.json")
    parser.add_argument("--overlap", type=int, default=1, help="requests that run at once")
    parser.add_argument(
        "--tier",
        choices=["device", "host", "disk"],
        default="device",
        help="the tier that has that size; above a host or disk, the device has a quarter of it",
    )
    options = parser.parse_args()
    usual = [1_000_000, 3_000_000, 10_000_000] if options.trace else [60_000, 200_000, 600_000]
    print(f"{'workload':16}{'cache':>12}{'LRU':>9}{'adaptive':>10}{'ratio':>8}{'optimum':>9}")
    for name, requests in streams(options):
        for size in options.sizes or usual:
            lru, adaptive = (
                asyncio.run(reused_share(requests, size, eviction, options))
                for eviction in ("lru", "adaptive")
            )
            ratio = f"{adaptive / lru:.3f}" if lru else "-"
            best = optimum(requests, size, options)
            print(f"{name:16}{size:12,}{lru:9.2%}{adaptive:10.2%}{ratio:>8}{best:>9}", flush=True)


if __name__ == "__main__":
    main()
