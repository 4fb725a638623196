"""Where a block's bytes lie in vLLM's tensors, whatever the attention backend's layout."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np

from kvflow.errors import ConfigError
from kvflow.integrations.deployment import Rank
from kvflow.integrations.vllm.messages import Integers
from kvflow.layout.page_map import PageMap, Run, Slots
from kvflow.stores.store import Mask

_PAGE_ALIGNMENT = 128


@attrs.frozen
class LayerTensor:
    """One layer's KV. Its first axis counts blocks, or the kernel's equal parts of them."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    item_bytes: int

    def axes_in_block(self, blocks: int) -> list[tuple[int, int, int]]:
        """The (stride, extent, axis) of each axis within one block, innermost first."""
        extents = (self.shape[0] // blocks, *self.shape[1:])
        axes = zip(self.strides, extents, itertools.count())
        return sorted(axis for axis in axes if axis[1] > 1)

    def order(self, blocks: int) -> list[tuple[int, int]]:
        """The order of a block's bytes. It does not depend on the number of blocks."""
        return [axis[1:] for axis in self.axes_in_block(blocks)]

    def block_bytes(self, blocks: int) -> int:
        return math.prod(self.shape) * self.item_bytes // blocks

    def runs(self, blocks: int) -> Iterator[tuple[int, int, int]]:
        """Each unbroken run of block 0: its address, its distance to block 1's, and its bytes."""
        if self.shape[0] % blocks:
            raise ConfigError(
                f"KVFlowConnector cannot find {blocks} blocks in a KV tensor of shape "
                f"{self.shape}; choose another attention backend"
            )
        axes, size = self.axes_in_block(blocks), self.item_bytes
        while axes and axes[0][0] == size:
            size *= axes.pop(0)[1]
        steps = [range(0, stride * extent, stride) for stride, extent, _ in reversed(axes)]
        for offsets in itertools.product(*steps):
            yield self.address + sum(offsets), self.strides[0] * (self.shape[0] // blocks), size


class BlockMap:
    """A page holds one block of each layer of a group, in order, with the bytes as they lie.

    `layers` is by group. A pipeline stage may have no layer of a group, and so none of its pages.
    """

    def __init__(self, layers: Mapping[int, Sequence[LayerTensor]], blocks: int) -> None:
        runs = {group: _runs(own, blocks) for group, own in layers.items() if own}
        self.page_bytes = {
            group: -(-(own[-1].offset + own[-1].size) // _PAGE_ALIGNMENT) * _PAGE_ALIGNMENT
            for group, own in runs.items()
        }
        self.slot_bytes = max(self.page_bytes.values(), default=_PAGE_ALIGNMENT)
        sizes = list(self.page_bytes.values())
        self._indexes = np.full(max(layers) + 1, -1, np.int32)
        self._indexes[list(runs)] = range(len(runs))
        self.page_map = PageMap(list(runs.values()) or [[Run(0, 0, 0, 0)]], sizes or [0])
        self.copies_per_page = max(
            (len(self.page_map.ranges(np.array([[one, 0]], np.int32))) for one in range(len(runs))),
            default=0,
        )

    def has(self, groups: Integers) -> Mask:
        return self._indexes[groups] >= 0

    def slots(self, groups: Integers, numbers: Integers) -> Slots:
        """Blocks or host slots, as a page map takes them."""
        return np.stack([self._indexes[groups], numbers], axis=1)

    def host_map(self, address: int) -> PageMap:
        """Any slot takes any group's page, as any block does in vLLM."""
        sizes = list(self.page_bytes.values()) or [0]
        return PageMap([[Run(address, self.slot_bytes, 0, size)] for size in sizes], sizes)

    def namespace(self, identity: str, rank: Rank) -> bytes:
        """Stored pages depend on every byte of this: see docs/formats.md."""
        page = [[self.slot_bytes // 8], "uint8", None, 0, []]
        fields = [1, 8, "NHD", [[identity, "", f"{rank.index} of {rank.count}", [page]]]]
        return hashlib.sha256(json.dumps(fields).encode()).digest()


def _runs(layers: Sequence[LayerTensor], blocks: int) -> list[Run]:
    runs, offset = [], 0
    for address, stride, size in (run for layer in layers for run in layer.runs(blocks)):
        runs.append(Run(address, stride, offset, size))
        offset += size
    return runs
