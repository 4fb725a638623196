"""A rank's half of the vLLM connector, over real tiers and the stand-in GPU."""

import asyncio
import contextlib
import ctypes
import itertools
import time

import numpy as np
import pytest
import servers
from connector_kit import BLOCK, KV_BYTES, job, layer_tensor, random_kv, running, wait_for
from view_bytes import read_bytes

from kvflow.devices.device import Route
from kvflow.devices.selection import select_device
from kvflow.errors import ConfigError, StoreError
from kvflow.integrations.vllm.blocks import BlockMap
from kvflow.integrations.vllm.jobs import Plan
from kvflow.integrations.vllm.settings import Rank, rank_config

SAVED = [5, 2, 9, 7]


@pytest.fixture
def disk(tmp_path):
    return {"disk_path": str(tmp_path / "pages"), "disk_size": "8MiB"}


@pytest.fixture
def kv():
    return random_kv(0)


def save_and_close(kv, **settings):
    with running(kv.ctypes.data, **settings) as rank:
        assert rank.save("a", SAVED) == 4


@pytest.mark.parametrize("parts", [1, 2], ids=["whole blocks", "kernel blocks"])
@pytest.mark.parametrize("order", list(itertools.permutations("LBHN")), ids="".join)
def test_a_block_moves_whole_and_alone_in_any_layout(order, parts):
    extents = {"L": 2, "B": 4 * parts, "H": 3, "N": 5}
    memory = np.random.default_rng(0).random([*map(extents.get, order), 8], np.float32)
    layers = memory.transpose([*map(order.index, "LBHN"), 4])
    expected = layers.copy()
    expected[:, 3 * parts :] = expected[:, parts : 2 * parts]
    block_map = BlockMap([layer_tensor(layer) for layer in layers], 4)
    page = np.zeros(block_map.page_bytes, np.uint8)
    for route, block in [(Route.DEVICE_TO_HOST, 1), (Route.HOST_TO_DEVICE, 3)]:
        spans = block_map.spans(route, [block], np.array([page.ctypes.data], np.uint64))
        for source, destination, size in spans.tolist():
            ctypes.memmove(destination, source, size)
    assert np.array_equal(layers, expected)
    if order[0] == "B" and order[1] == "L" and parts == 1:
        assert len(spans) == 1


def test_a_load_fills_only_the_blocks_past_the_engines_own_hit(kv):
    expected = kv.copy()
    expected[:, [20, 21]] = kv[:, SAVED[2:]]
    with running(kv.ctypes.data) as rank:
        rank.save("a", SAVED[:1])
        rank.save("a", SAVED)
        assert (rank.look_up("a", 6), rank.look_up("a", 3), rank.look_up("b", 4)) == (4, 3, 0)
        assert rank.load("a", 6, [20, 21, 22, 23]) == [22, 23]
        assert rank.load("b", 4, [24, 25]) == [24, 25]
    assert np.array_equal(kv, expected)


def test_pages_reach_the_disk_while_the_worker_runs_and_serve_the_next(kv, disk):
    with running(kv.ctypes.data, **disk) as rank:
        rank.save("a", SAVED)
        wait_for(lambda: rank.worker.stats().tiers["disk"].pages == 4)
    later = random_kv(1)
    with running(later.ctypes.data, **disk) as rank:
        assert rank.load("a", 4, range(4)) == []
    assert np.array_equal(later[:, :4], kv[:, SAVED])


def test_a_save_does_not_read_its_prefix_back_from_the_disk(kv, disk):
    save_and_close(kv, **disk)
    with running(kv.ctypes.data, **disk) as rank:
        assert rank.save("a", [*SAVED, 1]) == 5
        assert rank.worker.stats().tiers["disk"].bytes_read == 0


def test_a_damaged_page_is_reported_and_the_next_save_replaces_it(kv, disk, tmp_path):
    save_and_close(kv, **disk)
    [path] = tmp_path.glob("pages/*/kvflow.pages")
    stored = path.read_bytes()
    path.write_bytes(stored.replace(kv[0, SAVED[2]].tobytes(), bytes(kv.shape[-1])))
    later = random_kv(1)
    with running(later.ctypes.data, **disk) as rank:
        assert rank.load("a", 4, range(4)) == [2, 3]
    assert np.array_equal(later[:, :2], kv[:, SAVED[:2]])
    save_and_close(kv, **disk)
    with running(later.ctypes.data, **disk) as rank:
        assert rank.load("a", 4, range(4)) == []


def test_a_remote_tier_is_shared_by_replicas_and_not_by_ranks_or_models(kv):
    with servers.server() as server:
        save_and_close(kv, rank=Rank(0, 2), remote_url=server.url)
        for identity, place, blocks in [
            ("model", Rank(0, 2, replica=1), 4),
            ("model", Rank(1, 2), 0),
            ("other", Rank(0, 2), 0),
        ]:
            with running(
                kv.ctypes.data, identity=identity, rank=place, remote_url=server.url
            ) as rank:
                assert rank.look_up("a", 4) == blocks


def test_a_clear_covers_the_disk_and_saves_that_were_still_running(kv, disk):
    save_and_close(kv, **disk)
    with running(kv.ctypes.data, **disk) as rank:
        rank.worker.save(Plan(saves=[job("b", 4, SAVED)]), None)
        rank.worker.look_up(Plan(clear=True))
        wait_for(rank.worker.take_answers)
        assert (rank.look_up("a", 4), rank.look_up("b", 4)) == (0, 0)
        assert rank.save("c", SAVED) == 4
    with running(kv.ctypes.data, **disk) as rank:
        assert [rank.look_up(name, 4) for name in "abc"] == [0, 0, 4]


def test_pages_that_a_clear_could_not_reach_are_not_served_later(kv):
    with servers.server() as server:
        save_and_close(kv, remote_url=server.url)
        with running(kv.ctypes.data, remote_url=server.url) as rank:
            server.call("ACL", "SETUSER", "default", "-@write")
            assert rank.look_up("a", 4) == 4
            assert rank.look_up("a", 4, clear=True) == 0
            assert rank.save("b", SAVED) == 4
            assert (rank.look_up("a", 4), rank.look_up("b", 4)) == (0, 4)
            assert server.call("DBSIZE") >= 4


def test_a_prefix_longer_than_the_host_tier_is_kept_as_far_as_it_fits(kv):
    with running(kv.ctypes.data, host_size=f"{8 * BLOCK} tokens") as rank:
        assert rank.save("a", range(20)) == rank.look_up("a", 20) == 6


def test_many_jobs_at_once_in_a_small_host_tier_all_end_with_the_right_bytes(kv, disk):
    names = [f"prefix {number}" for number in range(8)]
    tables = {name: (2 * number, 2 * number + 1) for number, name in enumerate(names)}
    saves = [job(name, 2, table) for name, table in tables.items()]
    loads = {name: job(name, 2, [16 + one for one in table]) for name, table in tables.items()}
    with running(kv.ctypes.data, host_size=f"{6 * BLOCK} tokens", io_timeout=20, **disk) as rank:
        rank.worker.save(Plan(saves=saves), None)
        wait_for(lambda: rank.worker.stats().tiers["disk"].pages == 16)
        rank.worker.load(Plan(loads=loads), None)
        loaded = []
        while len(loaded) < len(loads):
            loaded += wait_for(rank.worker.take_loaded)
    assert not any(one.missing_block_ids for one in loaded)
    assert np.array_equal(kv[:, 16:], kv[:, :16])


def config_for(settings, rank):
    return rank_config(settings, "model", rank, page_bytes=4096, block_size=BLOCK)


def test_ranks_share_each_size_and_have_a_folder_each(disk):
    configs = [config_for(disk | {"host_size": "1600 tokens"}, Rank(at, 4)) for at in range(4)]
    assert sum(config.disk_size for config in configs) == 8 << 20
    assert {config.device_size for config in configs} == {100 * 4096}
    assert len({config.disk_path for config in configs}) == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"disk_dir": "x"}, "no setting 'disk_dir'; use .*disk_path"),
        ({"host_size": "8G"}, "host_size='8G' is ambiguous"),
        ({"host_size": 0}, "host_size is too small"),
        ({"disk_size": "1GiB"}, "needs both disk_path and disk_size"),
    ],
)
def test_a_bad_setting_is_refused_by_name(settings, message):
    with pytest.raises(ConfigError, match=message):
        config_for(settings, Rank())


def test_a_folder_that_another_engine_or_number_of_ranks_uses_is_refused(kv, disk):
    with running(kv.ctypes.data, **disk):
        with pytest.raises(StoreError, match="cannot be opened"), running(kv.ctypes.data, **disk):
            pass
        with pytest.raises(StoreError, match="holds 'replica-0-rank-0-of-1'"):
            config_for(disk, Rank(0, 2))


@pytest.fixture
def gpu_kv(driver):
    """Device memory of another owner's, as vLLM's tensors are."""

    async def open_device():
        device.open()

    device = select_device("cuda:0")
    with asyncio.Runner() as runner:
        runner.run(open_device())
        with contextlib.closing(device.allocate(KV_BYTES)) as memory:
            yield memory
        runner.run(device.aclose())


def read_kv(memory, kv):
    view = memory.view(0, (KV_BYTES,), (1,), "uint8")
    return read_bytes(view, 0, KV_BYTES).reshape(kv.shape)


def test_on_cuda_saves_and_loads_wait_for_the_engines_stream(driver, gpu_kv, kv):
    stream = driver.stream()
    with running(gpu_kv.address, device="cuda:0") as rank:
        stream.hold()
        stream.write(gpu_kv.address, kv)
        rank.worker.save(Plan(saves=[job("a", 4, SAVED)]), stream.handle)
        assert rank.look_up("a", 4) == 0
        stream.release()
        wait_for(rank.worker.take_answers)

        stream.hold()
        stream.write(gpu_kv.address, bytes(KV_BYTES))
        rank.worker.load(Plan(loads={"a": job("a", 4, range(4))}), stream.handle)
        time.sleep(0.05)
        assert not rank.worker.take_loaded()
        stream.release()
        assert not wait_for(rank.worker.take_loaded)[0].missing_block_ids
    assert np.array_equal(read_kv(gpu_kv, kv)[:, :4], kv[:, SAVED])


def test_on_cuda_pages_go_to_the_disk_and_back(driver, gpu_kv, kv, disk):
    driver.default_stream.write(gpu_kv.address, kv)
    with running(gpu_kv.address, device="cuda:0", **disk) as rank:
        rank.save("a", SAVED)
    with running(gpu_kv.address, device="cuda:0", **disk) as rank:
        assert rank.load("a", 4, range(20, 24)) == []
    assert np.array_equal(read_kv(gpu_kv, kv)[:, 20:24], kv[:, SAVED])


def test_on_cuda_a_failed_copy_is_a_miss(driver, gpu_kv):
    driver.configure(kernel=0)
    with running(gpu_kv.address, device="cuda:0") as rank:
        driver.fail_copies()
        assert rank.save("a", SAVED) == rank.look_up("a", 4) == 0
        driver.release_everything()
        assert rank.save("a", SAVED) == 4
        driver.fail_copies()
        assert rank.load("a", 4, range(4)) == [0, 1, 2, 3]


def test_a_save_that_cannot_start_in_time_is_dropped_and_the_one_ahead_ends(driver, gpu_kv):
    with running(gpu_kv.address, device="cuda:0", io_timeout=0.3) as rank:
        driver.hold_copies()
        rank.worker.save(Plan(saves=[job("a", 4, SAVED), job("b", 4, SAVED)]), None)
        assert [answer.blocks for answer in wait_for(rank.worker.take_answers)] == [0]
        driver.release_copies()
        assert [answer.blocks for answer in wait_for(rank.worker.take_answers)] == [4]
