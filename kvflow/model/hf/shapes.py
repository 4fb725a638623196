"""What a config says that a layer keeps, before a dtype is chosen."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import attrs

from kvflow.model.dtypes import DTYPE_BITS
from kvflow.model.layers import (
    Attention,
    Buffer,
    CrossAttention,
    LatentAttention,
    NoCache,
    Recurrent,
    SharedKV,
)

_FP4_VALUES_PER_SCALE = 16  # As in NVFP4.
Extents = tuple[int, ...]


@attrs.frozen
class Dtypes:
    """The KV's dtype, and that of the states which are kept as the model computes them."""

    kv: str
    state: Callable[[], str]

    @property
    def vectors(self) -> dict[str, Any]:
        scaled = _FP4_VALUES_PER_SCALE if DTYPE_BITS[self.kv] == 4 else None
        return {"dtype": self.kv, "values_per_scale": scaled}


@attrs.frozen
class StatePart:
    """One tensor of a request's recurrent state."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BITS[self.dtype] // 8


class Shape:
    """By itself, that of a layer which keeps nothing."""

    __slots__ = ()

    def build(self, dtypes: Dtypes) -> Any:
        return NoCache()

    def state_parts(self, dtypes: Dtypes) -> tuple[StatePart, ...]:
        return ()

    @property
    def signature(self) -> object:
        """What a model's default name records of it. Stored pages depend on this."""
        return None


NOTHING = Shape()


@attrs.frozen(kw_only=True)
class _PerToken(Shape):
    window: int | None = None
    chunked: bool = False
    buffers: tuple[tuple[str, Shape], ...] = ()

    def state_parts(self, dtypes: Dtypes) -> tuple[StatePart, ...]:
        return tuple(part for _, one in self.buffers for part in one.state_parts(dtypes))

    def _options(self, dtypes: Dtypes) -> dict[str, Any]:
        buffers = {name: one.build(dtypes) for name, one in self.buffers}
        return dtypes.vectors | {"window": self.window, "chunked": self.chunked, "buffers": buffers}


@attrs.frozen
class Heads(_PerToken):
    kv_heads: int
    head_dim: int
    value_dim: int | None = None

    def build(self, dtypes: Dtypes) -> Attention:
        options = self._options(dtypes)
        return Attention(self.kv_heads, self.head_dim, value_dim=self.value_dim, **options)

    @property
    def signature(self) -> object:
        return self.kv_heads, self.head_dim, self.window


@attrs.frozen
class Latent(_PerToken):
    dim: int

    def build(self, dtypes: Dtypes) -> LatentAttention:
        return LatentAttention(self.dim, **self._options(dtypes))

    @property
    def signature(self) -> object:
        return (self.dim,)


@attrs.frozen
class Cross(Shape):
    kv_heads: int
    head_dim: int

    def build(self, dtypes: Dtypes) -> CrossAttention:
        return CrossAttention(self.kv_heads, self.head_dim, **dtypes.vectors)


@attrs.frozen
class Shared(Shape):
    layer: int

    def build(self, dtypes: Dtypes) -> SharedKV:
        return SharedKV(self.layer)


@attrs.frozen
class History(Shape):
    """A vector for every so many tokens of the whole sequence."""

    width: int
    tokens_per_entry: int = 1
    dtype: str | None = None

    def build(self, dtypes: Dtypes) -> Buffer:
        options: dict[str, Any] = {"dtype": self.dtype} if self.dtype else dtypes.vectors
        each = self.tokens_per_entry
        return Buffer(self.width, tokens_per_entry=each, whole_history=True, **options)


@attrs.frozen
class State(Shape):
    """Tensors in the model's dtype, such as a convolution's, and then tensors in float32.

    Of the first one's channels, `group_channels` belong to each of `groups` groups of heads.
    """

    computed: tuple[Extents, ...]
    exact: tuple[Extents, ...] = ()
    groups: int = 1
    group_channels: int = 0
    replicated: bool = False
    """Whether each tensor-parallel rank needs all of it."""

    def state_parts(self, dtypes: Dtypes) -> tuple[StatePart, ...]:
        computed = (StatePart(shape, dtypes.state()) for shape in self.computed)
        return (*computed, *(StatePart(shape, "float32") for shape in self.exact))

    def build(self, dtypes: Dtypes) -> Recurrent:
        parts = self.state_parts(dtypes)
        total, channel = sum(part.nbytes for part in parts), parts[0].nbytes // parts[0].shape[0]
        pieces = (1, total) if self.replicated else (self.groups, channel * self.group_channels)
        return Recurrent(total, _whole_pieces=pieces)

    @property
    def signature(self) -> object:
        return (*self.computed, *self.exact, self.groups, self.group_channels)
