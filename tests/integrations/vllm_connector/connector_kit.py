"""A toy engine that drives the connector's two halves as vLLM does, for tests without vLLM."""

import contextlib
import hashlib
import itertools
import pickle
import time
import zlib
from types import SimpleNamespace

import attrs
import numpy as np

from kvflow.integrations.deployment import Rank
from kvflow.integrations.vllm.blocks import BlockMap, LayerTensor
from kvflow.integrations.vllm.metrics import merged
from kvflow.integrations.vllm.planner import Planner
from kvflow.integrations.vllm.prefixes import Group, Prefixes
from kvflow.integrations.vllm.settings import Settings
from kvflow.integrations.vllm.tiers import Tiers
from kvflow.integrations.vllm.worker import Worker

BLOCK = 16
LAYERS, BLOCKS, LAYER_BYTES = 3, 128, 1000  # A page is padded.
KV_BYTES = LAYERS * BLOCKS * LAYER_BYTES
FULL = (Group(0, BLOCK),)
MODELS = {
    "full": FULL,
    "window": (Group(0, BLOCK, reach=2 * BLOCK - 1), Group(1, BLOCK)),
    "recurrent": (Group(0, 2 * BLOCK, reach=1, sparse=True), Group(1, BLOCK)),
    "chunked": (Group(0, BLOCK), Group(1, BLOCK, chunk=3 * BLOCK)),
}
_numbers = itertools.count()


def hashes(name, blocks):
    return [hashlib.sha256(f"{name} {block}".encode()).digest() for block in range(blocks)]


def request(name, blocks, **fields):
    """Prompts of one name share their blocks. It has one token past the last."""
    defaults = {
        "request_id": f"{name}-{next(_numbers)}",
        "block_hashes": hashes(name, blocks),
        "all_token_ids": [zlib.crc32(str(name).encode()) >> 1] * (blocks * BLOCK + 1),
        "num_tokens": blocks * BLOCK + 1,
        "num_prompt_tokens": blocks * BLOCK + 1,
        "num_computed_tokens": 0,
        "num_output_tokens": 0,
        "max_tokens": 1000,
        "num_preemptions": 0,
        "shared_prefix_boundary": 0,
        "skip_reading_external_kv": False,
        "resumable": False,
        "kv_transfer_params": None,
    }
    return SimpleNamespace(**defaults | fields)


def layer_tensor(array):
    return LayerTensor(array.ctypes.data, array.shape, array.strides, array.itemsize)


def block_map(address, groups=FULL):
    """Every group views the same memory, as in vLLM."""
    shape, strides = (BLOCKS, LAYER_BYTES), (LAYER_BYTES, 1)
    starts = range(address, address + KV_BYTES, BLOCKS * LAYER_BYTES)
    layers = [LayerTensor(start, shape, strides, 1) for start in starts]
    return BlockMap({group.number: layers for group in groups}, BLOCKS)


def content(rank, group, block_hash):
    data = hashlib.shake_128(bytes([rank, group]) + block_hash).digest(LAYERS * LAYER_BYTES)
    return np.frombuffer(data, np.uint8).reshape(LAYERS, LAYER_BYTES)


@attrs.define(eq=False)
class Block:
    block_id: int
    ref_cnt: int = 0
    name: tuple | None = None
    block_hash_num_tokens: int | None = None


class Cache:
    """What the planner uses of vLLM's KVCacheManager and BlockPool."""

    enable_caching = True

    def __init__(self):
        self.block_pool, self.tables = self, {}
        self.blocks = [Block(number) for number in range(BLOCKS)]

    @property
    def in_use(self):
        return sum(block.ref_cnt for block in self.blocks)

    def allocate(self):
        """The lowest first, so that a block that is let go too early is overwritten at once."""
        block = next(block for block in self.blocks[1:] if not block.ref_cnt)
        block.ref_cnt, block.name, block.block_hash_num_tokens = 1, None, None
        return block

    def touch(self, blocks):
        for block in blocks:
            block.ref_cnt += 1

    def free_blocks(self, blocks):
        for block in blocks:
            assert block.ref_cnt > 0
            block.ref_cnt -= 1

    def get_blocks(self, request_id):
        return SimpleNamespace(blocks=self.tables[request_id])

    def get_cached_block(self, block_hash, groups):
        return [block for block in self.blocks if block.name == (block_hash, *groups)]


class Engine:
    """It never hits its own cache, and checks the bytes of every block that is loaded."""

    def __init__(self, stack, groups, identity, ranks, role, memory, settings):
        self.cache, self.groups, self.prefixes = Cache(), groups, Prefixes(groups, BLOCK)
        self.kv = [np.zeros((LAYERS, BLOCKS, LAYER_BYTES), np.uint8) for _ in range(ranks)]
        self.workers, self.steps, self.stream, self._loaded = [], 0, None, {}
        for rank, kv in enumerate(self.kv):
            address, device = (memory.address, "cuda:0") if memory else (kv.ctypes.data, "cpu")
            place, blocks = Rank(rank, ranks), block_map(address, groups)
            self.workers.append(Worker(settings, identity, place, self.prefixes, blocks, device))
            stack.callback(self.workers[-1].close)
        greetings = [worker.greeting for worker in self.workers]
        self.tiers, self._figures = Tiers(greetings, self.prefixes, settings.eviction), {}
        roles = {"loads": role != "kv_producer", "saves": role != "kv_consumer"}
        self.planner = Planner(self.cache, self.prefixes, self.tiers, settings, **roles)

    @property
    def figures(self):
        self._figures = merged(self._figures, self.tiers.take_figures())
        return self._figures

    def step(self, scheduled=None):
        self.steps += 1
        plan = pickle.loads(pickle.dumps(self.planner.plan(scheduled or {})))
        for worker in self.workers:
            worker.begin(plan)
            worker.load(plan, self.stream)
            worker.save(plan, self.stream)
            for loaded in worker.take_loaded():
                self._loaded.setdefault(loaded.request_id, []).append(loaded.missing_blocks)
            self.tiers.hear(pickle.loads(pickle.dumps(worker.take_reports())))

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "the engine is stuck"
            self.step()
            time.sleep(0.001)

    def settle(self):
        self.until(lambda: not self.planner.busy and not self.tiers.clearing)

    def match(self, one):
        self.until(lambda: self.planner.match(one, 0) is not None)
        return self.planner.match(one, 0)

    def _pages(self, one, tokens):
        for group in self.groups:
            for end in range(group.block_size, tokens + 1, group.block_size):
                yield group, end, one.block_hashes[end // BLOCK - 1]

    def start_load(self, one, tokens):
        tables = self.cache.tables[one.request_id] = [[] for _ in self.groups]
        for group, end, _ in self._pages(one, tokens):
            first = max(0, tokens - group.reach) if group.reach else 0
            first = tokens // group.chunk * group.chunk if group.chunk else first
            tables[group.number].append(self.cache.allocate() if end > first else Block(0))
        self.planner.allocated(one, tokens)

    def end_load(self, one):
        """Returns the blocks that were not filled."""
        self.until(lambda: len(self._loaded.get(one.request_id, [])) == len(self.workers))
        return sorted(set(itertools.chain(*self._loaded.pop(one.request_id))))

    def admit(self, one):
        """Returns the blocks that it need not compute."""
        self.start_load(one, tokens := self.match(one))
        if tokens and self.end_load(one):
            self._free(one)
            assert self.planner.match(one, 0) == 0
            self.start_load(one, tokens := 0)
        for group, end, name in self._pages(one, tokens):
            block = self.cache.tables[one.request_id][group.number][end // group.block_size - 1]
            for rank, kv in enumerate(self.kv if block.block_id else []):
                assert np.array_equal(kv[:, block.block_id], content(rank, group.number, name))
        one.num_computed_tokens = tokens
        return tokens // BLOCK

    def compute(self, one, tokens):
        """Up to this position, in one step. Of recurrent states, only the last is right."""
        for group, end, name in self._pages(one, tokens):
            if end > one.num_computed_tokens:
                self.cache.tables[one.request_id][group.number].append(
                    block := self.cache.allocate()
                )
                if not group.sparse or end + group.block_size > tokens:
                    block.name, block.block_hash_num_tokens = (name, group.number), end
                    for rank, kv in enumerate(self.kv):
                        kv[:, block.block_id] = content(rank, group.number, name)
        self.step({one.request_id: tokens - one.num_computed_tokens})
        one.num_computed_tokens = tokens

    def finish(self, one, failed=False):
        params = self.planner.finished(one, failed=failed)
        self._free(one)
        return params

    def _free(self, one):
        blocks = itertools.chain(*self.cache.tables.pop(one.request_id, []))
        self.cache.free_blocks(block for block in blocks if block.block_id)

    def run(self, name, blocks, **fields):
        """Returns the blocks that were restored."""
        restored = self.admit(one := request(name, blocks, **fields))
        self.compute(one, one.num_tokens)
        self.finish(one)
        self.settle()
        return restored

    def probe(self, name, blocks):
        tokens = self.match(one := request(name, blocks))
        self.finish(one)
        return tokens // BLOCK


@contextlib.contextmanager
def running(groups=FULL, *, identity="model", ranks=1, role="kv_both", memory=None, **settings):
    """It must end with no block and no host page held."""
    with contextlib.ExitStack() as stack:
        settings = Settings.of(
            {"host_size": "1MiB", "io_timeout": 20, "handoff_timeout": 60} | settings
        )
        yield (engine := Engine(stack, groups, identity, ranks, role, memory, settings))
        engine.settle()
        assert (engine.cache.in_use, engine.tiers.host.held) == (0, 0)
