"""A replay as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from html import escape

import numpy as np

from kvflow.cli.replay.run import Options, Result
from kvflow.cli.report import charts
from kvflow.cli.report.record import Recording
from kvflow.cli.report.sweep import HEADINGS, Point
from kvflow.config import Config
from kvflow.graph import StateGraph
from kvflow.sizes import format_size

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { max-width: 1240px; margin: 0 auto; padding: 24px; background: #f5f7fa; color: #1f2933;
  font: 15px/1.45 Helvetica, Arial, sans-serif; overflow-wrap: break-word }
h1 { margin: 0; font-size: 24px }
h2 { margin: 0; font-size: 17px }
p { margin: 4px 0 10px; color: #616e7c; font-size: 14px }
dl, main { display: grid; gap: 16px; margin: 16px 0 }
dl { grid-template-columns: repeat(auto-fit, minmax(170px, 1fr)) }
main { grid-template-columns: repeat(auto-fit, minmax(min(480px, 100%), 1fr)) }
dl div, section { padding: 14px 18px; background: #fff; border: 1px solid #e4e7eb;
  border-radius: 8px; overflow-x: auto }
dt { color: #616e7c; font-size: 13px }
dd { margin: 0; font-size: 24px; font-weight: bold }
svg { display: block; width: 100%; height: auto }
table { width: 100%; margin-top: 8px; border-collapse: collapse; font-size: 13px }
th, td { padding: 4px 6px; border-top: 1px solid #e4e7eb; text-align: right }
th { color: #616e7c; font-weight: normal; border: 0 }
tr :first-child { text-align: left }
</style>
"""


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row('th', headings)}{''.join(row('td', cells) for cells in rows)}</table>"


def _section(title: str, note: str, *markup: str) -> str:
    return f"<section><h2>{escape(title)}</h2><p>{escape(note)}</p>{''.join(markup)}</section>\n"


def _headlines(result: Result) -> str:
    figures = {
        "Requests finished": f"{result.finished:,} of {result.requests:,}",
        "Prompt tokens": f"{result.prompt_tokens:,}",
        "Of those, reused": f"{result.hit_rate:.1%}",
        "Preemptions": f"{result.scheduler.suspensions + result.scheduler.drops:,}",
        "Leaked pages": f"{result.cache.pages_in_use:,}",
    }
    cards = (f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in figures.items())
    return f"<dl>{''.join(cards)}</dl>\n"


def _cache_sections(result: Result, recording: Recording) -> Iterator[str]:
    stats = result.cache
    tiers = {name: tier for name, tier in stats.tiers.items() if tier.capacity_bytes}
    sources = {name: tier.reused_tokens for name, tier in tiers.items()}
    sources["computed"] = stats.prompt_tokens - stats.reused_tokens
    yield _section(
        "Where hits came from",
        "Prompt tokens by the tier that had them. A request that was dropped counts again.",
        charts.hits(recording.samples, list(tiers)),
        _table(
            ("Source", "Tokens", "Share"),
            (
                (name, f"{n:,}", f"{n / max(1, stats.prompt_tokens):.1%}")
                for name, n in sources.items()
            ),
        ),
    )
    for name, tier in tiers.items():
        traffic = (
            f"{format_size(tier.bytes_written)} written, {format_size(tier.bytes_read)} read, "
        )
        rows = [
            (group, format_size(one.page_bytes), f"{one.pages:,}", f"{one.evictions:,}")
            for group, one in tier.groups.items()
        ]
        yield _section(
            f"The {name}: {format_size(tier.capacity_bytes)}",
            f"{traffic * (name != 'device')}{tier.evictions:,} evictions, {tier.errors:,} errors.",
            charts.tier_use(recording.samples, name),
            _table(("Group", "Page", "Pages at the end", "Evictions"), rows) if rows else "",
        )


def _request_sections(result: Result, recording: Recording) -> Iterator[str]:
    spans = recording.spans()
    yield _section(
        "Requests by state",
        "How many were in each state, on average.",
        charts.request_counts(spans),
    )
    yield _section(
        "Timeline",
        f"A line for each of up to {charts.TIMELINE_REQUESTS} requests from the middle of the run.",
        charts.timeline(spans),
    )
    waits = {"admission": recording.admission_waits, "first token": result.first_token_seconds}
    seconds = {name: np.array(times) for name, times in waits.items() if times}
    rows = (
        (name, *(f"{time:,.3f}" for time in np.percentile(times, (50, 90, 99, 100))))
        for name, times in seconds.items()
    )
    yield _section(
        "Waiting times",
        "From a request's arrival.",
        charts.waits(seconds),
        _table(("Simulated seconds until", "Median", "90%", "99%", "Longest"), rows),
    )
    yield _section(
        "Life cycle",
        "The traffic on each edge. Failure edges are dashed.",
        StateGraph(result.cache).svg(),
    )


def _sweep_section(points: Sequence[Point], eviction: str) -> str:
    return _section(
        "Hit rate by cache size" if len(points) > 1 else "Beside LRU and the optimum",
        "The same replay with one tier of each size. The optimum knows the future, serves one "
        "request at a time, and pays only for full-attention pages.",
        charts.sweep(points, eviction),
        _table(HEADINGS, (point.cells() for point in points)),
    )


def render(
    workload: str,
    config: Config,
    options: Options,
    result: Result,
    recording: Recording,
    points: Sequence[Point],
) -> str:
    title = escape(f"kvflow replay of {workload}")
    notes = [
        f"Model {config.model.name} on the {result.device} device, with {config.admission} "
        f"admission and {config.eviction} eviction.",
        "Prompts only, one at a time." * options.prompts_only,
        f"{result.refused:,} requests were refused as too long." * bool(result.refused),
        f"All times are simulated ({options.cost}): no model ran.",
        "Add --sweep to see the hit rate at other cache sizes." * (len(points) < 2),
    ]
    with charts.style():
        sections = [
            *([_sweep_section(points, config.eviction)] if points else []),
            *_cache_sections(result, recording),
            *_request_sections(result, recording),
        ]
    return (
        f"{_HEAD}<title>{title}</title>\n<h1>{title}</h1>\n"
        f"<p>{escape(' '.join(filter(None, notes)))}</p>\n"
        f"{_headlines(result)}<main>\n{''.join(sections)}</main>\n</html>\n"
    )
