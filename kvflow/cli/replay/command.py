"""`kvflow replay`: the flags. kvflow.cli.replay.run does the work, and says how to observe it."""

from __future__ import annotations

import argparse
import asyncio
import itertools
import json
import math
import sys
from collections.abc import Iterable
from typing import Any

import attrs

from kvflow.cli.replay import workload as replay_workload
from kvflow.cli.replay.run import CostModel, Observer, Options, Result, replay
from kvflow.cli.replay.summary import ProgressBar, figures, print_summary
from kvflow.cli.replay.traces import USERS, read_trace
from kvflow.cli.report import options as report
from kvflow.cli.report.sweep import Point, print_sweep, sweep_configs
from kvflow.config import ADMISSION_POLICIES, EVICTION_POLICIES, Config
from kvflow.errors import ConfigError
from kvflow.model import MAX_TOKENS, ModelSpec, Recurrent

_TRACE_DEVICE_SIZE = "1M tokens"
_CHAT_DEVICE_SIZE, _CHAT_HOST_SIZE = "8k tokens", "32k tokens"


def _count(text: str) -> int:
    digits = text.strip().replace("_", "")
    if not digits.isascii() or not digits.isdigit() or not 0 < int(digits[:20]) <= MAX_TOKENS:
        raise argparse.ArgumentTypeError(f"give a whole number from 1 to {MAX_TOKENS}")
    return int(digits)


def _milliseconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1e6:
        raise argparse.ArgumentTypeError("give a number of milliseconds from 0 to 1000000")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = Options()
    add = parser.add_argument
    add(
        "trace",
        nargs="?",
        metavar="TRACE",
        help="a Mooncake, Bailian, Azure or BurstGPT trace, an agent conversation, or a folder of "
        "those conversations (built-in chats)",
    )
    add("--json", action="store_true", help="print the result as JSON")

    add = parser.add_argument_group("cache").add_argument
    add("--model", metavar="CONFIG", help="a Hugging Face config.json (a small built-in model)")
    add("--dtype", help="of --model's KV, such as bfloat16, fp8 or fp4 (the model's)")
    add(
        "--device",
        help="cpu, cuda:N and auto move and check real bytes; meta keeps only the books "
        "(meta with a trace or a model and no disk, otherwise cpu)",
    )
    add(
        "--device-size",
        metavar="SIZE",
        help=f'such as 16GiB ("{_TRACE_DEVICE_SIZE}" for a trace, otherwise "{_CHAT_DEVICE_SIZE}")',
    )
    add("--host-size", metavar="SIZE", help=f'(0 for a trace, otherwise "{_CHAT_HOST_SIZE}")')
    add("--disk-path", metavar="FOLDER", help="where the disk tier is kept, also between runs")
    add("--disk-size", metavar="SIZE", help="needed with --disk-path")
    add("--eviction", choices=EVICTION_POLICIES, default=EVICTION_POLICIES[0], help="(%(default)s)")
    add("--admission", choices=ADMISSION_POLICIES, default="guaranteed", help="(%(default)s)")

    add = parser.add_argument_group("workload").add_argument
    add("--limit", type=_count, metavar="N", help="replay only the first N requests")
    add("--users", type=_count, metavar="N", help=f"agent conversations at once ({USERS})")
    add("--prompts-only", action="store_true", help="one request at a time, nothing generated")
    add("--all-at-once", action="store_true", help="every request arrives at time 0")
    add(
        "--max-new-tokens",
        type=_count,
        metavar="N",
        help="what each request declares, though it may stop sooner (its real output length)",
    )

    add = parser.add_argument_group("scheduler and simulated time").add_argument
    for flag, default, meaning in (
        ("--max-batch-size", defaults.max_batch_size, "requests in a step"),
        ("--max-batch-tokens", defaults.max_batch_tokens, "tokens in a step"),
        ("--max-waiting", defaults.max_waiting, "requests in line; the replay waits for a place"),
    ):
        add(flag, type=_count, default=default, metavar="N", help=f"{meaning} ({default})")
    for flag, cost, meaning in (
        ("--step-ms", defaults.cost.step_ms, "the simulated cost of a step"),
        ("--token-ms", defaults.cost.token_ms, "and of each token in it"),
    ):
        add(flag, type=_milliseconds, default=cost, metavar="MS", help=f"{meaning} ({cost:g})")
    report.add_arguments(parser)


def _model(args: argparse.Namespace) -> ModelSpec:
    if args.model is not None:
        return ModelSpec.from_hf_config(args.model, dtype=args.dtype)
    if args.dtype is not None:
        raise ConfigError("--dtype is for a model of your own; give --model too")
    return replay_workload.MODEL


def config_from(args: argparse.Namespace) -> Config:
    chat = args.trace is None
    real_bytes = args.disk_path is not None or (chat and args.model is None)
    model = _model(args)
    # Recurrent state is no part of a size in tokens, so such a model gets the larger default.
    small = chat and not any(isinstance(layer, Recurrent) for layer in model.layers)
    sizes: Any = (_CHAT_DEVICE_SIZE, _CHAT_HOST_SIZE) if small else (_TRACE_DEVICE_SIZE, 0)
    return Config(
        model,
        device=("cpu" if real_bytes else "meta") if args.device is None else args.device,
        device_size=sizes[0] if args.device_size is None else args.device_size,
        host_size=sizes[1] if args.host_size is None else args.host_size,
        disk_path=args.disk_path,
        disk_size=args.disk_size,
        eviction=args.eviction,
        admission=args.admission,
    )


def options_from(args: argparse.Namespace) -> Options:
    return Options(
        max_batch_size=args.max_batch_size,
        max_batch_tokens=args.max_batch_tokens,
        max_waiting=args.max_waiting,
        prompts_only=args.prompts_only,
        all_at_once=args.all_at_once,
        max_new_tokens=args.max_new_tokens,
        cost=CostModel(args.step_ms, args.token_ms),
    )


def workload_from(args: argparse.Namespace) -> Iterable[replay_workload.Request]:
    """Read afresh at each call."""
    if args.trace is not None:
        return itertools.islice(read_trace(args.trace, args.users), args.limit)
    if args.users is not None:
        raise ConfigError("--users is for agent conversations; give a folder of them too")
    return replay_workload.conversations()[: args.limit]


def run(args: argparse.Namespace) -> int:
    config, options = config_from(args), options_from(args)
    pages = [] if args.report is None else [report.Report(args)]
    sweep = sweep_configs(args, config)

    def play(config: Config, *observers: Observer) -> Result:
        progress = ProgressBar(args.limit)
        with progress.display:
            return asyncio.run(replay(config, workload_from(args), options, [progress, *observers]))

    result = play(config, *pages)

    def played(one: Config) -> Result:
        return result if one == config else play(one)

    points = [Point.of(one, played, workload_from(args), options) for one in sweep]
    asked = points if args.sweep is not None else []
    if args.json:
        swept = {"sweep": [attrs.asdict(point) for point in asked]} if asked else {}
        print(json.dumps(figures(result, options) | swept, indent=2))
    else:
        print_summary(result, config, options)
        if asked:
            print_sweep(asked)
    for page in pages:
        page.write(config, options, result, points)
    if result.refused:
        print(
            f"kvflow: {result.refused:,} of {result.requests:,} requests were refused as longer "
            f"than {result.max_sequence_length:,} tokens; unless that is the model's own limit, "
            "raise --device-size",
            file=sys.stderr,
        )
    return int(result.cache.pages_in_use > 0 or result.finished + result.refused < result.requests)
