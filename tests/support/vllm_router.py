"""Decodes KV event batches with vLLM's own types, and prints what it understood."""

import json
import sys

import msgspec
from vllm.distributed.kv_events import BlockStored, KVEventBatch
from vllm.v1.kv_cache_interface import KVCacheSpecKind

batches = [
    msgspec.msgpack.decode(bytes.fromhex(batch), type=KVEventBatch)
    for batch in json.load(sys.stdin)
]
events = [event for batch in batches for event in batch.events]
kinds = {KVCacheSpecKind(one.kv_cache_spec_kind) for one in events if isinstance(one, BlockStored)}
ranks = {batch.data_parallel_rank for batch in batches}
found = {"events": events, "kinds": sorted(kinds), "ranks": sorted(ranks)}
print(msgspec.json.encode(found).decode())
