"""vLLM's Triton kernels on kvflow's pools and tables: in Triton's interpreter, or on a GPU."""

import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import attrs
import pytest

import kvflow

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("vllm", "triton"))), reason="needs vLLM and Triton"
)

FULL = kvflow.Attention(kv_heads=2, head_dim=32, dtype="float16")
WINDOW = attrs.evolve(FULL, window=20)
STATE = kvflow.Recurrent(state_bytes=8192)
# The second round's prompts hit the first's: one inside a block, and one to its end.
ROUNDS = [[(1, 45), (2, 5)], [(1, 27), (2, 5)]]
EXACT = 5e-3  # The rounding of float16.


def in_worker(settings, *arguments):
    os.environ.update(settings)
    import triton_engine

    return triton_engine.run(*arguments)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def serve(request):
    """Gives the largest error against dense attention, and the tokens that were reused."""
    settings = {"VLLM_NO_USAGE_STATS": "1"}
    if request.param == "cpu":  # With no GPU visible, vLLM keeps Triton on without a driver.
        settings |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

    def serve(*layers, rounds=ROUNDS, graph=False, **options):
        options = {"device": request.param, "device_size": "1MiB", "max_chunk_tokens": 21} | options
        config = kvflow.Config(kvflow.ModelSpec("test", layers), **options)
        return worker.submit(in_worker, settings, config, rounds, graph).result()

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        yield serve


@pytest.mark.parametrize(("layout", "block"), [("NHD", 16), ("HND", 16), ("NHD", 1)])
def test_chunked_prefill_decode_and_reuse(serve, layout, block):
    error, reused = serve(FULL, FULL, layout=layout, tokens_per_block=block)
    assert error < EXACT
    assert reused == 26 + 4


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_a_window_beside_full_attention(serve, layout):
    error, reused = serve(WINDOW, FULL, layout=layout, rounds=[[(1, 70)], [(1, 70)]])
    assert error < EXACT
    assert reused == 69


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_fp8_with_one_scale(serve, layout):
    error, _ = serve(attrs.evolve(FULL, dtype="float8_e4m3fn"), layout=layout)
    assert error < EXACT


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_fp8_with_a_scale_for_each_token_and_head(serve, layout):
    scaled = kvflow.Attention(
        2, 32, dtype="float8_e4m3fn", values_per_scale=32, scale_dtype="float32"
    )
    error, _ = serve(scaled, scaled, layout=layout, rounds=[[(1, 25)], [(1, 20)]])
    assert error < 0.3  # Here the kernel rounds to three bits. A wrong page gives more than 2.


def test_latent_attention(serve):
    latent = kvflow.LatentAttention(dim=48, dtype="float32")
    error, _ = serve(latent, latent, rounds=[[(1, 19)], [(1, 19)]])
    assert error < EXACT


def test_pages_that_come_back_from_the_host(serve):
    rounds = [[(1, 30)], [(2, 30)], [(3, 30)], [(1, 30)]]
    error, reused = serve(FULL, rounds=rounds, device_size="64 tokens", host_size="1MiB")
    assert error < EXACT
    assert reused == 29


def test_a_hybrid_whose_slabs_pass_from_state_to_attention(serve):
    rounds = [[(seed, 3 + 11 * (seed % 3))] for seed in range(6)]
    error, _ = serve(STATE, FULL, rounds=rounds, device_size="64KiB")
    assert error < EXACT


@pytest.mark.parametrize("layers", [[FULL], [WINDOW, STATE]], ids=["full", "window and state"])
def test_a_graphs_padded_batch(serve, layers):
    error, _ = serve(*layers, rounds=[[(1, 50), (2, 5)]], graph=True)
    assert error < EXACT
