"""Where each layer's bytes lie in a page, and how a tier is cut into slabs of pages."""

from __future__ import annotations

import hashlib
import json
import math
import operator
from collections.abc import Iterator

import attrs

from kvflow.config import Config
from kvflow.errors import ConfigError, InvalidArgumentError
from kvflow.model import DTYPE_BITS, Attention, LatentAttention, Layer, NoCache, Recurrent, as_int

KEY_FORMAT = 1
MAX_GROUPS = 64
MAX_PAGES = 2**31 - 1  # Page tables are int32.
_STATE_ALIGNMENT = 16
_LARGEST_SLAB = 64  # In pages of the largest group.
_SLABS_LOST = 8  # About how many slabs go to the null page, to rounding and to scattered pages.


@attrs.frozen
class Group:
    """Layers of one model with the same kind, window and sinks. A page is one block of them all."""

    name: str
    page_bytes: int
    alignment: int
    recurrent: bool
    window: int | None
    sinks: int


@attrs.frozen
class Part:
    """A layer's values or scales within its group's page."""

    offset: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def strides(self) -> tuple[int, ...]:
        item_bytes = DTYPE_BITS[self.dtype] // 8
        return tuple(
            math.prod(self.shape[axis + 1 :]) * item_bytes for axis in range(len(self.shape))
        )


@attrs.frozen
class Placement:
    group: int
    values: Part
    scales: Part | None = None


@attrs.frozen
class Geometry:
    """A tier's slabs. Each group divides a slab evenly, so its pages lie at one stride."""

    slabs: int
    slab_bytes: int
    pages_per_slab: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.slabs * self.slab_bytes

    def with_size(self, size: int) -> Geometry:
        slabs = size // self.slab_bytes
        if slabs * max(self.pages_per_slab) > MAX_PAGES:
            raise ConfigError(f"a tier holds at most {MAX_PAGES:,} pages; give a smaller size")
        return attrs.evolve(self, slabs=slabs)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _shapes(layer: Layer, config: Config) -> Iterator[tuple[tuple[int, ...], str]]:
    """The shape and dtype of a layer's values in one page, and then of its scales."""
    if isinstance(layer, Recurrent):
        yield (layer.state_bytes,), "uint8"
    elif isinstance(layer, Attention | LatentAttention):
        tokens, width = config.tokens_per_block, layer.token_shape[-1]
        outer: tuple[int, ...] = (tokens,)
        if isinstance(layer, Attention):
            heads = layer.kv_heads
            outer = (2, tokens, heads) if config.layout == "NHD" else (2, heads, tokens)
        if DTYPE_BITS[layer.dtype] < 8:
            yield (*outer, width // 2), "uint8"
        else:
            yield (*outer, width), layer.dtype
        if layer.values_per_scale:
            yield (*outer, width // layer.values_per_scale), layer.scale_dtype


class Layout:
    """The groups of the target model, followed by those of the draft model."""

    def __init__(self, config: Config) -> None:
        self.groups: list[Group] = []
        self._placements: list[list[Placement | None]] = []
        models = [model for model in (config.model, config.draft_model) if model]
        for model, prefix in zip(models, ("", "draft_"), strict=False):
            numbers: dict[str, int] = {}
            self._placements.append(
                [self._place(layer, config, prefix, numbers) for layer in model.layers]
            )
        described = [
            [model.name, model.revision, model.shard_id, [_describe(one) for one in model.layers]]
            for model in models
        ]
        text = json.dumps([KEY_FORMAT, config.tokens_per_block, config.layout, described])
        self.identity = hashlib.sha256(text.encode()).digest()
        self.largest_page = max(group.page_bytes for group in self.groups)
        self.has_window = any(group.window for group in self.groups)

    def _place(
        self, layer: Layer, config: Config, prefix: str, numbers: dict[str, int]
    ) -> Placement | None:
        if isinstance(layer, NoCache):
            return None
        if isinstance(layer, Recurrent):
            group = Group(prefix + "state", 0, _STATE_ALIGNMENT, True, None, 0)
        else:
            name = f"window_{layer.window}" if layer.window else "full"
            name += f"_sinks_{layer.sinks}" if layer.sinks else ""
            group = Group(prefix + name, 0, 1, False, layer.window, layer.sinks)
        number = numbers.setdefault(group.name, len(self.groups))
        if number == MAX_GROUPS:
            raise ConfigError(f"the layers have more than {MAX_GROUPS} kinds of window; use fewer")
        if number == len(self.groups):
            self.groups.append(group)
        parts = []
        for shape, dtype in _shapes(layer, config):
            group, item_bytes = self.groups[number], DTYPE_BITS[dtype] // 8
            alignment = _STATE_ALIGNMENT if group.recurrent else item_bytes
            parts.append(Part(_round_up(group.page_bytes, alignment), shape, dtype))
            self.groups[number] = attrs.evolve(
                group,
                page_bytes=parts[-1].offset + math.prod(shape) * item_bytes,
                alignment=max(group.alignment, alignment),
            )
        return Placement(number, *parts)

    def placement(self, layer: int, draft: bool = False) -> Placement:
        if draft and len(self._placements) == 1:
            raise InvalidArgumentError("there is no draft model; give Config a draft_model")
        layers = self._placements[bool(draft)]
        if (number := as_int(layer)) is None or not 0 <= number < len(layers):
            raise InvalidArgumentError(f"layer must be from 0 to {len(layers) - 1}, not {layer!r}")
        placement = layers[number]
        if placement is None:
            raise InvalidArgumentError(f"layer {layer} keeps no cache; skip it")
        return placement

    def carve(self, size: int) -> Geometry:
        """The slabs that waste least of `size` bytes, between padding and coarseness."""
        sizes = [group.page_bytes for group in self.groups]
        alignment = max(group.alignment for group in self.groups)
        # A padded stride keeps the alignment that kernels get from the unpadded pages.
        natural = min(page & -page for page in sizes) if len(set(sizes)) > 1 else 1
        alignment = max(alignment, min(natural, 128))

        def waste(geometry: Geometry) -> float:
            filled: int = min(map(operator.mul, geometry.pages_per_slab, sizes))
            slab = geometry.slab_bytes
            return 1 - filled / slab + _SLABS_LOST * slab / max(size, 1)

        multiples = max(1, min(_LARGEST_SLAB, size // (_SLABS_LOST * self.largest_page)))
        return min(_slabs(sizes, alignment, multiples), key=waste).with_size(size)


def _slabs(sizes: list[int], alignment: int, multiples: int) -> Iterator[Geometry]:
    """Slabs that every group can divide evenly into aligned strides."""
    largest = max(sizes)
    yield Geometry(0, _round_up(largest, alignment), (1,) * len(sizes))
    if largest == min(sizes):
        return
    for target in sorted(
        {_round_up(n * largest, page) for n in range(1, multiples + 1) for page in sizes}
    ):
        counts = tuple(target // page for page in sizes)
        filled = max(map(operator.mul, counts, sizes))
        yield Geometry(0, _round_up(filled, math.lcm(*counts) * alignment), counts)
    # Small pages with awkward counts would pad those slabs too much. These settle for fewer pages.
    for parts in (2, 6, 12, 24, 60, 120, 360):
        slab = _round_up(largest, parts * alignment)
        divisors = [n for n in range(1, 361) if slab // alignment % n == 0]
        yield Geometry(
            0, slab, tuple(max(n for n in divisors if n * page <= slab) for page in sizes)
        )


def _describe(layer: Layer) -> list[object]:
    """What a key records of a layer. Stored pages depend on it, so it lists fields by hand."""
    if isinstance(layer, Recurrent):
        return ["recurrent", layer.state_bytes]
    if isinstance(layer, NoCache):
        return []
    scales = [layer.values_per_scale, layer.scale_dtype] if layer.values_per_scale else []
    return [list(layer.token_shape), layer.dtype, layer.window, layer.sinks, scales]
