"""`kv_connector_extra_config`, which is checked before the model loads."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import attrs

from kvflow.config import Config
from kvflow.errors import ConfigError
from kvflow.integrations.deployment import Rank, rank_folder
from kvflow.sizes import parse_size
from kvflow.stores.disk import DiskStore
from kvflow.stores.selection import for_the_chain, store_at
from kvflow.stores.store import Store

_OF_CONFIG = attrs.fields_dict(Config)


def _like(name: str, **changes: Any) -> Any:
    """A setting with the default and the checks of this one of Config's."""
    field = _OF_CONFIG[name]
    copied = {part: getattr(field, part) for part in ("default", "validator", "converter", "repr")}
    return attrs.field(**copied | changes)


@attrs.frozen(kw_only=True)
class Settings:
    """Sizes stay as they were written, since the bytes of a token are not known yet."""

    host_size: int | str = "1GiB"
    disk_path: Path | None = _like("disk_path")  # noqa: RUF009
    disk_size: int | str = 0
    remote_url: str | None = _like("remote_url")
    eviction: str = _like("eviction")
    io_timeout: float = _like("io_timeout")
    close_timeout: float = _like("close_timeout")
    handoff_timeout: float = _like("io_timeout", default=10.0)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        names = sorted(attrs.fields_dict(cls))
        for name in given:
            if name not in names:
                close = difflib.get_close_matches(str(name).lower(), names, 1)
                raise ConfigError(
                    f"kv_connector_extra_config has no setting {name!r}; "
                    + (f"did you mean {close[0]!r}?" if close else f"use {', '.join(names)}")
                )
        return cls(**{name: value for name, value in given.items() if value is not None})

    def __attrs_post_init__(self) -> None:
        if not self.share("host_size", 1, 1):
            raise ConfigError('host_size cannot be 0, as pages pass through it; try "1GiB"')
        if (self.disk_path is None) != (self.share("disk_size", 1, 1) == 0):
            raise ConfigError(
                "a disk tier needs both disk_path and disk_size; give both or neither"
            )
        if self.remote_url is not None:
            if not isinstance(self.remote_url, str):
                raise ConfigError('remote_url must be text such as "valkey://host:6379"')
            store_at(self.remote_url, self.io_timeout)  # This only reads the URL.

    def share(self, name: str, bytes_per_token: int, ranks: int) -> int:
        """One rank's part of a size."""
        return parse_size(name, getattr(self, name), bytes_per_token * ranks) // ranks

    def stores(self, rank: Rank, bytes_per_token: int) -> tuple[list[Store], Path | None]:
        """One rank's, nearest first, and the folder of the first if that is a disk."""
        stores: list[Store] = []
        folder = self.disk_path and rank_folder(self.disk_path, rank)
        if folder:
            stores.append(DiskStore(folder, self.share("disk_size", bytes_per_token, rank.count)))
        if self.remote_url is not None:
            stores.append(for_the_chain(store_at(self.remote_url, self.io_timeout)))
        return stores, folder
