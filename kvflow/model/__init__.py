"""What a model keeps per token and per request, layer by layer."""

from kvflow.model.counts import MAX_LAYERS, MAX_TOKENS, as_int, count_field, whole_number
from kvflow.model.dtypes import DTYPE_BITS, dtype_name
from kvflow.model.hf.build import StatePart, hf_state_parts
from kvflow.model.layers import Attention, LatentAttention, Layer, NoCache, Recurrent
from kvflow.model.spec import ModelSpec

__all__ = [
    "DTYPE_BITS",
    "MAX_LAYERS",
    "MAX_TOKENS",
    "Attention",
    "LatentAttention",
    "Layer",
    "ModelSpec",
    "NoCache",
    "Recurrent",
    "StatePart",
    "as_int",
    "count_field",
    "dtype_name",
    "hf_state_parts",
    "whole_number",
]
