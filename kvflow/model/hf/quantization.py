"""The KV dtype that a quantized checkpoint states."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from kvflow.model.hf.fields import Fields, load
from kvflow.textfile import quoted

_NAMED = {
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e4m3fn": "float8_e4m3fn",
    "static": "float8_e4m3fn",  # AutoFP8's scheme: it says only that the scales are stored.
    "fp8_e5m2": "float8_e5m2",
    "int8": "int8",
    "nvfp4": "float4_e2m1fn",
}
_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_dtype", "kv_cache_quant_config")


def stated_kv_dtype(top: Fields) -> tuple[str, str] | None:
    """The dtype, and the file and field that state it."""
    for section in _sections(top):
        for key in _KEYS:
            stated = section.get(key)
            if not stated or stated in ("none", "auto"):
                continue
            if isinstance(stated, dict):
                stated = _spelled(section.section(key))
            if not isinstance(stated, str) or stated not in _NAMED:
                cause = f"{key} states {quoted(stated)}, which is not known; give the KV's dtype"
                raise section.error(key, cause)
            return _NAMED[stated], f"{key} in {Path(section.origin).name}"
    return None


def _spelled(scheme: Fields) -> str:
    """A scheme gives a type and its bits, or as in Quark the output of each projection."""
    if kind := scheme.word("type"):
        return f"{'fp' if kind == 'float' else kind}{scheme.get('num_bits')}"
    outputs = (scheme.section(name).section("output_tensors") for name in scheme.values)
    return " and ".join(sorted({output.word("dtype") for output in outputs}))


def _sections(top: Fields) -> Iterator[Fields]:
    for part in (top, top.section("text_config")):
        for name in ("quantization_config", "compression_config"):
            yield (section := part.section(name))
            yield section.section("quantization")
        yield part
    if top.path and (beside := top.path.with_name("hf_quant_config.json")).is_file():
        yield (section := load(beside))
        yield section.section("quantization")
