"""What the release db6251e stored is read whole.

Run under that release, this file writes `released.zip` anew. It needs tests/support on its path.
"""

import asyncio
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import servers

import kvflow

ARCHIVE = Path(__file__).with_name("released.zip")
PROMPT = list(range(100, 165))
FULL = kvflow.Attention(kv_heads=1, head_dim=8, dtype="float16")
WINDOW = kvflow.Attention(kv_heads=1, head_dim=8, dtype="float16", window=24)
CASES = {
    "full": ([FULL, FULL], {}),
    "scoped": ([FULL], {"salt": "a", "adapter": "b", "media": [kvflow.Media(b"c", 10, 20)]}),
    "windowed": ([WINDOW, FULL, WINDOW], {}),
    "recurrent": ([kvflow.Recurrent(state_bytes=1000), FULL], {}),
    "in parts": ([kvflow.Attention(kv_heads=9, head_dim=128, dtype="float16")], {}),
}


def manager_of(case, **store):
    model = kvflow.ModelSpec(case, CASES[case][0], revision="first")
    return kvflow.KVCacheManager(kvflow.Config(model, device="cpu", device_size="4MiB", **store))


def live_bytes(manager, cache, case):
    """Views of all that decoding would read after 64 tokens."""
    for index, layer in enumerate(CASES[case][0]):
        table, pool = cache.page_table(index), np.from_dlpack(manager.pool(index))
        for block in range(2 if layer is WINDOW else 0, min(len(table), 4)):
            yield pool[table[block]].view(np.uint8), 16 * index + block + 1


async def write(case, **store):
    async with manager_of(case, **store) as manager:
        async with manager.request(PROMPT, **CASES[case][1]) as cache:
            await cache.reserve(64)
            for page, value in live_bytes(manager, cache, case):
                page[...] = pattern(page, value)
            await cache.commit(PROMPT[:64])


def pattern(page, value):
    return (np.arange(page.size) % 251 + value).astype(np.uint8).reshape(page.shape)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with zipfile.ZipFile(ARCHIVE) as archive, servers.server() as server:
        for name in archive.namelist():
            if name.startswith("disk/"):
                archive.extract(name, folder)
            else:
                server.call("SET", name.removeprefix("remote/"), archive.read(name))
        disk = {"disk_path": folder / "disk", "disk_size": "4MiB"}
        yield {"disk": disk, "remote": {"remote_url": server.url, "io_timeout": 10}}


@pytest.mark.parametrize("tier", ["disk", "remote"])
@pytest.mark.parametrize("case", CASES)
async def test_every_byte_is_reused(stores, tier, case):
    async with manager_of(case, **stores[tier]) as manager:
        async with manager.request(PROMPT, **CASES[case][1]) as cache:
            assert cache.reused_tokens == manager.stats().tiers[tier].reused_tokens == 64
            for page, value in live_bytes(manager, cache, case):
                assert np.array_equal(page, pattern(page, value))


if __name__ == "__main__":
    with servers.server() as server, tempfile.TemporaryDirectory() as folder:
        for case in CASES:
            asyncio.run(write(case, disk_path=folder, disk_size="4MiB", remote_url=server.url))
        with zipfile.ZipFile(ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in Path(folder).iterdir():
                archive.writestr(f"disk/{path.name}", path.read_bytes())
            for name in server.call("KEYS", "*"):
                archive.writestr(f"remote/{name.decode()}", server.call("GET", name))
