"""Random models, and settings that leave them barely enough room."""

from __future__ import annotations

from random import Random
from typing import Any

import attrs
import numpy as np

from kvflow.config import ADMISSION_POLICIES, EVICTION_POLICIES, Config
from kvflow.layout.capacity import Capacity
from kvflow.layout.groups import Layout
from kvflow.model import (
    DTYPE_BITS,
    Attention,
    Buffer,
    CrossAttention,
    LatentAttention,
    Layer,
    ModelSpec,
    NoCache,
    Recurrent,
    SharedKV,
)

_CROSS = CrossAttention(1, 2, dtype="float16")


def _buffer(random: Random, block: int) -> Buffer | Recurrent:
    if random.random() < 0.2:
        return Recurrent(8)
    each: Any = random.choice((1, 2, 3, 2 * block, "page"))
    return Buffer(4, dtype="uint8", tokens_per_entry=each, whole_history=random.random() < 0.5)


def _layer(random: Random, block: int) -> Layer:
    kind = random.choice(("full", "full", "window", "window", "state"))
    if kind == "state":
        return Recurrent(random.choice((8, 24, 64, 200)))
    options: dict[str, Any] = {"dtype": random.choice(("uint8", "float16", "float4_e2m1fn"))}
    if kind == "window":
        options["window"] = random.randint(1, 3 * block + 1)
        if random.random() < 0.2:
            options["chunked"] = True
        else:
            options["sinks"] = random.choice((0, 0, 1, block, block + 1))
    if random.random() < 0.1:
        options["buffers"] = {"more": _buffer(random, block)}
    if random.random() < 0.1:
        options["values_per_scale"] = 2
    if random.random() < 0.3:
        return LatentAttention(random.choice((4, 6, 16)), **options)
    options["value_dim"] = random.choice((None, None, None, 6))
    return Attention(random.choice((1, 2)), random.choice((2, 4)), **options)


def _model(random: Random, name: str, block: int, layers: int, encoded: int | None) -> ModelSpec:
    chosen = [_layer(random, block) for _ in range(layers)]
    if random.random() < 0.05:
        chosen.insert(0, NoCache())
    if random.random() < 0.05:
        chosen.append(SharedKV(len(chosen) - 1))
    if encoded:
        chosen.append(Attention(1, 2, dtype="uint8", buffers={"cross": _CROSS}))
    return ModelSpec(
        name,
        chosen,
        max_length=random.choice((None, *[8 * block + 1] * 5)),
        max_encoder_length=encoded,
        draft_states=random.random() < 0.7,
    )


def random_config(random: Random) -> tuple[Config, int]:
    """A config, which a manager may refuse as too small, and the longest length to send."""
    block = random.choice((1, 2, 3, 4, 4, 8, 16))
    length = random.randint(block + 1, 7 * block + 2)
    speculative = random.random() < 0.3
    has_draft = speculative and random.random() < 0.5
    encoded = random.randint(1, 3 * block) if random.random() < 0.15 else None
    config = Config(
        _model(random, "target", block, random.choice((1, 1, 2, 2, 2, 3)), encoded),
        draft_model=_model(random, "draft", block, 1, encoded) if has_draft else None,
        tokens_per_block=block,
        max_chunk_tokens=random.randint(max(1, length // 3), length + block),
        draft_tokens=random.randint(0, block + 1) if speculative else 0,
        extra_tokens=random.choice((0, 1, block)) if speculative else 0,
        layout=random.choice(("NHD", "HND")),
        eviction=random.choice(EVICTION_POLICIES),
        admission=random.choice((ADMISSION_POLICIES[0], *ADMISSION_POLICIES)),
    )
    layout = Layout(config)
    least = layout.carve(0)
    capacity = Capacity(config, layout, least)
    needed = capacity.slabs_for(capacity.pages_needed(length))
    slabs = 1 + round(needed * random.choice((1, 1, 1.3, 2, 2, 3, 6))) + random.choice((0, 0, 1))
    size = slabs * least.slab_bytes
    host = random.choice((0, 0, size // 3, size, 3 * size))
    return attrs.evolve(config, device_size=size, host_size=host), length


def random_pages(random: Random, config: Config, length: int) -> dict[str, int]:
    """By group, how many pages an engine's own tensors hold."""
    layout = Layout(config)
    needed = Capacity(config, layout, layout.carve(0)).pages_needed(length)
    return {
        group.name: 1 + round(pages * random.choice((1, 1.3, 2, 3)))
        for group, pages in zip(layout.groups, needed, strict=True)
    }


def own_tensors(config: Config, pages: dict[str, int] | None) -> list[dict[str, Any]] | None:
    if pages is None:
        return None
    layout, first_draft = Layout(config), len(config.model.layers)
    models = filter(None, (config.model, config.draft_model))
    tensors: list[dict[str, Any]] = [{} for model in models for _ in model.layers]
    for (draft, layer, buffer), location in layout.locations.items():
        names = ("values", "scales") if buffer is None else (buffer, f"{buffer} scales")
        count = pages[layout.groups[location.group].name]
        for name, part in zip(names, (location.values, location.scales), strict=True):
            if part is not None:
                dtype = "uint8" if DTYPE_BITS[part.dtype] == 8 else part.dtype
                tensors[draft * first_draft + layer][name] = np.zeros((count, *part.shape), dtype)
    return tensors
