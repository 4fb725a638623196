"""The disk tier. csrc/disk does the work; docs/formats.md describes the files."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

import attrs
import numpy as np

from kvflow._native import disk as native
from kvflow.errors import ConfigError, StoreError
from kvflow.log import log
from kvflow.stores import disk_generations
from kvflow.stores.store import ALIGNMENT, Keys, Mask, Numbers, Pages, StoreUsage, built_in_traits
from kvflow.stores.threads import Opening, Workers, in_own_thread

LARGEST_SIZE = 1 << 60
# Threads start only as needed. There are enough readers for some to hang.
_READERS = 32
_WRITERS = 8
_SLOWEST_INDEX_RATE = 5e6  # Bytes a second.


class DiskStore:
    """A `Store` in a folder of its own, which never grows past `size` bytes."""

    name = "disk"

    def __init__(self, path: str | os.PathLike[str], size: int, *, direct: bool = True) -> None:
        self._folder = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (never raises)
        self._size = _checked_size(size)
        seconds = min(size / 47, 2 << 30) / _SLOWEST_INDEX_RATE
        self.traits = attrs.evolve(
            built_in_traits("disk"),
            in_place=ALIGNMENT,
            seconds_to_open=seconds,
            seconds_to_clear=2 + seconds,
        )
        self._try_direct = direct
        self._hidden_bytes = 0
        self._logged_error = 0
        self._namespace = b""
        self._generations: dict[bytes, int] = {}
        self._recording = threading.Lock()
        self._native: native.Store | None = None
        self._opening: Opening[native.Store] | None = None
        self._readers = Workers("kvflow-disk-read", _READERS)
        self._writers = Workers("kvflow-disk-write", _WRITERS)

    @property
    def direct(self) -> bool:
        """Whether pages bypass the kernel's page cache."""
        return self._native is not None and self._native.direct

    async def open(self, namespace: bytes) -> None:
        self.switch(namespace)
        self._opening = Opening(self._open, native.Store.close)
        with self._explaining("opened"):
            self._native = await self._opening.result()

    def switch(self, namespace: bytes) -> None:
        self._namespace = namespace[:16]
        if self._native is not None:
            self._native.set_owner(_owner(namespace))

    def _open(self) -> native.Store:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        others = [path for path in self._folder.iterdir() if path.name not in native.FILE_NAMES]
        for path in others:
            if not path.name.startswith(".") and path.name != "lost+found":
                raise native.Error(
                    f"it holds {path.name!r}, which is not kvflow's. Choose an empty folder"
                )
        self._hidden_bytes = sum(path.lstat().st_size for path in others)
        quota = self._quota(self._size)
        store = native.Store(
            os.fsencode(self._folder), quota, _owner(self._namespace), self._try_direct
        )
        # A mount point may belong to someone else. The files are private either way.
        with contextlib.suppress(OSError):
            self._folder.chmod(0o700)
        try:
            self._generations = disk_generations.restore(self._folder)
        except OSError:
            store.close()
            raise
        self._check_room(self._size)
        return store

    def _check_room(self, size: int) -> None:
        with contextlib.suppress(OSError):
            held = sum((self._folder / name).stat().st_size for name in native.FILE_NAMES)
            if size > (room := held + shutil.disk_usage(self._folder).free):
                log.warning(
                    "disk_size exceeds the room on the disk; once that is full, no page is stored",
                    path=str(self._folder),
                    disk_size=size,
                    room=room,
                )

    async def contains(self, keys: Keys) -> Mask:
        found = np.zeros(len(keys), np.bool_)
        if self._native is not None:
            self._native.contains(keys, found)
        return found

    async def refresh(self, keys: Keys, sizes: Numbers) -> Mask:
        return await self.contains(keys)

    async def read(self, pages: Pages) -> Mask:
        verified = np.zeros(len(pages), np.bool_)
        if (store := self._native) is not None:
            await self._readers.run(
                store.read, pages.keys, pages.addresses, pages.sizes, pages.permit, verified
            )
            self._log_new_error(store, verified)
        return verified

    async def write(self, pages: Pages, ranks: Numbers, *, pinned: bool = False) -> Mask:
        """A page that ranks below all that it would have to evict is not written."""
        stored = np.zeros(len(pages), np.bool_)
        if (store := self._native) is not None:
            batch = pages.keys, pages.addresses, pages.sizes, pages.permit, ranks
            await self._writers.run(store.write, *batch, pinned, store.epoch, stored)
            self._log_new_error(store, stored)
        return stored

    def touch(self, keys: Keys, ranks: Numbers) -> None:
        store = self._native
        if store is not None and store.touch(keys, ranks) and not self._writers.unfinished:
            self._writers.run(store.apply_touches)

    async def discard(self, keys: Keys) -> None:
        if self._native is not None:
            self._native.discard(keys)

    async def claim(self, key: Keys) -> bool:
        found = bool((await self.contains(key))[0])
        await self.discard(key)
        return found

    async def agree(self, generation: int) -> int | None:
        namespace = self._namespace
        if generation > self._generations.get(namespace, 0):
            await self._writers.run(self._record, namespace, generation)
        return self._generations.get(namespace, 0)

    def _record(self, namespace: bytes, generation: int) -> None:
        with self._recording:
            if generation > self._generations.get(namespace, 0):
                self._opened()
                disk_generations.record(self._folder, namespace, generation)
                self._generations[namespace] = generation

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
            await in_own_thread(lambda: self._check_room(size))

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
        """The folder is unlocked when this returns, even if `open` was cancelled."""
        opening, self._opening, self._native = self._opening, None, None
        self._readers.close()
        self._writers.close()
        if opening is not None:
            await opening.aclose()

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


def _owner(namespace: bytes) -> int:
    return int.from_bytes(namespace[:8], "little")


def _checked_size(size: int) -> int:
    if not native.SMALLEST_QUOTA <= size <= LARGEST_SIZE:
        raise ConfigError(f"disk_size is {size} bytes; give from {native.SMALLEST_QUOTA} to 2**60")
    return size
