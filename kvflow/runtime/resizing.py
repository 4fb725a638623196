"""Changing a tier's size while requests run."""

from __future__ import annotations

import anyio

from kvflow.errors import OutOfPagesError
from kvflow.layout.capacity import Capacity
from kvflow.layout.groups import Geometry
from kvflow.runtime.copies import DEVICE, HOST, device_capacity, sized_host
from kvflow.runtime.services import Services


async def resize_memory(services: Services, tier: int, size: int, timeout: float) -> None:
    """All or nothing. The books hand memory out only while it is mapped."""
    tiers = services.tiers
    old = tiers.capacity.geometry if tier == DEVICE else tiers.host_geometry
    if tier == HOST:
        new = sized_host(old, size)
    else:
        new = old.with_size(size)
        _check_requests_fit(services, device_capacity(services.config, tiers.layout, new))
    if new.slabs >= old.slabs:
        await tiers.allocate(tier, new.size)
        _apply(services, tier, new)
        return
    _apply(services, tier, new)
    try:
        await _vacate(services, tier, timeout)
        await tiers.allocate(tier, new.size)
    except Exception:
        _apply(services, tier, old)
        raise


def _check_requests_fit(services: Services, capacity: Capacity) -> None:
    for request in services.requests:
        needed = request.pages_needed(request.sequence.max_committed)
        if not request.ended and not capacity.fits(needed):
            raise OutOfPagesError(
                f"{request.id!r} could not finish on so small a device; let it end first"
            )


def _apply(services: Services, tier: int, geometry: Geometry) -> None:
    tiers = services.tiers
    if tier == DEVICE:
        tiers.capacity = Capacity(services.config, tiers.layout, geometry)
    else:
        tiers.host_geometry = geometry
    services.books.set_limit(tier, geometry.slabs)
    services.advance()


async def _vacate(services: Services, tier: int, timeout: float) -> None:
    """A page in use cannot move, since a table names it. So this waits for its request."""
    with anyio.move_on_after(timeout):
        while not services.books.vacate_end(tier):
            if not services.tiers.flush():
                await services.tiers.changed.wait()
        services.advance()  # The last look may have queued writes too.
        return
    raise OutOfPagesError(
        f"requests still held the memory to give up after {timeout:g} s, so the size is unchanged; "
        "release some, or give a longer timeout"
    )
