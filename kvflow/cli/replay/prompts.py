"""Makes up prompts that share exactly what a trace's ids say."""

from __future__ import annotations

import re

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.cli.replay.trace_values import number
from kvflow.textfile import quoted

MAX_REQUEST_TOKENS = 2**26
MAX_TOKENS_PER_ID = 2**16
MAX_LARGE_IDS = 2**24

# A run is the tokens of one id, named by a number below 2**31. An id below this is its own number.
_FIRST_ASSIGNED_RUN = 2**30
# A run's tokens are its number XOR these, so two runs differ at every position.
_RUN_PATTERN = (np.arange(MAX_TOKENS_PER_ID, dtype=np.int64) * 0x9E3779B1 % 2**31).astype(np.int32)


@attrs.frozen
class TraceRequest:
    """One request. `arrival` is in seconds from the first request.

    `fraction_read` is how much of the trace had been read by then, or None for a pipe.
    """

    arrival: float
    input_length: int
    output_length: int
    _runs: NDArray[np.int32] = attrs.field(repr=False, eq=bytes)
    _run_tokens: int
    fraction_read: float | None = attrs.field(default=None, eq=False)

    def prompt(self) -> NDArray[np.int32]:
        """A new array of `input_length` tokens."""
        tokens = self._runs[:, None] ^ _RUN_PATTERN[: self._run_tokens]
        return tokens.reshape(-1)[: self.input_length]

    def runs(self) -> tuple[NDArray[np.int32], int]:
        return self._runs, self._run_tokens


def length_of(value: object, name: str, separator: str, low: int) -> int:
    length = number(value, name, separator, whole=True)
    if length != int(length) or not low <= length <= MAX_REQUEST_TOKENS:
        raise ValueError(
            f"{name} must be a whole number from {low} to {MAX_REQUEST_TOKENS:,}, "
            f"not {quoted(value)}"
        )
    return int(length)


def listed_ids(ids: object) -> list[object]:
    if isinstance(ids, str):
        return list(re.findall(r"[^][\s,;|\"']+", ids))
    if not isinstance(ids, list | None):
        raise ValueError(f"hash_ids must be a list, not {quoted(ids)}")
    return ids or []


class Runs:
    """Numbers the runs of one trace, so that only equal ids share a number."""

    def __init__(self) -> None:
        self._large: dict[object, int] = {}
        self._unused = iter(range(_FIRST_ASSIGNED_RUN, 2**31))

    def of(
        self, ids: list[object], count: int, local: dict[object, int] | None = None
    ) -> NDArray[np.int32]:
        """`count` runs: those of `ids`, then new ones. With `local`, ids are numbered there."""
        runs: list[object] = ids[:count]
        if set(map(type, runs)) != {int}:
            runs = list(map(_plain, runs))
        if local is not None:
            runs = [local.get(name) or local.setdefault(name, self._new()) for name in runs]
        else:
            runs = list(map(self._named, runs))
        if len(runs) < count:
            runs += [self._new()] * (count - len(runs))
        return np.array(runs, np.int32)

    def _named(self, name: object) -> int:
        if type(name) is int and 0 <= name < _FIRST_ASSIGNED_RUN:
            return name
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
            raise ValueError(f"more than {_FIRST_ASSIGNED_RUN:,} different ids; split the trace")
        return run


def _plain(name: object) -> int | str:
    if isinstance(name, str) and re.fullmatch(r"\s*-?\d{1,100}(\.0)?\s*", name):
        return int(name.partition(".")[0])
    if isinstance(name, float) and name.is_integer() and abs(name) < 2**53:
        return int(name)
    if isinstance(name, bool) or not isinstance(name, int | str):
        raise ValueError(f"hash_ids must be whole numbers or text, not {quoted(name)}")
    if isinstance(name, str) and re.fullmatch(r"-?\d+\.\d+([eE]\+?\d+)?", name):
        raise ValueError(f"hash id {quoted(name)} was rounded; save the ids with every digit")
    return name
