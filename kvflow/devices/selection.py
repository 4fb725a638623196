"""Chooses a device by its name."""

from __future__ import annotations

import ctypes
import re

from kvflow.devices.cpu import CpuDevice
from kvflow.devices.device import Device
from kvflow.devices.meta import MetaDevice
from kvflow.errors import ConfigError, DeviceError


def select_device(name: str) -> Device:
    """The device called `name`, not yet open. "auto" is the first GPU, or else the CPU."""
    if name == "meta":
        return MetaDevice()
    if name == "cpu":
        return CpuDevice()
    if name == "auto":
        try:
            return _cuda_device(0)
        except DeviceError:
            return CpuDevice()
    if isinstance(name, str) and (match := re.fullmatch(r"cuda(?::([0-9]{1,6}))?", name)):
        return _cuda_device(int(match[1] or 0))
    raise ConfigError(f'unknown device {name!r}; use "cuda", "cuda:N", "cpu", "meta" or "auto"')


def _cuda_device(ordinal: int) -> Device:
    try:
        ctypes.CDLL("libcuda.so.1")  # Far quicker than importing the bindings to find out.
    except OSError:
        raise DeviceError(
            "a cuda device needs the NVIDIA driver, and libcuda.so.1 was not found; install the "
            'driver (in a container, pass the GPUs in), or use device="cpu" or "auto"'
        ) from None
    try:
        from kvflow.devices.cuda.device import CudaDevice
    except ImportError as error:
        raise DeviceError(
            f"cannot import cuda-python ({error}); run `pip install 'cuda-python>=12.9.2'`"
        ) from None
    return CudaDevice(ordinal)
