"""A manager's statistics as Prometheus metrics: `REGISTRY.register(Collector(manager))`."""

from __future__ import annotations

import asyncio
import contextlib
import re
import threading
import time
from collections.abc import Iterable, Iterator, Mapping

from kvflow.errors import InvalidArgumentError, InvalidStateError
from kvflow.lifecycle import TABLE, State
from kvflow.manager import KVCacheManager
from kvflow.runtime.arguments import checked_seconds
from kvflow.stats import Stats

__all__ = ["Collector"]

try:
    from prometheus_client import Metric, registry
except ImportError as error:
    raise ImportError(
        "Prometheus metrics need prometheus-client; run `pip install 'kvflow[prometheus]'`"
    ) from error

# The metric's name, the field that it reads, and its help. A counter's name ends in _total.
_OF_MANAGER = (
    ("requests_total", "requests", "Requests admitted."),
    ("prompt_tokens_total", "prompt_tokens", "Prompt tokens of the requests admitted."),
    ("waiting_requests", "waiting", "Requests in the admission queue."),
    ("waits_total", "waits", "Waits in the admission queue."),
    ("wait_seconds_total", "wait_seconds", "Time spent in the admission queue."),
)
OF_TIER = (
    ("capacity_bytes", "capacity_bytes", "The tier's size."),
    ("used_bytes", "used_bytes", "Bytes in use or cached."),
    ("pages", "pages", "Pages in use or cached."),
    ("pages_in_use", "pages_in_use", "Pages that a request or a copy holds."),
    ("reused_tokens_total", "reused_tokens", "Prompt tokens found in the tier."),
    ("evictions_total", "evictions", "Pages evicted."),
    ("eviction_age_seconds_total", "eviction_age_seconds", "Idle time of the evicted pages."),
    ("written_bytes_total", "bytes_written", "Bytes copied into the tier."),
    ("write_seconds_total", "write_seconds", "Time that copies into the tier took."),
    ("read_bytes_total", "bytes_read", "Bytes copied out of the tier."),
    ("read_seconds_total", "read_seconds", "Time that copies out of the tier took."),
    ("errors_total", "errors", "Failed copies, reads and writes."),
    ("skipped_writes_total", "skipped_writes", "Pages that a lagging store was not given."),
)
_OF_GROUP = (
    ("page_bytes", "page_bytes", "The size of one page."),
    ("pages", "pages", "Pages in use or cached."),
    ("pages_in_use", "pages_in_use", "Pages that a request or a copy holds."),
    ("copied_in_pages_total", "pages_copied_in", "Pages copied in from the other memory tier."),
    ("evictions_total", "evictions", "Pages evicted."),
    ("eviction_age_seconds_total", "eviction_age_seconds", "Idle time of the evicted pages."),
)
_OF_TENANT = (
    ("requests_total", "requests", "Requests admitted."),
    ("prompt_tokens_total", "prompt_tokens", "Prompt tokens of the requests admitted."),
    ("reused_tokens_total", "reused_tokens", "Prompt tokens found in any tier."),
    ("waiting_requests", "waiting", "Requests not yet admitted."),
    ("running_bytes", "running_bytes", "What its running requests need at full length."),
    ("cached_bytes", "cached_bytes", "Its unused pages on the device."),
    ("host_cached_bytes", "host_cached_bytes", "Its unused pages on the host."),
)
_OWN_LABELS = ("tier", "group", "state", "source", "event", "destination")


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class Collector(registry.Collector):
    """Make it on the manager's event loop; any thread may then scrape it.

    `labels` go on every sample. A scrape from another thread waits up to `timeout` seconds for the
    loop, and then gives the last figures; `kvflow_stats_age_seconds` says how old they are.
    """

    def __init__(
        self,
        manager: KVCacheManager,
        *,
        labels: Mapping[str, object] | None = None,
        timeout: float = 1.0,
    ) -> None:
        self._gate = manager._gate
        loop = self._gate.loop if self._gate.on_its_thread else _running_loop()
        if loop is None:
            raise InvalidStateError("no event loop is running; make the Collector on the manager's")
        self._labels = {name: str(value) for name, value in (labels or {}).items()}
        for name in self._labels:
            if name in _OWN_LABELS or not re.fullmatch(r"[a-zA-Z]\w*", str(name), re.ASCII):
                raise InvalidArgumentError(
                    f"{name!r} cannot name a label; use letters, digits and underscores, and none "
                    f"of {', '.join(_OWN_LABELS)}"
                )
        self._manager, self._loop = manager, loop
        self._timeout = checked_seconds("timeout", timeout)
        self._fresh = threading.Event()
        self._refresh()

    def _refresh(self) -> None:
        try:
            self._latest = self._manager.stats(), time.monotonic()
        finally:
            self._fresh.set()

    def _read(self) -> tuple[Stats, float]:
        """Only the loop's thread may look at the books."""
        if _running_loop() is self._loop or self._gate.on_its_thread:
            self._refresh()
        elif self._loop.is_running() or self._gate.refusal is None:  # A Runner's may rest.
            with contextlib.suppress(RuntimeError):  # The loop has closed since.
                if self._fresh.is_set():  # Scrapes of a stuck loop do not pile up in its queue.
                    self._fresh.clear()
                    self._loop.call_soon_threadsafe(self._refresh)
                self._fresh.wait(self._timeout)
        return self._latest

    def _metric(
        self, name: str, help: str, samples: Iterable[tuple[Mapping[str, str], float]]
    ) -> Metric:
        name, kind = f"kvflow_{name}", "counter" if name.endswith("_total") else "gauge"
        metric = Metric(name.removesuffix("_total"), help, kind)
        for labels, value in samples:
            metric.add_sample(name, {**self._labels, **labels}, value)
        return metric

    def collect(self) -> Iterator[Metric]:
        stats, taken = self._read()
        tiers = [({"tier": name}, tier) for name, tier in stats.tiers.items()]
        groups = [
            ({**labels, "group": name}, group)
            for labels, tier in tiers
            for name, group in tier.groups.items()
        ]
        for name, field, help in _OF_MANAGER:
            yield self._metric(name, help, [({}, getattr(stats, field))])
        for name, field, help in OF_TIER:
            yield self._metric(f"tier_{name}", help, [(k, getattr(v, field)) for k, v in tiers])
        for name, field, help in _OF_GROUP:
            yield self._metric(f"group_{name}", help, [(k, getattr(v, field)) for k, v in groups])
        # A program from before there were tenants may have a label of this name.
        label = "kvflow_tenant" if "tenant" in self._labels else "tenant"
        tenants = [({label: name}, tenant) for name, tenant in stats.tenants.items()]
        for name, field, help in _OF_TENANT if tenants else ():
            yield self._metric(f"tenant_{name}", help, [(k, getattr(v, field)) for k, v in tenants])
        yield self._metric(
            "live_requests",
            "Requests in each state.",
            [({"state": s.value}, n) for s, n in stats.states.items() if s is not State.RELEASED],
        )
        # Edges with no traffic yet are given too, so that a rate sees the first failure.
        yield self._metric(
            "transitions_total",
            "Traffic on each edge of the life cycle.",
            [
                (
                    {"source": s.value, "event": edge.event, "destination": edge.destination.value},
                    stats.transitions.get((s, edge.event, edge.destination), 0),
                )
                for edge in TABLE
                for s in edge.sources
            ],
        )
        age = time.monotonic() - taken
        yield self._metric("stats_age_seconds", "How old these figures are.", [({}, age)])
