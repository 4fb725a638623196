"""What a replay shows: its progress, and its result as figures or as tables."""

from __future__ import annotations

from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from kvflow.cli.replay.run import Observer, Options, Result
from kvflow.config import Config
from kvflow.scheduler import Generation
from kvflow.sizes import format_size

_PERCENTILES = (50, 90, 99)
_TIER_FIGURES = (
    "capacity_bytes",
    "used_bytes",
    "reused_tokens",
    "evictions",
    "bytes_written",
    "bytes_read",
    "errors",
)


class ProgressBar(Observer):
    """Drawn on standard error, and only if that is a terminal."""

    def __init__(self, limit: int | None) -> None:
        console = Console(stderr=True)
        self.display = Progress(
            TextColumn("{task.fields[finished]:,} requests finished"),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task = self.display.add_task("", total=None, finished=0)
        self._limit, self._finished, self._fraction = limit, 0, 0.0

    def changed(self, now: float, request: Generation) -> None:
        if request.status != "finished":
            return
        self._finished += 1
        of_limit = self._finished / self._limit if self._limit else 0.0
        # The file is read ahead of the requests that have finished.
        arrival = request.payload
        of_file = (arrival.fraction_read or 0.0) * min(1, self._finished / arrival.number)
        self._fraction = max(self._fraction, of_limit, of_file)
        total = 1 if self._fraction else None  # A pipe has no known end.
        self.display.update(
            self._task, total=total, completed=self._fraction, finished=self._finished
        )


def figures(result: Result, options: Options) -> dict[str, Any]:
    """What `--json` prints."""
    scheduler = result.scheduler
    return {
        "device": result.device,
        "requests": result.requests,
        "finished": result.finished,
        "refused": result.refused,
        "prompt_tokens": result.prompt_tokens,
        "reused_tokens": result.reused_tokens,
        "generated_tokens": result.generated_tokens,
        "steps": scheduler.steps,
        "mean_batch_size": scheduler.mean_batch_size,
        "suspensions": scheduler.suspensions,
        "drops": scheduler.drops,
        "recomputed_tokens": scheduler.recomputed_tokens,
        "verified_bytes": result.verified_bytes,
        "leaked_pages": result.cache.pages_in_use,
        "tiers": {
            name: {figure: getattr(tier, figure) for figure in _TIER_FIGURES}
            for name, tier in result.cache.tiers.items()
        },
        "simulated": {
            "step_ms": options.cost.step_ms,
            "token_ms": options.cost.token_ms,
            "seconds": result.simulated_seconds,
            "time_to_first_token_seconds": _first_token(result),
        },
    }


def _first_token(result: Result) -> dict[str, float]:
    if not result.first_token_seconds:
        return {}
    times = np.percentile(result.first_token_seconds, _PERCENTILES).tolist()
    return {f"p{percent}": time for percent, time in zip(_PERCENTILES, times, strict=True)}


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def print_summary(result: Result, config: Config, options: Options) -> None:
    scheduler = result.scheduler
    share = result.hit_rate
    checked = f"{format_size(result.verified_bytes)} read back, all correct"
    waits = (f"{name} {_duration(time)}" for name, time in _first_token(result).items())
    lines = {
        "Model": f"{config.model.name} on {result.device}",
        "Policies": f"{config.admission} admission, {config.eviction} eviction",
        "Requests": f"{result.finished:,} of {result.requests:,} finished",
        "Prompt tokens": f"{result.prompt_tokens:,}, {result.reused_tokens:,} reused ({share:.2%})",
        "Generated tokens": f"{result.generated_tokens:,}",
        "Steps": f"{scheduler.steps:,}, with a mean batch size of {scheduler.mean_batch_size:.1f}",
        "Preemptions": f"{scheduler.suspensions:,} suspensions, {scheduler.drops:,} drops, "
        f"{scheduler.recomputed_tokens:,} tokens recomputed",
        "Simulated time": f"{_duration(result.simulated_seconds)} ({options.cost})",
        "Simulated first token": ", ".join(waits) or "nothing was generated",
        "Bytes": "none: meta keeps only the books" if result.device == "meta" else checked,
        "Leaked pages": f"{result.cache.pages_in_use:,}",
    }
    summary = Table.grid(padding=(0, 2))
    for name, line in lines.items():
        summary.add_row(Text(name, style="bold"), Text(line))
    console = Console()
    console.print(summary, _tiers(result))
    if scheduler.drops:
        console.print("Tiers also count what dropped requests found again.")


def _tiers(result: Result) -> Table:
    table = Table("Tier", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("Size", "Used", "Reused tokens", "Evictions", "Written", "Read"):
        table.add_column(heading, justify="right")
    for name, tier in result.cache.tiers.items():
        if tier.capacity_bytes:
            table.add_row(
                name,
                format_size(tier.capacity_bytes),
                f"{tier.utilization:.0%}",
                f"{tier.reused_tokens:,}",
                f"{tier.evictions:,}",
                format_size(tier.bytes_written),
                format_size(tier.bytes_read),
            )
    return table
