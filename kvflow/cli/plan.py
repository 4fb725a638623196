"""`kvflow plan`: what a model's cache costs, and what fits on a device."""

from __future__ import annotations

import argparse
import json
from typing import Any

import attrs
from rich import box
from rich.console import Console
from rich.table import Table

from kvflow.config import Config
from kvflow.errors import ConfigError
from kvflow.layout.capacity import Capacity
from kvflow.layout.groups import Layout
from kvflow.model import Attention, LatentAttention, ModelSpec, NoCache, Recurrent, whole_number
from kvflow.runtime.room import device_capacity
from kvflow.sizes import format_size

_DEVICE_SIZE = "40GiB"
_LENGTHS = (1024, 8192, 32768, 131072)
_SETTINGS = {
    "tokens_per_block": "tokens in a block",
    "max_chunk_tokens": "the largest prefill chunk",
    "draft_tokens": "tokens drafted in each step",
    "extra_tokens": "KV tokens held past the reserved ones",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a Hugging Face config.json, or its folder")
    add(
        "--device-size",
        default=_DEVICE_SIZE,
        metavar="SIZE",
        help=f'each device\'s memory for the cache, such as "1M tokens" (default: {_DEVICE_SIZE})',
    )
    add("--length", type=int, metavar="N", help="tokens in a request (default: the most that fit)")
    add("--dtype", help="of the KV, such as bfloat16, fp8 or fp4 (default: the model's)")
    add("--tensor-parallel", type=int, default=1, metavar="N", help="ranks that share each layer")
    add("--pipeline-parallel", type=int, default=1, metavar="N", help="stages of layers")
    add("--draft-model", metavar="CONFIG", help="a draft model, held by the last stage")
    for name, meaning in _SETTINGS.items():
        default = attrs.fields_dict(Config)[name].default
        flag = "--" + name.replace("_", "-")
        add(flag, type=int, default=default, metavar="N", help=f"{meaning} (default: {default})")
    add("--json", action="store_true", help="print the figures as JSON")


@attrs.frozen
class _Stage:
    """One rank of a pipeline stage, with the layout and capacity that its manager would have."""

    number: int
    config: Config
    layout: Layout
    capacity: Capacity

    def request_bytes(self, length: int) -> int:
        pages = zip(self.capacity.pages_needed(length), self.layout.groups, strict=True)
        return sum(count * group.page_bytes for count, group in pages)

    def groups(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [
            {"name": group.name, "layers": 0, "window": group.window, "bytes_per_token": 0}
            | {"state_bytes": 0, "page_bytes": group.page_bytes}
            for group in self.layout.groups
        ]
        for draft, model in ((False, self.config.model), (True, self.config.draft_model)):
            for number, layer in enumerate(model.layers if model else ()):
                if isinstance(layer, NoCache):
                    continue
                row = rows[self.layout.placement(number, draft).group]
                row["layers"] += 1
                if isinstance(layer, Recurrent):
                    row["state_bytes"] += layer.state_bytes
                else:
                    row["bytes_per_token"] += layer.bytes_per_token
        return rows


def _stages(args: argparse.Namespace) -> list[_Stage]:
    model = ModelSpec.from_hf_config(args.config, dtype=args.dtype)
    ranks = whole_number("--tensor-parallel", args.tensor_parallel, 1, 2**16)
    count = whole_number("--pipeline-parallel", args.pipeline_parallel, 1, len(model.layers))
    draft = None
    if args.draft_model is not None:
        draft = ModelSpec.from_hf_config(args.draft_model, dtype=args.dtype)
        draft = draft.shard(tensor_parallel=ranks)
    stages = []
    for number in range(count):
        config = Config(
            model.shard(tensor_parallel=ranks, pipeline_parallel=count, pipeline_rank=number),
            draft_model=draft if number == count - 1 else None,
            device_size=args.device_size,
            **{name: getattr(args, name) for name in _SETTINGS},
        )
        layout = Layout(config)
        capacity = device_capacity(config, layout, layout.carve(config.device_size))
        stages.append(_Stage(number, config, layout, capacity))
    return stages


def _plan(args: argparse.Namespace) -> dict[str, Any]:
    stages = _stages(args)
    longest = min(stage.capacity.max_sequence_length for stage in stages)
    limit = min(stage.capacity.model_limit for stage in stages)
    length = longest if args.length is None else whole_number("--length", args.length, 1)
    if length > limit:
        raise ConfigError(f"--length {length} is past the model's limit; give at most {limit}")
    fullest = max(stages, key=lambda stage: stage.request_bytes(length))
    groups, layers = fullest.groups(), fullest.config.model.layers

    def resident(length: int) -> int:
        return min(stage.capacity.max_resident_sequences(length) for stage in stages)

    return {
        "full_attention_bytes_per_token": sum(
            g["bytes_per_token"] for g in groups if not g["window"]
        ),
        "window_bytes_per_token": sum(g["bytes_per_token"] for g in groups if g["window"]),
        "state_bytes_per_request": sum(g["state_bytes"] for g in groups),
        "max_sequence_length": longest,
        "max_resident_sequences": resident(length),
        "length": length,
        "limited_by": "model" if longest == limit else "device",
        "device_size": fullest.config.device_size,
        "dtype": next(
            (x.dtype for x in layers if isinstance(x, Attention | LatentAttention)), None
        ),
        "pipeline_rank": fullest.number,
        "groups": groups,
        "lengths": [
            {
                "length": one,
                "bytes_per_request": fullest.request_bytes(one),
                "max_resident_sequences": resident(one),
            }
            for one in sorted({length, longest, *(one for one in _LENGTHS if one <= limit)})
        ],
    }


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(first, overflow="fold")
    for heading in others:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _show(plan: dict[str, Any], args: argparse.Namespace) -> None:
    costs = _table("Group", "Layers", "Bytes per token", "State per request", "Page")
    for group in plan["groups"]:
        per_token, state = group["bytes_per_token"], group["state_bytes"]
        costs.add_row(
            group["name"],
            str(group["layers"]),
            f"{per_token:,}" if per_token else "",
            format_size(state) if state else "",
            format_size(group["page_bytes"]),
        )
    fits = _table("Request length", "Peak per request", "Requests at once")
    for row in plan["lengths"]:
        fits.add_row(
            f"{row['length']:,}",
            format_size(row["bytes_per_request"]),
            f"{row['max_resident_sequences']:,}",
            style="bold" if row["length"] == plan["length"] else None,
        )
    setup = [f"{format_size(plan['device_size'])} of device memory for the cache"]
    setup += [f"KV in {plan['dtype']}"] if plan["dtype"] else []
    setup += [f"{args.tokens_per_block:,} tokens a block"]
    if args.tensor_parallel > 1:
        setup += [f"one rank of {args.tensor_parallel}"]
    if args.pipeline_parallel > 1:
        setup += [f"the fullest of {args.pipeline_parallel} stages"]
    notes = [
        f"The longest request is {plan['max_sequence_length']:,} tokens, set by the "
        + ("model." if plan["limited_by"] == "model" else "device size."),
        "Requests at once: those sure to finish with no prefix shared.",
    ]
    if plan["window_bytes_per_token"]:
        notes += [
            f"A window's peak includes a chunk of {args.max_chunk_tokens:,} tokens "
            "(--max-chunk-tokens)."
        ]
    console = Console(markup=False, emoji=False, highlight=False)
    for part in (", ".join(setup), "", costs, "", fits, "", *notes):
        console.print(part)


def run(args: argparse.Namespace) -> int:
    plan = _plan(args)
    if args.json:
        print(json.dumps(plan, indent=2))
    else:
        _show(plan, args)
    return 0
