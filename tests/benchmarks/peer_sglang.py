"""Drives SGLang 1.0.1's default Rust radix tree and its paged allocator.

The calls are those of its prefill and of `UnifiedRadixCache.checkpoint_into_tree`. Its request and
scheduler objects are left out, which is in its favour. So is that its decode step shares nothing:
SGLang puts generated tokens in the tree only when a request ends.
"""

import contextlib
import importlib.util
import sys
from array import array
from unittest import mock

import torch
import transformers.utils
from bookkeeping_method import BLOCK, MAX_LENGTH

# Only its vision models use torchvision, but it imports it regardless. transformers is asked
# first, because it remembers the answer and must not find the stand-in.
if not (transformers.utils.is_torchvision_available() or importlib.util.find_spec("torchvision")):
    _PARTS = "io transforms transforms.functional transforms.v2 transforms.v2.functional"
    _NAMES = ["torchvision", *(f"torchvision.{part}" for part in _PARTS.split())]
    sys.modules.update(dict.fromkeys(_NAMES, mock.MagicMock(__spec__=None)))

from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.kv.plan import TREE_TOKEN, TreeSlot
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache


class Driver:
    def __init__(self, capacity, rows, longest):
        self.allocator = PagedTokenToKVPoolAllocator(
            size=capacity,
            page_size=BLOCK,
            dtype=torch.float16,
            device="cpu",
            kvcache=None,
            need_sort=False,
        )
        self.allocator.use_triton_kernels = False  # They need a GPU.
        self.tree = UnifiedRadixCache(
            CacheInitParams(
                disable=False,
                req_to_token_pool=None,
                token_to_kv_pool_allocator=self.allocator,
                page_size=BLOCK,
                tree_slots=(TreeSlot(component="FULL", family=TREE_TOKEN),),
                tree_core_backend="rust",
            )
        )
        if self.tree._tree_core_backend != "rust":
            raise RuntimeError("SGLang did not load its Rust tree")
        self.req_to_token = torch.zeros(rows, longest, dtype=torch.int32)

    def allocate(self, ids, slots):
        """Fills `slots` with the hit and new pages. Returns the hit's length and its lock."""
        hit = self.tree.match_prefix(MatchPrefixParams(key=RadixKey(ids, limit=len(ids) - 1)))
        reused, lock = hit.device_prefix_len, self.tree.lock(hit.last_device_node)
        if reused:
            slots[:reused] = self.tree.path_device_indices(hit.last_device_node)
        wanted = len(ids) - reused + -len(ids) % BLOCK
        missing = wanted - self.allocator.available_size()
        if missing > 0:
            self.tree.evict(EvictParams(num_tokens=missing))
        slots[reused : reused + wanted] = self.allocator.alloc(wanted)
        return reused, lock

    def checkpoint(self, ids, slots, reused, lock):
        """Shares the whole blocks, points `slots` at the tree's pages, and moves the lock."""
        whole = len(ids) - len(ids) % BLOCK
        inserted = self.tree.insert(
            InsertParams(
                key=RadixKey(ids[:whole]),
                value=slots[:whole].to(torch.int64),
                prev_prefix_len=reused,
            )
        )
        slots[reused:whole] = self.tree.path_device_indices(inserted.last_device_node)[reused:]
        self.tree.unlock(lock)
        return self.tree.lock(inserted.last_device_node)

    async def serve(self, prompt):
        ids, slots = array("q", prompt), self.req_to_token[0]
        reused, lock = self.allocate(ids, slots)
        lock = self.checkpoint(ids, slots, reused, lock)
        if partial := len(ids) % BLOCK:
            whole = len(ids) - partial
            self.allocator.free_segment(slots[whole : len(ids)], start_pos=whole)
        self.tree.unlock(lock)
        return reused

    async def decoding(self, prompts, steps):
        sequences = [array("q", prompt) for prompt in prompts]
        for ids, slots in zip(sequences, self.req_to_token, strict=True):
            self.checkpoint(ids, slots, *self.allocate(ids, slots))
        rows = torch.arange(len(sequences))
        lengths = torch.tensor([len(ids) for ids in sequences])

        async def step(sample):
            for ids, token in zip(sequences, sample, strict=True):
                ids.append(token)
            last_slots, positions = self.req_to_token[rows, lengths - 1], lengths.clone()
            lengths.add_(1)
            new_slots = self.allocator.alloc_decode(lengths, lengths, last_slots)
            self.req_to_token[rows, positions] = new_slots.int()

        return step


def opened(capacity, rows=1, longest=MAX_LENGTH):
    return contextlib.nullcontext(Driver(capacity, rows, longest))
