"""Reads a trace, in any of its forms, as requests."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs

from kvflow.cli.replay.conversations import interleave, read_conversation
from kvflow.cli.replay.prompts import Runs, TraceRequest, length_of, listed_ids
from kvflow.cli.replay.trace_rows import BURSTGPT, CONVERSATION, Row, read_rows
from kvflow.cli.replay.trace_values import Calendar, is_number, number
from kvflow.errors import ConfigError
from kvflow.textfile import TextFile, open_text, quoted

USERS = 32

_CONVERSATION_SUFFIXES = {".json", ".jsonl"}


class _Arrivals:
    """Turns one trace's timestamps into seconds since its first."""

    def __init__(self) -> None:
        self._calendar = Calendar()
        self._numeric: bool | None = None
        self._first: float | None = None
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
        elif row.form.ticks_per_second is None:
            raise ValueError(
                f"the unit of timestamp {quoted(stamp)} is ambiguous; write dates, or give "
                "milliseconds and name the other columns input_length and output_length"
            )
        else:
            ticks = number(stamp, "timestamp", row.separator, whole=False)
            self._first = ticks if self._first is None else self._first
            arrival = (ticks - self._first) / row.form.ticks_per_second
        if arrival < self._latest:
            raise ValueError(f"timestamp {quoted(stamp)} goes back in time; sort the trace by time")
        self._latest = arrival
        return arrival


def _requests(file: TextFile, first: Row, rows: Iterable[Row]) -> Iterator[TraceRequest]:
    runs, arrivals, form = Runs(), _Arrivals(), first.form
    size, least = form.tokens_per_id, 0 if form is BURSTGPT else 1  # It logs a failure as 0 tokens.
    for row in itertools.chain([first], rows):
        try:
            if row.form is not form:
                raise ValueError(f"this is in {row.form.name} form, unlike the first request")
            length = length_of(row.fields["input_length"], "input_length", row.separator, least)
            arrival = arrivals.of(row)
            output = length_of(row.fields["output_length"], "output_length", row.separator, 0)
            ids, needed = listed_ids(row.fields.get("hash_ids")), -(-length // size)
            if ids and not length // size <= len(ids) <= needed:
                raise ValueError(
                    f"{length:,} tokens need {needed:,} hash_ids of {size} tokens each, "
                    f"not {len(ids):,}"
                )
            numbers = runs.of(ids, needed)
        except ValueError as error:
            raise file.error(row.line, error) from None
        if length:
            yield TraceRequest(arrival, length, output, numbers, size, file.fraction_read())


def _conversations(file: TextFile, rows: Iterable[Row], runs: Runs) -> Iterator[list[TraceRequest]]:
    for row in rows:
        try:
            if row.form is not CONVERSATION:
                raise ValueError(f"this is in {row.form.name} form, among agent conversations")
            yield read_conversation(row.fields["pairs"], runs)
        except ValueError as error:
            raise file.error(row.line, error) from None


def _read_folder(folder: Path) -> Iterator[list[TraceRequest]]:
    try:
        paths = sorted(
            path
            for path in folder.iterdir()
            if _CONVERSATION_SUFFIXES.intersection(map(str.lower, path.suffixes))
            and not path.name.startswith(".")
        )
    except OSError as error:
        raise ConfigError(f"cannot read {folder}: {error.strerror}") from error
    if not paths:
        raise ConfigError(f"{folder} has no .json file; give a folder of agent conversations")
    runs = Runs()
    for done, path in enumerate(paths):
        with open_text(path) as file:
            for requests in _conversations(file, read_rows(file), runs):
                yield [attrs.evolve(one, fraction_read=done / len(paths)) for one in requests]


def _read(path: Path, users: int | None) -> Iterator[TraceRequest]:
    if os.path.isdir(path):  # noqa: PTH112
        yield from interleave(_read_folder(path), users or USERS)
        return
    with open_text(path) as file:
        rows = read_rows(file)
        if (first := next(rows, None)) is None:
            return
        if first.form is CONVERSATION:
            conversations = _conversations(file, itertools.chain([first], rows), Runs())
            yield from interleave(conversations, users or USERS)
        elif users is None:
            yield from _requests(file, first, rows)
        else:
            raise ConfigError(f"--users is for agent conversations; {path} has its own arrivals")


def read_trace(path: str | os.PathLike[str], users: int | None = None) -> Iterator[TraceRequest]:
    """Stream the requests of a file, or of a folder of conversations that `users` take in turn.

    Equal `hash_ids` give equal runs of tokens, and requests without ids share no prefix. The first
    bad row raises ConfigError with its line.
    """
    if not os.fspath(path):
        raise ConfigError("the trace's name is empty; give a file or a folder")
    request = None
    for request in _read(Path(path), users):
        yield request
    if request is None:
        raise ConfigError(f"{os.fspath(path)} holds no requests")
