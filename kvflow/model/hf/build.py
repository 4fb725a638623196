"""Turns a config's cache shapes into layers of a given dtype."""

from __future__ import annotations

import math

import attrs

from kvflow.model.dtypes import DTYPE_BITS, dtype_name
from kvflow.model.hf.fields import Source
from kvflow.model.hf.layout import Heads, Latent, Layout, read_layout
from kvflow.model.hf.states import State
from kvflow.model.layers import Attention, LatentAttention, Layer, NoCache, Recurrent

_SHORT_DTYPE_NAMES = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "fp4": "float4_e2m1fn",
}
_FP4_VALUES_PER_SCALE = 16  # As in NVFP4.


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
    kv_dtype = read_kv_dtype(layout, dtype)
    return {
        number: _state_parts(shape, layout, kv_dtype)
        for number, shape in enumerate(layout.layers)
        if isinstance(shape, State)
    }


def read_kv_dtype(layout: Layout, dtype: object) -> str:
    if dtype is None:
        return layout.model_dtype("give the KV's dtype, such as bfloat16")
    return dtype_name(_SHORT_DTYPE_NAMES.get(str(dtype).lower(), dtype))


def _state_parts(state: State, layout: Layout, kv_dtype: str) -> tuple[StatePart, ...]:
    conv_dtype = kv_dtype
    if DTYPE_BITS[kv_dtype] < 16:
        conv_dtype = layout.model_dtype(f"recurrent state is not {kv_dtype}, so set it there")
    return StatePart(state.conv_shape, conv_dtype), StatePart(state.recurrent_shape, "float32")


def build_layer(shape: Heads | Latent | State | None, layout: Layout, dtype: str) -> Layer:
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
