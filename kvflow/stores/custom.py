"""`kvflow.Store`: what a store of one's own implements. docs/stores.md shows how."""

from __future__ import annotations

import abc
import functools
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvflow._native import disk as native
from kvflow.stores.store import GENERATIONS, Keys, Mask, Numbers, Pages

_NAMES_PER_CALL = 1024
_FRESH_SECONDS = 10.0
_NO_NUMBERS = np.zeros(0, np.uint64)


class StoreBatch:
    """The values of one call. Iterating gives their names. It is valid until the call returns."""

    def __init__(
        self, namespace: str, keys: Keys, *, ranks: Numbers = _NO_NUMBERS, temporary: bool = False
    ) -> None:
        self.namespace = namespace
        """Hexadecimal digits that stand for the model and its layout."""
        self.keys = keys
        """Shape [n, 32]. The pages of one prefix are neighbours, head first."""
        self.ranks = ranks
        """In `write` and `touch`: the lowest should be evicted first."""
        self.temporary = temporary
        """In `write`: a hand-off's pages, which are of no use after an hour."""
        self.memory: NDArray[np.uint8] = np.zeros(0, np.uint8)
        """In `read` and `write`: it starts with the values, back to back."""
        self.offsets = _NO_NUMBERS
        """Where each value starts in `memory`."""
        self.sizes = _NO_NUMBERS
        """Each value's bytes: its page and its checksum."""

    @functools.cached_property
    def names(self) -> list[str]:
        """Each is the namespace, a slash and the key in hexadecimal."""
        prefix = f" {self.namespace}/"
        digits = self.keys.tobytes().hex(" ", 32)
        return (prefix + digits.replace(" ", prefix)).split() if digits else []

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def values(self) -> list[bytes]:
        """In `write`: a copy of each value."""
        places = map(slice, self.offsets.tolist(), (self.offsets + self.sizes).tolist())
        return list(map(bytes, map(self.memory.data.__getitem__, places)))

    def fill(self, values: Iterable[Any]) -> None:
        """In `read`: give for each name its value, as any buffer, or None."""
        native.fill(list(values), self.sizes - np.uint64(native.SEAL_BYTES), self.memory)


class Store(abc.ABC):
    """Values by name, below the built-in tiers: `Config(stores=[...])`.

    Its methods may block, and are called on several threads at once. kvflow checks every value
    and times every call, so whatever a method raises, loses or mixes up is only a miss.
    """

    name = "store"
    """Its label in statistics."""
    shared = True
    """Whether other processes see it."""
    threads = 4
    """How many reads may run at once, and as many writes, and as many other calls."""
    capacity_bytes = 0
    """For statistics, if it is known."""
    used_bytes = 0
    """For statistics, if it is known."""

    @abc.abstractmethod
    def contains(self, batch: StoreBatch) -> Iterable[bool]:
        """Whether it has each name."""

    @abc.abstractmethod
    def read(self, batch: StoreBatch) -> None:
        """Put the values that it has in `batch.memory`, or call `batch.fill`."""

    @abc.abstractmethod
    def write(self, batch: StoreBatch) -> Iterable[bool] | None:
        """Keep the values. It may say which it kept; None means all."""

    @abc.abstractmethod
    def delete(self, batch: StoreBatch) -> None:
        """A name that is absent is no error."""

    def open(self) -> None:  # noqa: B027
        """Called before its first manager uses it. If this raises, the manager does not open."""

    def close(self) -> None:  # noqa: B027
        """Called when its last manager closes, even while other calls hang."""

    def touch(self, batch: StoreBatch) -> None:  # noqa: B027
        """These values were used again, and have new `ranks`. Some may be absent."""

    def scan(self, prefix: str) -> Iterable[tuple[str, int]]:
        """The name and size of each value whose name starts with `prefix`."""
        return ()

    def clear(self, namespace: str) -> None:
        """Give back a namespace's room. Its values are out of reach already."""
        for batch in scanned(self, f"{namespace}/"):
            self.delete(batch)

    def claim(self, batch: StoreBatch) -> bool:
        """Delete one value, and say whether it was there.

        Make this atomic if you can: as it is, two processes may both win one hand-off.
        """
        (found,) = self.contains(batch)
        self.delete(batch)
        return bool(found)

    def agree(self, namespace: str, generation: int) -> int:
        """Record the namespace's generation if this one is higher, and return the higher.

        As it is, the record is a value like any other, in the namespace `generations`; never evict
        it. Make this atomic if you can: of two clears at one instant, the lower may write last.
        """
        key = np.frombuffer(bytes.fromhex(namespace).ljust(32, b"\0"), np.uint8).reshape(1, 32)
        record = np.zeros(1, "<u8")
        page = Pages(key, np.array([record.ctypes.data], np.uint64), np.array([8], np.uint64))
        memory = np.empty(8 + native.SEAL_BYTES, np.uint8)

        def recorded() -> int:
            batch = StoreBatch("generations", key)
            if read_sealed(self, batch, page, memory)[0] and record[0] < GENERATIONS:
                return int(record[0])
            # What cannot be read may be higher than anything but a clear of this very moment.
            if any(self.contains(batch)) and generation < (time.time() - _FRESH_SECONDS) * 1e6:
                raise OSError("the store's generation cannot be read; a clear writes a new one")
            return 0

        for attempt in range(3):
            if (found := recorded()) >= generation:
                return found
            batch = StoreBatch("generations", key, ranks=np.array([2**64 - 1], np.uint64))
            if attempt:  # Some stores never replace a value.
                self.delete(batch)
            record[0] = generation
            write_sealed(self, batch, page, memory)
        raise OSError("the store does not keep the generation")


def scanned(store: Store, prefix: str) -> Iterator[StoreBatch]:
    """What `scan` lists, in batches that have `sizes`."""
    # Whatever is listed may be deleted, the generations too, so the prefix is not taken on trust.
    values = (value for value in store.scan(prefix) if value[0].startswith(prefix))
    while chunk := sorted(itertools.islice(values, _NAMES_PER_CALL)):
        for namespace, group in itertools.groupby(chunk, lambda value: value[0][:-65]):
            names, sizes = zip(*group, strict=True)
            digits = "".join(name[-64:] for name in names)
            keys = np.frombuffer(bytes.fromhex(digits), np.uint8).reshape(-1, 32)
            batch = StoreBatch(namespace, keys)
            batch.sizes = np.array(sizes, np.uint64)
            yield batch


def sealed_size(pages: Pages) -> int:
    return int(pages.sizes.sum()) + native.SEAL_BYTES * len(pages)


def read_sealed(store: Store, batch: StoreBatch, pages: Pages, memory: NDArray[np.uint8]) -> Mask:
    """Read through `memory`, and say which pages are verified."""
    ends = _lay_out(batch, pages, memory)
    memory[ends - np.uint64(1)] = 0  # What an earlier call left here must not pass for an answer.
    store.read(batch)
    verified = np.zeros(len(pages), np.bool_)
    native.unseal(pages.keys, pages.addresses, pages.sizes, memory, verified)
    return verified


def write_sealed(store: Store, batch: StoreBatch, pages: Pages, memory: NDArray[np.uint8]) -> Mask:
    _lay_out(batch, pages, memory)
    native.seal(pages.keys, pages.addresses, pages.sizes, memory)
    kept = store.write(batch)
    return np.ones(len(pages), np.bool_) if kept is None else as_mask(kept, len(pages))


def as_mask(answers: Iterable[bool], rows: int) -> Mask:
    mask = np.array(answers if isinstance(answers, np.ndarray) else list(answers), np.bool_)
    if mask.shape != (rows,):
        raise ValueError(f"the store gave {mask.size} answers for {rows} names")
    return mask


def _lay_out(batch: StoreBatch, pages: Pages, memory: NDArray[np.uint8]) -> Numbers:
    batch.memory, batch.sizes = memory, pages.sizes + np.uint64(native.SEAL_BYTES)
    ends: Numbers = np.cumsum(batch.sizes)
    batch.offsets = ends - batch.sizes
    return ends
