"""A batch's tables, in the forms that attention kernels read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow._native import core
from kvflow.devices.device import Mirror, Stream
from kvflow.errors import InvalidArgumentError, InvalidStateError
from kvflow.runtime.room import Room

FORMS = ("padded", "indptr")

MakeMirror = Callable[[int], Mirror]
Ranges = NDArray[np.int64]
Size = Sequence[int]
"""Rows, tokens, and blocks of the longest row."""

Table = Any
"""A read-only NumPy array, or with `on_device=True` a DLPack view."""


@attrs.frozen
class _StepTables:
    write_slots: Table
    """int64 per token: page * tokens_per_block + offset. In a recurrent layer, the page for the
    state after that token. In cross-attention, -1."""
    positions: Table
    """int64 per token."""
    query_starts: Table
    """int32, rows + 1: where each row's tokens begin."""
    lengths: Table
    """int32 per row: its tokens, this step's included. In cross-attention, its encoder's."""


@attrs.frozen
class PaddedTables(_StepTables):
    """FlashAttention's form."""

    page_table: Table
    """int32, [rows, blocks]. Past a row's own blocks, it is padded with the null page."""


@attrs.frozen
class IndptrTables(_StepTables):
    """FlashInfer's form."""

    indptr: Table
    """int32, rows + 1: where each row's pages begin in `indices`."""
    last_page_lengths: Table
    indices: Table


class _Arrays:
    """One group's tables in one form, in one buffer at a fixed address."""

    def __init__(self, mirror: MakeMirror, packed: bool, limit: Size, offsets: Size) -> None:
        self.packed, self.limit, self.offsets = packed, limit, offsets
        self.mirror = mirror(offsets[-1])
        rows, tokens, blocks = limit
        shapes = [(tokens,), (tokens,), (rows + 1,), (rows,), (rows + 1,), (rows,)]
        shapes.append((rows * blocks,) if packed else (rows, blocks))  # type: ignore[arg-type]
        fields = list(zip(offsets[:-1], shapes, ["int64"] * 2 + ["int32"] * 5, strict=True))
        self._fields = fields if packed else fields[:4] + fields[6:]
        self._arrays = [
            np.ndarray(shape, dtype, self.mirror.host, offset)
            for offset, shape, dtype in self._fields
        ]
        for array in self._arrays:
            array.flags.writeable = False
        self._on_device: PaddedTables | IndptrTables | None = None
        self._whole = np.array([[0, offsets[-1]]], np.int64)
        self._unsent: Ranges | None = None

    def note(self, changed: Ranges) -> None:
        """These ranges of the host's side have changed."""
        self._unsent = changed if self._unsent is None else self._whole

    def on_host(self, size: Size) -> PaddedTables | IndptrTables:
        count, tokens, blocks = size
        slots, positions, starts, lengths, *pages = self._arrays
        common = slots[:tokens], positions[:tokens], starts[: count + 1], lengths[:count]
        if not self.packed:
            return PaddedTables(*common, pages[0][:count, :blocks])
        indptr, last, indices = pages
        return IndptrTables(*common, indptr[: count + 1], last[:count], indices[: indptr[count]])

    def on_device(self, stream: Stream) -> PaddedTables | IndptrTables:
        if self._unsent is not None:
            self.mirror.upload(self._unsent, stream)
            self._unsent = None
        if self._on_device is None:
            views = [self.mirror.view(*field) for field in self._fields]
            self._on_device = IndptrTables(*views) if self.packed else PaddedTables(*views)
        return self._on_device


def _words(ranges: Ranges) -> NDArray[np.int64]:
    """The index of each four bytes of these ranges."""
    starts, counts = (ranges >> 2).T
    ends = counts.cumsum()
    words: NDArray[np.int64] = np.repeat(starts - ends + counts, counts)
    return words + np.arange(len(words))


class TableSet:
    """A batch's tables, for any group and form. With a `limit`, their size is fixed."""

    def __init__(self, room: Room, mirror: MakeMirror, limit: Size | None) -> None:
        self._room, self._books, self._mirror, self.limit = room, room.books, mirror, limit
        self._tables: dict[tuple[int, bool], tuple[core.KernelTables, _Arrays]] = {}
        self._outgrown: list[_Arrays] = []
        self._described: dict[tuple[int, bool], _Arrays] = {}

    def on_host(self, rows: core.Rows, group: int, packed: bool) -> PaddedTables | IndptrTables:
        size = rows.measure(group)
        native, arrays = self._fitting(group, packed, size)
        arrays.note(native.update(rows, arrays.mirror.host, self._books.null_page_written))
        return arrays.on_host(size)

    def on_device(
        self, rows: core.Rows, group: int, packed: bool, stream: Stream
    ) -> PaddedTables | IndptrTables:
        native, arrays = self._fitting(group, packed, rows.measure(group))
        self._books.null_page_written = True  # Only these tables have padding rows.
        arrays.note(native.update(rows, arrays.mirror.host, True))
        return arrays.on_device(stream)

    def changes(self, rows: core.Rows, packed: bool) -> tuple[Any, ...]:
        """For every group, what a ReceivedTables needs to keep up."""
        sizes = [rows.measure(group) for group in range(len(self._room.page_bytes))]
        fitting = [self._fitting(group, packed, size) for group, size in enumerate(sizes)]
        self._books.null_page_written = True  # A worker may pad.
        changes = []
        for group, (size, (native, arrays)) in enumerate(zip(sizes, fitting, strict=True)):
            host = arrays.mirror.host
            ranges = native.update(rows, host, True)
            new = self._described.get((group, packed)) is not arrays
            self._described[group, packed] = arrays
            shape = (arrays.limit, arrays.offsets) if new else None
            data = host.view(np.int32)[_words(ranges)].tobytes()
            changes.append((size, shape, ranges.tobytes(), data))
        return packed, self.limit, *changes

    def _fitting(self, group: int, packed: bool, size: Size) -> tuple[core.KernelTables, _Arrays]:
        tables = self._tables.get((group, packed))
        if tables and all(map(int.__le__, size, tables[1].limit)):
            return tables
        kind, block = self._room.layout.groups[group].kind, self._room.config.tokens_per_block
        if self.limit is None:
            least = tables[1].limit if tables else [1, 1, 1]
            limit = [
                old if need <= old else need * 3 // 2 for old, need in zip(least, size, strict=True)
            ]
            limit[2] = kind.table_length(limit[2], limit[2])
        else:
            *limit, blocks = self.limit
            encoded = self._room.config.model.max_encoder_length
            limit.append(kind.table_length(blocks, -(-encoded // block) if encoded else blocks))
        if not all(map(int.__le__, size, limit)):
            raise InvalidArgumentError(
                f"this step has {size[1]} tokens and rows of up to {size[2]} blocks, but the batch "
                f"holds {limit[1]} and {limit[2]}; raise its max_tokens or max_length"
            )
        native = core.KernelTables(self._books, group, packed, limit)
        self._tables[group, packed] = native, _Arrays(self._mirror, packed, limit, native.offsets())
        if tables:
            self._outgrown.append(tables[1])  # A queued kernel may still read it.
        return self._tables[group, packed]


class ReceivedTables:
    """A worker's copy of the scheduler's TableSets."""

    def __init__(self, mirror: MakeMirror) -> None:
        self._mirror = mirror
        self._tables: dict[tuple[object, ...], _Arrays] = {}
        self._outgrown: list[_Arrays] = []
        self._latest: list[tuple[_Arrays, Size]] = []

    def apply(self, changes: Sequence[Any]) -> None:
        if not changes:
            return
        packed, limit, *groups = changes
        self._latest = []
        for group, (size, shape, ranges, data) in enumerate(groups):
            name = group, packed, *(limit or ())
            if shape is not None:
                self._outgrown += filter(None, [self._tables.get(name)])
                self._tables[name] = _Arrays(self._mirror, packed, *shape)
            arrays = self._tables[name]
            changed = np.frombuffer(bytearray(ranges), np.int64).reshape(-1, 2)
            arrays.mirror.host.view(np.int32)[_words(changed)] = np.frombuffer(data, np.int32)
            arrays.note(changed)
            self._latest.append((arrays, size))

    def get(self, group: int, on_device: bool, stream: Stream) -> PaddedTables | IndptrTables:
        if not self._latest:
            raise InvalidStateError("no tables have come yet; give Ranks.orders the step's batch")
        arrays, size = self._latest[group]
        return arrays.on_device(stream) if on_device else arrays.on_host(size)
