"""A prefill process hands requests to a decode process, which checks every byte that it gets.

    python examples/disaggregated.py                    # starts and stops a server on loopback
    python examples/disaggregated.py --remote-url valkey://host:6379
    python examples/disaggregated.py --own-transport    # no server: the pages go through a pipe

Only what decoding needs travels: the full layer's blocks, the window and the recurrent state.
"""

import argparse
import asyncio
import contextlib
import ctypes
import multiprocessing
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from multiprocessing.connection import Connection

import kvflow
from kvflow.testing import FakeEngine

LAYERS = [
    kvflow.Attention(kv_heads=2, head_dim=64, dtype="float16"),
    kvflow.Attention(kv_heads=2, head_dim=64, dtype="float16", window=64, sinks=4),
    kvflow.Recurrent(state_bytes=16384),
]
PROMPTS = [list(range(length, 2 * length)) for length in (7, 256, 1001)]
NEW_TOKENS = 20

Worker = Callable[[kvflow.KVCacheManager, Connection], Awaitable[None]]


async def prefill(manager: kvflow.KVCacheManager, decoder: Connection) -> None:
    engine = FakeEngine(manager)
    for prompt in PROMPTS:
        async with manager.request(prompt) as cache:
            await engine.feed(cache, prompt)
            if manager.config.remote_url:
                ticket = await cache.hand_off()
                await asyncio.to_thread(decoder.send, (prompt, ticket))
            else:
                await asyncio.to_thread(decoder.send, (prompt, True))
                # The addresses are the device's, and the cache is held until they have been read.
                # On a GPU, give them to NIXL or NCCL once the forward pass has ended.
                for address, size in cache.byte_ranges().tolist():
                    await asyncio.to_thread(decoder.send_bytes, memory_at(address, size))
    decoder.send(None)
    await asyncio.to_thread(decoder.recv)  # Clearing any sooner would remove unclaimed pages.


async def decode(manager: kvflow.KVCacheManager, prefiller: Connection) -> None:
    engine = FakeEngine(manager)
    while message := await asyncio.to_thread(prefiller.recv):
        prompt, ticket = message
        # The arrival waits for admission like any other. With a ticket, its pages are then loaded.
        async with manager.request(prompt, max_new_tokens=NEW_TOKENS, prefilled=ticket) as cache:
            ranges = cache.byte_ranges().tolist()
            if ticket is True:
                for address, size in ranges:
                    await asyncio.to_thread(prefiller.recv_bytes_into, memory_at(address, size))
            arrived = cache.committed_tokens
            await engine.feed(cache, [*prompt, *range(NEW_TOKENS)])  # Raises on a wrong byte.
            print(
                f"{arrived} tokens arrived in {len(ranges)} pages; "
                f"decoded {cache.committed_tokens - arrived} more"
            )
    print(f"{engine.bytes_checked:,} bytes checked")
    prefiller.send("done")


def memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def run_worker(worker: Worker, model_name: str, remote_url: str | None, peer: Connection) -> None:
    async def serve() -> None:
        model = kvflow.ModelSpec(model_name, LAYERS)
        config = kvflow.Config(model, device="cpu", device_size="16MiB", remote_url=remote_url)
        async with kvflow.KVCacheManager(config) as manager:
            await worker(manager, peer)
            await manager.clear()  # Leaves no page of this model on the server.

    try:
        asyncio.run(serve())
    except kvflow.KVFlowError as error:
        sys.exit(f"{worker.__name__}: {error}")
    except (EOFError, ConnectionError, KeyboardInterrupt):
        sys.exit(f"{worker.__name__}: stopped early")


@contextlib.contextmanager
def local_server() -> Iterator[str]:
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    if program is None:
        sys.exit("install valkey-server or redis-server, or give --remote-url or --own-transport")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server,
    ):
        try:
            deadline = time.monotonic() + 30
            while not listening(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{program} did not start; give --remote-url or --own-transport")
                time.sleep(0.02)
            yield f"valkey://127.0.0.1:{port}"
        finally:
            server.terminate()


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def run_both(remote_url: str | None) -> int:
    model_name = f"example-{secrets.token_hex(8)}"  # Both need the same, as it is in every key.
    context = multiprocessing.get_context("spawn")
    processes = []
    for worker, end in zip((prefill, decode), context.Pipe(), strict=True):
        with end:  # Closed here, so that a worker notices if the other one dies.
            process = context.Process(target=run_worker, args=(worker, model_name, remote_url, end))
            process.start()
        processes.append(process)
    for process in processes:
        process.join()
    return int(any(process.exitcode for process in processes))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    route = parser.add_mutually_exclusive_group()
    route.add_argument("--remote-url", help="a Valkey or Redis server (default: start one)")
    route.add_argument("--own-transport", action="store_true", help="send pages through a pipe")
    args = parser.parse_args()
    if args.own_transport or args.remote_url is not None:
        return run_both(args.remote_url)
    with local_server() as url:
        return run_both(url)


if __name__ == "__main__":
    sys.exit(main())
