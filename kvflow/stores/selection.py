"""Which stores a configuration, or a URL, names."""

from __future__ import annotations

import importlib

from kvflow.config import Config
from kvflow.errors import ConfigError
from kvflow.stores import custom
from kvflow.stores.disk import DiskStore
from kvflow.stores.store import Store
from kvflow.stores.threaded import ThreadedStore

_VALKEY = "kvflow.stores.valkey.store", "RemoteStore"
_PACKS = "kvflow.stores.objects.store", "PackStore"
# Scheme: the module and the class, which is built as `cls(url, timeout=seconds)`.
_SCHEMES = {
    "valkey": _VALKEY,
    "valkeys": _VALKEY,
    "redis": _VALKEY,
    "rediss": _VALKEY,
    "unix": _VALKEY,
    "s3": _PACKS,
    "file": _PACKS,
    "mooncake": ("kvflow.stores.mooncake", "MooncakeStore"),
}


def configured_stores(config: Config) -> list[Store]:
    """Nearest first. None is open yet."""
    stores: list[Store] = []
    if config.disk_path is not None:
        stores.append(DiskStore(config.disk_path, config.disk_size))
    if config.remote_url is not None:
        stores.append(for_the_chain(store_at(config.remote_url, config.io_timeout)))
    for store in config.stores:
        if not isinstance(store, custom.Store):
            raise ConfigError(f"a {type(store).__name__} is no store; subclass kvflow.Store")
        stores.append(ThreadedStore(store))
    return stores


def store_at(url: str, io_timeout: float) -> Store | custom.Store:
    scheme = url.strip().partition("://")[0].lower()
    if scheme not in _SCHEMES:
        known = ", ".join(f"{scheme}://" for scheme in _SCHEMES)
        raise ConfigError(f"the remote URL cannot be used: it must start with one of {known}")
    module, name = _SCHEMES[scheme]
    store: Store | custom.Store = getattr(importlib.import_module(module), name)(
        url, timeout=io_timeout / 2
    )
    return store


def for_the_chain(store: Store | custom.Store) -> Store:
    return ThreadedStore(store) if isinstance(store, custom.Store) else store
