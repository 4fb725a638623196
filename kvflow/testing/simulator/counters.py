"""No counter goes down."""

from __future__ import annotations

from typing import Any

import attrs

from kvflow.errors import AuditError

_GAUGES = frozenset(
    {
        "waiting",
        "running_bytes",
        "cached_bytes",
        "host_cached_bytes",
        "running",
        "states",
        "capacity_bytes",
        "used_bytes",
        "pages",
        "pages_in_use",
    }
)
"""The figures that are as of now. Every other number is taken for a counter."""


def check_none_fell(before: Any, after: Any, path: str = "stats()") -> None:
    if before is None or before == after:
        return
    if isinstance(before, dict):
        for key, value in before.items():
            check_none_fell(value, after.get(key, 0), f"{path}[{key!r}]")
    elif attrs.has(type(before)):
        for field in attrs.fields(type(before)):
            if (name := field.name) not in _GAUGES:
                check_none_fell(getattr(before, name), getattr(after, name), f"{path}.{name}")
    elif isinstance(before, int | float) and after < before:
        raise AuditError(f"{path} went down from {before} to {after}")
