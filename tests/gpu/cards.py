"""One way to run torch code on streams and in graphs: on a GPU, the stand-in driver or the cpu."""

import contextlib
import time
import types

import numpy as np
import pytest

import kvflow

try:
    import torch
except ImportError:
    torch = None

BLOCK, WIDTH, MAX_LENGTH = 16, 256, 128
PAGE_BYTES = 2 * BLOCK * WIDTH * 4


class Cpu:
    """Work runs at once, so there is no race here: this checks the tests' own logic."""

    name = torch_device = "cpu"

    def stream(self):
        return None

    def tensor(self, view):
        return torch.from_dlpack(view)

    def launch(self, stream, work):
        work()

    def dawdle(self):
        """Within launched work, takes a few milliseconds."""

    def synchronize(self, stream):
        pass

    def close(self):
        pass

    @contextlib.contextmanager
    def capture(self, work):
        """Captures `work` until the block ends. Gives the function that replays it on a stream."""
        yield lambda stream: self.launch(stream, work)


class StandIn(Cpu):
    name = "cuda:0"

    def __init__(self, driver):
        self._driver, self._launched, self._errors = driver, [], []

    def stream(self):
        return self._driver.stream()

    def tensor(self, view):
        on_host = types.SimpleNamespace(
            __array_interface__=view.__cuda_array_interface__, view=view
        )
        return torch.from_numpy(np.asarray(on_host))

    def launch(self, stream, work):
        # Work is kept until the end: like a real host function, it may not free device memory.
        index = len(self._launched)
        self._launched.append(work)

        def run():
            try:
                self._launched[index]()
            except Exception as error:
                self._errors.append(repr(error))

        stream.call(run)

    def close(self):
        self._launched.clear()

    def dawdle(self):
        time.sleep(0.002)

    def synchronize(self, stream):
        stream.synchronize()
        assert not self._errors

    @contextlib.contextmanager
    def capture(self, work):
        capturing = self.stream()
        capturing.capture()
        with super().capture(work) as replay:
            yield replay
        capturing.capture(False)


class Gpu(Cpu):
    name = torch_device = "cuda:0"

    def stream(self):
        return torch.cuda.Stream()

    def launch(self, stream, work):
        with torch.cuda.stream(stream):
            work()

    def dawdle(self):
        torch.cuda._sleep(5_000_000)  # In cycles.

    def synchronize(self, stream):
        stream.synchronize()

    @contextlib.contextmanager
    def capture(self, work):
        graph = torch.cuda.CUDAGraph()
        # The default and strictest mode: a careless call on any thread makes the capture fail.
        with torch.cuda.graph(graph, capture_error_mode="global"):
            work()
            yield lambda stream: self.launch(stream, graph.replay)


def card_for(device_name, request):
    if request.node.get_closest_marker("gpu"):
        if torch is None or not torch.cuda.is_available():
            pytest.fail("this test needs a torch that can use the GPU", pytrace=False)
        return Gpu()
    if torch is None:
        pytest.skip("needs torch")
    if device_name == "cpu":
        return Cpu()
    return StandIn(request.getfixturevalue("driver"))


def config_for(card, pages, host_pages, hybrid=False, **options):
    state = [kvflow.Recurrent(PAGE_BYTES)] if hybrid else []
    model = kvflow.ModelSpec("test", [kvflow.Attention(1, WIDTH, dtype="float32"), *state])
    sizes = {"device_size": pages * PAGE_BYTES, "host_size": host_pages * PAGE_BYTES}
    return kvflow.Config(model, device=card.name, eviction="lru", **sizes | options)


class Model:
    """Writes what only its prompt's number and the position give, and checks all that it reads.

    Like a kernel that loads whole pages, it also minds a NaN past the row's end.
    No step waits for the device, so passes pile up on the stream as a real engine's do.
    """

    def __init__(self, card, manager, stream):
        self.card, self.manager, self.stream = card, manager, stream
        self._pool = card.tensor(manager.pool(0))
        hybrid = len(manager.config.model.layers) > 1
        self._states = card.tensor(manager.pool(1)) if hybrid else None
        self._number = torch.zeros((), device=card.torch_device)
        self._counts = torch.zeros(2, dtype=torch.int64, device=card.torch_device)
        if isinstance(card, Gpu):
            torch.cuda.synchronize()

    def new_batch(self, cache):
        sizes = {"max_rows": 2, "max_tokens": MAX_LENGTH, "max_length": MAX_LENGTH}
        return self.manager.batch([cache], **sizes)

    def forward_pass(self, batch, slow=False):
        """The first row's step, through the tables on the device. It can be captured."""
        tables, pool = batch.tables(0, on_device=True), self._pool
        views = tables.write_slots, tables.positions, tables.lengths, tables.page_table
        slots, positions, lengths, pages = map(self.card.tensor, views)
        if self._states is not None:
            state_page = self.card.tensor(batch.tables(1, on_device=True).write_slots)[:1]

        def work():
            if slow:
                self.card.dawdle()
            written = self._number * MAX_LENGTH + positions
            pool[slots // BLOCK, :, slots % BLOCK] = written[:, None, None, None]
            if self._states is not None:
                self._states.index_fill_(0, state_page, 0xFF)  # As float32, a NaN.
            if slow:
                self.card.dawdle()
            read = pool[pages[0].long()].transpose(1, 2).flatten(0, 1).flatten(1)
            places = torch.arange(len(read), device=read.device)
            wrong = (read != (self._number * MAX_LENGTH + places)[:, None]).any(1)
            within = places < lengths[0]
            in_named_page = places // BLOCK * BLOCK < lengths[0]
            wrong = (wrong & within) | (read.isnan().any(1) & in_named_page)
            self._counts += torch.stack([within.sum(), wrong.sum()])

        return work

    def select(self, number):
        self.card.launch(self.stream, lambda: self._number.fill_(number))

    def step(self, batch, number, slow=False):
        self.select(number)
        self.card.launch(self.stream, self.forward_pass(batch, slow))

    async def prefill(self, number, length):
        """Returns the tokens that were reused."""
        tokens = [number] * length
        async with self.manager.request(tokens, stream=self.stream) as cache:
            batch = self.new_batch(cache)
            await batch.reserve(length - cache.reused_tokens)
            self.step(batch, number)
            await cache.commit(tokens[cache.reused_tokens :])
        return cache.reused_tokens

    def tokens_read_and_wrong(self):
        self.card.synchronize(self.stream)
        return tuple(self._counts.tolist())
