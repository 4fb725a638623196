"""From `kv_connector_extra_config` to the Config of one rank's manager."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.config import Config
from kvflow.errors import ConfigError, StoreError
from kvflow.integrations.vllm.jobs import HASH_BYTES
from kvflow.model import MAX_TOKENS, LatentAttention, ModelSpec
from kvflow.sizes import format_size, parse_size

_PASSED_ON = ("disk_path", "remote_url", "eviction", "io_timeout", "close_timeout")
SETTINGS = ("host_size", "disk_size", *_PASSED_ON)
DEFAULT_HOST_SIZE = "1GiB"

# The manager sees each of vLLM's blocks as this many token ids, cut from the block's hash.
IDS_PER_BLOCK = HASH_BYTES // 4
Ids = NDArray[np.uint32]
_PAGE_ALIGNMENT = 128
_FEWEST_PAGES = 3  # The null page, one block, and the id that follows the last block.
_FOLDER = re.compile(r"replica-\d+-rank-\d+-of-(\d+)")


@attrs.frozen
class Rank:
    """One worker among the `count` that hold a model, in one data-parallel `replica`."""

    index: int = 0
    count: int = 1
    replica: int = 0


def ids_of(hashes: bytes) -> Ids:
    """248 bits of each hash, and one id more, since a hit never covers a whole prompt."""
    ids: Ids = np.frombuffer(hashes + bytes(4), "<u4") >> np.uint32(1)
    return ids


def rank_config(
    settings: Mapping[str, Any], identity: str, rank: Rank, *, page_bytes: int, block_size: int
) -> Config:
    """The manager's `device` tier is the connector's host tier. Ranks share each size equally."""
    if unknown := sorted(map(repr, set(settings) - set(SETTINGS))):
        raise ConfigError(
            f"kv_connector_extra_config has no setting {', '.join(unknown)}; "
            f"use {', '.join(sorted(SETTINGS))}"
        )
    given = {name: value for name, value in settings.items() if value is not None}
    padded = -(-page_bytes // _PAGE_ALIGNMENT) * _PAGE_ALIGNMENT

    def share(name: str, default: int | str) -> int:
        bytes_per_token = -(-padded // block_size) * rank.count
        return parse_size(name, given.get(name, default), bytes_per_token) // rank.count

    host_size = share("host_size", DEFAULT_HOST_SIZE)
    if host_size < _FEWEST_PAGES * padded:
        least = _FEWEST_PAGES * padded * rank.count
        raise ConfigError(
            "host_size is too small, and every page passes through it; "
            f"give at least {least:,} bytes ({format_size(least)})"
        )
    config = Config(
        ModelSpec(
            identity,
            (LatentAttention(padded // IDS_PER_BLOCK, dtype="uint8"),),
            shard_id=f"{rank.index} of {rank.count}",
        ),
        device="cpu",
        device_size=host_size,
        disk_size=share("disk_size", 0),
        tokens_per_block=IDS_PER_BLOCK,
        max_chunk_tokens=MAX_TOKENS,
        **{name: given[name] for name in _PASSED_ON if name in given},
    )
    if config.disk_path is None:
        return config
    _check_folder(config.disk_path, rank.count)
    own = f"replica-{rank.replica}-rank-{rank.index}-of-{rank.count}"
    return attrs.evolve(config, disk_path=config.disk_path / own)


def _check_folder(folder: Path, ranks: int) -> None:
    """Anything else there, such as the pages of another number of ranks, would break the quota."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        names = sorted(path.name for path in folder.iterdir())
    except (OSError, ValueError) as error:
        raise StoreError(
            f"disk_path {str(folder)!r} cannot be opened: {error}. "
            "Choose a folder that you can write to"
        ) from None
    for name in names:
        found = _FOLDER.fullmatch(name)
        if not (name.startswith(".") or name == "lost+found" or (found and int(found[1]) == ranks)):
            raise StoreError(
                f"disk_path {str(folder)!r} holds {name!r}, which belongs to no rank of this "
                "engine; remove it, or choose an empty folder"
            )
