"""What each kind of layer keeps."""

from __future__ import annotations

import attrs

from kvflow.errors import ConfigError
from kvflow.model.counts import count_field
from kvflow.model.dtypes import DTYPE_BITS, dtype_name


@attrs.frozen(kw_only=True)
class PerToken:
    """The settings that every layer with per-token KV has."""

    dtype: str = attrs.field(converter=dtype_name)
    window: int | None = count_field(1, default=None)
    sinks: int = count_field(0, default=0)
    values_per_scale: int | None = count_field(1, default=None)
    scale_dtype: str = attrs.field(default="float8_e4m3fn", converter=dtype_name)

    def __attrs_post_init__(self) -> None:
        width = self.token_shape[-1]
        if self.sinks and self.window is None:
            raise ConfigError("sinks need a window; give window=, or leave sinks out")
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
    def bytes_per_token(self) -> int:
        """One token's values and their scales."""
        values = 1
        for extent in self.token_shape:
            values *= extent
        scales = values // self.values_per_scale if self.values_per_scale else 0
        return (values * DTYPE_BITS[self.dtype] + scales * DTYPE_BITS[self.scale_dtype]) // 8


@attrs.frozen
class Attention(PerToken):
    """Keys and values per head. A `window` counts the current token; `sinks` never leave it."""

    kv_heads: int = count_field(1, 2**16)
    head_dim: int = count_field(1, 2**24)

    @property
    def token_shape(self) -> tuple[int, ...]:
        return (2, self.kv_heads, self.head_dim)


@attrs.frozen
class LatentAttention(PerToken):
    """One vector per token, whatever the number of heads."""

    dim: int = count_field(1, 2**24)

    @property
    def token_shape(self) -> tuple[int, ...]:
        return (self.dim,)


@attrs.frozen
class Recurrent:
    """A state of fixed size per request, as in Mamba and gated delta layers."""

    state_bytes: int = count_field(1, 2**40)
    # (count, bytes of each) of the pieces of the state that tensor parallelism cannot split.
    _whole_pieces: tuple[int, int] = attrs.field(
        default=(1, 0), alias="_whole_pieces", kw_only=True, eq=False, repr=False
    )


@attrs.frozen
class NoCache:
    """A layer that keeps nothing, so that layer numbers match the model's."""


Layer = Attention | LatentAttention | Recurrent | NoCache


def _share(count: int, what: str, ranks: int) -> int:
    """How many of `count` whole things each rank holds."""
    if count % ranks and ranks % count:
        raise ConfigError(
            f"{count} {what} cannot be spread over tensor_parallel={ranks}; "
            f"use a divisor or a multiple of {count}"
        )
    return max(1, count // ranks)


def split(layer: Layer, ranks: int) -> Layer:
    if isinstance(layer, Attention):
        return attrs.evolve(layer, kv_heads=_share(layer.kv_heads, "KV heads", ranks))
    if isinstance(layer, Recurrent):
        pieces, piece_bytes = layer._whole_pieces
        divisible = layer.state_bytes - pieces * piece_bytes
        if divisible % ranks:
            raise ConfigError(
                f"a recurrent state of {layer.state_bytes:,} bytes cannot be split evenly over "
                f"tensor_parallel={ranks}; use a divisor of its number of heads"
            )
        return Recurrent(divisible // ranks + _share(pieces, "state groups", ranks) * piece_bytes)
    return layer
