"""A manager and its workers in one event loop, with messages that pass through msgpack."""

import asyncio
import contextlib
import types

import attrs
import msgspec
from rigs import config_of

import kvflow
from kvflow.testing import FakeEngine, checked_manager

TWO_HEADS = kvflow.Attention(kv_heads=2, head_dim=4, dtype="float16")


def carried(message):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message))


class Cluster(FakeEngine):
    """An engine whose passes run on every rank, where each shard has bytes of its own."""

    def __init__(self, manager, ranks, workers):
        super().__init__(manager)
        self.manager, self.ranks, self.workers = manager, ranks, workers
        self.silent = set()

    def forward(self, cache, tokens, **scope):
        for rank, worker in enumerate(self.workers):
            side = types.SimpleNamespace(config=worker.config, pool=worker.pool, device="cpu")
            FakeEngine(side).forward(cache, tokens, adapter=str(rank), **scope)

    def exchange(self, *batch):
        orders = carried(self.ranks.orders(*batch))
        for rank, worker in enumerate(self.workers):
            if rank not in self.silent:
                with contextlib.suppress(kvflow.DeviceError):  # The report tells of it.
                    worker.execute(orders)
                self.ranks.accept([carried(worker.report())])
        return orders

    async def pump(self):
        with contextlib.suppress(kvflow.DeviceError):
            while True:
                if self.ranks.busy:
                    self.exchange()
                await asyncio.sleep(0.0005)


@contextlib.asynccontextmanager
async def cluster(
    *layers, folder=None, devices=("cpu", "cpu"), tensors=None, ranks=None, **options
):
    whole, configs = config_of(*layers or [TWO_HEADS], **options), []
    for rank, device in enumerate(devices):
        model = whole.model.shard(tensor_parallel=len(devices), tensor_rank=rank)
        disk = {"disk_path": folder / str(rank), "disk_size": "4MiB"} if folder else {}
        configs.append(attrs.evolve(whole, model=model, device=device, **disk))
    ranks = ranks or kvflow.Ranks(len(devices))
    async with contextlib.AsyncExitStack() as stack:
        workers = [
            await stack.enter_async_context(kvflow.Worker(one, rank, tensors=tensors and tensors()))
            for rank, one in enumerate(configs)
        ]
        pumps = []
        stack.callback(lambda: pumps[0].cancel())
        manager = await stack.enter_async_context(checked_manager(configs[0], ranks=ranks))
        engine = Cluster(manager, ranks, workers)
        pumps.append(asyncio.create_task(engine.pump()))
        yield manager, engine
