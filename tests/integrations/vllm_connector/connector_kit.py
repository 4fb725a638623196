"""What the connector's tests need in place of vLLM: requests, a block pool and KV memory."""

import contextlib
import hashlib
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np

from kvflow.integrations.vllm.blocks import BlockMap, LayerTensor
from kvflow.integrations.vllm.jobs import Job, Plan
from kvflow.integrations.vllm.settings import Rank, rank_config
from kvflow.integrations.vllm.worker import Worker

BLOCK = 16
LAYERS, BLOCKS, LAYER_BYTES = 3, 32, 1024
KV_BYTES = LAYERS * BLOCKS * LAYER_BYTES


def hashes(name, blocks):
    return [hashlib.sha256(f"{name} {block}".encode()).digest() for block in range(blocks)]


def request(name, tokens, **fields):
    defaults = {
        "request_id": name,
        "block_hashes": hashes(name, tokens // BLOCK),
        "num_tokens": tokens,
        "num_prompt_tokens": tokens,
        "num_computed_tokens": 0,
        "num_in_flight_tokens": 0,
        "num_preemptions": 0,
        "skip_reading_external_kv": False,
        "resumable": False,
    }
    return SimpleNamespace(**defaults | fields)


class Pool:
    blocks = range(1000)

    def __init__(self):
        self._holds = Counter()

    @property
    def held(self):
        assert not -self._holds, "a block was freed twice"
        return sorted(+self._holds)

    def touch(self, blocks):
        self._holds.update(blocks)

    def free_blocks(self, blocks):
        self._holds.subtract(blocks)


def layer_tensor(array):
    return LayerTensor(array.ctypes.data, array.shape, array.strides, array.itemsize)


def random_kv(seed):
    return np.random.default_rng(seed).integers(1, 256, (LAYERS, BLOCKS, LAYER_BYTES), np.uint8)


def wait_for(take):
    deadline = time.monotonic() + 20
    while not (taken := take()):
        assert time.monotonic() < deadline, "the worker did not answer"
        time.sleep(0.002)
    return taken


def job(name, blocks, block_ids=()):
    return Job(0, b"".join(hashes(name, blocks)), tuple(block_ids))


class Caller:
    """Gives a worker one job at a time, and waits for its answer."""

    def __init__(self, worker):
        self.worker = worker

    def look_up(self, name, blocks, *, clear=False):
        self.worker.look_up(Plan(clear=clear, lookups=[job(name, blocks)]))
        [answer] = wait_for(self.worker.take_answers)
        return answer.blocks

    def save(self, name, block_ids):
        self.worker.save(Plan(saves=[job(name, len(block_ids), block_ids)]), None)
        [answer] = wait_for(self.worker.take_answers)
        return answer.blocks

    def load(self, name, blocks, block_ids):
        """Returns the blocks that were not filled."""
        self.worker.load(Plan(loads={name: job(name, blocks, block_ids)}), None)
        [loaded] = wait_for(self.worker.take_loaded)
        assert loaded.request_id == name
        return list(loaded.missing_block_ids)


@contextlib.contextmanager
def running(address, *, device="cpu", identity="model", rank=None, **settings):
    """A worker over `random_kv`'s layout at `address`. It must end with no page in use."""
    layers = [
        LayerTensor(
            address + layer * BLOCKS * LAYER_BYTES, (BLOCKS, LAYER_BYTES), (LAYER_BYTES, 1), 1
        )
        for layer in range(LAYERS)
    ]
    block_map = BlockMap(layers, BLOCKS)
    config = rank_config(
        {"host_size": "1MiB"} | settings,
        identity,
        rank or Rank(),
        page_bytes=block_map.page_bytes,
        block_size=BLOCK,
    )
    with contextlib.closing(Worker(config, device, block_map)) as worker:
        yield Caller(worker)
        wait_for(lambda: not worker.stats().pages_in_use)
