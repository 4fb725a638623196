"""Drives kvflow's Scheduler with its default settings, and makes each step's kernel tables."""

import asyncio
import contextlib

import numpy as np
from bookkeeping_kvflow import meta_config

import kvflow


async def read_all(generation):
    async for _ in generation:
        pass


class Driver:
    def __init__(self, stop_token, readers):
        self.stop_tokens, self.readers, self.finished = [stop_token], readers, 0

    def on_status(self, generation):
        self.finished += generation.status == "finished"

    def submit(self, prompt, new_tokens):
        generation = self.scheduler.submit(
            prompt, max_new_tokens=new_tokens, stop_tokens=self.stop_tokens
        )
        if self.readers is not None:
            self.readers.append(asyncio.create_task(read_all(generation)))

    async def schedule(self):
        self.step = step = await self.scheduler.next_step()
        step.batch.tables(0)
        return len(step), len(step.tokens)

    def sample(self, tokens):
        self.sampled = tokens[: np.count_nonzero(self.step.samples)]

    async def report(self):
        self.finished = 0
        await self.step.report(self.sampled)
        return self.finished


@contextlib.asynccontextmanager
async def opened(capacity, rows, step_tokens, stop_token, read):
    driver = Driver(stop_token, [] if read else None)
    limits = {"max_batch_size": rows, "max_batch_tokens": step_tokens}
    async with (
        kvflow.KVCacheManager(meta_config(capacity)) as manager,
        kvflow.Scheduler(manager, on_status=driver.on_status, **limits) as driver.scheduler,
    ):
        yield driver
        for reader in driver.readers or ():
            reader.cancel()
