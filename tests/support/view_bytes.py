"""Reads and writes a view's memory on the cpu, on the stand-in driver or on a real GPU."""

import ctypes

import numpy as np
import standin


def read_bytes(view, offset, size):
    """A copy of the `size` bytes that lie `offset` past the view's first element."""
    result = np.empty(size, np.uint8)
    _move(view, result.ctypes.data, view.address + offset, size)
    return result


def write_bytes(view, offset, data):
    source = np.frombuffer(bytes(data), np.uint8)
    _move(view, view.address + offset, source.ctypes.data, source.size)


def read_view(view, *index):
    """A copy of `view[index]`, for leading integer indices. bfloat16 and float8 come as uints."""
    return _fetch(view, index)[2].copy()


def write_view(view, *index, values):
    """`view[index] = values`. The gaps of a strided view are read and written back."""
    offset, raw, array = _fetch(view, index)
    array[...] = values
    write_bytes(view, offset, raw)


def synchronize(view):
    """Wait for the default stream of the view's device."""
    if view.__dlpack_device__()[0] != 1 and standin.is_active():
        standin.Stream(0, []).synchronize()
    else:
        read_bytes(view, 0, 1)


def _fetch(view, index):
    interface = getattr(view, "__cuda_array_interface__", None) or view.__array_interface__
    dtype = np.dtype(interface["typestr"])
    assert all(0 <= at < extent for at, extent in zip(index, view.shape, strict=False))
    offset = sum(int(at) * stride for at, stride in zip(index, view.strides, strict=False))
    shape, strides = view.shape[len(index) :], view.strides[len(index) :]
    last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    raw = read_bytes(view, offset, last + dtype.itemsize if all(shape) else 0)
    return offset, raw, np.ndarray(shape, dtype, raw, 0, strides if all(shape) else None)


def _move(view, destination, source, size):
    kind, ordinal = view.__dlpack_device__()
    if kind == 1 or standin.is_active():
        ctypes.memmove(destination, source, size)
        return
    from cuda.bindings import driver

    device = driver.cuDeviceGet(ordinal)[1]
    driver.cuCtxPushCurrent(driver.cuDevicePrimaryCtxRetain(device)[1])
    try:
        assert not driver.cuMemcpy(destination, source, size)[0]
        assert not driver.cuStreamSynchronize(0)[0]
    finally:
        driver.cuCtxPopCurrent()
        driver.cuDevicePrimaryCtxRelease(device)
