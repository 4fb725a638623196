"""What each layer keeps. A layer answers for its own shapes, size, key and share of a rank.

Those answers are for kvflow's other modules, and their underscores keep them out of the API.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, Self

import attrs

from kvflow.errors import ConfigError
from kvflow.model.counts import MAX_LAYERS, count_field, flag_field, whole_number
from kvflow.model.dtypes import DTYPE_BITS, dtype_name
from kvflow.model.kinds import Chunks, Encoded, Full, Kind, State, Window

MAX_BUFFERS = 64
Array = tuple[tuple[int, ...], str]
"""A shape and a dtype."""


class Kept(NamedTuple):
    """A layer's own bytes, whose name is None, or one of its buffers."""

    name: str | None
    content: Content
    kind: Kind


class _Layer:
    """One entry of a ModelSpec."""

    __slots__ = ()

    def _kept(self) -> Iterator[Kept]:
        """All that takes room in pages."""
        return iter(())

    def _owner(self, number: int) -> int:
        """The layer whose pages this one, at `number`, reads."""
        return number

    @property
    def bytes_per_token(self) -> int:
        """What one more token costs, with scales and buffers."""
        return sum(one.content._token_bytes for one in self._kept())

    def _describe(self) -> list[object]:
        """What a key records of it. Stored pages depend on this, so it lists fields by hand."""
        return []

    def _split(self, ranks: int) -> Self:
        """What each of `ranks` tensor-parallel ranks holds."""
        return self


class Content:
    """Something that lies in pages: a layer that keeps bytes, or a buffer of one."""

    __slots__ = ()

    @property
    def _token_bytes(self) -> int:
        """One token's share of it alone, rounded up."""
        return 0

    def _kind(self, of_layer: Kind) -> Kind:
        """How long it is needed, as a buffer in a layer of the given kind."""
        raise NotImplementedError

    def _arrays(self, block: int, layout: str) -> Iterator[Array]:
        """Its values in one page, and then its scales."""
        raise NotImplementedError

    def _describe(self) -> list[object]:
        raise NotImplementedError

    def _split(self, ranks: int) -> Self:
        return self


@attrs.frozen(kw_only=True)
class Vectors(Content):
    """Vectors of one dtype, perhaps with scales."""

    dtype: str = attrs.field(converter=dtype_name)
    values_per_scale: int | None = count_field(1, default=None)
    scale_dtype: str = attrs.field(default="float8_e4m3fn", converter=dtype_name)

    def __attrs_post_init__(self) -> None:
        width = self.token_shape[-1]
        if width * DTYPE_BITS[self.dtype] % 8:
            raise ConfigError(f"{self.dtype} packs two values a byte; {width} is not even")
        if self.values_per_scale and width % self.values_per_scale:
            raise ConfigError(f"values_per_scale must divide the vector's {width} values")
        if DTYPE_BITS[self.scale_dtype] < 8:
            raise ConfigError(f"scale_dtype needs at least 8 bits; {self.scale_dtype} has fewer")

    @property
    def token_shape(self) -> tuple[int, ...]:
        """The shape of one token's values."""
        raise NotImplementedError

    @property
    def _token_bytes(self) -> int:
        return self._entry_bytes()

    def _entry_bytes(self) -> int:
        values = math.prod(self.token_shape)
        scales = values // self.values_per_scale if self.values_per_scale else 0
        return (values * DTYPE_BITS[self.dtype] + scales * DTYPE_BITS[self.scale_dtype]) // 8

    def _entries(self, block: int) -> int:
        """How many entries a page of `block` tokens has."""
        return block

    def _token_axis(self, layout: str) -> int:
        """The axis of a page that counts its entries."""
        return 0

    def _arrays(self, block: int, layout: str) -> Iterator[Array]:
        *outer, width = self.token_shape
        outer.insert(self._token_axis(layout), self._entries(block))
        if DTYPE_BITS[self.dtype] < 8:
            yield (*outer, width // 2), "uint8"
        else:
            yield (*outer, width), self.dtype
        if self.values_per_scale:
            yield (*outer, width // self.values_per_scale), self.scale_dtype

    def _scales(self) -> list[object]:
        return [self.values_per_scale, self.scale_dtype] if self.values_per_scale else []


def _tokens_per_entry(value: Any) -> int | Literal["page"]:
    if isinstance(value, str) and value == "page":
        return "page"
    return whole_number('tokens_per_entry, unless it is "page",', value, 1)


@attrs.frozen
class Buffer(Vectors):
    """A further vector for each `tokens_per_entry` tokens, or for each "page", of a layer.

    It leaves with the layer's window, unless it holds the `whole_history`.
    """

    width: int = count_field(1, 2**24)
    tokens_per_entry: int | Literal["page"] = attrs.field(
        default=1, kw_only=True, converter=_tokens_per_entry
    )
    whole_history: bool = flag_field(default=False, kw_only=True)

    @property
    def token_shape(self) -> tuple[int, ...]:
        return (self.width,)

    @property
    def _token_bytes(self) -> int:
        each = self.tokens_per_entry
        return 0 if each == "page" else -(-self._entry_bytes() // each)

    def _entries(self, block: int) -> int:
        return 1 if self.tokens_per_entry == "page" else -(-block // self.tokens_per_entry)

    def _kind(self, of_layer: Kind) -> Kind:
        return Full() if self.whole_history else of_layer

    def _describe(self) -> list[object]:
        entry = [self.width, self.dtype, self._scales()]
        return ["buffer", *entry, self.tokens_per_entry, self.whole_history]


def _buffers(given: Any) -> tuple[tuple[str, Content], ...]:
    pairs = list(given.items()) if isinstance(given, Mapping) else given
    if (
        not isinstance(pairs, list | tuple)
        or len(pairs) > MAX_BUFFERS
        or not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs)
        or not all(isinstance(name, str) and isinstance(one, Content) for name, one in pairs)
        or len(dict(pairs)) < len(pairs)
    ):
        raise ConfigError(
            f"buffers must be a dict of up to {MAX_BUFFERS} names, each with a Buffer or a layer "
            "that keeps bytes of its own"
        )
    if any(isinstance(one, _PerToken) and one.buffers for _, one in pairs):
        raise ConfigError("a buffer cannot have buffers; give them all to the layer")
    return tuple(pairs)


@attrs.frozen(kw_only=True)
class _PerToken(Vectors, _Layer):
    """The settings that every layer with per-token KV has."""

    window: int | None = count_field(1, default=None)
    sinks: int = count_field(0, default=0)
    chunked: bool = flag_field(default=False)
    buffers: tuple[tuple[str, Content], ...] = attrs.field(default=(), converter=_buffers)

    def __attrs_post_init__(self) -> None:
        if self.sinks and self.window is None:
            raise ConfigError("sinks need a window; give window=, or leave sinks out")
        if self.chunked and (self.sinks or self.window is None):
            raise ConfigError("chunked needs window=, the tokens in a chunk, and takes no sinks")
        super().__attrs_post_init__()

    def _kind(self, of_layer: Kind | None = None) -> Kind:
        if self.window is None:
            return Full()
        return Chunks(self.window) if self.chunked else Window(self.window, self.sinks)

    def _kept(self) -> Iterator[Kept]:
        yield Kept(None, self, kind := self._kind())
        for name, content in self.buffers:
            yield Kept(name, content, content._kind(kind))

    def _describe(self) -> list[object]:
        own = [list(self.token_shape), self.dtype, self.window, self.sinks, self._scales()]
        buffers = ([name, content._describe()] for name, content in self.buffers)
        return [*own, *["chunked"] * self.chunked, *buffers]

    def _split(self, ranks: int) -> Self:
        return attrs.evolve(self, buffers={name: one._split(ranks) for name, one in self.buffers})


@attrs.frozen
class Attention(_PerToken):
    """Keys and values per head. A `window` counts the current token; `sinks` never leave it.

    With a `value_dim` other than `head_dim`, each key and its value lie side by side. With
    `chunked`, a token reads back to the last multiple of `window`.
    """

    kv_heads: int = count_field(1, 2**16)
    head_dim: int = count_field(1, 2**24)
    value_dim: int | None = count_field(1, 2**24, default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.value_dim == self.head_dim:
            object.__setattr__(self, "value_dim", None)
        super().__attrs_post_init__()

    @property
    def token_shape(self) -> tuple[int, ...]:
        if self.value_dim:
            return (self.kv_heads, self.head_dim + self.value_dim)
        return (2, self.kv_heads, self.head_dim)

    def _token_axis(self, layout: str) -> int:
        return len(self.token_shape) - (2 if layout == "NHD" else 1)

    def _split(self, ranks: int) -> Self:
        return attrs.evolve(
            super()._split(ranks), kv_heads=_share(self.kv_heads, "KV heads", ranks)
        )


@attrs.frozen
class LatentAttention(_PerToken):
    """One vector per token, whatever the number of heads."""

    dim: int = count_field(1, 2**24)

    @property
    def token_shape(self) -> tuple[int, ...]:
        return (self.dim,)


@attrs.frozen
class CrossAttention(Vectors, _Layer):
    """Keys and values per head for each position of an encoder's output."""

    kv_heads: int = count_field(1, 2**16)
    head_dim: int = count_field(1, 2**24)

    @property
    def token_shape(self) -> tuple[int, ...]:
        return (2, self.kv_heads, self.head_dim)

    @property
    def _token_bytes(self) -> int:
        return 0

    def _token_axis(self, layout: str) -> int:
        return 1 if layout == "NHD" else 2

    def _kind(self, of_layer: Kind | None = None) -> Kind:
        return Encoded()

    def _kept(self) -> Iterator[Kept]:
        yield Kept(None, self, self._kind())

    def _describe(self) -> list[object]:
        return ["cross", list(self.token_shape), self.dtype, self._scales()]

    def _split(self, ranks: int) -> Self:
        return attrs.evolve(self, kv_heads=_share(self.kv_heads, "KV heads", ranks))


@attrs.frozen
class Recurrent(Content, _Layer):
    """A state of fixed size per request, as in Mamba and gated delta layers."""

    state_bytes: int = count_field(1, 2**40)
    # (count, bytes of each) of the pieces of the state that tensor parallelism cannot split.
    _whole_pieces: tuple[int, int] = attrs.field(
        default=(1, 0), alias="_whole_pieces", kw_only=True, eq=False, repr=False
    )

    def _kind(self, of_layer: Kind | None = None) -> Kind:
        return State()

    def _kept(self) -> Iterator[Kept]:
        yield Kept(None, self, self._kind())

    def _arrays(self, block: int, layout: str) -> Iterator[Array]:
        yield (self.state_bytes,), "uint8"

    def _describe(self) -> list[object]:
        return ["recurrent", self.state_bytes]

    def _split(self, ranks: int) -> Self:
        pieces, piece_bytes = self._whole_pieces
        divisible = self.state_bytes - pieces * piece_bytes
        if divisible % ranks:
            raise ConfigError(
                f"a recurrent state of {self.state_bytes:,} bytes cannot be split evenly over "
                f"tensor_parallel={ranks}; use a divisor of its number of heads"
            )
        return type(self)(divisible // ranks + _share(pieces, "state groups", ranks) * piece_bytes)


@attrs.frozen
class SharedKV(_Layer):
    """A layer that reads an earlier layer's pages, and has none of its own."""

    layer: int = count_field(0, MAX_LAYERS - 1)

    def _owner(self, number: int) -> int:
        if self.layer == number:
            raise ConfigError(f"layer {number} shares its own KV; name an earlier layer")
        return self.layer

    def _describe(self) -> list[object]:
        return ["shared", self.layer]


@attrs.frozen
class NoCache(_Layer):
    """A layer that keeps nothing, so that layer numbers match the model's."""


Layer = Attention | LatentAttention | CrossAttention | Recurrent | SharedKV | NoCache


def _share(count: int, what: str, ranks: int) -> int:
    """How many of `count` whole things each rank holds."""
    if count % ranks and ranks % count:
        raise ConfigError(
            f"{count} {what} cannot be spread over tensor_parallel={ranks}; "
            f"use a divisor or a multiple of {count}"
        )
    return max(1, count // ranks)
