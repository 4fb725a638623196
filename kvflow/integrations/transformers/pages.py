"""Reads and writes of a manager's pools from the model's thread."""

from __future__ import annotations

import threading
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from kvflow.manager import KVCacheManager
from kvflow.model import Attention, Recurrent, StatePart


class Pools:
    """Each layer's pages as tensors: [pages, tokens, 2, heads, dim], or one for each state part."""

    def __init__(self, manager: KVCacheManager, states: dict[int, tuple[StatePart, ...]]) -> None:
        self.tokens_per_block = manager.config.tokens_per_block
        self.device = torch.device(manager.device)
        self.kv: dict[int, Tensor] = {}
        self.states: dict[int, list[Tensor]] = {}
        order = (0, 2, 1, 3, 4) if manager.config.layout == "NHD" else (0, 3, 1, 2, 4)
        for number, layer in enumerate(manager.config.model.layers):
            if isinstance(layer, Attention):
                self.kv[number] = from_dlpack(manager.pool(number)).permute(order)
            elif isinstance(layer, Recurrent):
                parts = states[number]
                pieces = torch.split(
                    from_dlpack(manager.pool(number)), [part.nbytes for part in parts], 1
                )
                self.states[number] = [
                    piece.view(getattr(torch, part.dtype)).view(-1, *part.shape)
                    for piece, part in zip(pieces, parts, strict=True)
                ]

    def pages(self, layer: int) -> int:
        return len(self.kv[layer] if layer in self.kv else self.states[layer][0])

    def wait_for_kernels(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.default_stream(self.device).synchronize()


class StepAbandonedError(Exception):
    """Every row of the step has ended, so the rest of its work is of no use."""


class PageAccess:
    """One step's way to the pools, which the event loop can close for a row that ends.

    The manager cannot see work that a thread has yet to do, and would give that row's pages to
    another request. So from `revoke` on, the row reads and writes the null page.
    """

    def __init__(self, pools: Pools, rows: int) -> None:
        self.pools = pools
        self.revoked: set[int] = set()
        self._allowed = torch.ones(rows, 1, dtype=torch.int64, device=pools.device)
        self._lock = threading.Lock()

    def revoke(self, rows: Iterable[int]) -> None:
        """Returns once nothing is touching these rows' pages: after one gather, at worst."""
        if ended := set(rows) - self.revoked:
            with self._lock:
                self.revoked |= ended
                self._allowed[list(ended)] = 0
                self.pools.wait_for_kernels()

    def read(self, pool: Tensor, rows: Tensor, pages: Tensor, *offsets: Tensor) -> Tensor:
        """A copy of `pool[pages, *offsets]`, where `pages` has a line for each of `rows`."""
        with self._lock:
            return pool[(self._permitted(rows, pages), *offsets)]

    def write(
        self, values: Tensor, pool: Tensor, rows: Tensor, pages: Tensor, *offsets: Tensor
    ) -> None:
        with self._lock:
            pool[(self._permitted(rows, pages), *offsets)] = values

    def _permitted(self, rows: Tensor, pages: Tensor) -> Tensor:
        if len(self.revoked) == len(self._allowed):
            raise StepAbandonedError
        return pages * self._allowed[rows] if self.revoked else pages
