"""What a manager holds and has done."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import attrs

from kvflow.devices.device import Route
from kvflow.lifecycle import State
from kvflow.runtime.admission import Admission
from kvflow.runtime.copies import Copies
from kvflow.runtime.offload import Offload
from kvflow.runtime.request import Request
from kvflow.runtime.room import DEVICE, HOST, Room
from kvflow.runtime.tenants import Tenants
from kvflow.runtime.totals import Totals
from kvflow.stores.chain import StoreCounters


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


@attrs.frozen
class GroupStats:
    """One group's pages in one tier."""

    page_bytes: int
    pages: int
    """Those in use and those only cached."""
    pages_in_use: int
    pages_copied_in: int
    """From the host to the device, or from the device to the host."""
    evictions: int
    eviction_age_seconds: float
    """How long the evicted pages had been unused, summed."""


@attrs.frozen
class TierStats:
    """`written` is into this tier and `read` is out of it; for the device, copies within it."""

    capacity_bytes: int = 0
    used_bytes: int = 0
    pages: int = 0
    pages_in_use: int = 0
    reused_tokens: int = 0
    evictions: int = 0
    eviction_age_seconds: float = 0.0
    bytes_written: int = 0
    write_seconds: float = 0.0
    bytes_read: int = 0
    read_seconds: float = 0.0
    errors: int = 0
    groups: dict[str, GroupStats] = attrs.Factory(dict)
    skipped_writes: int = 0
    """The pages that a store was not given, because it was behind or not answering."""

    @property
    def utilization(self) -> float:
        return _ratio(self.used_bytes, self.capacity_bytes)

    @property
    def mean_eviction_age(self) -> float:
        return _ratio(self.eviction_age_seconds, self.evictions)


@attrs.frozen
class TenantStats:
    """Sizes are as of now, and are what `set_quota` bounds."""

    requests: int
    prompt_tokens: int
    reused_tokens: int
    waiting: int
    """Requests that have not yet been admitted, a scheduler's too."""
    running_bytes: int
    cached_bytes: int
    host_cached_bytes: int

    @property
    def hit_rate(self) -> float:
        return _ratio(self.reused_tokens, self.prompt_tokens)


@attrs.frozen
class Stats:
    """Counts run from the manager's opening. Warm-up requests show only as pages."""

    requests: int
    prompt_tokens: int
    waiting: int
    """Requests in the admission queue now."""
    waits: int
    wait_seconds: float
    tiers: dict[str, TierStats]
    """`device` and `host`, and `disk` and `remote` where they are configured."""
    states: dict[State, int]
    """Requests in each state now; for `released`, all so far."""
    transitions: dict[tuple[State, str, State], int]
    """By source, event and destination."""
    tenants: dict[str, TenantStats] = attrs.Factory(dict)

    @property
    def pages_in_use(self) -> int:
        """Pages that a request or a copy holds, over all tiers."""
        return sum(tier.pages_in_use for tier in self.tiers.values())

    @property
    def reused_tokens(self) -> int:
        return sum(tier.reused_tokens for tier in self.tiers.values())

    @property
    def hit_rate(self) -> float:
        return _ratio(self.reused_tokens, self.prompt_tokens)

    @property
    def errors(self) -> int:
        return sum(tier.errors for tier in self.tiers.values())


def _memory_tier(room: Room, copies: Copies, tier: int, reused: int) -> TierStats:
    groups = {}
    for number, group in enumerate(room.layout.groups):
        pages, in_use, evictions, age, copied_in = room.books.usage(tier, number)
        groups[group.name] = GroupStats(group.page_bytes, pages, in_use, copied_in, evictions, age)
    on_device = tier == DEVICE
    written = copies.traffic[Route.DEVICE_TO_DEVICE if on_device else Route.DEVICE_TO_HOST]
    read = written if on_device else copies.traffic[Route.HOST_TO_DEVICE]
    return TierStats(
        capacity_bytes=room.geometry(tier).size,
        used_bytes=sum(group.pages * group.page_bytes for group in groups.values()),
        pages=sum(group.pages for group in groups.values()),
        pages_in_use=sum(group.pages_in_use for group in groups.values()),
        reused_tokens=reused,
        evictions=sum(group.evictions for group in groups.values()),
        eviction_age_seconds=sum(group.eviction_age_seconds for group in groups.values()),
        bytes_written=written.bytes,
        write_seconds=written.seconds,
        bytes_read=read.bytes,
        read_seconds=read.seconds,
        errors=written.errors + (0 if on_device else read.errors),
        groups=groups,
    )


def store_tier(counted: StoreCounters, held: int, reused: int, unwritten: int) -> TierStats:
    return TierStats(
        **attrs.asdict(attrs.evolve(counted.usage, errors=counted.errors)),
        pages_in_use=held,
        reused_tokens=reused,
        bytes_written=counted.bytes_written,
        write_seconds=counted.write_seconds,
        bytes_read=counted.bytes_read,
        read_seconds=counted.read_seconds,
        skipped_writes=counted.skipped_writes + unwritten,
    )


def _tenants(
    room: Room, totals: Totals, tenants: Tenants, requests: Iterable[Request]
) -> dict[str, TenantStats]:
    if not tenants.named:
        return {}
    waiting = Counter(one.tenant for one in requests if not one.admitted and not one.ended)
    return {
        name: TenantStats(
            (counted := totals.tenants[tenant.number]).requests,
            counted.prompt_tokens,
            counted.reused_tokens(),
            waiting[tenant.number],
            sum(tenant.running.values()),
            room.books.cached_bytes(tenant.number, DEVICE),
            room.books.cached_bytes(tenant.number, HOST),
        )
        for name, tenant in tenants.named.items()
    }


def collect(
    room: Room,
    copies: Copies,
    offload: Offload,
    totals: Totals,
    admission: Admission,
    requests: Iterable[Request],
) -> Stats:
    transitions = totals.transitions()
    states = Counter({State.SUSPENDED: totals.created})
    for (source, _, destination), count in transitions.items():
        states[source] -= count
        states[destination] += count
    on_device, on_host, *in_stores = totals.reused_tokens()
    tiers = {
        "device": _memory_tier(room, copies, DEVICE, on_device),
        "host": _memory_tier(room, copies, HOST, on_host),
    }
    for store, (name, counted) in enumerate(offload.counters().items()):
        held, unwritten = offload.pages_held[store], room.books.skipped_writes
        tiers[name] = store_tier(counted, held, in_stores[store], unwritten)
    return Stats(
        requests=totals.requests,
        prompt_tokens=totals.prompt_tokens,
        waiting=len(admission.line),
        waits=totals.waits,
        wait_seconds=totals.wait_seconds,
        tiers=tiers,
        states={state: states[state] for state in State},
        transitions=transitions,
        tenants=_tenants(room, totals, admission.tenants, requests),
    )
