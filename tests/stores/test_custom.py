import asyncio
import concurrent.futures
import contextlib
import gc
import pickle
import random
import threading
import time

import pytest
import servers

import kvflow
from kvflow.stores.disk import DiskStore
from kvflow.testing import FakeEngine, check_store

MODEL = kvflow.ModelSpec("m", [kvflow.Attention(kv_heads=1, head_dim=8, dtype="float16")])
PROMPT = list(range(161))


class DictStore(kvflow.Store):
    def __init__(self, values=None):
        self.values = {} if values is None else values

    def contains(self, batch):
        return [name in self.values for name in batch]

    def read(self, batch):
        batch.fill(map(self.values.get, batch))

    def write(self, batch):
        self.values.update(zip(batch, batch.values(), strict=True))

    def delete(self, batch):
        for name in batch:
            self.values.pop(name, None)

    def scan(self, prefix):
        return [
            (name, len(it)) for name, it in self.values.copy().items() if name.startswith(prefix)
        ]


def manager_of(*stores, **settings):
    config = kvflow.Config(MODEL, device="cpu", device_size="1MiB", stores=stores, **settings)
    return kvflow.KVCacheManager(config)


async def reused(*stores, **settings):
    """The engine checks every byte that it reuses."""
    async with manager_of(*stores, **settings) as manager:
        await FakeEngine(manager).serve(PROMPT)
        return manager.stats().tiers[stores[-1].name].reused_tokens


async def test_a_dict_and_the_disk_conform(tmp_path):
    values = {}
    await check_store(lambda: DictStore(values))
    await check_store(lambda: DiskStore(tmp_path, 64 << 20))
    assert all(name.startswith("generations/") for name in values)


async def test_valkey_conforms():
    with servers.server() as server:
        await check_store(server.url)
        assert server.call("KEYS", "kvflow:1:*") == []


@pytest.mark.parametrize(
    ("method", "fault", "rule"),
    [
        ("delete", lambda self, batch: None, "deleted twice"),
        ("contains", lambda self, batch: [True] * len(batch), "any size"),
        ("clear", lambda self, namespace: self.values.clear(), "outlives a clear"),
        ("claim", lambda self, batch: True, "one claim"),
    ],
)
async def test_the_suite_names_the_rule_that_is_broken(method, fault, rule):
    values = {}
    with pytest.raises(AssertionError, match=rule):
        await check_store(lambda: type("Faulty", (DictStore,), {method: fault})(values))


async def test_it_serves_prefixes_hand_offs_and_clears():
    store = DictStore()
    assert [await reused(store), await reused(store)] == [0, 160]
    async with manager_of(store) as first, manager_of(store) as second:
        cache = await first.acquire(PROMPT)
        await cache.reserve(1)
        await cache.commit(PROMPT[160:])
        ticket = await cache.hand_off()
        await (await second.acquire(PROMPT, prefilled=ticket)).release_resources()
        await cache.release_resources()
        before = dict(store.values)
        await first.clear()
        assert len(store.values) == 1
        store.values.update(before)
        assert await second.probe(PROMPT) == 0


@pytest.mark.parametrize(
    "spoil",
    [
        lambda values: values[::-1],
        lambda values: [value and value[1:] for value in values],
        lambda values: [value and b"x" + value[1:] for value in values],
        lambda values: ["text"] * len(values),
        lambda values: values[1:],
        lambda values: next(iter(())),
    ],
)
async def test_a_careless_store_causes_only_misses(spoil):
    class Careless(DictStore):
        def read(self, batch):
            batch.memory[:] = random.randrange(256)
            batch.fill(spoil([self.values.get(name) for name in batch]))

    store = Careless()
    assert [await reused(store), await reused(store)] == [0, 0]


async def test_a_damaged_value_is_written_again():
    store = DictStore()
    await reused(store)
    store.values[next(iter(store.values))] = b"short"
    assert [await reused(store), await reused(store)] == [0, 160]


async def test_a_store_that_hangs_holds_up_neither_requests_nor_closing():
    go = threading.Event()

    class Hung(DictStore):
        contains = read = write = close = lambda *_: go.wait()

    try:
        async with asyncio.timeout(20):
            assert await reused(Hung(), io_timeout=0.05, close_timeout=0.2) == 0
    finally:
        go.set()


async def test_it_is_opened_for_its_first_manager_and_closed_after_its_last():
    calls, store = [], DictStore()
    store.open, store.close = lambda: calls.append("open"), lambda: calls.append("close")
    async with manager_of(store), manager_of(store):
        assert calls == ["open"]
    assert calls == ["open", "close"]
    store.open = lambda: 1 / 0
    with pytest.raises(kvflow.StoreError, match="cannot be opened: ZeroDivisionError"):
        await reused(store)


@pytest.mark.parametrize("stores", [DictStore(), [DictStore], [{}], [DictStore(), DictStore()]])
def test_what_is_no_list_of_distinct_stores_is_refused(stores):
    with pytest.raises(kvflow.ConfigError, match="store"):
        kvflow.Config(MODEL, stores=stores)


ODD_ERRORS = [
    asyncio.CancelledError(),
    concurrent.futures.CancelledError(),
    SystemExit(),
    KeyboardInterrupt(),
    GeneratorExit(),
    StopIteration(),
    TimeoutError(),
    ExceptionGroup("some", [ValueError()]),
    BaseExceptionGroup("some", [asyncio.CancelledError()]),
]


@pytest.mark.parametrize("method", ["open", "clear", "close", "contains", "read", "write", "agree"])
@pytest.mark.parametrize("error", ODD_ERRORS, ids=repr)
async def test_nothing_that_it_raises_is_more_than_a_store_error(method, error):
    def fail(*_):
        calls.append(method)
        raise error

    store, calls = DictStore(), []
    setattr(store, method, fail)
    with contextlib.suppress(kvflow.StoreError):
        async with asyncio.timeout(20), manager_of(store) as manager:
            await FakeEngine(manager).serve(PROMPT)
            await manager.clear()
    assert calls


def test_a_record_that_cannot_be_read_is_not_taken_for_none():
    store, namespace = DictStore(), "ab" * 16
    assert [store.agree(namespace, 0), store.agree(namespace, 7)] == [0, 7]
    store.values = dict.fromkeys(store.values, b"damaged")
    for generation in (0, 3):
        with pytest.raises(OSError, match="cannot be read"):
            store.agree(namespace, generation)
    now = time.time_ns() // 1000
    assert store.agree(namespace, now) == now


@pytest.mark.parametrize("agree", [lambda *_: 0, lambda self, namespace, told: told + 1])
async def test_a_careless_generation_neither_hides_a_clear_nor_stalls_a_request(agree):
    store = type("Careless", (DictStore,), {"agree": agree})()
    async with asyncio.timeout(20), manager_of(store) as manager:
        await FakeEngine(manager).serve(PROMPT)
        assert await manager.probe(PROMPT) == 160
        with pytest.raises(kvflow.StoreError, match="do not know of this clear"):
            await manager.clear()


async def test_a_scan_that_ignores_its_prefix_costs_nothing_else():
    store = type("Careless", (DictStore,), {"scan": lambda self, _: DictStore.scan(self, "")})()
    store.values[other := f"{'0' * 32}/{'0' * 64}"] = b"another model's"
    await reused(store)
    async with manager_of(store) as manager:
        await manager.clear()
    assert {name.partition("/")[0] for name in store.values} == {other[:32], "generations"}


async def _async_write(self, batch):
    pass


@pytest.mark.parametrize("fault", [{"write": _async_write}, {"threads": 0}, {"name": "host"}])
async def test_the_suite_refuses_at_once_what_a_manager_would(fault):
    kind = type("Unusable", (DictStore,), fault)
    with pytest.raises(kvflow.ConfigError, match=next(iter(fault))):
        manager_of(kind())
    with pytest.raises(kvflow.ConfigError, match=next(iter(fault))):
        await check_store(kind)
    with pytest.raises(kvflow.ConfigError, match="give it a function"):
        await check_store(kind())


async def test_a_store_that_has_been_used_can_be_sent_to_another_process():
    await reused(store := DictStore())
    assert await reused(pickle.loads(pickle.dumps(store))) == 160


async def test_a_read_that_outlasts_the_suite_still_has_its_memory():
    reading, given_up, readers = threading.Event(), threading.Event(), []

    class Slow(DictStore):
        def read(self, batch):
            if self.values:
                readers.append(threading.current_thread())
                reading.set()
                given_up.wait()
            super().read(batch)

    checking = asyncio.create_task(check_store(Slow))
    await asyncio.to_thread(reading.wait)
    checking.cancel()
    await asyncio.wait([checking])
    del checking
    gc.collect()
    given_up.set()
    await asyncio.to_thread(readers[0].join, 20)  # Without that memory, the process ends here.
    assert not readers[0].is_alive()
