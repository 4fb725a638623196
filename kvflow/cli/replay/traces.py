"""Reads Mooncake and Azure traces as requests, and makes up prompts with the same sharing."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.cli.replay.trace_rows import Row, read_rows
from kvflow.cli.replay.trace_values import Calendar, is_number, number
from kvflow.errors import ConfigError
from kvflow.textfile import open_text, quoted

TOKENS_PER_ID = 512
MAX_REQUEST_TOKENS = 2**26
MAX_LARGE_IDS = 2**24

# A run is 512 tokens, named by a number below 2**31. An id below this is its own run's number.
_FIRST_ASSIGNED_RUN = 2**30
# A run's tokens are its number XOR these, so two runs differ at every position.
_RUN_PATTERN = (np.arange(TOKENS_PER_ID, dtype=np.int64) * 0x9E3779B1 % 2**31).astype(np.int32)


@attrs.frozen
class TraceRequest:
    """One request. `arrival` is in seconds from the first request.

    `fraction_read` is how much of the file had been read by then, or None for a pipe.
    """

    arrival: float
    input_length: int
    output_length: int
    _runs: tuple[int, ...] = attrs.field(repr=False)
    fraction_read: float | None = attrs.field(default=None, eq=False)

    def prompt(self) -> NDArray[np.int32]:
        """A new array of `input_length` tokens."""
        runs = np.array(self._runs, dtype=np.int32)
        return (runs[:, None] ^ _RUN_PATTERN).reshape(-1)[: self.input_length]


class _Runs:
    """Numbers the runs of one trace, so that only equal ids share a number."""

    def __init__(self) -> None:
        self._large: dict[int | str, int] = {}
        self._unused = iter(range(_FIRST_ASSIGNED_RUN, 2**31))

    def of(self, ids: object, length: int) -> tuple[int, ...]:
        if isinstance(ids, str):
            ids = re.findall(r"[^][\s,;|\"']+", ids)
        if not isinstance(ids, list | None):
            raise ValueError(f"hash_ids must be a list, not {quoted(ids)}")
        needed = -(-length // TOKENS_PER_ID)
        if ids and not length // TOKENS_PER_ID <= len(ids) <= needed:
            raise ValueError(
                f"{length:,} tokens need {needed:,} hash_ids of {TOKENS_PER_ID} tokens each, "
                f"not {len(ids):,}"
            )
        runs = tuple(map(self._named, ids or ()))
        return runs if len(runs) == needed else runs + (self._new(),) * (needed - len(runs))

    def _named(self, name: object) -> int:
        if isinstance(name, str) and re.fullmatch(r"\s*-?\d{1,100}(\.0)?\s*", name):
            name = int(name.partition(".")[0])
        elif isinstance(name, float) and name.is_integer() and abs(name) < 2**53:
            name = int(name)
        if type(name) is int and 0 <= name < _FIRST_ASSIGNED_RUN:
            return name
        if isinstance(name, bool) or not isinstance(name, int | str):
            raise ValueError(f"hash_ids must be whole numbers or text, not {quoted(name)}")
        if isinstance(name, str) and re.fullmatch(r"-?\d+\.\d+([eE]\+?\d+)?", name):
            raise ValueError(f"hash id {quoted(name)} was rounded; save the ids with every digit")
        if name not in self._large:
            if len(self._large) == MAX_LARGE_IDS:
                raise ValueError(
                    f"more than {MAX_LARGE_IDS:,} hash_ids are text or large; number them from 0"
                )
            self._large[name] = self._new()
        return self._large[name]

    def _new(self) -> int:
        run = next(self._unused, None)
        if run is None:
            raise ValueError(f"more than {_FIRST_ASSIGNED_RUN:,} requests; split the trace")
        return run


class _Arrivals:
    """Turns one trace's timestamps into seconds since its first."""

    def __init__(self) -> None:
        self._calendar = Calendar()
        self._numeric: bool | None = None
        self._first_ms: float | None = None
        self._latest = 0.0

    def of(self, row: Row) -> float:
        stamp = row.fields["timestamp"]
        numeric = is_number(stamp)
        if self._numeric not in (None, numeric):
            kind = "a number" if self._numeric else "a date"
            raise ValueError(f"timestamp {quoted(stamp)} is not {kind}, as the earlier ones are")
        self._numeric = numeric
        if not numeric:
            arrival = self._calendar.seconds(stamp)
        elif row.azure_names:
            raise ValueError(
                f"the unit of timestamp {quoted(stamp)} is ambiguous; write dates, or give "
                "milliseconds and name the other columns input_length and output_length"
            )
        else:
            ms = number(stamp, "timestamp", row.separator, whole=False)
            self._first_ms = ms if self._first_ms is None else self._first_ms
            arrival = (ms - self._first_ms) / 1000
        if arrival < self._latest:
            raise ValueError(f"timestamp {quoted(stamp)} goes back in time; sort the trace by time")
        self._latest = arrival
        return arrival


def _length(row: Row, name: str, low: int) -> int:
    value = number(row.fields[name], name, row.separator, whole=True)
    if value != int(value) or not low <= value <= MAX_REQUEST_TOKENS:
        raise ValueError(
            f"{name} must be a whole number from {low} to {MAX_REQUEST_TOKENS:,}, "
            f"not {quoted(row.fields[name])}"
        )
    return int(value)


def read_trace(path: str | os.PathLike[str]) -> Iterator[TraceRequest]:
    """Stream a trace's requests. The first bad row raises ConfigError with its line.

    Equal `hash_ids` give equal runs of 512 tokens. Requests without ids share no prefix.
    """
    runs, arrivals, request = _Runs(), _Arrivals(), None
    with open_text(path) as file:
        for row in read_rows(file):
            try:
                length = _length(row, "input_length", 1)
                request = TraceRequest(
                    arrivals.of(row),
                    length,
                    _length(row, "output_length", 0),
                    runs.of(row.fields.get("hash_ids"), length),
                    file.fraction_read(),
                )
            except ValueError as error:
                raise file.error(row.line, error) from None
            yield request
    if request is None:
        raise ConfigError(f"{os.fspath(path)} holds no requests")
