"""`kvflow plan`: what a model's cache costs, and what fits on a device."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterator
from typing import Any

import attrs
from rich import box
from rich.console import Console
from rich.table import Table

from kvflow.cli.model_source import EXAMPLE, read_config, read_layers
from kvflow.config import Config
from kvflow.errors import ConfigError
from kvflow.layout.capacity import Capacity
from kvflow.layout.groups import Layout
from kvflow.model import MAX_TOKENS, Buffer, ModelSpec, whole_number
from kvflow.model.hf.quantization import stated_kv_dtype
from kvflow.model.kinds import Encoded
from kvflow.model.layers import Vectors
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
    add(
        "config",
        nargs="?",
        metavar="CONFIG",
        help="a Hugging Face config.json, its folder, or a model's name on the hub",
    )
    add(
        "--device-size",
        default=_DEVICE_SIZE,
        metavar="SIZE",
        help=f'each device\'s memory for the cache, such as "1M tokens" (default: {_DEVICE_SIZE})',
    )
    add("--length", type=int, metavar="N", help="tokens in a request (default: the most that fit)")
    add(
        "--dtype",
        help="of the KV: bfloat16, fp8, fp4, or auto for what a quantized checkpoint states "
        "(default: the model's)",
    )
    add("--tensor-parallel", type=int, default=1, metavar="N", help="ranks that share each layer")
    add("--pipeline-parallel", type=int, default=1, metavar="N", help="stages of layers")
    add("--draft-model", metavar="CONFIG", help="a draft model, held by the last stage")
    for name, meaning in _SETTINGS.items():
        default = attrs.fields_dict(Config)[name].default
        flag = "--" + name.replace("_", "-")
        add(flag, type=int, default=default, metavar="N", help=f"{meaning} (default: {default})")
    add("--json", action="store_true", help="print the figures as JSON")
    add("--layers", action="append", help=f'in place of CONFIG, such as "{EXAMPLE}"; may repeat')
    add("--encoder-length", type=int, metavar="N", help="positions in the encoder's output")
    add("--draft-states", action="store_true", help="keep a recurrent state for each draft token")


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
        rows = []
        for number, group in enumerate(self.layout.groups):
            kept = {key: one for key, one in self.layout.locations.items() if one.group == number}
            contents = [one.content for one in kept.values()]
            states = (one.values.shape[0] for one in kept.values() if group.recurrent)
            if isinstance(group.kind, Encoded):
                per_token = group.page_bytes // self.config.tokens_per_block
            else:
                per_token = sum(one._token_bytes for one in contents)
            rows.append(
                {
                    "name": group.name,
                    "layers": len({layer for _, layer, _ in kept}),
                    "window": group.window,
                    "bytes_per_token": per_token,
                    "state_bytes": sum(states),
                    "page_bytes": group.page_bytes,
                }
            )
        return rows


def _model(args: argparse.Namespace) -> tuple[ModelSpec, str | None, list[str]]:
    """The model, the KV dtype that its checkpoint states, and notes on that."""
    if (args.config is None) == (args.layers is None):
        raise ConfigError("give a CONFIG, or else --layers")
    if args.layers:
        return read_layers(args.layers, args.dtype), None, []
    config = read_config(args.config)
    model = ModelSpec.from_hf_config(config, dtype=args.dtype)
    try:
        stated, where = stated_kv_dtype(config) or (None, None)
    except ConfigError as error:  # Only --dtype auto depends on it.
        return model, None, [f"{error}."]
    if stated is None or args.dtype is not None:
        return model, stated, []
    return model, stated, [f"{where} states a KV cache in {stated}; --dtype auto obeys it."]


def _stages(model: ModelSpec, args: argparse.Namespace) -> list[_Stage]:
    model = attrs.evolve(model, draft_states=args.draft_states)
    if args.encoder_length is not None:
        if not any(one.kind == Encoded() for layer in model.layers for one in layer._kept()):
            raise ConfigError("the model has no cross-attention; leave --encoder-length out")
        most = model.max_encoder_length or MAX_TOKENS
        encoded = whole_number("--encoder-length", args.encoder_length, 1, most)
        model = attrs.evolve(model, max_encoder_length=encoded)
    ranks = whole_number("--tensor-parallel", args.tensor_parallel, 1, 2**16)
    count = whole_number("--pipeline-parallel", args.pipeline_parallel, 1, len(model.layers))
    draft = None
    if args.draft_model is not None:
        draft = ModelSpec.from_hf_config(read_config(args.draft_model), dtype=args.dtype)
        draft = attrs.evolve(draft, draft_states=args.draft_states).shard(tensor_parallel=ranks)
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


def _advice(stage: _Stage) -> Iterator[str]:
    """Settings that this model's kinds of layer call for."""
    config, layout = stage.config, stage.layout
    if layout.has_encoder:
        yield "In cross-attention, a token is one position of the encoder's output."
    if layout.has_encoder and config.model.max_encoder_length:
        yield f"A peak includes {config.model.max_encoder_length:,} positions of the encoder."
    elif layout.has_encoder:
        yield "A peak includes one block of the encoder's output; give --encoder-length."
    recurrent = any(group.recurrent for group in layout.groups)
    if recurrent and config.draft_tokens and not config.model.draft_states:
        yield "The engine rolls recurrent state back; --draft-states keeps one for each draft."
    if config.model.draft_states and not (recurrent and config.draft_tokens):
        yield "--draft-states changes nothing without --draft-tokens and recurrent layers."
    contents = [location.content for location in layout.locations.values()]
    dtypes = {one.dtype for one in contents if isinstance(one, Vectors)}
    if len(dtypes) > 1:
        yield f"The pages mix {' and '.join(sorted(dtypes))}."
    spans = [one.tokens_per_entry for one in contents if isinstance(one, Buffer)]
    whole = math.lcm(*(span for span in spans if span != "page"))
    if config.tokens_per_block % whole:
        yield f"Compressed entries would fill their pages with --tokens-per-block {whole}."


def _plan(args: argparse.Namespace) -> dict[str, Any]:
    model, stated_dtype, notes = _model(args)
    stages = _stages(model, args)
    longest = min(stage.capacity.max_sequence_length for stage in stages)
    limit = min(stage.capacity.model_limit for stage in stages)
    length = longest if args.length is None else whole_number("--length", args.length, 1)
    if length > limit:
        raise ConfigError(f"--length {length} is past the model's limit; give at most {limit}")
    fullest = max(stages, key=lambda stage: stage.request_bytes(length))
    groups = fullest.groups()
    cross = [
        g for g, one in zip(groups, fullest.layout.groups, strict=True) if one.kind == Encoded()
    ]
    contents = (location.content for location in fullest.layout.locations.values())

    def resident(length: int) -> int:
        return min(stage.capacity.max_resident_sequences(length) for stage in stages)

    def decoding(length: int) -> int:
        return min(stage.capacity.max_decoding_sequences(length) for stage in stages)

    return {
        "full_attention_bytes_per_token": sum(
            g["bytes_per_token"] for g in groups if not g["window"] and g not in cross
        ),
        "window_bytes_per_token": sum(g["bytes_per_token"] for g in groups if g["window"]),
        "cross_attention_bytes_per_position": sum(g["bytes_per_token"] for g in cross),
        "state_bytes_per_request": sum(g["state_bytes"] for g in groups),
        "max_sequence_length": longest,
        "max_resident_sequences": resident(length),
        "max_decoding_sequences": decoding(length),
        "length": length,
        "limited_by": "model" if longest == limit else "device",
        "device_size": fullest.config.device_size,
        "dtype": next((one.dtype for one in contents if isinstance(one, Vectors)), None),
        "stated_kv_dtype": stated_dtype,
        "notes": [*notes, *_advice(fullest)],
        "pipeline_rank": fullest.number,
        "groups": groups,
        "lengths": [
            {
                "length": one,
                "bytes_per_request": fullest.request_bytes(one),
                "max_resident_sequences": resident(one),
                "max_decoding_sequences": decoding(one),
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
    fits = _table("Request length", "Peak per request", "Decoding together", "Requests at once")
    for row in plan["lengths"]:
        fits.add_row(
            f"{row['length']:,}",
            format_size(row["bytes_per_request"]),
            f"{row['max_decoding_sequences']:,}",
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
    limit = "the model" if plan["limited_by"] == "model" else "the device size"
    if plan["max_sequence_length"] == MAX_TOKENS:
        limit = "kvflow, since the model states no limit"
    notes = [
        f"The longest request is {plan['max_sequence_length']:,} tokens, set by {limit}.",
        "Requests at once: those sure to finish with no prefix shared.",
        "Decoding together: what the scheduler reaches, by prefilling one at a time.",
    ]
    if plan["window_bytes_per_token"]:
        notes += [
            f"A window's peak includes a chunk of {args.max_chunk_tokens:,} tokens "
            "(--max-chunk-tokens)."
        ]
    console = Console(markup=False, emoji=False, highlight=False)
    for part in (", ".join(setup), "", costs, "", fits, "", *notes, *plan["notes"]):
        console.print(part)


def run(args: argparse.Namespace) -> int:
    plan = _plan(args)
    if args.json:
        print(json.dumps(plan, indent=2))
    else:
        _show(plan, args)
    return 0
