"""The sizes of the device and the host, and the books that divide them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property, partial

import attrs

from kvflow._native import core
from kvflow.config import Config
from kvflow.errors import ConfigError
from kvflow.layout.capacity import Capacity, largest
from kvflow.layout.groups import MAX_PAGES, Geometry, Layout, Partition
from kvflow.sizes import format_size

DEVICE, HOST = 0, 1
DONE = core.Outcome.DONE  # In Python 3.11, looking a member up costs as much as a call.


def device_capacity(config: Config, layout: Layout, geometry: Geometry) -> Capacity:
    capacity = Capacity(config, layout, geometry)
    if not capacity.max_sequence_length and not geometry.shared:
        least_pages = [1 + pages for pages in capacity.pages_needed(1)]
        raise ConfigError(
            f"the tensors have no room for the null page and one request; by group they hold "
            f"{list(geometry.pages)} pages, so give at least {least_pages}"
        )
    if not capacity.max_sequence_length:
        least, tried = 0, capacity
        while not tried.max_sequence_length:  # Another size may be cut into other slabs.
            slabs = 1 + tried.slabs_for(tried.pages_needed(1))
            least = max(least + 1, slabs * tried.geometry.slab_bytes)
            tried = Capacity(config, layout, layout.carve(least))
        raise ConfigError(
            f"the device size has no room for the null page and one request; give at least "
            f"{least:,} bytes ({format_size(least)})"
        )
    return capacity


def sized_host(geometry: Geometry, size: int) -> Geometry:
    if 0 < size < geometry.slab_bytes:
        raise ConfigError(
            f"the host size holds no page; give at least {geometry.slab_bytes:,} bytes, or 0"
        )
    return geometry.with_size(size)


def _native_geometry(geometry: Geometry) -> core.Geometry:
    if not geometry.shared:
        return core.Geometry.partitioned(list(geometry.pages), geometry.slab_bytes)
    return core.Geometry(geometry.slabs, geometry.slab_bytes, list(geometry.pages_per_slab))


def _revised(config: Config, revision: str) -> Config:
    return attrs.evolve(config, model=attrs.evolve(config.model, revision=revision))


class Room:
    """`pages` is by group, where the device's are in an engine's own tensors."""

    def __init__(
        self, config: Config, layout: Layout, has_stores: bool, pages: tuple[int, ...] | None
    ) -> None:
        self.config, self.layout, self._has_stores = config, layout, has_stores
        self.has_bytes = getattr(config.device, "name", config.device) != "meta"
        self.page_bytes = tuple(group.page_bytes for group in layout.groups)
        device = Partition.of(pages, self.page_bytes) if pages else layout.carve(config.device_size)
        self.capacity = device_capacity(config, layout, device)
        self._host = sized_host(
            layout.carve(config.host_size or config.device_size), config.host_size
        )

    @cached_property
    def books(self) -> core.Books:
        """A worker never asks for these."""
        return core.Books(self._settings())

    def _settings(self) -> core.Settings:
        config, groups, device = self.config, self.layout.groups, self.capacity.geometry
        blocks = -(-config.max_chunk_tokens // config.tokens_per_block)
        chunk_bytes = sum(one.page_bytes * (2 if one.recurrent else blocks) for one in groups)
        return core.Settings(
            config.tokens_per_block,
            config.extra_tokens,
            [core.Group(one.page_bytes, one.kind.native()) for one in groups],
            _native_geometry(device),
            _native_geometry(self._host),
            min(chunk_bytes, device.size // 8),
            self._has_stores,
            config.eviction,
            self.has_bytes,
        )

    def geometry(self, tier: int) -> Geometry:
        return self.capacity.geometry if tier == DEVICE else self._host

    def set_geometry(self, tier: int, geometry: Geometry) -> None:
        if tier == DEVICE:
            self.capacity = Capacity(self.config, self.layout, geometry)
        else:
            self._host = geometry

    def set_revision(self, revision: str) -> None:
        self.config = _revised(self.config, revision)
        self.layout = Layout(self.config)

    def shard_identity(self) -> bytes:
        """What tells this rank's pages from another's, under any revision."""
        return Layout(_revised(self.config, "")).identity

    def by_group(self, pages: Iterable[int]) -> dict[str, int]:
        return {group.name: n for group, n in zip(self.layout.groups, pages, strict=True)}

    def free_pages(self) -> dict[str, int]:
        """By group, the pages that could be promised now, if that group took them all."""
        groups = range(len(self.layout.groups))

        def fits(group: int, pages: int) -> bool:
            return self.books.slack([pages * (one == group) for one in groups]) >= 0

        return self.by_group(largest(partial(fits, group), MAX_PAGES) for group in groups)

    def free_slabs(self) -> int:
        return self.books.slack([0] * len(self.layout.groups))
