"""Many caches stepped together, in one native call."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from kvflow._native import core
from kvflow.cache import Cache, Tokens
from kvflow.devices.device import Stream
from kvflow.errors import InvalidArgumentError
from kvflow.runtime.arguments import checked_choice, checked_count
from kvflow.runtime.columns import new_places, resize
from kvflow.runtime.gate import Gate
from kvflow.runtime.request import Request
from kvflow.runtime.room import DONE, Room
from kvflow.runtime.steps import Steps, check_running
from kvflow.sizes import format_size
from kvflow.tables import FORMS, IndptrTables, MakeMirror, PaddedTables, TableSet

Counts = int | Tokens
"""One count for all rows, or one for each."""

MAX_TABLE_BYTES = 1 << 31
_MIXED: Any = object()


class PendingTokens:
    """A step whose positions have advanced, and whose token ids are still to come."""

    def __init__(
        self, steps: Steps, rows: core.Rows, starts: NDArray[np.int32], counts: Counts
    ) -> None:
        self._steps, self._rows, self._starts, self._counts = steps, rows, starts, counts

    def supply(self, tokens: Tokens) -> None:
        """Give the step's ids, row after row as the batch then was. Rows that ended are skipped."""
        self._steps.supply(self._rows, self._starts, self._counts, tokens)


class Batch:
    """`manager.batch` makes these. Every call is all or nothing across the rows.

    The rows belong to their own callers, so cancelling a batch's call ends none of them.
    """

    def __init__(
        self,
        room: Room,
        mirror: MakeMirror,
        steps: Steps,
        gate: Gate,
        caches: Iterable[Cache],
        stream: Stream,
        max_rows: int | None,
        max_tokens: int | None,
        max_length: int | None,
    ) -> None:
        self._room, self._steps, self._gate = room, steps, gate
        self._stream = steps.checked_stream(stream)
        self._limit = self._fixed_limit(max_rows, max_tokens, max_length)
        self._tables = TableSet(room, mirror, self._limit)
        self._caches: list[Cache] = []
        self._requests: list[Request] = []
        self._sequences: list[core.Sequence] = []
        self._shown: tuple[Cache, ...] | None = None
        self._settled_at = -1
        self.set_rows(caches)

    def _fixed_limit(
        self, rows: int | None, tokens: int | None, length: int | None
    ) -> list[int] | None:
        if rows is None:
            if tokens is not None or length is not None:
                raise InvalidArgumentError(
                    "max_tokens and max_length fix a size; give max_rows too"
                )
            return None
        capacity = self._room.capacity
        rows = checked_count("max_rows", rows, 1)
        tokens = capacity.chunk + rows * capacity.decode_step if tokens is None else tokens
        length = capacity.max_sequence_length if length is None else length
        end = checked_count("max_length", length, 1) + capacity.overrun
        limit = [
            rows,
            checked_count("max_tokens", tokens, 1),
            -(-end // self._room.config.tokens_per_block),
        ]
        if (size := 4 * rows * limit[2] + 16 * limit[1]) > MAX_TABLE_BYTES:
            raise InvalidArgumentError(
                f"tables of this size take {format_size(size)}, over the limit of "
                f"{format_size(MAX_TABLE_BYTES)}; lower max_rows, max_tokens, or the max_length "
                "of the batch or of the model"
            )
        return limit

    def __len__(self) -> int:
        return len(self._caches)

    @property
    def caches(self) -> tuple[Cache, ...]:
        """The rows, in order."""
        if self._shown is None:
            self._shown = tuple(self._caches)
        return self._shown

    def set_rows(self, caches: Iterable[Cache]) -> None:
        """Replace the rows, between steps. A row that keeps its place keeps its tables."""
        # Copies, since a refusal changes nothing, and a step in progress may have the old ones.
        requests, sequences = self._requests.copy(), self._sequences.copy()
        settled = bool(requests) and self._settled_at == self._steps.stream_changes
        try:
            listed = list(caches)
            resize(len(listed), requests, sequences)
            for place in new_places(self._caches, listed):
                request = requests[place] = listed[place]._request
                if request.room is not self._room:
                    raise InvalidArgumentError("a cache belongs to another manager; batch it there")
                sequences[place] = request.sequence
                settled = settled and request.stream is self._agreed
        except (TypeError, AttributeError):
            raise InvalidArgumentError("a batch takes a list of caches from `acquire`") from None
        if len(set(sequences)) < len(sequences):
            raise InvalidArgumentError("a cache is in the batch twice; give each once")
        if self._limit and len(requests) > self._limit[0]:
            raise InvalidArgumentError(f"this batch holds {self._limit[0]} rows; raise max_rows")
        self._caches, self._requests, self._sequences = listed, requests, sequences
        self._rows, self._shown = core.Rows(sequences), None
        if not (settled and requests):
            self._agree_on_stream()

    def add(self, cache: Cache) -> None:
        """Make `cache` the last row."""
        self.set_rows((*self._caches, cache))

    def remove(self, cache: Cache) -> None:
        """Take a row out. The others keep their order."""
        if cache not in self._caches:
            raise InvalidArgumentError(f"{cache!r} is not in this batch; see batch.caches")
        self.set_rows(one for one in self._caches if one is not cache)

    def _agree_on_stream(self) -> None:
        """A row that ends must wait for the stream that last ran it: the batch's, or its own."""
        requests, stream = self._requests, self._stream
        if stream is None:
            stream = requests[0].stream if requests else self._room.config.stream
        others = [one for one in requests if one.stream is not stream and one.stream != stream]
        if self._stream is not None:
            for request in others:
                self._steps.use_stream(request, stream)
        self._agreed = _MIXED if others and self._stream is None else stream
        self._agreed_at = self._steps.stream_changes
        self._settled_at = -1 if self._agreed is _MIXED else self._agreed_at

    def _stream_for(self, stream: Stream) -> Stream:
        """The stream of a call that was given `stream`. If that succeeds, it is to `_keep` it."""
        if stream is not None:
            return stream if stream is self._stream else self._steps.checked_stream(stream)
        if self._stream is not None:
            return self._stream
        if self._agreed_at != self._steps.stream_changes:
            self._agree_on_stream()
        if self._agreed is _MIXED:
            raise InvalidArgumentError(
                "the rows were given different streams; give the batch the stream that runs them"
            )
        return self._agreed

    def _keep(self, stream: Stream) -> None:
        if stream is not None and stream is not self._stream:
            self._stream = stream
            self._agree_on_stream()
        elif self._agreed_at != self._steps.stream_changes:
            self._agree_on_stream()

    async def reserve(self, tokens: Counts, *, stream: Stream = None) -> None:
        """Have pages for this many tokens past each row's committed ones."""
        steps = self._steps
        if unsettled := stream is not None or self._settled_at != steps.stream_changes:
            self._stream_for(stream)
        if steps.reserve(self._requests, self._rows, tokens) is not DONE:
            await steps.reserve_slowly(partial(steps.reserve, self._requests, self._rows, tokens))
            self._keep(stream)
        elif unsettled:
            self._keep(stream)

    async def commit(
        self, tokens: Tokens, counts: Counts = 1, *, publish: bool = True, stream: Stream = None
    ) -> None:
        """Commit `counts` tokens to each row, given row after row. Rows that ended are skipped."""
        requests, rows = self._requests, self._rows
        if rows.first_not_running() >= 0:
            each, alive = self._each(counts), self._alive()
            tokens = core.read_tokens(tokens)
            if len(tokens) != each.sum():
                raise InvalidArgumentError(
                    f"got {len(tokens)} tokens where the rows take {each.sum()}; check counts"
                )
            tokens, counts = tokens[np.repeat(alive, each)], each[alive]
            requests, rows = self._survivors("commit to")
        steps = self._steps
        settled = stream is None and self._settled_at == steps.stream_changes
        used = self._agreed if settled else self._stream_for(stream)
        done = steps.commit(rows, tokens, 1 if counts is None else counts, used, bool(publish))
        if not settled:
            self._keep(stream)
        steps.after_commit(requests, done, publish)

    async def advance(
        self, counts: Counts | None = None, *, stream: Stream = None
    ) -> PendingTokens:
        """Commit a step whose token ids are still to come: by default, all that it reserved."""
        requests, rows = self._requests, self._rows
        each = rows.steps() if counts is None else self._each(counts)
        pending = PendingTokens(self._steps, rows, rows.committed(), each)
        if rows.first_not_running() >= 0:
            each = each[self._alive()]
            requests, rows = self._survivors("advance")
        done = self._steps.advance(rows, each, self._stream_for(stream))
        self._keep(stream)
        self._steps.after_commit(requests, done, True)
        return pending

    def _each(self, counts: Any) -> NDArray[np.int32]:
        return core.read_counts(counts, len(self))

    def _alive(self) -> NDArray[np.bool_]:
        return np.array([not request.ended for request in self._requests], dtype=np.bool_)

    def _survivors(self, call: str) -> tuple[list[Request], core.Rows]:
        self._gate.check_open()
        requests = [request for request in self._requests if not request.ended]
        rows = core.Rows([request.sequence for request in requests])
        check_running(requests, rows, call)
        return requests, rows

    @overload
    def tables(
        self,
        layer: int,
        form: Literal["padded"] = ...,
        *,
        draft: bool = ...,
        buffer: str | None = ...,
        on_device: bool = ...,
        stream: Stream = ...,
    ) -> PaddedTables: ...

    @overload
    def tables(
        self,
        layer: int,
        form: Literal["indptr"],
        *,
        draft: bool = ...,
        buffer: str | None = ...,
        on_device: bool = ...,
        stream: Stream = ...,
    ) -> IndptrTables: ...

    def tables(
        self,
        layer: int,
        form: str = "padded",
        *,
        draft: bool = False,
        buffer: str | None = None,
        on_device: bool = False,
        stream: Stream = None,
    ) -> PaddedTables | IndptrTables:
        """The reserved step's tables for `layer` or its `buffer`, and for all else in its group.

        The next call for that group and form rewrites them in place. On the device they have the
        batch's full size, padded with the null page; with `max_rows`, their addresses never change.
        """
        packed = checked_choice("form", form, FORMS) == "indptr"
        rows, group = self._running_rows(), self._room.layout.placement(layer, draft, buffer).group
        if not on_device:
            return self._tables.on_host(rows, group, packed)
        if stream is not None and stream is not self._stream:
            self._gate.check_thread()
        tables = self._tables.on_device(rows, group, packed, self._stream_for(stream))
        self._keep(stream)
        return tables

    def _running_rows(self) -> core.Rows:
        self._gate.check_open()
        check_running(self._requests, self._rows, "get the tables of")
        return self._rows
