"""The back end over real stores, with pools that stand in for SGLang's. It needs no SGLang."""

import contextlib
import hashlib
import itertools
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from servers import server, wait_until

import kvflow
from kvflow.cli.main import main
from kvflow.integrations.deployment import Rank
from kvflow.integrations.sglang import hits
from kvflow.integrations.sglang.backend import KV, Backend

PAGE, PAGES = 4, 32
seeds = itertools.count()


class Pool:
    """Random bytes, with a page in one piece for each width."""

    def __init__(self, widths=(24, 24, 0, 7), layout="layer_first", pages=PAGES):
        random = np.random.default_rng(next(seeds))
        self.layout, self.logical_size = layout, PAGE * pages
        self.buffers = [random.integers(0, 256, (pages, PAGE * n), np.uint8) for n in widths]

    def get_page_buffer_meta(self, indices):
        pieces = [one[first // PAGE] for first in indices[::PAGE] for one in self.buffers]
        return [one.ctypes.data for one in pieces], [one.nbytes for one in pieces]

    def pages(self):
        return np.concatenate(self.buffers, axis=1)


class Tensor(np.ndarray):
    def contiguous(self):
        return self

    def data_ptr(self):
        return self.ctypes.data


class PoolWithoutAddresses(Pool):
    def get_page_buffer_meta(self, indices):
        raise NotImplementedError

    def get_data_page(self, index, flat):
        return self.pages()[index // PAGE].view(Tensor)

    def get_dummy_flat_data_page(self):
        return np.zeros_like(self.get_data_page(0, True))

    def set_from_flat_data_page(self, index, page):
        ends = np.cumsum([one.shape[1] for one in self.buffers])
        for buffer, piece in zip(self.buffers, np.split(page, ends[:-1]), strict=True):
            buffer[index // PAGE] = piece


def hashes(count, prompt="a"):
    return [hashlib.sha256(f"{prompt}{n}".encode()).hexdigest() for n in range(count)]


def slots(pages):
    return (np.array(list(pages))[:, None] * PAGE + np.arange(PAGE)).ravel()


def transfer(name, policy, keys=0, block_pages=0):
    return SimpleNamespace(name=name, hit_policy=policy, keys=[""] * keys, block_pages=block_pages)


@contextlib.contextmanager
def backend(settings, pool=None, *, model="model", shard=0, rank=None, weights=str, **options):
    made = Backend({"io_timeout": 20} | settings, rank or Rank(), model, weights, **options)
    try:
        made.add_pool(KV, pool or Pool(), shard, slots([0]))
        yield made
    finally:
        made.close()


def write(one, count=8, prompt="a", pool=KV):
    return one.write(pool, hashes(count, prompt), slots(range(count)))


@pytest.fixture
def disk(tmp_path):
    return {"disk_path": str(tmp_path / "disk"), "disk_size": "8MiB"}


@pytest.fixture
def folder(tmp_path):
    pytest.importorskip("obstore")
    return {"remote_url": (tmp_path / "shared").as_uri() + "?size=8MiB"}


@pytest.fixture
def valkey():
    with server() as running:
        yield {"remote_url": running.url}


@pytest.mark.parametrize("store", ["disk", "folder", "valkey"])
@pytest.mark.parametrize(
    "make", [Pool, lambda: Pool([1024]), lambda: Pool([333]), PoolWithoutAddresses]
)
def test_pages_come_back_in_other_slots_after_a_restart(request, store, make):
    settings, source, target = request.getfixturevalue(store), make(), make()
    sources, targets, expected = [3, 0, 31, 7], [9, 31, 2, 0], target.pages()
    with backend(settings, source) as first:
        assert first.look_up(hashes(4)).pages == 0
        assert first.write(KV, hashes(4), slots(sources)) == [True] * 4
    with backend(settings, target) as second:
        wait_until(lambda: second.look_up(hashes(6)).pages == 4, "the folder's index")
        assert second.read(KV, hashes(4), slots(targets)) == [True] * 4
        assert second.read(KV, hashes(1, "other"), slots([5])) == [False]
    expected[targets] = source.pages()[sources]
    assert (target.pages() == expected).all()


@pytest.mark.parametrize(
    "other",
    [
        {"model": "another"},
        {"shard": 1},
        {"weights": lambda: "step 2"},
        {"pool": Pool(layout="page_first")},
        {"pool": Pool((24, 7, 0, 24))},
    ],
)
def test_nothing_is_found_by_another_model_rank_or_layout(disk, other):
    with backend(disk) as first:
        write(first)
    with backend(disk, **other) as second:
        assert second.look_up(hashes(8)).pages == 0
        assert second.read(KV, hashes(8), slots(range(8))) == [False] * 8
    with backend(disk) as third:
        assert third.look_up(hashes(8)).pages == 8


def test_new_weights_in_a_running_engine_find_nothing(disk):
    versions = ["1"]
    with backend(disk, weights=lambda: versions[-1]) as one:
        write(one)
        versions.append("2")
        assert one.look_up(hashes(8)).pages == 0


@pytest.mark.parametrize("make", [Pool, lambda: Pool([1024]), PoolWithoutAddresses])
def test_a_damaged_page_is_a_miss_and_is_written_again(disk, tmp_path, make):
    source, target = make(), make()
    with backend(disk, source) as first:
        write(first)
    [file] = tmp_path.rglob("kvflow.pages")
    content = bytearray(file.read_bytes())
    content[content.index(source.pages()[5].tobytes()) + 100] ^= 1
    file.write_bytes(content)
    with backend(disk, target) as second:
        assert second.read(KV, hashes(8), slots(range(8))) == [n != 5 for n in range(8)]
        assert (target.pages()[:5] == source.pages()[:5]).all()
        assert (second.look_up(hashes(8)).pages, second.stats()["disk"].errors) == (5, 1)
        write(second)
        assert second.look_up(hashes(8)).pages == 8


def test_a_clear_reaches_the_disk_of_another_engine_and_outlives_a_restart(disk, valkey):
    with backend(disk | valkey) as one, backend(valkey) as other:
        write(one)
        assert other.look_up(hashes(8)).pages == 8
        other.clear()
        # SGLang may read without asking first.
        assert one.read(KV, hashes(8), slots(range(8))) == [False] * 8
        assert one.look_up(hashes(8)).pages == 0
        other.clear()
        assert write(one, prompt="new") == [True] * 8
        assert other.look_up(hashes(8, "new")).pages == 8
    with backend(disk) as alone:
        assert (alone.look_up(hashes(8)).pages, alone.look_up(hashes(8, "new")).pages) == (0, 8)


def test_the_cache_command_clears_a_running_engine(disk, valkey):
    with backend(disk | valkey) as one:
        write(one)
        assert main(["cache", "clear", valkey["remote_url"]]) == 0
        assert one.look_up(hashes(8)).pages == 0


def test_a_server_that_is_down_gives_misses_and_learns_of_a_clear_later():
    with server() as running, backend({"remote_url": running.url, "io_timeout": 0.3}) as one:
        write(one)
        running.kill()
        assert one.look_up(hashes(8)).pages == 0
        assert one.read(KV, hashes(8), slots(range(8))) == [False] * 8
        assert write(one, prompt="b") == [False] * 8
        with pytest.raises(kvflow.StoreError):
            one.clear()
        running.start()
        wait_until(lambda: running.call("KEYS", "kvflow:generation:*"), "the clear's record")
        wait_until(lambda: all(write(one, prompt="b")), "writes")


class HangingStore(kvflow.Store):
    name, shared = "hanging", False

    def __init__(self):
        self.values, self.answering, self.answered = {}, threading.Event(), threading.Event()
        self.answering.set()

    def contains(self, batch):
        return [name in self.values for name in batch]

    def read(self, batch):
        self.answering.wait()
        batch.fill(map(self.values.get, batch))
        self.answered.set()

    def write(self, batch):
        self.values.update(zip(batch, batch.values(), strict=True))

    def delete(self, batch):
        for name in batch:
            self.values.pop(name, None)


def test_a_read_that_was_given_up_never_reaches_the_pool():
    store, pool = HangingStore(), Pool([1024])
    with backend({"stores": [store]}, pool) as one:
        write(one)
    with backend({"stores": [store], "io_timeout": 1}, pool) as one:
        before = pool.pages()
        store.answering.clear()
        store.answered.clear()
        assert one.read(KV, hashes(1), slots([20])) == [False]
        store.answering.set()
        assert store.answered.wait(60)
    assert (pool.pages() == before).all()


def test_a_hit_ends_where_every_pool_can_go_on(disk):
    keys = hashes(12)
    held = {"swa": [2, 3, 4, 6, 7, 10, 11], "mamba": [3, 5, 7, 11], "indexer": range(9)}
    asked = [transfer("swa", "trailing_pages", 2), transfer("mamba", "trailing_pages", 1)]
    with backend(disk) as one:
        write(one, 11)
        for name, pages in held.items():
            one.add_pool(name, Pool(), 0, slots([0]))
            one.write(name, [keys[n] for n in pages], slots(pages))
        hit = one.look_up(keys, [*asked, transfer("indexer", "all_pages")])
        assert (hit.pages, hit.resumable) == (8, [4, 8])
        assert hit.by_pool == {KV: 11, "swa": 8, "mamba": 8, "indexer": 9}
        assert one.look_up(keys[4:], asked, prefix=keys[:4]).resumable == [4]
        assert one.look_up([], asked).pages == 0


@pytest.mark.parametrize("size", [1, 2, 3, 9])
def test_each_policy_agrees_with_its_definition(size):
    rules = {
        "all_pages": lambda found, n: all(found[:n]),
        "trailing_pages": lambda found, n: all(found[max(n - size, 0) : n]),
        "block_groups": lambda found, n: n % size == 0 and all(found[size - 1 : n : size]),
    }
    for policy, found in itertools.product(rules, itertools.product([False, True], repeat=7)):
        answer = hits.resumable(np.array(found), transfer("pool", policy, size, size))
        assert answer.tolist() == [rules[policy](found, n) for n in range(1, 8)]


def test_a_pool_that_holds_no_bytes_leaves_the_hit_to_the_others(disk):
    with backend(disk, Pool([0])) as one:
        one.add_pool("compressed", Pool(), 0, slots([0]))
        assert write(one) == [True] * 8
        write(one, 3, pool="compressed")
        assert one.look_up(hashes(8), [transfer("compressed", "all_pages")]).pages == 3
        assert one.stats()["disk"].pages == 3


def test_a_pool_with_larger_pages_may_come_late(disk):
    late = Pool([1_200_000] * 2, pages=2)
    with backend(disk | {"disk_size": "32MiB"}, Pool([1])) as one:
        write(one)
        one.add_pool("draft", late, 0, slots([0]))
        assert write(one, 1, pool="draft") == [True]
        assert one.read("draft", hashes(1), slots([1])) == [True]
        assert one.look_up(hashes(8)).pages == 8
    assert (late.pages()[0] == late.pages()[1]).all()


def test_a_full_disk_keeps_the_head_that_requests_pass_through(disk):
    with backend(disk | {"disk_size": "1MiB"}, Pool([4096])) as one:
        write(one, 4, "system")
        write(one, 4, "unused")
        for user in range(20):
            assert one.look_up(hashes(8, user), prefix=hashes(4, "system")).pages == 0
            one.write(KV, hashes(8, user), slots(range(8)), prefix=hashes(4, "system"))
        assert one.look_up(hashes(4, "system")).pages == 4
        assert one.look_up(hashes(4, "unused")).pages == 0


def test_threads_may_call_at_once(disk):
    pool = Pool()

    def serve(thread):
        for turn in range(20):
            keys = hashes(4, f"{thread}/{turn}/")
            assert all(one.write(KV, keys, slots(range(4 * thread, 4 * thread + 4))))
            assert one.look_up(keys).pages == 4
            assert all(one.read(KV, keys, slots(range(16 + 4 * thread, 20 + 4 * thread))))

    with backend(disk, pool) as one, ThreadPoolExecutor(4) as threads:
        list(threads.map(serve, range(4)))
    assert (pool.pages()[:16] == pool.pages()[16:]).all()


def test_statistics_say_which_store_served(disk, valkey):
    pytest.importorskip("prometheus_client")
    from kvflow.integrations.sglang.metrics import series

    def shown(field):
        samples = series()[field].collect()[0].samples
        ours = [s for s in samples if s.labels["replica"] == "7" and "_created" not in s.name]
        return {sample.labels["tier"]: sample.value for sample in ours}

    with backend(valkey) as other:
        write(other, 8)
    with backend(disk | valkey, rank=Rank(replica=7), metrics=True) as one:
        write(one, 3)
        one.read(KV, hashes(9), slots(range(9)))
        assert [moved.pages for moved in (*one.writes, *one.reads)] == [3, 8]
        assert one.stats()["remote"].bytes_read == 5 * 55 * PAGE
        assert shown("reused_tokens") == {"disk": 3 * PAGE, "remote": 5 * PAGE}
        assert shown("pages")["disk"] == 3


def test_ranks_share_the_quota_and_each_has_a_folder(disk, tmp_path):
    settings = disk | {"disk_size": "1Ki tokens"}
    with contextlib.ExitStack() as stack:
        for rank in (Rank(0, 2), Rank(1, 2), Rank(0, 2, replica=1)):
            one = stack.enter_context(backend(settings, Pool([1024]), rank=rank))
            assert one.stats()["disk"].capacity_bytes == 1 << 20
        with pytest.raises(kvflow.StoreError, match="in use"):
            stack.enter_context(backend(settings, Pool([1024]), rank=Rank(1, 2))).open()
    with pytest.raises(kvflow.StoreError, match="belongs to no rank"):
        Backend(settings, Rank(0, 4), "model", str)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "has no store"),
        ({"disk_pth": "kv"}, "no setting 'disk_pth'"),
        ({"disk_path": "kv"}, "both disk_path and disk_size"),
        ({"disk_path": "kv", "disk_size": "5G"}, "ambiguous"),
        ({"remote_url": "ftp://kv"}, "must start with"),
        ({"remote_url": "file:///kv", "io_timeout": "2"}, "io_timeout"),
    ],
)
def test_bad_settings_are_refused(settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kvflow.ConfigError, match=message), backend(settings) as one:
        one.open()
    assert not list(tmp_path.iterdir())


def test_the_log_says_what_is_open_and_what_has_no_effect(disk, caplog):
    with caplog.at_level(logging.INFO), backend(disk | {"host_size": "1GiB"}) as one:
        one.open()
    assert "--hicache-size" in caplog.text
    assert "tiers='disk' disk_size='8 MiB' pages='kv 220 B'" in caplog.text


@pytest.mark.parametrize("indices", [None, slots([0]), slots([0, PAGES]), slots([-1, 0])])
def test_wrong_indices_touch_nothing(disk, indices):
    pool = Pool()
    with backend(disk, pool) as one:
        write(one)
        before = pool.pages()
        with pytest.raises(kvflow.InvalidArgumentError):
            one.read(KV, hashes(3)[1:], indices)
    assert (pool.pages() == before).all()


def test_closing_leaves_no_thread_and_refuses_calls(disk):
    before = set(threading.enumerate())
    with backend(disk) as one:
        write(one)
    one.close()
    wait_until(lambda: set(threading.enumerate()) <= before, "the threads' end")
    with pytest.raises(kvflow.InvalidStateError, match="closed"):
        one.look_up(hashes(1))
