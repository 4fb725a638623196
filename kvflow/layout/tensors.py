"""An engine's own tensors, checked against the layout and read as runs of its pages."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from kvflow.config import Config
from kvflow.devices.device import ArrayView
from kvflow.devices.views import Region, Tensor, describe_tensor
from kvflow.errors import ConfigError, InvalidArgumentError
from kvflow.layout.groups import MAX_PAGES, Layout, Location, Part
from kvflow.layout.page_map import PageMap, Run
from kvflow.model import DTYPE_BITS, Recurrent

MAX_RUNS = 1 << 16
"""Of one page. Each is a copy of its own."""


@attrs.frozen
class _Piece:
    """A tensor whose first axis counts pages, and where its elements go within a page."""

    name: str
    tensor: Tensor
    offset: int
    page_strides: tuple[int, ...]

    def runs(self) -> Iterator[Run]:
        tensor, size = self.tensor, DTYPE_BITS[self.tensor.dtype] // 8
        axes = zip(tensor.shape[1:], tensor.strides[1:], self.page_strides, strict=True)
        outer = [axis for axis in axes if axis[0] > 1]
        while outer and outer[-1][1:] == (size, size):
            size *= outer.pop()[0]
        if math.prod(extent for extent, *_ in outer) > MAX_RUNS:
            raise _too_scattered(self.name)
        for index in itertools.product(*(range(extent) for extent, *_ in outer)):
            here, there = (sum(i * axis[side] for i, axis in zip(index, outer)) for side in (1, 2))  # noqa: B905
            yield Run(tensor.address + here, tensor.strides[0], self.offset + there, size)


def _too_scattered(name: str) -> ConfigError:
    return ConfigError(
        f"with {name}, a page lies in more than {MAX_RUNS:,} pieces; give tensors whose last axes "
        "are contiguous, and the Config.layout that they have in memory"
    )


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [extent for extent in shape if extent != 1]


def _paged(tensor: Tensor, shape: tuple[int, ...], block: int) -> Tensor | None:
    """It as [pages, *shape], if it is that or, with one row for each token, [slots, *shape[1:]]."""
    (count, *extents), (step, *steps) = tensor.shape, tensor.strides
    steps = [stride for extent, stride in zip(extents, steps, strict=True) if extent != 1]
    if _squeezed(extents) != _squeezed(shape):
        if shape[0] != block or count % block or _squeezed(extents) != _squeezed(shape[1:]):
            return None
        count, step, steps = count // block, step * block, [step, *steps]
    strides = [DTYPE_BITS[tensor.dtype] // 8 if one == 1 else steps.pop(0) for one in shape]
    return attrs.evolve(tensor, shape=(count, *shape), strides=(step, *strides))


def _halves(tensor: Tensor) -> list[Tensor]:
    half = attrs.evolve(tensor, shape=tensor.shape[1:], strides=tensor.strides[1:])
    return [half, attrs.evolve(half, address=tensor.address + tensor.strides[0])]


class EngineTensors:
    """`tensors` has an entry for each layer, the draft model's after the target's."""

    def __init__(self, tensors: Any, config: Config, layout: Layout) -> None:
        self._block = config.tokens_per_block
        layers = [len(model.layers) for model in (config.model, config.draft_model) if model]
        if not isinstance(tensors, Sequence) or len(tensors) != sum(layers):
            raise ConfigError(
                f"tensors must be a list with an entry for each of the {sum(layers)} layers, "
                "and None for one that has no cache of its own"
            )
        self._pieces: list[list[_Piece]] = [[] for _ in layout.groups]
        places = [(bool(draft), n) for draft, count in enumerate(layers) for n in range(count)]
        entries = {place: _by_name(entry) for place, entry in zip(places, tensors, strict=True)}
        for (draft, layer, buffer), location in layout.locations.items():
            own = buffer is None
            for key, part in (
                ("values" if own else buffer, location.values),
                ("scales" if own else f"{buffer} scales", location.scales),
            ):
                if part is not None:
                    name = _name(draft, layer, key)
                    given = entries[draft, layer].pop(key, None)
                    pieces = self._read(name, given, part, location)
                    self._pieces[location.group] += pieces
        for (draft, layer), left in entries.items():
            if left:
                name = _name(draft, layer, next(iter(left)))
                raise ConfigError(f"the model has no place for {name}; leave it out")
        self.pages = tuple(
            min(MAX_PAGES, *(piece.tensor.shape[0] for piece in group)) for group in self._pieces
        )
        """By group, the null page included."""
        runs = [[(run, piece) for piece in group for run in piece.runs()] for group in self._pieces]
        for group in runs:
            if len(group) > MAX_RUNS:
                raise _too_scattered(group[MAX_RUNS][1].name)
        _check_disjoint(list(itertools.chain(*runs)))
        self.page_map = PageMap(
            [sorted((run for run, _ in group), key=operator.itemgetter(2)) for group in runs],
            [group.page_bytes for group in layout.groups],
        )

    @property
    def device(self) -> str:
        return self._pieces[0][0].tensor.device

    def view(self, group: int, part: Part) -> ArrayView | None:
        """It in the shape of `pool`, if one tensor holds it."""
        end = part.offset + part.strides[0] * part.shape[0]
        first, *more = [
            one.tensor for one in self._pieces[group] if part.offset <= one.offset < end
        ]
        shape, strides = first.shape, first.strides
        if len(more) == 1 and more[0].owner is first.owner:  # It had K and V as its first axis.
            shape = (shape[0], 2, *shape[1:])
            strides = (strides[0], more[0].address - first.address, *strides[1:])
        elif not more and len(part.shape) == 1 and strides[1:] == _dense(first).strides:
            shape, strides = (shape[0], *part.shape), (strides[0], 1)
        elif more:
            return None
        if shape[1:] != part.shape:
            return None
        ordinal = None if first.device == "cpu" else int(first.device.partition(":")[2])
        region = Region(first.owner, first.address, 1 << 63, ordinal)
        return region.view(0, (self.pages[group], *part.shape), strides, part.dtype)

    def check_device(self, device: str) -> None:
        for piece in itertools.chain(*self._pieces):
            if piece.tensor.device != device:
                raise ConfigError(
                    f"{piece.name} is on {piece.tensor.device}, and the cache on {device}; "
                    "give Config the device of the tensors"
                )

    def _read(self, name: str, given: Any, part: Part, location: Location) -> list[_Piece]:
        if given is None:
            raise ConfigError(f"there is no tensor for {name}; give one of {_described(part)}")
        tensors = [_described_tensor(name, one) for one in _listed(given)]
        if isinstance(location.content, Recurrent):
            return _state(name, tensors, part)
        for tensor in tensors:
            raw = tensor.dtype == "uint8" and DTYPE_BITS[part.dtype] == 8
            if tensor.dtype != part.dtype and not raw:
                raise ConfigError(f"{name} is {tensor.dtype}; the model's is {part.dtype}")
        if len(tensors) == 1 and (whole := _paged(tensors[0], part.shape, self._block)):
            return [_Piece(name, whole, part.offset, part.strides)]
        split = len(tensors) == 1 and tensors[0].shape[0] == 2 and len(tensors[0].shape) > 1
        pair = _halves(tensors[0]) if split else tensors
        if len(pair) == 2 and (pieces := self._apart(name, pair, part, location)):
            return pieces
        shapes = " and ".join(str(list(tensor.shape)) for tensor in tensors)
        raise ConfigError(f"{name} has the shape {shapes}; give {_described(part)}")

    def _apart(self, name: str, pair: list[Tensor], part: Part, location: Location) -> list[_Piece]:
        """Keys and values lie one after the other or, if their widths differ, side by side."""
        width = getattr(location.content, "head_dim", None)
        if width is None:
            return []
        shapes: list[tuple[int, ...]]
        if len(part.shape) == 4:
            shapes, strides, distance = [part.shape[1:]] * 2, part.strides[1:], part.strides[0]
        else:
            *outer, both = part.shape
            width = both * width // location.content.token_shape[-1]  # type: ignore[attr-defined]
            shapes, strides = [(*outer, width), (*outer, both - width)], part.strides
            distance = width * strides[-1]
        pieces = [
            _Piece(f"the {half} of {name}", paged, part.offset + offset, strides)
            for half, tensor, shape, offset in zip("KV", pair, shapes, (0, distance), strict=True)
            if (paged := _paged(tensor, shape, self._block))
        ]
        return pieces if len(pieces) == 2 else []


def _by_name(entry: Any) -> dict[Any, Any]:
    named = dict(entry) if isinstance(entry, Mapping) else {"values": entry}
    return {name: value for name, value in named.items() if value is not None}


def _listed(given: Any) -> Sequence[Any]:
    return given if isinstance(given, tuple | list) and given else [given]


def _name(draft: bool, layer: int, key: object) -> str:
    return f"{'' if key == 'values' else f'{key!r} of '}{'draft ' * draft}layer {layer}"


def _described(part: Part) -> str:
    return f"[pages, {', '.join(map(str, part.shape))}] in {part.dtype}"


def _described_tensor(name: str, given: Any) -> Tensor:
    try:
        tensor = describe_tensor(given)
    except InvalidArgumentError as error:
        raise ConfigError(f"{name}: {error}") from None
    if not tensor.writable or not tensor.shape or min(tensor.strides) < 0 or 0 in tensor.shape:
        raise ConfigError(f"{name} is read-only, empty or reversed; give a tensor that holds pages")
    return tensor


def _dense(tensor: Tensor) -> Part:
    return Part(0, tensor.shape[1:], tensor.dtype)


def _state(name: str, tensors: list[Tensor], part: Part) -> list[_Piece]:
    """A state is its tensors' bytes, one after another, whatever their shapes and types."""
    pieces, offset = [], part.offset
    for tensor in tensors:
        dense = _dense(tensor)
        pieces.append(_Piece(name, tensor, offset, dense.strides))
        offset += math.prod(dense.shape) * DTYPE_BITS[dense.dtype] // 8
    if offset - part.offset != part.shape[0]:
        raise ConfigError(
            f"{name} has {offset - part.offset:,} bytes for each page, and the model's state "
            f"{part.shape[0]:,}; give all of the state's tensors, with pages as their first axis"
        )
    return pieces


def _check_disjoint(runs: list[tuple[Run, _Piece]]) -> None:
    """Runs whose pages interleave must share a stride, and lie apart within it."""
    clusters: list[list[tuple[Run, _Piece]]] = []
    end = 0
    for run, piece in sorted(runs, key=lambda one: one[0].address):
        if run.address >= end:
            clusters.append([])
        clusters[-1].append((run, piece))
        end = max(end, run.address + (piece.tensor.shape[0] - 1) * run.stride + run.size)
    for cluster in clusters:
        (first, neighbour), reached = cluster[0], 0
        starts = [
            ((run.address - first.address) % max(first.stride, 1), run, piece)
            for run, piece in cluster
        ]
        for start, run, piece in sorted(starts, key=operator.itemgetter(0)):
            if run.stride != first.stride or start < reached or start + run.size > run.stride:
                raise ConfigError(
                    f"{piece.name} overlaps {'itself' if piece is neighbour else neighbour.name}; "
                    "give each page of each layer memory of its own"
                )
            reached, neighbour = start + run.size, piece
