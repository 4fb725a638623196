"""vLLM's real scheduler and both halves of the connector, around a model that checks its KV.

A token's KV is a hash of the tokens so far, and each step checks all that it would read.
"""

import contextlib
import itertools
import pickle
import time
import zlib
from collections import deque
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from vllm import SamplingParams
from vllm import config as configs
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from kvflow.integrations.vllm import connector

BLOCK, WINDOW, DRAFTS = 16, 32, 2
_numbers = itertools.count()


def kv_of(tokens):
    sums = itertools.accumulate(tokens, lambda crc, one: zlib.crc32(b"%d," % one, crc), initial=1)
    return np.fromiter(sums, np.int64)[1:]


def continued(tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(3 + (len(tokens) * 7 + tokens[0] + tokens[-1]) % 200)
    return tokens


def vllm_config(model, settings, *, drafter=False, caching=True):
    config = configs.VllmConfig(
        model_config=configs.ModelConfig(str(model), skip_tokenizer_init=True, dtype="float32"),
        scheduler_config=configs.SchedulerConfig(
            max_num_seqs=4, max_num_batched_tokens=96, max_model_len=512, is_encoder_decoder=False
        ),
        cache_config=configs.CacheConfig(block_size=BLOCK, enable_prefix_caching=caching),
        device_config=configs.DeviceConfig("cpu"),
        kv_transfer_config=configs.KVTransferConfig(
            kv_connector="KVFlowConnector",
            kv_connector_module_path="kvflow.integrations.vllm",
            kv_role="kv_both",
            kv_connector_extra_config={"host_size": "1MiB", "io_timeout": 20, "handoff_timeout": 60}
            | settings,
        ),
    )
    if drafter:  # The CPU platform refuses a real one.
        config.model_config.hf_config.n_predict = 1
        config.speculative_config = configs.SpeculativeConfig(
            model="ngram", num_speculative_tokens=DRAFTS
        )
        config.speculative_config.method = drafter
        config.speculative_config.draft_model_config = config.model_config
        config.num_hash_lookahead_tokens = config._resolve_num_hash_lookahead_tokens()
        assert config.num_hash_lookahead_tokens == 1
    return config


def _group(kind, drafts):
    spec = caches.AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
    policy = managers.FullAttentionManager.config()
    if kind == "window":
        policy = managers.SlidingWindowManager.config(sliding_window=WINDOW)
    if kind == "chunked":
        policy = managers.ChunkedLocalAttentionManager.config(attention_chunk_size=2 * WINDOW)
    if kind == "state":
        spec = caches.MambaSpec(block_size=BLOCK, shapes=((BLOCK,),), dtypes=(torch.int64,))
        policy = managers.MambaManager.config(
            enable_prefix_caching=True, num_speculative_blocks=drafts
        )
    return caches.KVCacheGroup.from_layers({kind: caches.KVCacheLayerConfig(policy, spec)})


class Engine:
    """`kinds` has a group's kind for each layer. A "draft" layer's KV covers the next token too."""

    def __init__(self, config, kinds, blocks, overlapped):
        self.kinds, self.drafts = kinds, DRAFTS * bool(config.speculative_config)
        self.memory = np.zeros((blocks, BLOCK), np.int64)  # All groups share it.
        cache = caches.KVCacheConfig(
            blocks,
            [caches.KVCacheTensor(self.memory.nbytes, list(kinds), 0, 8 * BLOCK)],
            [_group(kind, self.drafts) for kind in kinds],
            prefix_cache_retention_interval=0,
            hash_block_size=BLOCK,
        )
        config.cache_config.num_gpu_blocks, config.cache_config.block_size = blocks, BLOCK
        config.scheduler_config.async_scheduling = overlapped
        config.kv_events_config = configs.KVEventsConfig(True, publisher="null")
        layer = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: "toy"))
        config.compilation_config.static_forward_context.update(dict.fromkeys(kinds, layer))
        self.rank = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
        alone = mock.Mock(return_value=SimpleNamespace(rank_in_group=0, world_size=1))
        with mock.patch.multiple(connector, get_tp_group=alone, get_pp_group=alone):
            self.rank.register_kv_caches(dict.fromkeys(kinds, torch.from_numpy(self.memory)))
        self.scheduler = (AsyncScheduler if overlapped else Scheduler)(
            config, cache, StructuredOutputManager(config), BLOCK, BLOCK, collect_stats=True
        )
        self.connector = self.scheduler.connector
        with mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.rank):
            hello = self.rank.get_handshake_metadata()
        self.connector.set_xfer_handshake_metadata_pp_aware({0: hello})
        self.events, self.stats, self.outputs, self.steps = [], [], {}, 0
        self.scheduler.kv_event_publisher.publish = lambda batch: self.events.extend(batch.events)
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(
            BLOCK, sha256, config.num_hash_lookahead_tokens
        )
        self._depth, self._in_flight, self._texts, self.starts = 1 + overlapped, deque(), {}, {}

    def add(self, prompt, new_tokens=4, params=None, **fields):
        extra = params and {"kv_transfer_params": params}
        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, extra_args=extra)
        name = str(next(_numbers))
        request = Request(name, list(prompt), sampling, None, block_hasher=self._hasher, **fields)
        self._texts[name] = text = continued(prompt, new_tokens + 2 * DRAFTS + 4)
        self._texts[name, "kv"] = kv_of(text)
        self.scheduler.add_request(request)
        return request

    def _forward(self, name, start, count, drafts):
        """The first draft is right, and the second wrong. Returns the tokens that it samples."""
        text, kv = self._texts[name], self._texts[name, "kv"]
        self.starts.setdefault(name, []).append((self.steps, start))
        end = start + count - max(0, drafts - 1)
        tables = self.scheduler.kv_cache_manager.get_block_ids(name)
        for kind, table in zip(self.kinds, map(np.array, tables), strict=True):
            values = kv[kind == "draft" :] + len(kind) * 1000 + ord(kind[0])
            if kind == "state":
                assert not start or self.memory[table[(start - 1) // BLOCK], 0] == values[start - 1]
                decoding = count <= 1 + DRAFTS and end // BLOCK * BLOCK > start
                for at in [end // BLOCK * BLOCK] * decoding + [end]:
                    self.memory[table[(at - 1) // BLOCK]] = values[at - 1]
                continue
            first = {"window": max(0, start - WINDOW + 1), "chunked": start - start % (2 * WINDOW)}
            read, new = np.arange(first.get(kind, 0), start), np.arange(start, start + count)
            assert np.array_equal(self.memory[table[read // BLOCK], read % BLOCK], values[read])
            self.memory[table[new // BLOCK], new % BLOCK] = values[new] * (new < end)
        known = self.scheduler.requests[name].num_tokens
        return text[end - min(drafts, 1) : end + 1] if start + count >= known else []

    def _execute(self, output):
        rank, drafts = self.rank, output.scheduled_spec_decode_tokens
        self.memory[output.new_block_ids_to_zero or []] = 0
        rank.bind_connector_metadata(pickle.loads(pickle.dumps(output.kv_connector_metadata)))
        sampled = {}
        for name, count in output.num_scheduled_tokens.items():
            start = self.scheduler.requests[name].num_computed_tokens - count
            sampled[name] = self._forward(name, start, count, len(drafts.get(name, ())))
        rank.start_load_kv(SimpleNamespace(attn_metadata=None))
        rank.wait_for_save()
        results = rank.get_transfer_results(set())
        return ModelRunnerOutput(
            req_ids=list(sampled),
            sampled_token_ids=list(sampled.values()),
            kv_connector_output=KVConnectorOutput(
                finished_recving=results.finished_recving,
                failed_recving=results.failed_recving,
                invalid_block_ids=rank.get_block_ids_with_load_errors(),
                kv_connector_worker_meta=rank.build_connector_worker_meta(),
            ),
        )

    def step(self):
        self.steps += 1
        scheduler = self.scheduler
        if scheduling := scheduler.has_requests():
            self._in_flight.append((output := scheduler.schedule(), self._execute(output)))
            time.sleep(0 if output.total_num_scheduled_tokens else 0.001)
        if len(self._in_flight) >= (self._depth if scheduling else 1):
            for outputs in scheduler.update_from_output(*self._in_flight.popleft()).values():
                self.outputs |= {one.request_id: one for one in outputs.outputs}
                self.stats += filter(None, [outputs.scheduler_stats])
        if self.drafts:
            running = {one.request_id: one.num_tokens for one in scheduler.running}
            proposed = [[self._texts[name][known], 1] for name, known in running.items()]
            scheduler.update_draft_token_ids(DraftTokenIds(list(running), proposed))

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "the engine is stuck"
            self.step()

    def settle(self):
        self.until(lambda: not self.scheduler.has_requests() and not self._in_flight)

    def run(self, prompt, new_tokens=4, **options):
        """Returns where its first forward pass began. It takes no step past the request's end."""
        request = self.add(prompt, new_tokens, **options)
        self.until(request.is_finished)
        assert list(request.all_token_ids) == continued(prompt, new_tokens)
        self.last = request
        return self.starts[request.request_id][0][1]


@contextlib.contextmanager
def running(
    model,
    kinds,
    *,
    blocks=200,
    overlapped=False,
    drafter=False,
    caching=True,
    adjust=None,
    **settings,
):
    """It must end with every block free."""
    config = vllm_config(model, settings, drafter=drafter, caching=caching)
    if adjust:
        adjust(config)
    engine = Engine(config, kinds, blocks, overlapped)
    try:
        yield engine
        engine.settle()
        assert engine.scheduler.kv_cache_manager.usage == 0
        *_, ours = getattr(engine.connector, "sub_connectors", [engine.connector])
        assert ours._planner.tiers.host.held == 0
    finally:
        engine.rank.shutdown()
