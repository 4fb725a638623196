"""A prefill and a decode instance of `vllm serve`, driven as vLLM's proxies drive them."""

import contextlib
import importlib.util
import json
import os
import random
import signal
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import servers
from engine_script import make_model
from test_vllm_engine import ENVIRONMENT

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed"),
    pytest.mark.timeout(1800),
]

PROMPTS, TOKENS, BLOCK = 100, 1900, 32
OPTIONS = (
    f"--host {servers.HOST} --served-model-name tiny --skip-tokenizer-init --dtype float32 "
    f"--enforce-eager --max-model-len 2048 --max-num-seqs 4 --block-size {BLOCK} "
    "--kv-cache-memory-bytes 67108864 --gpu-memory-utilization 0.05"
)


class Instance:
    def __init__(self, stack, folder, role, url):
        [port] = servers.free_ports(1)
        self.url, self.log = f"http://{servers.HOST}:{port}", folder / f"{role}.log"
        connector = {
            "kv_connector": "KVFlowConnector",
            "kv_connector_module_path": "kvflow.integrations.vllm",
            "kv_role": role,
            "kv_connector_extra_config": {
                "host_size": "64MiB",
                "remote_url": url,
                "io_timeout": 20,
                "handoff_timeout": 60,
            },
        }
        serve = [sys.executable, "-Pm", "vllm.entrypoints.cli.main", "serve", folder / "model"]
        self._process = subprocess.Popen(
            [
                *serve,
                *OPTIONS.split(),
                f"--port={port}",
                "--kv-transfer-config",
                json.dumps(connector),
            ],
            env=os.environ
            | ENVIRONMENT
            | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_SERVER_DEV_MODE": "1"},
            stdout=stack.enter_context(self.log.open("w")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        stack.callback(self._kill)

    def _kill(self):
        with contextlib.suppress(ProcessLookupError):  # It would hide why a start failed.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def wait_until_ready(self):
        while True:
            assert self._process.poll() is None, self.log.read_text()[-6000:]
            with contextlib.suppress(OSError):
                return self.call("health")
            time.sleep(0.5)

    def call(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(urllib.request.Request(f"{self.url}/{path}", data, headers)) as answer:
            return answer.read().decode()

    def complete(self, prompt, tokens, params=None):
        body = {"model": "tiny", "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        more = {"ignore_eos": True, "return_token_ids": True, "kv_transfer_params": params}
        return json.loads(self.call("v1/completions", body | more))

    def metric(self, name, label=""):
        lines = self.call("metrics").splitlines()
        own = [line for line in lines if line.startswith(f"vllm:{name}{{") and label in line]
        return sum(float(line.split()[-1]) for line in own)


def test_every_prompt_reaches_the_decoder_whole_and_is_right_without_the_store(tmp_path):
    make_model(tmp_path / "model", positions=2048)
    prompts = [random.Random(seed).choices(range(3, 256), k=TOKENS) for seed in range(PROMPTS)]

    def proxy(prompt):
        asked = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None}
        params = prefill.complete(prompt, 1, asked)["kv_transfer_params"]
        return decode.complete(prompt, 8, params)["choices"][0]["token_ids"]

    with contextlib.ExitStack() as stack:
        store = stack.enter_context(servers.server())
        prefill = Instance(stack, tmp_path, "kv_producer", store.url)
        decode = Instance(stack, tmp_path, "kv_consumer", store.url)
        for instance in (prefill, decode):
            instance.wait_until_ready()
            assert "kvflow is ready" in instance.log.read_text()
        clients = stack.enter_context(ThreadPoolExecutor(4))
        handed_over = list(clients.map(proxy, prompts))
        whole = PROMPTS * (TOKENS // BLOCK * BLOCK)
        assert decode.metric("external_prefix_cache_hits_total") == whole
        assert decode.metric("kvflow_hit_tokens_total", "remote") == whole
        assert decode.metric("kvflow_handoffs_total", "whole") == PROMPTS

        store.kill()
        assert json.loads(decode.call("reset_prefix_cache?reset_external=true", {}))["success"]
        computed = list(clients.map(proxy, prompts))
        assert decode.metric("external_prefix_cache_hits_total") == whole
        assert decode.metric("kvflow_errors_total", "remote") > 0
        assert computed == handed_over
        assert len(set(map(tuple, computed))) == PROMPTS
