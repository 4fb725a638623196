"""The KV dtype that a quantized checkpoint states."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from kvflow.model.hf.fields import Fields, load
from kvflow.textfile import quoted

_NAMED = {
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
    "int8": "int8",
    "nvfp4": "float4_e2m1fn",
}
_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_dtype")


def stated_kv_dtype(top: Fields) -> tuple[str, str] | None:
    """The dtype, and the file and field that state it."""
    for section in _sections(top):
        for key in _KEYS:
            stated = section.get(key)
            if stated in (None, "", "none", "auto"):
                continue
            if isinstance(stated, dict):
                kind = "fp" if stated.get("type") == "float" else stated.get("type")
                stated = f"{kind}{stated.get('num_bits')}"
            if not isinstance(stated, str) or stated not in _NAMED:
                cause = f"{key} states {quoted(stated)}, which is not known; give the KV's dtype"
                raise section.error(key, cause)
            return _NAMED[stated], f"{key} in {Path(section.origin).name}"
    return None


def _sections(top: Fields) -> Iterator[Fields]:
    for part in (top, top.section("text_config")):
        for name in ("quantization_config", "compression_config"):
            yield (section := part.section(name))
            yield section.section("quantization")
        yield part
    if top.path and (beside := top.path.with_name("hf_quant_config.json")).is_file():
        yield (section := load(beside))
        yield section.section("quantization")
