"""Opens a user's text file, however it was encoded or compressed."""

from __future__ import annotations

import contextlib
import io
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from kvflow.errors import ConfigError


@attrs.frozen
class TextFile:
    """An open file. Every kind of line ending reads as a newline."""

    name: str
    text: io.TextIOWrapper
    _stored: io.BufferedReader
    _size: int | None

    def fraction_read(self) -> float | None:
        """How much of the stored file has been read, or None for a pipe."""
        return min(1.0, self._stored.tell() / self._size) if self._size else None

    def error(self, line: int, cause: object) -> ConfigError:
        return ConfigError(f"{self.name}, line {line}: {cause}")


class _Content(io.RawIOBase):
    """A file's bytes, decompressed. Each codec has errors of its own; these become one."""

    def __init__(self, name: str, stored: io.BufferedReader) -> None:
        from xopen import xopen  # Its codecs would slow every `import kvflow`.

        self._name = name
        self._data: Any = xopen(stored, "rb", threads=0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._data.readinto1(buffer))
        except Exception as error:
            raise ConfigError(
                f"{self._name} is a damaged or cut-off gzip, bzip2, xz or zstd file ({error}); "
                "copy it again or, if it is text that only begins like one, add a blank first line"
            ) from error


@contextlib.contextmanager
def open_text(path: str | os.PathLike[str]) -> Iterator[TextFile]:
    """Open UTF-8, UTF-16 or UTF-32 text, plain or compressed. Failed reads raise ConfigError."""
    name = os.fspath(path)
    try:
        # A descriptor has no name, so its content alone says how it is compressed.
        with Path(name).open("rb", 0) as raw, open(raw.fileno(), "rb", closefd=False) as stored:
            status = os.fstat(stored.fileno())
            data = io.BufferedReader(_Content(name, stored))
            encoding = json.detect_encoding(data.peek(4))
            # Bytes of a legacy code page stay visible, and harm only the field that holds them.
            with io.TextIOWrapper(data, encoding, errors="backslashreplace") as text:
                size = status.st_size if stat.S_ISREG(status.st_mode) else None
                yield TextFile(name, text, stored, size)
    except OSError as error:
        raise ConfigError(f"cannot read {name}: {error.strerror or error}") from error


def begins(text: str) -> str:
    """The start of a file that is not what was asked for, which often shows what it is."""
    return f"it begins {quoted(text.lstrip()[:100])}"


def quoted(value: object) -> str:
    """A value from a file, short enough for an error message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
