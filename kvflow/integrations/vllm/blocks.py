"""Where a block's bytes lie in vLLM's tensors, whatever the attention backend's layout."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from kvflow.devices.device import Route, Spans
from kvflow.errors import ConfigError
from kvflow.stores.store import Numbers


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
    """A page holds one block of every layer, in order, each with its bytes as they lie."""

    def __init__(self, layers: Sequence[LayerTensor], blocks: int) -> None:
        runs: list[list[int]] = []
        for address, stride, size in (run for layer in layers for run in layer.runs(blocks)):
            if runs and runs[-1][1] == stride and runs[-1][0] + runs[-1][2] == address:
                runs[-1][2] += size
            else:
                runs.append([address, stride, size])
        self._addresses, self._strides, self._sizes = np.array(runs, np.uint64).T
        self._offsets = np.cumsum(self._sizes) - self._sizes
        self.page_bytes = int(self._sizes.sum())
        self.layout = [[axis[1:] for axis in layer.axes_in_block(blocks)] for layer in layers]
        """The order of a page's bytes. It does not depend on the number of blocks."""

    def spans(self, route: Route, block_ids: Sequence[int], pages: Numbers) -> Spans:
        """The copies between these blocks and the pages at these host addresses."""
        in_engine = self._addresses + np.array(block_ids, np.uint64)[:, None] * self._strides
        in_pool = pages[:, None] + self._offsets
        ends = (in_engine, in_pool) if route == Route.DEVICE_TO_HOST else (in_pool, in_engine)
        return np.stack([*ends, np.broadcast_to(self._sizes, in_pool.shape)], -1).reshape(-1, 3)
