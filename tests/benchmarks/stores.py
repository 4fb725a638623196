"""What the stores cost, through a manager on the cpu device.

It needs a Valkey or Redis server.

rates   GB/s and CPU seconds per GB, storing and loading: the best of five rounds of 128 MiB
loop    The CPU time of the event loop's thread for one cold request, until every page is stored
trips   The round trips of a hit, from its best times with and without a proxy's delay each way
"""

import argparse
import asyncio
import collections
import contextlib
import json
import multiprocessing
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import kvflow
from kvflow._native.disk import checksum
from kvflow.testing import checked_manager

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
import servers

TOKENS = 8192
VOLUME = 128 << 20
DELAY = 0.001


def manager_of(page_bytes, pages, kind=kvflow.KVCacheManager, **settings):
    layer = kvflow.Attention(kv_heads=1, head_dim=page_bytes // 64, dtype="float16")
    model = kvflow.ModelSpec(f"m{time.time_ns()}", [layer])
    size, chunk = (pages + 2) * page_bytes, (pages + 1) * 16
    return kind(
        kvflow.Config(model, device="cpu", device_size=size, max_chunk_tokens=chunk, **settings)
    )


def pool_of(manager):
    pool = np.from_dlpack(manager.pool(0))
    return pool.reshape(len(pool), -1).view(np.uint8)


async def serve(manager, prompt):
    async with manager.request(prompt) as cache:
        await cache.reserve(len(prompt) - cache.reused_tokens)
        await cache.commit(prompt[cache.reused_tokens :])


async def until_stored(manager, tiers, size, pause=0.002):
    async with asyncio.timeout(60):
        while any(manager.stats().tiers[tier].bytes_written < size for tier in tiers):
            await asyncio.sleep(pause)


async def displace(manager, tokens):
    """Take every device page, and publish none."""
    async with manager.request(np.full(tokens, 2**30, np.int32)) as cache:
        await cache.reserve(tokens)


@contextlib.contextmanager
def timed(results):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    results.append((time.perf_counter() - wall, time.process_time() - cpu))


async def rates_of(tier, page_bytes, server, **settings):
    pages, stores, loads = VOLUME // page_bytes, [], []
    content = np.random.default_rng(0).integers(0, 256, (pages, page_bytes), np.uint8)
    async with manager_of(page_bytes, pages, checked_manager, **settings) as manager:
        pool = pool_of(manager)
        for number in range(5):
            prompt = np.full(pages * 16 + 1, number, np.int32)
            async with manager.request(prompt) as cache:
                await cache.reserve(pages * 16)
                pool[cache.page_table(0)[:pages]] = content
                with timed(stores):
                    await cache.commit(prompt[:-1])
                    await manager.settle()
                if manager.stats().tiers[tier].bytes_written < (number + 1) * VOLUME:
                    stores.pop()  # It gave up waiting, so that was no whole round.
                    await until_stored(manager, [tier], (number + 1) * VOLUME)
            await displace(manager, len(prompt))
            pool[1:] = 0
            with timed(loads):
                cache = await manager.acquire(prompt)
            async with cache:
                assert cache.reused_tokens == pages * 16
                assert np.array_equal(pool[cache.page_table(0)[:pages]], content)
    server.call("FLUSHALL")
    figures = {"adapter": f"kvflow {tier}", "page_bytes": page_bytes}
    for way, results in (("store", stores), ("load", loads)):
        wall, cpu = np.min(results, axis=0) / VOLUME * 1e9
        figures |= {f"{way}_gb_per_s": round(1 / wall, 2), f"{way}_cpu_s_per_gb": round(cpu, 3)}
    return figures


def rates_of_peer(command, server, folder):
    """It prints lines of RESULT and the same figures, for the adapters fs_native and resp."""
    with tempfile.TemporaryDirectory(dir=folder) as own:
        command = [*shlex.split(command), own, str(server.port)]
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    server.call("FLUSHALL")
    return [json.loads(line[7:]) for line in output.splitlines() if line.startswith("RESULT")]


async def rates(arguments, server, folder):
    runs = collections.defaultdict(list)
    for _ in range(arguments.runs):
        rows = rates_of_peer(arguments.peer, server, folder) if arguments.peer else []
        for size in (32 << 10, 512 << 10, 2 << 20):
            with tempfile.TemporaryDirectory(dir=folder) as disk:
                rows.append(await rates_of("disk", size, server, disk_path=disk, disk_size="1GiB"))
            rows.append(await rates_of("remote", size, server, remote_url=server.url))
        for row in rows:
            print(json.dumps(row), file=sys.stderr, flush=True)
            runs[row.pop("page_bytes"), row.pop("adapter")].append(list(row.values()))
    print("| Page, KiB | Store | Storing: GB/s | CPU s per GB | Loading: GB/s | CPU s per GB |")
    for (size, name), figures in sorted(runs.items()):
        cells = (f"{cell:.2f}" for cell in np.median(figures, axis=0))
        print(f"| {size >> 10} | {name} | {' | '.join(cells)} |")
    memory, results = np.random.default_rng(0).integers(0, 256, VOLUME, np.uint8), []
    for _ in range(5):
        with timed(results):
            checksum(b"", memory.ctypes.data, VOLUME)
    print(f"The checksum alone: {min(cpu for _, cpu in results) / VOLUME * 1e9:.3f} s per GB")


async def loop_cost(page_bytes, tiers, pause, **settings):
    """The mean, in ms, on a device that is full. The writes that a request causes end after it."""
    pages, requests = TOKENS // 16, 16
    host_size = 8 * pages * page_bytes
    async with manager_of(page_bytes, 4 * pages, host_size=host_size, **settings) as manager:
        for done in (requests, 2 * requests):  # The first round fills the device and the host.
            prompts = [[number] * TOKENS for number in range(done - requests, done)]
            start = time.thread_time()
            for prompt in prompts:
                await serve(manager, prompt)
                await asyncio.sleep(pause)
            await asyncio.sleep(0.1)
            await until_stored(manager, tiers, done * pages * page_bytes, 0.1)
        return (time.thread_time() - start) / requests * 1000


async def loop(arguments, server, folder):
    for size in arguments.page_bytes:
        for pace, pause in (("back to back", 0), ("one at a time", 0.02 + size * 2e-6)):
            runs = []
            for _ in range(arguments.runs):
                with tempfile.TemporaryDirectory(dir=folder) as disk:
                    stores = {"disk_path": disk, "disk_size": "1GiB", "remote_url": server.url}
                    alone = await loop_cost(size, [], pause)
                    both = await loop_cost(size, ["disk", "remote"], pause, **stores)
                runs.append((alone, both, both / alone))
                server.call("FLUSHALL")
            alone, both, ratio = np.median(runs, axis=0)
            print(
                f"{size:,}-byte pages, {pace}: {alone:.2f} ms with the host alone, "
                f"{both:.2f} with the stores too, {ratio:.2f} times as much"
            )


def run_proxy(listener, port, delay):
    forwarding = []

    async def pipe(reader, writer):
        loop = asyncio.get_running_loop()
        while data := await reader.read(1 << 22):
            loop.call_later(delay.value, writer.write, data)

    async def forward(reader, writer):
        forwarding.append(asyncio.current_task())  # The loop alone would not keep it alive.
        theirs = await asyncio.open_connection(servers.HOST, port, limit=1 << 22)
        theirs[1].transport.max_size = writer.transport.max_size = 1 << 22
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.gather(pipe(reader, theirs[1]), pipe(theirs[0], writer))

    async def main():
        await (await asyncio.start_server(forward, sock=listener)).serve_forever()

    asyncio.run(main())


async def trips(arguments, server, folder):
    listener = socket.create_server((servers.HOST, 0))
    processes = multiprocessing.get_context("spawn")
    delay = processes.Value("d", 0.0)
    proxy = processes.Process(target=run_proxy, args=(listener, server.port, delay), daemon=True)
    proxy.start()
    url, prompt = (
        f"valkey://{servers.HOST}:{listener.getsockname()[1]}",
        np.ones(TOKENS + 1, np.int32),
    )
    for size in arguments.page_bytes:
        seconds = {0.0: [], DELAY: [], 20 * DELAY: []}
        async with manager_of(size, TOKENS // 16, remote_url=url, io_timeout=10) as manager:
            await serve(manager, prompt)
            await until_stored(manager, ["remote"], TOKENS // 16 * size)
            for delay.value in [0.0, DELAY] * 40 + [20 * DELAY] * 5:
                await displace(manager, len(prompt))
                await asyncio.sleep(0.01 + 10 * delay.value)
                start = time.perf_counter()
                async with manager.request(prompt) as cache:
                    seconds[delay.value].append(time.perf_counter() - start)
                    assert cache.reused_tokens == TOKENS
        direct = min(seconds.pop(0.0))
        for added, times in seconds.items():
            extra = (min(times) - direct) / (2 * added)
            print(f"{size:,}-byte pages, {added * 1000:.0f} ms each way: {extra:.1f} round trips")
    proxy.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=["rates", "loop", "trips"])
    parser.add_argument("--page-bytes", type=int, nargs="+", default=[4096, 32768])
    parser.add_argument("--runs", type=int, default=5, help="of which the median is given")
    parser.add_argument(
        "--peer", help="a command to run first, given a folder and the server's port"
    )
    arguments = parser.parse_args()
    with servers.server() as server, tempfile.TemporaryDirectory() as folder:
        asyncio.run(globals()[arguments.measure](arguments, server, Path(folder)))
