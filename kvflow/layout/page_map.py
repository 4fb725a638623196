"""Turns slots into addresses. The books speak only of slots, so any memory can serve them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.devices.device import Spans
from kvflow.layout.groups import Geometry

Slots = NDArray[np.int32]
"""Shape [n, 2]: a group, and a slot of that group."""

Numbers = NDArray[np.uint64]


class Run(NamedTuple):
    """An unbroken stretch of every page of a group."""

    address: int
    """In slot 0."""
    stride: int
    """From one slot to the next."""
    offset: int
    """Within the page as the host and the stores keep it."""
    size: int


def _joined(runs: Iterable[Run]) -> list[Run]:
    joined: list[Run] = []
    for run in runs:
        last = joined[-1] if joined else Run(0, 0, 0, 0)
        if run[:3] == (last.address + last.size, last.stride, last.offset + last.size):
            joined[-1] = last._replace(size=last.size + run.size)
        else:
            joined.append(run)
    return joined


class PageMap:
    """Where one tier's pages lie, given each group's runs and its page's size."""

    def __init__(self, runs: Sequence[Iterable[Run]], page_bytes: Sequence[int]) -> None:
        self._runs = [np.array(_joined(each), np.uint64).T for each in runs]
        self._page_bytes = np.array(page_bytes, np.uint64)
        self._addresses: Numbers
        self._strides: Numbers
        self._addresses, self._strides, _, sizes = np.array([one[:, 0] for one in self._runs]).T
        self.whole = bool((sizes == self._page_bytes).all())
        """Whether each page lies in one piece."""

    @classmethod
    def of_arena(cls, address: int, geometry: Geometry, page_bytes: Sequence[int]) -> PageMap:
        """kvflow's own memory, which every group views at a stride of its own."""
        strides = (geometry.slab_bytes // pages for pages in geometry.pages_per_slab)
        runs = [[Run(address, stride, 0, size)] for stride, size in zip(strides, page_bytes)]  # noqa: B905
        return cls(runs, page_bytes)

    def sizes(self, slots: Slots) -> Numbers:
        return self._page_bytes[slots[:, 0]]

    def strides(self, slots: Slots) -> Numbers:
        return self._strides[slots[:, 0]]

    def addresses(self, slots: Slots) -> Numbers:
        """Of each page's first byte."""
        groups = slots[:, 0]
        return self._addresses[groups] + slots[:, 1].astype(np.uint64) * self._strides[groups]

    def spans(self, slots: Slots, others: Numbers) -> Spans:
        """The copies from these pages to pages that lie whole at `others`, group by group."""
        if self.whole:
            return np.stack([self.addresses(slots), others, self.sizes(slots)], axis=1)
        spans = []
        for group, (addresses, strides, offsets, sizes) in enumerate(self._runs):
            rows = slots[:, 0] == group
            own = addresses + slots[rows, 1:].astype(np.uint64) * strides
            columns = own, others[rows, None] + offsets, np.broadcast_to(sizes, own.shape)
            spans.append(np.stack(columns, axis=-1).reshape(-1, 3))
        return np.concatenate(spans)

    def ranges(self, slots: Slots) -> Numbers:
        """The address and size of each run of these pages."""
        return self.spans(slots, np.zeros(len(slots), np.uint64))[:, ::2]


@attrs.frozen
class MappedPages:
    """Pages that lie in several runs, as the stores take them."""

    keys: NDArray[np.uint8]
    slots: Slots
    page_map: PageMap

    @property
    def sizes(self) -> Numbers:
        return self.page_map.sizes(self.slots)

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, rows: slice | NDArray[np.bool_] | NDArray[np.intp]) -> MappedPages:
        return MappedPages(self.keys[rows], self.slots[rows], self.page_map)

    def spans(self, staged_addresses: Numbers) -> Spans:
        return self.page_map.spans(self.slots, staged_addresses)
