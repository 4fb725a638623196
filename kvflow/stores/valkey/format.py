"""A server's names and its generation record. csrc/valkey has the pages; see docs/formats.md."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvflow.stores.store import GENERATIONS, Keys, Listed

TAGS = 4096
_PAGES_PREFIX = "kvflow:1:"
PINNED_SECONDS = 3600  # A hand-off's pages are of no use to anyone else if they are never claimed.

_HEAD_NAME = re.compile(rb"kvflow:1:([0-9a-f]{32}):\{([0-9a-f]{3})\}([0-9a-f]{61})")
_LARGEST_PAGE = 1 << 34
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


def tags_of(keys: Keys) -> NDArray[np.intp]:
    """A key's first three hexadecimal digits choose its place in a cluster."""
    return keys[:, 0].astype(np.intp) << 4 | keys[:, 1] >> 4


def tag_text(tag: int) -> bytes:
    return b"{%03x}" % tag


def prefix_of(namespace: bytes) -> str:
    return f"{_PAGES_PREFIX}{namespace[:16].hex()}:"


def record_prefix_of(namespace: bytes) -> str:
    return f"kvflow:generation:{namespace[:16].hex()}:"


def agree(call: Callable[..., Any], namespace: bytes, tag: int, generation: int) -> int | None:
    """`call` blocks, and gives a refusal as an exception. `tag` is one of the server's own."""
    name = record_prefix_of(namespace).encode() + tag_text(tag)
    reply = call("GET", name)
    if _is_refusal(reply):
        return None
    if (recorded := _generation(reply)) >= generation:
        return recorded
    if reply is not None and not recorded:
        call("UNLINK", name)
    if (
        recorded := _generation(call("EVAL", _RAISE_GENERATION, 1, name, generation))
    ) >= generation:
        return recorded
    # Scripts are not allowed. Swap, and put back at once a higher one that came in between.
    while not isinstance(reply := call("SET", name, generation, "GET"), Exception):
        if _generation(reply) <= generation:
            return generation
        generation = _generation(reply)
    return None


def list_pages(
    call: Callable[..., Any], call_all: Callable[..., list[Any]], take: Callable[[Listed], None]
) -> bool:
    """False if the server refuses. A page whose size is nonsense is listed with one byte."""
    cursor = b"0"
    seen: set[bytes] = set()
    while True:
        reply = call("SCAN", cursor, "MATCH", f"{_PAGES_PREFIX}*", "COUNT", 1024)
        if isinstance(reply, Exception):
            return False
        cursor, names = reply[0], set(reply[1]) - seen  # SCAN may repeat a name.
        seen |= names
        heads = list(filter(None, map(_HEAD_NAME.fullmatch, names)))
        pages: dict[bytes, dict[bytes, int]] = {}
        sizes = call_all([("GETRANGE", head[0], 4, 11) for head in heads])
        if any(map(_is_refusal, sizes)):  # A reader would take every page for damaged.
            return False
        for head, field in zip(heads, sizes, strict=True):
            size = int.from_bytes(field, "little") if isinstance(field, bytes) else 0
            pages.setdefault(head[1], {})[head[2] + head[3]] = (
                size if 0 < size <= _LARGEST_PAGE else 1
            )
        for namespace, own in pages.items():
            keys = np.frombuffer(bytes.fromhex(b"".join(own).decode()), np.uint8).reshape(-1, 32)
            take(Listed(namespace.decode(), keys, np.fromiter(own.values(), np.uint64)))
        if cursor == b"0":
            return True


def _is_refusal(reply: object) -> bool:
    return isinstance(reply, Exception) and not str(reply).startswith("WRONGTYPE")


def _generation(reply: object) -> int:
    """A record that is absent or damaged says 0."""
    value = int(reply) if isinstance(reply, bytes) and reply.isdigit() and len(reply) < 17 else 0
    return value if value < GENERATIONS else 0
