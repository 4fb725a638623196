"""A kernel that reads every named page whole meets only zeros and what its own group wrote."""

import asyncio
import contextlib
import random

import numpy as np
import pytest
from rigs import FULL, config_of, prompt, rig, state_of_one_page, stays_pending, windowed

import kvflow
from kvflow.testing import (
    ControlledDevice,
    ControlledStore,
    FakeEngine,
    WrongBytesError,
    checked_manager,
    run_in_virtual_time,
)

BLOCK, NAN = 4, 0xFF
MODELS = {
    "one group": [FULL],
    "a window": [windowed(9)],
    "equal pages": [FULL, windowed(9), state_of_one_page(BLOCK)],
    "unequal pages": [FULL, windowed(13, 2), windowed(13, 2), kvflow.Recurrent(368)],
}


class Marker:
    """Each layer writes a byte of its own, and padding rows write NaN by plain indexing."""

    def __init__(self, manager):
        self.manager, self.layers = manager, manager.config.model.layers

    def pool(self, layer):
        return np.asarray(self.manager.pool(layer)).view(np.uint8)

    def check(self, layer, pages):
        assert set(np.unique(self.pool(layer)[pages])) <= {0, layer + 1}

    def forward(self, batch, form, on_device):
        for layer, spec in enumerate(self.layers):
            tables = batch.tables(layer, form, on_device=on_device)
            read = np.from_dlpack if on_device else np.asarray
            slots, real = read(tables.write_slots), read(tables.query_starts)[len(batch)]
            if form == "padded":
                blocks = -(-read(tables.lengths)[: len(batch)] // BLOCK)
                named = [row[:n] for row, n in zip(read(tables.page_table), blocks, strict=False)]
            else:
                named = [read(tables.indices)[: read(tables.indptr)[len(batch)]]]
            named = np.concatenate(named + [one.page_table(layer) for one in batch.caches])
            self.check(layer, named)
            for part, value in ((slots[:real], layer + 1), (slots[real:], NAN)):
                if isinstance(spec, kvflow.Recurrent):
                    self.pool(layer)[part] = value
                else:
                    self.pool(layer)[part // BLOCK, :, part % BLOCK] = value
            self.check(layer, named)


@pytest.mark.parametrize("pages", [90, 400])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("model", MODELS)
async def test_no_named_page_holds_foreign_bytes(model, seed, pages):
    rng, device, store = random.Random(seed), ControlledDevice(), ControlledStore()
    config = config_of(
        *MODELS[model], block=BLOCK, pages=pages, host_pages=40, device=device, max_chunk_tokens=8
    )
    async with checked_manager(config, stores=[store] * (seed > 0)) as manager:
        marker, rows = Marker(manager), {}
        batch = manager.batch(max_rows=3, max_tokens=32, max_length=80)
        for _ in range(150):
            if rng.random() < 0.1:
                device.fail_next(rng.choice(["device_to_device", "host_to_device"]))
                store.fail_next("read", after=rng.randrange(3))
            if rng.random() < 0.03 and not rows:
                await manager.resize("device", config.device_size // 2)
                await manager.resize("device", config.device_size)
            if len(rows) < 2 and (not rows or rng.random() < 0.3):
                tokens = prompt(rng.randrange(pages // 8), rng.randint(1, 40))
                rows[await manager.acquire(tokens)] = tokens
            batch.set_rows(rows)
            steps = [
                tokens[cache.committed_tokens :][: rng.choice([3, 8, 8])]
                for cache, tokens in rows.items()
            ]
            counts = [len(step) for step in steps]
            await batch.reserve(counts)
            marker.forward(batch, rng.choice(["padded", "indptr"]), rng.random() < 0.7)
            await batch.commit([token for step in steps for token in step], counts)
            manager.audit()
            for cache in [cache for cache in rows if cache.state == "decode"]:
                await cache.release_resources()
                del rows[cache]
        for cache in rows:
            await cache.release_resources()


async def test_a_long_window_row_never_names_the_page_that_padding_writes():
    async with rig(windowed(30), block=BLOCK, pages=100) as (manager, _):
        async with manager.request([1], max_new_tokens=300) as cache:
            marker, batch = Marker(manager), manager.batch([cache], max_rows=2, max_length=400)
            for _ in range(300):
                await batch.reserve(1)
                marker.forward(batch, "padded", on_device=True)
                row = np.from_dlpack(batch.tables(0, on_device=True).page_table)[0]
                table = cache.page_table(0)
                assert row[: len(table)].tolist() == table.tolist()
                assert table.all()
                await batch.commit([1])


async def test_a_load_that_is_abandoned_leaves_nothing_behind():
    store, tokens = ControlledStore(), prompt(1, 64)
    config = config_of(pages=4, device=ControlledDevice())
    async with checked_manager(config, stores=[store]) as manager:
        engine = FakeEngine(manager)
        for number in (1, 2):
            await engine.serve(prompt(number, 64))
            await manager.settle()
        store.hold("read")
        loading = asyncio.create_task(manager.acquire(tokens))
        assert await stays_pending(loading)
        loading.cancel()
        store.pending[0].fail()
        store.release()
        with contextlib.suppress(asyncio.CancelledError):
            await loading
        for number in range(3, 7):
            await engine.serve(prompt(number, 1))


async def churn(engine, requests=60):
    for number in range(requests):
        await engine.serve(prompt(number, 3 + number * 7 % 90), chunk=8)


async def test_one_group_is_never_zeroed():
    device, started = ControlledDevice(), []
    device.on_start = lambda operation: (started.append(operation.kind), operation.complete())
    async with rig(block=BLOCK, pages=200, device=device) as (_, engine):
        await churn(engine)
    assert set(started) == {"fence"}


@pytest.mark.parametrize("windows", [1, 3])
async def test_a_decode_step_finds_its_pages_zeroed_ahead(windows):
    device, layers = ControlledDevice(), [FULL, *[windowed(9)] * windows]
    async with rig(*layers, block=BLOCK, pages=1000, device=device) as (manager, engine):
        await churn(engine)
        async with manager.request([7], max_new_tokens=200) as cache:
            for _ in range(200):
                await manager.settle()
                device.hold("device_to_device")
                async with asyncio.timeout(5):
                    await cache.reserve(1)
                device.release()
                engine.forward(cache, [7] * (cache.committed_tokens + 1))
                await cache.commit([7])
        assert manager.stats().tiers["device"].evictions > 0


@pytest.mark.parametrize("model", ["equal pages", "unequal pages"])
async def test_slabs_are_zeroed_on_every_device(device_name, model):
    options = {"block": BLOCK, "pages": 300, "max_chunk_tokens": 8, "device": device_name}
    async with rig(*MODELS[model], **options) as (_, engine):
        await churn(engine, 30)


async def test_a_device_that_can_never_zero_ends_the_manager():
    device = ControlledDevice()
    config = config_of(FULL, windowed(9), block=BLOCK, pages=50, device=device)
    async with kvflow.KVCacheManager(config) as manager:
        device.fail_next("device_to_device", times=10**9)
        with pytest.raises(kvflow.DeviceError):
            await churn(FakeEngine(manager))


@pytest.mark.parametrize("place", ["past the end", "null page", "state"])
async def test_the_fake_engine_finds_a_masked_nan(place):
    async with rig(windowed(9), state_of_one_page(BLOCK), block=BLOCK) as (manager, engine):
        tokens, marker = prompt(1, 30), Marker(manager)
        async with manager.request(tokens) as cache:
            if place == "state":
                tokens = []
                marker.pool(1)[cache.page_table(1)[0], :4] = NAN
            else:
                await engine.feed(cache, tokens)
                page = cache.page_table(0)[-1 if place == "past the end" else 0]
                marker.pool(0)[page, 0, 3, 0, :2] = NAN
            with pytest.raises(WrongBytesError, match="NaN"):
                engine.check(cache, tokens)


@pytest.mark.parametrize(
    ("widths", "slabs", "lengths"),
    [((4, 2, 4), 9, (1, 2, 3, 3, 1, 1)), ((1, 2, 2), 11, (2, 2, 2, 2, 3))],
)
def test_reserves_that_wait_for_zeros_do_not_undo_each_other(widths, slabs, lengths):
    layers = [
        kvflow.Attention(1, width, dtype="uint8", window=window)
        for width, window in zip(widths, (None, 2, 3), strict=True)
    ]
    size = slabs * 2 * max(widths)

    async def main():
        async with rig(*layers, block=1, device_size=size, device=ControlledDevice()) as (
            _,
            engine,
        ):
            await asyncio.gather(*(engine.serve([n] * length) for n, length in enumerate(lengths)))

    run_in_virtual_time(main())
