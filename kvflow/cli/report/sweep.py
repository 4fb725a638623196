"""`kvflow replay --sweep`: the hit rate at several cache sizes."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path

import attrs
from rich import box
from rich.console import Console
from rich.table import Table

from kvflow.cli.replay.run import Result
from kvflow.config import Config
from kvflow.errors import ConfigError
from kvflow.layout.groups import Layout
from kvflow.runtime.room import device_capacity
from kvflow.sizes import format_size, parse_size

HEADINGS = ("Cache size", "Tokens", "Prompt tokens reused", "Requests too long")
_FACTORS = (0.25, 0.5, 1, 2, 4, 8, 16)
_MAX_SIZES = 64


@attrs.frozen
class Point:
    """`hit_rate` leaves out the `refused` requests, which were too long for this size."""

    size: int
    tokens: int
    hit_rate: float
    refused: int

    @classmethod
    def of(cls, config: Config, result: Result) -> Point:
        tokens = config.device_size // config.bytes_per_token if config.bytes_per_token else 0
        hit_rate = result.reused_tokens / max(1, result.prompt_tokens)
        return cls(config.device_size, tokens, hit_rate, result.refused)

    def cells(self) -> tuple[str, ...]:
        return (
            format_size(self.size),
            f"{self.tokens:,}",
            f"{self.hit_rate:.1%}",
            f"{self.refused:,}",
        )


def sweep_configs(args: argparse.Namespace, config: Config) -> list[Config]:
    """One tier of each size, on the meta device: a sweep takes no memory and touches no disk."""
    if args.sweep is None:
        return []
    if args.trace is not None and Path(args.trace).exists() and not Path(args.trace).is_file():
        raise ConfigError(f"--sweep reads the trace once for each size; make {args.trace} a file")
    if len(args.sweep) > _MAX_SIZES:
        raise ConfigError(f"--sweep takes at most {_MAX_SIZES} sizes; give fewer")
    sizes = {parse_size("each --sweep size", size, config.bytes_per_token) for size in args.sweep}
    bare = attrs.evolve(config, device="meta", host_size=0, disk_path=None, disk_size=0)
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
