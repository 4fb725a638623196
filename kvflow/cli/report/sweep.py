"""`kvflow replay --sweep`: the hit rate at several cache sizes."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path

import attrs
from rich import box
from rich.console import Console
from rich.table import Table

from kvflow.cli.replay.run import Options, Result
from kvflow.cli.replay.workload import Request
from kvflow.cli.report.optimum import optimal_hit_rate
from kvflow.config import Config
from kvflow.errors import ConfigError
from kvflow.layout.groups import Layout
from kvflow.runtime.room import device_capacity
from kvflow.sizes import format_size, parse_size

HEADINGS = ("Cache size", "Tokens", "Prompt tokens reused", "LRU", "Optimum", "Requests too long")
_FACTORS = (0.25, 0.5, 1, 2, 4, 8, 16)
_MAX_SIZES = 64


@attrs.frozen
class Point:
    """The hit rates leave out the `refused` requests, which were too long for this size."""

    size: int
    tokens: int
    hit_rate: float
    refused: int
    lru_hit_rate: float
    optimal_hit_rate: float
    """Knowing the future, one request at a time, and paying only for full-attention pages."""

    @classmethod
    def of(
        cls,
        config: Config,
        play: Callable[[Config], Result],
        requests: Iterable[Request],
        options: Options,
    ) -> Point:
        result = play(config)
        lru = result if config.eviction == "lru" else play(attrs.evolve(config, eviction="lru"))
        longest, size = result.max_sequence_length, config.device_size
        accepted = (one for one in requests if one.input_length + options.declared(one) <= longest)
        full = [one for one in Layout(config).groups if one.window is None and not one.recurrent]
        blocks = size // max(1, sum(group.page_bytes for group in full))
        optimum = optimal_hit_rate(accepted, blocks * config.tokens_per_block)
        tokens = size // config.bytes_per_token if config.bytes_per_token else 0
        return cls(size, tokens, result.hit_rate, result.refused, lru.hit_rate, optimum)

    def cells(self) -> tuple[str, ...]:
        rates = self.hit_rate, self.lru_hit_rate, self.optimal_hit_rate
        return (
            format_size(self.size),
            f"{self.tokens:,}",
            *(f"{rate:.1%}" for rate in rates),
            f"{self.refused:,}",
        )


def sweep_configs(args: argparse.Namespace, config: Config) -> list[Config]:
    """One tier of each size, on the meta device: a sweep takes no memory and touches no disk.

    A report without a sweep has one size, that of the device and the host together.
    """
    trace = None if args.trace is None else Path(args.trace)
    is_pipe = trace is not None and trace.exists() and not (trace.is_file() or trace.is_dir())
    bare = attrs.evolve(config, device="meta", host_size=0, disk_path=None, disk_size=0)
    if args.sweep is None:
        whole = attrs.evolve(bare, device_size=config.device_size + config.host_size)
        return [] if args.report is None or is_pipe else [whole]
    if is_pipe:
        raise ConfigError(f"--sweep reads the trace once for each size; make {args.trace} a file")
    if len(args.sweep) > _MAX_SIZES:
        raise ConfigError(f"--sweep takes at most {_MAX_SIZES} sizes; give fewer")
    sizes = {parse_size("each --sweep size", size, config.bytes_per_token) for size in args.sweep}
    layout, configs = Layout(bare), []
    for size in sorted(sizes) or [int(config.device_size * factor) for factor in _FACTORS]:
        # A size that cannot work is an error only if it was asked for.
        with contextlib.nullcontext() if sizes else contextlib.suppress(ConfigError):
            device_capacity(bare, layout, layout.carve(size))
            configs.append(attrs.evolve(bare, device_size=size))
    return configs


def print_sweep(points: list[Point]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in HEADINGS:
        table.add_column(heading, justify="right")
    for point in points:
        table.add_row(*point.cells())
    Console().print(table)
