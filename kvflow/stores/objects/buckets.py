"""Where the objects lie: under a prefix in S3, or in a folder."""

from __future__ import annotations

import abc
import contextlib
import importlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import numpy as np

from kvflow.errors import ConfigError, StoreError
from kvflow.log import log
from kvflow.sizes import format_size
from kvflow.stores.urls import StoreUrl

T = TypeVar("T")
R = TypeVar("R")

_ROOT = "kvflow-1"
_REQUESTS_AT_ONCE = 32
_ABANDONED_SECONDS = 120
_DIRECT_BYTES = 1 << 16
_REFUSALS = {
    "NoSuchBucket": "the bucket does not exist. Create it, or check its name",
    "redirect": "the bucket is in another region. Add ?region= to the URL",
    "status code: 40[013]": "it refuses the request. Check the credentials, region and policy",
    "certificate": "its certificate is not trusted. Name the authority in SSL_CERT_FILE",
}


class Bucket(abc.ABC):
    """Objects by path, through obstore. One that is absent raises FileNotFoundError."""

    size = 0
    """The limit in the URL, or 0."""
    is_limited = True
    """Whether it has a capacity."""
    _client: Any

    @abc.abstractmethod
    def open(self) -> None: ...

    def close(self) -> None:  # noqa: B027
        pass

    def each(self, call: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Make several requests, side by side where that is quicker."""
        return list(map(call, items))

    def put(self, path: str, content: Any = b"") -> None:
        # The parts of an upload whose writer is killed would stay in the bucket, unlisted.
        self._client.put(path, content, use_multipart=False)

    def create(self, path: str) -> bool:
        """Make an empty object. True for exactly one of all who try."""
        try:
            self._client.put(path, b"", mode="create")
        except _obstore("exceptions").AlreadyExistsError:
            return False
        return True

    def get(self, path: str) -> bytes:
        return bytes(self._client.get(path).bytes())

    def read_into(self, path: str, starts: list[int], targets: list[memoryview]) -> None:
        lengths = list(map(len, targets))
        parts = self._client.get_ranges(path, starts=starts, lengths=lengths)
        for target, part in zip(targets, parts, strict=True):
            np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(part, np.uint8))  # No GIL.

    def size_of(self, path: str) -> int:
        return int(self._client.head(path)["size"])

    def listing(self, prefix: str, after: str | None = None) -> Iterator[dict[str, Any]]:
        """Each object's `path`, `size` and `last_modified`, in no order, from every page."""
        for chunk in self._client.list(prefix, offset=after, chunk_size=1000):
            yield from chunk

    def paths(self, prefix: str, after: str | None = None) -> list[str]:
        return [each["path"] for each in self.listing(prefix, after)]

    def delete(self, paths: Sequence[str]) -> None:
        if paths:
            self._client.delete(paths)

    def capacity(self, used: int) -> int:
        """The bytes to keep within, or 0."""
        return self.size

    def share_rank(self, path: str, rank: int) -> None:  # noqa: B027
        """Let other processes know of an object's last use, if that is cheap."""

    def shared_rank(self, path: str) -> int:
        return 0

    def tidy(self) -> None:  # noqa: B027
        """Remove what killed writers have left."""


class S3Bucket(Bucket):
    def __init__(self, url: str, timeout: float) -> None:
        form = "s3://[KEY:SECRET@]BUCKET[/PREFIX][?endpoint=URL&region=NAME&size=SIZE]"
        parsed = StoreUrl(url, form, ("endpoint", "region", "size"))
        parts, options = parsed.parts, parsed.options
        self._name = parts.netloc.rpartition("@")[2]
        if not re.fullmatch(r"[\w.-]{1,255}", self._name, re.ASCII) or "@" in parts.path:
            raise parsed.malformed(
                "it names no bucket, or has a secret that is not percent-encoded"
            )
        folders = [each for each in unquote(parts.path).split("/") if each]
        if {".", ".."} & set(folders) or not "".join(folders).isprintable():
            raise parsed.malformed("its prefix has '.', '..' or a control character")
        self._prefix = "/".join([*folders, _ROOT])
        self.size, self._timeout = parsed.size(), timeout
        self.is_limited = bool(self.size)
        self._config = {"region": options["region"]} if "region" in options else {}
        if endpoint := options.get("endpoint"):
            if not re.fullmatch(
                r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[\w./-]*)?", endpoint, re.ASCII
            ):
                raise parsed.malformed("its endpoint is not like https://host:9000")
            # The second would otherwise come from the environment, and win.
            self._config |= {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
        if parts.username or parts.password:
            key, secret = unquote(parts.username or ""), unquote(parts.password or "")
            if not (re.fullmatch(r"[!-~]+", key) and secret):
                raise parsed.malformed("it needs both a key and a secret, or neither")
            self._config |= {"access_key_id": key, "secret_access_key": secret}

    def open(self) -> None:
        try:
            self._connect(max(2 * self._timeout, 1.0), retries=0).list("generations/none").collect()
        except _obstore("exceptions").BaseError as error:
            for sign, cause in _REFUSALS.items():
                if re.search(sign, str(error)):
                    raise StoreError(f"the S3 store cannot be opened: {cause}") from None
            log.warning("S3 does not answer, and gives misses until it does")
        # The chain keeps the deadlines. This one only frees a thread, so it lets an upload be slow.
        self._client = self._connect(4 * self._timeout + 10, retries=2)
        self._threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "kvflow-s3")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def each(self, call: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return list((self._threads.map if len(items) > 1 else map)(call, items))

    def _connect(self, seconds: float, retries: int) -> Any:
        pause = timedelta(milliseconds=20)
        return _obstore("store").S3Store(
            self._name,
            prefix=self._prefix,
            config=self._config,
            client_options={
                "allow_http": True,  # It matters only to an endpoint that says http.
                "connect_timeout": timedelta(seconds=max(self._timeout, 1.0)),
                "timeout": timedelta(seconds=seconds),
            },
            retry_config={
                "max_retries": retries,
                "retry_timeout": timedelta(seconds=self._timeout),
                "backoff": {"init_backoff": pause, "max_backoff": 5 * pause, "base": 2},
            },
        )


class Folder(Bucket):
    """Pages go straight between the caller's memory and the file: obstore would copy them."""

    def __init__(self, url: str) -> None:
        parsed = StoreUrl(url, "file:///FOLDER[?size=SIZE]", ("size",))
        path = unquote(parsed.parts.path)
        if parsed.parts.netloc not in ("", "localhost") or not path.startswith("/") or "\0" in path:
            raise parsed.malformed("it needs three slashes, and then a whole path")
        self.root = Path(path, _ROOT)
        self.size = parsed.size()

    def open(self) -> None:
        local_store = _obstore("store").LocalStore
        try:
            self._make_root()
        except OSError as error:
            raise StoreError(
                f"the folder {self.root.parent} cannot be used: {error.strerror}. Name another"
            ) from None
        self._client = local_store(self.root)
        if self.size > (total := shutil.disk_usage(self.root).total):
            log.warning("the folder's size exceeds its file system", total=format_size(total))

    def put(self, path: str, content: Any = b"") -> None:
        self._make_root()  # If it was removed, obstore would make it again for all to read.
        if len(content) < _DIRECT_BYTES:
            super().put(path, content)
            return
        staged = self.root / f"{path}#1"  # As obstore would name it, and so never lists it.
        staged.parent.mkdir(parents=True, exist_ok=True)
        try:
            staged.write_bytes(content)
            staged.rename(self.root / path)
        finally:
            staged.unlink(missing_ok=True)

    def read_into(self, path: str, starts: list[int], targets: list[memoryview]) -> None:
        with (self.root / path).open("rb") as file:
            for start, target in zip(starts, targets, strict=True):
                file.seek(start)
                if file.readinto(target) != len(target):
                    raise EOFError

    def size_of(self, path: str) -> int:
        return (self.root / path).stat().st_size

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:  # obstore would stop at the first that another process has deleted.
            (self.root / path).unlink(missing_ok=True)

    def capacity(self, used: int) -> int:
        self._make_root()
        room = used + shutil.disk_usage(self.root).free
        return max(1, min(self.size, room * 19 // 20) if self.size else room // 2)

    def share_rank(self, path: str, rank: int) -> None:
        """The time of modification: a rank's milliseconds, and its depth as nanoseconds."""
        nanoseconds = (rank >> 20) * 10**6 + ((rank & 0xFFFFF) * 10**6 >> 20)
        with contextlib.suppress(FileNotFoundError, PermissionError):
            os.utime(self.root / path, ns=(nanoseconds, nanoseconds))

    def shared_rank(self, path: str) -> int:
        try:
            milliseconds, rest = divmod((self.root / path).stat().st_mtime_ns, 10**6)
        except FileNotFoundError:
            return 0
        return milliseconds << 20 | (rest << 20) // 10**6

    def tidy(self) -> None:
        for staged in self.root.glob("packs/*/*#[0-9]*"):
            with contextlib.suppress(FileNotFoundError):
                if staged.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    staged.unlink()

    def _make_root(self) -> None:
        self.root.mkdir(0o700, parents=True, exist_ok=True)


def _obstore(module: str) -> Any:
    try:
        return importlib.import_module(f"obstore.{module}")
    except ImportError:
        raise ConfigError("s3:// and file:// need obstore: pip install 'kvflow[obstore]'") from None
