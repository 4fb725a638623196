"""Lists with an entry for each row of a batch, of which a step rewrites only those that differ."""

from __future__ import annotations

from typing import Any

from kvflow._native.core import new_places

__all__ = ["new_places", "resize"]


def resize(rows: int, *columns: list[Any]) -> None:
    """The entries that this adds are None, and are among `new_places`."""
    for column in columns:
        column[rows:] = [None] * (rows - len(column))
