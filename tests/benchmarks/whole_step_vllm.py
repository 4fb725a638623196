"""Drives vLLM 0.35's Scheduler as its engine core does, with its default SHA-256 block hashes.

It keeps no statistics. The worker's block tables, and the front end that takes each step's outputs
to the clients, are left out: `read` changes nothing here.
"""

import contextlib
import functools
import itertools
import json
import tempfile
from pathlib import Path

from bookkeeping_method import BLOCK, MAX_LENGTH, VOCABULARY
from peer_vllm import HASHER, cache_config
from vllm import SamplingParams
from vllm import config as configs
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager


@functools.cache
def model_config():
    fields = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    fields |= {"vocab_size": VOCABULARY + 1, "max_position_embeddings": MAX_LENGTH}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        return configs.ModelConfig(folder, skip_tokenizer_init=True, dtype="float32")


@functools.cache
def sampling_settings(stop_token):
    """By an answer's length. The front end makes these, so they are not on the clock."""
    settings = {count: SamplingParams(max_tokens=count) for count in range(1, 2048)}
    for sampling in settings.values():
        sampling.update_from_generation_config({}, stop_token)
    return settings


class Driver:
    def __init__(self, capacity, rows, step_tokens, stop_token):
        config = configs.VllmConfig(
            model_config=model_config(),
            scheduler_config=configs.SchedulerConfig(
                max_num_seqs=rows,
                max_num_batched_tokens=step_tokens,
                max_model_len=MAX_LENGTH,
                is_encoder_decoder=False,
                async_scheduling=False,
            ),
            cache_config=configs.CacheConfig(block_size=BLOCK),
            device_config=configs.DeviceConfig("cpu"),
        )
        cache = cache_config(capacity)
        config.cache_config.num_gpu_blocks, config.cache_config.block_size = cache.num_blocks, BLOCK
        self.scheduler = Scheduler(config, cache, StructuredOutputManager(config), BLOCK, BLOCK)
        self.names = map(str, itertools.count())
        self.settings = sampling_settings(stop_token)

    def submit(self, prompt, new_tokens):
        sampling = self.settings[new_tokens]
        request = Request(next(self.names), prompt, sampling, None, block_hasher=HASHER)
        self.scheduler.add_request(request)

    async def schedule(self):
        self.step = step = self.scheduler.schedule()
        return len(step.num_scheduled_tokens), step.total_num_scheduled_tokens

    def sample(self, tokens):
        names, requests = list(self.step.num_scheduled_tokens), self.scheduler.requests
        sampled = [
            [] if requests[name].num_computed_tokens < requests[name].num_tokens else [token]
            for name, token in zip(names, tokens, strict=False)
        ]
        self.output = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)

    async def report(self):
        before = len(self.scheduler.requests)
        self.scheduler.update_from_output(self.step, self.output)
        return before - len(self.scheduler.requests)


def opened(capacity, rows, step_tokens, stop_token, read):
    return contextlib.nullcontext(Driver(capacity, rows, step_tokens, stop_token))
