"""A batch's tables, in the forms that attention kernels read."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from kvflow._native import core
from kvflow.devices.device import Device, Stream
from kvflow.runtime.room import Room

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


class TableBuffer:
    """One group's tables in one form, at a fixed address and updated in place."""

    def __init__(
        self, room: Room, device: Device, group: int, packed: bool, limit: list[int]
    ) -> None:
        self._books = room.books
        self.limit = limit
        self._packed = packed
        self._native = core.KernelTables(room.books, group, packed, limit)
        *offsets, self._size = self._native.offsets()
        self.mirror = device.mirror(self._size)
        rows, tokens, blocks = limit
        shapes = [(tokens,), (tokens,), (rows + 1,), (rows,), (rows + 1,), (rows,)]
        shapes.append((rows * blocks,) if packed else (rows, blocks))  # type: ignore[arg-type]
        fields = list(zip(offsets, shapes, ["int64"] * 2 + ["int32"] * 5, strict=True))
        self._fields = fields if packed else fields[:4] + fields[6:]
        self._arrays = [
            np.ndarray(shape, dtype, self.mirror.host, offset)
            for offset, shape, dtype in self._fields
        ]
        for array in self._arrays:
            array.flags.writeable = False
        self._on_device: PaddedTables | IndptrTables | None = None
        self._device_current = True

    def on_host(self, rows: core.Rows, size: list[int]) -> PaddedTables | IndptrTables:
        self._native.update(rows, self.mirror.host, self._books.null_page_written)
        self._device_current = False
        count, tokens, blocks = size
        slots, positions, starts, lengths, *pages = self._arrays
        common = slots[:tokens], positions[:tokens], starts[: count + 1], lengths[:count]
        if not self._packed:
            return PaddedTables(*common, pages[0][:count, :blocks])
        indptr, last, indices = pages
        return IndptrTables(*common, indptr[: count + 1], last[:count], indices[: indptr[count]])

    def on_device(self, rows: core.Rows, stream: Stream) -> PaddedTables | IndptrTables:
        self._books.null_page_written = True  # Only these tables have padding rows.
        changed = self._native.update(rows, self.mirror.host, True)
        if not self._device_current:
            changed = np.array([[0, self._size]], np.int64)
        self._device_current = False
        self.mirror.upload(changed, stream)
        self._device_current = True
        if self._on_device is None:
            views = [self.mirror.view(*field) for field in self._fields]
            self._on_device = IndptrTables(*views) if self._packed else PaddedTables(*views)
        return self._on_device
