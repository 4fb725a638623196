"""How long a manager takes to open a disk store of many pages. A million take 4 GB of disk."""

import argparse
import asyncio
import tempfile
import time

import numpy as np
from first_token import drop_from_page_cache

import kvflow

PAGE_BYTES, PAGES_PER_PROMPT, BLOCK = 4096, 500, 16


async def measure(folder, prompts):
    layer = kvflow.Attention(kv_heads=1, head_dim=64, dtype="float16")
    config = kvflow.Config(
        kvflow.ModelSpec("many pages", [layer]),
        device="cpu",
        device_size="8MiB",
        disk_path=folder,
        disk_size=2 * prompts * PAGES_PER_PROMPT * PAGE_BYTES,
    )
    async with kvflow.KVCacheManager(config) as manager:
        for number in range(prompts):
            prompt = np.full(PAGES_PER_PROMPT * BLOCK, number)
            async with manager.request(prompt) as cache:
                await cache.reserve(len(prompt))
                await cache.commit(prompt)
            # A disk that falls behind is skipped, so it sets the pace.
            written = (number - 1) * PAGES_PER_PROMPT * PAGE_BYTES
            async with asyncio.timeout(60):
                while manager.stats().tiers["disk"].bytes_written < written:
                    await asyncio.sleep(0.001)
    for _ in range(3):
        drop_from_page_cache(folder)
        began = time.perf_counter()
        async with kvflow.KVCacheManager(config) as manager:
            seconds = time.perf_counter() - began
            pages = manager.stats().tiers["disk"].used_bytes // PAGE_BYTES
        print(f"{pages:,} pages, opened in {seconds:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=1_000_000)
    parser.add_argument("--folder", default=".", help="where to put the store; not a tmpfs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="kvflow-store-", dir=options.folder) as folder:
        asyncio.run(measure(folder, -(-options.pages // PAGES_PER_PROMPT)))


if __name__ == "__main__":
    main()
