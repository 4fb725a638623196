"""The manager: it owns the tiers, admits requests and answers questions about capacity."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from typing import Any, Self

from kvflow import stats
from kvflow._native import core
from kvflow.batch import Batch
from kvflow.cache import Cache, Tokens
from kvflow.config import Config
from kvflow.devices.device import ArrayView, Stream
from kvflow.errors import ConfigError, InvalidArgumentError
from kvflow.events import MAX_BLOCKS, EventSource, EventStream
from kvflow.graph import StateGraph
from kvflow.layout.capacity import largest
from kvflow.layout.scope import MediaItems, split_media
from kvflow.lifecycle import State
from kvflow.placement import Placements
from kvflow.ranks import Ranks
from kvflow.runtime.admission import Admission
from kvflow.runtime.arguments import (
    checked_choice,
    checked_count,
    checked_id,
    checked_length,
    checked_request,
    checked_seconds,
    prompt_length,
)
from kvflow.runtime.arrival import Arrivals
from kvflow.runtime.audit import audit_requests
from kvflow.runtime.copies import Copies
from kvflow.runtime.gate import Gate
from kvflow.runtime.generations import Generations
from kvflow.runtime.handlers import Handlers
from kvflow.runtime.lifetime import Lifetime
from kvflow.runtime.offload import Offload
from kvflow.runtime.origins import Origins, Salt
from kvflow.runtime.progress import Clock, Progress
from kvflow.runtime.request import MATCH, RESTART, Request
from kvflow.runtime.resizing import Resizer
from kvflow.runtime.retention import Retention
from kvflow.runtime.shard import LocalShard, Shard
from kvflow.runtime.spill import Spill
from kvflow.runtime.steps import Steps
from kvflow.runtime.sweep import Sweeper
from kvflow.runtime.tasks import Tasks
from kvflow.runtime.totals import Totals
from kvflow.sizes import parse_size
from kvflow.stores.selection import configured_stores
from kvflow.stores.store import Store

MAX_PRIORITY = 100


class KVCacheManager:
    """Use it in `async with`, and from the thread of that event loop alone.

    Its device pages are in memory of its own, in an engine's `tensors`, or with the workers of
    `ranks`. docs/integrating.md describes the last two.
    """

    def __init__(self, config: Config, *, tensors: Any = None, ranks: Ranks | None = None) -> None:
        if not isinstance(config, Config):
            raise ConfigError("a manager takes a Config; pass kvflow.Config(model, ...)")
        # Each part is given those that it uses, which all come before it.
        stores = self._make_stores(config)
        shard: Shard
        if ranks is None:
            shard = LocalShard.of(config, stores, tensors)
        elif isinstance(ranks, Ranks) and tensors is None:
            shard = ranks._shard_of(config, stores)
        else:
            raise ConfigError("ranks takes a kvflow.Ranks; tensors then go to each Worker")
        self._shard, self._room = shard, (room := shard.room)
        self._placements = placements = self._make_placements()
        self._totals = totals = Totals(2 + len(stores))
        self._gate, self._progress = gate, progress = Gate(), Progress()
        if ranks is not None:
            ranks._attach(room, gate, progress)
        self._tasks = tasks = Tasks(gate.fail)
        clock = Clock(room.books)
        self._retention = Retention(room.books, config.tokens_per_block, tasks)
        self._generations = generations = Generations(shard.stores, tasks)
        generations.on_change.append(self._retention.clear)
        gate.on_shut.append(lambda *_: self._retention.clear())
        self._copies = copies = Copies(room, shard, gate, clock, progress)
        self._offload = offload = Offload(room, shard, copies, generations, tasks, clock, progress)
        self._spill = spill = Spill(room, placements, copies, offload, tasks, progress)
        self._admission = admission = Admission(
            room, placements, spill, copies, offload, gate, clock, progress
        )
        arrivals = Arrivals(
            room, placements, admission, copies, offload, totals, tasks, clock, progress
        )
        parts = arrivals, admission, spill, copies, offload, totals, gate, tasks, clock, progress
        self._handlers = handlers = Handlers(room, placements, *parts)
        self._steps = steps = Steps(room, shard, handlers, admission, copies, gate, clock)
        self._origins = origins = Origins(
            room,
            placements,
            handlers,
            arrivals,
            admission,
            offload,
            generations,
            totals,
            gate,
            tasks,
        )
        self._sweeper = Sweeper(room.books, tasks, progress)
        generations.on_change.append(self._sweeper.start)
        self._events = EventSource(room, copies, generations, gate)
        self._resizer = Resizer(room, shard, placements, arrivals, spill, copies, gate, progress)
        self._lifetime = Lifetime(
            room, shard, placements, handlers, offload, generations, gate, tasks, clock, progress
        )
        self._revisions = {config.model.revision}
        self._cache_of = partial(Cache, gate, handlers, steps, arrivals, admission, origins)

    # The test harness replaces these two.

    def _make_stores(self, config: Config) -> list[Store]:
        return configured_stores(config)

    def _make_placements(self) -> Placements[Request]:
        return Placements()

    async def __aenter__(self) -> Self:
        await self._lifetime.open()
        return self

    async def __aexit__(self, *error: object) -> None:
        """Ends every live cache, and writes reusable pages down within `close_timeout`."""
        await self._lifetime.close()

    @property
    def config(self) -> Config:
        return self._room.config

    @property
    def device(self) -> str:
        """The device in use: what `auto` chose."""
        return self._shard.name

    # Requests.

    def create(
        self,
        prompt: Tokens,
        *,
        max_new_tokens: int = 0,
        salt: Salt = None,
        adapter: str | None = None,
        media: MediaItems = (),
        max_reused_tokens: int | None = None,
        max_decode_tokens: int | None = None,
        prefilled: bool | str = False,
        request_id: str | None = None,
        stream: Stream = None,
        publish: bool = True,
        tenant: str | None = None,
    ) -> Cache:
        """A suspended cache that holds no page yet. docs/api.md describes the options."""
        self._gate.check()
        origins = self._origins
        count, length = checked_request(self._room.capacity, prompt, max_new_tokens)
        limit, step = count - 1, None
        if max_reused_tokens is not None:
            limit = min(limit, checked_count("max_reused_tokens", max_reused_tokens))
        if max_decode_tokens is not None:
            step = checked_count("max_decode_tokens", max_decode_tokens, 1)
        ticket = None if type(prefilled) is bool else origins.checked_ticket(prefilled)
        if request_id is not None or stream is not None:
            request_id, stream = checked_id(request_id), self._shard.checked_stream(stream)
        if tenant is not None:
            self._admission.tenants.check(tenant, count, length, step)

        encoded = self._room.layout.has_encoder
        if encoded and isinstance(media, Iterable):
            media = tuple(media)
        sequence = origins.open(prompt, salt, adapter, media, length)
        if prefilled:
            request = origins.begin_prefilled(sequence, ticket, request_id, step)
        else:
            request = origins.begin(sequence, MATCH, request_id, step)
            request.reuse_limit = limit
        if encoded and sequence.encoder_length:
            _, request.encoder_input = split_media(media)
        if stream is not None:
            request.stream = stream
        if not publish:
            request.unshare()
        if tenant is not None:
            self._admission.take_turns()
            self._admission.tenants.enrol(request, tenant)
        return self._cache_of(request)

    def _restart(self, earlier: Cache, prompt: Tokens, **options: Any) -> Cache:
        """For the scheduler: `create`, in place of a preempted cache, and as the same request."""
        cache, before = (
            self.create(prompt, request_id=earlier.request_id, **options),
            earlier._request,
        )
        if before.admitted or before.origin is RESTART:
            cache._request.origin = RESTART
        if before.unshared:
            cache._request.unshare()
        if before.tenant:
            self._admission.tenants.inherit(cache._request, before)
        return cache

    async def acquire(self, prompt: Tokens, **options: Any) -> Cache:
        """`create`, then wait in line until the request is sure to be able to finish."""
        if len(self._admission.newcomers) >= self._admission.max_waiting:
            # "Retry later" is no answer to one that can never fit.
            new_tokens = options.get("max_new_tokens", 0)
            checked_length(self._room.capacity, prompt_length(prompt), new_tokens)
            self._admission.check_not_full(self._admission.tenants.number_of(options.get("tenant")))
        cache = self.create(prompt, **options)
        request = cache._request
        self._handlers.resume_new(request)
        if request.pending or request.ended:
            await self._handlers.settle(request, "resume")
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
        self._gate.check()
        decode = checked_choice("state", state, (State.PREFILL, State.DECODE)) == State.DECODE
        count = checked_count("count", count)
        tokens = checked_length(self._room.capacity, checked_count("tokens", tokens, 1), 0)
        return list(map(self._cache_of, await self._origins.warm_up(count, tokens, decode)))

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
        parts = self._room, self._shard.mirror, self._steps, self._gate
        return Batch(*parts, caches, stream, max_rows, max_tokens, max_length)

    def pool(
        self, layer: int, *, draft: bool = False, scales: bool = False, buffer: str | None = None
    ) -> ArrayView:
        """A writable DLPack view of a layer's pages or a `buffer`'s, or of their scales."""
        self._gate.check_open()
        return self._shard.pool(layer, draft, scales, buffer)

    def watch(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Call `callback` whenever a state changes or room may have appeared. Returns the undo.

        It runs in the middle of the manager's work, so it should only wake a task. What it
        raises is logged.
        """
        if not callable(callback):
            raise InvalidArgumentError("watch takes a function of no arguments")
        watchers = self._progress.watchers
        watchers.append(callback)
        return lambda: watchers.remove(callback) if callback in watchers else None

    # Prefixes.

    async def probe(
        self,
        prompt: Tokens,
        *,
        salt: Salt = None,
        adapter: str | None = None,
        media: MediaItems = (),
    ) -> int:
        """The `reused_tokens` that this prompt would get now. It pins and refreshes nothing."""
        self._gate.check()
        return await self._origins.probe(self._origins.open(prompt, salt, adapter, media, 0))

    async def prefetch(
        self,
        prompt: Tokens,
        *,
        salt: Salt = None,
        adapter: str | None = None,
        media: MediaItems = (),
    ) -> int:
        """Bring a prefix up to the device, if there is room to spare. Returns its tokens there."""
        self._gate.check()
        limit = min(prompt_length(prompt), self.max_sequence_length)
        sequence = self._origins.open(prompt, salt, adapter, media, limit)
        return await self._origins.prefetch(sequence, limit)

    def keep(
        self,
        prompt: Tokens,
        *,
        priority: int = 1,
        seconds: float | None = None,
        salt: Salt = None,
        adapter: str | None = None,
        media: MediaItems = (),
    ) -> int:
        """Evict what memory holds of this prefix after all of a lower priority. Returns its tokens.

        Ordinary pages have priority 0, to which it goes back after `seconds`.
        """
        self._gate.check()
        if (priority := checked_count("priority", priority)) > MAX_PRIORITY:
            raise InvalidArgumentError(f"priority must be from 0 to {MAX_PRIORITY}, not {priority}")
        seconds = None if seconds is None else checked_seconds("seconds", seconds)
        tokens = core.read_tokens(prompt)
        sequence = self._origins.open(tokens, salt, adapter, media, 0)
        return self._retention.keep(sequence, tokens, priority, seconds)

    def set_quota(
        self,
        tenant: str,
        *,
        cached: int | str | None = None,
        running: int | str | None = None,
        weight: float = 1,
        host_cached: int | str | None = None,
    ) -> None:
        """Replace a tenant's limits. What is left out has none; docs/tenants.md has the rules.

        `cached` bounds its unused pages on the device, and on the host too unless `host_cached`
        is given. `running` bounds what its admitted requests need at their full lengths.
        """
        self._gate.check()
        named = {"cached": cached, "host_cached": host_cached, "running": running}
        device, host, most = (
            None if size is None else parse_size(name, size, self.config.bytes_per_token)
            for name, size in named.items()
        )
        host = device if host is None else host
        self._admission.tenants.set_quota(tenant, device, host, most, weight)
        self._admission.take_turns()
        self._progress.advance()

    async def clear(self) -> None:
        """Forget every prefix in every tier. Running requests go on, and publish nothing more."""
        self._gate.check()
        self._generations.advance()
        if self._offload.traits:
            await self._tasks.call(self._generations.clear_stores)
        await self._sweeper.finished()

    async def set_revision(self, revision: str) -> None:
        """The weights have changed: share only with managers whose model has this revision."""
        self._gate.check()
        if not isinstance(revision, str):
            raise InvalidArgumentError(f"revision must be a str, not a {type(revision).__name__}")
        repeated = revision in self._revisions
        self._revisions.add(revision)
        self._room.set_revision(revision)
        self._generations.revise()
        await self._shard.change_revision()
        if repeated:  # Its name no longer tells the weights apart.
            await self.clear()
        await self._sweeper.finished()

    async def sleep(self, *, timeout: float = 30.0) -> None:
        """Move what the device holds to lower tiers, and unmap its memory until `wake`.

        It waits up to `timeout` seconds for running requests to end or be suspended.
        """
        self._gate.check()
        await self._tasks.call(partial(self._resizer.sleep, checked_seconds("timeout", timeout)))

    async def wake(self) -> None:
        """Map the device's memory again, at the same addresses, and admit those that wait."""
        self._gate.check()
        await self._tasks.call(self._resizer.wake)

    async def resize(self, tier: str, size: int | str, *, timeout: float = 30.0) -> None:
        """Change the size of the `device`, `host` or `disk` tier. No address changes.

        Shrinking waits up to `timeout` seconds for the requests that use the memory given up.
        """
        self._gate.check()
        tier = checked_choice("tier", tier, self._resizer.tiers)
        size = parse_size("size", size, self.config.bytes_per_token)
        timeout = checked_seconds("timeout", timeout)
        await self._tasks.call(partial(self._resizer.resize, tier, size, timeout))

    # Capacity. Each figure is for requests that share nothing, under guaranteed admission.

    @property
    def max_sequence_length(self) -> int:
        """The longest prompt + max_new_tokens that is accepted."""
        return self._room.capacity.max_sequence_length

    def longest_sequence(self, batch_size: int) -> int:
        """The longest that this many requests can all be on an idle device."""
        return self._room.capacity.longest_sequence(checked_count("batch_size", batch_size, 1))

    def max_resident_sequences(self, length: int | None = None) -> int:
        """How many requests of `length` tokens, by default the longest, an idle device admits."""
        length = self.max_sequence_length if length is None else checked_count("length", length, 1)
        return self._room.capacity.max_resident_sequences(length)

    def available_tokens(self) -> int:
        """The longest request that the device has room for now."""
        capacity, books = self._room.capacity, self._room.books
        return largest(
            lambda length: books.slack(capacity.pages_needed(length)) >= 0, self.max_sequence_length
        )

    def total_pages(self) -> dict[str, int]:
        """By group, the device's pages if that group had them all, without the null page."""
        geometry = self._room.capacity.geometry
        return self._room.by_group(map(operator.sub, geometry.pages, geometry.pages_per_slab))

    def free_pages(self) -> dict[str, int]:
        """By group, the pages that could be promised now, if that group took them all."""
        return self._room.free_pages()

    # Looking inside.

    def stats(self) -> stats.Stats:
        parts = self._room, self._copies, self._offload, self._totals
        return stats.collect(*parts, self._admission, self._placements)

    def graph(self) -> StateGraph:
        """The life cycle, with the requests now in each state and the traffic on each edge."""
        return StateGraph(self.stats())

    def events(self, *, max_blocks: int = MAX_BLOCKS) -> EventStream:
        """Blocks stored and removed from now on. A reader `max_blocks` behind gets a `Gap`."""
        return self._events.subscribe(checked_count("max_blocks", max_blocks, 1))

    def audit(self) -> None:
        """Recount everything from scratch, and raise AuditError if an invariant is broken."""
        self._room.books.audit()
        audit_requests(self._placements, self._admission.line, self._spill)
