"""Pages as keys and values, which docs/formats.md describes. These calls block."""

from __future__ import annotations

import ctypes
import enum
import itertools
import struct
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kvflow._native.disk import checksum
from kvflow.stores.store import GENERATIONS, Keys, Pages

Command = tuple[Any, ...]

TAGS = 4096

_HEAD = struct.Struct("<IQ")  # checksum, page size
# Bounded values keep the server responsive. Each is just under a power of two, because the
# server's allocator would round a slightly larger one up by a quarter.
_HEAD_BYTES = (1 << 16) - 64
_PART_BYTES = (1 << 22) - 64
_LARGEST_PAGE = 1 << 34
_PINNED_SECONDS = 3600  # A hand-off's pages are of no use to anyone else if they are never claimed.

_RAISE_GENERATION = """
local held = tonumber(redis.call('GET', KEYS[1]) or '') or 0
if held >= tonumber(ARGV[1]) and held < 2^53 then return redis.call('GET', KEYS[1]) end
redis.call('SET', KEYS[1], ARGV[1])
return ARGV[1]
"""


class Outcome(enum.IntEnum):
    ABSENT = 0
    DONE = 1
    FAILED = 2


class Value(enum.Enum):
    RECEIVED = enum.auto()
    ABSENT = enum.auto()
    MISSHAPEN = enum.auto()
    REFUSED = enum.auto()


class Pipeline(Protocol):
    """One connection. Every reply must be taken before the next call."""

    def send(self, commands: Iterable[Command]) -> Iterator[Any]:
        """A reply for each command: an exception where the server refused it."""

    def fetch(self, targets: Iterable[tuple[str, memoryview]]) -> Iterator[Value]:
        """Receive each named value into memory of exactly its length."""


def tags_of(keys: Keys) -> NDArray[np.intp]:
    """A key's first three hexadecimal digits choose its place in a cluster."""
    return keys[:, 0].astype(np.intp) << 4 | keys[:, 1] >> 4


def tag_text(tag: int) -> bytes:
    return b"{%03x}" % tag


def _parts(size: int) -> list[tuple[int, int]]:
    """The (offset, length) of what follows the head."""
    return [(at, min(_PART_BYTES, size - at)) for at in range(_HEAD_BYTES, size, _PART_BYTES)]


def _rows(pages: Pages) -> Iterator[tuple[bytes, int, int]]:
    return zip(map(bytes, pages.keys), pages.addresses.tolist(), pages.sizes.tolist(), strict=True)


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


class Keyspace:
    """The pages of one namespace."""

    def __init__(self, namespace: bytes) -> None:
        self._prefix = f"kvflow:1:{namespace[:16].hex()}:"
        self._record = f"kvflow:generation:{namespace[:16].hex()}:".encode()

    def contains(self, pipeline: Pipeline, keys: Keys) -> list[Outcome]:
        replies = pipeline.send(("EXISTS", self._head(bytes(key))) for key in keys)
        return [Outcome.FAILED if isinstance(one, Exception) else Outcome(one) for one in replies]

    def read(self, pipeline: Pipeline, pages: Pages) -> list[Outcome]:
        rows = list(_rows(pages))
        heads = [bytearray(_HEAD.size + min(size, _HEAD_BYTES)) for _, _, size in rows]
        targets = [self._targets(*row, head) for row, head in zip(rows, heads, strict=True)]
        fetched = pipeline.fetch(itertools.chain(*targets))
        outcomes = []
        damaged = []
        for row, head, its_targets in zip(rows, heads, targets, strict=True):
            values = list(itertools.islice(fetched, len(its_targets)))
            if Value.REFUSED in values:
                outcomes.append(Outcome.FAILED)
            elif values[0] is Value.ABSENT:
                outcomes.append(Outcome.ABSENT)
            elif set(values) == {Value.RECEIVED} and _assemble(*row, head):
                outcomes.append(Outcome.DONE)
            else:
                outcomes.append(Outcome.FAILED)
                damaged.append(("UNLINK", *(name for name, _ in its_targets)))
        _drain(pipeline.send(damaged))
        return outcomes

    def write(self, pipeline: Pipeline, pages: Pages, *, pinned: bool) -> list[Outcome]:
        expiry = ("EX", _PINNED_SECONDS) if pinned else ()
        replies = pipeline.send(
            command + expiry for row in _rows(pages) for command in self._setters(*row)
        )
        outcomes = []
        partial = []
        for key, _, size in _rows(pages):
            names = self._names(key, size)
            accepted = [reply == b"OK" for reply in itertools.islice(replies, len(names))]
            outcomes.append(Outcome.DONE if all(accepted) else Outcome.FAILED)
            if any(accepted) and not all(accepted):
                partial.append(names)
        _drain(pipeline.send(("UNLINK", *names) for names in partial))
        return outcomes

    def discard(self, pipeline: Pipeline, keys: Keys) -> list[Outcome]:
        heads = pipeline.send(
            ("GETRANGE", self._head(bytes(key)), 0, _HEAD.size - 1) for key in keys
        )
        commands = []
        for key, head in zip(keys, heads, strict=True):
            commands.append(("UNLINK", *self._names(bytes(key), _size(head))))
        replies = pipeline.send(commands)
        return [Outcome.FAILED if isinstance(one, Exception) else Outcome.DONE for one in replies]

    def claim(self, pipeline: Pipeline, key: Keys) -> list[Outcome]:
        name = self._head(key.tobytes())
        head, removed = pipeline.send([("GETRANGE", name, 0, _HEAD.size - 1), ("UNLINK", name)])
        if isinstance(removed, Exception):
            return [Outcome.FAILED]
        _drain(
            pipeline.send(("UNLINK", part) for part in self._names(key.tobytes(), _size(head))[1:])
        )
        return [Outcome(removed)]

    def agree(self, pipeline: Pipeline, tag: int, generation: int) -> int | None:
        """`tag` is one of the server's own. None if it refuses."""
        name = self._record + tag_text(tag)
        (reply,) = pipeline.send([("GET", name)])
        if isinstance(reply, Exception) and not str(reply).startswith("WRONGTYPE"):
            return None
        if (recorded := _generation(reply)) >= generation:
            return recorded
        if isinstance(reply, Exception):
            _drain(pipeline.send([("UNLINK", name)]))
        (reply,) = pipeline.send([("EVAL", _RAISE_GENERATION, 1, name, generation)])
        if (recorded := _generation(reply)) >= generation:
            return recorded
        # Scripts are not allowed. Swap, and put back at once a higher one that came in between.
        while True:
            (reply,) = pipeline.send([("SET", name, generation, "GET")])
            if isinstance(reply, Exception):
                return None
            if _generation(reply) <= generation:
                return generation
            generation = _generation(reply)

    def clear(self, pipeline: Pipeline) -> bool:
        """False if the server refused any of it."""
        cursor = b"0"
        while True:
            (reply,) = pipeline.send([("SCAN", cursor, "MATCH", f"{self._prefix}*", "COUNT", 512)])
            if isinstance(reply, Exception):
                return False
            cursor, names = reply
            if not _drain(pipeline.send(("UNLINK", name) for name in names)):
                return False
            if cursor == b"0":
                return True

    def _head(self, key: bytes) -> str:
        digits = key.hex()
        return f"{self._prefix}{{{digits[:3]}}}{digits[3:]}"

    def _names(self, key: bytes, size: int) -> list[str]:
        head = self._head(key)
        return [head, *(f"{head}:{number + 1}" for number in range(len(_parts(size))))]

    def _targets(
        self, key: bytes, address: int, size: int, head: bytearray
    ) -> list[tuple[str, memoryview]]:
        memory = _memory(address, size)
        views = [memoryview(head), *(memory[at : at + length] for at, length in _parts(size))]
        return list(zip(self._names(key, size), views, strict=True))

    def _setters(self, key: bytes, address: int, size: int) -> Iterator[Command]:
        memory = _memory(address, size)
        head, *names = self._names(key, size)
        for name, (offset, length) in zip(names, _parts(size), strict=True):
            yield "SET", name, memory[offset : offset + length]
        # The head goes last: whoever finds it finds the whole page.
        yield "SET", head, _HEAD.pack(checksum(key, address, size), size) + memory[:_HEAD_BYTES]


def _size(head: object) -> int:
    whole = isinstance(head, bytes) and len(head) == _HEAD.size
    return min(_HEAD.unpack(head)[1], _LARGEST_PAGE) if whole else 0  # type: ignore[arg-type]


def _generation(reply: object) -> int:
    """A record that is absent or damaged says 0."""
    value = int(reply) if isinstance(reply, bytes) and reply.isdigit() and len(reply) < 17 else 0
    return value if value < GENERATIONS else 0


def _assemble(key: bytes, address: int, size: int, head: bytearray) -> bool:
    """Put the head's bytes in place, and verify the whole page."""
    _memory(address, size)[:_HEAD_BYTES] = memoryview(head)[_HEAD.size :]
    return _HEAD.unpack_from(head) == (checksum(key, address, size), size)


def _drain(replies: Iterator[Any]) -> bool:
    """Take every reply, and say whether none was refused."""
    return sum(isinstance(reply, Exception) for reply in replies) == 0
