"""Reads and writes of a manager's pools from the model's thread."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from kvflow.manager import KVCacheManager
from kvflow.model import CrossAttention, StatePart
from kvflow.model.kinds import Kind
from kvflow.model.layers import Vectors


class Pools:
    """Each layer's pages as tensors of [pages, tokens, ...], or one for each part of a state."""

    def __init__(self, manager: KVCacheManager, states: dict[int, tuple[StatePart, ...]]) -> None:
        config = manager.config
        self.tokens_per_block = config.tokens_per_block
        self.device = torch.device(manager.device)
        self.kv: dict[int, Tensor] = {}
        self.cross: dict[int, Tensor] = {}
        self.states: dict[int, list[Tensor]] = {}
        self.pages: dict[Kind, int] = {}
        for number, layer in enumerate(config.model.layers):
            for name, content, kind in layer._kept():
                pool = from_dlpack(manager.pool(number, buffer=name))
                self.pages[kind] = len(pool)
                if isinstance(content, Vectors):
                    pool = pool.movedim(1 + content._token_axis(config.layout), 1)
                    pools = self.cross if isinstance(content, CrossAttention) else self.kv
                    pools[number] = pool[:, :, None] if pool.ndim == 3 else pool
                    continue
                pieces = torch.split(pool, [part.nbytes for part in states[number]], 1)
                self.states[number] = [
                    piece.view(getattr(torch, part.dtype)).view(-1, *part.shape)
                    for piece, part in zip(pieces, states[number], strict=True)
                ]

    def scratch(self) -> Pools:
        """Pools of one page each, in memory of their own."""
        one = copy.copy(self)
        one.kv, one.cross = (
            {number: torch.zeros_like(pool[:1]) for number, pool in pools.items()}
            for pools in (self.kv, self.cross)
        )
        one.states = {
            number: [torch.zeros_like(pool[:1]) for pool in parts]
            for number, parts in self.states.items()
        }
        return one

    def wait_for_kernels(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.default_stream(self.device).synchronize()


def joined(key: Tensor, value: Tensor, pool: Tensor) -> Tensor:
    """Two of [rows, heads, tokens, dim], as `pool` holds them: [rows, tokens, ...]."""
    pair = [key.transpose(1, 2), value.transpose(1, 2)]
    return (torch.stack(pair, 2) if pool.ndim == 5 else torch.cat(pair, -1)).to(pool.dtype)


def parted(held: Tensor, key_dim: int) -> tuple[Tensor, Tensor]:
    """The reverse of `joined`. `key_dim` matters where keys and values lie side by side."""
    key, value = held.unbind(2) if held.ndim == 5 else held.tensor_split([key_dim], -1)
    return key.transpose(1, 2), value.transpose(1, 2)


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
