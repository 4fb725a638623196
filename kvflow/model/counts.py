"""Checks of the whole numbers and flags that users give."""

from __future__ import annotations

import operator
from typing import Any

import attrs

from kvflow.errors import ConfigError

MAX_LAYERS = 4096
MAX_TOKENS = 2**30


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


def flag_field(**options: Any) -> Any:
    """An attrs field that holds a bool. Text such as "no" is not taken for True."""

    def convert(value: Any, field: attrs.Attribute[Any]) -> bool:
        if value is not True and value is not False and as_int(value) not in (0, 1):
            raise ConfigError(f"{field.name} must be True or False, not {value!r}")
        return bool(value)

    converter = attrs.Converter(convert, takes_field=True)
    return attrs.field(converter=converter, **options)
