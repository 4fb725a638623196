"""`kvflow bench`: verifies and times every copy route, beside this machine's own limit."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import os
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import attrs

from kvflow._native.disk import FILE_NAMES
from kvflow.cli.bench.limits import (
    bare_client,
    disk_limit,
    memory_limit,
    random_buffer,
    remote_limit,
)
from kvflow.cli.bench.routes import HEAD_BYTES, Result, measure
from kvflow.devices.selection import select_device
from kvflow.errors import ConfigError
from kvflow.sizes import format_size, parse_size
from kvflow.stores.valkey.url import parse_remote_url
from kvflow.testing import WrongBytesError

_PAGE_SIZES = ("32KiB", "128KiB", "512KiB", "2MiB")
_LARGEST_PAGE = 32 << 20
_MOST_PAGES = 1 << 20
_MOST_ROUNDS = 1000
_TIERS = ("host", "disk", "remote")
_NO_GPU = (
    'No GPU was measured: here "device" is this CPU\'s own memory. To measure a GPU, or to see\n'
    "why none can be used, give --device cuda.\n"
)
_WRONG_BYTES = 1
_TERMINATED = 128 + signal.SIGTERM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="cuda:N, cpu or auto (the default)")
    parser.add_argument(
        "--disk-path",
        type=Path,
        metavar="FOLDER",
        help="a folder on the disk to measure, in which a temporary one is made and removed "
        "(default: the system's temporary folder)",
    )
    parser.add_argument(
        "--remote-url",
        metavar="URL",
        help="also measure this Valkey or Redis server or cluster, which needs room for the "
        "volume; only the run's own keys are removed",
    )
    parser.add_argument(
        "--volume", default="256MiB", metavar="SIZE", help="moved each time (default: %(default)s)"
    )
    parser.add_argument(
        "--page-size",
        nargs="+",
        default=_PAGE_SIZES,
        metavar="SIZE",
        help=f"default: {' '.join(_PAGE_SIZES)}",
    )
    parser.add_argument("--tier", nargs="+", choices=_TIERS, help="measure only these")
    parser.add_argument(
        "--rounds", type=int, metavar="N", help="default: what fits in a few seconds for each tier"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _page_sizes(texts: list[str], volume: int) -> list[int]:
    sizes = sorted({parse_size("--page-size", text, 0) for text in texts})
    for size in sizes:
        if size % HEAD_BYTES or not 0 < size <= _LARGEST_PAGE:
            raise ConfigError(
                f"--page-size must be a multiple of {format_size(HEAD_BYTES)}, up to "
                f"{format_size(_LARGEST_PAGE)}, not {size:,} bytes"
            )
        if not 1 <= volume // size <= _MOST_PAGES:
            raise ConfigError(
                f"--volume must be from 1 to {_MOST_PAGES:,} pages of {format_size(size)}; "
                "change it or --page-size"
            )
    return sizes


def _disk_parent(path: Path | None) -> Path:
    folder = Path(os.path.expanduser(path or tempfile.gettempdir()))  # noqa: PTH111 (never raises)
    if not folder.is_dir():
        raise ConfigError(f"--disk-path {str(folder)!r} is not a folder; name one that exists")
    if any((folder / name).exists() for name in FILE_NAMES):
        raise ConfigError(
            f"{str(folder)!r} holds a kvflow store; give --disk-path another folder on that disk"
        )
    return folder


def _gpu_model(device: str) -> str | None:
    if device == "cpu":
        return None
    from kvflow.devices.cuda.context import Gpu

    return Gpu(int(device.removeprefix("cuda:"))).model


async def _bench(args: argparse.Namespace) -> dict[str, Any]:
    volume = parse_size("--volume", args.volume, 0)
    page_sizes = _page_sizes(args.page_size, volume)
    if args.rounds is not None and not 1 <= args.rounds <= _MOST_ROUNDS:
        raise ConfigError(f"--rounds must be from 1 to {_MOST_ROUNDS}, not {args.rounds}")
    tiers = args.tier or _TIERS[: 2 if args.remote_url is None else 3]
    if "remote" in tiers and args.remote_url is None:
        raise ConfigError("--tier remote needs a server; give --remote-url")
    device = select_device(args.device)
    if device.name == "meta":
        raise ConfigError("the meta device moves no bytes; give --device cpu or cuda:N")
    parent = _disk_parent(args.disk_path) if "disk" in tiers else None
    load = os.getloadavg()[0]

    results: list[Result] = []
    with contextlib.ExitStack() as stack:
        if "remote" in tiers:
            client = stack.enter_context(bare_client(parse_remote_url(args.remote_url)))
        if "disk" in tiers:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory("", "kvflow-", parent)))
        for page_bytes in page_sizes:
            size = volume - volume % page_bytes
            routes = partial(
                measure, page_bytes=page_bytes, volume=size, rounds=args.rounds, device=device.name
            )
            with random_buffer(device, size) as buffer:
                if "host" in tiers:
                    with memory_limit(device, buffer) as limit:
                        results += await routes("host", limit, host_size=size)
                if "disk" in tiers:
                    # The quota is roomy, so that the index never crowds a page out.
                    store, quota = folder / "store", 2 * size + (1 << 20)
                    with disk_limit(folder / "plain", buffer) as limit:
                        results += await routes("disk", limit, disk_path=store, disk_size=quota)
                if "remote" in tiers:
                    with remote_limit(client, buffer, page_bytes) as limit:
                        results += await routes("remote", limit, remote_url=args.remote_url)
    order = [result.route for result in results]
    results.sort(key=lambda result: order.index(result.route))
    return {
        "device": device.name,
        "gpu": _gpu_model(device.name),
        "cores": len(os.sched_getaffinity(0)),
        "load_at_start": load,
        "disk_path": parent and str(parent),
        "routes": [attrs.asdict(result) for result in results],
    }


async def _bench_until_terminated(args: argparse.Namespace) -> dict[str, Any]:
    """SIGTERM cancels the run, as Ctrl-C does, so that its files and keys are removed."""
    task = asyncio.ensure_future(_bench(args))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    return await task


def _print_report(report: dict[str, Any]) -> None:
    disk = f", disk at {report['disk_path']}" if report["disk_path"] else ""
    gpu = f" ({report['gpu']})" if report["gpu"] else ""
    print(
        f"Device {report['device']}{gpu}, {report['cores']} cores, "
        f"load {report['load_at_start']:.1f} at the start{disk}"
    )
    print("" if gpu else _NO_GPU)
    row = "{:<17}{:>8}{:>7}{:>7}{:>7}{:>9}{:>7}  {}".format
    print(row("Route", "Page", "GB/s", "Limit", "Share", "Lag, ms", "Rounds", "The limit is"))
    for result in (Result(**fields) for fields in report["routes"]):
        figures = (
            result.bytes_per_second / 1e9,
            result.limit_bytes_per_second / 1e9,
            result.share_of_limit,
            result.loop_lag_p99_seconds * 1e3,
        )
        cells = format_size(result.page_bytes), *(f"{figure:.2f}" for figure in figures)
        print(row(result.route, *cells, result.rounds, result.limit))
    volume = format_size(max(fields["bytes"] for fields in report["routes"]))
    print(
        f"\nMedians of rounds of {volume} through the manager, with every byte verified.\n"
        "Lag is how late the event loop ran a 1 ms timer meanwhile, at the 99th percentile."
    )


def run(args: argparse.Namespace) -> int:
    try:
        report = asyncio.run(_bench_until_terminated(args))
    except WrongBytesError as error:
        print(f"kvflow: wrong bytes: {error}. Do not serve from it", file=sys.stderr)
        return _WRONG_BYTES
    except asyncio.CancelledError:
        return _TERMINATED
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(report)
    return 0
