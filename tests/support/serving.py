"""A checked engine loop for the scheduler's tests, whose next token depends on all before it."""

import asyncio
import contextlib
import ctypes
import itertools
import random

import attrs

import kvflow
from kvflow.testing import ControlledDevice, FakeEngine, checked_manager

FULL = kvflow.Attention(kv_heads=1, head_dim=4, dtype="float16")
WINDOW = kvflow.Attention(kv_heads=1, head_dim=4, dtype="float16", window=24, sinks=2)
STATE = kvflow.Recurrent(state_bytes=512)
PAGE = 16 * FULL.bytes_per_token
MODELS = {
    "full": [FULL],
    "window": [WINDOW],
    "recurrent": [STATE],
    "windowed hybrid": [FULL, WINDOW, WINDOW],
    "recurrent hybrid": [FULL, STATE],
    "all kinds": [FULL, WINDOW, STATE],
}
POLICIES = ["guaranteed", "max_utilization"]


def config(pages, model="full", *, host_pages=0, device="cpu", **options):
    return kvflow.Config(
        kvflow.ModelSpec("test", MODELS[model]),
        device=device,
        device_size=(pages + 1) * PAGE,
        host_size=host_pages * PAGE,
        **options,
    )


def prompt(seed, length):
    return random.Random(seed).choices(range(1000), k=length)


def next_token(tokens):
    return hash(tuple(tokens)) % 1000


def expected(tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(tokens) - count :]


class Engine:
    """Checks every byte where there are bytes. Its drafts are right up to a point that varies."""

    def __init__(self, manager, scheduler):
        self.manager, self.scheduler = manager, scheduler
        self.fake = None if manager.device == "meta" else FakeEngine(manager)
        self.sizes = []
        self.on_forward = None

    def filler(self, tokens, rng=None):
        """For `prefilled=`: writes the KV of all but the last token, as a transport would."""
        known = tokens[:-1]

        async def fill(cache):
            await asyncio.sleep(rng.random() / 100 if rng else 0)
            if not self.fake:
                return
            settings = attrs.evolve(self.manager.config, device=ControlledDevice())
            async with kvflow.KVCacheManager(settings) as other, other.request(known) as source:
                await FakeEngine(other).feed(source, known)
                ranges = zip(cache.byte_ranges().tolist(), source.byte_ranges(), strict=True)
                for (destination, size), (address, _) in ranges:
                    ctypes.memmove(destination, int(address), size)

        return fill

    def forward(self, step, previous=None):
        """The arguments of `step.report`."""
        tokens, rows, kept, sampled, accepted, drafts = step.tokens.tolist(), [], [], [], [], []
        for row, index in enumerate(step.carried.tolist() if previous else ()):
            if index >= 0:
                tokens[row] = previous["sampled"][index]
        self.sizes.append((len(step), len(tokens)))
        inputs = iter(tokens)
        columns = step.counts.tolist(), step.samples.tolist(), step.draft_counts.tolist()
        for request, cache, count, samples, guesses in zip(
            step.requests, step.batch.caches, *columns, strict=True
        ):
            row = (request.prompt.tolist() + request.tokens)[: cache.committed_tokens]
            row += itertools.islice(inputs, count)
            end = first = len(row) - guesses
            while end < len(row) and row[end] == next_token(row[:end]):
                end += 1
            rows.append(row)
            kept.append(end - cache.committed_tokens)
            if samples:
                token, *right = expected(row[:end], 1 + self.manager.config.draft_tokens)
                sampled.append(token)
                accepted.append(end - first)
                drafts.append([one + (i == token % 5) for i, one in enumerate(right)])
        if self.on_forward:
            self.on_forward()
        if self.fake:
            scopes = [request.payload or {} for request in step.requests]
            self.fake.forward_batch(step.batch, rows, accepted=kept, scopes=scopes)
        if not self.manager.config.draft_tokens:
            return {"sampled": sampled}
        return {"sampled": sampled, "accepted": accepted, "drafts": drafts}

    async def step(self):
        step = await self.scheduler.next_step()
        await step.report(**self.forward(step))
        return step

    async def finish(self, *generations, overlap=False, most_steps=100_000):
        """Run until these have finished."""

        def done():
            return all(one.finish_reason for one in generations)

        step = None
        while step or not done():
            if step is None:
                step = await self.scheduler.next_step()
                result = self.forward(step)
            following = await step.prepare_next() if overlap and not done() else None
            next_result = following and self.forward(following, result)
            await step.report(**result)
            step, result = following, next_result
            assert len(self.sizes) <= most_steps


@contextlib.asynccontextmanager
async def serving(settings, **options):
    """A scheduler and its engine. Afterwards nothing may be in use."""
    async with (
        checked_manager(settings) as manager,
        kvflow.Scheduler(manager, **options) as scheduler,
    ):
        yield scheduler, Engine(manager, scheduler)
