"""A report's charts, as SVG. No text of the user's is drawn in them."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Mapping, Sequence

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator, PercentFormatter

from kvflow.cli.report.record import STATUSES, Floats, Spans
from kvflow.cli.report.sweep import Point
from kvflow.sizes import format_size
from kvflow.stats import Stats, TierStats

Samples = Sequence[tuple[float, Stats]]

TIMELINE_REQUESTS = 120
_TIME = "Simulated seconds"
_BLUE, _GREEN, _AMBER, _VIOLET, _GREY = "#3b7dd8", "#2f9e6b", "#e8a317", "#8a63c9", "#cbd2d9"
_TIER_COLOURS = {"device": _BLUE, "host": _GREEN, "disk": _AMBER, "remote": _VIOLET}
_STATUS_COLOURS = dict(zip(STATUSES, (_GREEN, _BLUE, _VIOLET, _AMBER, _GREY), strict=True))
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "kvflow",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 10,
    "text.color": "#1f2933",
    "axes.labelcolor": "#616e7c",
    "xtick.color": "#616e7c",
    "ytick.color": "#616e7c",
    "axes.edgecolor": _GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.xmargin": 0,
    "grid.color": "#eef0f3",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


def style() -> contextlib.AbstractContextManager[None]:
    """Draw under this, which also sets aside the user's matplotlibrc."""
    return matplotlib.style.context(["default", _STYLE])


def _chart(x: str, y: str, height: float = 2.9) -> Axes:
    return Figure(figsize=(6.6, height)).add_subplot(xlabel=x, ylabel=y)


def _svg(axes: Axes) -> str:
    if labels := axes.get_legend_handles_labels()[1]:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=len(labels), borderpad=0)
    text, figure = io.StringIO(), axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    return text.getvalue()[text.getvalue().index("<svg") :]


def _bytes_in_use(tier: TierStats) -> int:
    return sum(group.pages_in_use * group.page_bytes for group in tier.groups.values())


def tier_use(samples: Samples, name: str) -> str:
    axes = _chart(_TIME, f"Share of the {name}", 2.9)
    times, tiers = [time for time, _ in samples], [stats.tiers[name] for _, stats in samples]
    colour, size = _TIER_COLOURS[name], tiers[-1].capacity_bytes
    filled = [tier.used_bytes / size for tier in tiers]
    axes.fill_between(times, filled, color=colour, alpha=0.25, lw=0, label="cached")
    if tiers[-1].groups:
        held = [_bytes_in_use(tier) / size for tier in tiers]
        axes.fill_between(times, held, color=colour, lw=0, label="held by requests and copies")
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _svg(axes)


def hits(samples: Samples, names: Sequence[str]) -> str:
    axes = _chart(_TIME, "Prompt tokens reused")
    # Each stretch has about the same number of prompt tokens, so that none is mere noise.
    totals = np.array([stats.prompt_tokens for _, stats in samples])
    cuts = np.unique(np.searchsorted(totals, np.linspace(0, totals[-1], 41)))
    edges = [samples[cut][0] for cut in cuts]
    below = np.zeros(len(cuts) - 1)
    for name in names if len(cuts) > 1 else ():
        reused = np.diff([samples[cut][1].tiers[name].reused_tokens for cut in cuts])
        above = below + reused / np.diff(totals[cuts])
        axes.stairs(above, edges, baseline=below, fill=True, color=_TIER_COLOURS[name], label=name)
        below = above
    axes.set_ylim(0, min(1, max(0.1, 1.1 * below.max(initial=0))))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return _svg(axes)


def _seen(spans: Spans) -> list[str]:
    lasting = spans.status[spans.end > spans.start]
    return [status for number, status in enumerate(STATUSES) if number in lasting]


def request_counts(spans: Spans) -> str:
    axes = _chart(_TIME, "Requests")
    edges, below = np.linspace(0, spans.end.max(initial=0), 301), np.zeros(300)
    for status in _seen(spans):
        above, colour = below + spans.mean_counts(status, edges), _STATUS_COLOURS[status]
        axes.stairs(above, edges, baseline=below, fill=True, color=colour, label=status)
        below = above
    axes.set_ylim(bottom=0)
    return _svg(axes)


def timeline(spans: Spans) -> str:
    """Consecutive requests from the middle of the replay: all of a long one would be a blur."""
    axes = _chart(_TIME, "Request, in order of arrival")
    first = max(1, (spans.request.max(initial=0) - TIMELINE_REQUESTS) // 2)
    shown = (first <= spans.request) & (spans.request < first + TIMELINE_REQUESTS)
    for status in _seen(spans):
        chosen = shown & (spans.status == STATUSES.index(status)) & (spans.end > spans.start)
        ends = spans.request[chosen], spans.start[chosen], spans.end[chosen]
        # The caps keep a request visible that is short beside the gaps between them.
        axes.hlines(*ends, color=_STATUS_COLOURS[status], lw=1.2, capstyle="round", label=status)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.invert_yaxis()
    return _svg(axes)


def waits(seconds: Mapping[str, Floats]) -> str:
    axes = _chart(f"{_TIME} from arrival", "Requests that waited no longer")
    shares = np.linspace(0, 1, 501)
    for (label, times), colour in zip(seconds.items(), (_AMBER, _BLUE), strict=False):
        axes.plot(np.quantile(times, shares), shares, color=colour, lw=2, label=label)
    axes.set_ylim(0, 1.02)
    axes.margins(x=0.02)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _svg(axes)


def sweep(points: Sequence[Point], eviction: str) -> str:
    axes = _chart("Cache size", "Prompt tokens reused")
    sizes = [point.size for point in points]
    lines = [
        ("optimum", [point.optimal_hit_rate for point in points], _GREEN, "^--"),
        ("LRU", [point.lru_hit_rate for point in points], _AMBER, "s-"),
    ]
    if eviction != "lru":
        lines.append((eviction, [point.hit_rate for point in points], _BLUE, "o-"))
    for label, rates, colour, marks in lines:
        axes.plot(sizes, rates, marks, color=colour, lw=2, label=label)
    axes.set_xscale("log", base=2)
    axes.set_xlim(sizes[0] / 1.25, sizes[-1] * 1.25)
    if len(sizes) <= 8:
        axes.set_xticks(sizes)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_size(size)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_ylim(0, max(0.1, 1.1 * max(max(line[1]) for line in lines)))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return _svg(axes)
