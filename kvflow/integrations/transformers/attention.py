"""Causal and windowed attention over pages, for rows that each add the same number of tokens."""

from __future__ import annotations

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvflow.integrations.transformers.pages import PageAccess

QUERIES_PER_TILE = 256


@attrs.frozen
class _Tile:
    """Some rows' queries, and where the keys that they see are kept."""

    rows: Tensor
    queries: slice
    positions: Tensor
    """[rows, keys]. A short row is padded with later positions, which causality hides."""
    pages: Tensor
    offsets: Tensor


class PagedAttention:
    """What the layers of one group share in one forward pass."""

    def __init__(
        self,
        access: PageAccess,
        rows: NDArray[np.int64],
        positions: NDArray[np.int64],
        page_table: NDArray[np.int64],
        window: int | None,
    ) -> None:
        self._access, self._window = access, window
        self._rows, self._positions = self._tensor(rows), self._tensor(positions)
        self._slots = self._locate(page_table, positions)
        self._tiles = []
        for begin in range(0, positions.shape[1], QUERIES_PER_TILE):
            queries = slice(begin, begin + QUERIES_PER_TILE)
            oldest, newest = positions[:, begin], positions[:, queries][:, -1]
            first = np.maximum(0, oldest + 1 - window) if window else np.zeros_like(oldest)
            seen = newest + 1 - first
            # Rows of like length go together, so that padding at most doubles the work.
            _, magnitudes = np.frexp(seen)
            for magnitude in np.unique(magnitudes):
                (members,) = np.nonzero(magnitudes == magnitude)
                keys = first[members, None] + np.arange(seen[members].max())
                # Padding repeats a real token: unwritten memory may hold NaN, which no mask hides.
                slots = self._locate(page_table[members], np.minimum(keys, newest[members, None]))
                self._tiles.append(
                    _Tile(self._tensor(members), queries, self._tensor(keys), *slots)
                )

    def _tensor(self, array: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(array).to(self._access.pools.device)

    def _locate(
        self, page_table: NDArray[np.int64], positions: NDArray[np.int64]
    ) -> tuple[Tensor, Tensor]:
        blocks, offsets = np.divmod(positions, self._access.pools.tokens_per_block)
        return self._tensor(np.take_along_axis(page_table, blocks, 1)), self._tensor(offsets)

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float | None,
        softcap: float | None,
        sink_logits: Tensor | None,
    ) -> Tensor:
        """Takes [rows, heads, tokens, dim] and gives [rows, tokens, heads, dim]."""
        access, pool = self._access, self._access.pools.kv[layer]
        written = torch.stack([key.transpose(1, 2), value.transpose(1, 2)], dim=2)
        access.write(written.to(pool.dtype), pool, self._rows, *self._slots)
        output = torch.empty_like(query)
        for tile in self._tiles:
            held = access.read(pool, self._rows[tile.rows], tile.pages, tile.offsets)
            keys, values = held.to(query.dtype).permute(2, 0, 3, 1, 4)
            age = self._positions[tile.rows, tile.queries, None] - tile.positions[:, None]
            visible = (age >= 0) & (age < self._window) if self._window else age >= 0
            arguments = query[tile.rows, :, tile.queries], keys, values, visible[:, None]
            if softcap is None and sink_logits is None:
                result = torch.nn.functional.scaled_dot_product_attention(
                    *arguments, scale=scaling, enable_gqa=True
                )
            else:
                result = _attend_unfused(*arguments, scaling, softcap, sink_logits)
            output[tile.rows, :, tile.queries] = result
        return output.transpose(1, 2).contiguous()


def _attend_unfused(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    scaling: float | None,
    softcap: float | None,
    sink_logits: Tensor | None,
) -> Tensor:
    """For what torch's kernel lacks: capped scores, and a learnt logit that takes some weight."""
    by_kv_head = (keys.shape[1], -1)
    scores = (torch.unflatten(query, 1, by_kv_head) @ keys[:, :, None].mT).flatten(1, 2).float()
    scores *= query.shape[-1] ** -0.5 if scaling is None else scaling
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores.masked_fill_(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sink_logits is not None:
        total = torch.logaddexp(total, sink_logits.float()[:, None, None])
    weights = (scores - total).exp().to(values.dtype)
    return (torch.unflatten(weights, 1, by_kv_head) @ values[:, :, None]).flatten(1, 2)
