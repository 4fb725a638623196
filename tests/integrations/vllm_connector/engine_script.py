"""Drives a real vLLM engine for test_vllm_engine.py, and writes what it saw as JSON.

usage: engine_script.py fill|reuse FOLDER RANKS
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

BLOCK = 32
BLOCKS = 22  # Two long requests leave too few for the prompt of a preempted third.
PROMPT_TOKENS = 5 * BLOCK + 7


def prompt(seed, salt=None):
    tokens = random.Random(seed).choices(range(3, 256), k=PROMPT_TOKENS)
    return {"prompt_token_ids": tokens} | ({"cache_salt": salt} if salt else {})


def make_model(folder, positions=512):
    """Large random weights, so that every token depends on the whole of its KV."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=256,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=positions,
        initializer_range=0.2,
    )
    LlamaForCausalLM(config).save_pretrained(folder)


class Engine:
    def __init__(self, folder, ranks):
        from vllm import LLM
        from vllm.config import KVTransferConfig

        tensor, pipeline = map(int, ranks.split("x"))
        self.llm = LLM(
            str(folder / "model"),
            skip_tokenizer_init=True,
            dtype="float32",
            enforce_eager=True,
            tensor_parallel_size=tensor,
            pipeline_parallel_size=pipeline,
            max_model_len=512,
            max_num_seqs=4,
            max_num_batched_tokens=128,
            kv_cache_memory_bytes=1 << 24,
            num_gpu_blocks_override=BLOCKS,
            gpu_memory_utilization=0.05,
            block_size=BLOCK,
            kv_transfer_config=KVTransferConfig(
                kv_connector="KVFlowConnector",
                kv_connector_module_path="kvflow.integrations.vllm",
                kv_role="kv_both",
                kv_connector_extra_config={
                    "host_size": "8k tokens",
                    "disk_path": str(folder / "pages"),
                    "disk_size": "64MiB",
                    "io_timeout": 30,
                },
            ),
        )
        self.engine = self.llm.llm_engine
        self.core = self.engine.engine_core.engine_core
        self.scheduler = self.core.scheduler
        self.tiers = self.scheduler.connector._planner.tiers

    def sampling(self, tokens):
        from vllm import SamplingParams

        return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)

    def generate(self, prompts, tokens=8):
        results = self.llm.generate(prompts, self.sampling(tokens), use_tqdm=False)
        self.settle()
        return [
            {"cached": one.num_cached_tokens, "tokens": list(one.outputs[0].token_ids)}
            for one in results
        ]

    def disks(self):
        return [rank["disk"] for rank in self.tiers._counters]

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "the engine is stuck"
            self.engine.step()
            time.sleep(0.001)

    def settle(self):
        """Afterwards nothing is held, in vLLM's pool or on any rank."""
        self.until(lambda: not self.scheduler.has_requests() and not self.core.batch_queue)
        assert self.tiers.host.held == 0
        assert self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == BLOCKS - 1

    def abort_when(self, status, seed):
        """Returns whether the request was seen in that status."""
        name = self.engine.add_request(f"abort-{seed}", prompt(seed), self.sampling(200))
        request = self.scheduler.requests[name]
        self.engine.step()
        self.until(lambda: request.status.name == status or request.is_finished())
        seen = request.status.name == status
        self.engine.abort_request([f"abort-{seed}"])
        self.settle()
        return seen and request.is_finished()

    def count_preemptions(self, prompts, tokens):
        """Also returns how many loads went to requests that had been preempted."""
        connector, loads = self.scheduler.connector, []
        allocated = connector.update_state_after_alloc

        def spy(request, blocks, tokens_to_load):
            loads.append((request.num_preemptions, tokens_to_load))
            allocated(request, blocks, tokens_to_load)

        connector.update_state_after_alloc = spy
        results = self.generate(prompts, tokens)
        return results, [tokens for preemptions, tokens in loads if preemptions]


def fill(engine):
    """One at a time, so that nothing is preempted."""
    seen = {"cold": [engine.generate([prompt(seed)])[0] for seed in range(5)]}
    seen["long"] = [engine.generate([prompt(seed)], 120)[0] for seed in range(10, 14)]
    assert {disk.usage.pages for disk in engine.disks()} == {5 * 5 + 4 * 8}
    return seen


def damage(folder):
    """Only the last rank's pages, so that the ranks disagree."""
    path = max(folder.glob("pages/*/kvflow.pages"))
    with path.open("r+b") as pages:
        pages.write(random.Random(0).randbytes(path.stat().st_size))


def reuse(engine, folder):
    seen = {"restored": engine.generate([prompt(0)])[0]}
    seen["salted"] = engine.generate([prompt(1, "another tenant")])[0]
    seen["aborted"] = [
        engine.abort_when(status, seed)
        for seed, status in [(1, "WAITING"), (2, "WAITING_FOR_REMOTE_KVS"), (3, "RUNNING")]
    ]
    damage(folder)
    seen["damaged"] = engine.generate([prompt(4)])[0]
    seen["disk_errors"] = [disk.errors for disk in engine.disks()]

    assert engine.llm.reset_prefix_cache()
    seen["from_host"] = engine.generate([prompt(0)])[0]
    assert engine.llm.reset_prefix_cache(reset_connector=True)
    seen["cleared"] = engine.generate([prompt(0)])[0]

    engine.llm.generate([prompt(5)], engine.sampling(1), use_tqdm=False)  # Its save has not ended.
    seen["reset_at_once"] = engine.llm.reset_prefix_cache()
    engine.llm.generate([prompt(6)], engine.sampling(1), use_tqdm=False)
    engine.llm.sleep(reset_connector=False)
    engine.llm.wake_up()
    seen["kept"] = [engine.generate([prompt(seed)])[0]["cached"] for seed in (5, 6)]
    engine.llm.generate([prompt(7)], engine.sampling(1), use_tqdm=False)
    engine.llm.sleep()
    engine.llm.wake_up()
    seen["kept"].append(engine.generate([prompt(7)])[0]["cached"])

    crowd = [prompt(seed) for seed in range(10, 14)]
    seen["crowded"], seen["loads_after_preemption"] = engine.count_preemptions(crowd, 120)
    return seen


if __name__ == "__main__":
    phase, folder, ranks = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
    if phase == "fill":
        make_model(folder / "model")
    engine = Engine(folder, ranks)
    seen = fill(engine) if phase == "fill" else reuse(engine, folder)
    (folder / f"{phase}.json").write_text(json.dumps(seen))
    if phase == "fill" and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)  # No shutdown hook gets to write anything.
