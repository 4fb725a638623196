"""Forward passes that run late, as on a GPU, and check every byte that they read."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence, Sized
from functools import partial
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.batch import Batch
from kvflow.cache import Cache
from kvflow.devices.device import Done, Memory, Route, Spans
from kvflow.devices.memory import BackedMemory, Backing
from kvflow.manager import KVCacheManager
from kvflow.testing.arrays import Array, arrays_of
from kvflow.testing.device import GARBAGE, ControlledDevice
from kvflow.testing.engine import WrongBytesError, encoder_hashes, mix, prefix_hashes
from kvflow.testing.simulator.provenance import Bytes, Provenance
from kvflow.worker import Worker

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
    pages: Memory | None = None
    """The memory of the device's tier."""

    def allocate(self, size: int) -> Memory:
        memory = self.allocate_host(size)
        if self.pages is None:
            self.pages, self._end = memory, memory.address + size + _ROOM_TO_GROW
        return memory

    def allocate_host(self, size: int) -> Memory:
        return BackedMemory(_Heap(size), size)

    def copy(self, route: Route, spans: Spans, done: Done) -> bool:
        unmapped = range(self.pages.address + self.pages.size, self._end) if self.pages else ()
        if any(address in unmapped for address in spans[:, :2].ravel().tolist()):
            raise WrongBytesError("a copy touches device memory that is not mapped")
        return super().copy(route, spans, done)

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
    """An array, and the columns of a token's content that go there."""

    array: Array
    pool: Bytes = attrs.field(init=False)  # By page and, unless recurrent, by entry.
    columns: slice = attrs.field(init=False)


@attrs.frozen
class Row:
    """One request's part in a pass."""

    cache: Cache
    provenance: Provenance
    end: int
    """The tokens from here to `reserved_end` are drafts that will be rejected."""
    reserved_end: int


class Part(NamedTuple):
    """One row's work in one buffer."""

    table: NDArray[np.int32]
    row: Row
    start: int
    content: Bytes


class StreamEngine:
    """FakeEngine's checks, several times as quick, and made when the pass runs.

    Of a token's content, each of several `ranks` has columns of its own.
    """

    def __init__(
        self,
        owner: KVCacheManager | Worker,
        fail: Callable[[Exception], None],
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        self._owner, self._fail, config = owner, fail, owner.config
        self._block, self._extra = config.tokens_per_block, config.extra_tokens
        self._encoded = config.model.max_encoder_length or 0
        self._buffers = list(map(_Buffer, arrays_of(config)))
        width = 0
        for buffer in self._buffers:
            self._view(buffer)
            size = math.prod(buffer.pool.shape[1 if buffer.array.kind.recurrent else 2 :])
            buffer.columns = slice(width + rank * size, width + (rank + 1) * size)
            width += ranks * size
        self._seeds = mix(np.arange(1, 2 + width // 8, dtype=np.uint64))

    def _view(self, buffer: _Buffer) -> None:
        array = buffer.array
        view = self._owner.pool(array.layer, scales=array.scales, **array.where)
        buffer.pool = np.asarray(view).view(np.uint8).swapaxes(1, array.token_axis)

    def content(self, tokens: Sequence[int], scope: dict[str, Any]) -> Bytes:
        """By token, its bytes in every buffer. Rows for the longest encoder's output follow."""
        hashes = prefix_hashes(tokens, **scope)
        if self._encoded:
            hashes = np.concatenate([hashes, np.resize(encoder_hashes(**scope), self._encoded)])
        return mix(hashes[:, None] ^ self._seeds).view(np.uint8)

    def launch(self, stream: Stream, rows: Sequence[Row], batch: Batch | None = None) -> None:
        """Queue a pass, with the tables as they are now: the batch's, or else each cache's."""
        self.enqueue(stream, self.plan(rows), batch.tables if batch else None)

    def page_tables(self, cache: Cache) -> list[NDArray[np.int32]]:
        return [cache.page_table(one.array.layer, **one.array.where) for one in self._buffers]

    def plan(self, rows: Sequence[Row]) -> list[list[Part]]:
        """All that a pass needs to know of its caches, by buffer and row."""
        parts: list[list[Part]] = [[] for _ in self._buffers]
        for row in rows:
            cache = row.cache
            tables, content = self.page_tables(cache), row.provenance.content()
            for buffer, table, own in zip(self._buffers, tables, parts, strict=True):
                start = cache.committed_tokens
                if buffer.array.encoded:
                    start = 0 if cache.needs_encoder else self._positions(table)
                own.append(Part(table, row, start, content))
        return parts

    def enqueue(
        self, stream: Stream, parts: list[list[Part]], tables_of: Callable[..., Any] | None
    ) -> None:
        for buffer, own in zip(self._buffers, parts, strict=True):
            array = buffer.array
            tables = tables_of(array.layer, **array.where).page_table if tables_of else None
            for index, (table, row, start, content) in enumerate(own):
                named = table if tables is None else tables[index][: len(table)]
                pages = self._mapped(buffer, named)
                stream.launch(partial(self._run, buffer, pages, row, start, content))

    def _positions(self, cross_table: Sized) -> int:
        return min(self._encoded, len(cross_table) * self._block)

    def fill(self, cache: Cache, content: Bytes) -> None:
        """Write what a request that arrives prefilled brings along: whole pages."""
        self.write_whole(self.page_tables(cache), cache.committed_tokens, content)

    def write_whole(self, tables: list[NDArray[np.int32]], end: int, content: Bytes) -> None:
        for buffer, named in zip(self._buffers, tables, strict=True):
            array, own = buffer.array, content[:, buffer.columns]
            table = self._mapped(buffer, named)
            if array.kind.recurrent:
                buffer.pool[table[0]] = own[end - 1]
            elif array.encoded:
                self._write(buffer, table, own[-self._encoded :], 0, self._positions(table))
            else:
                for first in range(0, end, self._block):
                    if table[first // self._block]:
                        self._write(buffer, table, own, first, min(end, first + self._block))

    def _mapped(self, buffer: _Buffer, table: NDArray[np.int32]) -> list[int]:
        pages: list[int] = table.tolist()
        if pages and max(pages) >= len(buffer.pool):
            self._view(buffer)  # The device has grown. While it shrinks, the old view serves.
        return pages

    def _run(self, buffer: _Buffer, table: list[int], row: Row, start: int, content: Bytes) -> None:
        array, own = buffer.array, content[:, buffer.columns]
        try:
            if array.kind.recurrent:
                self._run_state(buffer, table, row, start, own)
            elif array.encoded:
                base = len(own) - self._encoded
                self._check(buffer, table, row, own, 0, start, base)
                self._write(buffer, table, own[base:], start, self._positions(table))
            else:
                for first, last in array.visible(start):
                    self._check(buffer, table, row, own, first, last)
                self._write(buffer, table, own, start, row.end)
                self._write(buffer, table, None, row.end, row.reserved_end + self._extra)
        except WrongBytesError as error:
            where = f"{row.cache.request_id}, in {array} at position {start},"
            self._fail(WrongBytesError(f"{where} {error}"))

    def _run_state(
        self, buffer: _Buffer, table: list[int], row: Row, start: int, own: Bytes
    ) -> None:
        pool = buffer.pool
        if start and pool[table[0]].tobytes() != own[start - 1].tobytes():
            row.provenance.check(pool[table[0]].reshape(1, -1), start - 1, buffer.columns)
        rejected = row.reserved_end - row.end
        if rejected >= len(table) or row.end < row.cache.prompt_tokens:
            pool[table[0]] = own[row.end - 1]  # No commit will bring it back, so the engine must.
            return
        for dropped, page in enumerate(table[: row.reserved_end - start]):
            pool[page] = GARBAGE if dropped < rejected else own[row.reserved_end - dropped - 1]

    def _check(
        self,
        buffer: _Buffer,
        table: list[int],
        row: Row,
        own: Bytes,
        first: int,
        last: int,
        base: int = 0,
    ) -> None:
        """Position 0 has row `base` of `own`."""
        each, size, offset = buffer.array.tokens_per_entry, own.shape[1], first % self._block
        found = buffer.pool[self._pages(table, first, last)]
        if each > 1:
            for position in range(first + (-first - 1) % each, last, each):
                block, within = divmod(position - first + offset, self._block)
                entry = found[block, within // each].reshape(1, -1)
                row.provenance.check(entry, base + position, buffer.columns)
            return
        expected = own[base + first : base + last].tobytes()
        if found.tobytes()[offset * size : offset * size + len(expected)] != expected:
            by_token = found.reshape(-1, size)[offset : offset + last - first]
            row.provenance.check(by_token, base + first, buffer.columns)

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
        pool, each = buffer.pool, buffer.array.tokens_per_entry
        for page in self._pages(table, first, last) if first < last else ():
            end = min(last, first - first % self._block + self._block)
            if ending := range(first + (-first - 1) % each, end, each):
                entry = ending[0] % self._block // each
                target = pool[page, entry : entry + len(ending)]
                written = slice(ending[0], end, each)
                target[...] = GARBAGE if own is None else own[written].reshape(target.shape)
            first = end
