"""Sizes as people write them."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import Any

from kvflow.errors import ConfigError
from kvflow.model import as_int

MAX_BYTES = 2**52
_SIZE = re.compile(
    r"(?P<number>\d{1,3}(?:,\d{3}){1,6}|\d[\d_]{0,24}(?:\.\d{1,20})?)\s*"
    r"(?P<prefix>[kmgtp]i?)??\s*(?P<unit>b|bytes?|tokens?)?",
    re.IGNORECASE | re.ASCII,
)
_EXAMPLES = 'a number of bytes, or text such as "8GiB", "500MB" or "1M tokens"'


def parse_size(name: str, size: Any, bytes_per_token: int) -> int:
    """The bytes that the setting `name` stands for."""
    if isinstance(size, str):
        count = _parse_text(name, size, bytes_per_token)
    elif (whole := as_int(size)) is not None:
        count = whole
    elif isinstance(size, float) and size.is_integer():
        count = int(size)
    else:
        raise ConfigError(f"{name} must be {_EXAMPLES}, not {size!r}")
    if not 0 <= count <= MAX_BYTES:
        raise ConfigError(f"{name} must be from 0 to {format_size(MAX_BYTES)}, not {size!r}")
    return count


def _parse_text(name: str, text: str, bytes_per_token: int) -> int:
    found = _SIZE.fullmatch(" ".join(text.split()))
    if not found:
        raise ConfigError(f"{name} must be {_EXAMPLES}, not {text[:80]!r}")
    prefix, unit = (found["prefix"] or "").lower(), (found["unit"] or "").lower()
    if len(prefix) == 1 and not unit:
        number, letter = found["number"], prefix.upper()
        raise ConfigError(
            f'{name}={text!r} is ambiguous; write "{number}{letter}iB", "{number}{letter}B" '
            f'or "{number}{letter} tokens"'
        )
    scale = (1024 if len(prefix) == 2 else 1000) ** ("kmgtp".index(prefix[0]) + 1) if prefix else 1
    count = int(Decimal(re.sub("[,_]", "", found["number"])) * scale)
    if not unit.startswith("token"):
        return count
    if not bytes_per_token:
        raise ConfigError(f"{name} is in tokens, but the model has no attention; give it in bytes")
    return count * bytes_per_token


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} PiB"
