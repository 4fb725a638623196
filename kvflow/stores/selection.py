"""Which stores a configuration names."""

from __future__ import annotations

from kvflow.config import Config
from kvflow.stores.store import Store


def configured_stores(config: Config) -> list[Store]:
    """Nearest first. None is open yet."""
    stores: list[Store] = []
    if config.disk_path is not None:
        from kvflow.stores.disk import DiskStore

        stores.append(DiskStore(config.disk_path, config.disk_size))
    if config.remote_url is not None:
        from kvflow.stores.valkey.store import RemoteStore

        stores.append(RemoteStore(config.remote_url, timeout=config.io_timeout / 2))
    return stores
