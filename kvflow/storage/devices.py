"""Chooses a device by its name."""

from __future__ import annotations

from kvflow.errors import ConfigError
from kvflow.storage.cpu import CpuDevice
from kvflow.storage.device import Device
from kvflow.storage.meta import MetaDevice


def select_device(name: str) -> Device:
    """The device called `name`, not yet open."""
    if name == "meta":
        return MetaDevice()
    if name in ("cpu", "auto"):
        return CpuDevice()
    raise ConfigError(f"unknown device {name!r}; use cpu, meta or auto")
