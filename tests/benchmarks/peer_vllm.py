"""Drives vLLM 0.35's KVCacheManager as its scheduler does, with its default SHA-256 block hashes.

The scheduler itself, and the worker's block tables, are left out.
"""

import contextlib

import torch
from bookkeeping_method import BLOCK, MAX_LENGTH
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, ManagerConfig
from vllm.v1.request import Request

kv_cache_utils.init_none_hash(sha256)
HASHER = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
SAMPLING = SamplingParams(max_tokens=MAX_LENGTH)


def cache_config(capacity):
    attention = AttentionSpec(block_size=BLOCK, num_kv_heads=8, head_size=128, dtype=torch.float16)
    group = KVCacheGroup(
        kv_cache_specs={"attention": attention},
        manager_config=ManagerConfig(FullAttentionManager, FullAttentionManager.Params()),
        block_size=BLOCK,
    )
    with_null_block = capacity // BLOCK + 1
    return KVCacheConfig(num_blocks=with_null_block, kv_cache_tensors=[], kv_cache_groups=[group])


class Driver:
    def __init__(self, capacity):
        self.manager = KVCacheManager(
            cache_config(capacity),
            max_model_len=MAX_LENGTH,
            scheduler_block_size=BLOCK,
            hash_block_size=BLOCK,
        )

    def prefill(self, name, prompt):
        request = Request(name, prompt, SAMPLING, pooling_params=None, block_hasher=HASHER)
        hit_blocks, reused, _ = self.manager.get_computed_blocks(request)
        if self.manager.allocate_slots(request, len(prompt) - reused, reused, hit_blocks) is None:
            raise MemoryError("vLLM has no room for a prompt")
        request.num_computed_tokens = len(prompt)
        return request, reused

    async def serve(self, prompt):
        request, reused = self.prefill("only", prompt)
        self.manager.free(request)
        return reused

    async def decoding(self, prompts, steps):
        running = [self.prefill(f"row {row}", prompt)[0] for row, prompt in enumerate(prompts)]
        allocate = self.manager.allocate_slots

        async def step(sample):
            self.manager.new_step_starts()
            for row, request in enumerate(running):
                request.append_output_token_ids(sample[row])
                if allocate(request, 1) is None:
                    raise MemoryError("vLLM has no room for a step")
                request.num_computed_tokens += 1

        return step


def opened(capacity, rows=1, longest=None):
    return contextlib.nullcontext(Driver(capacity))
