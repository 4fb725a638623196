"""An engine whose KV is a function of the whole prefix, so that any wrong byte shows."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvflow.batch import Batch
from kvflow.cache import Cache, Tokens
from kvflow.errors import KVFlowError
from kvflow.layout.scope import EncoderInput, MediaItems
from kvflow.manager import KVCacheManager
from kvflow.runtime.origins import Salt
from kvflow.testing.arrays import Array, arrays_of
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
    tokens: Tokens, salt: Salt = None, adapter: str | None = None, media: MediaItems = ()
) -> Hashes:
    """One number per token that depends on everything before it, as real KV does."""
    terms = np.asarray(tokens).astype(np.uint64) + (np.arange(len(tokens), dtype=np.uint64) << 32)
    for item in media:
        start = 0 if isinstance(item, EncoderInput) else item.start
        terms[start : start + 1] ^= _number(item.digest, item.length)
    return mix(np.cumsum(mix(terms ^ _number(salt, adapter))))


def encoder_hashes(salt: Salt = None, adapter: str | None = None, media: MediaItems = ()) -> Hashes:
    """One number per position of the encoder's output, which depends on all its input."""
    inputs = [item for item in media if isinstance(item, EncoderInput)]
    return ~prefix_hashes(np.zeros(sum(item.length for item in inputs)), salt, adapter, inputs)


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
        self._seeds: dict[Array, np.uint64] = {}
        for array in arrays_of(manager.config):
            model = manager.config.draft_model if array.draft else manager.config.model
            weights = model and (model.name, model.revision)
            named = () if array.buffer is None else (array.buffer,)
            self._seeds[array] = _number(
                weights, array.layer, int(array.draft), array.scales, *named
            )
        self._pools: dict[Array, PoolBytes] = {}

    def check(self, cache: Cache, tokens: Tokens, **scope: Any) -> None:
        """Check all that the next token would read."""
        self.forward(cache, tokens[: cache.committed_tokens], **scope)

    def forward(
        self, cache: Cache, tokens: Tokens, *, accepted: int | None = None, **scope: Any
    ) -> None:
        """One forward pass: check the committed part of `tokens`, and write the rest.

        Recurrent state is left at the end, or after `accepted` of the new tokens. With
        `draft_states`, it is left after each draft, for the commit to choose.
        """
        hashes = prefix_hashes(tokens, **scope)
        for array in self._seeds:
            table = cache.page_table(array.layer, **array.where)
            self._run(array, cache, table, hashes, accepted, scope)

    def forward_batch(
        self,
        batch: Batch,
        tokens: Sequence[Tokens],
        *,
        accepted: Sequence[int] | None = None,
        scopes: Sequence[dict[str, Any]] | None = None,
    ) -> None:
        """`forward` for each row, through the kernel tables."""
        scopes = scopes or [{}] * len(tokens)
        hashes = [prefix_hashes(row, **scope) for row, scope in zip(tokens, scopes, strict=True)]
        for array in self._seeds:
            tables = batch.tables(array.layer, **array.where)
            for row, (cache, row_hashes) in enumerate(zip(batch.caches, hashes, strict=True)):
                step, table = slice(*tables.query_starts[row : row + 2]), tables.page_table[row]
                positions = np.arange(cache.committed_tokens, len(row_hashes))
                if not np.array_equal(tables.positions[step], positions):
                    raise WrongBytesError(f"{cache!r} has other positions than those of its tokens")
                if not np.array_equal(
                    tables.write_slots[step], self._slots(array, table, positions)
                ):
                    raise WrongBytesError(f"{cache!r} has write slots outside its pages")
                read = encoder_hashes(**scopes[row]) if array.encoded else row_hashes
                if tables.lengths[row] != len(read):
                    raise WrongBytesError(f"{cache!r} has a wrong length in {array}")
                right = None if accepted is None else accepted[row]
                self._run(array, cache, table, row_hashes, right, scopes[row])

    def _slots(self, array: Array, table: NDArray[Any], positions: NDArray[Any]) -> NDArray[Any]:
        if array.encoded:
            return np.full(len(positions), -1)
        if array.kind.recurrent:
            later = np.arange(len(positions))[::-1]
            return np.asarray(table[np.where(later < len(table), later, 0)])
        blocks, offsets = np.divmod(positions, self._block)
        return np.asarray(table[blocks].astype(np.int64) * self._block + offsets)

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

    def _pool(self, array: Array, pages: NDArray[Any]) -> PoolBytes:
        pool = self._pools.get(array)
        if pool is None or pages.max() >= pool.pages:  # The device may have grown.
            view = self._manager.pool(array.layer, scales=array.scales, **array.where)
            pool = self._pools[array] = PoolBytes(view)
        return pool

    def _content(self, array: Array, hashes: Hashes, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        size = math.prod(shape)
        steps = np.arange(-(-size // 8), dtype=np.uint64) * _ODD
        words = mix(hashes ^ self._seeds[array])[:, None] + steps
        return words.view(np.uint8)[:, :size].reshape(len(hashes), *shape)

    def _run(
        self,
        array: Array,
        cache: Cache,
        table: NDArray[Any],
        hashes: Hashes,
        accepted: int | None,
        scope: dict[str, Any],
    ) -> None:
        start = cache.committed_tokens
        if array.kind.recurrent:
            self._run_state(array, cache, table, hashes, accepted)
        elif not array.encoded:
            self._run_entries(array, cache, table, hashes, start)
        elif not cache.needs_encoder or len(hashes) > start:
            encoded = encoder_hashes(**scope)
            self._run_entries(
                array, cache, table, encoded, 0 if cache.needs_encoder else len(encoded)
            )

    def _run_state(
        self, array: Array, cache: Cache, table: NDArray[Any], hashes: Hashes, accepted: int | None
    ) -> None:
        start, pool = cache.committed_tokens, self._pool(array, table)
        if start:
            expected = self._content(array, hashes[start - 1 : start], pool.page_shape)
            self._compare(array, cache, pool.read(table[:1]), expected, np.array([start - 1]))
        else:
            self._check_masked(array, cache, pool.read(table[:1]), "float32")
        states = hashes[start:][::-1][: len(table)]
        if accepted is not None:
            end = start + accepted
            if len(hashes) - end >= len(states) or end < cache.prompt_tokens:
                states = hashes[start:end][-1:]  # No commit will bring that one back.
        if len(states):
            pool.write(table[: len(states)], self._content(array, states, pool.page_shape))

    def _run_entries(
        self, array: Array, cache: Cache, table: NDArray[Any], hashes: Hashes, start: int
    ) -> None:
        stretches = [*array.visible(start), (start, len(hashes))]
        positions = np.concatenate([np.arange(*stretch) for stretch in stretches])
        positions = positions[(positions + 1) % array.tokens_per_entry == 0]
        if not len(positions):
            return
        blocks, rows = np.unique(positions // self._block, return_inverse=True)
        if blocks[-1] >= len(table) or not table[blocks].all():
            raise WrongBytesError(f"{cache!r} lacks a page that {array} needs")
        pages, offsets = table[blocks], positions % self._block // array.tokens_per_entry
        pool = self._pool(array, pages)
        data = pool.read(pages)
        entries = np.moveaxis(data, array.token_axis, 1)
        expected = self._content(array, hashes[positions], entries.shape[2:])
        old = int(np.searchsorted(positions, start))
        self._compare(array, cache, entries[rows[:old], offsets[:old]], expected[:old], positions)
        masked = np.ones(entries.shape[:2], np.bool_)
        masked[rows, offsets] = False
        self._check_masked(array, cache, entries[masked], pool.dtype)
        if len(stale := np.setdiff1d(table[: blocks[-1]], pages)):
            whole = np.moveaxis(self._pool(array, stale).read(stale), array.token_axis, 1)
            self._check_masked(array, cache, np.concatenate(list(whole)), pool.dtype)
        if old < len(positions):
            entries[rows[old:], offsets[old:]] = expected[old:]
            pool.write(pages[rows[old] :], data[rows[old] :])

    def _check_masked(
        self, array: Array, cache: Cache, rows: NDArray[np.uint8], dtype: str
    ) -> None:
        """A kernel multiplies these by zero."""
        if rows.any() and _holds_foreign_nan(rows.reshape(len(rows), -1), dtype):
            raise WrongBytesError(
                f"{cache!r} read a NaN that {array} did not write, in a masked part of a page; "
                "something wrote outside its own slots"
            )

    def _compare(
        self,
        array: Array,
        cache: Cache,
        found: NDArray[np.uint8],
        expected: NDArray[np.uint8],
        positions: NDArray[Any],
    ) -> None:
        if not np.array_equal(found, expected):
            first = positions[np.argwhere(found != expected)[0][0]]
            raise WrongBytesError(f"{cache!r} read wrong bytes at position {first} of {array}")
        self.bytes_checked += found.size
