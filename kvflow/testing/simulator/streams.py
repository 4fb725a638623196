"""Forward passes that run late, as on a GPU, and check every byte that they read."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.batch import Batch
from kvflow.cache import Cache
from kvflow.devices.device import Done, Memory
from kvflow.devices.memory import BackedMemory, Backing
from kvflow.manager import KVCacheManager
from kvflow.model import Attention, LatentAttention, NoCache, Recurrent
from kvflow.testing.device import GARBAGE, ControlledDevice
from kvflow.testing.engine import WrongBytesError, mix, prefix_hashes
from kvflow.testing.simulator.provenance import Bytes, Provenance

_ROOM_TO_GROW = 1 << 20


class Stream:
    """Its passes run in order, at the latest when a fence behind them ends."""

    def __init__(self) -> None:
        self.launched = 0
        self._queue: deque[Callable[[], None]] = deque()

    def launch(self, forward: Callable[[], None]) -> None:
        self.launched += 1
        self._queue.append(forward)

    def run_until(self, count: int) -> None:
        while self.launched - len(self._queue) < count:
            self._queue.popleft()()


class _Heap(Backing):
    """Memory that costs no system call."""

    def __init__(self, size: int) -> None:
        self.reserved = size + _ROOM_TO_GROW
        self._bytes = np.empty(self.reserved, np.uint8)
        self.address = self._bytes.ctypes.data

    def grow(self, size: int, new_size: int) -> None:
        self._bytes[size : min(new_size, _ROOM_TO_GROW // 16)] = 0  # Staging is left untouched.

    def shrink(self, size: int, new_size: int) -> None:
        self._bytes[new_size:size] = GARBAGE

    def free(self) -> None:
        pass


class StreamDevice(ControlledDevice):
    """Its streams are `Stream`s. Unless `late`, a fence runs the passes and is over at once."""

    late = True

    def allocate(self, size: int) -> Memory:
        return BackedMemory(_Heap(size), size)

    def allocate_host(self, size: int) -> Memory:
        return self.allocate(size)

    def fence(self, stream: Any, done: Done) -> bool:
        stream = stream or Stream()
        run_passes = partial(stream.run_until, stream.launched)
        if not (self.late and self.on_start) and self.failure is None:
            run_passes()
            return False

        def ended(error: Any) -> None:
            if error is None:
                run_passes()
            done(error)

        return super().fence(stream, ended)


@attrs.define
class _Buffer:
    """A layer's values or scales, and the columns of a token's content that go there."""

    layer: int
    draft: bool
    scales: bool
    spec: Attention | LatentAttention | Recurrent
    pool: Bytes = attrs.field(init=False)  # By page and, unless recurrent, by token.
    columns: slice = attrs.field(init=False)


@attrs.frozen
class Row:
    """One request's part in a pass."""

    cache: Cache
    provenance: Provenance
    end: int
    """The tokens from here to `reserved_end` are drafts that will be rejected."""
    reserved_end: int


class StreamEngine:
    """FakeEngine's checks, several times as quick, and made when the pass runs."""

    def __init__(self, manager: KVCacheManager, fail: Callable[[Exception], None]) -> None:
        self._manager, self._fail, config = manager, fail, manager.config
        self._block, self._extra = config.tokens_per_block, config.extra_tokens
        self._buffers = [
            _Buffer(layer, bool(draft), scales, spec)
            for draft, model in enumerate((config.model, config.draft_model))
            for layer, spec in enumerate(model.layers if model else ())
            if not isinstance(spec, NoCache)
            for scales in (False, True)[: 2 if getattr(spec, "values_per_scale", None) else 1]
        ]
        width = 0
        for buffer in self._buffers:
            self._view(buffer)
            size = math.prod(buffer.pool.shape[1 if isinstance(buffer.spec, Recurrent) else 2 :])
            buffer.columns, width = slice(width, width + size), width + size
        self._seeds = mix(np.arange(1, 2 + width // 8, dtype=np.uint64))
        self.passes = 0

    def _view(self, buffer: _Buffer) -> None:
        view = self._manager.pool(buffer.layer, draft=buffer.draft, scales=buffer.scales)
        pool = np.asarray(view).view(np.uint8)
        if isinstance(buffer.spec, Attention):
            pool = pool.swapaxes(1, 2 if self._manager.config.layout == "NHD" else 3)
        buffer.pool = pool

    def content(self, tokens: Sequence[int], scope: dict[str, Any]) -> Bytes:
        """By token, its bytes in every buffer."""
        hashes = prefix_hashes(tokens, **scope)
        return mix(hashes[:, None] ^ self._seeds).view(np.uint8)

    def launch(self, stream: Stream, rows: Sequence[Row], batch: Batch | None = None) -> None:
        """Queue a pass, with the tables as they are now: the batch's, or else each cache's."""
        self.passes += 1
        for buffer in self._buffers:
            tables = batch.tables(buffer.layer, draft=buffer.draft).page_table if batch else None
            for index, row in enumerate(rows):
                if tables is None:
                    table = row.cache.page_table(buffer.layer, draft=buffer.draft)
                else:
                    table = tables[index]
                start = row.cache.committed_tokens
                stream.launch(
                    partial(
                        self._run,
                        buffer,
                        self._mapped(buffer, table),
                        row,
                        start,
                        row.provenance.content(),
                    )
                )

    def fill(self, cache: Cache, content: Bytes) -> None:
        """Write what a request that arrives prefilled brings along: whole pages."""
        end = cache.committed_tokens
        for buffer in self._buffers:
            table = self._mapped(buffer, cache.page_table(buffer.layer, draft=buffer.draft))
            own = content[:, buffer.columns]
            if isinstance(buffer.spec, Recurrent):
                buffer.pool[table[0]] = own[end - 1]
                continue
            for first in range(0, end, self._block):
                if table[first // self._block]:
                    self._write(buffer, table, own, first, min(end, first + self._block))

    def _mapped(self, buffer: _Buffer, table: NDArray[np.int32]) -> list[int]:
        pages: list[int] = table.tolist()
        if pages and max(pages) >= len(buffer.pool):
            self._view(buffer)  # The device has grown. While it shrinks, the old view serves.
        return pages

    def _run(self, buffer: _Buffer, table: list[int], row: Row, start: int, content: Bytes) -> None:
        pool, spec, own = buffer.pool, buffer.spec, content[:, buffer.columns]
        try:
            if isinstance(spec, Recurrent):
                if start and pool[table[0]].tobytes() != own[start - 1].tobytes():
                    row.provenance.check(pool[table[0]].reshape(1, -1), start - 1, buffer.columns)
                pool[table[0]] = own[row.end - 1]
                return
            for first, last in _visible(spec, start):
                pages, offset = self._pages(table, first, last), first % self._block
                found = pool[pages]
                size = own.shape[1]
                expected = own[first:last].tobytes()
                if found.tobytes()[offset * size : offset * size + len(expected)] != expected:
                    by_token = found.reshape(-1, size)[offset : offset + last - first]
                    row.provenance.check(by_token, first, buffer.columns)
            self._write(buffer, table, own, start, row.end)
            self._write(buffer, table, None, row.end, row.reserved_end + self._extra)
        except WrongBytesError as error:
            layer = f"{'draft ' * buffer.draft}layer {buffer.layer}"
            where = f"{row.cache.request_id}, in {layer} at position {start},"
            self._fail(WrongBytesError(f"{where} {error}"))

    def _pages(self, table: list[int], first: int, last: int) -> list[int]:
        end = -(-last // self._block)
        pages = table[first // self._block : end]
        if end > len(table) or 0 in pages:
            raise WrongBytesError(f"lacks a page among positions {first} to {last - 1}")
        return pages

    def _write(
        self, buffer: _Buffer, table: list[int], own: Bytes | None, first: int, last: int
    ) -> None:
        """Without `own`, it writes garbage."""
        pool = buffer.pool
        for page in self._pages(table, first, last) if first < last else ():
            offset = first % self._block
            count = min(last - first, self._block - offset)
            target = pool[page, offset : offset + count]
            target[...] = (
                GARBAGE if own is None else own[first : first + count].reshape(target.shape)
            )
            first += count


def _visible(spec: Attention | LatentAttention, position: int) -> list[tuple[int, int]]:
    """The stretches of earlier tokens that the token at `position` attends to."""
    oldest = 0 if spec.window is None else max(0, position + 1 - spec.window)
    stretches = (0, min(spec.sinks, oldest)), (oldest, position)
    return [(first, last) for first, last in stretches if first < last]
