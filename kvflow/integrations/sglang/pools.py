"""SGLang's host pools, as the pages that the stores take."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.errors import InvalidArgumentError
from kvflow.stores.store import Keys, Mask, MemoryPages, Numbers, Pages, Rows

# What decides the meaning of a page's bytes, where a pool has it. Its capacity does not.
_FORMAT = (
    "layout",
    "storage_format_tag",
    "dtype",
    "start_layer",
    "end_layer",
    "layer_num",
    "head_num",
    "head_dim",
    "v_head_dim",
    "temporal_dtype",
    "temporal_state_shape",
    "conv_state_shapes",
)

Move = Callable[[MemoryPages], Mask]


@attrs.frozen
class ScatteredPages:
    """Pages that each lie in several pieces, such as one for K and one for V in every layer."""

    keys: Keys
    addresses: NDArray[np.uint64]
    """Shape [pages, pieces]."""
    piece_sizes: Numbers

    @property
    def sizes(self) -> Numbers:
        return np.full(len(self), self.piece_sizes.sum(), np.uint64)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: Rows) -> ScatteredPages:
        return ScatteredPages(self.keys[rows], self.addresses[rows], self.piece_sizes)

    def spans(self, staged_addresses: Numbers) -> NDArray[np.uint64]:
        staged = staged_addresses[:, None] + (np.cumsum(self.piece_sizes) - self.piece_sizes)
        columns = np.broadcast_arrays(self.addresses, staged, self.piece_sizes)
        return np.stack(columns, axis=-1).reshape(-1, 3)


class HostPool:
    """`owner` says whose pages it holds, and `first_page` is the indices of its page 0."""

    def __init__(self, pool: Any, owner: object, first_page: Any) -> None:
        self._pool, self.slots_per_page = pool, len(first_page)
        pieces = self._pieces(first_page)
        # Some pools give no addresses. Their pages pass through flat copies, in another order.
        self._is_flat = pieces is None
        if pieces is None:
            pieces = np.array([pool.get_dummy_flat_data_page().nbytes], np.uint64)
        self._is_filled = pieces > 0
        self._piece_sizes = pieces[self._is_filled]
        self.page_bytes = int(pieces.sum())
        described = [type(pool).__name__, len(first_page), self._is_flat, pieces.tolist()]
        described += [getattr(pool, name, None) for name in _FORMAT]
        self._identity = json.dumps([owner, described], default=str).encode()

    def keys(self, weights: str, hashes: Sequence[str]) -> Keys:
        """SGLang's hashes cover only the tokens, the salt and the adapter."""
        sha256 = hashlib.sha256
        start = sha256(self._identity + weights.encode()).digest()
        digests = b"".join([sha256(start + one.encode()).digest() for one in hashes])
        return np.frombuffer(digests, np.uint8).reshape(-1, 32)

    def read(self, keys: Keys, indices: Any, load: Move) -> Mask:
        """Have `load` fill the pages at `indices`, which name every slot of each."""
        firsts = self._first_slots(keys, indices)
        if not self._is_flat:
            return load(self._in_place(keys, indices))
        copies = [self._pool.get_dummy_flat_data_page() for _ in firsts]
        loaded = load(self._of_copies(keys, copies))
        for row in np.flatnonzero(loaded):
            self._pool.set_from_flat_data_page(firsts[row], copies[row])
        return loaded

    def write(self, keys: Keys, indices: Any, save: Move) -> Mask:
        firsts = self._first_slots(keys, indices)
        if not self._is_flat:
            return save(self._in_place(keys, indices))
        copies = [self._pool.get_data_page(first, flat=True).contiguous() for first in firsts]
        return save(self._of_copies(keys, copies))

    def _pieces(self, first_page: Any) -> Numbers | None:
        """The sizes of one page's pieces, if the pool can say where they lie."""
        if self._moves_pages:  # It answers only for pages that are allocated.
            return np.array([self._pool.item_bytes], np.uint64)
        with contextlib.suppress(ValueError, NotImplementedError):
            meta = self._pool.get_page_buffer_meta(first_page)
            return np.array(meta[1] if meta else [], np.uint64).ravel()
        return None

    @property
    def _moves_pages(self) -> bool:
        return bool(getattr(self._pool, "stores_page_envelope", False))

    def _first_slots(self, keys: Keys, indices: Any) -> list[int]:
        """A pool turns any number into an address, so a wrong one must stop here."""
        span, slots = self.slots_per_page, np.asarray(() if indices is None else indices)
        if slots.shape != (len(keys) * span,):
            raise InvalidArgumentError(
                f"{len(keys)} pages of {span} slots came with {slots.size} host indices"
            )
        firsts = slots[::span]
        end = np.inf if self._moves_pages else self._pool.logical_size
        if firsts.min() < 0 or firsts.max() + span > end:
            raise InvalidArgumentError(f"a host index is outside the pool's {end} slots")
        return [*firsts.tolist()]

    def _in_place(self, keys: Keys, indices: Any) -> MemoryPages:
        addresses = np.array(self._pool.get_page_buffer_meta(indices)[0], np.uint64)
        addresses = addresses.reshape(len(keys), len(self._is_filled))[:, self._is_filled]
        pages = ScatteredPages(keys, addresses, self._piece_sizes)
        # A page in one piece needs no staging.
        return Pages(keys, addresses.ravel(), pages.sizes) if addresses.shape[1] == 1 else pages

    def _of_copies(self, keys: Keys, copies: Sequence[Any]) -> Pages:
        sizes = np.array([copy.nbytes for copy in copies], np.uint64)
        return Pages(keys, np.array([copy.data_ptr() for copy in copies], np.uint64), sizes)
