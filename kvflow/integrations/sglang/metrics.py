"""Each store's statistics in SGLang's own `/metrics`.

That page is put together from files that every process writes, so a collector would not be asked.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from prometheus_client import Counter, Gauge

from kvflow.integrations.deployment import Rank
from kvflow.integrations.prometheus import OF_TIER
from kvflow.stats import TierStats

_LABELS = ("tier", "replica", "rank")


@functools.cache
def series() -> dict[str, Any]:
    """By the field of TierStats that each shows. They outlive a back end that is detached."""
    return {
        field: Counter(f"kvflow_tier_{name}", help, _LABELS, registry=None)
        if name.endswith("_total")
        else Gauge(f"kvflow_tier_{name}", help, _LABELS, registry=None, multiprocess_mode="livesum")
        for name, field, help in OF_TIER
        if field != "pages_in_use"
    }


class TierMetrics:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._shown: dict[str, TierStats] = {}

    def show(self, tiers: Mapping[str, TierStats]) -> None:
        for tier, stats in tiers.items():
            before, self._shown[tier] = self._shown.get(tier), stats
            for field, metric in series().items():
                value = getattr(stats, field)
                if before is not None and value == getattr(before, field):
                    continue
                one = metric.labels(tier, self._rank.replica, self._rank.index)
                if isinstance(metric, Gauge):
                    one.set(value)
                else:
                    one.inc(max(value - (getattr(before, field) if before else 0), 0))
