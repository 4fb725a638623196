"""What a model keeps per token and per request, layer by layer."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any

import attrs

from kvflow.errors import ConfigError
from kvflow.model.hf.fields import Source
from kvflow.model.hf.layout import MAX_LAYERS as MAX_LAYERS
from kvflow.model.hf.layout import MAX_TOKENS as MAX_TOKENS
from kvflow.model.hf.layout import Heads, Latent, Layout, read_layout
from kvflow.model.hf.states import State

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

_SHORT_DTYPE_NAMES = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "fp4": "float4_e2m1fn",
}
_FP4_VALUES_PER_SCALE = 16  # As in NVFP4.


def as_int(value: Any) -> int | None:
    """None unless it is one integer. Every array and tensor has `__index__`, and most refuse it."""
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None


def whole_number(name: str, value: Any, low: int, high: int = MAX_TOKENS) -> int:
    """Return `value` as an int, or raise a ConfigError that names the setting."""
    if (number := as_int(value)) is None or not low <= number <= high:
        raise ConfigError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}")
    return number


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
    # (count, bytes of each) of the pieces of the state that tensor parallelism cannot split.
    _whole_pieces: tuple[int, int] = attrs.field(
        default=(1, 0), alias="_whole_pieces", kw_only=True, eq=False, repr=False
    )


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

    @classmethod
    def from_hf_config(
        cls, source: Source, *, dtype: object = None, name: str | None = None, revision: str = ""
    ) -> ModelSpec:
        """Read a Hugging Face config: a file, its folder, a dict or an object with `to_dict()`.

        `dtype` is the KV's, by default the model's own. Below 16 bits it leaves recurrent state as
        it is. The default name holds a digest of the config, which fine-tunes of one model may
        share: give `name` or `revision` if they also share a disk or remote tier.
        """
        layout = read_layout(source)
        kv_dtype = _kv_dtype(layout, dtype)
        try:
            built = {shape: _build(shape, layout, kv_dtype) for shape in set(layout.layers)}
            layers = _layers(built[shape] for shape in layout.layers)
        except ConfigError as error:
            cause = str(error).removeprefix(f"{layout.origin}: ")
            raise ConfigError(f"{layout.origin}: {cause}") from None
        name = layout.name if name is None else name
        return cls(name, layers, revision=revision, max_length=layout.max_length)

    def shard(
        self,
        *,
        tensor_parallel: int = 1,
        tensor_rank: int = 0,
        pipeline_parallel: int = 1,
        pipeline_rank: int = 0,
    ) -> ModelSpec:
        """The part of the model that one rank holds.

        KV heads and recurrent state are split; latent vectors, and heads that are fewer than the
        ranks, are replicated. Other stages' layers become `NoCache`. As in vLLM, layers left over
        from an even split go to the stages just before the last.
        """
        ranks = whole_number("tensor_parallel", tensor_parallel, 1, 2**16)
        rank = whole_number("tensor_rank", tensor_rank, 0, ranks - 1)
        stages = whole_number("pipeline_parallel", pipeline_parallel, 1, len(self.layers))
        stage = whole_number("pipeline_rank", pipeline_rank, 0, stages - 1)
        if ranks == stages == 1:
            return self
        if self.shard_id:
            raise ConfigError(f"this is already shard {self.shard_id!r}; shard the whole model")
        each, spare = divmod(len(self.layers), stages)
        sizes = [each] * (stages - 1 - spare) + [each + 1] * spare + [each]
        held = range(sum(sizes[:stage]), sum(sizes[: stage + 1]))
        layers = [
            _split(layer, ranks) if number in held else NoCache()
            for number, layer in enumerate(self.layers)
        ]
        if all(isinstance(layer, NoCache) for layer in layers):
            raise ConfigError(f"pipeline stage {stage} keeps no cache, so it needs no manager")
        return attrs.evolve(self, layers=layers, shard_id=f"tp{rank}of{ranks}-pp{stage}of{stages}")


@attrs.frozen
class StatePart:
    """One tensor of a request's recurrent state."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BITS[self.dtype] // 8


def hf_state_parts(source: Source, *, dtype: object = None) -> dict[int, tuple[StatePart, ...]]:
    """By layer number, the tensors that fill `state_bytes`: convolution, then recurrent state."""
    layout = read_layout(source)
    kv_dtype = _kv_dtype(layout, dtype)
    return {
        number: _state_parts(shape, layout, kv_dtype)
        for number, shape in enumerate(layout.layers)
        if isinstance(shape, State)
    }


def _kv_dtype(layout: Layout, dtype: object) -> str:
    if dtype is None:
        return layout.model_dtype("give the KV's dtype, such as bfloat16")
    return dtype_name(_SHORT_DTYPE_NAMES.get(str(dtype).lower(), dtype))


def _state_parts(state: State, layout: Layout, kv_dtype: str) -> tuple[StatePart, ...]:
    conv_dtype = kv_dtype
    if DTYPE_BITS[kv_dtype] < 16:
        conv_dtype = layout.model_dtype(f"recurrent state is not {kv_dtype}, so set it there")
    return StatePart(state.conv_shape, conv_dtype), StatePart(state.recurrent_shape, "float32")


def _build(shape: Heads | Latent | State | None, layout: Layout, dtype: str) -> Layer:
    scaled = _FP4_VALUES_PER_SCALE if DTYPE_BITS[dtype] == 4 else None
    match shape:
        case Heads(kv_heads, head_dim, window):
            return Attention(
                kv_heads, head_dim, dtype=dtype, window=window, values_per_scale=scaled
            )
        case Latent(dim):
            return LatentAttention(dim, dtype=dtype, values_per_scale=scaled)
        case State():
            conv, recurrent = _state_parts(shape, layout, dtype)
            group_bytes = conv.nbytes // conv.shape[0] * shape.group_channels
            pieces = (shape.groups, group_bytes)
            return Recurrent(conv.nbytes + recurrent.nbytes, _whole_pieces=pieces)
    return NoCache()


def _share(count: int, what: str, ranks: int) -> int:
    """How many of `count` whole things each rank holds."""
    if count % ranks and ranks % count:
        raise ConfigError(
            f"{count} {what} cannot be spread over tensor_parallel={ranks}; "
            f"use a divisor or a multiple of {count}"
        )
    return max(1, count // ranks)


def _split(layer: Layer, ranks: int) -> Layer:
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
