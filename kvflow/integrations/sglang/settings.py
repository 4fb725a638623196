"""From `--hicache-storage-backend-extra-config` to one rank's stores."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from kvflow.config import Config
from kvflow.errors import ConfigError
from kvflow.integrations.deployment import Rank, rank_folder
from kvflow.log import log
from kvflow.model import LatentAttention, ModelSpec

_SETTINGS = ("disk_path", "disk_size", "remote_url", "io_timeout", "stores")
# Accepted, so that one set of settings serves both engines.
_WITHOUT_EFFECT = {
    "host_size": "the host tier is SGLang's own; size it with --hicache-size",
    "eviction": "the host tier is SGLang's own; see --radix-eviction-policy",
    "close_timeout": "each write has ended when its call returns",
}
_SGLANGS_OWN = (
    "backend_name",
    "module_path",
    "class_name",
    "interface_v1",
    "allocator",
    "file_storage_path",
    "hicache_storage_pass_prefix_keys",
    "prefetch_threshold",
    "prefetch_timeout_base",
    "prefetch_timeout_per_ki_token",
)


class Settings:
    """Checked when they are made, which is before any pool's size is known."""

    def __init__(self, extra_config: Mapping[str, Any], rank: Rank) -> None:
        if unknown := set(extra_config) - {*_SETTINGS, *_WITHOUT_EFFECT, *_SGLANGS_OWN}:
            raise ConfigError(
                f"kvflow's storage back end has no setting {', '.join(sorted(map(repr, unknown)))}"
                "; use disk_path, disk_size, remote_url or io_timeout"
            )
        given = {name: value for name, value in extra_config.items() if value is not None}
        self._given = {name: given[name] for name in _SETTINGS if name in given}
        self._rank = rank
        checked = self.config(bytes_per_token=1)
        if checked.disk_path is None and checked.remote_url is None and not checked.stores:
            raise ConfigError(
                "kvflow's storage back end has no store; give disk_path and disk_size, or a "
                'remote_url such as "valkey://host:6379" or "file:///dev/shm/kv?size=64GiB"'
            )
        self.has_private_store = checked.disk_path is not None or any(
            not store.shared for store in checked.stores
        )
        for name in sorted(given.keys() & _WITHOUT_EFFECT.keys()):
            log.warning("setting has no effect", setting=name, cause=_WITHOUT_EFFECT[name])

    def config(self, bytes_per_token: int) -> Config:
        """Only its stores count. The model is there to say what a size in tokens means."""
        ranks = self._rank.count
        layer = LatentAttention(max(bytes_per_token, 1), dtype="uint8")
        config = Config(ModelSpec("sglang", [layer] * ranks), **self._given)
        if config.disk_path is None:
            return config
        folder = rank_folder(config.disk_path, self._rank)
        return attrs.evolve(config, disk_path=folder, disk_size=max(config.disk_size // ranks, 1))
