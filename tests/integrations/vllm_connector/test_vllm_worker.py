"""A rank's bytes: every layout, the stand-in GPU, and the pages of the first release."""

import asyncio
import contextlib
import ctypes
import gzip
import itertools
from pathlib import Path

import numpy as np
import pytest
from connector_kit import BLOCK, BLOCKS, KV_BYTES, LAYERS, layer_tensor, request, running
from view_bytes import read_bytes

from kvflow.devices.selection import select_device
from kvflow.integrations.vllm.blocks import BlockMap


@pytest.mark.parametrize("parts", [1, 2], ids=["whole blocks", "kernel blocks"])
@pytest.mark.parametrize("order", list(itertools.permutations("LBHN")), ids="".join)
def test_a_block_moves_whole_and_alone_in_any_layout(order, parts):
    extents = {"L": 2, "B": 4 * parts, "H": 3, "N": 5}
    memory = np.random.default_rng(0).random([*map(extents.get, order), 8], np.float32)
    layers = memory.transpose([*map(order.index, "LBHN"), 4])
    expected = layers.copy()
    expected[:, 3 * parts :] = expected[:, parts : 2 * parts]
    block_map = BlockMap({0: [], 1: [layer_tensor(layer) for layer in layers]}, 4)
    page = np.zeros(block_map.slot_bytes, np.uint8)
    for block, columns in [(1, (0, 1, 2)), (3, (1, 0, 2))]:
        slots = block_map.slots(np.int32([1]), np.int32([block]))
        spans = block_map.page_map.spans(slots, np.uint64([page.ctypes.data]))
        for source, destination, size in spans[:, columns].tolist():
            ctypes.memmove(destination, source, size)
    assert np.array_equal(layers, expected)
    assert block_map.copies_per_page == len(spans)
    if order[:2] == ("B", "L") and parts == 1:
        assert len(spans) == 1


def test_pages_that_the_first_release_stored_still_hit(tmp_path):
    """Its connector wrote them, on two ranks. Never write them again."""
    for packed in Path(__file__).with_name("frozen_pages").glob("*/*.gz"):
        (folder := tmp_path / packed.parent.name).mkdir(exist_ok=True)
        (folder / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    with running(ranks=2, disk_path=str(tmp_path), disk_size="512KiB") as engine:
        assert engine.run("a", 4) == 2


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


KV = np.random.default_rng(0).integers(1, 256, KV_BYTES, np.uint8).reshape(LAYERS, BLOCKS, -1)


def read_kv(memory):
    return read_bytes(memory.view(0, (KV_BYTES,), (1,), "uint8"), 0, KV_BYTES).reshape(KV.shape)


def start_save(engine):
    """Of blocks 1 to 4."""
    engine.start_load(one := request("a", 4), 0)
    engine.compute(one, one.num_tokens)
    engine.finish(one, failed=True)


def start_load(engine):
    """Into blocks 1 to 4."""
    one = request("a", 4)
    assert engine.match(one) == 4 * BLOCK
    engine.start_load(one, 4 * BLOCK)
    engine.step()
    return one


def test_on_cuda_saves_and_loads_wait_for_the_engines_stream(driver, gpu_kv):
    stream = driver.stream()
    with running(memory=gpu_kv) as engine:
        engine.stream = stream.handle
        stream.hold()
        stream.write(gpu_kv.address, KV)
        start_save(engine)
        engine.until(lambda: engine.steps > 20)
        assert engine.cache.in_use == 4
        stream.release()
        engine.settle()

        stream.hold()
        stream.write(gpu_kv.address, bytes(KV_BYTES))
        one, steps = start_load(engine), engine.steps
        engine.until(lambda: engine.steps > steps + 20)
        assert engine.planner.busy
        stream.release()
        engine.workers[0].settle()
        assert np.array_equal(read_kv(gpu_kv)[:, 1:5], KV[:, 1:5])
        engine.finish(one, failed=True)


def test_on_cuda_pages_go_to_the_disk_and_back(driver, gpu_kv, tmp_path):
    disk = {"disk_path": str(tmp_path), "disk_size": "8MiB"}
    driver.default_stream.write(gpu_kv.address, KV)
    with running(memory=gpu_kv, **disk) as engine:
        start_save(engine)
    driver.default_stream.write(gpu_kv.address, bytes(KV_BYTES))
    with running(memory=gpu_kv, **disk) as engine:
        one = start_load(engine)
        assert engine.end_load(one) == []
        engine.finish(one, failed=True)
    assert np.array_equal(read_kv(gpu_kv)[:, 1:5], KV[:, 1:5])


def test_on_cuda_a_failed_copy_is_a_miss(driver, gpu_kv):
    driver.configure(kernel=0)
    with running(memory=gpu_kv) as engine:
        driver.fail_copies()
        start_save(engine)
        assert engine.probe("a", 4) == 0
        driver.release_everything()
        start_save(engine)
        engine.settle()
        driver.fail_copies()
        one = start_load(engine)
        assert engine.end_load(one) == [1, 2, 3, 4]
        engine.finish(one, failed=True)
        engine.settle()
        assert engine.figures["errors"]["host"] == 2
