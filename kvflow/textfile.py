"""Opens a user's text file, however it was encoded or compressed."""

from __future__ import annotations

import contextlib
import gzip
import io
import json
import os
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from kvflow.errors import ConfigError

_GZIP = b"\x1f\x8b"
_OTHER_CONTAINERS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xfd7zXZ": "an xz archive",
    b"BZh9": "a bzip2 archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"PAR1": "a Parquet file",
    b"GGUF": "a GGUF file",
    b"version https://git-lfs": "a Git LFS pointer",
}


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


@contextlib.contextmanager
def open_text(path: str | os.PathLike[str]) -> Iterator[TextFile]:
    """Open UTF-8, UTF-16 or UTF-32 text, plain or gzipped. Failed reads raise ConfigError."""
    name = os.fspath(path)
    try:
        with Path(name).open("rb") as stored:
            status = os.fstat(stored.fileno())
            data: Any = gzip.GzipFile(fileobj=stored) if stored.peek(2)[:2] == _GZIP else stored
            start = data.peek(32)
            for magic, kind in _OTHER_CONTAINERS.items():
                if start.startswith(magic):
                    raise ConfigError(f"{name} is {kind}; give a text file, plain or gzipped")
            # Bytes of a legacy code page stay visible, and harm only the field that holds them.
            encoding = json.detect_encoding(start[:4])
            with io.TextIOWrapper(data, encoding, errors="backslashreplace") as text:
                size = status.st_size if stat.S_ISREG(status.st_mode) else None
                yield TextFile(name, text, stored, size)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ConfigError(f"{name} is a damaged or cut-off gzip file ({error})") from error
    except OSError as error:
        raise ConfigError(f"cannot read {name}: {error.strerror or error}") from error


def quoted(value: object) -> str:
    """A value from a file, short enough for an error message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
