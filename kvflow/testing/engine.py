"""An engine whose KV is a function of the whole prefix, so that any wrong byte shows."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.batch import Batch
from kvflow.cache import Cache, Tokens
from kvflow.errors import KVFlowError
from kvflow.layout.scope import Media
from kvflow.manager import KVCacheManager
from kvflow.model import Attention, LatentAttention, Recurrent
from kvflow.runtime.origins import Salt
from kvflow.testing.device import GARBAGE
from kvflow.testing.pool_bytes import PoolBytes

Hashes = NDArray[np.uint64]
_ODD = np.uint64(0x9E3779B97F4A7C15)
# A value's width, and the bits that are all set in a NaN or an infinity.
_NOT_FINITE = {
    "float32": ("u4", 0x7F800000),
    "float16": ("u2", 0x7C00),
    "bfloat16": ("u2", 0x7F80),
    "float8_e4m3fn": ("u1", 0x7F),
    "float8_e5m2": ("u1", 0x7C),
}


class WrongBytesError(KVFlowError, AssertionError):
    """A request read something other than what computing its tokens afresh would give."""


def _number(*values: object) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.sha256(ascii(values).encode()).digest()[:8]))


def mix(values: Hashes) -> Hashes:
    values = (values ^ values >> np.uint64(31)) * _ODD
    return values ^ values >> np.uint64(29)


def prefix_hashes(
    tokens: Tokens, salt: Salt = None, adapter: str | None = None, media: Iterable[Media] = ()
) -> Hashes:
    """One number per token that depends on everything before it, as real KV does."""
    terms = np.asarray(tokens).astype(np.uint64) + (np.arange(len(tokens), dtype=np.uint64) << 32)
    for item in media:
        terms[item.start : item.start + 1] ^= _number(item.digest, item.length)
    return mix(np.cumsum(mix(terms ^ _number(salt, adapter))))


@attrs.frozen(eq=False)
class _Buffer:
    """A layer's values, or its scales."""

    layer: int
    draft: bool
    scales: bool
    spec: Attention | LatentAttention | Recurrent
    seed: np.uint64

    def content(self, hashes: Hashes, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        size = math.prod(shape)
        words = mix(hashes ^ self.seed)[:, None] + np.arange(-(-size // 8), dtype=np.uint64) * _ODD
        return words.view(np.uint8)[:, :size].reshape(len(hashes), *shape)


def _holds_foreign_nan(rows: NDArray[np.uint8], dtype: str) -> bool:
    """Whether a row is not finite, and is no `content` either, whose bytes are arbitrary."""
    if dtype not in _NOT_FINITE:
        return False
    width, bits = _NOT_FINITE[dtype]

    def items(dtype: str) -> NDArray[Any]:
        whole = rows.shape[1] - rows.shape[1] % np.dtype(dtype).itemsize
        return np.ascontiguousarray(rows[:, :whole]).view(dtype)

    content = (np.diff(items("u8")) == _ODD).all(axis=1)
    if rows.shape[1] < 16:  # Too short to recognise, so only a torn load shows.
        content = (rows != GARBAGE).any(axis=1) | (rows.shape[1] < 4)
    return bool((items(width)[~content] & bits == bits).any())


class FakeEngine:
    """Writes and checks every byte of every layer, through `pool` and the public tables.

    `tokens` always starts at the prompt's first token, and `scope` is the request's salt, adapter
    and media. It works out for itself what a window needs, so it checks the manager's sums.

    As tiled kernels do, it reads every page that a table names whole, and fails on a NaN there.
    """

    def __init__(self, manager: KVCacheManager) -> None:
        self._manager = manager
        self._block = manager.config.tokens_per_block
        self.bytes_checked = 0
        self._buffers = []
        for draft, model in enumerate((manager.config.model, manager.config.draft_model)):
            for index, spec in enumerate(model.layers if model else ()):
                if not isinstance(spec, Attention | LatentAttention | Recurrent):
                    continue
                for scales in (False, True)[: 2 if getattr(spec, "values_per_scale", None) else 1]:
                    seed = _number(model and (model.name, model.revision), index, draft, scales)
                    self._buffers.append(_Buffer(index, bool(draft), scales, spec, seed))
        self._pools: dict[_Buffer, PoolBytes] = {}

    def check(self, cache: Cache, tokens: Tokens, **scope: Any) -> None:
        """Check all that the next token would read."""
        self.forward(cache, tokens[: cache.committed_tokens], **scope)

    def forward(
        self, cache: Cache, tokens: Tokens, *, accepted: int | None = None, **scope: Any
    ) -> None:
        """One forward pass: check the committed part of `tokens`, and write the rest.

        Recurrent state is left at the end, or after `accepted` of the new tokens.
        """
        hashes = prefix_hashes(tokens, **scope)
        for buffer in self._buffers:
            table = cache.page_table(buffer.layer, draft=buffer.draft)
            self._run(buffer, cache, table, hashes, accepted)

    def forward_batch(
        self,
        batch: Batch,
        tokens: Sequence[Tokens],
        *,
        accepted: Sequence[int] | None = None,
        scopes: Sequence[dict[str, Any]] | None = None,
    ) -> None:
        """`forward` for each row, through the kernel tables."""
        hashes = [
            prefix_hashes(row, **(scopes[i] if scopes else {})) for i, row in enumerate(tokens)
        ]
        for buffer in self._buffers:
            tables = batch.tables(buffer.layer, draft=buffer.draft)
            for row, (cache, row_hashes) in enumerate(zip(batch.caches, hashes, strict=True)):
                step, table = slice(*tables.query_starts[row : row + 2]), tables.page_table[row]
                positions = np.arange(cache.committed_tokens, len(row_hashes))
                if not np.array_equal(tables.positions[step], positions):
                    raise WrongBytesError(f"{cache!r} has other positions than those of its tokens")
                if not isinstance(buffer.spec, Recurrent):
                    blocks, offsets = np.divmod(positions, self._block)
                    slots = table[blocks].astype(np.int64) * self._block + offsets
                    if not np.array_equal(tables.write_slots[step], slots):
                        raise WrongBytesError(f"{cache!r} has write slots outside its pages")
                self._run(
                    buffer, cache, table, row_hashes, None if accepted is None else accepted[row]
                )

    async def feed(
        self, cache: Cache, tokens: Tokens, *, chunk: int | None = None, **scope: Any
    ) -> None:
        """Reserve, run and commit until all of `tokens` is committed.

        The prompt goes in chunks that end where the cache asks, and the rest one token at a time.
        `chunk` fixes the size of both instead.
        """
        while (start := cache.committed_tokens) < len(tokens):
            end = start + (chunk or 1)
            if chunk is None and cache.state == "prefill":
                end = start + self._manager.config.max_chunk_tokens
                end = min(end, cache.snapshot_position or cache.prompt_tokens)
            end = min(end, len(tokens))
            await cache.reserve(end - start)
            self.forward(cache, tokens[:end], **scope)
            await cache.commit(tokens[start:end])

    async def serve(
        self, prompt: Tokens, generated: Tokens = (), *, chunk: int | None = None, **scope: Any
    ) -> int:
        """Run one whole request. Returns its reused tokens."""
        async with self._manager.request(prompt, max_new_tokens=len(generated), **scope) as cache:
            await self.feed(cache, prompt, chunk=chunk, **scope)
            if len(generated):
                await self.feed(cache, np.concatenate([prompt, generated]), chunk=chunk, **scope)
        return cache.reused_tokens

    def _pool(self, buffer: _Buffer, pages: NDArray[Any]) -> PoolBytes:
        pool = self._pools.get(buffer)
        if pool is None or pages.max() >= pool.pages:  # The device may have grown.
            view = self._manager.pool(buffer.layer, draft=buffer.draft, scales=buffer.scales)
            pool = self._pools[buffer] = PoolBytes(view)
        return pool

    def _run(
        self,
        buffer: _Buffer,
        cache: Cache,
        table: NDArray[Any],
        hashes: Hashes,
        accepted: int | None,
    ) -> None:
        start, spec = cache.committed_tokens, buffer.spec
        if isinstance(spec, Recurrent):
            pool = self._pool(buffer, table[:1])
            if start:
                expected = buffer.content(hashes[start - 1 : start], pool.page_shape)
                self._compare(buffer, cache, pool.read(table[:1]), expected, np.array([start - 1]))
            else:
                self._check_masked(buffer, cache, pool.read(table[:1]), "float32")
            if (end := len(hashes) if accepted is None else start + accepted) > start:
                pool.write(table[:1], buffer.content(hashes[end - 1 : end], pool.page_shape))
            return
        positions = np.arange(len(hashes))
        if spec.window is not None:
            positions = positions[(positions < spec.sinks) | (positions > start - spec.window)]
        if not len(positions):
            return
        blocks, rows = np.unique(positions // self._block, return_inverse=True)
        if blocks[-1] >= len(table) or not table[blocks].all():
            raise WrongBytesError(f"{cache!r} lacks a page that layer {buffer.layer} needs")
        pages, offsets = table[blocks], positions % self._block
        pool = self._pool(buffer, pages)
        data = pool.read(pages)
        by_token = np.moveaxis(data, self._token_axis(spec), 1)
        expected = buffer.content(hashes[positions], by_token.shape[2:])
        old = int(np.searchsorted(positions, start))
        self._compare(buffer, cache, by_token[rows[:old], offsets[:old]], expected[:old], positions)
        masked = np.ones(by_token.shape[:2], np.bool_)
        masked[rows, offsets] = False
        self._check_masked(buffer, cache, by_token[masked], pool.dtype)
        if len(stale := np.setdiff1d(table[: blocks[-1]], pages)):
            whole = np.moveaxis(self._pool(buffer, stale).read(stale), self._token_axis(spec), 1)
            self._check_masked(buffer, cache, np.concatenate(list(whole)), pool.dtype)
        if old < len(positions):
            by_token[rows[old:], offsets[old:]] = expected[old:]
            pool.write(pages[rows[old] :], data[rows[old] :])

    def _token_axis(self, spec: Attention | LatentAttention) -> int:
        if isinstance(spec, LatentAttention):
            return 1
        return 2 if self._manager.config.layout == "NHD" else 3

    def _check_masked(
        self, buffer: _Buffer, cache: Cache, rows: NDArray[np.uint8], dtype: str
    ) -> None:
        """A kernel multiplies these by zero."""
        if rows.any() and _holds_foreign_nan(rows.reshape(len(rows), -1), dtype):
            layer = f"{'draft ' * buffer.draft}layer {buffer.layer}"
            raise WrongBytesError(
                f"{cache!r} read a NaN that {layer} did not write, in a masked part of a page; "
                "something wrote outside its own slots"
            )

    def _compare(
        self,
        buffer: _Buffer,
        cache: Cache,
        found: NDArray[np.uint8],
        expected: NDArray[np.uint8],
        positions: NDArray[Any],
    ) -> None:
        if not np.array_equal(found, expected):
            first = positions[np.argwhere(found != expected)[0][0]]
            layer = f"{'draft ' * buffer.draft}layer {buffer.layer}"
            raise WrongBytesError(f"{cache!r} read wrong bytes at position {first} of {layer}")
        self.bytes_checked += found.size
