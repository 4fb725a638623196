"""Pages as keys and values, which docs/formats.md describes. These calls block."""

from __future__ import annotations

import ctypes
import enum
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvflow._native.disk import checksum
from kvflow.storage.store import Keys, Pages

Command = tuple[Any, ...]
Pipeline = Callable[[Iterable[Command]], Iterator[Any]]
"""Sends commands to one server and gives a reply for each: an exception where it was refused."""

TAGS = 4096

_HEAD = struct.Struct("<IQ")  # checksum, page size
# Small values keep the server and the GIL responsive. Each is just under a power of two, because
# the server's allocator would round a slightly larger one up by a quarter.
_HEAD_BYTES = (1 << 16) - 64
_PART_BYTES = (1 << 20) - 64
_LARGEST_PAGE = 1 << 34


class Outcome(enum.IntEnum):
    ABSENT = 0
    DONE = 1
    FAILED = 2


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


class Keyspace:
    """The pages of one namespace."""

    def __init__(self, namespace: bytes) -> None:
        self._prefix = f"kvflow:1:{namespace[:16].hex()}:"

    def contains(self, send: Pipeline, keys: Keys) -> list[Outcome]:
        replies = send(("EXISTS", self._head(bytes(key))) for key in keys)
        return [Outcome.FAILED if isinstance(one, Exception) else Outcome(one) for one in replies]

    def read(self, send: Pipeline, pages: Pages) -> list[Outcome]:
        names = [self._names(key, size) for key, _, size in _rows(pages)]
        replies = send(("GET", name) for name in itertools.chain(*names))
        verdicts = [
            _receive(*row, itertools.islice(replies, len(its_names)))
            for row, its_names in zip(_rows(pages), names, strict=True)
        ]
        damaged = [its for its, verdict in zip(names, verdicts, strict=True) if verdict is None]
        _drain(send(("UNLINK", *its_names) for its_names in damaged))
        return [Outcome.FAILED if verdict is None else verdict for verdict in verdicts]

    def write(self, send: Pipeline, pages: Pages) -> list[Outcome]:
        replies = send(command for row in _rows(pages) for command in self._setters(*row))
        outcomes = []
        partial = []
        for key, _, size in _rows(pages):
            names = self._names(key, size)
            accepted = [reply == b"OK" for reply in itertools.islice(replies, len(names))]
            outcomes.append(Outcome.DONE if all(accepted) else Outcome.FAILED)
            if any(accepted) and not all(accepted):
                partial.append(names)
        _drain(send(("UNLINK", *names) for names in partial))
        return outcomes

    def discard(self, send: Pipeline, keys: Keys) -> list[Outcome]:
        heads = send(("GETRANGE", self._head(bytes(key)), 0, _HEAD.size - 1) for key in keys)
        commands = []
        for key, head in zip(keys, heads, strict=True):
            whole = isinstance(head, bytes) and len(head) == _HEAD.size
            size = min(_HEAD.unpack(head)[1], _LARGEST_PAGE) if whole else 0
            commands.append(("UNLINK", *self._names(bytes(key), size)))
        replies = send(commands)
        return [Outcome.FAILED if isinstance(one, Exception) else Outcome.DONE for one in replies]

    def clear(self, send: Pipeline) -> bool:
        """False if the server refused any of it."""
        cursor = b"0"
        while True:
            (reply,) = send([("SCAN", cursor, "MATCH", f"{self._prefix}*", "COUNT", 512)])
            if isinstance(reply, Exception):
                return False
            cursor, names = reply
            if not _drain(send(("UNLINK", name) for name in names)):
                return False
            if cursor == b"0":
                return True

    def _head(self, key: bytes) -> str:
        digits = key.hex()
        return f"{self._prefix}{{{digits[:3]}}}{digits[3:]}"

    def _names(self, key: bytes, size: int) -> list[str]:
        head = self._head(key)
        return [head, *(f"{head}:{number + 1}" for number in range(len(_parts(size))))]

    def _setters(self, key: bytes, address: int, size: int) -> Iterator[Command]:
        memory = memoryview((ctypes.c_char * size).from_address(address)).cast("B")
        head, *names = self._names(key, size)
        for name, (offset, length) in zip(names, _parts(size), strict=True):
            yield "SET", name, memory[offset : offset + length]
        # The head goes last: whoever finds it finds the whole page.
        yield "SET", head, _HEAD.pack(checksum(key, address, size), size) + memory[:_HEAD_BYTES]


def _receive(key: bytes, address: int, size: int, replies: Iterator[Any]) -> Outcome | None:
    """Take all of one page's replies. None means that the entry is damaged."""
    head = next(replies)
    refused = _is_refusal(head)
    whole = isinstance(head, bytes) and len(head) == _HEAD.size + min(size, _HEAD_BYTES)
    for (offset, length), part in zip(_parts(size), replies, strict=True):
        refused |= _is_refusal(part)
        whole = whole and isinstance(part, bytes) and len(part) == length
        if whole:
            ctypes.memmove(address + offset, part, length)
    if refused or head is None:
        return Outcome.FAILED if refused else Outcome.ABSENT
    if not whole:
        return None
    ctypes.memmove(address, head[_HEAD.size :], len(head) - _HEAD.size)
    return Outcome.DONE if _HEAD.unpack_from(head) == (checksum(key, address, size), size) else None


def _is_refusal(reply: object) -> bool:
    return isinstance(reply, Exception) and not str(reply).startswith("WRONGTYPE")


def _drain(replies: Iterator[Any]) -> bool:
    """Take every reply, and say whether none was refused."""
    return sum(isinstance(reply, Exception) for reply in replies) == 0
