"""What a model keeps per token and per request, layer by layer."""

from kvflow.model.counts import MAX_LAYERS, MAX_TOKENS, as_int, count_field, whole_number
from kvflow.model.dtypes import DTYPE_BITS, dtype_name
from kvflow.model.hf.layout import hf_state_parts
from kvflow.model.hf.shapes import StatePart
from kvflow.model.layers import (
    Attention,
    Buffer,
    CrossAttention,
    LatentAttention,
    Layer,
    NoCache,
    Recurrent,
    SharedKV,
)
from kvflow.model.spec import ModelSpec

__all__ = [
    "DTYPE_BITS",
    "MAX_LAYERS",
    "MAX_TOKENS",
    "Attention",
    "Buffer",
    "CrossAttention",
    "LatentAttention",
    "Layer",
    "ModelSpec",
    "NoCache",
    "Recurrent",
    "SharedKV",
    "StatePart",
    "as_int",
    "count_field",
    "dtype_name",
    "hf_state_parts",
    "whole_number",
]
