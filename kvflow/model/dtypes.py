"""The types that pages may hold."""

from __future__ import annotations

from kvflow.errors import ConfigError

DTYPE_BITS = {
    "float32": 32,
    "float16": 16,
    "bfloat16": 16,
    "float8_e4m3fn": 8,
    "float8_e5m2": 8,
    "float8_e8m0fnu": 8,
    "int8": 8,
    "uint8": 8,
    "float4_e2m1fn": 4,
}


def dtype_name(dtype: object) -> str:
    """The canonical name of a dtype given as text, or as a torch or NumPy dtype."""
    name = str(getattr(dtype, "__name__", dtype)).lower().removeprefix("torch.")
    if name not in DTYPE_BITS:
        raise ConfigError(f"unknown dtype {dtype!r}; use one of {', '.join(DTYPE_BITS)}")
    return name
