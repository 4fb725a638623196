"""The connector's figures, as they travel from vLLM's scheduler to its /metrics and its log."""

from __future__ import annotations

from typing import Any

Figures = dict[str, dict[str, Any]]
"""By series, and then by its labels' values, joined with spaces.

A counter has its increase, a gauge its value, and a histogram a list of observations.
"""

COUNTER, GAUGE, HISTOGRAM = "counter", "gauge", "histogram"
SERIES = {
    "hit_tokens": (COUNTER, "tier", "Tokens that were loaded from the tier and not computed."),
    "read_bytes": (COUNTER, "tier", "Bytes copied out of the tier."),
    "written_bytes": (COUNTER, "tier", "Bytes copied into the tier."),
    "evictions": (COUNTER, "tier", "Pages evicted."),
    "errors": (COUNTER, "tier", "Failed copies, reads, writes and look-ups."),
    "skipped_writes": (COUNTER, "tier", "Pages that the tier was not given, as it lagged."),
    "used_bytes": (GAUGE, "tier", "Bytes held. A remote store does not tell."),
    "capacity_bytes": (GAUGE, "tier", "The tier's size. A remote store does not tell."),
    "seconds": (HISTOGRAM, "tier operation", "How long the slowest rank took over a job."),
    "handoffs": (COUNTER, "outcome", "Prompts from a prefill instance: whole or incomplete."),
}
BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


def note(figures: Figures, series: str, labels: str, value: Any) -> None:
    values = figures.setdefault(series, {})
    replaces = SERIES[series][0] == GAUGE or labels not in values
    values[labels] = value if replaces else values[labels] + value


def merged(earlier: Figures, later: Figures) -> Figures:
    both = {series: dict(values) for series, values in earlier.items()}
    for series, values in later.items():
        for labels, value in values.items():
            note(both, series, labels, value)
    return both


def summary(figures: Figures) -> dict[str, int | float]:
    """For vLLM's periodic log line: what is not zero."""
    return {
        f"kvflow_{labels}_{series}": value
        for series, values in figures.items()
        for labels, value in values.items()
        if value and SERIES[series][0] != HISTOGRAM and series != "capacity_bytes"
    }
