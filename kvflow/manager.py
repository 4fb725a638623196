"""The manager: it owns the tiers, admits requests and answers questions about capacity."""

from __future__ import annotations

import contextlib
import re
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, Self

import anyio

from kvflow import stats
from kvflow._native import core
from kvflow.batch import Batch
from kvflow.cache import HANDOFF_BYTES, Cache, Tokens
from kvflow.config import Config
from kvflow.devices.device import ArrayView, Stream
from kvflow.errors import AuditError, ConfigError, InvalidArgumentError, OutOfPagesError
from kvflow.events import MAX_BLOCKS, EventSource, EventStream
from kvflow.graph import StateGraph
from kvflow.layout.capacity import largest
from kvflow.layout.scope import Media, media_marks, scope_of
from kvflow.lifecycle import State
from kvflow.runtime.arguments import (
    checked_count,
    checked_id,
    checked_length,
    checked_seconds,
    prompt_length,
)
from kvflow.runtime.copies import DEVICE, HOST
from kvflow.runtime.offload import configured_stores
from kvflow.runtime.request import Request
from kvflow.runtime.resizing import resize_memory
from kvflow.runtime.retention import Retention
from kvflow.runtime.services import Services
from kvflow.runtime.warm_up import add_dummies
from kvflow.sizes import parse_size
from kvflow.stores.store import Store

Salt = str | bytes | None
MAX_PRIORITY = 100


class KVCacheManager:
    """Use it in `async with`, and from the thread of that event loop alone."""

    def __init__(self, config: Config) -> None:
        if not isinstance(config, Config):
            raise ConfigError("a manager takes a Config; pass kvflow.Config(model, ...)")
        self._services = Services(config, self._make_stores(config))
        self._tiers = self._services.tiers
        self._retention = Retention(self._services.books, config.tokens_per_block)
        self._events = EventSource(self._services)
        self._resizing = anyio.Lock()

    def _make_stores(self, config: Config) -> list[Store]:
        """The test harness puts its own in their place."""
        return configured_stores(config)

    async def __aenter__(self) -> Self:
        await self._services.open()
        return self

    async def __aexit__(self, *error: object) -> None:
        """Ends every live cache, and writes reusable pages down within `close_timeout`."""
        self._retention.clear()
        await self._services.close()

    @property
    def config(self) -> Config:
        return self._services.config

    @property
    def device(self) -> str:
        """The device in use: what `auto` chose."""
        return self._tiers.device.name

    # Requests.

    def create(
        self,
        prompt: Tokens,
        *,
        max_new_tokens: int = 0,
        salt: Salt = None,
        adapter: str | None = None,
        media: Iterable[Media] = (),
        max_reused_tokens: int | None = None,
        max_decode_tokens: int | None = None,
        prefilled: bool | str = False,
        request_id: str | None = None,
        stream: Stream = None,
    ) -> Cache:
        """A suspended cache that holds no page yet. docs/api.md describes the options."""
        services = self._services
        services.check_open()
        count = prompt_length(prompt)
        if not count:
            raise InvalidArgumentError("the prompt is empty; give at least one token")
        length = checked_length(services, count, max_new_tokens)
        limit, step = count - 1, None
        if max_reused_tokens is not None:
            limit = min(limit, checked_count("max_reused_tokens", max_reused_tokens))
        if max_decode_tokens is not None:
            step = checked_count("max_decode_tokens", max_decode_tokens, 1)
        nonce = None if isinstance(prefilled, bool) else self._handoff_nonce(prefilled)
        if request_id is not None or stream is not None:
            request_id, stream = checked_id(request_id), self._tiers.checked_stream(stream)

        sequence = self._open(prompt, salt, adapter, media, length)
        request = Request(services, sequence, request_id, step)
        if stream is not None:
            request.use_stream(stream)
        if not prefilled:
            request.reuse_limit = limit
            return Cache(request)
        sequence.start_at(count, count)
        request.caller_fills = nonce is None
        if nonce is not None:
            request.secret = nonce + services.books.fingerprint(sequence)
            request.stored_tokens = count
        return Cache(request)

    async def acquire(self, prompt: Tokens, **options: Any) -> Cache:
        """`create`, then wait in line until the request is sure to be able to finish."""
        if self._services.admission.full:  # "Retry later" is no answer to one that can never fit.
            checked_length(self._services, prompt_length(prompt), options.get("max_new_tokens", 0))
            self._services.admission.check_not_full()
        cache = self.create(prompt, **options)
        request = cache._request
        request.fire("resume")
        if request.pending or request.ended:
            await request.settle("resume")
        return cache

    @contextlib.asynccontextmanager
    async def request(self, prompt: Tokens, **options: Any) -> AsyncIterator[Cache]:
        """`acquire`, and release however the block is left."""
        async with await self.acquire(prompt, **options) as cache:
            yield cache

    async def add_dummy_requests(
        self, count: int, tokens: int, *, state: str = "decode"
    ) -> list[Cache]:
        """Warm-up caches of `tokens` tokens, each with its last step reserved. All or nothing."""
        services = self._services
        services.check_open()
        if state not in (State.PREFILL, State.DECODE):
            raise InvalidArgumentError(f'state must be "prefill" or "decode", not {state!r}')
        count = checked_count("count", count)
        tokens = checked_length(services, checked_count("tokens", tokens, 1), 0)
        return [
            Cache(one) for one in await add_dummies(services, count, tokens, state == State.DECODE)
        ]

    def batch(
        self,
        caches: Iterable[Cache] = (),
        *,
        stream: Stream = None,
        max_rows: int | None = None,
        max_tokens: int | None = None,
        max_length: int | None = None,
    ) -> Batch:
        """Rows to step together. With `max_rows`, its tables have a fixed size and address."""
        return Batch(self._services, caches, stream, max_rows, max_tokens, max_length)

    def pool(self, layer: int, *, draft: bool = False, scales: bool = False) -> ArrayView:
        """A zero-copy, writable DLPack view of a layer's pages, or of their scales."""
        self._services.check_open()
        placement = self._tiers.layout.placement(layer, draft)
        part = placement.scales if scales else placement.values
        if part is None:
            raise InvalidArgumentError(f"layer {layer} has no scales; give it values_per_scale")
        geometry = self._tiers.capacity.geometry
        per_slab = geometry.pages_per_slab[placement.group]
        # All that is mapped: during a shrink, tables still name pages past the new size.
        slabs = self._tiers.memory_size(DEVICE) // geometry.slab_bytes
        shape = (slabs * per_slab, *part.shape)
        strides = (geometry.slab_bytes // per_slab, *part.strides)
        return self._tiers.memories[DEVICE].view(part.offset, shape, strides, part.dtype)

    def watch(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Call `callback` whenever a state changes or room may have appeared. Returns the undo.

        It runs in the middle of the manager's work, so it should only wake a task. What it
        raises is logged.
        """
        if not callable(callback):
            raise InvalidArgumentError("watch takes a function of no arguments")
        watchers = self._services.watchers
        watchers.append(callback)
        return lambda: watchers.remove(callback) if callback in watchers else None

    def _open(
        self, prompt: Tokens, salt: Salt, adapter: str | None, media: Iterable[Media], length: int
    ) -> core.Sequence:
        scope = scope_of(self._tiers.layout.identity, salt, adapter)
        plain = media is None or (isinstance(media, tuple) and not media)
        marks = [] if plain else media_marks(media, prompt_length(prompt))
        overrun = self._tiers.capacity.overrun
        return self._services.books.open(scope, prompt, marks, length, length + overrun)

    def _handoff_nonce(self, prefilled: object) -> bytes:
        if not isinstance(prefilled, str) or not re.fullmatch(
            f"[0-9a-f]{{{2 * HANDOFF_BYTES}}}", prefilled
        ):
            raise InvalidArgumentError(
                "prefilled must be a bool, or the text that hand_off returned"
            )
        if "remote" not in self._services.store_names:
            raise InvalidArgumentError("a hand-off needs a remote tier; give Config a remote_url")
        return bytes.fromhex(prefilled)

    # Prefixes.

    async def probe(
        self,
        prompt: Tokens,
        *,
        salt: Salt = None,
        adapter: str | None = None,
        media: Iterable[Media] = (),
    ) -> int:
        """The `reused_tokens` that this prompt would get now. It pins and refreshes nothing."""
        services = self._services
        services.check_open()
        sequence = self._open(prompt, salt, adapter, media, 0)
        try:
            limit = max(0, sequence.known - 1)
            if services.archive:
                await services.archive.look_up(sequence, limit)
            return services.books.probe(sequence, limit)
        finally:
            services.books.release(sequence)

    async def prefetch(
        self,
        prompt: Tokens,
        *,
        salt: Salt = None,
        adapter: str | None = None,
        media: Iterable[Media] = (),
    ) -> int:
        """Bring a prefix up to the device, if there is room to spare. Returns its tokens there."""
        services = self._services
        services.check_open()
        limit = min(prompt_length(prompt), self.max_sequence_length)
        request = Request(
            services, self._open(prompt, salt, adapter, media, limit), None, counted=False
        )
        request.reuse_limit, request.prefetching = limit, True

        def place() -> core.Outcome:
            services.check_open()
            if (outcome := request.place()) is core.Outcome.NO_ROOM:
                raise OutOfPagesError  # No suspended request is to move for a guess.
            return outcome

        async with Cache(request) as cache:
            await request.look_up()
            with contextlib.suppress(OutOfPagesError):
                await services.get_room(place, "a prefetch")
                await cache.resume()
        return cache.reused_tokens

    def keep(
        self,
        prompt: Tokens,
        *,
        priority: int = 1,
        seconds: float | None = None,
        salt: Salt = None,
        adapter: str | None = None,
        media: Iterable[Media] = (),
    ) -> int:
        """Evict what memory holds of this prefix after all of a lower priority. Returns its tokens.

        Ordinary pages have priority 0, to which it goes back after `seconds`.
        """
        self._services.check_open()
        if checked_count("priority", priority) > MAX_PRIORITY:
            raise InvalidArgumentError(f"priority must be from 0 to {MAX_PRIORITY}, not {priority}")
        seconds = None if seconds is None else checked_seconds("seconds", seconds)
        tokens = core.read_tokens(prompt)
        sequence = self._open(tokens, salt, adapter, media, 0)
        return self._retention.keep(sequence, tokens, priority, seconds)

    async def clear(self) -> None:
        """Forget every prefix in every tier. Running requests go on, and publish nothing more."""
        services = self._services
        services.check_open()
        self._retention.clear()
        services.books.clear()
        for listener in services.on_clear:
            listener()
        if services.archive:
            await services.archive.clear()

    async def resize(self, tier: str, size: int | str, *, timeout: float = 30.0) -> None:
        """Change the size of the `device`, `host` or `disk` tier. No address changes.

        Shrinking waits up to `timeout` seconds for the requests that use the memory given up.
        """
        services = self._services
        services.check_open()
        tiers = ["device", "host", *(["disk"] if "disk" in services.store_names else [])]
        if tier not in tiers:
            raise InvalidArgumentError(f"tier must be one of {', '.join(tiers)}, not {tier!r}")
        size, timeout = (
            parse_size("size", size, self.config.bytes_per_token),
            checked_seconds("timeout", timeout),
        )

        async def change() -> None:
            async with self._resizing:
                if tier == "disk" and services.archive:
                    await services.archive.stores.resize(size)
                    services.books.set_disk_size(size)
                else:
                    await resize_memory(
                        services, DEVICE if tier == "device" else HOST, size, timeout
                    )

        await services.tasks.call(change)

    # Capacity. Each figure is for requests that share nothing, under guaranteed admission.

    @property
    def max_sequence_length(self) -> int:
        """The longest prompt + max_new_tokens that is accepted."""
        return self._tiers.capacity.max_sequence_length

    def longest_sequence(self, batch_size: int) -> int:
        """The longest that this many requests can all be on an idle device."""
        return self._tiers.capacity.longest_sequence(checked_count("batch_size", batch_size, 1))

    def max_resident_sequences(self, length: int | None = None) -> int:
        """How many requests of `length` tokens, by default the longest, an idle device admits."""
        length = self.max_sequence_length if length is None else checked_count("length", length, 1)
        return self._tiers.capacity.max_resident_sequences(length)

    def available_tokens(self) -> int:
        """The longest request that the device has room for now."""
        capacity, books = self._tiers.capacity, self._services.books
        return largest(
            lambda length: books.slack(capacity.pages_needed(length)) >= 0, self.max_sequence_length
        )

    def total_pages(self) -> dict[str, int]:
        """By group, the device's pages if that group had them all, without the null page."""
        geometry = self._tiers.capacity.geometry
        return self._services.by_group([(geometry.slabs - 1) * n for n in geometry.pages_per_slab])

    def free_pages(self) -> dict[str, int]:
        """By group, the pages that could be promised now, if that group took them all."""
        return self._services.by_group(self._services.free_pages())

    # Looking inside.

    def stats(self) -> stats.Stats:
        return stats.collect(self._services)

    def graph(self) -> StateGraph:
        """The life cycle, with the requests now in each state and the traffic on each edge."""
        return StateGraph(self.stats())

    def events(self, *, max_blocks: int = MAX_BLOCKS) -> EventStream:
        """Blocks stored and removed from now on. A reader `max_blocks` behind gets a `Gap`."""
        return self._events.subscribe(checked_count("max_blocks", max_blocks, 1))

    def audit(self) -> None:
        """Recount everything from scratch, and raise AuditError if an invariant is broken."""
        services = self._services
        services.books.audit()
        for request in services.requests:
            running = request.state in (State.PREFILL, State.DECODE)
            if request.state is State.RELEASED or (running and not request.sequence.on_device):
                raise AuditError(
                    f"{request.id!r} is in state {request.state}, but its pages disagree"
                )
            if request in services.admission and (request.ended or request.sequence.on_device):
                raise AuditError(
                    f"{request.id!r} is in the admission queue, but has nothing to wait for"
                )
