"""From the pages that the stores have to the prefixes that SGLang can resume from."""

from __future__ import annotations

from typing import Any

import numpy as np

from kvflow.errors import InvalidArgumentError
from kvflow.stores.store import Mask


def whole_prefixes(found: Mask) -> Mask:
    """Item `n - 1` is True if the first `n` pages are all there."""
    return np.logical_and.accumulate(found)


def resumable(found: Mask, transfer: Any) -> Mask:
    """Item `n - 1` is True if the transfer's pool has what it needs to go on after `n` pages."""
    lengths = np.arange(1, len(found) + 1)
    if transfer.hit_policy == "all_pages":
        return whole_prefixes(found)
    if transfer.hit_policy == "trailing_pages":  # A window, or one recurrent state.
        window = max(len(transfer.keys or ()), 1)
        last_gap = np.maximum.accumulate(np.where(found, 0, lengths))
        return np.asarray(lengths - last_gap >= np.minimum(lengths, window))
    if transfer.hit_policy == "block_groups":  # One page for each block, under its last hash.
        ends_block = lengths % max(transfer.block_pages, 1) == 0
        return np.asarray(whole_prefixes(found | ~ends_block) & ends_block)
    raise InvalidArgumentError(f"the hit policy {transfer.hit_policy!r} is new; upgrade kvflow")


def longest(prefixes: Mask) -> int:
    return int(np.flatnonzero(prefixes).max(initial=-1)) + 1
