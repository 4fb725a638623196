"""Attention over pages, for rows that each add the same number of tokens."""

from __future__ import annotations

import functools

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvflow.integrations.transformers.pages import PageAccess, joined, parted
from kvflow.model.kinds import Kind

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


@attrs.frozen
class Scores:
    """What a model does to its attention scores."""

    scaling: float | None
    softcap: float | None
    sink_logits: Tensor | None
    bias: Tensor | None


class PagedAttention:
    """What the layers of one group share in one forward pass."""

    def __init__(
        self,
        access: PageAccess,
        rows: NDArray[np.int64],
        positions: NDArray[np.int64],
        page_table: NDArray[np.int64],
        kind: Kind,
    ) -> None:
        self._access, self._kind = access, kind
        self._table, self._host_positions = page_table, positions
        self._rows, self._positions = self._tensor(rows), self._tensor(positions)
        self._slots = self._locate(page_table, positions)
        self._tiles = []
        for begin in range(0, positions.shape[1], QUERIES_PER_TILE):
            queries = slice(begin, begin + QUERIES_PER_TILE)
            oldest, newest = positions[:, begin], positions[:, queries][:, -1]
            first = np.maximum(0, kind.oldest(oldest))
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

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Each is [rows, heads, tokens, dim]."""
        pool = self._access.pools.kv[layer]
        self._access.write(joined(key, value, pool), pool, self._rows, *self._slots)

    def attend_to_pages(self, layer: int, query: Tensor, scores: Scores) -> Tensor:
        """Takes and gives [rows, heads, tokens, dim]."""
        pool, output = self._access.pools.kv[layer], None
        for tile in self._tiles:
            held = self._access.read(pool, self._rows[tile.rows], tile.pages, tile.offsets)
            keys, values = parted(held.to(query.dtype), query.shape[-1])
            visible = self._visible(self._positions[tile.rows, tile.queries], tile.positions)
            result = attend(query[tile.rows, :, tile.queries], keys, values, visible, scores)
            if output is None:
                output = query.new_empty(*query.shape[:-1], values.shape[-1])
            output[tile.rows, :, tile.queries] = result
        assert output is not None
        return output

    @functools.cached_property
    def _history(self) -> tuple[Tensor, Tensor, Tensor]:
        """The positions of all that the rows read, padded as in a tile, and their slots."""
        first = np.maximum(0, self._kind.oldest(self._host_positions[:, :1]))
        newest = self._host_positions[:, -1:]
        keys = first + np.arange((newest + 1 - first).max())
        return self._tensor(keys), *self._locate(self._table, np.minimum(keys, newest))

    def history(self, layer: int, key_dim: int) -> tuple[Tensor, Tensor]:
        """For a model that works on what its cache returns, before it attends."""
        _, *slots = self._history
        return parted(self._access.read(self._access.pools.kv[layer], self._rows, *slots), key_dim)

    def attend_to_history(
        self, query: Tensor, keys: Tensor, values: Tensor, scores: Scores
    ) -> Tensor:
        return attend(query, keys, values, self._visible(self._positions, self._history[0]), scores)

    def _visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        queries, keys = queries[:, None, :, None], keys[:, None, None]
        visible: Tensor = (keys <= queries) & (keys >= self._kind.oldest(queries))
        return visible


def attend(
    query: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, scores: Scores
) -> Tensor:
    if scores.softcap is not None or scores.sink_logits is not None or scores.bias is not None:
        return _attend_unfused(query, keys, values, visible, scores)
    return torch.nn.functional.scaled_dot_product_attention(
        query, keys, values, visible, scale=scores.scaling, enable_gqa=True
    )


def _attend_unfused(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor | None,
    changes: Scores,
) -> Tensor:
    """For capped or biased scores, and a learnt logit that takes some weight."""
    scaling, softcap, sink_logits, bias = attrs.astuple(changes, recurse=False)
    by_kv_head = (keys.shape[1], -1)
    scores = (torch.unflatten(query, 1, by_kv_head) @ keys[:, :, None].mT).flatten(1, 2).float()
    scores *= query.shape[-1] ** -0.5 if scaling is None else scaling
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores += bias
    if visible is not None:
        scores.masked_fill_(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sink_logits is not None:
        total = torch.logaddexp(total, sink_logits.float()[:, None, None])
    weights = (scores - total).exp().to(values.dtype)
    return (torch.unflatten(weights, 1, by_kv_head) @ values[:, :, None]).flatten(1, 2)
