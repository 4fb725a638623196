"""The disk tier. csrc/disk does the work; docs/formats.md describes the files."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kvflow._native import disk as native
from kvflow.errors import ConfigError, StoreError
from kvflow.log import log
from kvflow.stores import disk_generations
from kvflow.stores.store import Keys, Mask, Numbers, Pages, StoreUsage, built_in_traits
from kvflow.stores.threads import in_own_thread

_LARGEST_SIZE = 1 << 60
# Threads start only as needed. There are enough readers for some to hang.
_READERS = 32
_WRITERS = 8


class DiskStore:
    """A `Store` in a folder of its own, which never grows past `size` bytes."""

    name = "disk"
    traits = built_in_traits(name)

    def __init__(self, path: str | os.PathLike[str], size: int, *, direct: bool = True) -> None:
        self._folder = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (never raises)
        self._size = _checked_size(size)
        self._try_direct = direct
        self._hidden_bytes = 0
        self._logged_error = 0
        self._namespace = b""
        self._generation = 0
        self._recording = threading.Lock()
        self._native: native.Store | None = None
        self._readers = ThreadPoolExecutor(_READERS, "kvflow-disk-read")
        self._writers = ThreadPoolExecutor(_WRITERS, "kvflow-disk-write")

    @property
    def direct(self) -> bool:
        """Whether pages bypass the kernel's page cache."""
        return self._native is not None and self._native.direct

    async def open(self, namespace: bytes) -> None:
        self._namespace = namespace
        owner = int.from_bytes(namespace[:8], "little")
        with self._explaining("opened"):
            self._native = await in_own_thread(lambda: self._open(owner), undo=native.Store.close)

    def _open(self, owner: int) -> native.Store:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        others = [path for path in self._folder.iterdir() if path.name not in native.FILE_NAMES]
        for path in others:
            if not path.name.startswith(".") and path.name != "lost+found":
                raise native.Error(
                    f"it holds {path.name!r}, which is not kvflow's. Choose an empty folder"
                )
        self._hidden_bytes = sum(path.lstat().st_size for path in others)
        quota = self._quota(self._size)
        store = native.Store(os.fsencode(self._folder), quota, owner, self._try_direct)
        # A mount point may belong to someone else. The files are private either way.
        with contextlib.suppress(OSError):
            self._folder.chmod(0o700)
        copies = disk_generations.recorded(self._folder, self._namespace)
        self._generation = max(copies)
        if min(copies) < self._generation:
            disk_generations.record(self._folder, self._namespace, self._generation)
        return store

    async def contains(self, keys: Keys) -> Mask:
        found = np.zeros(len(keys), np.bool_)
        if self._native is not None:
            self._native.contains(keys, found)
        return found

    async def read(self, pages: Pages) -> Mask:
        verified = np.zeros(len(pages), np.bool_)
        if (store := self._native) is not None:
            await asyncio.wrap_future(
                self._readers.submit(store.read, pages.keys, pages.addresses, pages.sizes, verified)
            )
            self._log_new_error(store, verified)
        return verified

    async def write(self, pages: Pages, ranks: Numbers, *, pinned: bool = False) -> Mask:
        """A page that ranks below all that it would have to evict is not written."""
        stored = np.zeros(len(pages), np.bool_)
        if (store := self._native) is not None:
            batch = pages.keys, pages.addresses, pages.sizes, ranks
            await asyncio.wrap_future(
                self._writers.submit(store.write, *batch, pinned, store.epoch, stored)
            )
            self._log_new_error(store, stored)
        return stored

    def touch(self, keys: Keys, ranks: Numbers) -> None:
        if self._native is not None:
            self._native.touch(keys, ranks)

    async def discard(self, keys: Keys) -> None:
        if self._native is not None:
            self._native.discard(keys)

    async def claim(self, key: Keys) -> bool:
        found = bool((await self.contains(key))[0])
        await self.discard(key)
        return found

    async def agree(self, generation: int) -> int | None:
        if generation > self._generation:
            await asyncio.wrap_future(self._writers.submit(self._record, generation))
        return self._generation

    def _record(self, generation: int) -> None:
        with self._recording:
            if generation > self._generation:
                self._opened()
                disk_generations.record(self._folder, self._namespace, generation)
                self._generation = generation

    async def clear(self) -> None:
        with self._explaining("cleared"):
            store = self._opened()
            store.begin_clear()
            await in_own_thread(store.finish_clear)

    async def resize(self, size: int) -> None:
        """Change the quota. Shrinking evicts the lowest ranks, and never a pinned page."""
        quota = self._quota(_checked_size(size))
        with self._explaining("resized"):
            store = self._opened()
            await in_own_thread(lambda: store.resize(quota))

    def usage(self) -> StoreUsage:
        if self._native is None:
            return StoreUsage()
        usage = self._native.usage()
        return StoreUsage(
            capacity_bytes=usage.capacity_bytes + self._hidden_bytes,
            used_bytes=usage.used_bytes,
            pages=usage.pages,
            evictions=usage.evictions,
            eviction_age_seconds=usage.eviction_age_seconds,
            errors=usage.errors,
        )

    async def aclose(self) -> None:
        store, self._native = self._native, None
        self._readers.shutdown(wait=False)
        self._writers.shutdown(wait=False)
        if store is not None:
            await in_own_thread(store.close)

    def _quota(self, size: int) -> int:
        return max(size - self._hidden_bytes, 0)

    def _opened(self) -> native.Store:
        if self._native is None:
            raise native.Error("it is not open")
        return self._native

    def _log_new_error(self, store: native.Store, succeeded: Mask) -> None:
        if not succeeded.all() and (error := store.usage().last_error) != self._logged_error:
            self._logged_error = error
            cause = "a page is damaged" if error == errno.EBADMSG else os.strerror(error)
            log.warning("disk tier fault", path=str(self._folder), cause=cause)

    @contextlib.contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        prefix = f"the disk tier at {str(self._folder)!r} cannot be {action}"
        try:
            yield
        except native.Error as error:
            raise StoreError(f"{prefix}: {error}") from None
        except (OSError, ValueError) as error:
            raise StoreError(f"{prefix}: {error}. Choose a folder that you can write to") from None


def _checked_size(size: int) -> int:
    if not native.SMALLEST_QUOTA <= size <= _LARGEST_SIZE:
        raise ConfigError(f"disk_size is {size} bytes; give from {native.SMALLEST_QUOTA} to 2**60")
    return size
