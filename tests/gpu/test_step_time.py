"""How much copies beside a model slow its step. The figures are reported, and not judged."""

import asyncio
import itertools
import statistics
import time

from cards import PAGE_BYTES, Gpu, config_for, torch

import kvflow

LAYERS, STEPS = 16, 30


class Steps:
    """Decoding as the GPU sees it: few rows through large weights."""

    def __init__(self, card):
        self._card, self._stream = card, card.stream()
        width, dtype = (4096, torch.float16) if isinstance(card, Gpu) else (128, torch.float32)
        options = {"device": card.torch_device, "dtype": dtype}
        self._weights = torch.randn(LAYERS, width, width, **options) * width**-0.5
        self._input = torch.randn(64, width, **options)
        self.output = torch.empty_like(self._input)
        self.output.sum().item()  # Waits for the default stream.

    def _step(self):
        hidden = self._input
        for weight in self._weights:
            hidden = torch.tanh(hidden @ weight)
        self.output.copy_(hidden)

    def median_seconds(self):
        times = []
        for _ in range(STEPS):
            start = time.perf_counter()
            self._card.launch(self._stream, self._step)
            self._card.synchronize(self._stream)
            times.append(time.perf_counter() - start)
        return statistics.median(times)


async def test_a_step_alone_and_beside_copies(card, capsys):
    pages = 4096 if isinstance(card, Gpu) else 64
    length, steps = 16 * pages, Steps(card)
    config = config_for(card, pages + 4, 3 * pages, max_chunk_tokens=length)
    async with kvflow.KVCacheManager(config) as manager:

        async def bring_to_the_device(number):
            async with manager.request([number] * length) as cache:
                await cache.reserve(length - cache.reused_tokens)
                await cache.commit([number] * (length - cache.reused_tokens))

        def loaded():
            return manager.stats().tiers["host"].bytes_read

        for number in (0, 1, 0):
            await bring_to_the_device(number)
        alone, expected = steps.median_seconds(), steps.output.clone()

        before, start = loaded(), time.perf_counter()
        timing = asyncio.ensure_future(asyncio.to_thread(steps.median_seconds))
        for number in itertools.cycle((1, 0)):
            await bring_to_the_device(number)
            await asyncio.sleep(0)
            if timing.done():
                break
        moved, seconds = loaded() - before, time.perf_counter() - start

    assert moved >= pages // 2 * PAGE_BYTES
    assert torch.equal(steps.output, expected)
    if isinstance(card, Gpu):
        with capsys.disabled():
            print(
                f"\n{torch.cuda.get_device_name()}: a step takes {alone * 1e3:.2f} ms alone, and "
                f"{timing.result() * 1e3:.2f} ms beside loads of {moved / seconds / 1e9:.1f} GB/s"
            )
