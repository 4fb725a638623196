"""Sends a prefix down to one tier and back through the manager's public calls, against a clock."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import anyio
import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow import Attention, Cache, Config, KVCacheManager, ModelSpec
from kvflow.cli.bench.limits import Limit
from kvflow.errors import KVFlowError, StoreError
from kvflow.layout.groups import Layout
from kvflow.testing import WrongBytesError
from kvflow.testing.pool_bytes import PoolBytes

_BLOCK_TOKENS = 16
_HEAD_DIM = 128
HEAD_BYTES = _BLOCK_TOKENS * 2 * _HEAD_DIM * 2
"""What one KV head adds to a page."""

_TICK = 0.001
_STALL_SECONDS = 10.0
_CHECKED_AT_ONCE = 1 << 20
_MOST_ROUNDS = 9
_SECONDS_FOR_ROUNDS = 2.5


@attrs.frozen
class Result:
    """One route at one page size. Rates are the medians of the rounds."""

    route: str
    page_bytes: int
    bytes: int
    rounds: int
    bytes_per_second: float
    limit: str
    limit_bytes_per_second: float
    share_of_limit: float
    """The median of the rounds' own ratios, so that a change in the machine's load cancels out."""
    loop_lag_p99_seconds: float


@attrs.frozen
class _Timing:
    seconds: list[float] = attrs.Factory(list)
    limit_seconds: list[float] = attrs.Factory(list)
    lags: list[list[float]] = attrs.Factory(list)

    def time_limit(self, move: Callable[[], object]) -> None:
        started = time.perf_counter()
        move()
        self.limit_seconds.append(time.perf_counter() - started)

    @contextlib.contextmanager
    def timing_route(self) -> Iterator[None]:
        """Meanwhile a timer is set every millisecond, and notes how late it fires."""
        loop = asyncio.get_running_loop()
        lags: list[float] = []
        timer: asyncio.TimerHandle

        def tick() -> None:
            nonlocal timer
            lags.append(max(0.0, loop.time() - timer.when()))
            timer = loop.call_later(_TICK, tick)

        timer = loop.call_later(_TICK, tick)
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds.append(time.perf_counter() - started)
            timer.cancel()
            self.lags.append([*lags, max(0.0, loop.time() - timer.when())])

    def result(self, route: str, page_bytes: int, volume: int, limit: str) -> Result:
        warm = slice(len(self.seconds) > 1, None)
        seconds, limit_seconds = self.seconds[warm], self.limit_seconds[warm]
        lag = np.quantile(np.concatenate(self.lags[warm]), 0.99, method="inverted_cdf")
        return Result(
            route=route,
            page_bytes=page_bytes,
            bytes=volume,
            rounds=len(seconds),
            bytes_per_second=volume / statistics.median(seconds),
            limit=limit,
            limit_bytes_per_second=volume / statistics.median(limit_seconds),
            share_of_limit=float(np.median(np.divide(limit_seconds, seconds))),
            loop_lag_p99_seconds=float(lag),
        )


class _Prefix:
    """A prompt that fills the device. Its bytes differ from page to page and round to round."""

    def __init__(self, manager: KVCacheManager, tier: str, page_bytes: int, pages: int) -> None:
        self._manager, self._tier, self._volume = manager, tier, pages * page_bytes
        self._pool = PoolBytes(manager.pool(0))
        self._random = np.random.default_rng()
        self._words = self._random_words(page_bytes // 8)
        self._pages, self._step = pages, max(1, _CHECKED_AT_ONCE // page_bytes)
        self._tokens = pages * _BLOCK_TOKENS
        # One token more, since a prompt's last token is never reused.
        self._prompt = np.zeros(self._tokens + 1, np.int32)

    async def round_trip(self, down: _Timing, up: _Timing) -> None:
        manager, tokens = self._manager, self._tokens
        marks = self._random_words(self._pages)
        expected = manager.stats().tiers[self._tier].bytes_written + self._volume
        owner = await manager.acquire(self._prompt)
        async with owner, manager.create(self._prompt + 1) as rival:
            await owner.reserve(tokens)
            self._fill(owner, marks)
            with down.timing_route():
                await owner.commit(self._prompt[:tokens])
                await owner.release_resources()
                # A store is written at once, and the host when the room is wanted.
                if self._tier != "host":
                    await self._until_written(expected)
                await rival.resume()
                await rival.reserve(tokens + 1)
            # Or a copy that never ran could pass, on the bytes that it should have replaced.
            self._fill(rival, ~marks)
        with up.timing_route():
            reader = await manager.acquire(self._prompt)
        async with reader:
            self._check(reader, marks)

    def _random_words(self, count: int) -> NDArray[np.uint64]:
        return self._random.integers(0, 2**64, count, np.uint64)

    def _contents(
        self, cache: Cache, marks: NDArray[np.uint64]
    ) -> Iterator[tuple[NDArray[np.int32], NDArray[np.uint8]]]:
        table = cache.page_table(0)[: self._pages]
        for start in range(0, self._pages, self._step):
            rows = slice(start, start + self._step)
            words = marks[rows, None] ^ self._words
            yield table[rows], words.view(np.uint8).reshape(-1, *self._pool.page_shape)

    def _fill(self, cache: Cache, marks: NDArray[np.uint64]) -> None:
        for pages, content in self._contents(cache, marks):
            self._pool.write(pages, content)

    def _check(self, cache: Cache, marks: NDArray[np.uint64]) -> None:
        if cache.reused_tokens != self._tokens:
            raise self._shortfall("gave back")
        for pages, content in self._contents(cache, marks):
            if not np.array_equal(self._pool.read(pages), content):
                raise WrongBytesError(f"a page came back from the {self._tier} tier changed")

    async def _until_written(self, expected: int) -> None:
        changed = asyncio.Event()
        stop_watching = self._manager.watch(changed.set)
        try:
            while (stats := self._manager.stats().tiers[self._tier]).bytes_written < expected:
                changed.clear()
                with anyio.move_on_after(0 if stats.errors else _STALL_SECONDS) as waiting:
                    await changed.wait()
                if waiting.cancelled_caught:
                    raise self._shortfall("took")
        finally:
            stop_watching()

    def _shortfall(self, verb: str) -> StoreError:
        errors = self._manager.stats().errors
        return StoreError(
            f"the {self._tier} tier {verb} only some of the pages ({errors} errors); check that "
            "it works and has room, or give a smaller --volume"
        )


async def measure(
    tier: str, limit: Limit, *, page_bytes: int, volume: int, rounds: int | None, **settings: Any
) -> list[Result]:
    """The routes to and from `tier`, which `settings` give to the manager's Config.

    The limit and the route take turns. A first round warms both up, and counts only if it leaves
    no time for another.
    """
    layer = Attention(kv_heads=page_bytes // HEAD_BYTES, head_dim=_HEAD_DIM, dtype="float16")
    pages = volume // page_bytes
    config = Config(
        # A name that nobody else has, so that clearing touches nobody else's pages.
        ModelSpec(f"bench-{secrets.token_hex(16)}", [layer]),
        device_size=volume + 2 * page_bytes,  # With the null page, and one for the last token.
        tokens_per_block=_BLOCK_TOKENS,
        max_chunk_tokens=(pages + 1) * _BLOCK_TOKENS,
        **settings,
    )
    down, up = _Timing(), _Timing()
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(limit.forget, Layout(config).identity)
        manager = await stack.enter_async_context(KVCacheManager(config))
        prefix = _Prefix(manager, tier, page_bytes, pages)
        deadline = time.monotonic() + _SECONDS_FOR_ROUNDS
        try:
            for _ in range(1 + (rounds or _MOST_ROUNDS)):
                down.time_limit(limit.write)
                up.time_limit(limit.read)
                limit.reset()
                await prefix.round_trip(down, up)
                await manager.clear()
                if rounds is None and time.monotonic() > deadline:
                    break
        except BaseException:
            with contextlib.suppress(KVFlowError):
                await manager.clear()
            raise
    return [
        down.result(f"device to {tier}", page_bytes, volume, limit.method),
        up.result(f"{tier} to device", page_bytes, volume, limit.method),
    ]
