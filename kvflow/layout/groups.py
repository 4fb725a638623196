"""Where each layer's bytes lie in a page, and how a tier is cut into slabs of pages."""

from __future__ import annotations

import hashlib
import json
import math
import operator
from collections.abc import Iterator, Sequence
from typing import ClassVar

import attrs

from kvflow.config import Config
from kvflow.errors import ConfigError, InvalidArgumentError
from kvflow.model import DTYPE_BITS, as_int
from kvflow.model.kinds import Encoded, Kind
from kvflow.model.layers import Content, Kept

KEY_FORMAT = 1
MAX_GROUPS = 64
MAX_PAGES = 2**31 - 1  # Page tables are int32.
_VECTOR_LOAD = 16  # Bytes. States and named buffers begin and end on a multiple of this.
_LARGEST_SLAB = 64  # In pages of the largest group.
_SLABS_LOST = 8  # About how many slabs go to the null page, to rounding and to scattered pages.


@attrs.frozen
class Group:
    """All that one model keeps of one kind. A page is one block of it all."""

    name: str
    page_bytes: int
    alignment: int
    kind: Kind

    @property
    def recurrent(self) -> bool:
        return self.kind.recurrent

    @property
    def window(self) -> int | None:
        return self.kind.window

    @property
    def sinks(self) -> int:
        return self.kind.sinks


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
class Location:
    """Where a layer's own bytes, or one of its buffers, lie."""

    group: int
    content: Content
    values: Part
    scales: Part | None = None


@attrs.frozen
class Geometry:
    """A tier's slabs. Each group divides a slab evenly, so its pages lie at one stride."""

    slabs: int
    slab_bytes: int
    pages_per_slab: tuple[int, ...]
    shared: ClassVar[bool] = True
    """Whether the groups draw on the same memory."""

    @property
    def size(self) -> int:
        return self.slabs * self.slab_bytes

    @property
    def pages(self) -> tuple[int, ...]:
        """By group, its slots if it had them all."""
        return tuple(self.slabs * each for each in self.pages_per_slab)

    def slabs_for(self, pages: Sequence[int]) -> int:
        per_slab = self.pages_per_slab
        return sum(-(-count // each) for count, each in zip(pages, per_slab, strict=True))

    def holds(self, pages: Sequence[int]) -> bool:
        """Whether it has room for these pages beside the null page."""
        return self.slabs_for(pages) < self.slabs

    def with_size(self, size: int) -> Geometry:
        slabs = size // self.slab_bytes
        if slabs * max(self.pages_per_slab) > MAX_PAGES:
            raise ConfigError(f"a tier holds at most {MAX_PAGES:,} pages; give a smaller size")
        return attrs.evolve(self, slabs=slabs)


@attrs.frozen
class Partition(Geometry):
    """An engine's own tensors: each group has its own pages, and each page counts as a slab."""

    own_pages: tuple[int, ...]
    page_bytes: tuple[int, ...]
    shared: ClassVar[bool] = False

    @classmethod
    def of(cls, pages: tuple[int, ...], page_bytes: tuple[int, ...]) -> Partition:
        return cls(
            1 + sum(pages) - len(pages), max(page_bytes), (1,) * len(pages), pages, page_bytes
        )

    @property
    def size(self) -> int:
        return sum(map(operator.mul, self.own_pages, self.page_bytes))

    @property
    def pages(self) -> tuple[int, ...]:
        return self.own_pages

    def holds(self, pages: Sequence[int]) -> bool:
        return all(map(operator.lt, pages, self.own_pages))


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Layout:
    """The groups of the target model, followed by those of the draft model."""

    def __init__(self, config: Config) -> None:
        self.groups: list[Group] = []
        self.locations: dict[tuple[bool, int, str | None], Location] = {}
        """All that takes room, by (draft, layer, buffer). A layer's own bytes have no name."""
        self._models = [model for model in (config.model, config.draft_model) if model]
        self._numbers: dict[str, int] = {}
        for draft, model in enumerate(self._models):
            for number, layer in enumerate(model.layers):
                for kept in layer._kept():
                    if model.draft_states:
                        kept = kept._replace(kind=kept.kind.with_drafts(config.draft_tokens))
                    location = self._place(kept, config, "draft_" * draft)
                    self.locations[bool(draft), number, kept.name] = location
        described = [
            [model.name, model.revision, model.shard_id, [one._describe() for one in model.layers]]
            for model in self._models
        ]
        text = json.dumps([KEY_FORMAT, config.tokens_per_block, config.layout, described])
        self.identity = hashlib.sha256(text.encode()).digest()
        self.largest_page = max(group.page_bytes for group in self.groups)
        self.has_window = any(group.window for group in self.groups)
        self.has_encoder = any(group.kind == Encoded() for group in self.groups)
        if self.has_encoder and not any(group.kind.grows for group in self.groups):
            raise ConfigError("cross-attention needs the decoder's own attention; add its layers")

    def _place(self, kept: Kept, config: Config, prefix: str) -> Location:
        name = prefix + kept.kind.name
        number = self._numbers.setdefault(name, len(self.groups))
        if number == MAX_GROUPS:
            raise ConfigError(f"the layers have more than {MAX_GROUPS} kinds of window; use fewer")
        if number == len(self.groups):
            self.groups.append(Group(name, 0, 1, kept.kind))
        padding = 1 if kept.name is None else _VECTOR_LOAD
        parts = []
        for shape, dtype in kept.content._arrays(config.tokens_per_block, config.layout):
            group, item_bytes = self.groups[number], DTYPE_BITS[dtype] // 8
            alignment = _VECTOR_LOAD if group.recurrent else max(item_bytes, padding)
            parts.append(Part(_round_up(group.page_bytes, alignment), shape, dtype))
            self.groups[number] = attrs.evolve(
                group,
                page_bytes=parts[-1].offset + _round_up(math.prod(shape) * item_bytes, padding),
                alignment=max(group.alignment, alignment),
            )
        return Location(number, kept.content, *parts)

    def placement(self, layer: int, draft: bool = False, buffer: str | None = None) -> Location:
        """What `layer` reads, which for one that shares KV is another layer's."""
        if draft and len(self._models) == 1:
            raise InvalidArgumentError("there is no draft model; give Config a draft_model")
        layers = self._models[bool(draft)].layers
        if (number := as_int(layer)) is None or not 0 <= number < len(layers):
            raise InvalidArgumentError(f"layer must be from 0 to {len(layers) - 1}, not {layer!r}")
        number = layers[number]._owner(number)
        if isinstance(buffer, str | None) and (
            location := self.locations.get((bool(draft), number, buffer))
        ):
            return location
        if not (names := [kept.name for kept in layers[number]._kept()]):
            raise InvalidArgumentError(f"layer {layer} keeps no cache; skip it")
        raise InvalidArgumentError(f"layer {layer} has no buffer {buffer!r}; use one of {names}")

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
