"""What a model keeps per token and per request, layer by layer."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import attrs

from kvflow.errors import ConfigError

DTYPE_BITS = {
    "float32": 32,
    "float16": 16,
    "bfloat16": 16,
    "float8_e4m3fn": 8,
    "float8_e5m2": 8,
    "int8": 8,
    "uint8": 8,
    "float4_e2m1fn": 4,
}
MAX_LAYERS = 4096
MAX_TOKENS = 2**30


def whole_number(name: str, value: Any, low: int, high: int = MAX_TOKENS) -> int:
    """Return `value` as an int, or raise a ConfigError that names the setting."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= value <= high:
        raise ConfigError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}")
    return operator.index(value)


def count_field(low: int, high: int = MAX_TOKENS, **options: Any) -> Any:
    """An attrs field that holds a whole number, or None where that is its default."""
    optional = options.get("default", 0) is None

    def convert(value: Any, field: attrs.Attribute[Any]) -> int | None:
        return None if optional and value is None else whole_number(field.name, value, low, high)

    return attrs.field(converter=attrs.Converter(convert, takes_field=True), **options)


def dtype_name(dtype: object) -> str:
    """The canonical name of a dtype given as text, or as a torch or NumPy dtype."""
    name = str(getattr(dtype, "__name__", dtype)).lower().removeprefix("torch.")
    if name not in DTYPE_BITS:
        raise ConfigError(f"unknown dtype {dtype!r}; use one of {', '.join(DTYPE_BITS)}")
    return name


@attrs.frozen(kw_only=True)
class _PerToken:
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
class Attention(_PerToken):
    """Keys and values per head. A `window` counts the current token; `sinks` never leave it."""

    kv_heads: int = count_field(1, 2**16)
    head_dim: int = count_field(1, 2**24)

    @property
    def token_shape(self) -> tuple[int, ...]:
        return (2, self.kv_heads, self.head_dim)


@attrs.frozen
class LatentAttention(_PerToken):
    """One vector per token, whatever the number of heads."""

    dim: int = count_field(1, 2**24)

    @property
    def token_shape(self) -> tuple[int, ...]:
        return (self.dim,)


@attrs.frozen
class Recurrent:
    """A state of fixed size per request, as in Mamba and gated delta layers."""

    state_bytes: int = count_field(1, 2**40)


@attrs.frozen
class NoCache:
    """A layer that keeps nothing, so that layer numbers match the model's."""


Layer = Attention | LatentAttention | Recurrent | NoCache


def _layers(layers: Iterable[Layer]) -> tuple[Layer, ...]:
    listed = tuple(layers) if isinstance(layers, Iterable) else ()
    if not 0 < len(listed) <= MAX_LAYERS or not all(isinstance(one, Layer) for one in listed):
        raise ConfigError(
            f"layers must be a list of 1 to {MAX_LAYERS} Attention, LatentAttention, Recurrent "
            "or NoCache values, one for each layer of the model"
        )
    if all(isinstance(one, NoCache) for one in listed):
        raise ConfigError("no layer keeps a cache; give at least one that is not NoCache")
    return listed


def _text(_: object, field: attrs.Attribute[str], value: str) -> None:
    if not isinstance(value, str):
        raise ConfigError(f"the model's {field.name} must be a str, not {value!r}")


@attrs.frozen
class ModelSpec:
    """A model's layers. All but `max_length` is part of every key, so name the weights exactly."""

    name: str = attrs.field(validator=_text)
    layers: tuple[Layer, ...] = attrs.field(converter=_layers)
    revision: str = attrs.field(default="", kw_only=True, validator=_text)
    max_length: int | None = count_field(1, default=None, kw_only=True)
    shard_id: str = attrs.field(default="", kw_only=True, validator=_text)

    @property
    def bytes_per_token(self) -> int:
        """The bytes of one token in every attention layer."""
        return sum(one.bytes_per_token for one in self.layers if isinstance(one, _PerToken))
